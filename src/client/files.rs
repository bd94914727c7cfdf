//! Where the files are, as the machine sees them. The manual's page on `node-join` says what each is for.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

pub const BIN_DIR: &str = "/usr/local/bin";
pub const STATE: &str = "var/lib/node-authorizer";
pub const DROP_INS: &str = "/var/lib/node-authorizer/kubelet.conf.d";
pub const CGROUP_DRIVER: &str = "/var/lib/node-authorizer/kubelet.conf.d/40-cgroup-driver.conf";
/// This sorts after [`CGROUP_DRIVER`], so a `cgroupDriver` in `kubelet.config` wins.
pub const SETTINGS: &str = "/var/lib/node-authorizer/kubelet.conf.d/50-node-authorizer.conf";
/// This is there only while [`SETTINGS`] are on trial.
pub const LAST_GOOD_SETTINGS: &str = "/var/lib/node-authorizer/last-good-settings";
pub const REJECTED_SETTINGS: &str = "/var/lib/node-authorizer/rejected-settings";
pub const CLUSTER_CA: &str = "/var/lib/node-authorizer/ca.crt";
pub const LEARNT_CAS: &str = "/var/lib/node-authorizer/server-ca.crt";
pub const JOIN_SECRET: &str = "/var/lib/node-authorizer/join-secret";
pub const NODE_ENV: &str = "/var/lib/node-authorizer/node.env";
pub const KUBELET_ENV: &str = "/var/lib/node-authorizer/kubelet.env";
pub const OWNER: &str = "/var/lib/node-authorizer/origin.json";
pub const TOKEN_DUE: &str = "/var/lib/node-authorizer/token-due";
pub const JOURNAL: &str = "/var/lib/node-authorizer/unfinished-change";
pub const INSTALL_JOURNAL: &str = "/var/lib/node-authorizer/unfinished-install";
/// The kubelet has yet to be restarted on its files.
pub const RESTART_OWED: &str = "/var/lib/node-authorizer/restart-owed";
/// systemd has yet to hear of an install. The file names the kubelet's unit, if that must restart too.
pub const RELOAD_OWED: &str = "/var/lib/node-authorizer/reload-owed";

pub const PKI: &str = "/var/lib/kubelet/pki";
pub const CLIENT_PAIR: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
pub const SERVING_PAIR: &str = "/var/lib/kubelet/pki/kubelet-server-current.pem";
/// Where a kubelet without serverTLSBootstrap looks for its key and certificate, before it signs one for itself.
pub const SERVING_LINKS: [&str; 2] = ["/var/lib/kubelet/pki/kubelet.key", "/var/lib/kubelet/pki/kubelet.crt"];
pub const SERVING_TARGET: &str = "kubelet-server-current.pem";
/// Ends the names of our certificate files, to tell them from those that the kubelet writes.
pub const OWN_SUFFIX: &str = "-join.pem";

/// `kubeadm join` writes this file, and `kubeadm reset` removes it.
pub const KUBEADM_FLAGS: &str = "/var/lib/kubelet/kubeadm-flags.env";
/// A kubeconfig with the node's certificate or token. kubeadm then needs no bootstrap signer, and starts the kubelet on it.
pub const KUBEADM_DISCOVERY: &str = "/var/lib/node-authorizer/kubeadm-discovery.conf";
/// A kubelet that kubeadm set up checks its clients against this copy of the cluster's CAs.
pub const KUBEADM_CA: &str = "/etc/kubernetes/pki/ca.crt";

pub const KUBELET_DROP_IN: &str = "/etc/systemd/system/kubelet.service.d/20-node-join.conf";
pub const KUBELET_CONFIG: &str = "/etc/systemd/system/kubelet.service.d/kubelet.yaml";
pub const JOIN_LINK: &str = "/etc/systemd/system/multi-user.target.wants/node-join.service";
pub const TIMER_LINK: &str = "/etc/systemd/system/timers.target.wants/node-join-refresh.timer";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Layout {
    /// /var/lib/kubelet/kubeconfig, or bootstrap-kubeconfig beside it; `plain` is another name for it
    #[default]
    #[value(alias = "plain")]
    Kops,
    /// /etc/kubernetes/kubelet.conf, or bootstrap-kubelet.conf beside it
    Kubeadm,
    /// As kubeadm, but writes the files for `kubeadm join --config`
    KubeadmJoin,
}

impl Layout {
    pub fn kubeconfig(self) -> &'static str {
        if self == Self::Kops { "/var/lib/kubelet/kubeconfig" } else { "/etc/kubernetes/kubelet.conf" }
    }

    pub fn bootstrap_kubeconfig(self) -> &'static str {
        if self == Self::Kops {
            "/var/lib/kubelet/bootstrap-kubeconfig"
        } else {
            "/etc/kubernetes/bootstrap-kubelet.conf"
        }
    }
}

/// Where packages, image builders and Flatcar put programs.
const PROGRAM_FOLDERS: [&str; 6] = ["/usr/bin", "/usr/local/bin", "/opt/bin", "/usr/sbin", "/usr/local/sbin", "/bin"];

/// The most links that Linux follows in one path.
const MOST_LINKS: usize = 40;

/// Where a path of the machine is, under `--root`. A link at its end is not followed, so that it can be replaced.
pub fn under(root: &Path, path: &str) -> PathBuf {
    let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
    followed(root, folder).join(name)
}

/// The same, with every link followed as the machine would, so that none leads out of `root`.
pub fn followed(root: &Path, path: &str) -> PathBuf {
    if root == Path::new("/") {
        return root.join(path);
    }
    let parts = |path: &Path| path.iter().rev().map(OsStr::to_owned).collect::<Vec<_>>();
    let (mut inside, mut pending, mut links) = (PathBuf::new(), parts(Path::new(path)), 0);
    while let Some(part) = pending.pop() {
        match (part.to_str(), std::fs::read_link(root.join(&inside).join(&part))) {
            (Some("/"), _) => inside.clear(),
            (Some("."), _) => {}
            (Some(".."), _) => _ = inside.pop(),
            // No file can be made under this name, as none can in a loop of links.
            (_, Ok(_)) if links == MOST_LINKS => return PathBuf::from("/dev/null/too many levels of symbolic links"),
            (_, Ok(target)) => {
                links += 1;
                pending.extend(parts(&target));
            }
            (_, Err(_)) => inside.push(part),
        }
    }
    root.join(inside)
}

/// The path that a program has on the machine, if it is in one of the usual folders.
pub fn find_program(root: &Path, name: &str) -> Option<String> {
    PROGRAM_FOLDERS.iter().map(|folder| format!("{folder}/{name}")).find(|path| followed(root, path).exists())
}
