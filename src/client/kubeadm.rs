//! `kubeadm join`, and the files that it reads.

use std::io::{BufRead, BufReader};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::thread::JoinHandle;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::disk::DiskState;
use super::files::{CLUSTER_CA, DROP_INS, JOURNAL, KUBEADM_CA, KUBEADM_DISCOVERY, KUBEADM_FLAGS, under};
use super::kubelet_flags::KubeletArg;
use super::save_flags::saved_arguments;
use crate::pki;
use crate::system::files::{PRIVATE, PUBLIC};
use crate::text::report;

const CONFIG: &str = "/var/lib/node-authorizer/kubeadm-join.yaml";

/// Stages kubeadm's config, from the node's name and its saved flags, unless kubeadm has run.
pub(super) fn save_config(disk: &mut DiskState) -> Result<()> {
    let Some(name) = disk.variable("NODE_NAME=").filter(|_| disk.awaits_kubeadm()) else { return Ok(()) };
    let provider_id = disk.variable("PROVIDER_ID=").unwrap_or_default();
    let settings = serde_saphyr::to_string(&join_settings(name, provider_id, saved_arguments(disk)))?;
    let header = "# node-join writes this file anew. Add flags with --kubelet-arg and --kubeadm-arg.";
    disk.write(
        CONFIG,
        format!("{header}\napiVersion: kubeadm.k8s.io/v1beta4\nkind: JoinConfiguration\n{settings}"),
        PRIVATE,
    );
    Ok(())
}

/// The fields of a JoinConfiguration, which Cluster API's templates have too.
pub fn join_settings(node_name: &str, provider_id: &str, given: Vec<KubeletArg>) -> Value {
    let mut arguments = vec![KubeletArg::new("config-dir", DROP_INS), KubeletArg::new("provider-id", provider_id)];
    arguments.retain(|own| !own.value.is_empty() && given.iter().all(|argument| argument.name != own.name));
    arguments.extend(given);
    json!({
        "discovery": { "file": { "kubeConfigPath": KUBEADM_DISCOVERY } },
        "nodeRegistration": { "name": node_name, "kubeletExtraArgs": arguments },
    })
}

/// A `kubeadm join` that this process has started.
pub(super) struct Kubeadm {
    child: Child,
    /// Passes its standard error on, and returns the lines that say why it failed.
    errors: Option<JoinHandle<Vec<String>>>,
}

impl Kubeadm {
    /// kubeadm refuses a machine that has its bootstrap file or its copy of the CAs. The first is from an earlier attempt,
    /// and is removed. The second may be the admin's, so it stays, and passes if it is this cluster's.
    pub fn start(disk: &mut DiskState, arguments: &[String]) -> Result<Self> {
        disk.remove(&[disk.layout.bootstrap_kubeconfig()]);
        save_config(disk)?;
        disk.commit(JOURNAL, "prepared for `kubeadm join`", false)?;
        let [ours, copy] = [CLUSTER_CA, KUBEADM_CA]
            .map(|path| pki::certificates(disk.text(path).unwrap_or_default()).unwrap_or_default());
        // kubeadm takes no other check beside `all`.
        let ignores_all = arguments.iter().any(|it| it.split(['=', ',']).any(|word| word.eq_ignore_ascii_case("all")));
        let mut kubeadm = Command::new("kubeadm");
        kubeadm.args(["join", "--config"]).arg(under(&disk.root, CONFIG)).args(arguments);
        if !ignores_all && copy.iter().any(|ca| ours.contains(ca)) {
            kubeadm.arg(format!("--ignore-preflight-errors=FileAvailable-{}", KUBEADM_CA.replace('/', "-")));
        }
        let mut child =
            kubeadm.stderr(Stdio::piped()).spawn().context("cannot run kubeadm; install it in the node's image")?;
        let errors =
            child.stderr.take().map(|stderr| std::thread::Builder::new().spawn(|| pass_on(stderr))).transpose()?;
        Ok(Self { child, errors })
    }

    /// Whether it is still running. It is an error if it has failed.
    pub fn is_running(&mut self) -> Result<bool> {
        let Some(status) = self.child.try_wait().context("cannot wait for kubeadm")? else { return Ok(true) };
        let errors = self.errors.take().and_then(|thread| thread.join().ok()).unwrap_or_default();
        ensure!(status.success(), "`kubeadm join` ended with {status}: {}", errors.join("; "));
        Ok(false)
    }
}

/// Prints each line. Returns the preflight checks that failed, or else the last error, or else the first line.
fn pass_on(stderr: ChildStderr) -> Vec<String> {
    let (mut checks, mut error) = (Vec::new(), None);
    for line in BufReader::new(stderr).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line);
        report(&line);
        if line.trim().starts_with("[ERROR") {
            checks.push(line.trim().to_owned());
        } else if error.is_none() || line.to_ascii_lowercase().starts_with("error") {
            error = Some(line.into_owned());
        }
    }
    if checks.is_empty() { error.into_iter().collect() } else { checks }
}

/// Removes kubeadm's copy of the CAs if it came from us. If it is another cluster's, kubeadm should refuse the machine.
pub(super) fn remove_own_cas(disk: &mut DiskState) {
    if disk.has(CLUSTER_CA) && disk.text(KUBEADM_CA) == disk.text(CLUSTER_CA) && !is_control_plane(disk) {
        disk.remove(&[KUBEADM_CA]);
    }
}

/// Puts `cas` in place of `earlier` in kubeadm's copy, and keeps any that the admin has added. A control-plane node's is
/// left alone, and so is one that has none of either.
pub(super) fn update_cas(disk: &mut DiskState, earlier: &[pki::Certificate], cas: &[pki::Certificate]) {
    let copy = pki::certificates(disk.text(KUBEADM_CA).unwrap_or_default()).unwrap_or_default();
    let added: Vec<_> = copy.iter().filter(|ca| !earlier.contains(ca) && !cas.contains(ca)).collect();
    let is_current = cas.iter().all(|ca| copy.contains(ca)) && copy.len() == cas.len() + added.len();
    if disk.has(KUBEADM_FLAGS) && !is_control_plane(disk) && added.len() < copy.len() && !is_current {
        disk.write(KUBEADM_CA, pki::to_pem(cas.iter().chain(added)), PUBLIC);
    }
}

fn is_control_plane(disk: &DiskState) -> bool {
    under(&disk.root, KUBEADM_CA).with_extension("key").exists()
}
