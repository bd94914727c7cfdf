//! The settings that the admin gives to kubelets.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Kubelet {
    /// Fields of a KubeletConfiguration.
    pub config: Map<String, Value>,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Taint {
    pub key: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub value: String,
    pub effect: String,
}

impl Kubelet {
    /// Renders a file for the kubelet's `--config-dir`. It is JSON, so that no YAML parser can misread a value.
    pub fn drop_in(&self) -> String {
        let mut config = self.config.clone();
        config.insert("apiVersion".to_owned(), "kubelet.config.k8s.io/v1beta1".into());
        config.insert("kind".to_owned(), "KubeletConfiguration".into());
        if !self.taints.is_empty() {
            config.insert("registerWithTaints".to_owned(), serde_json::json!(self.taints));
        }
        format!("{:#}\n", Value::Object(config))
    }
}
