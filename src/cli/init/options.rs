//! The flags of `init`.

use std::num::NonZeroU16;
use std::path::PathBuf;

use clap::builder::PossibleValuesParser;
use ipnet::IpNet;

use super::flag_values::{Download, Image, server_name};
use crate::authorizers::SETUPS;
use crate::authorizers::setup::Setup;
use crate::cli::cluster::Cluster;
use crate::client::kubelet_flags::KubeletFlags;
use crate::machine::HostName;
use crate::policy::Condition;
use crate::wire::HttpsUrl;

#[derive(clap::Args)]
pub struct Options {
    /// How machines prove what they are
    #[arg(long, value_name = "NAME", value_parser = PossibleValuesParser::new(SETUPS.iter().map(|(name, _)| name)))]
    pub authorizer: Option<String>,

    /// The DNS name or address at which nodes will call the server
    #[arg(long, value_name = "HOST", value_parser = server_name)]
    pub server_name: Option<HostName>,

    /// The server's port on the control-plane nodes
    #[arg(long, value_name = "PORT", default_value = "10443")]
    pub server_port: NonZeroU16,

    /// The folder to write to
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,

    /// What sets up new machines [default: kubeadm; plain for a cluster that is seen not to use kubeadm]
    #[arg(long, value_enum, value_name = "NAME")]
    pub provisioner: Option<Provisioner>,

    /// What a machine must have to join, such as account=111122223333, tags.pool=web or sourceAddress=10.0.0.0/16;
    /// can be repeated
    #[arg(long = "match", value_name = "KEY=VALUE")]
    pub conditions: Vec<Condition>,

    /// With --provisioner none and no cloud: the ranges of the nodes' addresses [default: from the Nodes]
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    pub serving_addresses: Vec<IpNet>,

    /// Write `mode: observe`, in which the server only says what it would refuse or change
    #[arg(long)]
    pub observe: bool,

    /// The server's container image, such as registry.example/node-authorizer:0.2.0
    #[arg(long, value_name = "REF")]
    pub image: Option<Image>,

    /// The AMI or Compute Engine image of new nodes, with containerd, the kubelet and kubeadm [default: tofu asks]
    #[arg(long, value_name = "IMAGE")]
    pub node_image: Option<String>,

    /// With --provisioner karpenter: the AMI's root device, which Karpenter does not look up
    #[arg(long, value_name = "DEVICE", default_value = "/dev/sda1")]
    pub root_device: String,

    /// With x509 or tpm: your CA for the machines' own certificates
    #[arg(long, value_name = "FILE")]
    pub device_ca: Option<PathBuf>,

    /// With external: the values that the plug-in comes with
    #[arg(long, value_name = "FILE", requires = "proof_command")]
    #[arg(required_if_eq_any = authorizers_with(|setup| setup.takes_plugin).into_iter().map(|name| ("authorizer", name)))]
    pub plugin: Option<PathBuf>,

    /// With external: the command that prints a machine's proof
    #[arg(long, value_name = "COMMAND", requires = "plugin")]
    pub proof_command: Option<String>,

    /// With --provisioner kops: the cluster's state store, where the addon is put
    #[arg(long, value_name = "URL", env = "KOPS_STATE_STORE")]
    pub kops_state: Option<String>,

    /// The cluster's name [default: from the kubeconfig]
    #[arg(long, value_name = "NAME")]
    pub cluster_name: Option<String>,

    /// The API server, as nodes call it [default: from the cluster]
    #[arg(long, value_name = "URL")]
    pub api_server: Option<HttpsUrl>,

    /// The cluster's CA certificate [default: from the cluster]
    #[arg(long, value_name = "FILE")]
    pub ca_file: Option<PathBuf>,

    /// The cluster's service range [default: from the cluster]
    #[arg(long = "service-cidr", value_name = "CIDR", value_delimiter = ',')]
    pub service_cidrs: Vec<IpNet>,

    #[command(flatten)]
    pub kubelet: KubeletFlags,

    #[command(flatten)]
    pub download: Download,

    /// Replace the chart and the Terraform modules in a folder that init wrote, and keep every other file
    #[arg(long, requires = "out", conflicts_with_all = ["authorizer", "provisioner", "conditions", "server_name", "image", "observe", "force"])]
    pub upgrade: bool,

    /// Replace files in --out that differ. Each one of your own is kept as NAME.old
    #[arg(long)]
    pub force: bool,

    #[command(flatten)]
    pub cluster: Cluster,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Provisioner {
    /// cloud-init, and then kubeadm join
    Kubeadm,
    /// A KubeadmConfigTemplate
    ClusterApi,
    /// An EC2NodeClass and a NodePool
    Karpenter,
    /// With aws-sts or gce, put the server in front of kops-controller. Otherwise as plain, for machines that kops does not manage
    Kops,
    /// cloud-init, and then the kubelet alone
    Plain,
    /// Nodes go on joining as they do, and a rule adopts them
    None,
}

/// The names of the authorizers whose entries pass this test. A cloud's usual one comes first.
pub fn authorizers_with(test: impl Fn(&Setup) -> bool) -> Vec<&'static str> {
    let mut found: Vec<_> = SETUPS.iter().filter(|(_, setup)| test(setup)).collect();
    found.sort_by_key(|(_, setup)| setup.usual_for.is_none());
    found.into_iter().map(|(name, _)| *name).collect()
}
