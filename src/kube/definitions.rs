//! Generates the chart's CustomResourceDefinitions from our types, for the tests that keep the two the same.

use kube::CustomResourceExt;
use serde_json::{Value, json};

const HEADER: &str = "\
# Generated from the Rust types by `UPDATE_CRDS=1 cargo test --lib crd`.
# Helm does not upgrade CRDs, so every level keeps the fields that this schema does not know.
";

/// Fails if the chart's file is not what the type generates. With `UPDATE_CRDS` set, it rewrites the file first.
pub fn assert_current<K: CustomResourceExt>(file: &str) {
    let mut definition = serde_json::to_value(K::crd()).unwrap();
    // Deleting a definition deletes its objects, so neither Helm, Argo CD nor Flux may prune it.
    definition["metadata"]["annotations"] = json!({
        "helm.sh/resource-policy": "keep",
        "argocd.argoproj.io/sync-options": "Prune=false,Delete=false",
        "kustomize.toolkit.fluxcd.io/prune": "disabled",
    });
    // The API server drops empty lists, which a GitOps tool would then show as drift.
    for path in ["/spec/names", "/spec/versions/0"] {
        let fields = definition.pointer_mut(path).unwrap().as_object_mut().unwrap();
        fields.retain(|_, value| *value != json!([]) && *value != json!({}));
    }
    loosen(definition.pointer_mut("/spec/versions/0/schema/openAPIV3Schema").unwrap());
    let generated = format!("{HEADER}{}", serde_saphyr::to_string(&definition).unwrap());
    let path = format!("{}/charts/node-authorizer/crds/{file}", env!("CARGO_MANIFEST_DIR"));
    if std::env::var_os("UPDATE_CRDS").is_some() {
        std::fs::write(&path, &generated).unwrap();
    }
    assert!(std::fs::read_to_string(&path).unwrap() == generated, "{path} is stale; its first line has the command");
}

/// Makes the API server store exactly what a replica wrote. It would otherwise add defaults and drop unknown fields.
fn loosen(schema: &mut Value) {
    let Some(keywords) = schema.as_object_mut() else { return };
    keywords.retain(|keyword, _| !["default", "nullable", "title"].contains(&keyword.as_str()));
    // The API server warns of formats that it does not know, such as `uint64`.
    keywords.retain(|keyword, value| keyword != "format" || *value == "date-time" || *value == "int64");
    if let Some(fields) = keywords.get_mut("properties").and_then(Value::as_object_mut) {
        fields.values_mut().for_each(loosen);
        keywords.remove("additionalProperties");
        keywords.insert("x-kubernetes-preserve-unknown-fields".to_owned(), json!(true));
    }
    for keyword in ["items", "additionalProperties"] {
        keywords.get_mut(keyword).into_iter().for_each(loosen);
    }
}
