//! Finds choices that do not fit each other, before any file is written.

use anyhow::{Result, bail, ensure};

use super::flag_values::Image;
use super::host;
use super::options::{Provisioner, authorizers_with};
use super::plan::{Plan, SERVER_PORT};
use crate::authorizers::setup::{ControlPlane, Setup};
use crate::cli::output::warn;
use crate::config;
use crate::machine::HostName;
use crate::pki;
use crate::text::printable;
use crate::wire::is_loopback;

pub fn refuse_conflicts(plan: &Plan) -> Result<()> {
    check_rule(plan)?;
    check_server_name(plan)?;
    ensure!(
        plan.server_port == SERVER_PORT || !plan.has_module(),
        "--server-port: the Terraform module's balancer and firewall have port {SERVER_PORT}; free that port instead"
    );
    let cas = pki::certificates(&plan.ca_pem)?;
    let is_ca = |der: &pki::Certificate| pki::parse(der).is_ok_and(|it| it.is_ca() || it.subject() == it.issuer());
    ensure!(cas.iter().any(is_ca), "--ca-file: it holds a server's or a client's certificate, and no CA's");
    let device_cas = plan.device_ca_pem.as_deref().map(pki::certificates).transpose()?.unwrap_or_default();
    ensure!(
        !device_cas.iter().any(|ca| cas.contains(ca)),
        "--device-ca: it must not be the cluster's CA, or any client of the cluster could become a node"
    );
    ensure!(
        plan.kubelet.kubelet_args.iter().all(|argument| argument.name != "provider-id"),
        "--kubelet-arg: every node would get the same --provider-id"
    );
    Ok(())
}

/// Checks that the rule would admit the machines that the generated files launch.
fn check_rule(plan: &Plan) -> Result<()> {
    let rule = &plan.rule;
    (plan.setup.check)(&plan.choices())?;
    ensure!(
        !plan.proof_command.iter().any(|command| command.contains(['"', '\'', '`', '$', '\\', '\n'])),
        "--proof-command: `node-join install` cannot save a quote, a backslash or a $; put the command in a script"
    );
    if plan.provisioner == Provisioner::Karpenter {
        let has_karpenter = |setup: &Setup| setup.cloud.is_some_and(|cloud| cloud.has_karpenter());
        ensure!(
            has_karpenter(plan.setup),
            "--provisioner karpenter launches EC2 instances, so it needs --authorizer {}",
            authorizers_with(has_karpenter).join(" or ")
        );
        ensure!(
            rule.first("autoScalingGroup").is_none(),
            "--match autoScalingGroup: Karpenter's instances are in no group, so none would join"
        );
    }
    ensure!(
        rule.first("image").is_none() || plan.node_image.iter().all(|image| rule.all("image").contains(image)),
        "--node-image is not among those of --match image, so no new node would join"
    );
    Ok(())
}

/// Checks that the server's name hides no host that nodes need. `main.tf` makes a private DNS zone for that name, which
/// hides every other name under it.
fn check_server_name(plan: &Plan) -> Result<()> {
    let (HostName::Dns(name), true) = (&plan.server_name, plan.has_module()) else { return Ok(()) };
    for (whose, host) in [
        ("the API server's", Some(plan.api_server.host())),
        ("the registry's", plan.image.as_ref().and_then(Image::registry)),
        ("--client-url's", plan.download.host()),
    ] {
        if let Some(host) = host.filter(|host| format!(".{host}").ends_with(&format!(".{name}"))) {
            bail!(
                "--server-name: main.tf makes a private DNS zone for {name}, which would hide {whose} name {host} from \
                 the whole network; choose another, such as join.{name}"
            );
        }
    }
    if name.as_str().matches('.').count() < 2 {
        warn(format_args!("main.tf makes a private DNS zone for {name}, which hides every other name under it"));
    }
    Ok(())
}

pub fn print_warnings(plan: &Plan) {
    warn_of_control_plane(plan);
    // kops itself tells its nodes about the API server, DNS and the cloud.
    if plan.kops.is_some() {
        return;
    }
    if is_loopback(plan.api_server.host()) {
        warn(format_args!("other machines cannot reach the API server at {}; give --api-server", plan.api_server));
    }
    let ControlPlane { addresses, provider_ids, .. } = &plan.cluster.control_plane;
    if addresses.len() > 1 && plan.api_server.host().parse().is_ok_and(|host| addresses.contains(&host)) {
        warn(format_args!(
            "{} is one control-plane node of several, so new nodes would depend on that one; give a balancer as --api-server",
            plan.api_server
        ));
    }
    if let Some(url) = plan.cluster.kube_proxy_server.as_ref().filter(|url| is_loopback(url.host())) {
        warn(format_args!(
            "kube-proxy calls the API server at {url}, as with Kubespray's proxy on each node. Services will not work on a \
             new node unless its image has that proxy, or the ConfigMap kube-proxy names a balancer"
        ));
    }
    if plan.uses_kubeadm() && plan.cluster.uses_kubeadm() == Some(false) {
        warn("this cluster has no kubeadm-config, so `kubeadm join` will fail; --provisioner plain needs none");
    }
    if plan.uses_kubeadm() && plan.cluster.minor_version.is_some_and(|minor| minor < 31) {
        warn("node-join writes kubeadm's v1beta4, which needs kubeadm 1.31; --provisioner plain needs none");
    }
    if !plan.uses_kubeadm() && plan.service_cidrs.is_empty() && plan.cluster.dns_servers.is_empty() {
        warn("the service range is not known, so pods on new nodes will have no cluster DNS; give --service-cidr");
    }
    if plan.kubelet.cloud_provider.is_none() && (plan.schema.has_cloud || !provider_ids.is_empty()) {
        warn(
            "no cloud controller manager was found. If the cluster has one, give --cloud-provider external, and otherwise none",
        );
    }
}

/// Names what would keep the server's pods from running.
fn warn_of_control_plane(plan: &Plan) {
    let cluster = &plan.cluster;
    if cluster.failure.is_some() {
        let port = host::local_port(&plan.cluster, plan.provisioner);
        warn(format_args!(
            "if an API server does not listen at 127.0.0.1:{port} on its host, change apiServer.url in values.yaml"
        ));
    } else if cluster.control_plane.names.is_empty() && cluster.node_names.is_some() {
        warn("no Node has the label node-role.kubernetes.io/control-plane, so the server's pods would run nowhere");
    }
    for (port, advice) in [
        (plan.server_port, "give --server-port"),
        (10444, "change config.metricsListen in values.yaml"),
        (10446, "change config.webhook.admissionPort in values.yaml"),
    ] {
        if let Some(pod) = cluster.host_ports.get(&port) {
            warn(format_args!("the pod {} has port {port} of a control-plane node; {advice}", printable(pod)));
        }
    }
}

/// Prints the warnings about some values, and fails at the first error.
pub fn report(findings: Vec<config::Finding>) -> Result<()> {
    for finding in findings {
        ensure!(finding.level != config::Level::Error, "these settings would not work: {}", finding.message);
        warn(finding.message);
    }
    Ok(())
}
