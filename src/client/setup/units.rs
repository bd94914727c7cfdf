//! The systemd units. Their one source is `deploy/systemd`, and only paths are changed here.

use std::fs;

use crate::client::disk::DiskState;
use crate::client::files::{BIN_DIR, JOIN_LINK, KUBELET_CONFIG, KUBELET_DROP_IN, Layout, TIMER_LINK, under};
use crate::client::journal::Edit;
use crate::system::files::PUBLIC;

pub const JOIN: &str = "node-join.service";
pub const FINISH: &str = "node-join-finish.service";
pub const REFRESH: &str = "node-join-refresh.service";
pub const TIMER: &str = "node-join-refresh.timer";

const OWN_UNITS: [(&str, &str); 4] = [
    (FINISH, include_str!("../../../deploy/systemd/node-join-finish.service")),
    (REFRESH, include_str!("../../../deploy/systemd/node-join-refresh.service")),
    (TIMER, include_str!("../../../deploy/systemd/node-join-refresh.timer")),
    (JOIN, include_str!("../../../deploy/systemd/node-join.service")),
];

/// Where packages, image builders and Flatcar put the kubelet. The drop-in names the first.
const KUBELETS: [&str; 3] = ["/usr/bin/kubelet", "/usr/local/bin/kubelet", "/opt/bin/kubelet"];

/// Stages our own units, and the links that `systemctl enable` would make, since it cannot be run on every image.
pub fn save_own(disk: &mut DiskState, program: &str) {
    for (unit, text) in OWN_UNITS {
        disk.write(&path(unit), text.replace(&format!("{BIN_DIR}/node-join"), program), PUBLIC);
    }
    // The service comes first, so that a boot completes an install that was cut short here.
    disk.stage(JOIN_LINK, Edit::Link(path(JOIN)));
    disk.stage(TIMER_LINK, Edit::Link(path(TIMER)));
}

pub fn save_kubelet_drop_in(disk: &mut DiskState) {
    // An existing config may have been edited, or have another cgroup driver, which running pods depend on.
    if !disk.has(KUBELET_CONFIG) {
        // With systemd-resolved, use its upstream resolvers, as kubeadm does. `/etc/resolv.conf` would name a stub on
        // the host's loopback, which pods cannot reach.
        let link = fs::read_link(under(&disk.root, "/etc/resolv.conf")).unwrap_or_default();
        let uses_resolved = link.to_string_lossy().contains("systemd/resolve");
        let resolver = if uses_resolved { "resolvConf: /run/systemd/resolve/resolv.conf\n" } else { "" };
        let text = include_str!("../../../deploy/systemd/kubelet.service.d/kubelet.yaml");
        disk.write(KUBELET_CONFIG, format!("{text}{resolver}"), PUBLIC);
    }
    let [usual, ..] = KUBELETS;
    let kubelet = KUBELETS.into_iter().find(|path| under(&disk.root, path).symlink_metadata().is_ok());
    let text = include_str!("../../../deploy/systemd/kubelet.service.d/20-node-join.conf")
        .replace(usual, kubelet.unwrap_or(usual))
        .replace(Layout::Kops.kubeconfig(), disk.layout.kubeconfig())
        .replace(Layout::Kops.bootstrap_kubeconfig(), disk.layout.bootstrap_kubeconfig());
    disk.write(KUBELET_DROP_IN, text, PUBLIC);
}

/// Stages the removal of the program, and then of the units, since a repeated run finds its path in one of them.
pub fn remove_own(disk: &mut DiskState) {
    let unit = fs::read_to_string(under(&disk.root, &path(JOIN))).unwrap_or_default();
    let program = unit.lines().find_map(|line| line.strip_prefix("ExecStart=")?.split(' ').next());
    disk.remove(program.filter(|program| program.ends_with("/node-join")).as_slice());
    disk.remove(&[JOIN_LINK, TIMER_LINK, &path(FINISH), &path(REFRESH), &path(TIMER), &path(JOIN)]);
}

pub fn path(unit: &str) -> String {
    format!("/etc/systemd/system/{unit}")
}
