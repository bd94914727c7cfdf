//! The fuzz targets' way to AWS's proofs.

use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::certificates::{Form, RegionKeys};
use super::{document, sts};

static KEYS: LazyLock<[RegionKeys; 2]> = LazyLock::new(|| {
    let folder = std::env::var("FUZZ_KEYS").expect("use fuzz/run");
    [(Form::Rsa2048, "rsa2048"), (Form::Dsa, "dsa")].map(|(form, name)| {
        let keys = RegionKeys::open(form, folder.as_ref()).unwrap();
        // Or the fuzzer would never get as far as a signature.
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

/// As a proof, and as STS's reply.
pub fn sts(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    // The seed's date stands for the present, or no proof would get past the check of the clock.
    let now = jiff::Timestamp::now().strftime(crate::wire::sts::DATE_FORMAT).to_string();
    if let Ok(proof) = sts::parse(&text.replace("20260101T000000Z", &now)) {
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
