//! Reads the cluster's objects as plain JSON, for `init`.

use anyhow::Result;
use kube::Client;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::cli::output::warn;
use crate::kube::call;

pub struct Reader(pub Client);

impl Reader {
    /// `None` if there is no such object.
    pub async fn get(&self, path: &str) -> Result<Option<Value>> {
        let request = axum::http::Request::get(path).body(Vec::new())?;
        match call("read the cluster", self.0.request(request)).await {
            Err(error) if error.is_not_found() => Ok(None),
            outcome => Ok(Some(outcome?)),
        }
    }

    /// Returns the object, or null if it does not exist. If it cannot be read, this warns and returns null too.
    pub async fn optional(&self, path: &str) -> Value {
        self.get(path).await.inspect_err(|error| warn(error)).ok().flatten().unwrap_or_default()
    }

    /// The same, for the items of a list.
    pub async fn list(&self, path: &str) -> Vec<Value> {
        field(&self.optional(path).await, "/items").unwrap_or_default()
    }

    pub async fn yaml(&self, namespace: &str, name: &str, key: &str) -> Value {
        yaml_in(&self.optional(&format!("/api/v1/namespaces/{namespace}/configmaps/{name}")).await, key)
    }
}

/// The YAML document under one key of a ConfigMap.
pub fn yaml_in(config_map: &Value, key: &str) -> Value {
    let text: String = field(config_map, &format!("/data/{key}")).unwrap_or_default();
    serde_saphyr::from_str(&text).unwrap_or_default()
}

pub fn field<T: DeserializeOwned>(object: &Value, pointer: &str) -> Option<T> {
    T::deserialize(object.pointer(pointer)?).ok()
}

pub fn items<'a>(object: &'a Value, pointer: &str) -> std::slice::Iter<'a, Value> {
    object.pointer(pointer).and_then(Value::as_array).map(Vec::as_slice).unwrap_or_default().iter()
}
