//! Short names for CAs, by which nodes and replicas say which ones they trust and depend on.

use std::collections::BTreeSet;

use super::certificates::{Certificate, parse};
use super::digest::sha256_hex;

const ID_LENGTH: usize = 12;

/// The start of the hash of a CA's key, as in kubeadm's `--ca-cert-hash`. A subject would not do, since kubeadm gives
/// every CA the same one.
pub fn ca_id(ca: &Certificate) -> Option<String> {
    Some(sha256_hex(parse(ca).ok()?.public_key().raw).chars().take(ID_LENGTH).collect())
}

pub fn ca_ids(cas: &[Certificate]) -> BTreeSet<String> {
    cas.iter().filter_map(ca_id).collect()
}

/// The first of these CAs on the way from a chain's leaf to its root.
#[cfg(feature = "server")]
pub fn issuer_id(chain: &[Certificate], cas: &[Certificate]) -> Option<String> {
    chain.iter().filter_map(|der| parse(der).ok()).find_map(|child| {
        ca_id(cas.iter().find(|ca| parse(ca).is_ok_and(|parent| super::signatures::has_signed(&parent, &child)))?)
    })
}

/// Which of the cluster's CAs a machine or a program uses, by their IDs.
#[cfg(feature = "server")]
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
#[serde(default)]
pub struct CaUse {
    /// It is empty if nothing is known.
    pub trusts: BTreeSet<String>,
    /// Those that have issued its certificates.
    pub issuers: BTreeSet<String>,
}

#[cfg(feature = "server")]
impl CaUse {
    pub fn is_unknown(&self) -> bool {
        self.trusts.is_empty()
    }
}
