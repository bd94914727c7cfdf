//! The paths of our own routes, and their JSON bodies.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::kubelet::Kubelet;
use super::names::{NodeName, ProviderId};
use super::secret::{JoinSecret, Secret};
use super::url::HttpsUrl;
use crate::pki::sha256_hex;

pub const JOIN_PATH: &str = "/v1/join";
pub const BIND_PATH: &str = "/v1/bind";
pub const CAS_PATH: &str = "/v1/cas";
pub const KUBELET_PATH: &str = "/v1/kubelet";
pub const KUBELET_FAILURE_PATH: &str = "/v1/kubelet-failure";
pub const INFO_PATH: &str = "/v1/info";

/// The signers that a CSR names, for a kubelet's client certificate and for its serving certificate.
pub const CLIENT_SIGNER: &str = "kubernetes.io/kube-apiserver-client-kubelet";
pub const SERVING_SIGNER: &str = "kubernetes.io/kubelet-serving";
/// The path for downloading `node-join`. A slash and an architecture follow it.
#[cfg(feature = "server")]
pub const DOWNLOAD_PATH: &str = "/v1/node-join";

/// How long a busy server keeps a connection in its queue. `node-join` waits as long for the last server on its list.
pub const LONGEST_WAIT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[cfg_attr(feature = "server", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum CredentialKind {
    /// Kubelet certificates, ready to use
    #[default]
    Certificate,
    /// A bootstrap token, good for this node's certificate alone
    Token,
}

impl CredentialKind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Certificate => "certificate",
            Self::Token => "token",
        }
    }
}

impl fmt::Display for CredentialKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct JoinRequest {
    pub authorizer: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub proof: Option<Secret>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_name: Option<String>,
    pub credential: CredentialKind,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_csr: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub serving_csr: Option<String>,
    /// Absent only for a protocol whose clients have none.
    pub join_secret: Option<JoinSecret>,
    /// In a second round, this is the `state` of the [`Challenge`] that the proof answers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub challenge_state: Option<String>,
}

impl JoinRequest {
    /// Computes the value that a proof must carry to be valid for this request to this cluster, and for no other.
    pub fn binding(&self, cluster: &str) -> String {
        let csrs = [&self.client_csr, &self.serving_csr].map(|csr| csr.as_deref().unwrap_or_default());
        let secret = self.join_secret.as_ref().map_or("", JoinSecret::expose);
        let parts = [self.credential.as_str(), csrs[0], csrs[1], secret];
        let netstrings: String = parts.iter().map(|part| format!("{}:{part},", part.len())).collect();
        format!("node-authorizer:v1:{cluster}:{}", sha256_hex(netstrings.as_bytes()))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Info {
    pub cluster_name: String,
    pub api_server: HttpsUrl,
    pub ca_bundle: String,
    pub authorizers: Vec<String>,
    pub version: String,
    /// The caller's address, as the server sees it.
    pub source_address: String,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BindReply {
    pub node_name: NodeName,
    pub provider_id: ProviderId,
}

/// What a node says of the CAs that it uses. Its client certificate is that of the connection.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CaReport {
    /// The IDs of the CAs that are in each of its files of CAs.
    pub trusts: BTreeSet<String>,
    pub serving_certificate: Option<String>,
}

/// Which of its certificates are from a CA that the server no longer signs with.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CaReply {
    pub replace_client: bool,
    pub replace_serving: bool,
}

/// Why a machine that has joined has no running kubelet.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct KubeletFailure {
    pub node_name: String,
    pub join_secret: Secret,
    pub cause: String,
}

/// A verifier's request for a second round. Both parts are opaque to everyone but that authorizer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Challenge {
    /// What the prover must answer.
    pub data: String,
    /// State that the verifier needs back. The verifier seals it, so that any replica can continue and no caller can
    /// forge it.
    pub state: String,
}

/// The names that the CSRs must contain, for a signer that copies names from them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ExpectedCsr {
    /// The NAME in both subjects, which are `O=system:nodes, CN=system:node:NAME`.
    pub node_name: NodeName,
    /// The serving CSR's SANs: DNS names and addresses.
    pub serving_names: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct JoinReply {
    pub node_name: NodeName,
    pub provider_id: ProviderId,
    pub api_server: HttpsUrl,
    pub ca_bundle: String,
    pub expires_at: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_certificate: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub serving_certificate: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<Secret>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kubelet: Option<Kubelet>,
}

/// An error reply, as in RFC 9457.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Problem {
    #[serde(default)]
    pub title: String,
    pub status: u16,
    /// This is text and not a `Reason`, because a newer server may know more of them.
    pub reason: String,
    #[serde(default)]
    pub detail: String,
    #[serde(default)]
    pub request_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expected: Option<ExpectedCsr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub challenge: Option<Challenge>,
}
