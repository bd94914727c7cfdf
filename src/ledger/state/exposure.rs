//! What a revoked node could reach. It is kept in the record, so that it outlasts the node's pods.

use std::collections::BTreeSet;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::entries::UnknownFields;

/// What the node's pods gave it access to when it was revoked. Each item is NAMESPACE/NAME.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Exposure {
    pub pods: BTreeSet<String>,
    pub secrets: BTreeSet<String>,
    pub service_accounts: BTreeSet<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub eviction: Option<Eviction>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

/// The moment from which no pod named the node, by the API server's clock.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Eviction {
    pub at: Timestamp,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

impl Exposure {
    /// Adds a later finding. If that has pods, an earlier eviction no longer counts.
    pub fn add(&mut self, later: Self) {
        let earlier = self.eviction.take().filter(|_| later.pods.is_empty());
        self.eviction = later.eviction.or(earlier);
        self.pods.extend(later.pods);
        self.secrets.extend(later.secrets);
        self.service_accounts.extend(later.service_accounts);
    }
}
