//! `node-join install` and `uninstall`: the program, its systemd units and their flags.

mod resolver;
mod runtime;
mod saved_flags;
mod units;

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};

use self::runtime::Runtime;
use self::saved_flags::{COPIED_CA, ENVIRONMENT_FILE};
use self::units::{FINISH, JOIN, REFRESH, TIMER};
use super::disk::{DiskState, has_systemd};
use super::files::*;
use super::kubelet_flags::CgroupDriver;
use super::options::{AUTO, Action, Options};
use super::provers::Provers;
use super::save_flags;
use super::transport::Servers;
use crate::outbound::retry::Failure;
use crate::system::files::{self, PRIVATE, PROGRAM};
use crate::text::report;

const KUBELET: &str = "kubelet.service";

/// Writes the program, and then every other file that differs as one change. Returns a summary.
pub fn install(options: &Options, disk: &mut DiskState, keeps_kubelet_unit: bool) -> Result<String, Failure> {
    let has_kubelet_changed = configure_kubelet(options, disk, keeps_kubelet_unit);
    saved_flags::save(options, disk)?;
    let program = format!("{}/node-join", options.bin_dir.trim_end_matches('/'));
    let (from, to) = (std::env::current_exe().context("cannot find this program")?, under(&disk.root, &program));
    let bytes = || fs::read("/proc/self/exe").context("cannot read this program's own file");
    let advise = |error| anyhow!("{error:#}; give another folder with --bin-dir, such as /opt/bin");
    let is_new_program = from != to && files::update(&to, &bytes()?, PROGRAM).map_err(advise)?;

    units::save_own(disk, &program);
    if disk.has_systemd && (is_new_program || !disk.staged.is_empty()) {
        let restarts_kubelet = has_kubelet_changed || disk.text(RELOAD_OWED) == Some(KUBELET);
        disk.write(RELOAD_OWED, if restarts_kubelet { KUBELET } else { "" }, PRIVATE);
        // An install that does not get the lock replaces this journal, so the note must be the first edit.
        disk.staged.sort_by_key(|(path, _)| path != RELOAD_OWED);
    }
    // It has a journal of its own, because it does not wait for the lock. A join on wrong flags may hold that for good.
    disk.commit(INSTALL_JOURNAL, &format!("installed {program} and its units"), false)?;
    Ok(if disk.has_systemd {
        format!("installed {program} and started its units; `journalctl --follow --unit 'node-join*'` shows the join")
    } else {
        format!("installed {program} and its units, which systemd will start at the next boot")
    })
}

/// Tells systemd of an install. No job is waited for, because the join may be retried for as long as the machine runs,
/// and the kubelet may be waiting for the unit that we run in.
pub fn start_units(options: &Options, disk: &DiskState) -> Result<()> {
    systemctl(&["daemon-reload"])?;
    // Any other run may be inside one of the services, and would stop itself.
    let units: &[&str] = if options.action == Action::Install { &[JOIN, TIMER] } else { &[TIMER] };
    let is_stale = options.action == Action::Install && disk.has(RELOAD_OWED);
    systemctl(&[&[if is_stale { "restart" } else { "start" }, "--no-block"], units].concat())?;
    let stale = [(FINISH, is_stale), (KUBELET, disk.text(RELOAD_OWED) == Some(KUBELET))];
    for (unit, _) in stale.into_iter().filter(|(_, is_stale)| *is_stale) {
        systemctl(&["try-restart", "--no-block", unit])?;
    }
    files::remove(&under(&disk.root, RELOAD_OWED)).map(drop)
}

pub fn uninstall(options: &Options) -> Result<String, Failure> {
    let mut disk = DiskState::read(&options.root, options.layout);
    for unit in [TIMER, REFRESH, JOIN, FINISH] {
        if disk.has_systemd && under(&disk.root, &units::path(unit)).exists() {
            systemctl(&["stop", unit])?;
        }
    }
    let had_drop_in = disk.has(KUBELET_DROP_IN) || disk.has(KUBELET_CONFIG);
    disk.remove(&[KUBELET_DROP_IN, KUBELET_CONFIG, COPIED_CA, ENVIRONMENT_FILE, RELOAD_OWED]);
    units::remove_own(&mut disk);
    disk.remove(&[INSTALL_JOURNAL]);
    if disk.staged.is_empty() {
        return Ok("nothing is installed".to_owned());
    }
    let summary = "removed the program, its units and their flags; the credentials and the join secret stay";
    disk.commit(INSTALL_JOURNAL, summary, false)?;
    if disk.has_systemd {
        systemctl(&["daemon-reload"])?;
    }
    if had_drop_in {
        report(
            "node-join: warning: a running kubelet carries on, but its unit has lost its flags; give it others before \
             it restarts",
        );
    }
    Ok(summary.to_owned())
}

/// Refuses flags that would make the unit fail at every boot.
pub fn check_flags(options: &Options) -> Result<(), Failure> {
    // Skip `auto` while an image is being built, because that does not happen on the platform that it will boot on.
    if options.authorizer != AUTO || has_systemd(&options.root) {
        Provers::new(options)?;
    }
    // Each machine's own certificate may come later, and must not be in an image. The unit waits for it.
    match options.tls_cert.iter().chain(&options.tls_key).find(|file| !file.exists()) {
        Some(file) => {
            options.discovery.local_roots()?;
            report(format_args!("node-join: warning: the machine cannot join until it has {}", file.display()));
        }
        None => _ = Servers::new(options, None)?,
    }
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/._-".contains(&byte);
    if !options.bin_dir.starts_with('/') || !options.bin_dir.bytes().all(is_plain) {
        return Err(Failure::Usage("--bin-dir must be an absolute path of letters, digits and /._-".to_owned()));
    }
    Ok(())
}

/// Stages the kubelet's unit and settings, and returns whether the kubelet must restart on them.
fn configure_kubelet(options: &Options, disk: &mut DiskState, keeps_kubelet_unit: bool) -> bool {
    save_flags::arguments(disk, &options.kubelet);
    // kubeadm's unit does not read those arguments.
    let unread = if disk.layout == Layout::KubeadmJoin { disk.staged.len() } else { 0 };
    if unread > 0 && !disk.awaits_kubeadm() {
        let why = format!("kubeadm has written the kubelet's flags already; change them in {KUBEADM_FLAGS}");
        report(format_args!("node-join: warning: {why}"));
    }
    // A kubelet that has run keeps its driver, since a change would orphan its pods' cgroups.
    let is_new = !disk.has(disk.layout.kubeconfig()) && !disk.has(CGROUP_DRIVER);
    let runtime = (is_new || (!keeps_kubelet_unit && disk.layout != Layout::KubeadmJoin && !disk.has(KUBELET_CONFIG)))
        .then(|| Runtime::find(options, disk))
        .flatten();
    let driver = options.kubelet.cgroup_driver.or_else(|| is_new.then(|| ask_for_driver(runtime, disk))?);
    driver.into_iter().for_each(|driver| save_flags::cgroup_driver(disk, driver));
    if disk.layout == Layout::KubeadmJoin {
        disk.remove(&[KUBELET_DROP_IN, KUBELET_CONFIG]);
    } else if !keeps_kubelet_unit {
        // An existing config may have been edited, or have settings that running pods depend on.
        if !disk.has(KUBELET_CONFIG) {
            units::save_kubelet_config(disk, &host_settings(options, disk, runtime));
        }
        units::save_kubelet_drop_in(disk);
    }
    disk.staged.len() > unread
}

fn ask_for_driver(runtime: Option<Runtime>, disk: &DiskState) -> Option<CgroupDriver> {
    let driver = runtime
        .context("neither containerd, CRI-O nor cri-dockerd was found")
        .and_then(|runtime| runtime.cgroup_driver(disk));
    let warn = |why: &anyhow::Error| {
        report(format_args!(
            "node-join: warning: cannot ask the container runtime for its cgroup driver: {why:#}. Mend that, or if the \
             driver is not systemd, give --cgroup-driver"
        ));
    };
    driver.inspect_err(warn).ok()
}

/// The kubelet's settings that differ on this host from its defaults. kubeadm finds the same for the nodes that it joins.
fn host_settings(options: &Options, disk: &DiskState, runtime: Option<Runtime>) -> Vec<(&'static str, String)> {
    let has_own_resolver = options.kubelet.kubelet_args.iter().any(|argument| argument.name == "resolv-conf");
    let resolver = if has_own_resolver { Ok(None) } else { resolver::for_pods(disk) };
    let resolver = resolver.inspect_err(|why| report(format_args!("node-join: warning: {why}"))).unwrap_or_default();
    let endpoint = runtime.filter(|it| *it != Runtime::Containerd).map(|it| format!("unix://{}", it.socket()));
    let all = [("resolvConf", resolver.map(str::to_owned)), ("containerRuntimeEndpoint", endpoint)];
    all.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
}

fn systemctl(arguments: &[&str]) -> Result<()> {
    let status = Command::new("systemctl").args(arguments).status().context("cannot run systemctl")?;
    ensure!(status.success(), "`systemctl {}` ended with {status}", arguments.join(" "));
    Ok(())
}
