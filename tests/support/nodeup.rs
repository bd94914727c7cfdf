//! The requests that kops's nodeup makes at boot.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};

use super::aws::{Instance, REGION};
use super::http::Call;
use super::kops_controller::{Identity, KopsController, SERVER_NAME};
use super::pki::openssl;
use super::sts::{Credentials, DATE, Sts, presigned_url, signature};
use super::{Server, Timestamp, Value, World, json, text};

pub const ROLE: &str = "nodes.prod";
pub const CONFIG_CALL: &str =
    r#"{"apiVersion":"bootstrap.kops.k8s.io/v1alpha1","certs":null,"keypairIDs":null,"includeNodeConfig":true}"#;

/// A private key, and its public key as nodeup sends it.
pub static KEYS: LazyLock<[(String, String); 2]> = LazyLock::new(|| {
    [(); 2].map(|()| {
        let key = openssl("genrsa 2048", "");
        let public = openssl("pkey -pubout", &key).replace("PUBLIC KEY", "RSA PUBLIC KEY");
        (key, public)
    })
});

/// The call for a node's certificates, with one of [`KEYS`].
pub fn certificate_call(key: usize) -> String {
    let key = &KEYS[key].1;
    let certs = json!({"kube-proxy": key, "kubelet": key, "kubelet-server": key});
    let ids = json!({"kubernetes-ca": "1"});
    json!({"apiVersion": "bootstrap.kops.k8s.io/v1alpha1", "certs": certs, "keypairIDs": ids, "includeNodeConfig": false})
        .to_string()
}

pub fn body_hash(body: &str) -> String {
    BASE64_STANDARD_NO_PAD.encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, body.as_bytes()))
}

pub fn token(scheme: &str, contents: &impl ToString) -> String {
    format!("{scheme} {}", BASE64_STANDARD.encode(contents.to_string()))
}

/// What an `x-aws-sts` token holds.
pub fn signed_headers(credentials: &Credentials, body: &str, at: Timestamp) -> Value {
    let date = at.strftime(DATE).to_string();
    let content_type = "application/x-www-form-urlencoded; charset=utf-8";
    let host = format!("sts.{REGION}.amazonaws.com");
    let hash = body_hash(body);
    let headers = [
        ("content-length", "43"),
        ("content-type", content_type),
        ("host", &host),
        ("x-amz-date", &date),
        ("x-amz-security-token", &credentials[2]),
        ("x-kops-request-sha", &hash),
    ];
    let authorization = format!(
        "AWS4-HMAC-SHA256 Credential={}/{}/{REGION}/sts/aws4_request, SignedHeaders={}, Signature={}",
        credentials[0],
        &date[..8],
        headers.map(|(name, _)| name).join(";"),
        signature(credentials, REGION, &headers)
    );
    json!({
        "Authorization": [authorization], "Content-Type": [content_type], "X-Amz-Date": [date],
        "X-Amz-Security-Token": [credentials[2]], "X-Kops-Request-Sha": [hash],
    })
}

/// What an `x-aws-sts-v2` token holds.
pub fn presigned(credentials: &Credentials, body: &str, host: &str) -> Value {
    let hash = body_hash(body);
    let date = Timestamp::now().strftime(DATE).to_string();
    let url = presigned_url(credentials, REGION, &date, &[("host", host), ("x-kops-request-sha", &hash)]);
    json!({"url": url, "method": "GET", "headers": {"Host": [host], "X-Kops-Request-Sha": [hash]}})
}

/// A call to `address`, which is verified under kops-controller's name, as nodeup does it.
pub fn call_at(address: SocketAddr, path: &str, ca: &Path) -> Call {
    let route = format!("{SERVER_NAME}:3988:{address}");
    Call::get(&format!("https://{SERVER_NAME}:3988{path}"), ca).args(["--connect-to", &route])
}

impl Server<'_> {
    pub fn nodeup_address(&self) -> SocketAddr {
        let log = self.daemon.log();
        let line = log.lines().find(|line| line.contains("listening for nodeup")).unwrap();
        text(&serde_json::from_str::<Value>(line).unwrap()["address"]).parse().unwrap()
    }

    pub fn bootstrap(&self, authorization: &str, body: &str) -> Call {
        let call = call_at(self.nodeup_address(), "/bootstrap", &self.world.ca.cert);
        call.header(&format!("Authorization: {authorization}")).header("Content-Type: application/json").post(body)
    }
}

/// A kops cluster on AWS: STS, kops-controller, and one rule for the nodes' role.
pub struct KopsOnAws {
    pub sts: Sts,
    pub controller: KopsController,
}

impl KopsOnAws {
    pub fn serve(world: &mut World) -> Self {
        let sts = Sts::serve(world);
        world.rule(0, json!({"match": {"role": ROLE}, "nodeName": "instanceId", "credentials": "certificate"}));
        Self { sts, controller: KopsController::serve(world) }
    }

    /// The instance's token for this body. kops-controller will name it by its ID.
    pub fn token(&self, instance: &Instance, body: &str) -> String {
        let headers = signed_headers(&self.sts.session_of(instance, ROLE), body, Timestamp::now());
        self.vouch(token("x-aws-sts", &headers), instance, &instance.id)
    }

    /// Has kops-controller take this token for the instance's, and give it this name.
    pub fn vouch(&self, token: String, instance: &Instance, name: &str) -> String {
        let alternative_names = [&instance.id, &instance.dns_name, &instance.address].map(String::clone).into();
        self.controller.state().identities.insert(token.clone(), Identity { name: name.to_owned(), alternative_names });
        token
    }

    pub fn call(&self, server: &Server, instance: &Instance, body: &str) -> Call {
        server.bootstrap(&self.token(instance, body), body).from(&instance.address)
    }

    /// Makes the certificate call, and returns the kubelet's certificate.
    #[track_caller]
    pub fn certificate(&self, server: &Server, instance: &Instance, key: usize) -> String {
        text(&self.call(server, instance, &certificate_call(key)).send().ok()["Certs"]["kubelet"]).to_owned()
    }

    pub fn forwarded(&self) -> usize {
        self.controller.state().calls.len()
    }
}
