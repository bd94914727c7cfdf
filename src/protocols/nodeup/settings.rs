//! The `nodeup` block of the config file.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use anyhow::{Context, Result};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::authorizers::nodeup_token::SCHEMES;
use crate::machine::HostName;
use crate::net::{CertificateFiles, Listen};
use crate::protocols::protocol::ServerSetup;
use crate::settings::{AtKey, ensure_at};
use crate::wire::HttpsUrl;

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schemars(rename = "Nodeup")]
pub struct Settings {
    /// Where the control plane's hook redirects port 3988 to.
    #[serde(default = "default_listen")]
    #[schemars(with = "String")]
    pub listen: Listen,
    /// The certificate for that port, if the server's own does not have `serverName`.
    pub(super) tls: Option<CertificateFiles>,
    /// kops-controller, on loopback.
    #[schemars(with = "Option<String>")]
    upstream: Option<HttpsUrl>,
    /// The name in kops-controller's certificate: kops-controller.internal.CLUSTER.
    pub(super) server_name: String,
    /// Passes on the requests that we would refuse, too, and audits them.
    #[serde(default)]
    pub(super) shadow: bool,
}

impl Settings {
    pub fn shadowed_if(self, is_shadow: bool) -> Self {
        Self { shadow: self.shadow || is_shadow, ..self }
    }

    pub(super) fn upstream(&self) -> Result<SocketAddr> {
        let Some(url) = &self.upstream else { return Ok(([127, 0, 0, 1], 3988).into()) };
        // On another control-plane node, the hook would send the request back to a replica of ours.
        let address = url.host().parse().ok().filter(IpAddr::is_loopback);
        let address =
            address.context("it must be on loopback, such as https://127.0.0.1:3988").at_key("nodeup.upstream")?;
        Ok((address, url.port()).into())
    }

    pub(super) fn check(&self, setup: &ServerSetup<'_>) -> Result<()> {
        ensure_at!(
            matches!(self.server_name.parse(), Ok(HostName::Dns(_))),
            "nodeup.serverName",
            "it must be a DNS name, such as kops-controller.internal.prod.example"
        );
        ensure_at!(
            self.upstream()?.port() != self.listen.0.port(),
            "nodeup.listen",
            "kops-controller keeps its port, so give another, and have the hook redirect to that"
        );
        ensure_at!(
            SCHEMES.iter().any(|(_, authorizer)| setup.authorizers.contains(authorizer)),
            "nodeup",
            "it needs the authorizer aws-sts or gce"
        );
        ensure_at!(!setup.is_standalone, "nodeup", "it needs a cluster, to see which Nodes have registered");
        ensure_at!(
            !setup.has_mutual_tls,
            "nodeup",
            "it has no client certificate, so tls.clientCaFile would refuse it"
        );
        Ok(())
    }
}

fn default_listen() -> Listen {
    Listen((Ipv6Addr::UNSPECIFIED, 10445).into())
}
