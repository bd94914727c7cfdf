//! Starts the server, runs its background tasks, and stops it cleanly.

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::app::{App, Live};
use super::port::{PortKind, service};
use super::process::Process;
use super::shared_key::SharedKey;
use super::status::Reporter;
use super::takeover::Takeover;
use super::{admin, admission_webhook, api_servers, reload, rights, routes};
use crate::admission::Admission;
use crate::config::{Config, Origin, Webhook};
use crate::controller::{self, Reconciler};
use crate::history::{Entry, GAP};
use crate::ledger::Ledger;
use crate::net::AcceptRuntime;
use crate::system::tasks::{self, supervised};
use crate::telemetry::{decision_log, events};

/// This lets a join finish, and is within a pod's default grace period.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(25);

const METRICS_CONNECTIONS: u16 = 8;

pub struct Server {
    origin: Origin,
    config: Config,
    app: App,
    takeover: Takeover,
    /// Whether another replica was running on this host.
    is_taking_over: bool,
    listener: TcpListener,
    /// Absent for a config that was generated from flags, which has no such port.
    metrics_listener: Option<TcpListener>,
    proxy_listeners: Vec<ProxyListener>,
}

/// The port of a protocol that has its own.
struct ProxyListener {
    key: &'static str,
    path: &'static str,
    listener: TcpListener,
}

impl Server {
    /// Checks all of the config and binds the ports. An API server or cloud that is down does not stop this.
    pub async fn prepare(
        origin: Origin,
        takeover_file: Option<PathBuf>,
        shared_key: Option<SharedKey>,
    ) -> Result<Self> {
        let takeover = Takeover::new(takeover_file);
        let config = load_once_tls_files_exist(&origin).await?;
        let kubeconfig =
            config.kubernetes.as_ref().and_then(|it| Some(it.kubeconfig.as_ref()?.unwatched(&config.folder)));
        let connection = if config.standalone.is_none() {
            Some(crate::kube::server_config(kubeconfig.as_deref()).await?)
        } else {
            None
        };
        let process = Arc::new(Process::new(&config, connection)?);
        if let Some(connection) = &process.connection {
            // If the API server is down, the probes learn its names once it is back.
            let _ = api_servers::learn_names(&process, connection).await;
        }
        if let Some((key, client)) = shared_key.zip(process.client.as_ref()) {
            key.provide(client).await;
        }
        let ledger = || {
            Ok(Arc::new(match &process.client {
                Some(client) => Ledger::in_cluster(client, config.lifecycle.delete_stale_nodes),
                None => Ledger::in_file(&config.ledger_file().context("there is no ledger")?)?,
            }))
        };
        // The ports otherwise come first, so that a start which fails on them leaves no ledger file behind.
        let mut app = None;
        let is_taking_over = takeover.has_other_replica(config.listen.0);
        if is_taking_over {
            let app = app.insert(App::new(&config, &process, None, ledger).await?);
            takeover.wait_until_ready(app, config.listen.0).await;
        }
        let listener = takeover.bind(config.listen.0).await.context("listen")?;
        let mut metrics_listener = None;
        if !config.is_generated {
            metrics_listener = Some(takeover.bind(config.metrics_listen.0).await.context("metricsListen")?);
        }
        let mut proxy_listeners = Vec::new();
        for (port, path) in process.protocols.iter().filter_map(|it| Some((it.proxy_port()?, it.path()))) {
            let listener = takeover.bind(port.listen.0).await.with_context(|| format!("{}.listen", port.key))?;
            proxy_listeners.push(ProxyListener { key: port.key, path, listener });
        }
        let app = match app {
            Some(app) => app,
            None => App::new(&config, &process, None, ledger).await?,
        };
        Ok(Self { origin, config, app, takeover, is_taking_over, listener, metrics_listener, proxy_listeners })
    }

    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.listener.local_addr()?)
    }

    /// Serves until `stop`, and then finishes the requests that have begun.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<()> {
        let address = self.address()?;
        let metrics = self.metrics_listener.as_ref().map_or(Ok(address), TcpListener::local_addr)?;
        let process = Arc::clone(&self.app.process);
        let needed = rights::needed(&self.config, &self.app.admission.judge.policy);
        let (apps, live) = watch::channel(Arc::new(self.app));
        let live = Live(live);

        let log_name = decision_log::own_name(address.port());
        let log_ends = CancellationToken::new();
        let publishing =
            publish_decisions(Arc::clone(&process), log_name.clone(), self.is_taking_over, log_ends.clone());
        let publisher = tokio::spawn(supervised("publishes decisions", publishing));

        let admin_socket = admin::listen(&self.config);
        let acceptor = AcceptRuntime::start()?;
        let api = service(&live, routes::api(&live, !self.config.is_generated), PortKind::Main);
        acceptor.serve(self.listener, api, process.limits.max_connections.get())?;
        if let Some(listener) = self.metrics_listener {
            acceptor.serve(listener, service(&live, routes::metrics(&live), PortKind::Metrics), METRICS_CONNECTIONS)?;
        }
        for ProxyListener { key, path, listener } in self.proxy_listeners {
            tracing::info!(address = %listener.local_addr()?, "listening for {key}");
            let proxy = service(&live, routes::proxy(&live, key, path), PortKind::Proxy(key));
            acceptor.serve(listener, proxy, process.limits.max_connections.get())?;
        }
        tracing::info!(%address, %metrics, version = env!("CARGO_PKG_VERSION"), "listening");

        let admissions = watch::Sender::new(Arc::clone(&live.get().admission));
        let reconciler = Arc::new(Reconciler::new(process.client.as_ref(), admissions.subscribe()));
        let background = work_in_background(live.clone(), admissions, Arc::clone(&reconciler), log_name.clone());
        let background =
            AbortOnDropHandle::new(tokio::spawn(supervised("approves CSRs and reconciles records", background)));
        let webhooks = async {
            let Webhook { admission, admission_port, .. } = self.config.webhook;
            if admission && process.client.is_some() {
                let is_shared = self.takeover.shares_ports();
                match admission_webhook::listen(&live, &acceptor, admission_port.get(), is_shared, &log_name).await {
                    Ok(endpoint) => reconciler.configure_webhooks(&endpoint).await,
                    Err(error) => tracing::error!(cause = format!("{error:#}"), "cannot serve the admission webhooks"),
                }
            }
        };
        self.takeover.announce()?;
        let reports = async {
            if let Some((client, connection)) = process.client.as_ref().zip(process.connection.as_ref()) {
                tokio::join!(
                    webhooks,
                    api_servers::keep_probing(client, connection, &live, &reconciler, self.config.webhook.admission),
                    events::publish(client, &process.audit.decisions),
                    rights::report(client, &needed),
                );
            }
            if let Some(listener) = &admin_socket {
                admin::serve(listener, &live).await;
            }
            std::future::pending().await
        };
        let mut reporter = Reporter::default();
        let failed_task = tokio::select! {
            () = reload::follow(&self.origin, &self.config, &apps) => None,
            () = reports => None,
            () = reporter.run(&live, &reconciler) => None,
            () = stop => None,
            name = tasks::failure() => Some(name),
        };

        drop(background);
        drop(admin_socket);
        tracing::info!("stopping");
        process.stopping.cancel();
        process.tasks.close();
        if tokio::time::timeout(SHUTDOWN_TIMEOUT, process.tasks.wait()).await.is_err() {
            tracing::warn!(unfinished = process.tasks.len(), "stopped with requests unfinished");
        }
        // If this fails, the next replica finds the entries in the records.
        let _ = tokio::time::timeout(Duration::from_secs(1), process.history.flush(&live.get().admission.ledger)).await;
        // A replica that has taken over writes the same log, which must then not say that it has stopped.
        if !self.takeover.has_other_replica(address) {
            log_ends.cancel();
            let _ = tokio::time::timeout(Duration::from_secs(2), publisher).await;
        }
        failed_task.map_or(Ok(()), |name| Err(anyhow!("the task that {name} has panicked")))
    }
}

async fn publish_decisions(process: Arc<Process>, name: String, is_taking_over: bool, end: CancellationToken) {
    if let Some(client) = &process.client {
        // This comes first, since our own log is about to be replaced.
        if !is_taking_over {
            end.run_until_cancelled(note_downtime(&process, client, &name)).await;
        }
        process.audit.decisions.publish(client, &name, &process.clocks, &end).await;
    }
}

/// Adds a gap to the history, if no replica has run for a while.
async fn note_downtime(process: &Process, client: &kube::Client, own_log: &str) {
    let logs = loop {
        match decision_log::list(client).await {
            Ok(logs) => break logs,
            Err(error) if error.is_not_found() || error.is_forbidden() => return,
            Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
        }
    };
    let has_other = logs.iter().any(|(name, log)| name != own_log && log.is_of_a_running_replica());
    if let Some(since) = logs.iter().map(|(_, log)| log.updated_at).max().filter(|_| !has_other) {
        let detail = format!(
            "No replica ran until {:.0}. Who edited a record with kubectl in that time is not known, nor if one was deleted.",
            jiff::Timestamp::now()
        );
        process.history.note(Entry::new(since, GAP, detail));
    }
}

/// Runs the controllers, hands them each new config, and looks after the latest one's certificate and gates.
async fn work_in_background(
    mut live: Live,
    admissions: watch::Sender<Arc<Admission>>,
    reconciler: Arc<Reconciler>,
    own_log: String,
) {
    let mut app = live.get();
    let process = Arc::clone(&app.process);
    let controllers =
        controller::run(process.client.clone(), admissions.subscribe(), &reconciler, &own_log, &process.audit);
    let reloads = async {
        let mut audited = None;
        loop {
            if audited.replace(app.config_sha256.clone()).as_ref() != Some(&app.config_sha256) {
                process.history.note_config(&app.config_sha256);
            }
            tokio::select! {
                _ = futures::future::join(app.identity.keep_fresh(), app.admission.gates.report()) => {}
                Ok(()) = live.0.changed() => {}
            }
            app = Arc::clone(&live.0.borrow_and_update());
            admissions.send_replace(Arc::clone(&app.admission));
        }
    };
    tokio::join!(controllers, reloads);
}

/// Waits for the TLS files, because on a new control-plane node another program may write them after we start.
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
