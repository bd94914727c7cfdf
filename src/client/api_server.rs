//! Keeps the kubeconfig's API server and CAs as the server gives them.

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::files::NodeFiles;
use super::installed_credentials::InstalledCertificate;
use super::options::Options;
use super::restart;
use super::transport::Servers;
use crate::files::{self, PRIVATE, PUBLIC};
use crate::pki::{self, Certificate};
use crate::retry::Deadline;
use crate::wire::{HttpsUrl, Info};

/// Returns whether anything changed. A kubeconfig that something else wrote, as on an adopted node, is left alone.
pub fn follow(options: &Options, files: &NodeFiles, held: &InstalledCertificate, info: &Info) -> Result<bool> {
    let Some(wanted) = info.api_server.as_ref().filter(|_| files.has_joined()) else { return Ok(false) };
    let bundle = pki::certificates(&info.ca_bundle)?;
    let present: Option<HttpsUrl> = held.api_server.parse().ok();
    if present.as_ref() == Some(wanted) && held.cluster_cas == bundle {
        return Ok(false);
    }
    // Every node runs this, so one typo in the server's config must not take them all from an API server that works.
    if let Err(why) = try_out(wanted, &bundle, held)
        && present.is_some_and(|url| try_out(&url, &held.cluster_cas, held).is_ok())
    {
        bail!(
            "the kubeconfig is kept as it is, because it works and the server's cluster.apiServer and cluster.caFile do \
             not: {why}"
        );
    }
    let bundle = pki::to_pem(&bundle);
    let mut kubeconfig: Value = serde_saphyr::from_str(&files::read_text(files.kubeconfig())?)?;
    let cluster = kubeconfig.pointer_mut("/clusters/0/cluster").and_then(Value::as_object_mut);
    let cluster = cluster.context("the kubeconfig has no cluster")?;
    cluster.remove("certificate-authority");
    cluster.insert("certificate-authority-data".to_owned(), BASE64_STANDARD.encode(&bundle).into());
    cluster.insert("server".to_owned(), wanted.to_string().into());
    restart::request(options, files)?;
    files::write(&files.cluster_ca(), &bundle, PUBLIC)?;
    files::write(files.kubeconfig(), &serde_saphyr::to_string(&kubeconfig)?, PRIVATE)?;
    Ok(true)
}

/// Checks that an API server can be reached there, and accepts the node's certificate.
fn try_out(url: &HttpsUrl, cas: &[Certificate], held: &InstalledCertificate) -> Result<()> {
    let deadline = Deadline::after(std::time::Duration::from_secs(10));
    let servers = Servers::fixed(std::slice::from_ref(url), cas.to_vec(), "the cluster's CAs", None)?.as_node(held)?;
    let version = servers.first_answer(&deadline, |server| server.get::<Value>("/version"));
    version.map(drop).map_err(|error| anyhow::Error::msg(error.into_message()))
}
