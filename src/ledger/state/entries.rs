//! The plain values that a record holds. Each keeps the fields that it does not know, which a newer replica may write.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::machine::{ProvenFacts, TlsClient};
use crate::pki::{self, CaUse, sha256_hex};
use crate::policy::ComputedLabels;
use crate::wire::{Kubelet, Taint};

pub(super) type UnknownFields = serde_json::Map<String, serde_json::Value>;

/// What was known of a machine at its latest join, or when it was adopted.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Details {
    pub authorizer: String,
    pub rule: String,
    /// The values that the rule's `labelsFrom` gave.
    pub labels: ComputedLabels,
    /// Absent if no cloud knows the machine.
    pub provider_id: Option<String>,
    pub source_address: Option<IpAddr>,
    pub mutual_tls: Option<TlsClient>,
    pub proven: ProvenFacts,
    pub started_at: Option<Timestamp>,
    /// For a relayed join: the heartbeat that the name's Node had then.
    pub earlier_heartbeat: Option<Timestamp>,
    /// What the join gave, or what the node has reported since.
    pub cas: CaUse,
    pub enrolment: Enrolment,
}

/// What the admin has given one machine, on top of what its rule gives.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Enrolment {
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<BTreeMap<String, String>>")]
    pub taints: Vec<Taint>,
    /// What its serving certificate may hold.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    #[schemars(with = "Vec<String>")]
    pub addresses: BTreeSet<IpAddr>,
    /// The file's other columns, by heading.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub notes: BTreeMap<String, String>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

impl Enrolment {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Adds its labels and taints to a rule's, and replaces those that have the same key.
    pub fn over(&self, mut kubelet: Kubelet) -> Kubelet {
        kubelet.labels.extend(self.labels.clone());
        kubelet
            .taints
            .retain(|taint| !self.taints.iter().any(|own| own.key == taint.key && own.effect == taint.effect));
        kubelet.taints.extend(self.taints.clone());
        kubelet
    }
}

/// A certificate that was issued for the name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct CertificateEntry {
    /// It is client or serving; shared, if every node has its subject, as with kube-proxy's; or foreign, if a node that
    /// did not join through this server got it.
    #[schemars(with = "String")]
    pub usage: Usage,
    /// The fingerprint of the DER, as the API server reports it.
    pub sha256: String,
    pub serial: String,
    /// In place of the fingerprint: the key of a certificate that has been approved, and may not be signed yet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub valid_from: Option<Timestamp>,
    pub expires_at: Timestamp,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Usage {
    #[default]
    Client,
    Serving,
    Shared,
    Foreign,
    /// A usage that a later release has added.
    #[serde(untagged)]
    Other(String),
}

impl CertificateEntry {
    pub fn of(der: &[u8], usage: Usage) -> anyhow::Result<Self> {
        let certificate = pki::parse(der)?;
        let (valid_from, expires_at) = pki::validity(&certificate);
        Ok(Self {
            usage,
            sha256: sha256_hex(der),
            serial: hex::encode(certificate.serial.to_bytes_be()),
            valid_from: Some(valid_from),
            expires_at,
            ..Self::default()
        })
    }

    pub(super) fn is_client(&self) -> bool {
        self.usage == Usage::Client
    }

    pub(super) fn with_usage(&self, usage: Usage) -> Self {
        Self { usage, ..self.clone() }
    }
}

/// A bootstrap token that was issued for the name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct TokenEntry {
    /// The public half of the token, before the dot.
    pub id: String,
    pub expires_at: Timestamp,
    /// The one public key that this token may have certified, once a CSR has named it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_sha256: Option<String>,
    /// The Node's heartbeat when the key was pinned. A different one shows that the kubelet has its certificate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub earlier_heartbeat: Option<Timestamp>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

/// A change that an admin made.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Change {
    pub at: Timestamp,
    #[schemars(with = "String")]
    pub action: Action,
    pub by: String,
    pub note: String,
    /// What exactly was done, where the action alone does not say.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub detail: String,
    /// The machine that it was about, where that is not the owner afterwards.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub machine: String,
    /// In the revocation of a name that has no owner: the provider ID of its Node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provider_id: Option<String>,
    /// In a revocation: the admin has confirmed that a control-plane node is meant.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub control_plane: bool,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    #[default]
    Revoke,
    Release,
    Adopt,
    ConfirmGone,
    Import,
    Move,
    Address,
    Approve,
    Enroll,
    /// An approval was taken back, and its machine was not rejected.
    Withdraw,
    Reject,
    Retire,
    /// A rejection or a retirement was ended.
    Readmit,
    /// The record was edited with kubectl or the like.
    Edit,
    /// An action that a later release has added.
    #[serde(untagged)]
    Other(String),
}

impl std::fmt::Display for Action {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(serde_json::json!(self).as_str().unwrap_or_default())
    }
}
