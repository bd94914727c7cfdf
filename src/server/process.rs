//! What lasts for the life of the server, through every reload.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::download_content::Downloads;
use crate::authorizers::ReloadCache;
use crate::config::Config;
use crate::enforcement::ListedNames;
use crate::history::{HistoryStore, Recorder};
use crate::kube::clocks::Clocks;
use crate::limits::{ConcurrencyLimiter, RateLimiter};
use crate::net::Limits;
use crate::pki::CaUse;
use crate::protocols::Protocol;
use crate::telemetry::audit::AuditLog;
use crate::telemetry::replica_status::ApiServerStatus;

pub struct Process {
    /// Absent when standalone.
    pub client: Option<kube::Client>,
    /// What `client` was made from.
    pub connection: Option<kube::Config>,
    pub listed: Arc<ListedNames>,
    /// Every SAN that an API server's certificate has had.
    pub api_server_names: Mutex<BTreeSet<String>>,
    /// What the latest probes found.
    pub api_servers: Mutex<Vec<ApiServerStatus>>,
    pub api_server_cas: Arc<Mutex<BTreeMap<String, CaUse>>>,
    /// Limits the reads by which the admission webhooks check a refusal.
    pub second_looks: RateLimiter,
    /// Where joins run, whichever thread has their connection.
    pub runtime: Handle,
    pub limits: Limits,
    /// They fix the routes and the ports. One that has a port of its own is served as the latest config makes it.
    pub protocols: Vec<Arc<dyn Protocol>>,
    /// The authorizers' caches and limits.
    pub cache: ReloadCache,
    pub joins_in_progress: Arc<ConcurrencyLimiter>,
    pub downloads: Downloads,
    pub clocks: Arc<Clocks>,
    pub audit: AuditLog,
    pub history: Arc<Recorder>,
    pub reload: Mutex<ReloadState>,
    /// The connections and joins that a shutdown waits for.
    pub tasks: TaskTracker,
    pub stopping: CancellationToken,
}

/// What the latest reload has left undone.
#[derive(Clone, Copy, Default)]
pub struct ReloadState {
    pub failure: Option<&'static str>,
    pub needs_restart: bool,
}

impl Process {
    pub fn new(config: &Config, connection: Option<kube::Config>) -> anyhow::Result<Self> {
        let client = connection.clone().map(crate::kube::client).transpose()?;
        let store =
            client.clone().map(HistoryStore::Cluster).or(config.ledger_file().map(|it| HistoryStore::beside(&it)));
        Ok(Self {
            client,
            history: Arc::new(Recorder::new(store.context("there is no ledger")?)),
            connection,
            listed: Arc::default(),
            api_server_names: Mutex::default(),
            api_servers: Mutex::default(),
            api_server_cas: Arc::default(),
            second_looks: RateLimiter::new(10, 50),
            runtime: Handle::current(),
            limits: config.limits,
            protocols: config.protocols(&[])?,
            cache: ReloadCache::default(),
            joins_in_progress: Arc::default(),
            downloads: Downloads::new(config.limits),
            clocks: Arc::default(),
            audit: AuditLog::new(),
            reload: Mutex::default(),
            tasks: TaskTracker::new(),
            stopping: CancellationToken::new(),
        })
    }
}
