//! The kubelet's flags that depend on the machine or the cluster, and not on the server's rules.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;

use crate::text::quoted;

/// The kubelet flags that the user may not set, because they point the kubelet at what `node-join` wrote.
const RESERVED: [&str; 4] = ["bootstrap-kubeconfig", "config-dir", "hostname-override", "kubeconfig"];

#[derive(Clone, Debug, Default, PartialEq, clap::Args)]
pub struct KubeletFlags {
    /// Set to external only if the cluster has a cloud controller manager. Otherwise the Node would stay tainted
    #[arg(long, value_enum, value_name = "KIND")]
    pub cloud_provider: Option<CloudProvider>,

    /// The container runtime's cgroup driver [default: what the runtime tells `node-join install`]
    #[arg(long, value_enum, value_name = "DRIVER")]
    pub cgroup_driver: Option<CgroupDriver>,

    /// One more flag for the kubelet, such as --max-pods=58; can be repeated
    #[arg(long = "kubelet-arg", value_name = "FLAG", allow_hyphen_values = true)]
    pub kubelet_args: Vec<KubeletArg>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum CloudProvider {
    External,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum CgroupDriver {
    Systemd,
    Cgroupfs,
}

impl KubeletFlags {
    /// What goes on the kubelet's command line.
    pub fn arguments(&self) -> Vec<KubeletArg> {
        let is_external = self.cloud_provider == Some(CloudProvider::External);
        let cloud = is_external.then(|| KubeletArg::new("cloud-provider", "external"));
        cloud.into_iter().chain(self.kubelet_args.iter().cloned()).collect()
    }
}

impl CgroupDriver {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Systemd => "systemd",
            Self::Cgroupfs => "cgroupfs",
        }
    }
}

/// One flag of the kubelet, in a form that is safe in an environment file.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct KubeletArg {
    pub name: String,
    pub value: String,
}

impl KubeletArg {
    pub fn new(name: &str, value: &str) -> Self {
        Self { name: name.to_owned(), value: value.to_owned() }
    }
}

impl FromStr for KubeletArg {
    type Err = String;

    /// Takes `--name=value`, with or without the dashes. A flag with no value is a boolean.
    fn from_str(text: &str) -> Result<Self, String> {
        let flag = text.trim_start_matches('-');
        let (name, value) = flag.split_once('=').unwrap_or((flag, "true"));
        if name.is_empty() || !name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-')) {
            return Err(format!("{} is not one flag of the form --NAME=VALUE", quoted(text)));
        }
        if RESERVED.contains(&name) {
            return Err(format!("node-join sets the kubelet's --{name} itself"));
        }
        // kubeadm puts the flags in an environment file too, and does not quote them.
        if !value.bytes().all(|byte| byte.is_ascii_graphic() && !b"\"'`$\\".contains(&byte)) {
            return Err("give one flag at a time, in ASCII, with no space, quote, backslash or $ in it".to_owned());
        }
        Ok(Self::new(name, value))
    }
}

impl fmt::Display for KubeletArg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "--{}={}", self.name, self.value)
    }
}
