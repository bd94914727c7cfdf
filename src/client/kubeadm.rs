//! `kubeadm join`, and the files that it reads.

use std::fs;
use std::path::Path;
use std::process::{Child, Command};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::check_reply::Checked;
use super::files::{DROP_INS, NodeFiles, STATE};
use super::kubelet_flags::{KubeletArg, KubeletFlags};
use crate::system::files::{self, PRIVATE};

/// The name of a kubeconfig that holds the token. kubeadm then needs no bootstrap signer, and also uses the file for
/// the kubelet's CSR.
pub const DISCOVERY: &str = "kubeadm-discovery.conf";
const CONFIG: &str = "kubeadm-join.yaml";

pub(super) fn write(state: &Path, reply: &Checked, discovery: &str, flags: &KubeletFlags) -> Result<()> {
    files::write(&state.join(DISCOVERY), discovery, PRIVATE)?;
    let config = with_kind(join_settings(reply.node_name.as_str(), reply.provider_id.as_str(), flags));
    let header = "# node-join writes this file anew with each token. Add flags with --kubelet-arg and --kubeadm-arg.";
    files::write(&state.join(CONFIG), &format!("{header}\n{}", serde_saphyr::to_string(&config)?), PRIVATE)
}

/// The fields of a JoinConfiguration, which Cluster API's templates have too.
pub fn join_settings(node_name: &str, provider_id: &str, flags: &KubeletFlags) -> Value {
    let given = flags.arguments();
    let mut arguments = vec![
        KubeletArg::new("config-dir", &format!("/{STATE}/{DROP_INS}")),
        KubeletArg::new("provider-id", provider_id),
    ];
    arguments.retain(|own| !own.value.is_empty() && given.iter().all(|argument| argument.name != own.name));
    arguments.extend(given);
    json!({
        "discovery": { "file": { "kubeConfigPath": format!("/{STATE}/{DISCOVERY}") } },
        "nodeRegistration": { "name": node_name, "kubeletExtraArgs": arguments },
    })
}

fn with_kind(mut settings: Value) -> Value {
    if let Some(fields) = settings.as_object_mut() {
        fields.insert("apiVersion".to_owned(), "kubeadm.k8s.io/v1beta4".into());
        fields.insert("kind".to_owned(), "JoinConfiguration".into());
    }
    settings
}

/// Starts `kubeadm join`. It refuses a machine on which an earlier attempt left files, so those are removed first.
pub(super) fn start(node: &NodeFiles, arguments: &[String]) -> Result<Child> {
    files::remove(node.bootstrap_kubeconfig())?;
    // Remove the CA only if it is ours. If it is another cluster's, kubeadm should refuse the machine.
    let ca = node.root().join("etc/kubernetes/pki/ca.crt");
    if fs::read(&ca).is_ok_and(|left| fs::read(node.state().join("ca.crt")).is_ok_and(|ours| left == ours)) {
        files::remove(&ca)?;
    }
    let mut kubeadm = Command::new("kubeadm");
    kubeadm.args(["join", "--config"]).arg(node.state().join(CONFIG)).args(arguments);
    kubeadm.spawn().context("cannot run kubeadm; install it in the node's image")
}
