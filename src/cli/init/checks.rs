//! Finds choices that do not fit each other, before any file is written.

use std::net::IpAddr;

use anyhow::{Result, bail, ensure};

use super::flag_values::Image;
use super::options::{Provisioner, authorizers_with};
use super::plan::Plan;
use crate::authorizers::setup::Setup;
use crate::cli::output::warn;
use crate::machine::HostName;
use crate::pki;

pub fn refuse_conflicts(plan: &Plan) -> Result<()> {
    check_rule(plan)?;
    check_server_name(plan)?;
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
    // kops itself tells its nodes about the API server, DNS and the cloud.
    if plan.kops.is_some() {
        return;
    }
    let api_host = plan.api_server.host();
    if api_host == "localhost" || api_host.parse().is_ok_and(|address: IpAddr| address.is_loopback()) {
        warn(format_args!("other machines cannot reach the API server at {}; give --api-server", plan.api_server));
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
    if plan.schema.has_cloud && plan.cluster.failure.is_some() && plan.kubelet.cloud_provider.is_none() {
        warn("if the cluster has a cloud controller manager, give --cloud-provider external");
    }
}
