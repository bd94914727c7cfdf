//! What the server's pod needs of a control-plane host: the CA's files, and the way to the API server. Each comes from the
//! cluster, or else is a default that `init` names in a warning.

use std::net::{IpAddr, SocketAddr};

use super::cluster::ClusterFacts;
use super::components::{Instance, Unknown};
use super::options::Provisioner;
use super::plan::Plan;
use super::yaml::yaml_text;
use crate::cli::output::warn;
use crate::wire::HttpsUrl;

/// The folder in which the chart's `ca.from` of this name expects `ca.crt` and `ca.key`.
const KUBEADM: (&str, &str) = ("kubeadm", "/etc/kubernetes/pki");
const KOPS: (&str, &str) = ("kops", "/srv/kubernetes/kube-controller-manager");

/// The chart's default `apiServer.serverName`.
const USUAL_NAME: &str = "kubernetes.default.svc";

/// The chart's `ca`, with its comment.
pub fn ca_values(plan: &Plan) -> String {
    if plan.kops.is_some() {
        return "# kops-controller signs, so the server has no CA key.\nca:\n  from: kops-controller".to_owned();
    }
    let signers = &plan.cluster.controller_managers;
    if signers.agreed(|it| signing_file(it, "key")) == Ok("") {
        warn(
            "the controller manager has no CA key, as with kubeadm's external CA. Put one in the TLS Secret \
             node-authorizer-ca, or choose another signer in values.yaml, as docs/tasks/ca.md shows",
        );
        return "# No control-plane node has the CA's key.\nca:\n  from: secret\n  secretName: node-authorizer-ca"
            .to_owned();
    }
    let files = signers.agreed(|it| it.on_host(signing_file(it, "cert")?).zip(it.on_host(signing_file(it, "key")?)));
    let in_folder = |folder: &str| (format!("{folder}/ca.crt"), format!("{folder}/ca.key"));
    let (cert, key) = files.unwrap_or_else(|why| {
        let (_, folder) = if plan.provisioner == Provisioner::Kops { KOPS } else { KUBEADM };
        warn_of_default(plan, "where the control plane has the CA's key", why, &format!("{folder}/ca.key"), "ca.from");
        in_folder(folder)
    });
    let source = match [KUBEADM, KOPS].into_iter().find(|(_, folder)| in_folder(folder) == (cert.clone(), key.clone()))
    {
        Some((name, _)) => name.to_owned(),
        None => format!("host\n  hostPaths: {{cert: {}, key: {}}}", yaml_text(&cert), yaml_text(&key)),
    };
    format!("# Where each control-plane node has the cluster's CA and its key.\nca:\n  from: {source}")
}

/// The file that signs kubelets' client certificates. `kind` is `cert` or `key`.
fn signing_file<'a>(manager: &'a Instance, kind: &str) -> Option<&'a str> {
    let own = manager.flag(&format!("cluster-signing-kubelet-client-{kind}-file")).filter(|path| !path.is_empty());
    own.or_else(|| manager.flag(&format!("cluster-signing-{kind}-file")))
}

/// The chart's `apiServer`.
pub fn api_server_values(cluster: &ClusterFacts, api_server: &HttpsUrl, provisioner: Provisioner) -> String {
    let api_servers = &cluster.api_servers;
    let address =
        api_servers.agreed(|it| match it.flag("bind-address").and_then(|address| address.parse::<IpAddr>().ok()) {
            Some(address) if !address.is_unspecified() => Some(address),
            _ => Some([127, 0, 0, 1].into()),
        });
    let has_one_port = api_servers.agreed(|it| it.flag("secure-port")) != Err(Unknown::Differs);
    let address = match address {
        Err(Unknown::NotShown) => [127, 0, 0, 1].into(),
        Ok(address) if address.is_loopback() && has_one_port => address,
        _ => {
            let comment =
                "The API servers do not all listen on one loopback address, so the server calls them as nodes do.";
            return format!(
                "# {comment}\napiServer:\n  url: {}\n  serverName: \"\"",
                yaml_text(&api_server.to_string())
            );
        }
    };
    let mut values =
        format!("apiServer:\n  url: https://{}", SocketAddr::new(address, local_port(cluster, provisioner)));
    let names = &cluster.api_server_names;
    if let Some(name) = names.iter().find(|name| !name.contains('*')).filter(|_| !names.contains(USUAL_NAME)) {
        values += &format!("\n  serverName: {}", yaml_text(name));
    }
    values
}

/// The port at which an API server listens on its own host.
pub fn local_port(cluster: &ClusterFacts, provisioner: Provisioner) -> u16 {
    let flag = cluster.api_servers.agreed(|it| it.flag("secure-port")?.parse().ok()).ok();
    flag.or(cluster.local_port).unwrap_or(if provisioner == Provisioner::Kops { 443 } else { 6443 })
}

fn warn_of_default(plan: &Plan, what: &str, why: Unknown, default: &str, key: &str) {
    let why = if plan.cluster.failure.is_some() { "the cluster was not read".to_owned() } else { why.to_string() };
    warn(format_args!("could not find out {what}, because {why}. If it is not {default}, change {key} in values.yaml"));
}
