//! The entry points for the targets in `fuzz/`. No other build has them.

use std::sync::LazyLock;

use axum::http::Request;
use base64::prelude::{BASE64_STANDARD, Engine};

use crate::authorizers::aws::certificates::{Form, RegionKeys};
use crate::authorizers::aws::document;
use crate::authorizers::aws_sts::{self, call, signed_call, sts};
use crate::authorizers::tpm::public::Public;
use crate::authorizers::{approval, azure, external, gce, tpm};
use crate::issuer::{CredentialRequest, Csr};
use crate::machine::{FactSchema, Facts, Key};
use crate::pki;
use crate::protocols::{Call, kops_legacy, kubeconfig, nodeup, v1};
use crate::wire::Fingerprint;

static KEYS: LazyLock<[RegionKeys; 2]> = LazyLock::new(|| {
    let folder = std::env::var("FUZZ_KEYS").expect("use fuzz/run");
    [(Form::Rsa2048, "rsa2048"), (Form::Dsa, "dsa")].map(|(form, name)| {
        let keys = RegionKeys::open(form, folder.as_ref()).unwrap();
        // If the seed did not verify, the fuzzer would never get as far as a signature.
        let seed = BASE64_STANDARD.encode(std::fs::read(format!("{folder}/../cms/{name}-nocerts-stream")).unwrap());
        assert!(RUNTIME.block_on(document::verify(&seed, &keys)).is_ok(), "the {name} seed does not verify");
        keys
    })
});

static RUNTIME: LazyLock<tokio::runtime::Runtime> =
    LazyLock::new(|| tokio::runtime::Builder::new_current_thread().build().unwrap());

/// Whatever verifies must be the one document that the seeds were signed for.
pub fn cms(data: &[u8]) {
    for proof in [BASE64_STANDARD.encode(data), String::from_utf8_lossy(data).into_owned()] {
        for facts in KEYS.iter().filter_map(|keys| RUNTIME.block_on(document::verify(&proof, keys)).ok()) {
            assert_eq!(facts.id, "aws:111122223333:eu-west-1:i-0abc");
        }
    }
}

/// Reads the data as a proof, and as STS's reply.
pub fn sts(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    // The seed's date stands for the present, or no proof would get past the check of the clock.
    let now = jiff::Timestamp::now().strftime(signed_call::DATE_FORMAT).to_string();
    let dated = text.replace("20260101T000000Z", &now).replace("20260101", now.get(..8).unwrap());
    let tokens = ["x-aws-sts", "x-aws-sts-v2"].map(|scheme| format!("{scheme} {}", BASE64_STANDARD.encode(&dated)));
    let calls = tokens.iter().map(|token| aws_sts::nodeup::read(token)).chain([call::Call::read(&dated)]);
    for call in calls.flatten() {
        let proof = call.proof();
        for host in proof.endpoints().1 {
            assert!(host.starts_with(&format!("sts.{}.", proof.region)) && !host.contains(['/', '@', ':']));
            assert!(proof.headers(&host, "binding").iter().all(|(_, value)| !value.contains(char::is_control)));
        }
    }
    if let Ok(reply) = roxmltree::Document::parse(&text) {
        sts::refusal(reqwest::StatusCode::FORBIDDEN, reply.root());
        sts::only(reply.root(), &["GetCallerIdentityResponse", "GetCallerIdentityResult", "Arn"]);
    }
}

pub fn csr(data: &[u8]) {
    for csr in [data, pki::pem_block("CERTIFICATE REQUEST", data).as_bytes()].map(Csr::parse).into_iter().flatten() {
        assert_eq!(Csr::parse(csr.pem().as_bytes()).unwrap().key_sha256(), csr.key_sha256());
    }
}

/// Reads the data as a body, and as three lines with a URI, a join secret and a body. Every protocol gets both.
pub fn request(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    let mut lines = text.splitn(3, '\n');
    let [uri, secret, rest] = [(); 3].map(|()| lines.next().unwrap_or_default());
    let kops: kops_legacy::Settings = serde_json::from_str(r#"{"authorizer": "aws"}"#).unwrap();
    for request in [Request::post("/").body(&*text), Request::post(uri).header("join-secret", secret).body(rest)] {
        let Ok((head, body)) = request.map(Request::into_parts) else { continue };
        let call = || Call { caller: [127, 0, 0, 1].into(), head: head.clone(), body: body.to_owned() };
        for request in [v1::read(call()), kubeconfig::read(call()), kops.read(&call())].into_iter().flatten() {
            let _ = CredentialRequest::of(&request);
            request.binding("prod");
        }
    }
    let _ = v1::secret_from_json(&text);
    let _ = nodeup::request::read(&text);
}

/// Reads the data as a key's public area, and as an NV index with certificates.
pub fn tpm(data: &[u8]) {
    if let Ok(public) = Public::parse(data) {
        // A key's name is the hash of what we write, so that must be what the TPM wrote.
        assert_eq!(public.to_bytes(), data);
        let _ = tpm::credential::wrap(&[0; 32], &public, &public);
    }
    let ders = tpm::endorsement::stored_certificates(data);
    let chain: Vec<_> = ders.iter().filter_map(|der| pki::parse(der).ok()).collect();
    let trusted = tpm::certificates::Authorities::new(ders.last().cloned().as_slice(), &[], true);
    if let Some(((leaf, sent), trusted)) = chain.split_first().zip(trusted.ok()) {
        let _ = trusted.above(leaf, sent, jiff::Timestamp::now());
    }
}

/// Reads the data as an attested document, and as a resource ID.
pub fn azure(data: &[u8]) {
    if let Ok(signed) = azure::document::read(&BASE64_STANDARD.encode(data), "metadata.azure.com") {
        assert_eq!(signed.content.nonce, "seed");
        let _ = signed.content.check_times(jiff::Timestamp::now());
    }
    if let Some(path) = azure::resource::VmPath::parse(&String::from_utf8_lossy(data)) {
        let text = path.to_string();
        assert_eq!(reqwest::Url::parse(&format!("https://arm.test{text}")).unwrap().path(), text);
        assert_eq!(azure::resource::VmPath::parse(&text), Some(path));
    }
}

/// Reads the data as a proof for `approval`, as nodeup's on GCE, as a fingerprint, and as a plug-in's reply.
pub fn json_proofs(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    assert!(approval::verifier::verify(&text, "a binding that no seed was signed for").is_err());
    let envelope = serde_json::json!({ "data": BASE64_STANDARD.encode(data), "signature": "" }).to_string();
    let token = format!("x-gce-tpm {}", BASE64_STANDARD.encode(envelope));
    let _ = gce::nodeup::Token::read(&token, "", jiff::Timestamp::now());
    if let Ok(fingerprint) = text.parse::<Fingerprint>() {
        assert_eq!(fingerprint.to_string().parse(), Ok(fingerprint));
    }
    let keys = vec![Key::new("network", |_| true, ""), Key { is_map: true, ..Key::new("labels", |_| true, "") }];
    let schema = FactSchema { keys, ..external::schema() };
    let declaration = external::reply::Declaration { name: "p".to_owned(), scheme: Some("own".to_owned()), schema };
    if let Ok(external::reply::LookupReply::Present { machine }) = serde_json::from_str(&text)
        && let Ok(facts) = declaration.add(machine, Facts::default())
    {
        assert!(facts.id.starts_with("external:p:") && facts.values.keys().all(|key| key == "network"));
        assert!(facts.provider_id.as_str().is_empty() || facts.provider_id.as_str().starts_with("own://"));
    }
}

pub fn config(data: &[u8]) {
    crate::config::findings(&String::from_utf8_lossy(data));
}
