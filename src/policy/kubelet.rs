//! The `kubelet` blocks of the config file, and how they add up.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use ipnet::IpNet;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::labels_and_taints::{Labels, Taints};
use crate::machine::CONTROL_PLANE_LABELS;
use crate::settings::{AtKey, List, SettingProblem, ensure_at, or_default};
use crate::text::quoted;
use crate::wire::{Kubelet, NodeName, Taint};

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct KubeletSettings {
    /// Fields of a KubeletConfiguration.
    #[serde(deserialize_with = "or_default")]
    config: Map<String, Value>,
    #[serde(deserialize_with = "or_default")]
    #[schemars(extend("default" = {}))]
    labels: Labels,
    /// Labels whose values are CEL expressions over the machine's facts. Null removes one that the cluster's block has.
    #[serde(deserialize_with = "or_default")]
    labels_from: BTreeMap<String, Option<String>>,
    #[serde(deserialize_with = "or_default")]
    taints: List<Taints>,
}

/// The sum of `kubelet` blocks, before `labelsFrom` is evaluated for a machine.
#[derive(Clone, Default)]
pub struct KubeletTemplate {
    pub(super) fixed: Kubelet,
    /// Each computed label's expression.
    pub(super) labels_from: BTreeMap<String, String>,
}

/// The settings that every kubelet starts from. Its DNS server is the tenth address of the first service range.
pub fn defaults(service_cidrs: &[IpNet]) -> KubeletTemplate {
    let tenth = service_cidrs.first().and_then(|cidr| cidr.hosts().filter(|address| *address != cidr.network()).nth(9));
    let config = tenth.map(|address| ("clusterDNS".to_owned(), json!([address]))).into_iter().collect();
    KubeletTemplate { fixed: Kubelet { config, ..Kubelet::default() }, labels_from: BTreeMap::new() }
}

impl KubeletSettings {
    pub(super) fn is_empty(&self) -> bool {
        self.config.is_empty() && self.labels.0.is_empty() && self.labels_from.is_empty() && self.taints.is_empty()
    }

    pub(super) fn label_keys(&self) -> Vec<String> {
        self.labels.0.keys().chain(self.labels_from.keys()).cloned().collect()
    }

    /// Applies these settings on top of `base`. Maps merge key by key, a list replaces a list, and null removes a key.
    pub fn over(&self, base: &KubeletTemplate) -> Result<KubeletTemplate> {
        let KubeletTemplate { fixed: mut merged, mut labels_from } = base.clone();
        for own in ["apiVersion", "kind", "registerWithTaints"] {
            ensure_at!(!self.config.contains_key(own), "config", "leave out {own}, which is filled in");
        }
        merge(&mut merged.config, &self.config).at_key("config")?;
        super::kubelet_fields::check(&mut merged.config).at_key("config")?;
        for (key, value) in &self.labels.0 {
            check("labels", key, value)?;
            merged.labels.insert(key.clone(), value.clone());
            labels_from.remove(key);
        }
        for (key, source) in &self.labels_from {
            check("labelsFrom", key, "")?;
            let Some(source) = source else {
                ensure_at!(
                    base.labels_from.contains_key(key),
                    "labelsFrom",
                    "{key} has no expression, and there is no such entry for it to remove"
                );
                labels_from.remove(key);
                continue;
            };
            ensure_at!(!self.labels.0.contains_key(key), "labelsFrom", "{key} is under `labels` too");
            merged.labels.remove(key);
            labels_from.insert(key.clone(), source.clone());
        }
        for taint @ Taint { key, value, effect } in self.taints.iter().flat_map(|taints| &taints.0) {
            check_taint(taint)?;
            merged.taints.retain(|taint| taint.key != *key || taint.effect != *effect);
            merged.taints.push(Taint { key: key.clone(), value: value.clone(), effect: effect.clone() });
        }
        Ok(KubeletTemplate { fixed: merged, labels_from })
    }
}

fn merge(base: &mut Map<String, Value>, changes: &Map<String, Value>) -> Result<()> {
    // The kubelet's YAML parser reads these as booleans or numbers. Ours reads them as text, with which the kubelet
    // would not start.
    let is_misread = |text: &str| {
        ["yes", "no", "on", "off"].contains(&text.to_ascii_lowercase().as_str())
            || (text.contains('_') && text.replace('_', "").parse::<i64>().is_ok())
    };
    for (key, change) in changes {
        match (base.remove(key), change) {
            (_, Value::Null) => {}
            (_, Value::String(text)) if is_misread(text) => {
                bail!(SettingProblem::new(key, format!("{text:?} would be text; write true, false or plain digits")))
            }
            (old, Value::Object(changes)) => {
                let mut merged = if let Some(Value::Object(old)) = old { old } else { Map::new() };
                merge(&mut merged, changes).at_key(key)?;
                base.insert(key.clone(), merged.into());
            }
            _ => drop(base.insert(key.clone(), change.clone())),
        }
    }
    Ok(())
}

pub fn check_taint(Taint { key, value, effect }: &Taint) -> Result<()> {
    let effects = ["NoSchedule", "PreferNoSchedule", "NoExecute"];
    check("taints", key, value)?;
    ensure_at!(effects.contains(&effect.as_str()), "taints", "an effect is one of {}", effects.join(", "));
    Ok(())
}

/// Checks a label or taint by Kubernetes' own rules, since a kubelet with a bad taint never registers. The rules also
/// make the key and the value safe in a header.
pub fn check(block: &str, key: &str, value: &str) -> Result<()> {
    let is_word = |text: &str| {
        text.len() <= 63
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
            && text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.ends_with(|c: char| c.is_ascii_alphanumeric())
    };
    ensure_at!(
        block == "taints" || !CONTROL_PLANE_LABELS.contains(&key),
        block,
        "{key} marks a control-plane node, which is never refused, so no rule may give it"
    );
    let is_key = key
        .split_once('/')
        .map_or_else(|| is_word(key), |(domain, name)| domain.parse::<NodeName>().is_ok() && is_word(name));
    ensure_at!(
        is_key && (value.is_empty() || is_word(value)),
        block,
        "Kubernetes would not take {key:?} with the value {}",
        quoted(value)
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_dns_server_is_the_tenth_address() {
        for (cidr, tenth) in [
            ("10.67.97.0/24", json!(["10.67.97.10"])),
            ("fd00:1::/108", json!(["fd00:1::a"])),
            ("10.0.0.0/29", Value::Null),
        ] {
            assert_eq!(Value::Object(defaults(&[cidr.parse().unwrap()]).fixed.config)["clusterDNS"], tenth);
        }
    }
}
