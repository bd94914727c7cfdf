//! Keeps the kubeconfig's API server and CAs as the server gives them.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::files::NodeFiles;
use super::installed_credentials::InstalledCertificate;
use super::options::Options;
use super::origin::Origin;
use super::restart;
use super::transport::{Server, Servers};
use crate::outbound::retry::{AttemptError, Deadline};
use crate::pki::{self, Certificate};
use crate::system::files::{self, PRIVATE, PUBLIC};
use crate::wire::{HttpsUrl, Info};

/// Returns whether anything changed. A kubeconfig that something else wrote, as on an adopted node, is left alone.
pub fn follow(options: &Options, files: &NodeFiles, held: &InstalledCertificate, info: &Info) -> Result<bool> {
    let Some(given) = info.api_server.as_ref().filter(|_| files.has_joined()) else { return Ok(false) };
    let Ok(present) = held.api_server.parse::<HttpsUrl>() else { return Ok(false) };
    let origin = Origin::read(files);
    // An address that no server gave is the admin's own choice, such as a local balancer.
    let is_ours = origin.api_server.as_ref().is_none_or(|last| *last == present.to_string());
    let wanted = if is_ours { given } else { &present };
    let cas = pki::certificates(&info.ca_bundle)?;
    if *wanted == present && are_same(&held.cluster_cas, &cas) {
        return Ok(false);
    }
    let mut kubeconfig: Value = serde_saphyr::from_str(&files::read_text(files.kubeconfig())?)?;
    let cluster = kubeconfig.pointer_mut("/clusters/0/cluster").and_then(Value::as_object_mut);
    let cluster = cluster.context("the kubeconfig has no cluster")?;
    // With either of these, we could not try the connection as the kubelet makes it.
    if cluster.contains_key("proxy-url") || cluster.contains_key("tls-server-name") {
        return Ok(false);
    }
    // Every node runs this, so one typo in the server's config must not take them all from an API server that answers.
    if let Err(why) = call(wanted, &cas, held, |server| server.get::<Value>("/version").map(drop))
        && call(&present, &held.cluster_cas, held, |server| server.touch("/version")).is_ok()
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
    restart::request(options, files)?;
    // A kubelet that kubeadm set up checks its clients against this copy.
    let kubeadms = files.root().join("etc/kubernetes/pki/ca.crt");
    let is_a_copy = pki::read_certificates(&kubeadms).is_ok_and(|copy| are_same(&copy, &held.cluster_cas));
    if is_a_copy && files.kubeadm_flags().exists() && !kubeadms.with_extension("key").exists() {
        files::write(&kubeadms, &bundle, PUBLIC)?;
    }
    files::write(&files.cluster_ca(), &bundle, PUBLIC)?;
    // While this is unset, either address counts as ours, so that a run that is cut short can be repeated.
    let note =
        |api_server: Option<String>| if is_ours { Origin { api_server, ..origin.clone() }.save(files) } else { Ok(()) };
    note(None)?;
    files::write(files.kubeconfig(), &serde_saphyr::to_string(&kubeconfig)?, PRIVATE)?;
    note(Some(wanted.to_string()))?;
    Ok(true)
}

fn are_same(some: &[Certificate], others: &[Certificate]) -> bool {
    some.iter().all(|ca| others.contains(ca)) && others.iter().all(|ca| some.contains(ca))
}

/// Calls an API server with the node's certificate.
fn call(
    url: &HttpsUrl,
    cas: &[Certificate],
    held: &InstalledCertificate,
    request: impl Fn(&Server<'_>) -> Result<(), AttemptError>,
) -> Result<()> {
    let deadline = Deadline::after(Duration::from_secs(10));
    let servers = Servers::fixed(std::slice::from_ref(url), cas.to_vec(), "the cluster's CAs", None)?.as_node(held)?;
    servers.first_answer(&deadline, request).map_err(|error| anyhow::Error::msg(error.into_message()))
}
