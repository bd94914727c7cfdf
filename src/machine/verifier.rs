//! The two traits that an authorizer implements: one checks a proof, and one asks a cloud about the machine.

use std::fmt::Display;
use std::net::IpAddr;
use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::facts::{Facts, Presence};
use crate::pki::Certificate;
use crate::text::without_bom;
use crate::wire::{JoinRequest, ProviderId, Refusal, Secret};

/// The [`Evidence::proof_format`] of kops's nodeup. The proof is the request's `Authorization` header, and the binding
/// is the SHA-256 of its body, in base64 with no padding.
pub const NODEUP_FORMAT: &str = "nodeup";

/// Everything that a caller presented.
pub struct Evidence {
    pub request: JoinRequest,
    /// The ID that the request has in the audit log.
    pub request_id: String,
    /// The connection's peer. An IPv4-mapped address has been made plain IPv4.
    pub caller: IpAddr,
    /// The TLS client's chain. The client holds the first one's key, and nothing else has been checked.
    pub certificates: Arc<[Certificate]>,
    /// What a proof must carry, if it can carry the caller's data.
    pub binding: Secret,
    /// Set if the protocol sends the proof in another format than the authorizer's usual one.
    pub proof_format: Option<&'static str>,
    /// Set if mutual TLS has accepted the client's certificate.
    pub mutual_tls: Option<TlsClient>,
}

/// The client certificate that mutual TLS accepted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct TlsClient {
    /// The hash of its CA's key.
    pub ca_key_sha256: String,
    pub common_name: String,
    #[serde(flatten)]
    pub unknown: serde_json::Map<String, serde_json::Value>,
}

impl Evidence {
    pub fn proof(&self) -> Result<&str, Refusal> {
        let proof = self.request.proof.as_ref().map(|proof| without_bom(proof.expose()));
        let proof = proof.filter(|proof| !proof.trim().is_empty());
        proof.ok_or_else(|| Refusal::malformed("`proof` is missing or empty. Send what the metadata service served."))
    }
}

/// Gives every value that the rules name for a `match` key.
pub type RuleValues<'a> = &'a (dyn Fn(&str) -> Vec<String> + Sync);

/// One of `doctor`'s checks of an authorizer.
pub struct Diagnosis {
    pub check: String,
    pub problem: Option<String>,
    pub fix: String,
}

impl Diagnosis {
    /// A check that has failed if `outcome` is an error.
    pub fn of<T>(check: impl Display, outcome: Result<T, impl Display>, fix: &str) -> Self {
        Self { check: check.to_string(), problem: outcome.err().map(|error| format!("{error:#}")), fix: fix.to_owned() }
    }
}

/// Turns a proof into facts, and does nothing else.
#[async_trait]
pub trait Verifier: Send + Sync {
    /// Returns the facts that the proof itself shows, which include the machine's ID. If the proof needs a second round,
    /// the answer is [`Refusal::challenge`], and the caller asks again, perhaps at another replica.
    async fn verify(&self, evidence: &Evidence) -> Result<Facts, Refusal>;

    /// Refuses a machine on record if whatever vouched for it is no longer trusted, or takes away the facts that
    /// rested on that.
    fn check_still_trusted(&self, _proven: &mut Facts) -> Result<(), Refusal> {
        Ok(())
    }

    /// What the admin should know of the files that it was built from, though they do not stop the server.
    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }

    /// Called when a valid proof is for a machine that is not ours. A verifier that pays a cloud call for each proof
    /// can then slow the caller down.
    fn penalize_source(&self, _caller: IpAddr) {}

    /// Whether the connection's client certificate is the proof, so that mutual TLS does not apply.
    fn reads_client_certificate(&self) -> bool {
        false
    }

    /// The binding that a proof says it was made for. Only `explain` uses this, since a join brings its own.
    fn binding_in(&self, _proof: &str) -> Result<String, Refusal> {
        Ok(String::new())
    }

    /// The machine that the admin means by its fingerprint. It is for an authorizer whose proofs cannot be saved and
    /// checked later.
    fn identify(&self, _text: &str) -> Option<Result<Facts, String>> {
        None
    }

    /// Finds what would keep machines from joining. `provider_ids` show where the cluster's machines are.
    async fn diagnose(&self, _provider_ids: &[String], _: RuleValues<'_>) -> Vec<Diagnosis> {
        Vec::new()
    }
}

/// A cloud's own list of its machines.
#[async_trait]
pub trait Inventory: Send + Sync {
    /// Adds what the cloud knows to the proven facts. If the cloud's record is not complete yet, the caller is told to
    /// retry. A fact that costs a call of its own is left out unless it is among the `wanted` keys.
    async fn look_up(&self, proven: Facts, wanted: &[&str]) -> Result<Facts, Refusal>;

    /// Says whether the machine still exists. If the cloud cannot be asked, that is an error and never an absence.
    async fn presence(&self, proven: &Facts) -> Result<Presence, Refusal>;

    /// What a proof would show, for each machine that the provider ID may mean.
    async fn locate(&self, provider_id: &ProviderId, values: RuleValues<'_>) -> Result<Vec<Facts>, Refusal>;

    /// Whether one call can ask about many machines.
    fn batches_look_ups(&self) -> bool {
        false
    }
}
