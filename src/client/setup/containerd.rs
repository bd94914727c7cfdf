//! Finds containerd's cgroup driver. containerd 1.x cannot report it to the kubelet, and pods fail if the two differ.

use std::path::Path;
use std::process::Command;

use crate::client::kubelet_flags::CgroupDriver;

/// Where containerd's config is: the usual place, and then Flatcar's.
const CONFIGS: [&str; 2] = ["etc/containerd/config.toml", "usr/share/containerd/config.toml"];

/// Asks containerd for its driver, since only it knows its defaults and follows its imports. Returns `None` if it
/// cannot be asked.
pub fn cgroup_driver(root: &Path) -> Option<CgroupDriver> {
    let mut containerd = Command::new("containerd");
    match CONFIGS.iter().map(|config| root.join(config)).find(|config| config.exists()) {
        Some(config) => _ = containerd.arg("--config").arg(config),
        // The defaults of this machine's containerd say nothing about an image's.
        None if root != Path::new("/") => return None,
        None => {}
    }
    let output = containerd.args(["config", "dump"]).output().ok().filter(|output| output.status.success())?;
    let uses_systemd =
        String::from_utf8_lossy(&output.stdout).lines().any(|line| line.trim() == "SystemdCgroup = true");
    Some(if uses_systemd { CgroupDriver::Systemd } else { CgroupDriver::Cgroupfs })
}
