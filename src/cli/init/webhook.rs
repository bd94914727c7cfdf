//! The files with which an API server asks the server about revoked nodes. They are not needed for joins.

use anyhow::Result;
use serde_json::{Value, json};

use super::bundled::webhook_kubeconfig;
use super::folder::File;
use super::options::Provisioner;
use super::plan::Plan;
use crate::cli::output::warn;

pub const PATCH_FILE: &str = "kubeadm-patch.yaml";
const HOST_FOLDER: &str = "/etc/kubernetes/node-authorizer";
const VOLUME: &str = "node-authorizer";

pub fn files(plan: &Plan) -> Result<Vec<File>> {
    if plan.provisioner == Provisioner::Kops || plan.is_before_1_32() {
        return Ok(Vec::new());
    }
    let connection = webhook_kubeconfig(&plan.server_name.to_string());
    let authorization = include_str!("../../../docs/examples/authorization-config.yaml").to_owned();
    let mut files = vec![
        File::new(
            "webhook/authorization-config.yaml",
            "Optional: the API server's authorizers, with our webhook",
            authorization,
        ),
        File::new("webhook/webhook.conf", "", connection),
    ];
    files.extend(patch(plan)?.map(|patch| {
        File::new(PATCH_FILE, "For revocation: the same in kubeadm's config, where an upgrade keeps it", patch)
    }));
    Ok(files)
}

/// Builds the merge patch for kubeadm's config. A merge patch replaces whole lists, so it repeats the flags and volumes
/// that the cluster already has.
fn patch(plan: &Plan) -> Result<Option<String>> {
    let list = |key: &str| -> Vec<Value> {
        let list = plan.cluster.kubeadm.as_ref().and_then(|config| config.get("apiServer")?.get(key)?.as_array());
        list.cloned().unwrap_or_default()
    };
    let is_named = |entry: &Value, name: &str| entry.get("name").is_some_and(|it| it == name);
    let config_file = format!("{HOST_FOLDER}/authorization-config.yaml");

    let mut flags = list("extraArgs");
    let replaced = [("authorization-mode", "Node,RBAC"), ("authorization-config", config_file.as_str())];
    flags.retain(|flag| !replaced.iter().any(|(name, value)| *flag == json!({ "name": name, "value": value })));
    let is_older = |config: &Value| config.get("apiVersion").is_some_and(|it| it != "kubeadm.k8s.io/v1beta4");
    let has_own =
        |flag: &Value| flag.get("name").and_then(Value::as_str).is_some_and(|it| it.starts_with("authorization-"));
    if flags.iter().any(has_own) || plan.cluster.kubeadm.as_ref().is_some_and(is_older) {
        warn(format_args!(
            "{PATCH_FILE} is not written, since the cluster's kubeadm config has authorizers of its own or is not \
             v1beta4; add the webhook by hand, as docs/tasks/authorization-webhook.md shows"
        ));
        return Ok(None);
    }
    flags.push(json!({ "name": "authorization-config", "value": config_file }));

    let mut volumes = list("extraVolumes");
    volumes.retain(|volume| !is_named(volume, VOLUME));
    volumes.push(json!({
        "name": VOLUME, "hostPath": HOST_FOLDER, "mountPath": HOST_FOLDER, "readOnly": true, "pathType": "Directory",
    }));
    let patch = json!({
        "apiVersion": "kubeadm.k8s.io/v1beta4",
        "kind": "ClusterConfiguration",
        "apiServer": { "extraArgs": flags, "extraVolumes": volumes },
    });
    let lists = if plan.cluster.kubeadm.is_some() {
        "so they repeat what the cluster had when this was written"
    } else {
        "so first add to them the extraArgs and extraVolumes that your cluster has"
    };
    Ok(Some(format!(
        "# A merge patch for kubeadm's ClusterConfiguration. docs/tasks/authorization-webhook.md shows how to apply it.\n\
         # Its lists replace the cluster's, {lists}.\n\
         # An API server starts only if its host has the files of webhook/ in {HOST_FOLDER}.\n{}",
        serde_saphyr::to_string(&patch)?
    )))
}
