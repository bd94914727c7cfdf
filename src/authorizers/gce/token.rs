//! The instance identity token, in its full format.

use jiff::Timestamp;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, Validation};
use serde::Deserialize;

use super::instance::Vm;
use super::keys::Keys;
use crate::machine::Facts;
use crate::wire::Refusal;

const ISSUER: &str = "https://accounts.google.com";
const LEEWAY_SECONDS: i64 = 300;

/// The largest proof that is accepted, in bytes. Real tokens are under 2 KiB.
const LARGEST: usize = 16 << 10;

#[derive(Deserialize)]
struct Claims {
    iat: i64,
    exp: i64,
    google: Option<Google>,
}

#[derive(Deserialize)]
struct Google {
    compute_engine: Option<ComputeEngine>,
}

#[derive(Deserialize)]
struct ComputeEngine {
    project_id: String,
    project_number: u64,
    zone: String,
    instance_id: String,
    instance_name: String,
    instance_creation_timestamp: i64,
}

pub async fn verify(proof: &str, binding: &str, keys: &Keys) -> Result<Facts, Refusal> {
    let proof = proof.trim();
    let header = (proof.len() <= LARGEST).then(|| jsonwebtoken::decode_header(proof).ok()).flatten();
    let key_id = header.filter(|header| header.alg == Algorithm::RS256).and_then(|header| header.kid);
    let key_id = key_id.ok_or_else(|| Refusal::invalid_proof("it is not an RS256 token with a key ID"))?;
    let key = keys.get(&key_id).await?.ok_or_else(|| Refusal::invalid_proof("its key is not one of Google's"))?;

    let mut validation = Validation::new(Algorithm::RS256);
    validation.set_issuer(&[ISSUER]);
    validation.set_audience(&[binding]);
    // Require these claims, because the library does not check a claim that is absent.
    validation.set_required_spec_claims(&["iss", "aud", "exp"]);
    // Expiry is checked below, so that it can be reported as clock skew and not as a forgery.
    validation.validate_exp = false;
    let token = jsonwebtoken::decode::<Claims>(proof, &key, &validation).map_err(|error| match error.kind() {
        ErrorKind::InvalidAudience => {
            Refusal::invalid_proof("its audience is not the binding of this request to this cluster")
        }
        _ => Refusal::invalid_proof("it is not an identity token that Google signed"),
    })?;

    // The same keys sign tokens for any service account, with any audience. Only a VM's have this claim.
    let claim = token.claims.google.and_then(|google| google.compute_engine);
    let claim = claim
        .ok_or_else(|| Refusal::invalid_proof("it does not describe a VM; ask the metadata server for format=full"))?;
    let now = Timestamp::now();
    if token.claims.iat > now.as_second() + LEEWAY_SECONDS || token.claims.exp < now.as_second() - LEEWAY_SECONDS {
        let [from, until] =
            [token.claims.iat, token.claims.exp].map(|time| Timestamp::from_second(time).unwrap_or_default());
        return Err(Refusal::clock_skew(format_args!("The token is valid from {from} to {until}"), now));
    }

    let vm = Vm::new(&claim.project_id, &claim.zone, &claim.instance_name, &claim.instance_id);
    let mut facts = vm
        .and_then(|vm| vm.facts())
        .ok_or_else(|| Refusal::invalid_proof("its project, zone, name or ID is not one"))?;
    facts.set("project", [claim.project_id, claim.project_number.to_string()]);
    facts.started_at = Timestamp::from_second(claim.instance_creation_timestamp).ok();
    Ok(facts)
}
