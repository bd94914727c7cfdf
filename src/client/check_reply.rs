//! Checks a reply before it may replace anything on disk.

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use rcgen::{KeyPair, PublicKeyData};

use super::keys::Keys;
use crate::outbound::retry::AttemptError;
use crate::pki::{self, Certificate};
use crate::wire::{JoinReply, NodeName, Secret};

/// What a reply that has passed the checks gives the kubelet.
pub enum Credential {
    /// Each is a chain and then its key, as the kubelet stores them.
    Certificates {
        client: Secret,
        serving: Option<Secret>,
    },
    Token(Secret),
}

/// Checks a reply. `keys` are those whose CSRs were sent, or `None` if a token was asked for.
pub fn check(reply: &JoinReply, keys: Option<&Keys>, now: Timestamp) -> Result<Credential, AttemptError> {
    let refused = "the server's reply was not installed";
    let bundle = pki::certificates(&reply.ca_bundle).context("caBundle").context(refused)?;
    let Some(keys) = keys else { return Ok(Credential::Token(token(reply).context(refused)?)) };
    let text = reply.client_certificate.as_deref().unwrap_or_default();
    let chain = pki::certificates(text).context("clientCertificate").context(refused)?;
    let (from, until) = node_certificate(&chain, &keys.client, &reply.node_name).context(refused)?;
    if now < from || until < now {
        let why = format!("the certificate is valid from {from} to {until}, but this machine's clock says {now:.0}");
        return Err(AttemptError::retry(why));
    }
    let verified = pki::ClientTrust::new(&bundle)?.verify(&chain, now);
    verified.context("clientCertificate does not chain to caBundle").context(refused)?;
    let serving = reply.serving_certificate.as_deref();
    let serving = serving
        .map(|text| checked_pair(&pki::certificates(text)?, &keys.serving, &reply.node_name, Some(&bundle), now));
    let serving = serving.transpose().context("servingCertificate").context(refused)?;
    Ok(Credential::Certificates { client: pair(&chain, &keys.client), serving })
}

/// Checks that the leaf is this node's and this key's, and returns its validity.
fn node_certificate(chain: &[Certificate], key: &KeyPair, name: &NodeName) -> Result<(Timestamp, Timestamp)> {
    let leaf = pki::parse(chain.first().context("there is no certificate")?)?;
    ensure!(leaf.public_key().raw == key.subject_public_key_info(), "the certificate is for another key");
    ensure!(pki::node_of(leaf.subject()) == Some(name.as_str()), "the certificate is not for the node {name}");
    Ok(pki::validity(&leaf))
}

/// Checks that a chain is this node's and this key's, and that a serving certificate leads to one of `serves_under`.
pub fn checked_pair(
    chain: &[Certificate],
    key: &KeyPair,
    name: &NodeName,
    serves_under: Option<&[Certificate]>,
    now: Timestamp,
) -> Result<Secret> {
    node_certificate(chain, key, name)?;
    serves_under.map(|cas| pki::verify_server(chain, cas, now)).transpose().context("it does not chain to caBundle")?;
    Ok(pair(chain, key))
}

fn pair(chain: &[Certificate], key: &KeyPair) -> Secret {
    (pki::to_pem(chain) + &pki::pem_block("PRIVATE KEY", key.serialized_der())).into()
}

fn token(reply: &JoinReply) -> Result<Secret> {
    let token = reply.token.clone().context("it has no token")?;
    let is_part = |part: &str, length: usize| {
        part.len() == length && part.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit())
    };
    let well_formed = token.expose().split_once('.').is_some_and(|(id, secret)| is_part(id, 6) && is_part(secret, 16));
    ensure!(well_formed, "its token is not a bootstrap token");
    Ok(token)
}
