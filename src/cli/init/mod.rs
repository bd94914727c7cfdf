//! `init`: writes the Helm values, user data and Terraform with which machines join a cluster. It changes nothing there.

mod bundled;
mod checks;
mod cluster;
mod folder;
mod next_steps;
mod plan;
mod provisioners;
mod questions;
mod rule;
mod terraform;
mod user_data;
mod values;
mod webhook;

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::builder::PossibleValuesParser;
use ipnet::IpNet;

use self::folder::File;
use self::plan::Plan;
use self::questions::Questions;
use self::rule::Condition;
use self::values::Image;
use super::output::{Cluster, say};
use crate::client::kubelet_flags::KubeletFlags;
use crate::text::report;
use crate::wire::HttpsUrl;
use crate::{authorizers, config};

#[derive(clap::Args)]
pub struct Options {
    /// How machines prove what they are
    #[arg(long, value_name = "NAME", value_parser = authorizer_names())]
    authorizer: Option<String>,

    /// The DNS name or address at which nodes will call the server
    #[arg(long, value_name = "HOST")]
    server_name: Option<plan::ServerName>,

    /// The folder to write to
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,

    /// What sets up new machines [default: kubeadm; plain for a cluster that is seen not to use kubeadm]
    #[arg(long, value_enum, value_name = "NAME")]
    provisioner: Option<Provisioner>,

    /// What a machine must have to join, such as account=111122223333, tags.pool=web or sourceAddress=10.0.0.0/16;
    /// can be repeated
    #[arg(long = "match", value_name = "KEY=VALUE")]
    conditions: Vec<Condition>,

    /// The server's container image, such as registry.example/node-authorizer:0.1.0
    #[arg(long, value_name = "REF")]
    image: Option<Image>,

    /// The AMI or Compute Engine image of new nodes, with containerd, the kubelet and kubeadm [default: tofu asks]
    #[arg(long, value_name = "IMAGE")]
    node_image: Option<String>,

    /// With x509: the CA of the machines' own certificates
    #[arg(long, value_name = "FILE")]
    device_ca: Option<PathBuf>,

    /// The cluster's name [default: from the kubeconfig]
    #[arg(long, value_name = "NAME")]
    cluster_name: Option<String>,

    /// The API server, as nodes call it [default: from the cluster]
    #[arg(long, value_name = "URL")]
    api_server: Option<HttpsUrl>,

    /// The cluster's CA certificate [default: from the cluster]
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,

    /// The cluster's service range [default: from the cluster]
    #[arg(long = "service-cidr", value_name = "CIDR", value_delimiter = ',')]
    service_cidrs: Vec<IpNet>,

    #[command(flatten)]
    kubelet: KubeletFlags,

    #[command(flatten)]
    download: user_data::Download,

    /// Replace files in --out that differ
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    cluster: Cluster,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Provisioner {
    /// cloud-init, and then kubeadm join
    Kubeadm,
    /// A KubeadmConfigTemplate
    ClusterApi,
    /// An EC2NodeClass and a NodePool
    Karpenter,
    /// As plain, for machines beside those that kops manages
    Kops,
    /// cloud-init, and then the kubelet alone
    Plain,
}

fn authorizer_names() -> PossibleValuesParser {
    PossibleValuesParser::new(authorizers::Settings::whole_catalog().names())
}

pub async fn run(options: Options) -> Result<()> {
    let facts = cluster::read(&options.cluster).await;
    let mut questions = Questions::new();
    let plan = Plan::new(options, facts, &mut questions)?;
    checks::refuse_misfits(&plan)?;
    checks::warn_of_doubts(&plan);

    let values = values::render(&plan);
    for finding in config::review(&values) {
        if finding.level == "error" {
            bail!("these settings would not work: {}", finding.message);
        }
        warn(finding.message);
    }
    let mut files = vec![File::new("values.yaml", "The chart's values, with the rule for who may join", values)];
    files.push(match plan.provisioner {
        Provisioner::ClusterApi => provisioners::cluster_api(&plan)?,
        Provisioner::Karpenter => provisioners::karpenter(&plan),
        _ => File::new("user-data.yaml", "What each new machine boots with", user_data::cloud_config(&plan)),
    });
    files.extend(terraform::files(&plan));
    files.extend(webhook::files(&plan)?);
    files.extend(bundled::chart());

    folder::write(&plan.out, &files, plan.force, &mut questions)?;
    say(next_steps::render(&plan, &files));
    Ok(())
}

fn warn(text: impl std::fmt::Display) {
    report(format_args!("node-authorizer: warning: {text}"));
}

/// A YAML value that Helm, cloud-init and the server all read as this text. Plain words and paths go without quotes.
fn yaml_text(text: &str) -> String {
    let is_plain = text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/')
        && text.ends_with(|c: char| c.is_ascii_alphanumeric())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-@".contains(&byte))
        && !["y", "n", "yes", "no", "on", "off", "true", "false", "null", "inf", "infinity", "nan"]
            .contains(&text.to_ascii_lowercase().as_str());
    if is_plain { text.to_owned() } else { serde_json::Value::from(text).to_string() }
}

/// One value as itself, and several as a list.
fn yaml_values(values: &[String]) -> String {
    match values {
        [one] => yaml_text(one),
        several => format!("[{}]", several.iter().map(|value| yaml_text(value)).collect::<Vec<_>>().join(", ")),
    }
}

/// The lines of `text`, each after this many spaces, with no newline at the end.
fn indent(text: &str, spaces: usize) -> String {
    text.lines().map(|line| format!("{:spaces$}{line}", "")).collect::<Vec<_>>().join("\n")
}
