//! `kubeadm join`, and the files that it reads.

use std::process::{Child, Command};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::disk::DiskState;
use super::files::{CLUSTER_CA, DROP_INS, JOURNAL, KUBEADM_CA, under};
use super::kubelet_flags::{KubeletArg, KubeletFlags};
use crate::wire::JoinReply;

/// A kubeconfig with the node's certificate or token. kubeadm then needs no bootstrap signer, and starts the kubelet on it.
pub const DISCOVERY: &str = "/var/lib/node-authorizer/kubeadm-discovery.conf";
pub const CONFIG: &str = "/var/lib/node-authorizer/kubeadm-join.yaml";

pub fn config(reply: &JoinReply, flags: &KubeletFlags) -> Result<String> {
    let settings =
        serde_saphyr::to_string(&join_settings(reply.node_name.as_str(), reply.provider_id.as_str(), flags))?;
    let header = "# node-join writes this file anew at each join. Add flags with --kubelet-arg and --kubeadm-arg.";
    Ok(format!("{header}\napiVersion: kubeadm.k8s.io/v1beta4\nkind: JoinConfiguration\n{settings}"))
}

/// The fields of a JoinConfiguration, which Cluster API's templates have too.
pub fn join_settings(node_name: &str, provider_id: &str, flags: &KubeletFlags) -> Value {
    let given = flags.arguments();
    let mut arguments = vec![KubeletArg::new("config-dir", DROP_INS), KubeletArg::new("provider-id", provider_id)];
    arguments.retain(|own| !own.value.is_empty() && given.iter().all(|argument| argument.name != own.name));
    arguments.extend(given);
    json!({
        "discovery": { "file": { "kubeConfigPath": DISCOVERY } },
        "nodeRegistration": { "name": node_name, "kubeletExtraArgs": arguments },
    })
}

/// Starts `kubeadm join`. It refuses a machine on which an earlier attempt left files, so those are removed first.
pub(super) fn start(disk: &mut DiskState, arguments: &[String]) -> Result<Child> {
    disk.remove(&[disk.layout.bootstrap_kubeconfig()]);
    // Remove the CA only if it is ours. If it is another cluster's, kubeadm should refuse the machine.
    disk.remove(
        (disk.has(CLUSTER_CA) && disk.text(KUBEADM_CA) == disk.text(CLUSTER_CA)).then_some(KUBEADM_CA).as_slice(),
    );
    disk.commit(JOURNAL, "removed what an earlier `kubeadm join` left", false)?;
    let mut kubeadm = Command::new("kubeadm");
    kubeadm.args(["join", "--config"]).arg(under(&disk.root, CONFIG)).args(arguments);
    kubeadm.spawn().context("cannot run kubeadm; install it in the node's image")
}
