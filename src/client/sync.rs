//! Fetches the kubelet's settings, puts new ones on trial, and rolls them back if the kubelet fails with them.

use std::time::Duration;

use anyhow::{Result, anyhow};

use super::certificate::InstalledCertificate;
use super::disk::DiskState;
use super::files::{JOIN_SECRET, JOURNAL, LAST_GOOD_SETTINGS, LEARNT_CAS, REJECTED_SETTINGS, SETTINGS};
use super::options::Options;
use super::transport::Servers;
use super::{api_server, kubelet, rotation};
use crate::outbound::retry::{Deadline, Failure};
use crate::pki::sha256_hex;
use crate::system::files::{PRIVATE, PUBLIC};
use crate::text::report;
use crate::wire::{BIND_PATH, BindReply, JoinSecret, KUBELET_PATH, Kubelet, Reason};

/// How long the kubelet must stay healthy on new settings. The restart command may return before the old kubelet has
/// stopped, so one healthy answer proves nothing.
const HEALTHY_PERIOD: Duration = Duration::from_secs(15);

const REJECTED: &str = "the kubelet did not become healthy with the server's settings, so it keeps its last good ones. \
    Its log has the cause. Correct kubelet.config, or try the same again with `node-join sync --force`";

/// Brings the kubeconfig, the CAs and the settings up to date with the server's, and returns a summary.
pub fn run(options: &Options, disk: &mut DiskState, certificate: &InstalledCertificate) -> Result<String, Failure> {
    let can_restart = options.restart_command.is_some();
    let servers = Servers::new(options, disk.text(LEARNT_CAS))?.as_node(certificate)?;
    let deadline = Deadline::after(options.timeout);
    let secret = disk.text(JOIN_SECRET).and_then(|text| text.trim().parse().ok());
    let new = match (fetch(&servers, disk, &deadline), secret) {
        // The kubelet may have renewed its certificate while no server ran.
        (Err(Failure::Denied { reason: Some(Reason::NotAdopted), .. }), Some(secret)) => {
            show_secret(&servers, &secret, &deadline)?;
            report("node-join: the server had missed the kubelet's certificate, and now has it on record");
            fetch(&servers, disk, &deadline)?
        }
        (outcome, _) => outcome?,
    };
    let new = new.drop_in();
    let (info, roots) = servers.until_answer(&deadline, |server| Ok((server.info()?.clone(), server.roots.clone())))?;
    // The settings are synced even if the kubeconfig cannot be.
    let kubeconfig = api_server::follow(disk, certificate, &info);
    let prefix = if disk.staged.is_empty() { "" } else { "the kubeconfig has the server's API server and CAs; " };
    // After a run by hand, the timer makes the restart.
    disk.commit(JOURNAL, "updated the kubeconfig", can_restart || disk.has_enabled_units)?;
    let learnt = options.discovery.learn(&info.ca_bundle, &roots)?.filter(|_| kubeconfig.is_ok());
    learnt.iter().for_each(|text| disk.write(LEARNT_CAS, text, PUBLIC));
    disk.commit(JOURNAL, "learnt the server's CAs", false)?;

    let was_current = disk.text(SETTINGS) == Some(&new);
    if !was_current && disk.text(REJECTED_SETTINGS) != Some(&new) {
        // A kubelet that is down says nothing about new settings, which may be the fix. It counts as down only after as
        // long as a start may take, since anything may have just restarted it.
        let is_trial = can_restart && kubelet::becomes_healthy(options, disk, Duration::ZERO) == Some(true);
        replace(disk, &new, is_trial);
        disk.commit(JOURNAL, "changed the kubelet's settings", can_restart)?;
        if is_trial && !judge_trial(options, disk)? {
            // If the server cannot be told now, the next run tells it.
            let _ = fetch(&servers, disk, &Deadline::after(options.timeout));
        }
    }
    kubelet::restart(options, disk)?;
    let replaced = kubeconfig.map_err(Failure::from).and_then(|()| rotation::follow(options, disk, &servers));
    if disk.text(SETTINGS) != Some(&new) {
        return Err(anyhow!(REJECTED).into());
    }
    let replaced = if replaced? { "replaced the certificates of an earlier CA; " } else { "" };
    Ok(format!(
        "{prefix}{replaced}the kubelet's settings {}",
        if was_current { "are up to date" } else { "have changed" }
    ))
}

/// Shows the join secret together with the kubelet's certificate, so that the node's record has both.
pub fn show_secret(servers: &Servers<'_>, secret: &JoinSecret, deadline: &Deadline) -> Result<BindReply, Failure> {
    servers.until_answer(deadline, |server| server.post(BIND_PATH, &serde_json::json!({ "joinSecret": secret })))
}

/// The query tells the server which settings this node has rejected, so that the admin hears of it.
pub fn fetch(servers: &Servers<'_>, disk: &DiskState, deadline: &Deadline) -> Result<Kubelet, Failure> {
    let query = disk.text(REJECTED_SETTINGS).map(|text| format!("?rejected={}", sha256_hex(text.as_bytes())));
    let path = format!("{KUBELET_PATH}{}", query.unwrap_or_default());
    servers.until_answer(deadline, |server| server.get(&path))
}

/// Stages the settings that came with a join. A working kubelet keeps its own until `sync` tries the new ones. One that
/// has run before and is down gets them on trial.
pub fn take_from_join(disk: &mut DiskState, settings: &Kubelet) {
    let new = settings.drop_in();
    let is_known = [SETTINGS, REJECTED_SETTINGS].iter().any(|path| disk.text(path) == Some(&new));
    if !disk.has(SETTINGS) || !(is_known || kubelet::is_healthy(disk)) {
        replace(disk, &new, disk.is_live() && disk.has(SETTINGS) && disk.has(disk.layout.kubeconfig()));
    }
}

fn replace(disk: &mut DiskState, new: &str, is_trial: bool) {
    if is_trial && !disk.has(LAST_GOOD_SETTINGS) {
        disk.write(LAST_GOOD_SETTINGS, disk.text(SETTINGS).unwrap_or_default().to_owned(), PRIVATE);
    }
    disk.write(SETTINGS, new, PRIVATE);
}

/// Keeps the settings that are on trial if the kubelet stays healthy, or else rejects them. Returns whether they passed.
pub fn judge_trial(options: &Options, disk: &mut DiskState) -> Result<bool> {
    // A restart command that waits for the kubelet fails if the kubelet dies.
    let restart = kubelet::restart(options, disk).inspect_err(|error| report(format_args!("node-join: {error:#}")));
    // Settings that turn the health port off cannot be judged, so they pass.
    if restart.is_ok() && kubelet::becomes_healthy(options, disk, HEALTHY_PERIOD) != Some(false) {
        disk.remove(&[LAST_GOOD_SETTINGS]);
        return disk.commit(JOURNAL, "kept the kubelet's new settings", false).map(|()| true);
    }
    // The two are equal if an earlier release was interrupted while it rolled back.
    if disk.text(SETTINGS) != disk.text(LAST_GOOD_SETTINGS) {
        disk.write(REJECTED_SETTINGS, disk.text(SETTINGS).unwrap_or_default().to_owned(), PRIVATE);
    }
    roll_back(disk, "the kubelet is not healthy on its new settings")?;
    kubelet::restart(options, disk).map(|()| false)
}

/// Puts the last good settings back. Unless those on trial have been rejected, the next `sync` tries them again.
pub fn roll_back(disk: &mut DiskState, why: &str) -> Result<()> {
    // A kubelet does not start without its `--config-dir`, so one that had no settings gets a drop-in with none.
    let earlier = disk.text(LAST_GOOD_SETTINGS).filter(|text| !text.is_empty());
    disk.write(SETTINGS, earlier.map_or_else(|| Kubelet::default().drop_in(), str::to_owned), PRIVATE);
    disk.remove(&[LAST_GOOD_SETTINGS]);
    report(format_args!("node-join: {why}, so the last good ones are being put back"));
    disk.commit(JOURNAL, "put the kubelet's last good settings back", true)
}
