//! Reads nodeup's body.
//!
//! kops-controller reads the same bytes after us. Go matches keys regardless of case and lets the last one win, so an
//! unknown or repeated key could mean something else there. Both are refused.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::strict::{UniqueKeys, only_block};
use crate::wire::Refusal;

const API_VERSION: &str = "bootstrap.kops.k8s.io/v1alpha1";

/// The certificates that nodeup can ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CertificateKind {
    Kubelet,
    KubeletServer,
    KubeProxy,
    KubeRouter,
    EtcdClientCilium,
}

/// The public key for each certificate, as a SubjectPublicKeyInfo. It is empty in a call for no certificate.
pub type Keys = BTreeMap<CertificateKind, Vec<u8>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Body {
    api_version: String,
    certs: Option<UniqueKeys<CertificateKind>>,
    #[serde(rename = "keypairIDs")]
    _keypair_ids: Option<UniqueKeys<String>>,
    #[serde(default)]
    include_node_config: bool,
    /// Only null is taken, since kops sends a challenge on neither AWS nor GCE.
    #[serde(default, rename = "challenge")]
    _challenge: (),
}

/// Returns the keys, and whether the config is asked for.
pub fn read(text: &str) -> Result<(Keys, bool), Refusal> {
    let unreadable = |column: usize| {
        Refusal::malformed(format!(
            "The body is not a request that this server knows from nodeup: see column {column}. It must be a JSON \
             object with no unknown or repeated key."
        ))
    };
    let body: Body = serde_json::from_str(text).map_err(|error| unreadable(error.column()))?;
    // serde would also take the fields as an array.
    if !text.trim_start().starts_with('{') {
        return Err(unreadable(1));
    }
    if body.api_version != API_VERSION {
        return Err(Refusal::malformed(format!("`apiVersion` must be {API_VERSION}.")));
    }
    let certs = body.certs.map(|certs| certs.0).unwrap_or_default();
    if !certs.is_empty() && !certs.contains_key(&CertificateKind::Kubelet) {
        return Err(Refusal::malformed("`certs` must be empty, or have `kubelet`."));
    }
    let keys = certs.into_iter().map(|(kind, pem)| Some((kind, only_block(&pem, "RSA PUBLIC KEY")?)));
    let keys = keys.collect::<Option<_>>().map(|keys| (keys, body.include_node_config));
    keys.ok_or_else(|| Refusal::malformed("Each of `certs` must be one PEM block, labelled RSA PUBLIC KEY."))
}
