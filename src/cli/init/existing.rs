//! `init --provisioner none`: values for a cluster whose nodes go on joining as they do. They have one rule, which adopts.

use std::net::IpAddr;

use anyhow::{Context, Result, anyhow, ensure};
use ipnet::IpNet;
use k8s_openapi::api::core::v1::Node;
use kube::Api;

use super::cluster::ClusterFacts;
use super::folder::{self, File};
use super::next_steps::NO_IMAGE;
use super::options::{Options, Provisioner};
use super::plan::{choose_authorizer, given_or, name_and_url, usual_authorizer};
use super::questions::Questions;
use super::yaml::{indent, yaml_values};
use super::{bundled, checks, host, rule, values};
use crate::authorizers::whole_catalog;
use crate::cli::cluster::Cluster;
use crate::cli::output::{counted, say, warn};
use crate::kube::{Clamped, list_in_pages};
use crate::text::{printable, shell_word};

pub async fn run(options: Options, cluster: &ClusterFacts, questions: &mut Questions) -> Result<()> {
    let Options { server_name, ca_file, device_ca, plugin, node_image, .. } = &options;
    ensure!(
        server_name.is_none() && ca_file.is_none() && device_ca.is_none() && plugin.is_none() && node_image.is_none(),
        "--provisioner none admits no join, so leave out --server-name, --ca-file, --device-ca, --plugin and --node-image"
    );
    if let Some(failure) = &cluster.failure {
        warn(format_args!("the cluster's settings were not read: {}", printable(failure)));
    }
    let by_name = whole_catalog().0.iter().find(|(_, schema)| schema.self_named).map(|(name, _)| *name);
    let found = usual_authorizer(cluster).or(by_name).filter(|_| cluster.failure.is_none());
    let authorizer = choose_authorizer(options.authorizer.as_deref().or(found), cluster, questions)?;
    let mut conditions = Vec::new();
    match &authorizer {
        Some((_, schema, setup)) if schema.has_cloud => {
            ensure!(
                options.serving_addresses.is_empty(),
                "--serving-addresses: the cloud gives each machine's addresses"
            );
            let suggested = |key: &str| setup.cloud?.suggested_value(key, &cluster.control_plane);
            conditions = rule::to_yaml(&rule::draft(options.conditions, schema, suggested, questions)?, schema);
        }
        Some((name, schema, _)) => {
            ensure!(schema.self_named, "--authorizer: a Node does not show its {name} identity; leave the flag out");
            ensure!(options.conditions.is_empty(), "--match: with no cloud, nothing is known of a Node but its name");
            let mut ranges = options.serving_addresses;
            if ranges.is_empty() {
                ranges = ranges_of_nodes(&options.cluster).await.context("give --serving-addresses")?;
            }
            let ranges: Vec<String> = ranges.iter().map(|range| range.trunc().to_string()).collect();
            conditions.push(format!("servingAddresses: {}", yaml_values(&ranges)));
        }
        None => {}
    }
    let (name, api_server) = name_and_url(options.cluster_name, options.api_server, cluster, questions)?;
    let out = given_or(options.out, || questions.require("--out", "The folder to write to", Some("join"), str::parse))?;
    let all = authorizer.zip(name.zip(api_server)).zip(out).filter(|_| questions.missing().is_empty());
    let (((authorizer, schema, _), (name, api_server)), out) =
        all.ok_or_else(|| anyhow!("there is no terminal to ask on, so give {}", questions.missing()))?;

    let rule = [&[format!("authorizer: {}", schema.family)], conditions.as_slice()].concat().join("\n");
    let services = if options.service_cidrs.is_empty() { &cluster.service_cidrs } else { &options.service_cidrs };
    let mut config = values::cluster(&name, &api_server, services, options.server_port.get(), options.observe);
    config.push(format!("authorizers:\n  {authorizer}: {{}}\nrules:\n- name: existing\n{}", indent(&rule, 2)));
    config.push("  # It puts these Nodes on record, however they joined, and lets no machine join.".to_owned());
    config.push("  adopt: true\n  credentials: []".to_owned());
    let mut lines = values::heading(options.image.as_ref());
    lines.push("# The controller manager signs, so the server has no CA key.\nca:\n  from: none".to_owned());
    lines.push(host::api_server_values(cluster, &api_server, Provisioner::None));
    lines.push(format!("config:\n{}\n", indent(&config.join("\n"), 2)));
    let text = lines.join("\n");
    checks::report(crate::config::findings(&text))?;
    let files: Vec<File> = [File::new("values.yaml", "", text)].into_iter().chain(bundled::chart()).collect();
    folder::write(&out, &files, options.force, questions)?;

    let [chart, values] = ["chart", "values.yaml"].map(|name| shell_word(&out.join(name).to_string_lossy()));
    let count = cluster.node_names.as_ref().map(|all| format!("The cluster has {}. ", counted(all.len(), "Node")));
    let mut sections = vec![
        format!("Wrote {values}, beside a copy of the chart. It changes nothing on any node."),
        format!("{}Those that match this rule will be put on record:", count.unwrap_or_default()),
        indent(&rule, 2),
    ];
    if schema.has_cloud {
        sections.push(format!(
            "The server must be allowed to look machines up, as docs/reference/{}.md says.",
            schema.family
        ));
    }
    sections.extend(options.image.is_none().then(|| NO_IMAGE.to_owned()));
    let image = if options.image.is_none() { " --set image.repository=\"${IMAGE:?}\"" } else { "" };
    sections.push(format!(
        "Next, run:\n\n  node-authorizer doctor --pre --config {values}\n  \
         helm install node-authorizer {chart} --namespace kube-system --values {values}{image}\n  node-authorizer status"
    ));
    say(sections.join("\n\n"));
    Ok(())
}

async fn ranges_of_nodes(cluster: &Cluster) -> Result<Vec<IpNet>> {
    let addresses = |Clamped(node): Clamped<Node>| node.status?.addresses;
    let all = list_in_pages("list Nodes", &Api::all(cluster.connect().await?), addresses).await?;
    let ranges = ranges_around(all.iter().flatten().filter_map(|it| it.address.parse().ok()));
    ensure!(!ranges.is_empty(), "no Node shows an address");
    Ok(ranges)
}

/// A private address stands for its /24 or /64. A public one stands only for itself, since its neighbours are strangers.
fn ranges_around(addresses: impl Iterator<Item = IpAddr>) -> Vec<IpNet> {
    let range = |address: IpAddr| match address {
        IpAddr::V4(own) if own.is_private() => IpNet::new(address, 24).ok(),
        IpAddr::V6(own) if own.is_unique_local() => IpNet::new(address, 64).ok(),
        _ => Some(address.into()),
    };
    IpNet::aggregate(&addresses.filter_map(range).map(|range| range.trunc()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_private_address_is_widened() {
        let addresses = ["10.0.0.5", "10.0.1.9", "10.0.0.7", "203.0.113.5", "fd00::5", "2001:db8::5"];
        let ranges = ranges_around(addresses.iter().map(|text| text.parse().unwrap()));
        let ranges: Vec<String> = ranges.iter().map(ToString::to_string).collect();
        assert_eq!(ranges, ["10.0.0.0/23", "203.0.113.5/32", "2001:db8::5/128", "fd00::/64"]);
    }
}
