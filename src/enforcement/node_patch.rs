//! Corrects what a kubelet writes to its own Node, so that the Node is as its record and its rule say.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::policy::Terms;

type Labels = BTreeMap<String, String>;

/// Every kubelet sets these, and sets them again at each report. They are not taken away because some rule gives them too.
const KUBELETS_OWN: [&str; 5] = [
    "kubernetes.io/hostname",
    "kubernetes.io/os",
    "kubernetes.io/arch",
    "beta.kubernetes.io/os",
    "beta.kubernetes.io/arch",
];

/// The parts of a Node that we read.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Node {
    pub metadata: Metadata,
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Metadata {
    pub labels: Labels,
    pub annotations: Labels,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    #[serde(rename = "providerID")]
    provider_id: String,
    /// They are not parsed further, since a time that we could not read would get the Node past us.
    taints: Vec<Value>,
}

/// What a Node is held to.
pub struct Expected<'a> {
    /// With no cloud, the record has none, and the kubelet may set its own.
    pub provider_id: Option<&'a str>,
    /// Absent if the node's rule has left the config.
    pub terms: Option<Terms>,
    /// Whether any rule gives a label with this key and value.
    pub is_handed_out: &'a (dyn Fn(&str, &str) -> bool + Sync),
}

/// Returns the operations of a JSON patch. `old` is absent at a registration. An update is only kept from making things
/// worse, since the admin and the reconciler may have edited the Node.
pub fn corrections(expected: &Expected<'_>, old: Option<&Node>, new: &Node) -> Vec<Value> {
    let set = |path: &str, value: Value| json!({ "op": "add", "path": path, "value": value });
    let mut patch = Vec::new();
    let labels = labels(expected, old, new);
    if labels != new.metadata.labels {
        patch.push(set("/metadata/labels", json!(labels)));
    }
    let sets_provider_id = old.is_none_or(|old| old.spec.provider_id.is_empty() && !new.spec.provider_id.is_empty());
    if let Some(id) = expected.provider_id.filter(|id| sets_provider_id && *id != new.spec.provider_id) {
        patch.push(set("/spec/providerID", id.into()));
    }
    // NodeRestriction lets a kubelet set taints only at its registration.
    let mut taints = new.spec.taints.clone();
    for wanted in expected.terms.iter().filter(|_| old.is_none()).flat_map(|terms| &terms.kubelet.taints) {
        let is_same = |taint: &&mut Value| {
            taint.get("key").is_some_and(|it| *it == wanted.key)
                && taint.get("effect").is_some_and(|it| *it == wanted.effect)
        };
        match taints.iter_mut().find(is_same) {
            Some(taint) => *taint = json!(wanted),
            None => taints.push(json!(wanted)),
        }
    }
    if taints != new.spec.taints {
        patch.push(set("/spec/taints", json!(taints)));
    }
    patch
}

fn labels(expected: &Expected<'_>, old: Option<&Node>, new: &Node) -> Labels {
    let none = Labels::new();
    let wanted = expected.terms.as_ref().map_or(&none, |terms| &terms.kubelet.labels);
    let (before, sent) = (old.map_or(&none, |old| &old.metadata.labels), &new.metadata.labels);
    let value_of = |key: &String| match (wanted.get(key), sent.get(key)) {
        (_, value) if old.is_some() && value == before.get(key) => value,
        (Some(_), None) if is_restricted(key) => before.get(key),
        (Some(value), _) => Some(value),
        (None, Some(value)) if !KUBELETS_OWN.contains(&key.as_str()) && (expected.is_handed_out)(key, value) => {
            before.get(key)
        }
        (None, value) => value,
    };
    wanted.keys().chain(sent.keys()).filter_map(|key| Some((key.clone(), value_of(key)?.clone()))).collect()
}

/// Whether NodeRestriction may forbid a kubelet this label. It runs again after our patch, and would then refuse the whole
/// registration. The reconciler adds such a label a moment later.
fn is_restricted(key: &str) -> bool {
    let Some((domain, _)) = key.split_once('/') else { return false };
    let is_in = |parent: &&str| domain.strip_suffix(parent).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
    ["kubernetes.io", "k8s.io"].iter().any(is_in) && !["node.kubernetes.io", "kubelet.kubernetes.io"].iter().any(is_in)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The corrections, by path, under a rule that gives `pool=web`, a role and a taint. Another gives `tier=gold`.
    fn corrected(old: Option<Value>, new: Value) -> Value {
        let labels = json!({"pool": "web", "node-role.kubernetes.io/web": ""});
        let kubelet = json!({"labels": labels, "taints": [{"key": "own", "value": "1", "effect": "NoSchedule"}]});
        let kubelet = serde_json::from_value(kubelet).unwrap();
        let terms = Terms {
            own_labels: Vec::new(),
            kubelet,
            awaited_labels: vec![],
            lifetime: Default::default(),
            has_serving_certificate: true,
            serving_addresses: vec![],
        };
        let is_handed_out =
            &|key: &str, value: &str| [("tier", "gold"), ("kubernetes.io/arch", "arm64")].contains(&(key, value));
        let expected = Expected { provider_id: Some("aws:///a/i-1"), terms: Some(terms), is_handed_out };
        let node = |json| serde_json::from_value::<Node>(json).unwrap();
        let patch = corrections(&expected, old.map(node).as_ref(), &node(new));
        patch.into_iter().map(|it| (it["path"].as_str().unwrap().to_owned(), it["value"].clone())).collect()
    }

    #[test]
    fn a_registration_gets_what_the_server_gave_and_keeps_what_is_the_kubelets_own() {
        let sent = json!({
            "metadata": {"labels": {"pool": "db", "tier": "gold", "kubernetes.io/arch": "arm64", "rack": "7"}},
            "spec": {"providerID": "aws:///a/i-2", "taints": [{"key": "own", "effect": "NoSchedule"}, {"key": "capi", "effect": "NoSchedule"}]},
        });
        let expected = json!({
            "/metadata/labels": {"pool": "web", "kubernetes.io/arch": "arm64", "rack": "7"},
            "/spec/providerID": "aws:///a/i-1",
            "/spec/taints": [{"key": "own", "value": "1", "effect": "NoSchedule"}, {"key": "capi", "effect": "NoSchedule"}],
        });
        assert_eq!(corrected(None, sent), expected);
    }

    #[test]
    fn an_update_cannot_take_or_drop_a_rules_label_and_keeps_the_admins() {
        for (old, sent, expected) in [
            (json!({"pool": "web"}), json!({"pool": "web", "tier": "gold"}), json!({"pool": "web"})),
            (json!({"tier": "tin"}), json!({"tier": "gold"}), json!({"tier": "tin"})),
            (json!({"pool": "web"}), json!({}), json!({"pool": "web"})),
            (json!({"pool": "web"}), json!({"pool": "db"}), json!({"pool": "web"})),
            (json!({"tier": "gold"}), json!({"tier": "gold", "rack": "7"}), Value::Null),
            (json!({}), json!({"tier": "tin"}), Value::Null),
        ] {
            let node = |labels: &Value| json!({"metadata": {"labels": labels}});
            assert_eq!(corrected(Some(node(&old)), node(&sent))["/metadata/labels"], expected, "{old} {sent}");
        }
        let late_id = corrected(Some(json!({})), json!({"spec": {"providerID": "aws:///a/i-2"}}));
        assert_eq!(late_id, json!({"/spec/providerID": "aws:///a/i-1"}));
    }
}
