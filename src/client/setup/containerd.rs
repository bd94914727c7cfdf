//! Finds containerd's cgroup driver. Version 1 cannot tell the kubelet, and pods fail if the two differ.

use std::path::Path;
use std::process::Command;

use crate::client::kubelet_flags::CgroupDriver;

/// The usual place, and Flatcar's.
const CONFIGS: [&str; 2] = ["etc/containerd/config.toml", "usr/share/containerd/config.toml"];

/// `None` if containerd cannot be asked. It is asked because only it knows its defaults and follows its imports.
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
