//! The token with which kops's nodeup proves itself on GCE: a statement that the VM's virtual TPM has signed.

use aws_lc_rs::signature::{RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;

use super::api::Compute;
use super::instance;
use super::schema::{is_name, is_project};
use crate::authorizers::nodeup_token::{self, GCE_TPM};
use crate::machine::Facts;
use crate::wire::Refusal;

const AUDIENCE: &str = "kops.k8s.io/node-bootstrap";

/// How far the statement's time may be from our clock. kops-controller allows the same.
const LARGEST_SKEW: SignedDuration = SignedDuration::from_mins(5);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Envelope {
    signature: String,
    data: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Statement {
    #[serde(rename = "gcpProjectID")]
    project: String,
    zone: String,
    instance: String,
    request_hash: String,
    timestamp: i64,
    audience: String,
}

/// A token that is for this request, and whose signature has not been checked yet.
pub struct Token {
    statement: Statement,
    signed: Vec<u8>,
    signature: Vec<u8>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ShieldedIdentity {
    signing_key: Option<TpmKey>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct TpmKey {
    ek_pub: String,
}

impl Token {
    /// Makes every check that needs no call to Google.
    pub fn read(header: &str, binding: &str, now: Timestamp) -> Result<Self, Refusal> {
        let decode = || {
            let envelope: Envelope = nodeup_token::decode(header, GCE_TPM)?;
            let signed = BASE64_STANDARD.decode(envelope.data).ok()?;
            let signature = BASE64_STANDARD.decode(envelope.signature).ok()?;
            Some(Self { statement: serde_json::from_slice(&signed).ok()?, signed, signature })
        };
        let token = decode().ok_or_else(|| Refusal::invalid_proof("it is not the statement that nodeup signs"))?;
        let Statement { project, zone, instance, request_hash, timestamp, audience } = &token.statement;
        if audience != AUDIENCE || request_hash.strip_suffix('=') != Some(binding) {
            return Err(Refusal::invalid_proof("it was signed for another request"));
        }
        // The API also takes a project's or a VM's number, by which one VM could have a second identity.
        let is_named = [project, instance].iter().all(|name| name.contains(|c: char| c.is_ascii_lowercase()));
        if !(is_named && is_project(project) && is_name(zone) && is_name(instance)) {
            return Err(Refusal::invalid_proof("its project, zone or instance is not a name"));
        }
        let signed_at = Timestamp::from_second(*timestamp).unwrap_or_default();
        if now.duration_since(signed_at).abs() > LARGEST_SKEW {
            return Err(Refusal::clock_skew(format_args!("The token was signed at {signed_at}"), now));
        }
        Ok(token)
    }

    /// Checks the signature with the key that Google has for the VM.
    pub async fn verify(&self, compute: &Compute) -> Result<Facts, Refusal> {
        let Statement { project, zone, instance: name, .. } = &self.statement;
        let unlisted = || Refusal::not_ready("the Compute API does not list it");
        // The ID is read before the key, and checked again by the look-up that follows. So the key cannot be that of
        // another VM that has had the name.
        let facts = instance::named(compute, project, zone, name).await?.ok_or_else(unlisted)?;
        let path = format!("projects/{project}/zones/{zone}/instances/{name}/getShieldedInstanceIdentity");
        let identity: ShieldedIdentity = compute.get(&path, &[]).await?.ok_or_else(unlisted)?;
        let key = identity.signing_key.and_then(|key| pem::parse(key.ek_pub).ok());
        let key = key.ok_or_else(|| Refusal::not_ready("the Compute API gives no signing key for its virtual TPM"))?;
        UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, key.contents())
            .verify(&self.signed, &self.signature)
            .map_err(|_| Refusal::invalid_proof("the TPM of the VM that it names did not sign it"))?;
        Ok(facts)
    }
}
