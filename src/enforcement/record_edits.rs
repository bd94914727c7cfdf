//! Has an edit of a record by kubectl or the like say who made it, in the record's own history.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::ledger::{Action, Change};
use crate::text::printable;

/// The parts of a NodeJoin that are read. It need not be a valid record.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Record {
    pub metadata: Metadata,
    spec: Map<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Metadata {
    pub uid: String,
}

/// The operations of a JSON patch that adds the entry. `nodes revoke` saves a node's exposure with no entry of its own.
pub fn entry_for(old: &Record, new: &Record, by: &str, now: Timestamp) -> Vec<Value> {
    let keys = old.spec.keys().chain(new.spec.keys()).map(String::as_str);
    let changed: BTreeSet<&str> =
        keys.filter(|key| *key != "exposure" && old.spec.get(*key) != new.spec.get(*key)).collect();
    if changed.is_empty() {
        return Vec::new();
    }
    let detail = printable(&format!("changed {}", Vec::from_iter(changed).join(", ")));
    let change = Change { at: now, action: Action::Edit, by: by.to_owned(), detail, ..Change::default() };
    vec![match new.spec.get("history") {
        Some(_) => json!({ "op": "add", "path": "/spec/history/-", "value": change }),
        None => json!({ "op": "add", "path": "/spec/history", "value": [change] }),
    }]
}
