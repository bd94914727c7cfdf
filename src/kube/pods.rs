//! The pods that name a node, and the Secrets that the API server lets that node read for them.

use std::collections::BTreeSet;

use kube::api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Preconditions};
use kube::{Api, Client, ResourceExt};
use serde_json::Value;

use super::calls::{CallError, call, list_matching};
use super::clamped::Clamped;

/// The fields, anywhere in the spec of a pod or a volume, whose `name` is that of a Secret that the node may read.
const SECRET_REFERENCES: [&str; 7] = [
    "secret",
    "secretRef",
    "secretKeyRef",
    "imagePullSecrets",
    "nodePublishSecretRef",
    "nodeStageSecretRef",
    "nodeExpandSecretRef",
];

pub struct Pod {
    namespace: String,
    name: String,
    uid: Option<String>,
    spec: Value,
    /// A kubelet makes these for its static pods. They can refer to no Secret and no account.
    pub is_mirror: bool,
    pub is_of_stateful_set: bool,
}

/// Includes those that are terminating or have finished, since the node can read their Secrets too.
pub async fn on_node(client: &Client, node: &str) -> Result<Vec<Pod>, CallError> {
    let pod = |Clamped(object): Clamped<DynamicObject>| {
        Some(Pod {
            namespace: object.namespace()?,
            name: object.name_any(),
            uid: object.uid(),
            is_mirror: object.annotations().contains_key("kubernetes.io/config.mirror"),
            is_of_stateful_set: object.owner_references().iter().any(|owner| owner.kind == "StatefulSet"),
            spec: object.data.get("spec")?.clone(),
        })
    };
    let params = ListParams::default().fields(&format!("spec.nodeName={node}"));
    list_matching("list the node's pods", &api(client, "Pod", None), params, pod).await
}

impl Pod {
    /// NAMESPACE/NAME.
    pub fn id(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    pub fn service_account(&self) -> Option<String> {
        Some(format!("{}/{}", self.namespace, self.spec.get("serviceAccountName")?.as_str()?))
    }

    /// Its own Secrets, and those of its persistent volumes.
    pub async fn secrets(&self, client: &Client) -> Result<BTreeSet<String>, CallError> {
        let mut secrets = BTreeSet::new();
        find_secrets(&self.spec, &self.namespace, &mut secrets);
        let claims = api(client, "PersistentVolumeClaim", Some(&self.namespace));
        for name in self.claims() {
            let claim = call("get a PersistentVolumeClaim", claims.get_opt(&name)).await?;
            let Some(name) = claim.as_ref().and_then(|it| it.0.data.pointer("/spec/volumeName")?.as_str()) else {
                continue;
            };
            let volume = call("get a PersistentVolume", api(client, "PersistentVolume", None).get_opt(name)).await?;
            volume.iter().for_each(|volume| find_secrets(&volume.0.data, &self.namespace, &mut secrets));
        }
        Ok(secrets)
    }

    /// Removes the object without waiting for the kubelet. The containers may go on running.
    pub async fn force_delete(&self, client: &Client) -> Result<(), CallError> {
        let preconditions = Preconditions { uid: self.uid.clone(), resource_version: None };
        let params = DeleteParams::default().grace_period(0).preconditions(preconditions);
        match call("delete a pod", api(client, "Pod", Some(&self.namespace)).delete(&self.name, &params)).await {
            Err(error) if !error.is_not_found() && !error.is_conflict() => Err(error),
            _ => Ok(()),
        }
    }

    fn claims(&self) -> Vec<String> {
        let claim = |volume: &Value| match volume.get("ephemeral") {
            Some(_) => Some(format!("{}-{}", self.name, volume.get("name")?.as_str()?)),
            None => Some(volume.pointer("/persistentVolumeClaim/claimName")?.as_str()?.to_owned()),
        };
        self.spec.get("volumes").and_then(Value::as_array).into_iter().flatten().filter_map(claim).collect()
    }
}

/// Untyped, so that a field which a later Kubernetes adds is searched too.
fn api(client: &Client, kind: &str, namespace: Option<&str>) -> Api<Clamped<DynamicObject>> {
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", kind));
    match namespace {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, &resource),
        None => Api::all_with(client.clone(), &resource),
    }
}

fn find_secrets(value: &Value, namespace: &str, found: &mut BTreeSet<String>) {
    let id = |object: &Value, name: &str, own_namespace: &str| {
        let namespace =
            object.get(own_namespace).and_then(Value::as_str).filter(|it| !it.is_empty()).unwrap_or(namespace);
        Some(format!("{namespace}/{}", object.get(name)?.as_str()?))
    };
    found.extend(id(value, "secretName", "secretNamespace"));
    for (key, inner) in value.as_object().into_iter().flatten() {
        if SECRET_REFERENCES.contains(&key.as_str()) {
            let references = inner.as_array().map_or(std::slice::from_ref(inner), Vec::as_slice);
            found.extend(references.iter().filter_map(|reference| id(reference, "name", "namespace")));
        }
        find_secrets(inner, namespace, found);
    }
    value.as_array().into_iter().flatten().for_each(|item| find_secrets(item, namespace, found));
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn finds_each_way_in_which_a_pod_or_a_volume_names_a_secret_and_nothing_else() {
        let spec = json!({
            "imagePullSecrets": [{"name": "a"}],
            "initContainers": [{"name": "no", "envFrom": [{"secretRef": {"name": "b"}}, {"configMapRef": {"name": "no"}}]}],
            "ephemeralContainers": [{"env": [{"name": "secretName", "valueFrom": {"secretKeyRef": {"name": "c", "key": "no"}}}]}],
            "volumes": [
                {"name": "no", "secret": {"secretName": "d"}},
                {"projected": {"sources": [{"secret": {"name": "e"}}, {"configMap": {"name": "no"}}]}},
                {"csi": {"nodePublishSecretRef": {"name": "f"}}},
            ],
            "csi": {"nodeStageSecretRef": {"name": "g", "namespace": "storage"}, "controllerPublishSecretRef": {"name": "no"}},
            "azureFile": {"secretName": "h", "secretNamespace": "storage"},
        });
        let mut found = BTreeSet::new();
        find_secrets(&spec, "web", &mut found);
        assert_eq!(Vec::from_iter(found).join(" "), "storage/g storage/h web/a web/b web/c web/d web/e web/f");
    }
}
