//! Keeps the kubeconfig's API server and CAs as the server gives them.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::certificate::InstalledCertificate;
use super::disk::DiskState;
use super::files::{CLUSTER_CA, OWNER};
use super::kubeadm;
use super::transport::Servers;
use crate::outbound::retry::{AttemptError, Deadline};
use crate::pki::{self, Certificate};
use crate::system::files::{PRIVATE, PUBLIC};
use crate::wire::{HttpsUrl, Info};

/// Stages the edits, if any are needed. An adopted node keeps its API server, and its CAs too unless kubeadm set it up.
pub fn follow(disk: &mut DiskState, certificate: &InstalledCertificate, info: &Info) -> Result<()> {
    let (Ok(present), true) = (certificate.api_server.parse::<HttpsUrl>(), disk.follows_cas()) else { return Ok(()) };
    // An address that no server gave is the admin's own choice, such as a local balancer.
    let is_ours = disk.has_joined() && disk.owner.api_server.as_ref().is_none_or(|last| *last == present.to_string());
    let wanted = if is_ours { &info.api_server } else { &present };
    let cas = pki::certificates(&info.ca_bundle)?;
    if *wanted == present && are_same(&certificate.cluster_cas, &cas) {
        kubeadm::update_cas(disk, &cas, &cas);
        return Ok(());
    }
    let mut kubeconfig = certificate.kubeconfig.clone();
    let cluster = kubeconfig.pointer_mut("/clusters/0/cluster").and_then(Value::as_object_mut);
    let cluster = cluster.context("the kubeconfig has no cluster")?;
    // With either of these, we could not try the connection as the kubelet makes it.
    if cluster.contains_key("proxy-url") || cluster.contains_key("tls-server-name") {
        return Ok(());
    }
    // Every node runs this, so one typo in the server's config must not take them all from an API server that answers.
    let get_version = |url: &HttpsUrl, cas: &[Certificate], must_succeed: bool| {
        api_server(url, cas, certificate)?.first_answer(&Deadline::after(Duration::from_secs(10)), |server| {
            let reply = server.call("/version");
            if reply.is_ok() && !must_succeed { Ok(Value::Null) } else { server.read("/version", reply) }
        })
    };
    if let Err(why) = get_version(wanted, &cas, true).map_err(AttemptError::into_message)
        && get_version(&present, &certificate.cluster_cas, false).is_ok()
    {
        bail!(
            "the kubeconfig is kept as it is, because it works and the server's cluster.apiServer and cluster.caFile do \
             not: {why}"
        );
    }
    let bundle = pki::to_pem(&cas);
    cluster.remove("certificate-authority");
    cluster.insert("certificate-authority-data".to_owned(), BASE64_STANDARD.encode(&bundle).into());
    cluster.insert("server".to_owned(), wanted.to_string().into());
    disk.write(disk.kubeconfig_path(), serde_saphyr::to_string(&kubeconfig)?, PRIVATE);
    kubeadm::update_cas(disk, &certificate.cluster_cas, &cas);
    if disk.has_joined() {
        disk.write(CLUSTER_CA, bundle, PUBLIC);
    }
    if is_ours {
        disk.owner.api_server = Some(wanted.to_string());
        disk.write(OWNER, disk.owner.to_json()?, PUBLIC);
    }
    Ok(())
}

/// An API server, to be called as the node.
pub fn api_server<'a>(
    url: &'a HttpsUrl,
    cas: &[Certificate],
    certificate: &InstalledCertificate,
) -> Result<Servers<'a>> {
    Servers::fixed(std::slice::from_ref(url), cas.to_vec(), "the cluster's CAs", None)?.as_node(certificate)
}

fn are_same(some: &[Certificate], others: &[Certificate]) -> bool {
    some.iter().all(|ca| others.contains(ca)) && others.iter().all(|ca| some.contains(ca))
}
