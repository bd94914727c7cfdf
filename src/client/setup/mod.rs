//! `node-join install` and `uninstall`: the program, its systemd units and their flags.

mod containerd;
mod saved_flags;
mod units;

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ArgMatches;

use self::saved_flags::SavedFlags;
use self::units::{FINISH, JOIN, REFRESH, TIMER};
use super::files::{Layout, NodeFiles, under};
use super::kubelet_flags::CgroupDriver;
use super::options::{AUTO, Options};
use super::provers::Provers;
use super::transport::Servers;
use crate::outbound::retry::Failure;
use crate::system::files::{self, PROGRAM};
use crate::text::report;

/// Everything is checked before anything is written. A second run changes only what differs.
pub(super) fn install(options: &Options, given: &ArgMatches) -> Result<String, Failure> {
    let root = options.root.as_path();
    let node = NodeFiles::new(root, options.layout);
    check_flags(options)?;
    check_layout_of_kubelet(options, &node)?;
    let keeps_kubelet_unit = keeps_kubelet_unit(options, &node)?;
    let flags = SavedFlags::new(options, given)?;

    let program = format!("{}/node-join", options.bin_dir.trim_end_matches('/'));
    let own_bytes = std::env::current_exe().and_then(fs::read).context("cannot read this program's own file")?;
    let mut join_changed = files::update(&under(root, &program), &own_bytes, PROGRAM)?;
    join_changed |= flags.write(root)?;
    join_changed |= units::write_own(root, &program)?;
    let kubelet_changed = configure_kubelet(options, &node, keeps_kubelet_unit)?;
    units::enable(root)?;

    if !runs_systemd(root) {
        return Ok(format!("installed {program} and its units, which systemd will start at the next boot"));
    }
    systemctl(&["daemon-reload"])?;
    // Do not wait for the join, which may be retried for as long as the machine runs.
    systemctl(&[if join_changed { "restart" } else { "start" }, "--no-block", JOIN, TIMER])?;
    let stale = [(FINISH, join_changed), ("kubelet.service", kubelet_changed)];
    for (unit, _) in stale.into_iter().filter(|(_, is_stale)| *is_stale) {
        systemctl(&["try-restart", "--no-block", unit])?;
    }
    Ok(format!("installed {program} and started its units; `journalctl --follow --unit 'node-join*'` shows the join"))
}

pub(super) fn uninstall(root: &Path) -> Result<String, Failure> {
    let program = units::installed_program(root);
    if runs_systemd(root) {
        for unit in [TIMER, REFRESH, JOIN, FINISH].into_iter().filter(|unit| units::exists(root, unit)) {
            systemctl(&["stop", unit])?;
        }
    }
    let had_drop_in = units::remove_kubelet_drop_in(root)?;
    let mut found = had_drop_in | saved_flags::remove(root)?;
    if let Some(program) = program {
        files::remove(&under(root, &program))?;
    }
    // Remove the units last. If this run has to be repeated, it finds the program's path in one of them.
    found |= units::remove_own(root)?;
    if !found {
        return Ok("nothing is installed".to_owned());
    }
    if runs_systemd(root) {
        systemctl(&["daemon-reload"])?;
    }
    if had_drop_in {
        report(
            "node-join: warning: a running kubelet carries on, but its unit has lost its flags; give it others before \
             it restarts",
        );
    }
    Ok("removed the program, its units and their flags; the credentials and the join secret stay".to_owned())
}

/// Refuses flags that would make the unit fail at every boot.
fn check_flags(options: &Options) -> Result<(), Failure> {
    options.check_layout()?;
    // Skip `auto` while an image is being built, because that does not happen on the platform that it will boot on.
    if options.authorizer != AUTO || runs_systemd(&options.root) {
        Provers::new(options)?;
    }
    // Each machine's own certificate may come later, and must not be in an image. The unit waits for it.
    match options.tls_cert.iter().chain(&options.tls_key).find(|file| !file.exists()) {
        Some(file) => {
            options.discovery.local_roots()?;
            report(format_args!("node-join: warning: the machine cannot join until it has {}", file.display()));
        }
        None => _ = Servers::new(options, Vec::new())?,
    }
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/._-".contains(&byte);
    if !options.bin_dir.starts_with('/') || !options.bin_dir.bytes().all(is_plain) {
        return Err(Failure::Usage("--bin-dir must be an absolute path of letters, digits and /._-".to_owned()));
    }
    Ok(())
}

/// Refuses a layout that differs from that of the existing kubelet. It would restart a working kubelet with flags for
/// files that it does not have.
fn check_layout_of_kubelet(options: &Options, node: &NodeFiles) -> Result<(), Failure> {
    let has_kubeconfig = |layout: Layout| NodeFiles::new(&options.root, layout).kubeconfig().exists();
    let (present, name) = if node.kubeadm_flags().exists() {
        (Layout::KubeadmJoin, "kubeadm-join")
    } else if has_kubeconfig(Layout::Kubeadm) {
        (Layout::Kubeadm, "kubeadm")
    } else if has_kubeconfig(Layout::Kops) {
        (Layout::Kops, "plain")
    } else {
        return Ok(());
    };
    if present != options.layout {
        return Err(Failure::Usage(format!("this machine's kubelet is set up already; give --layout {name}")));
    }
    Ok(())
}

/// Whether to leave the kubelet's unit alone, because something else manages it. A repeated install keeps the first
/// one's choice.
fn keeps_kubelet_unit(options: &Options, node: &NodeFiles) -> Result<bool, Failure> {
    let root = node.root();
    let runs_without_us =
        options.layout != Layout::KubeadmJoin && node.kubeconfig().exists() && !units::has_kubelet_drop_in(root);
    let keeps = options.keep_kubelet_unit || (runs_without_us && units::exists(root, JOIN));
    if runs_without_us && !keeps && !node.has_joined() {
        let why = "something else set up this machine's kubelet; add --keep-kubelet-unit to leave its flags alone";
        return Err(Failure::Usage(why.to_owned()));
    }
    if keeps && !options.kubelet.arguments().is_empty() {
        let why = "the kubelet's unit is kept as it is, so --cloud-provider and --kubelet-arg would have no effect";
        return Err(Failure::Usage(why.to_owned()));
    }
    Ok(keeps)
}

/// Returns whether the kubelet's unit or settings have changed.
fn configure_kubelet(options: &Options, node: &NodeFiles, keeps_kubelet_unit: bool) -> Result<bool> {
    let root = node.root();
    // A kubelet that has run keeps its driver, since a change would orphan its pods' cgroups.
    let is_new = !node.kubeconfig().exists() && !CgroupDriver::drop_in(node).exists();
    let driver = options.kubelet.cgroup_driver.or_else(|| is_new.then(|| containerd::cgroup_driver(root)).flatten());
    let mut changed = driver.map_or(Ok(false), |driver| driver.save(node))?;
    let has_new_arguments = options.kubelet.replace_arguments(node)?;
    if options.layout == Layout::KubeadmJoin {
        if has_new_arguments && !node.awaits_kubeadm() {
            report(
                "node-join: warning: kubeadm has written the kubelet's flags already; change them in \
                 /var/lib/kubelet/kubeadm-flags.env",
            );
        }
        return Ok(units::remove_kubelet_drop_in(root)? || changed);
    }
    if !keeps_kubelet_unit {
        changed |= units::write_kubelet_drop_in(root, options.layout)?;
    }
    Ok(changed || has_new_arguments)
}

/// Whether systemd is running here. It is not for an image that is being built, under `--root` or in a container.
fn runs_systemd(root: &Path) -> bool {
    root == Path::new("/") && Path::new("/run/systemd/system").is_dir()
}

fn systemctl(arguments: &[&str]) -> Result<()> {
    let status = Command::new("systemctl").args(arguments).status().context("cannot run systemctl")?;
    ensure!(status.success(), "`systemctl {}` ended with {status}", arguments.join(" "));
    Ok(())
}
