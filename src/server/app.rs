//! Everything that a request needs, as one config makes it. A reload makes a new one beside the old.

use std::sync::Arc;

use anyhow::{Context, Result};
use axum::extract::FromRef;
use jiff::Timestamp;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::audit::StrangersLines;
use super::downloads::Downloads;
use super::identity::Identity;
use super::journal::Journal;
use super::metrics::Metrics;
use super::tls::Tls;
use crate::admission::Admission;
use crate::authorizers::cache::ReloadCache;
use crate::authorizers::{Authorizers, BuildContext};
use crate::clock::Clocks;
use crate::config::{Config, Kops, Limits};
use crate::issuer::Issuer;
use crate::ledger::Ledger;
use crate::limits::ConcurrencyLimiter;
use crate::pki;
use crate::wire::HttpsUrl;

/// What lasts for the life of the process.
pub struct Fixed {
    pub client: Option<kube::Client>,
    /// Where joins run, whichever thread has their connection.
    pub runtime: tokio::runtime::Handle,
    pub limits: Limits,
    pub kops: Option<Kops>,
    pub downloads: Downloads,
    /// The authorizers' caches and limits.
    pub kept: ReloadCache,
    pub in_progress: Arc<ConcurrencyLimiter>,
    pub clocks: Arc<Clocks>,
    pub metrics: Metrics,
    pub journal: Journal,
    pub strangers_lines: StrangersLines,
    pub tasks: TaskTracker,
    pub stopping: CancellationToken,
}

pub struct App {
    pub fixed: Arc<Fixed>,
    pub admission: Arc<Admission>,
    pub cluster_name: String,
    pub api_server: HttpsUrl,
    pub ca_bundle: String,
    pub identity: Arc<Identity>,
    pub tls: Tls,
    /// When the last CA of the bundle expires.
    pub bundle_expires_at: Option<Timestamp>,
    /// Vouches for a node's own calls.
    pub kubelets: pki::ClientTrust,
    pub webhook_callers: Vec<ipnet::IpNet>,
}

impl App {
    /// `ledger` is called last, so that a bad config leaves no file behind.
    pub async fn new(
        config: &Config,
        fixed: &Arc<Fixed>,
        ledger: impl FnOnce() -> Result<Arc<Ledger>>,
    ) -> Result<Self> {
        let (cluster, folder) = (&config.cluster, &config.folder);
        let bundle = pki::read_certificates(&cluster.ca_file.at(folder)).context("cluster.caFile")?;
        let client_cas = config.tls.client_ca_file.as_ref().map(|file| pki::read_certificates(&file.at(folder)));
        let client_cas = client_cas.transpose().context("tls.clientCaFile")?.unwrap_or_default();
        let other_cas = &[bundle.as_slice(), &client_cas].concat();
        let around = BuildContext { folder, other_cas, serves_kops: fixed.kops.is_some(), kept: &fixed.kept };
        let authorizers = Authorizers::new(&config.authorizers, &around)?;
        let issuer =
            Issuer::new(config.signer.as_ref(), &config.tokens, fixed.client.as_ref(), &bundle, folder).await?;
        let identity = Arc::new(Identity::new(&config.tls, issuer.authority(), folder).await.context("tls")?);
        let tls = Tls::new(&config.tls, Arc::clone(&identity), &client_cas).context("tls")?;
        let kubelets = pki::ClientTrust::new(&bundle).context("cluster.caFile")?;
        let policy = config.policy(identity.names())?;
        for (rule, warning) in policy.warnings(!client_cas.is_empty()) {
            tracing::warn!(rule, "{warning}");
        }
        Ok(Self {
            fixed: Arc::clone(fixed),
            admission: Arc::new(Admission {
                authorizers,
                policy,
                ledger: ledger()?,
                issuer,
                lifecycle: config.lifecycle,
                in_progress: Arc::clone(&fixed.in_progress),
                clocks: Arc::clone(&fixed.clocks),
            }),
            cluster_name: cluster.name.clone(),
            api_server: cluster.api_server.clone(),
            // Encoded afresh, so that a key in the same file is never handed out.
            ca_bundle: pki::to_pem(&bundle),
            bundle_expires_at: bundle.iter().filter_map(|ca| Some(pki::validity(&pki::parse(ca).ok()?).1)).max(),
            identity,
            tls,
            kubelets,
            webhook_callers: config.webhook.allow_from.to_vec(),
        })
    }
}

/// Gives the latest [`App`]. A request keeps the one that it began with.
#[derive(Clone)]
pub struct Live(pub watch::Receiver<Arc<App>>);

impl Live {
    pub fn get(&self) -> Arc<App> {
        Arc::clone(&self.0.borrow())
    }
}

impl FromRef<Live> for Arc<App> {
    fn from_ref(live: &Live) -> Self {
        live.get()
    }
}
