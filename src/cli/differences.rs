//! Describes how what a rule gives a node changes, for `config diff` and `nodes move`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::policy::Terms;
use crate::text::duration;

/// One thing that changes. Null stands for "not set".
#[derive(Serialize)]
pub struct Difference {
    /// Such as `rule`, `label KEY`, `taint KEY:EFFECT`, `setting PATH` or `lifetime`.
    pub what: String,
    from: Value,
    to: Value,
}

impl Difference {
    pub fn of_rule(from: &str, to: &str) -> Option<Self> {
        (from != to).then(|| Self { what: "rule".to_owned(), from: json!(from), to: json!(to) })
    }

    pub fn between(before: &Terms, after: &Terms) -> Vec<Self> {
        let before = flatten(before);
        let after = flatten(after);
        let value = |all: &BTreeMap<String, Value>, what: &String| all.get(what).cloned().unwrap_or_default();
        let names: BTreeSet<&String> = before.keys().chain(after.keys()).collect();
        let all = names.into_iter().map(|what| Self {
            what: what.clone(),
            from: value(&before, what),
            to: value(&after, what),
        });
        all.filter(|it| it.from != it.to).collect()
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self { what, from: Value::Null, to } => write!(f, "{what} is added as {to}"),
            Self { what, from, to: Value::Null } => write!(f, "{what} is removed, and was {from}"),
            Self { what, from, to } => write!(f, "{what} changes from {from} to {to}"),
        }
    }
}

fn flatten(
    Terms { kubelet, lifetime, has_serving_certificate, serving_addresses, .. }: &Terms,
) -> BTreeMap<String, Value> {
    let mut all = BTreeMap::from([
        ("lifetime".to_owned(), json!(duration::show(*lifetime))),
        ("servingCertificate".to_owned(), json!(has_serving_certificate)),
    ]);
    let ranges: Vec<String> = serving_addresses.iter().map(ToString::to_string).collect();
    all.extend((!ranges.is_empty()).then(|| ("servingAddresses".to_owned(), json!(ranges))));
    all.extend(kubelet.labels.iter().map(|(key, value)| (format!("label {key}"), json!(value))));
    all.extend(kubelet.taints.iter().map(|it| (format!("taint {}:{}", it.key, it.effect), json!(it.value))));
    add_settings(&mut all, "setting ", &kubelet.config);
    all
}

fn add_settings(all: &mut BTreeMap<String, Value>, prefix: &str, settings: &Map<String, Value>) {
    for (key, value) in settings {
        match value {
            Value::Object(inner) if !inner.is_empty() => add_settings(all, &format!("{prefix}{key}."), inner),
            other => _ = all.insert(format!("{prefix}{key}"), other.clone()),
        }
    }
}
