//! The terms in which every authorizer describes a machine.

use std::collections::BTreeMap;
use std::net::IpAddr;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::host_name::HostName;
use crate::wire::ProviderId;

/// The fact that says who approved a machine.
pub const APPROVED_BY: &str = "approvedBy";

/// The naming that an approval fills in.
pub const APPROVED_NAME: &str = "name";

/// The admin's word that a machine may join, and under what name.
pub struct Approval {
    pub name: String,
    pub by: String,
}

#[derive(Clone, Debug, Default)]
pub struct Facts {
    /// The machine's identity in the ledger, which no other machine can have. Its form must never change.
    pub id: String,
    pub provider_id: ProviderId,
    /// What a rule's `match` compares, by key. A fact can have several spellings, such as a name and an ARN.
    pub values: BTreeMap<String, Vec<String>>,
    /// What `match` compares under keys such as `tags`.
    pub maps: BTreeMap<String, BTreeMap<String, String>>,
    /// Names for the node, by the rule's `nodeName`. A name that the cloud has not assigned yet is absent.
    pub names: BTreeMap<String, String>,
    /// The addresses that the machine may call from.
    pub addresses: Vec<IpAddr>,
    /// What its serving certificate may carry, besides the node's name.
    pub serving_names: Vec<HostName>,
    /// Names that can move to another machine. They go in a certificate only if the kubelet asks for them.
    pub movable_names: Vec<HostName>,
    /// Its latest start, where a cloud records one.
    pub started_at: Option<Timestamp>,
    /// The hash of the CA key that vouched for it, where the admin can stop trusting that key.
    pub trust_anchor: Option<String>,
    /// Whether the config names the machine, so that an approval does not.
    pub is_name_fixed: bool,
    /// What the machine says of itself, for the list of those that wait for approval. No rule can read it.
    pub description: String,
}

impl Facts {
    pub fn is_approved(&self) -> bool {
        self.values.get(APPROVED_BY).is_some_and(|by| !by.is_empty())
    }

    /// Whether the fact has been looked up, even if it turned out to be empty.
    pub fn has(&self, key: &str) -> bool {
        self.values.contains_key(key) || self.maps.contains_key(key)
    }

    pub fn set(&mut self, key: &str, values: impl IntoIterator<Item = impl Into<String>>) {
        self.values.insert(key.to_owned(), values.into_iter().map(Into::into).collect());
    }

    /// `is_spot` says whether the cloud may take the machine back at any time.
    pub fn set_lifecycle(&mut self, is_spot: bool) {
        self.set("lifecycle", [if is_spot { "spot" } else { "on-demand" }]);
    }

    pub fn set_name(&mut self, naming: &str, name: impl Into<String>) {
        self.names.insert(naming.to_owned(), name.into());
    }
}

/// What the proof showed. The ledger keeps it, so that the machine can be judged again without a proof.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ProvenFacts {
    values: BTreeMap<String, Vec<String>>,
    names: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    serving_names: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    trust_anchor: Option<String>,
    #[serde(flatten)]
    unknown: serde_json::Map<String, serde_json::Value>,
}

impl ProvenFacts {
    pub fn approved_by(&self) -> Option<&str> {
        self.values.get(APPROVED_BY)?.first().map(String::as_str)
    }

    /// Adds an approval, unless it has one.
    pub fn approve(&mut self, by: &str) {
        self.values.entry(APPROVED_BY.to_owned()).or_insert_with(|| vec![by.to_owned()]);
    }

    pub(super) fn of(facts: &Facts) -> Self {
        Self {
            values: facts.values.clone(),
            names: facts.names.clone(),
            serving_names: facts.serving_names.iter().map(ToString::to_string).collect(),
            trust_anchor: facts.trust_anchor.clone(),
            ..Self::default()
        }
    }
}

/// A machine as the ledger has it.
pub struct StoredMachine<'a> {
    pub authorizer: &'a str,
    pub id: &'a str,
    pub provider_id: Option<&'a str>,
    pub proven: &'a ProvenFacts,
}

impl StoredMachine<'_> {
    /// The family of authorizers that its ID belongs to, such as `aws`.
    pub fn family(&self) -> &str {
        self.id.split(':').next().unwrap_or_default()
    }

    pub(super) fn facts(&self) -> Facts {
        Facts {
            id: self.id.to_owned(),
            provider_id: self.provider_id.and_then(|id| id.parse().ok()).unwrap_or_default(),
            values: self.proven.values.clone(),
            names: self.proven.names.clone(),
            serving_names: self.proven.serving_names.iter().filter_map(|host| host.parse().ok()).collect(),
            trust_anchor: self.proven.trust_anchor.clone(),
            ..Facts::default()
        }
    }
}

/// What a cloud says of a machine that it once vouched for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// It is running or stopped.
    Present,
    /// The cloud does not list it in its own account and location. The list can lag, so the machine counts as gone only
    /// if this lasts.
    Absent,
    Gone,
}

/// kops gives the last to nodes that run only an API server.
pub const CONTROL_PLANE_LABELS: [&str; 3] =
    ["node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master", "node-role.kubernetes.io/api-server"];

/// Whether these are a control-plane Node's labels. No kubelet may set such a label for itself.
pub fn marks_control_plane(labels: &BTreeMap<String, String>) -> bool {
    CONTROL_PLANE_LABELS.iter().any(|label| labels.contains_key(*label))
}

/// What the cluster shows of a node, whatever its cloud says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeState {
    ControlPlane,
    /// Something renews its Lease.
    Running,
    /// The Node exists, but nothing renews its Lease.
    Silent,
    Deleted,
    /// Its Node or Lease could not be read, so it may be in any of the states above.
    Unreadable,
    /// There is no cluster to ask.
    Unknown,
}
