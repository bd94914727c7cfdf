//! `values.yaml`, for the chart.

use ipnet::IpNet;

use super::flag_values::Image;
use super::host;
use super::options::Provisioner;
use super::plan::{Plan, SERVER_PORT};
use super::rule::to_yaml;
use super::yaml::{indent, yaml_text, yaml_values};
use crate::wire::HttpsUrl;

/// The lines that every `values.yaml` starts with.
pub fn heading(image: Option<&Image>) -> Vec<String> {
    let mut lines = vec![
        "# Values for the node-authorizer chart. After an edit, run `node-authorizer config check` on this file."
            .to_owned(),
    ];
    if let Some(Image { repository, tag, digest }) = image {
        lines.push(format!("image:\n  repository: {}", yaml_text(repository)));
        lines.extend(tag.iter().map(|tag| format!("  tag: {}", yaml_text(tag))));
        lines.extend(digest.iter().map(|digest| format!("  digest: {}", yaml_text(digest))));
    }
    lines
}

/// The lines that every `config` starts with.
pub fn cluster(name: &str, api_server: &HttpsUrl, service_cidrs: &[IpNet], port: u16, observes: bool) -> Vec<String> {
    let mut lines = vec![
        "cluster:".to_owned(),
        format!("  name: {}", yaml_text(name)),
        format!("  apiServer: {}", yaml_text(&api_server.to_string())),
    ];
    if !service_cidrs.is_empty() {
        let ranges: Vec<String> = service_cidrs.iter().map(ToString::to_string).collect();
        lines.push(format!("  serviceCidr: {}", yaml_values(&ranges)));
    }
    lines.extend((port != SERVER_PORT).then(|| format!("listen: \"[::]:{port}\"")));
    if observes {
        lines.push("# Remove this once `node-authorizer status` shows nothing wrong.\nmode: observe".to_owned());
    }
    lines
}

pub fn render(plan: &Plan) -> String {
    let mut lines = heading(plan.image.as_ref());
    lines.extend([host::ca_values(plan), host::api_server_values(&plan.cluster, &plan.api_server, plan.provisioner)]);
    if plan.uses_kubeadm() {
        lines.push("kubeadm:\n  enabled: true".to_owned());
    }
    lines.extend(plan.plugin.iter().flat_map(|plugin| &plugin.container).map(|it| format!("plugin: {it}")));
    lines.extend(plan.device_ca_pem.iter().map(|pem| format!("files:\n  device-ca.crt: |\n{}", indent(pem, 4))));
    lines.push(format!("config:\n{}\n", indent(&config(plan), 2)));
    lines.join("\n")
}

fn config(plan: &Plan) -> String {
    let mut lines = cluster(&plan.cluster_name, &plan.api_server, &plan.service_cidrs, plan.server_port, plan.observes);
    let server_name = yaml_text(&plan.server_name.to_string());
    if plan.kops.is_some() {
        lines.push(format!("nodeup:\n  serverName: {server_name}"));
        lines.push(
            "  # Refusals are only logged, and kops-controller still decides. Remove this to enforce them.".into(),
        );
        lines.push("  shadow: true".to_owned());
    } else {
        lines.push(format!("tls:\n  names: [{server_name}]"));
    }
    let settings = match (&plan.plugin, &plan.device_ca_pem) {
        (Some(plugin), _) => plugin.settings.to_string(),
        (_, Some(_)) => "{caFile: device-ca.crt}".to_owned(),
        (None, None) => "{}".to_owned(),
    };
    lines.push(format!("authorizers:\n  {}: {settings}", plan.authorizer));
    let kubelet = kubelet_config(plan);
    if !kubelet.is_empty() && plan.kops.is_none() {
        lines.push(format!("kubelet:\n  config:\n{}", indent(&kubelet.join("\n"), 4)));
    }

    // A rule for the family holds for each of its proofs.
    let mut rule = vec![format!("authorizer: {}", plan.schema.family)];
    rule.extend(to_yaml(&plan.rule, &plan.schema));
    rule.push("credentials: certificate".to_owned());
    if let Some(naming) = plan.kops.as_ref().and_then(|_| plan.setup.cloud?.kops_naming(&plan.cluster.control_plane)) {
        rule.push(format!("# It must give the name that kops gives.\nnodeName: {naming}"));
    } else if let Some(naming) =
        plan.setup.cloud.filter(|_| plan.kops.is_none()).and_then(|cloud| cloud.unique_naming())
    {
        rule.push(format!(
            "# A name that is never reused, so that no dead node's certificate can read under it.\nnodeName: {naming}"
        ));
    }
    if plan.provisioner == Provisioner::Karpenter {
        rule.push("# Only a machine that a NodeClaim names may join.\nvouchedBy: karpenter".to_owned());
        rule.push("# Karpenter removes this taint once it has labelled the Node.".to_owned());
        rule.push("kubelet:\n  taints: [{key: karpenter.sh/unregistered, effect: NoExecute}]".to_owned());
    }
    lines.push(format!("# Which machines may join.\nrules:\n- name: workers\n{}", indent(&rule.join("\n"), 2)));
    lines.join("\n")
}

fn kubelet_config(plan: &Plan) -> Vec<String> {
    let mut lines = Vec::new();
    let servers: Vec<String> = plan.cluster.dns_servers.iter().map(|server| yaml_text(server)).collect();
    if !servers.is_empty() {
        lines.push(format!("clusterDNS: [{}]", servers.join(", ")));
    }
    lines.extend(plan.cluster.dns_domain.iter().map(|domain| format!("clusterDomain: {}", yaml_text(domain))));
    // The kubelet then renews its serving certificate with no restart, and follows the addresses that the cloud gives it.
    if plan.uses_kubeadm() && plan.schema.has_cloud && plan.cluster.minor_version.is_some() && !plan.is_before_1_32() {
        lines.push("serverTLSBootstrap: true".to_owned());
    }
    lines
}
