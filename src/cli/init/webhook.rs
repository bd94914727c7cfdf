//! The files with which an API server asks the server about revoked nodes. They are not needed for joins.
//!
//! An API server exits if one of them names a file that its pod lacks, so nothing here is taken for granted.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::bundled::webhook_kubeconfig;
use super::folder::{AUTHORIZATION_FILE, File, PATCH_FILE};
use super::options::Provisioner;
use super::plan::{Plan, SERVER_PORT};
use super::reader::items;
use super::yaml::yaml_text;
use crate::cli::output::warn;

const HOST_FOLDER: &str = "/etc/kubernetes/node-authorizer";
const CONFIG_FILE: &str = "/etc/kubernetes/node-authorizer/authorization-config.yaml";
const VOLUME: &str = "node-authorizer";
const BY_HAND: &str = "add the webhook by hand, as docs/tasks/authorization-webhook.md shows";

pub fn files(plan: &Plan) -> Result<Vec<File>> {
    if plan.provisioner == Provisioner::Kops || plan.is_before_1_32() {
        return Ok(Vec::new());
    }
    let kubeconfig = webhook_kubeconfig(&plan.server_name.to_string(), &ca(plan))
        .replace(&format!("127.0.0.1:{SERVER_PORT}"), &format!("127.0.0.1:{}", plan.server_port));
    let mut files = vec![File::new("webhook/webhook.conf", "", kubeconfig)];
    if has_own_authorizers(plan) {
        warn(format_args!(
            "{AUTHORIZATION_FILE} and {PATCH_FILE} are not written, since the API server has authorizers of its own; {BY_HAND}"
        ));
        return Ok(files);
    }
    let mut authorization = include_str!("../../../docs/examples/authorization-config.yaml").to_owned();
    if plan.cluster.minor_version.is_none() {
        // An API server before 1.32 would not start on v1.
        authorization = authorization.replace("apiserver.config.k8s.io/v1", "apiserver.config.k8s.io/v1beta1");
    }
    files.push(File::new(
        AUTHORIZATION_FILE,
        "Optional: the API server's authorizers, with our webhook",
        authorization,
    ));
    files.extend(patch(plan)?.map(|patch| {
        File::new(PATCH_FILE, "For revocation: the same in kubeadm's config, where an upgrade keeps it", patch)
    }));
    Ok(files)
}

/// The kubeconfig's line for the CAs. The API server's own file of them is sure to be in its pod, and follows a rotation.
fn ca(plan: &Plan) -> String {
    match plan.cluster.api_servers.agreed(|it| it.flag("client-ca-file").filter(|path| path.starts_with('/'))) {
        Ok(path) => format!("certificate-authority: {}", yaml_text(path)),
        Err(_) => format!(
            "# The API server's own file of CAs is not known. Name it here, as certificate-authority, before you rotate the CA.\n    \
             certificate-authority-data: {}",
            BASE64_STANDARD.encode(&plan.ca_pem)
        ),
    }
}

/// Whether our list of authorizers would drop one, by the pods' flags or by kubeadm's config.
fn has_own_authorizers(plan: &Plan) -> bool {
    let is_own = |name: &str, value: &str| match name {
        "authorization-mode" => !["Node,RBAC", "RBAC,Node"].contains(&value),
        "authorization-config" => value != CONFIG_FILE,
        _ => name.starts_with("authorization-"),
    };
    let running = ["authorization-mode", "authorization-config", "authorization-webhook-config-file"];
    let text = |flag: &Value, key: &str| flag.get(key).and_then(Value::as_str).unwrap_or_default().to_owned();
    running.iter().any(|name| plan.cluster.api_servers.values(name).any(|value| is_own(name, value)))
        || configured(plan, "extraArgs").iter().any(|flag| is_own(&text(flag, "name"), &text(flag, "value")))
}

/// A list under `apiServer` in kubeadm's config.
fn configured(plan: &Plan, key: &str) -> Vec<Value> {
    plan.cluster.kubeadm.iter().flat_map(|config| items(config, &format!("/apiServer/{key}"))).cloned().collect()
}

/// Builds the merge patch for kubeadm's config. A merge patch replaces whole lists, so it repeats the flags and volumes
/// that the cluster already has.
fn patch(plan: &Plan) -> Result<Option<String>> {
    let is_older = |config: &Value| config.get("apiVersion").is_some_and(|it| it != "kubeadm.k8s.io/v1beta4");
    if plan.cluster.kubeadm.as_ref().is_some_and(is_older) {
        warn(format_args!("{PATCH_FILE} is not written, since the cluster's kubeadm config is not v1beta4; {BY_HAND}"));
        return Ok(None);
    }
    let has = |entry: &Value, key: &str, wanted: &str| {
        entry.get(key).and_then(Value::as_str).is_some_and(|value| value.trim_end_matches('/') == wanted)
    };
    let mut flags = configured(plan, "extraArgs");
    flags.retain(|flag| !has(flag, "name", "authorization-mode") && !has(flag, "name", "authorization-config"));
    flags.push(json!({ "name": "authorization-config", "value": CONFIG_FILE }));

    // A pod with two mounts at one path does not start.
    let mut volumes = configured(plan, "extraVolumes");
    volumes.retain(|volume| !has(volume, "name", VOLUME) && !has(volume, "mountPath", HOST_FOLDER));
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
