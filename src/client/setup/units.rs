//! The systemd units. Their one source is `deploy/systemd`, and only paths are changed here.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::client::files::{BIN_DIR, Layout, NodeFiles, under};
use crate::system::files::{self, PUBLIC};

pub const JOIN: &str = "node-join.service";
pub const FINISH: &str = "node-join-finish.service";
pub const REFRESH: &str = "node-join-refresh.service";
pub const TIMER: &str = "node-join-refresh.timer";

const FOLDER: &str = "/etc/systemd/system";

const OWN_UNITS: [(&str, &str); 4] = [
    (FINISH, include_str!("../../../deploy/systemd/node-join-finish.service")),
    (REFRESH, include_str!("../../../deploy/systemd/node-join-refresh.service")),
    (TIMER, include_str!("../../../deploy/systemd/node-join-refresh.timer")),
    (JOIN, include_str!("../../../deploy/systemd/node-join.service")),
];

const DROP_IN: (&str, &str) = (
    "kubelet.service.d/20-node-join.conf",
    include_str!("../../../deploy/systemd/kubelet.service.d/20-node-join.conf"),
);

const KUBELET_CONFIG: (&str, &str) =
    ("kubelet.service.d/kubelet.yaml", include_str!("../../../deploy/systemd/kubelet.service.d/kubelet.yaml"));

/// The links that `systemctl enable` would make. We make them ourselves, since it cannot be run on every image.
const LINKS: [(&str, &str); 2] = [("multi-user.target.wants", JOIN), ("timers.target.wants", TIMER)];

/// Where packages, image builders and Flatcar put the kubelet. The drop-in names the first.
const KUBELETS: [&str; 3] = ["/usr/bin/kubelet", "/usr/local/bin/kubelet", "/opt/bin/kubelet"];

/// Writes our own units. Like the other functions here that write or remove, it returns whether anything changed.
pub fn write_own(root: &Path, program: &str) -> Result<bool> {
    write(root, &OWN_UNITS, &[(format!("{BIN_DIR}/node-join"), program.to_owned())])
}

pub fn write_kubelet_drop_in(root: &Path, layout: Layout) -> Result<bool> {
    let [usual, ..] = KUBELETS;
    let kubelet = KUBELETS.into_iter().find(|path| under(root, path).symlink_metadata().is_ok()).unwrap_or(usual);
    let paths = |layout: Layout| {
        let node = NodeFiles::new(Path::new("/"), layout);
        [node.kubeconfig(), node.bootstrap_kubeconfig()].map(|path| path.display().to_string())
    };
    let mut replacements = vec![(usual.to_owned(), kubelet.to_owned())];
    replacements.extend(paths(Layout::Kops).into_iter().zip(paths(layout)));
    Ok(write(root, &[DROP_IN], &replacements)? | add_kubelet_config(root)?)
}

/// Writes the kubelet's config file unless it exists. An existing one may have been edited, or have another cgroup
/// driver, which running pods depend on.
fn add_kubelet_config(root: &Path) -> Result<bool> {
    let (name, text) = KUBELET_CONFIG;
    if exists(root, name) {
        return Ok(false);
    }
    // With systemd-resolved, use its upstream resolvers, as kubeadm does. `/etc/resolv.conf` would name a stub on the
    // host's loopback, which pods cannot reach.
    let link = fs::read_link(under(root, "/etc/resolv.conf")).unwrap_or_default();
    let uses_resolved = link.to_string_lossy().contains("systemd/resolve");
    let resolver = if uses_resolved { "resolvConf: /run/systemd/resolve/resolv.conf\n" } else { "" };
    files::update(&path(root, name), &format!("{text}{resolver}"), PUBLIC)
}

pub fn has_kubelet_drop_in(root: &Path) -> bool {
    exists(root, DROP_IN.0)
}

pub fn enable(root: &Path) -> Result<()> {
    LINKS.iter().try_for_each(|(wants, unit)| files::link(&path(root, wants).join(unit), &format!("{FOLDER}/{unit}")))
}

pub fn exists(root: &Path, unit: &str) -> bool {
    path(root, unit).exists()
}

/// The path of the program that the installed units run.
pub fn installed_program(root: &Path) -> Option<String> {
    let unit = fs::read_to_string(path(root, JOIN)).ok()?;
    let program = unit.lines().find_map(|line| line.strip_prefix("ExecStart="))?.split(' ').next()?;
    program.ends_with("/node-join").then(|| program.to_owned())
}

pub fn remove_own(root: &Path) -> Result<bool> {
    for (wants, unit) in LINKS {
        files::remove(&path(root, wants).join(unit))?;
    }
    remove(root, &OWN_UNITS)
}

pub fn remove_kubelet_drop_in(root: &Path) -> Result<bool> {
    remove(root, &[DROP_IN, KUBELET_CONFIG])
}

fn write(root: &Path, units: &[(&str, &str)], replacements: &[(String, String)]) -> Result<bool> {
    units.iter().try_fold(false, |changed, (name, text)| {
        let text = replacements.iter().fold((*text).to_owned(), |text, (from, to)| text.replace(from, to));
        Ok(files::update(&path(root, name), &text, PUBLIC)? || changed)
    })
}

fn remove(root: &Path, units: &[(&str, &str)]) -> Result<bool> {
    units.iter().try_fold(false, |changed, (name, _)| Ok(files::remove(&path(root, name))? || changed))
}

fn path(root: &Path, name: &str) -> PathBuf {
    under(root, FOLDER).join(name)
}
