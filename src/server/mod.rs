//! The HTTPS server: puts the pipeline together from a config, and serves it.

mod app;
mod audit;
mod connections;
mod downloads;
mod events;
#[cfg(fuzzing)]
pub mod fuzzing;
mod identity;
pub mod journal;
mod kops;
mod listener;
mod metrics;
mod node_routes;
mod queue;
mod reload;
mod request;
pub mod rights;
mod routes;
mod tls;
mod webhook;

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use self::app::{App, Fixed, Live};
use self::audit::StrangersLines;
use self::connections::Service;
use self::downloads::Downloads;
use self::journal::Journal;
use self::listener::AcceptRuntime;
use self::metrics::Metrics;
pub use self::webhook::PROBE as WEBHOOK_PROBE;
use crate::authorizers::cache::ReloadCache;
use crate::config::{Config, Origin};
use crate::controller;
use crate::ledger::Ledger;
use crate::tasks::{self, supervised};

/// Lets a join finish, and is within a pod's default grace period.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(25);

const METRICS_CONNECTIONS: u16 = 8;

pub struct Server {
    origin: Origin,
    config: Config,
    app: App,
    listener: TcpListener,
    /// Absent with the kops flags, whose metrics are on the one port.
    metrics_listener: Option<TcpListener>,
}

impl Server {
    /// Checks all of the config and binds the ports. An API server or cloud that is down does not stop this.
    pub async fn prepare(origin: Origin) -> Result<Self> {
        let config = load_once_tls_files_exist(&origin).await?;
        let folder = &config.folder;
        let kubeconfig =
            config.kubernetes.as_ref().and_then(|kubernetes| Some(kubernetes.kubeconfig.as_ref()?.unwatched(folder)));
        let client =
            if config.standalone.is_none() { Some(crate::kube::connect(kubeconfig.as_deref()).await?) } else { None };
        let listener = listener::bind(config.listen.0).context("listen")?;
        let metrics_listener = matches!(origin, Origin::File(_)).then(|| listener::bind(config.metrics_listen.0));
        let metrics_listener = metrics_listener.transpose().context("metricsListen")?;
        let (metrics, journal, tasks, stopping) =
            (Metrics::new(config.kops.is_some()), Journal::new(), TaskTracker::new(), CancellationToken::new());
        let fixed = Arc::new(Fixed {
            client,
            runtime: Handle::current(),
            limits: config.limits,
            kops: config.kops,
            downloads: Downloads::new(&config.limits),
            kept: ReloadCache::default(),
            in_progress: Arc::default(),
            clocks: Arc::default(),
            metrics,
            journal,
            strangers_lines: StrangersLines::new(),
            tasks,
            stopping,
        });
        let ledger = || {
            Ok(Arc::new(match &fixed.client {
                Some(client) => Ledger::in_cluster(client, config.lifecycle.delete_stale_nodes),
                None => Ledger::in_file(
                    &config.standalone.as_ref().context("there is no ledger")?.ledger_file.unwatched(folder),
                )?,
            }))
        };
        let app = App::new(&config, &fixed, ledger).await?;
        Ok(Self { origin, config, app, listener, metrics_listener })
    }

    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.listener.local_addr()?)
    }

    /// Serves until `stop`, and then finishes the requests that have begun.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<()> {
        let (address, fixed) = (self.address()?, Arc::clone(&self.app.fixed));
        let metrics = self.metrics_listener.as_ref().map_or(Ok(address), TcpListener::local_addr)?;
        let needed = rights::needed(&self.config, &self.app.admission.policy);
        let (apps, live) = watch::channel(Arc::new(self.app));
        let live = Live(live);
        let reports = async {
            if let Some(client) = &fixed.client {
                tokio::join!(events::publish(client, &fixed.journal), rights::report(client, &needed));
            }
            std::future::pending().await
        };
        let api = routes::api(&live, matches!(self.origin, Origin::File(_)));
        let (last_entry, publisher) = (CancellationToken::new(), Arc::clone(&fixed));
        let end = last_entry.clone();
        let journal = tokio::spawn(supervised("publishes decisions", async move {
            if let Some(client) = &publisher.client {
                publisher.journal.publish(client, &journal::name(address.port()), &publisher.clocks, &end).await;
            }
        }));
        let front = AcceptRuntime::start()?;
        front.serve(self.listener, Service::new(&live, api, true), fixed.limits.max_connections.get())?;
        if let Some(listener) = self.metrics_listener {
            front.serve(listener, Service::new(&live, routes::metrics(&live), false), METRICS_CONNECTIONS)?;
        }
        tracing::info!(%address, %metrics, version = env!("CARGO_PKG_VERSION"), "listening");
        let background = tokio::spawn(supervised(
            "approves CSRs and checks machines",
            work_in_background(live.clone(), journal::name(address.port())),
        ));
        let background = AbortOnDropHandle::new(background);
        let failed_task = tokio::select! {
            () = reload::follow(&self.origin, &self.config, &apps) => None,
            () = reports => None,
            () = stop => None,
            name = tasks::failure() => Some(name),
        };
        drop(background);
        tracing::info!("stopping");
        fixed.stopping.cancel();
        fixed.tasks.close();
        if tokio::time::timeout(SHUTDOWN_TIMEOUT, fixed.tasks.wait()).await.is_err() {
            tracing::warn!(unfinished = fixed.tasks.len(), "stopped with requests unfinished");
        }
        last_entry.cancel();
        let _ = tokio::time::timeout(Duration::from_secs(2), journal).await;
        failed_task.map_or(Ok(()), |name| Err(anyhow!("the task that {name} has panicked")))
    }
}

/// Runs the controllers, hands them each new config, and renews the certificate of the latest.
async fn work_in_background(mut live: Live, own_log: String) {
    let first = Arc::clone(&live.0.borrow_and_update());
    let (admissions, latest) = watch::channel(Arc::clone(&first.admission));
    let controllers = controller::run(first.fixed.client.clone(), latest, &own_log);
    let mut app = first;
    let reloads = async {
        loop {
            tokio::select! {
                () = app.identity.keep_fresh() => {}
                Ok(()) = live.0.changed() => {}
            }
            app = Arc::clone(&live.0.borrow_and_update());
            admissions.send_replace(Arc::clone(&app.admission));
        }
    };
    tokio::join!(controllers, reloads);
}

/// On a new control-plane node, another program may write them after we start.
async fn load_once_tls_files_exist(origin: &Origin) -> Result<Config> {
    let mut has_said = false;
    loop {
        let config = origin.load(&origin.folder())?;
        let mut files =
            config.tls.cert_file.iter().chain(&config.tls.key_file).map(|file| file.unwatched(&config.folder));
        let Some(missing) = files.find(|file| {
            file.metadata().map_or_else(|error| error.kind() == std::io::ErrorKind::NotFound, |file| file.len() == 0)
        }) else {
            return Ok(config);
        };
        if !std::mem::replace(&mut has_said, true) {
            tracing::warn!(file = %missing.display(), "waiting for the TLS files");
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}
