//! `issue`: writes a kubelet's files on a control-plane node. That has the CA, so it needs no server, token or API
//! server.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rcgen::KeyPair;

use super::output::{say, warn};
use crate::client::files::Layout;
use crate::client::{self, keys::Keys};
use crate::config::{Config, Origin};
use crate::issuer::{Authority, Issuer, Profile};
use crate::machine::HostName;
use crate::pki::{self, Certificate};
use crate::policy::ReservedNames;
use crate::signers::local;
use crate::text::duration;
use crate::wire::{HttpsUrl, JoinReply, NodeName, ProviderId};

#[derive(clap::Args)]
pub struct Options {
    /// The node's name
    #[arg(long, value_name = "NAME", value_parser = NodeName::in_any_case)]
    node: NodeName,

    /// A server's config file, for its signer, CA bundle and API server
    #[arg(long, value_name = "FILE", required_unless_present = "ca_cert", conflicts_with_all = ["ca_cert", "ca_key"])]
    config: Option<PathBuf>,

    /// Instead of --config: the CA's certificate, which is also the bundle that the node trusts
    #[arg(long, value_name = "FILE", requires_all = ["ca_key", "api_server"])]
    ca_cert: Option<PathBuf>,

    /// The key of --ca-cert
    #[arg(long, value_name = "FILE")]
    ca_key: Option<PathBuf>,

    /// The URL for the kubeconfig [default: the config's]
    #[arg(long, value_name = "URL")]
    api_server: Option<HttpsUrl>,

    /// A further DNS name or address for the serving certificate; repeat it for several
    #[arg(long = "san", value_name = "HOST")]
    hosts: Vec<HostName>,

    /// The provider ID to write to node.env
    #[arg(long, value_name = "ID")]
    provider_id: Option<ProviderId>,

    /// The certificates' lifetime
    #[arg(long, value_name = "DURATION", default_value = "720h", value_parser = duration::parse)]
    ttl: Duration,

    /// Where the kubelet expects its kubeconfig
    #[arg(long, value_enum, default_value_t)]
    layout: Layout,

    /// A prefix for every path that is written
    #[arg(long, value_name = "DIR", default_value = "/")]
    root: PathBuf,
}

pub async fn run(options: Options) -> Result<()> {
    let config = options.config.clone().map(Origin::File).map(|origin| origin.load(&origin.folder())).transpose()?;
    let (authority, bundle) = signer(&options, config.as_ref()).await?;
    let api_server = options.api_server.or_else(|| Some(config.as_ref()?.cluster.api_server.clone()));
    let api_server = api_server.context("give --api-server")?;
    let reserved = reserved(&api_server, config.as_ref());
    ensure!(!reserved.covers(options.node.as_str()), "{} is a name of the API server or of this server", options.node);
    let (left_out, mut hosts): (BTreeSet<_>, BTreeSet<_>) =
        options.hosts.into_iter().partition(|host| reserved.covers(&host.to_string()));
    hosts.insert(HostName::Dns(options.node.clone()));
    for host in left_out {
        warn(format_args!("{host} is left out, or the kubelet could pose as the API server or this server"));
    }

    let keys = Keys::generate()?;
    #[expect(clippy::disallowed_methods, reason = "whoever runs this has the CA's key, and there may be no ledger yet")]
    let sign =
        async |profile: Profile<'_>, key: &KeyPair| authority.sign_without_claim(&profile, key, options.ttl).await;
    let client = sign(Profile::KubeletClient(&options.node), &keys.client).await?;
    let serving = sign(Profile::KubeletServing(&options.node, &hosts), &keys.serving).await?;
    let reply = JoinReply {
        node_name: options.node.clone(),
        provider_id: options.provider_id.unwrap_or_default(),
        api_server,
        ca_bundle: pki::to_pem(&bundle),
        expires_at: client.entry.expires_at,
        client_certificate: Some(pki::to_pem(&client.chain)),
        serving_certificate: Some(pki::to_pem(&serving.chain)),
        token: None,
        kubelet: None,
    };
    client::save_issued(&reply, &keys, &options.root, options.layout)?;
    say(format_args!(
        "Issued system:node:{}, valid until {} (serials {} and {}).",
        options.node, client.entry.expires_at, client.entry.serial, serving.entry.serial
    ));
    Ok(())
}

/// Loads the signing CA, and the CA bundle that the node will trust.
async fn signer(options: &Options, config: Option<&Config>) -> Result<(Arc<Authority>, Vec<Certificate>)> {
    if let Some((cert_file, key_file)) = options.ca_cert.as_ref().zip(options.ca_key.as_ref()) {
        let bundle = pki::read_certificates(cert_file)?;
        return Ok((Authority::new(local::read(cert_file, key_file)?, &bundle).await?.into(), bundle));
    }
    let config = config.context("give --config, or --ca-cert and --ca-key")?;
    let bundle = pki::read_certificates(&config.cluster.ca_file.at(&config.folder)).context("cluster.caFile")?;
    let needs_key = "this needs the signer `local` or `awsKms`, or else --ca-cert and --ca-key";
    let signer = config.signer()?.filter(|signer| signer.has_key()).context(needs_key)?;
    let issuer = Issuer::new(Some(signer), None, &bundle, &config.folder).await?;
    Ok((Arc::clone(issuer.authority().context(needs_key)?), bundle))
}

/// The names that the server reserves, except for `cluster.reservedNames`. An admin lists control-plane nodes there, to
/// keep their names from other machines, and this command is for those nodes.
fn reserved(api_server: &HttpsUrl, config: Option<&Config>) -> ReservedNames {
    let mut hosts = vec![api_server.host().to_owned()];
    if let Some(config) = config {
        hosts.extend(config.own_names().into_iter().chain([config.cluster.api_server.host().to_owned()]));
    }
    ReservedNames::new(hosts.iter().map(String::as_str), config.map_or(&[], |config| &config.cluster.service_cidr))
}
