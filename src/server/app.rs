//! Everything that a request needs, as one config makes it. A reload makes a new one beside the old.

use std::sync::Arc;

use anyhow::{Context, Result};
use axum::extract::FromRef;
use jiff::Timestamp;
use tokio::sync::watch;

use super::process::Process;
use super::proxy_port::Proxy;
use crate::admission::Admission;
use crate::config::{Config, Mode};
use crate::gates::Gates;
use crate::issuer::Issuer;
use crate::judge::Judge;
use crate::ledger::Ledger;
use crate::net::{Identity, MutualTls, tls_acceptor};
use crate::pki;
use crate::telemetry::observations::Observer;
use crate::wire::HttpsUrl;

pub struct App {
    pub process: Arc<Process>,
    pub admission: Arc<Admission>,
    pub cluster_name: String,
    pub api_server: HttpsUrl,
    pub ca_bundle: String,
    pub identity: Arc<Identity>,
    pub tls: tokio_rustls::TlsAcceptor,
    /// The protocols that have ports of their own.
    proxies: Vec<Proxy>,
    pub mutual_tls: Option<MutualTls>,
    /// For `config diff`. Only a standalone server keeps it.
    pub config_text: String,
    pub config_sha256: String,
    /// When the last CA of the bundle expires.
    pub bundle_expires_at: Option<Timestamp>,
    /// Verifies the kubelet certificate with which a node makes its own calls.
    pub kubelets: pki::ClientTrust,
    pub webhook_callers: Vec<ipnet::IpNet>,
    /// Whether a protocol lets in machines that we refuse, whose certificates are then on no record.
    pub has_shadow_mode: bool,
}

impl App {
    /// `issuer` takes the place of the config's own signer. `ledger` is called last, so that a bad config leaves no file behind.
    pub async fn new(
        config: &Config,
        process: &Arc<Process>,
        issuer: Option<Arc<Issuer>>,
        ledger: impl FnOnce() -> Result<Arc<Ledger>>,
    ) -> Result<Self> {
        let Config { cluster, folder, .. } = config;
        let bundle = pki::read_certificates(&cluster.ca_file.at(folder)).context("cluster.caFile")?;
        let mutual_tls = MutualTls::new(&config.tls, folder)?;
        let client_cas = mutual_tls.iter().flat_map(|mutual| &mutual.cas);
        let other_cas: &Vec<_> = &bundle.iter().chain(client_cas).cloned().collect();
        let proof_formats: Vec<_> = process.protocols.iter().filter_map(|protocol| protocol.proof_format()).collect();
        let limits = process.limits.for_back_ends();
        let authorizers =
            config.authorizers.enabled().build(folder, other_cas, &proof_formats, &process.cache, limits)?;
        let issuer = match issuer {
            Some(issuer) => issuer,
            None => Arc::new(Issuer::new(config.signer()?, process.client.as_ref(), &bundle, folder).await?),
        };
        let identity = Arc::new(Identity::new(&config.tls, issuer.authority(), folder).await.context("tls")?);
        let tls = tls_acceptor(Arc::clone(&identity)).context("tls")?;
        let kubelets = pki::ClientTrust::new(&bundle).context("cluster.caFile")?;
        let mut proxies = Vec::new();
        for protocol in config.protocols(&bundle)? {
            proxies.extend(Proxy::new(&protocol, &identity, folder)?);
        }
        let policy = config.policy(identity.names())?;
        policy.reserve_api_server_names(&process.api_server_names.lock());
        for (rule, warning) in policy.warnings(mutual_tls.is_some()) {
            tracing::warn!(rule, "{warning}");
        }
        if let Some(name) = authorizers.self_named().filter(|name| policy.admits_joins_by(name)) {
            tracing::warn!(
                "INSECURE: the {name} authorizer is on. It checks no identity: whoever can reach this port, and pass \
                 any mutual TLS and sourceAddress that you set, can become a node under any free name"
            );
        }
        config.protocol_warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
        let gates = Arc::new(Gates::new(&config.gates(&policy, process.client.as_ref())).await?);
        Ok(Self {
            process: Arc::clone(process),
            admission: Arc::new(Admission {
                judge: Judge::new(authorizers, policy, Some(Arc::clone(&gates))),
                observer: (config.mode == Mode::Observe).then(Observer::default),
                gates,
                ledger: ledger()?,
                listed: Arc::clone(&process.listed),
                issuer,
                history: Arc::clone(&process.history),
                retention: config.history,
                lifecycle: config.lifecycle,
                in_progress: Arc::clone(&process.joins_in_progress),
                clocks: Arc::clone(&process.clocks),
                api_server_cas: Arc::clone(&process.api_server_cas),
            }),
            cluster_name: cluster.name.clone(),
            api_server: cluster.api_server.clone(),
            // The certificates are encoded afresh, so that a key in the same file is never handed out.
            ca_bundle: pki::to_pem(&bundle),
            bundle_expires_at: bundle.iter().filter_map(|ca| Some(pki::validity(&pki::parse(ca).ok()?).1)).max(),
            identity,
            tls,
            has_shadow_mode: proxies.iter().filter_map(|it| it.protocol.proxy_port()).any(|port| port.is_shadow),
            proxies,
            mutual_tls,
            config_text: if config.standalone.is_some() { config.text.clone() } else { String::new() },
            config_sha256: pki::sha256_hex(config.text.as_bytes()),
            kubelets,
            webhook_callers: config.webhook.allow_from.to_vec(),
        })
    }

    /// Why no join could succeed now, if that is so. The cloud is left out, because its outage would make every
    /// replica unready at once.
    pub async fn not_ready_reason(&self) -> Option<&'static str> {
        let Admission { ledger, clocks, issuer, .. } = &*self.admission;
        if ledger.readiness().is_err() {
            return Some("the ledger is unavailable");
        }
        if clocks.check().is_err() {
            return Some("the clock is wrong");
        }
        issuer.authority()?.not_ready_reason().await
    }

    /// Why a balancer should send the clients of this protocol's port to another replica, if it should.
    pub async fn proxy_not_ready_reason(&self, proxy: &Proxy) -> Option<&'static str> {
        if proxy.protocol.check_upstream().await.is_err() {
            return Some("the upstream server does not answer");
        }
        self.not_ready_reason().await.filter(|_| proxy.protocol.proxy_port().is_some_and(|port| !port.is_shadow))
    }

    /// It is `None` if a reload has removed the protocol, whose port stays open until a restart.
    pub fn proxy(&self, key: &str) -> Option<&Proxy> {
        self.proxies.iter().find(|proxy| proxy.key == key)
    }

    /// When each certificate in use expires, by its name in the metrics.
    pub fn expiries(&self) -> Vec<(&'static str, Option<Timestamp>)> {
        let mut all = vec![
            ("server", self.identity.expires_at()),
            ("signer", self.admission.issuer.authority().map(|authority| authority.expires_at())),
            ("bundle", self.bundle_expires_at),
        ];
        all.extend(self.proxies.iter().map(|proxy| (proxy.key, proxy.identity.expires_at())));
        all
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
