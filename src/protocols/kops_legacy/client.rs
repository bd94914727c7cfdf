//! `node-authorizer client`, as the unit that kops wrote until 1.19 calls it. It speaks that protocol, and so works
//! with either server while a cluster is being moved.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::messages::{Authorizer, PATH, Registration, Request};
use crate::authorizers::aws::imds::Imds;
use crate::client::transport::Servers;
use crate::outbound::retry::{AttemptError, Deadline};
use crate::pki;
use crate::system::files;
use crate::text::duration;
use crate::text::{printable, report};
use crate::wire::{HttpsUrl, NodeName, Secret, kubeconfig};

#[derive(clap::Args)]
pub struct Options {
    /// How this machine proves what it is
    #[arg(long, env, value_enum, value_name = "NAME", default_value = "aws")]
    authorizer: Authorizer,

    /// The server
    #[arg(long, env = "NODE_AUTHORIZER_URL", value_name = "URL", value_parser = server_url)]
    node_url: HttpsUrl,

    /// The API server, for the kubeconfig
    #[arg(long, env, value_name = "URL")]
    kubeapi_url: HttpsUrl,

    /// The bootstrap kubeconfig to write; if it exists, nothing is done
    #[arg(
        long,
        env = "KUBECONFIG_BOOTSTRAP",
        value_name = "FILE",
        default_value = "/var/lib/kubelet/bootstrap-kubeconfig"
    )]
    kubeconfig: PathBuf,

    /// The pause between attempts
    #[arg(long, env, value_name = "DURATION", default_value = "3s", value_parser = duration::parse)]
    interval: Duration,

    /// How long to keep trying
    #[arg(long, env, value_name = "DURATION", default_value = "30s", value_parser = duration::parse)]
    timeout: Duration,

    /// The CA of both the server and the API server
    #[arg(long, env, value_name = "FILE")]
    tls_client_ca: Option<String>,

    /// A client certificate, for mutual TLS
    #[arg(long, env, value_name = "FILE")]
    tls_cert: Option<String>,

    /// The key of --tls-cert
    #[arg(long, env, value_name = "FILE")]
    tls_private_key: Option<String>,
}

fn server_url(text: &str) -> Result<HttpsUrl, String> {
    text.trim_end_matches('/').trim_end_matches(PATH).parse()
}

/// Like the original, this retries after every answer, even a denial.
pub fn run(options: &Options) -> Result<()> {
    let path = &options.kubeconfig;
    if path.exists() {
        report(format_args!("node-authorizer: {} exists already", path.display()));
        return Ok(());
    }
    let [ca, cert, key] = [&options.tls_client_ca, &options.tls_cert, &options.tls_private_key]
        .map(|file| file.as_ref().filter(|file| !file.is_empty()).map(PathBuf::from));
    let roots = pki::read_certificates(&ca.context("--tls-client-ca is required")?).context("--tls-client-ca")?;
    let bundle = pki::to_pem(&roots);
    let servers = Servers::fixed(
        std::slice::from_ref(&options.node_url),
        roots,
        "--tls-client-ca",
        cert.as_deref().zip(key.as_deref()),
    )?;
    let deadline = Deadline::after(options.timeout);
    let imds = Imds::from_environment()?;
    // With aws it is only a hint, so a host name that is no node's name does not matter.
    let host = match options.authorizer {
        Authorizer::Aws => NodeName::of_this_host().map_or_else(|_| "unknown".to_owned(), |name| name.to_string()),
        Authorizer::Alwaysallow => {
            NodeName::of_this_host().map_err(|why| anyhow!("the host name will not do: {why}"))?.to_string()
        }
    };
    let attempt = || -> Result<(String, Secret), AttemptError> {
        let mut body = String::new();
        if options.authorizer == Authorizer::Aws {
            let document =
                BASE64_STANDARD.encode(imds.session(&deadline)?.get("dynamic/instance-identity/pkcs7")?).into();
            body = serde_json::to_string(&Request { document }).context("cannot encode the request")?;
        }
        let server = servers.verified(&options.node_url, &deadline)?;
        let Registration { spec, status } = server.post_text(&format!("{}/{host}", PATH), body)?;
        if !status.allowed || status.token.expose().is_empty() {
            return Err(AttemptError::retry(format!("denied: {}", printable(&status.reason))));
        }
        Ok((spec.node_name, status.token))
    };
    loop {
        let why = match attempt() {
            Ok((name, token)) => {
                files::write(path, &kubeconfig::with_token(&options.kubeapi_url, &bundle, &token)?, files::PRIVATE)?;
                report(format_args!("node-authorizer: wrote {} for the node {}", path.display(), printable(&name)));
                return Ok(());
            }
            Err(error) => error.into_message(),
        };
        if deadline.left() <= options.interval {
            return Err(anyhow!("gave up: {why}"));
        }
        report(format_args!("node-authorizer: trying again: {why}"));
        std::thread::sleep(options.interval);
    }
}
