//! Checks a reply before it may replace anything on disk.

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use rcgen::{KeyPair, PublicKeyData};

use super::keys::Keys;
use crate::outbound::retry::AttemptError;
use crate::pki::{self, Certificate};
use crate::wire::{HttpsUrl, JoinReply, Kubelet, NodeName, ProviderId, Secret};

/// A reply that a kubelet can use.
pub struct Checked {
    pub node_name: NodeName,
    pub provider_id: ProviderId,
    pub api_server: HttpsUrl,
    pub ca_bundle: String,
    pub expires_at: Timestamp,
    pub credential: Credential,
    pub kubelet: Kubelet,
}

pub enum Credential {
    /// Each is a chain and then its key, as the kubelet stores them.
    Certificates {
        client: Secret,
        serving: Option<Secret>,
    },
    Token(Secret),
}

/// Checks a reply. `keys` are those whose CSRs were sent, or `None` if a token was asked for.
pub fn check(reply: &JoinReply, keys: Option<&Keys>, now: Timestamp) -> Result<Checked, AttemptError> {
    let refused = "the server's reply was not installed";
    let bundle = pki::certificates(&reply.ca_bundle).context("caBundle").context(refused)?;
    let credential = match keys {
        None => Credential::Token(token(reply).context(refused)?),
        Some(keys) => {
            let text = reply.client_certificate.as_deref().unwrap_or_default();
            let chain = pki::certificates(text).context("clientCertificate").context(refused)?;
            let (from, until) = node_certificate(&chain, &keys.client, &reply.node_name).context(refused)?;
            if now < from || until < now {
                return Err(AttemptError::retry(format!(
                    "the certificate is valid from {from} to {until}, but this machine's clock says {now:.0}"
                )));
            }
            pki::ClientTrust::new(&bundle)?
                .verify(&chain, now)
                .context("clientCertificate does not chain to caBundle")
                .context(refused)?;
            let serving = reply.serving_certificate.as_deref().map(|text| {
                serving_pair(text, &keys.serving, &reply.node_name, &bundle, now).context("servingCertificate")
            });
            Credential::Certificates {
                client: pair(&chain, &keys.client),
                serving: serving.transpose().context(refused)?,
            }
        }
    };
    let JoinReply { node_name, provider_id, api_server, expires_at, .. } = reply.clone();
    Ok(Checked {
        node_name,
        provider_id,
        api_server,
        ca_bundle: pki::to_pem(&bundle),
        expires_at,
        credential,
        kubelet: reply.kubelet.clone().unwrap_or_default(),
    })
}

/// Checks that the leaf is this node's and this key's, and returns its validity.
fn node_certificate(chain: &[Certificate], key: &KeyPair, name: &NodeName) -> Result<(Timestamp, Timestamp)> {
    let leaf = pki::parse(chain.first().context("there is no certificate")?)?;
    ensure!(leaf.public_key().raw == key.subject_public_key_info(), "the certificate is for another key");
    ensure!(pki::node_of(leaf.subject()) == Some(name.as_str()), "the certificate is not for the node {name}");
    Ok(pki::validity(&leaf))
}

fn serving_pair(text: &str, key: &KeyPair, name: &NodeName, bundle: &[Certificate], now: Timestamp) -> Result<Secret> {
    let chain = pki::certificates(text)?;
    node_certificate(&chain, key, name)?;
    pki::verify_server(&chain, bundle, now).context("it does not chain to caBundle")?;
    Ok(pair(&chain, key))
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
