//! Checks that the caller holds the key that it names. Whether that key is approved is a later step of the join.

use std::sync::Arc;

use async_trait::async_trait;
use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1, ParsedPublicKey};
use base64::prelude::{BASE64_STANDARD, Engine};
use schemars::JsonSchema;
use serde::Deserialize;

use super::proof::Proof;
use crate::authorizers::entry::{AuthorizerParts, AuthorizerSettings, BuildContext};
use crate::authorizers::self_description;
use crate::authorizers::setup::Setup;
use crate::machine::{APPROVED_NAME, Evidence, FactSchema, Facts, Key, Verifier};
use crate::wire::{Fingerprint, Reason, Refusal};

pub const SETUP: Setup = Setup::PLAIN;

pub fn schema() -> FactSchema {
    let is_canonical = |text: &str| text.parse::<Fingerprint>().is_ok_and(|parsed| parsed.to_string() == text);
    FactSchema {
        family: "approval",
        keys: vec![Key::new("fingerprint", is_canonical, "3f9a2-77c01-b8e4d-0a6f5-92c3e"), Key::approved_by()],
        namings: &[APPROVED_NAME],
        approval_unless: Some(&[]),
        ..FactSchema::default()
    }
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "ApprovalSettings")]
pub struct Settings {}

struct OwnKeys;

impl AuthorizerSettings for Settings {
    fn build(&self, _: &BuildContext<'_>) -> anyhow::Result<AuthorizerParts> {
        Ok(AuthorizerParts { verifier: Arc::new(OwnKeys), inventory: None })
    }
}

#[async_trait]
impl Verifier for OwnKeys {
    async fn verify(&self, evidence: &Evidence) -> Result<Facts, Refusal> {
        verify(evidence.proof()?, evidence.binding.expose())
    }

    fn identify(&self, text: &str) -> Option<Result<Facts, String>> {
        Some(text.parse().map(|fingerprint| facts(&fingerprint)))
    }
}

pub fn verify(proof: &str, binding: &str) -> Result<Facts, Refusal> {
    let proof: Proof = serde_json::from_str(proof)
        .map_err(|_| Refusal::invalid_proof("it must be JSON with publicKey and signature"))?;
    let decode = |text: &str| BASE64_STANDARD.decode(text.replace(char::is_whitespace, "")).ok();
    let key = decode(&proof.public_key).and_then(|key| ParsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, key).ok());
    let key = key.ok_or_else(|| Refusal::invalid_proof("publicKey must be an ECDSA P-256 key, in base64"))?;
    if decode(&proof.signature).is_none_or(|signature| key.verify_sig(binding.as_bytes(), &signature).is_err()) {
        return Err(Refusal::invalid_proof("its signature is not by that key, or is for another request or cluster"));
    }
    // The key is encoded afresh, so that it has one fingerprint however the caller wrote it.
    let encoded = key.as_der().map_err(|error| Refusal::outage(Reason::ServerError, error))?;
    let description = self_description::cleaned(&proof.description);
    Ok(Facts { description, ..facts(&Fingerprint::of_key(encoded.as_ref())) })
}

fn facts(fingerprint: &Fingerprint) -> Facts {
    let mut facts = Facts { id: format!("approval:{fingerprint}"), ..Facts::default() };
    facts.set("fingerprint", [fingerprint.to_string()]);
    facts
}
