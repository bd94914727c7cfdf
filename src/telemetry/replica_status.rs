//! What a replica says about itself in its DecisionLog, for `status` and `doctor`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::pki::CaUse;
use crate::text::printable;

/// How many of a notice's nodes are named.
const MOST_NAMES: usize = 5;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ReplicaStatus {
    pub version: String,
    pub is_unready: bool,
    /// Whether its config has `mode: observe`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_observing: bool,
    /// Whatever keeps it from serving joins as its config says.
    pub problems: Vec<String>,
    /// Whether an API server has called its webhook in the last 15 minutes.
    pub webhook_is_called: bool,
    /// When its own certificate and the CAs expire.
    pub expiries: BTreeMap<String, Timestamp>,
    /// What its latest review of the nodes on record found.
    pub notices: Vec<Notice>,
    /// What its latest probe of each API server found.
    pub api_servers: Vec<ApiServerStatus>,
    pub cas: ReplicaCas,
}

/// The cluster's CAs as one replica sees them, by their IDs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ReplicaCas {
    /// Those of cluster.caFile, each with the start of its validity.
    pub bundle: BTreeMap<String, Timestamp>,
    /// It is empty if the replica has no CA key.
    pub signer: String,
    pub own: CaUse,
    /// What its latest handshake with each API server showed, by address.
    pub api_servers: BTreeMap<String, CaUse>,
}

/// Which layers of enforcement one API server has in force.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ApiServerStatus {
    pub address: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layers: Option<Layers>,
    /// Why that is not known.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub error: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Layers {
    pub policy: bool,
    pub admission_webhooks: bool,
    pub authorization_webhook: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Layer {
    Policy,
    AdmissionWebhooks,
    AuthorizationWebhook,
}

impl Layer {
    pub const ALL: [Self; 3] = [Self::Policy, Self::AdmissionWebhooks, Self::AuthorizationWebhook];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Policy => "policy",
            Self::AdmissionWebhooks => "admission-webhooks",
            Self::AuthorizationWebhook => "authorization-webhook",
        }
    }
}

impl ApiServerStatus {
    /// Whether the layer is in force, if that is known.
    pub fn has(&self, layer: Layer) -> Option<bool> {
        self.layers.map(|layers| match layer {
            Layer::Policy => layers.policy,
            Layer::AdmissionWebhooks => layers.admission_webhooks,
            Layer::AuthorizationWebhook => layers.authorization_webhook,
        })
    }
}

/// Something that the rules now say of some nodes on record.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Notice {
    #[schemars(with = "String")]
    pub kind: NoticeKind,
    /// The end of a sentence about those nodes.
    pub text: String,
    pub count: usize,
    /// The first few of them.
    pub nodes: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NoticeKind {
    /// The config would refuse them, and the brake holds that back.
    Held,
    /// A deny rule keeps them from renewing.
    Denied,
    /// No rule admits them any more.
    Refused,
    /// A rule cannot be evaluated for them.
    Undecided,
    /// A join would give them another rule or label.
    Drifted,
    /// A rule adopts Nodes, but not these.
    Unadopted,
    /// The server would have refused or changed something of theirs, but it only observes.
    Observed,
    /// A kind that a later release has added.
    #[default]
    #[serde(other)]
    Other,
}

impl NoticeKind {
    pub const ALL: [Self; 7] =
        [Self::Held, Self::Denied, Self::Refused, Self::Undecided, Self::Drifted, Self::Unadopted, Self::Observed];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Held => "held",
            Self::Denied => "denied",
            Self::Refused => "refused",
            Self::Undecided => "undecided",
            Self::Drifted => "drifted",
            Self::Unadopted => "unadopted",
            Self::Observed => "observed",
            Self::Other => "other",
        }
    }

    /// What the admin can do about it.
    pub fn advice(self) -> &'static str {
        match self {
            Self::Held => {
                "Correct the config. If it is right, run `node-authorizer nodes revoke --rule RULE`, or raise a deny rule's maxNodes."
            }
            Self::Denied => "Replace them before their certificates expire, or correct the rule.",
            Self::Refused => "`node-authorizer config diff` says why. They cannot renew until a rule matches them.",
            Self::Undecided => "`node-authorizer explain NAME` shows which rule, and why.",
            Self::Drifted => "`node-authorizer nodes move --all --dry-run` shows what moving them would change.",
            Self::Unadopted => "`node-authorizer nodes adopt NAME --dry-run` says more.",
            Self::Observed => "Nothing was done. If all of this is right, take `mode: observe` out of the config.",
            Self::Other => "",
        }
    }
}

impl Notice {
    pub fn new(kind: NoticeKind, text: String, nodes: &BTreeSet<String>) -> Self {
        Self {
            kind,
            text: printable(&text),
            count: nodes.len(),
            nodes: nodes.iter().take(MOST_NAMES).cloned().collect(),
        }
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Nodes that {}: {}", self.text, self.nodes.join(", "))?;
        match self.count.saturating_sub(self.nodes.len()) {
            0 => Ok(()),
            more => write!(f, " and {more} more"),
        }
    }
}

/// Every notice that any of the replicas has, once. They review the same nodes, but each has a brake of its own.
pub fn merged_notices<'a>(replicas: impl Iterator<Item = &'a ReplicaStatus>) -> Vec<&'a Notice> {
    let mut all: Vec<&Notice> = replicas.flat_map(|replica| &replica.notices).collect();
    all.sort_by_key(|&notice| (notice.kind, &notice.text, Reverse(notice.count)));
    all.dedup_by_key(|&mut notice| (notice.kind, &notice.text));
    all
}
