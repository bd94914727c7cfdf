//! Which facts an authorizer gives, and so what a rule for it may say.

use jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::facts::{APPROVED_BY, Facts};

#[derive(Default)]
pub struct FactSchema {
    /// A rule for this name applies to every authorizer of the family. It also starts each machine's ID.
    pub family: &'static str,
    pub keys: Vec<Key>,
    /// A rule must match on at least one key of each of these groups.
    pub required: Vec<Vec<String>>,
    /// The values that a rule's `nodeName` can have, with the default first.
    pub namings: &'static [&'static str],
    /// Whether a cloud gives the machine's addresses and start time.
    pub has_cloud: bool,
    /// Whether the caller picks its own name.
    pub self_named: bool,
    /// Set if a machine needs the admin's approval. It does not under a rule that matches on one of these keys.
    pub approval_unless: Option<&'static [&'static str]>,
    /// Whether the proof needs nothing from the machine's disk, and cannot be copied from the machine.
    pub outlives_disk: bool,
    /// Whether the config declares the keys, so that `keys` is complete only for an authorizer that is on.
    pub has_declared_keys: bool,
}

/// A key of a rule's `match`.
#[derive(Clone)]
pub struct Key {
    pub name: String,
    /// Whether it holds a map, as `tags` does.
    pub is_map: bool,
    /// Whether a machine can have several values for it.
    pub is_list: bool,
    /// Turns a value that the admin gives into the spellings that a real machine would have, in the same order.
    pub spell: fn(&str, &Facts) -> Vec<String>,
    /// Whether it says only who owns a machine or where it is, and nothing about its purpose.
    pub is_broad: bool,
    /// Whether the cloud may fill it in some time after boot.
    pub arrives_late: bool,
    /// Whether a value in a rule could ever match. One that cannot is a typo, and would lock nodes out.
    pub accepts: fn(&str) -> bool,
    /// Whether the cloud allows such a value. One that it does not only gets a warning, since earlier releases took it.
    pub is_possible: fn(&str) -> bool,
    pub example: &'static str,
    /// The value that is required if a rule leaves the key out.
    pub default: Option<&'static str>,
    /// The key whose value says why a machine lacks this one.
    pub explained_by: Option<&'static str>,
}

impl FactSchema {
    pub fn key(&self, name: &str) -> Option<&Key> {
        self.keys.iter().find(|key| key.name == name)
    }

    /// Whether a rule's machines need the admin's approval, given which keys the rule matches on.
    pub fn needs_approval(&self, matches_on: impl Fn(&str) -> bool) -> bool {
        self.approval_unless.is_some_and(|keys| !keys.iter().any(|key| matches_on(key)))
    }

    /// The facts as `when` and `explain` see them. Every fact is there, and is empty if the machine has none.
    pub fn view(&self, facts: &Facts, now: Timestamp) -> Map<String, Value> {
        let age = facts.started_at.map_or(0, |start| now.duration_since(start).as_secs().max(0));
        let mut view = Map::new();
        view.insert("id".to_owned(), json!(facts.id));
        view.insert("providerId".to_owned(), json!(facts.provider_id));
        view.insert("addresses".to_owned(), json!(facts.addresses));
        view.insert("ageSeconds".to_owned(), json!(age));
        for naming in self.namings {
            view.insert((*naming).to_owned(), json!(facts.names.get(*naming).map_or("", String::as_str)));
        }
        for key in &self.keys {
            let values = facts.values.get(&key.name).map(Vec::as_slice).unwrap_or_default();
            let value = match (key.is_map, key.is_list) {
                (true, _) => json!(facts.maps.get(&key.name).cloned().unwrap_or_default()),
                (_, true) => json!(values),
                _ => json!(values.first().map_or("", String::as_str)),
            };
            view.insert(key.name.clone(), value);
        }
        view
    }
}

impl Key {
    /// The key `lifecycle`, which every cloud has. [`Facts::set_lifecycle`] sets it.
    pub fn lifecycle() -> Self {
        Self {
            is_broad: true,
            ..Self::new("lifecycle", |value| ["spot", "on-demand"].contains(&value), "spot or on-demand")
        }
    }

    /// The key `approvedBy`, which a machine has once the admin has approved it.
    pub fn approved_by() -> Self {
        Self::new(APPROVED_BY, |_| true, "the admin's user name")
    }

    pub fn new(name: &str, accepts: fn(&str) -> bool, example: &'static str) -> Self {
        Self {
            name: name.to_owned(),
            is_map: false,
            is_list: false,
            spell: |value, _| vec![value.to_owned()],
            is_broad: false,
            arrives_late: false,
            accepts,
            is_possible: |_| true,
            example,
            default: None,
            explained_by: None,
        }
    }
}
