//! A name's state as a Kubernetes object. Every store holds this same JSON.

use kube::Resource;
use kube::api::ObjectMeta;
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use super::state::{NameState, NodeJoinDefinition, Spec, Transition};

#[derive(Clone, Debug, Serialize, Deserialize, Resource)]
#[resource(inherit = NodeJoinDefinition)]
pub struct NodeJoin {
    #[serde(deserialize_with = "without_managed_fields")]
    pub(super) metadata: ObjectMeta,
    spec: Spec,
    /// `apiVersion`, `kind`, and any field that a later release adds.
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl NodeJoin {
    /// The object to store for a name that has no record yet.
    pub(super) fn first(name: &str, transition: Transition) -> Self {
        Self {
            metadata: ObjectMeta { name: Some(name.to_owned()), ..ObjectMeta::default() },
            spec: Spec { state: transition.into_state(), owned_since_generation: None },
            rest: type_fields().collect(),
        }
    }

    /// The object to store in place of this one. A change of owner is marked with the generation that it will have.
    pub(super) fn next(&self, transition: Transition) -> Self {
        let state = transition.into_state();
        let owned_since_generation = if state.machine() == self.state().machine() {
            self.spec.owned_since_generation
        } else {
            self.metadata.generation.map(|generation| generation.saturating_add(1))
        };
        Self { metadata: self.metadata.clone(), spec: Spec { state, owned_since_generation }, rest: self.rest.clone() }
    }

    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn uid(&self) -> &str {
        self.metadata.uid.as_deref().unwrap_or_default()
    }

    /// When the API server stored it first.
    pub fn created_at(&self) -> Option<jiff::Timestamp> {
        self.metadata.creation_timestamp.as_ref().map(|time| time.0)
    }

    pub fn state(&self) -> &NameState {
        &self.spec.state
    }

    /// The `spec` as it is stored, for display.
    pub fn stored_spec(&self) -> impl Serialize {
        &self.spec
    }

    pub fn has_our_kind(&self) -> bool {
        type_fields().all(|(key, value)| self.rest.get(&key) == Some(&value))
    }

    /// The generation at which the owner took the name over, unless the object was created for it.
    pub(super) fn owned_since_generation(&self) -> Option<i64> {
        self.spec.owned_since_generation
    }

    /// Whether the record has no owner, or has been written again since it got this one. Until then, it may turn out
    /// that the machine already has an older record under another name. The ledger file refuses such a write, so its
    /// records have no generation and are always settled.
    pub(super) fn is_settled(&self) -> bool {
        let owned_since = self.owned_since_generation().unwrap_or(1);
        self.state().owner().is_none() || self.metadata.generation.is_none_or(|generation| generation > owned_since)
    }
}

fn type_fields() -> impl Iterator<Item = (String, Value)> {
    let fields = [("apiVersion", NodeJoin::api_version(&())), ("kind", NodeJoin::kind(&()))];
    fields.into_iter().map(|(key, value)| (key.to_owned(), value.into()))
}

/// Reads metadata without its managed fields. They are half of an object's size, and the API server keeps them if a
/// write leaves them out.
fn without_managed_fields<'de, D: Deserializer<'de>>(from: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    struct Metadata {
        #[serde(default, rename = "managedFields")]
        _managed_fields: IgnoredAny,
        #[serde(flatten)]
        rest: ObjectMeta,
    }
    Ok(Metadata::deserialize(from)?.rest)
}
