//! Vault, and Kubernetes' own token bootstrap.

use crate::measure::{self, Row};
use crate::support::aws::{ACCOUNT, REGION, REGION_KEY};
use crate::support::busy_ec2::Mood;
use crate::support::double::RUNTIME;
use crate::support::process::{Daemon, command, free_port};
use crate::support::storm::{AttemptError, Target};
use crate::support::*;
use crate::{Lab, kubelet};

pub const RAISED_QPS: &str = "--kube-api-qps 1000 --kube-api-burst 1000";

/// How many nodes call a peer at once, unless all do. The limit spares a peer the time-outs and retries of a storm.
const AT_ONCE: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Storage {
    /// The development mode, which loses everything at a restart.
    Memory,
    /// Vault's integrated storage, on one server.
    Raft,
}

/// Starts Vault, and returns it with its address and root token.
fn start_vault(world: &World, storage: Storage) -> (Daemon, Target, String) {
    let [other, port] = [(); 2].map(|()| free_port());
    let url = format!("https://127.0.0.1:{port}");
    let tls = &world.config["tls"];
    let listener = json!({"address": format!("127.0.0.1:{port}"), "tls_cert_file": tls["certFile"], "tls_key_file": tls["keyFile"]});
    let mut config = json!({"listener": [{"tcp": listener}]});
    let mut flags = "server -config vault.json -log-level error".to_owned();
    if storage == Storage::Raft {
        let folder = world.path(&unique("raft"));
        std::fs::create_dir(&folder).unwrap();
        let raft = json!({"storage": {"raft": {"path": folder}}, "disable_mlock": true, "api_addr": url, "cluster_addr": format!("https://127.0.0.1:{other}")});
        config = with(&config, raft);
        config["listener"][0]["tcp"]["cluster_address"] = json!(format!("127.0.0.1:{other}"));
    } else {
        flags += &format!(" -dev -dev-root-token-id root -dev-no-store-token -dev-listen-address 127.0.0.1:{other}");
    }
    write(world.path("vault.json"), config.to_string());
    let vault = Daemon::start(command("vault").current_dir(world.path("")).words(&flags), &world.path(""));
    let target = Target::new(&url, &world.ca);
    let call = |path: &str| http::Call::get(&format!("{url}/v1/sys/{path}"), &world.ca.cert);
    until("Vault", || call("seal-status").send().status == 200);
    let mut token = "root".to_owned();
    if storage == Storage::Raft {
        let keys = call("init").json(&json!({"secret_shares": 1, "secret_threshold": 1})).send().ok();
        call("unseal").json(&json!({"key": keys["keys"][0]})).send().ok();
        token = text(&keys["root_token"]).to_owned();
    }
    until("Vault to serve", || call("mounts").header(&format!("X-Vault-Token: {token}")).send().status == 200);
    (vault, target, token)
}

/// Measures Vault. Each node logs in by EC2, and then has its two certificates signed.
pub fn vault(lab: &Lab, storage: Storage, mood: Mood, nodes: usize) -> Row {
    let world = &lab.world;
    let (vault, target, root_token) = start_vault(world, storage);
    let ec2 = &world.environment.iter().rfind(|(name, _)| *name == "AWS_ENDPOINT_URL_EC2").unwrap().1;
    let settings = [
        ("sys/auth/aws", json!({"type": "aws"})),
        (
            "auth/aws/config/client",
            json!({"access_key": "A", "secret_key": "a", "endpoint": ec2, "sts_endpoint": ec2, "sts_region": REGION, "iam_endpoint": ec2}),
        ),
        ("auth/aws/config/certificate/test", json!({"aws_public_cert": REGION_KEY.certificate, "type": "pkcs7"})),
        (
            "auth/aws/role/node",
            json!({"auth_type": "ec2", "bound_account_id": ACCOUNT, "bound_vpc_id": "vpc-0abc", "token_policies": "node", "token_type": "batch"}),
        ),
        ("sys/policies/acl/node", json!({"policy": "path \"pki/sign/node\" { capabilities = [\"update\"] }"})),
        ("sys/mounts/pki", json!({"type": "pki"})),
        ("pki/root/generate/internal", json!({"common_name": "nodes", "key_type": "ec", "ttl": "700h"})),
        (
            "pki/roles/node",
            json!({"allow_any_name": true, "enforce_hostnames": false, "key_type": "ec", "ttl": "24h", "organization": "system:nodes"}),
        ),
    ];
    for (path, body) in settings {
        RUNTIME
            .block_on(async {
                target.connect("127.0.0.1").await?.post(&format!("/v1/{path}"), &root_token, &body).await
            })
            .unwrap();
    }

    lab.ec2.state().mood = mood;
    measure::until_idle();
    let (name, at_once) = match (storage, mood) {
        (Storage::Raft, _) => ("Vault on disk, EC2 instant", usize::MAX),
        (Storage::Memory, Mood::Real) => ("Vault in memory, EC2 as it is", AT_ONCE),
        (Storage::Memory, _) => ("Vault in memory, EC2 instant", AT_ONCE),
    };
    let row = measure::storm(name, &lab.fleet[..nodes], at_once, Some(&vault), async |it, _| {
        let mut connection = target.connect(&it.instance.address).await?;
        let login = json!({"role": "node", "pkcs7": text(&it.request["proof"]).replace('\n', ""), "nonce": it.request["joinSecret"]});
        // Vault answers 400 when EC2 throttles it.
        let login = connection.post("/v1/auth/aws/login", "", &login).await.map_err(|error| match error {
            AttemptError::Final(why) if why.contains("RequestLimitExceeded") => {
                AttemptError::Retry("throttled".into(), Default::default())
            }
            other => other,
        })?;
        let token = text(&login["auth"]["client_token"]);
        connection.post("/v1/pki/sign/node", token, &json!({"csr": it.request["clientCsr"]})).await?;
        connection.post("/v1/pki/sign/node", token, &json!({"csr": it.request["servingCsr"]})).await
    });
    lab.ec2.state().mood = Mood::Real;
    row
}

/// Starts a controller manager with these flags.
pub fn controller_manager(lab: &Lab, flags: &str) -> Daemon {
    let manager = lab.world.cluster().start_controller_manager(flags);
    until("the controller manager", || manager.log().contains("Caches are synced"));
    manager
}

/// Sets the cluster up for Kubernetes' own bootstrap, with nothing of ours. Returns the token that all nodes share.
pub fn stock_cluster(lab: &Lab, flags: &str) -> (Daemon, &'static str) {
    lab.clear_ledger();
    let cluster = lab.world.cluster();
    let manager = controller_manager(lab, flags);
    let script = format!(
        "kubectl delete mutatingwebhookconfiguration/node-authorizer validatingadmissionpolicy/node-authorizer-revoked --ignore-not-found
         kubectl -n kube-system create secret generic bootstrap-token-shared --type bootstrap.kubernetes.io/token --from-literal token-id=shared \
           --from-literal token-secret=0123456789abcdef --from-literal usage-bootstrap-authentication=true --from-literal auth-extra-groups=system:bootstrappers:stock
         for role in system:node-bootstrapper system:certificates.k8s.io:certificatesigningrequests:nodeclient; do
           kubectl create clusterrolebinding $role-{} --clusterrole $role --group system:bootstrappers:stock
         done",
        serial()
    );
    cluster.shell(&script).ok();
    let token = "shared.0123456789abcdef";
    cluster.use_token(token, text(&lab.fleet[0].request["clientCsr"])).unwrap();
    measure::until_idle();
    (manager, token)
}

/// Each node files a CSR for its client certificate only, which the controller manager approves and signs.
pub fn stock(lab: &Lab, flags: &str, nodes: usize) -> Row {
    let (_manager, token) = stock_cluster(lab, flags);
    let target = Target::new(&lab.world.cluster().url, &lab.world.cluster().ca);
    let name =
        if flags.is_empty() { "Token bootstrap, to a certificate" } else { "Token bootstrap, rate limit raised" };
    measure::storm(name, &lab.fleet[..nodes], AT_ONCE, None, async |it, _| {
        kubelet::request_certificate(target.connect(&it.instance.address).await?, it, token).await.map(Value::from)
    })
}
