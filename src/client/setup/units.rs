//! The systemd units. Their one source is `deploy/systemd`, and only paths are changed here.

use std::fs;
use std::path::Path;

use crate::client::disk::DiskState;
use crate::client::files::{
    BIN_DIR, JOIN_LINK, KUBELET_CONFIG, KUBELET_DROP_IN, Layout, TIMER_LINK, find_program, followed, under,
};
use crate::client::journal::Edit;
use crate::system::files::PUBLIC;
use crate::text::report;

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

/// The kubelet's program in the drop-in as it is shipped.
const USUAL_KUBELET: &str = "/usr/bin/kubelet";

/// Where systemd looks for a unit, in order.
const UNIT_FOLDERS: [&str; 4] =
    ["/etc/systemd/system", "/usr/local/lib/systemd/system", "/usr/lib/systemd/system", "/lib/systemd/system"];

/// Stages our own units, and the links that `systemctl enable` would make, since it cannot be run on every image.
pub fn save_own(disk: &mut DiskState, program: &str) {
    for (unit, text) in OWN_UNITS {
        disk.write(&path(unit), text.replace(&format!("{BIN_DIR}/node-join"), program), PUBLIC);
    }
    // The service comes first, so that a boot completes an install that was cut short here.
    disk.stage(JOIN_LINK, Edit::Link(path(JOIN)));
    disk.stage(TIMER_LINK, Edit::Link(path(TIMER)));
}

pub fn save_kubelet_config(disk: &mut DiskState, settings: &[(&str, String)]) {
    let text = include_str!("../../../deploy/systemd/kubelet.service.d/kubelet.yaml");
    let lines: String = settings.iter().map(|(key, value)| format!("{key}: {value}\n")).collect();
    disk.write(KUBELET_CONFIG, format!("{text}{lines}"), PUBLIC);
}

/// The program that the kubelet's own unit runs, or else one in a usual folder.
fn find_kubelet(root: &Path) -> Option<String> {
    let read = |folder: &&str| fs::read_to_string(followed(root, &format!("{folder}/kubelet.service"))).ok();
    let mut unit = UNIT_FOLDERS.iter().find_map(read).unwrap_or_default();
    // systemd applies drop-ins in the order of their names, whichever folder each is in.
    let folders = UNIT_FOLDERS.iter().flat_map(|it| fs::read_dir(followed(root, &format!("{it}/kubelet.service.d"))));
    let mut drop_ins: Vec<_> = folders.flatten().flatten().map(|entry| (entry.file_name(), entry.path())).collect();
    drop_ins.retain(|(name, path)| {
        path.extension().is_some_and(|it| it == "conf") && !Path::new(KUBELET_DROP_IN).ends_with(name)
    });
    drop_ins.sort();
    unit.extend(drop_ins.iter().filter_map(|(_, path)| Some(format!("\n{}", fs::read_to_string(path).ok()?))));
    let named = unit.lines().rev().find_map(|line| line.trim().strip_prefix("ExecStart=")?.split_whitespace().next());
    let is_kubelet = |path: &&str| path.starts_with('/') && path.ends_with("/kubelet") && followed(root, path).exists();
    named.filter(is_kubelet).map(str::to_owned).or_else(|| find_program(root, "kubelet"))
}

pub fn save_kubelet_drop_in(disk: &mut DiskState) {
    let kubelet = find_kubelet(&disk.root);
    if kubelet.is_none() {
        report(format_args!("node-join: warning: no kubelet was found, so its unit will run {USUAL_KUBELET}"));
    }
    let text = include_str!("../../../deploy/systemd/kubelet.service.d/20-node-join.conf")
        .replace(USUAL_KUBELET, kubelet.as_deref().unwrap_or(USUAL_KUBELET))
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
