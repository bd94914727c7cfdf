//! Where the admin's commands find the ledger and the replicas' logs: in a cluster, or with a standalone server.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use kube::Client;

use super::cluster::Cluster;
use super::config_source::{Installation, read_config};
use crate::config::Config;
use crate::history::HistoryStore;
use crate::ledger::Ledger;
use crate::ledger::socket::{AdminSocket, LOG};
use crate::telemetry::decision_log::{self, Log};

/// The name under which a standalone server is listed among replicas.
pub const STANDALONE: &str = "standalone";

// The flags of a command that only reads from an installation. Clap would print a doc comment as the command's help.
#[derive(clap::Args)]
pub struct Target {
    /// The config of a standalone server
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    #[command(flatten)]
    installation: Installation,
}

impl Target {
    pub async fn connect(&self) -> Result<Connection> {
        let config = self.config.as_deref().map(read_config).transpose()?;
        Connection::open(&self.installation.cluster, config.as_ref(), false).await
    }
}

pub struct Connection {
    pub ledger: Ledger,
    pub history: HistoryStore,
    /// Absent for a standalone ledger.
    pub client: Option<Client>,
    /// What `client` was made from.
    config: Option<kube::Config>,
    /// Set for a standalone server that is running.
    pub socket: Option<AdminSocket>,
}

impl Connection {
    /// Opens the config's standalone ledger, through its server if that is running; or else the cluster's.
    pub async fn open(cluster: &Cluster, config: Option<&Config>, may_create: bool) -> Result<Self> {
        let Some(path) = config.and_then(Config::ledger_file) else {
            return Self::to_cluster(cluster.config().await?).await;
        };
        let history = HistoryStore::beside(&path);
        if let Some(socket) = AdminSocket::connect(&path).await? {
            let ledger = Ledger::through(socket.clone()).await?.with_servers_clock().await?;
            return Ok(Self { ledger, history, client: None, config: None, socket: Some(socket) });
        }
        ensure!(may_create || path.exists(), "there is no ledger at {}", path.display());
        let ledger = Ledger::in_file(&path).context("no server answers on the admin socket")?;
        Ok(Self { ledger, history, client: None, config: None, socket: None })
    }

    pub async fn to_cluster(config: kube::Config) -> Result<Self> {
        let client = crate::kube::client(config.clone())?;
        let ledger = Ledger::in_cluster(&client, false);
        ledger.first_contact().await?;
        Ok(Self {
            ledger: ledger.with_servers_clock().await?,
            history: HistoryStore::Cluster(client.clone()),
            client: Some(client),
            config: Some(config),
            socket: None,
        })
    }

    /// The client and its config, unless the ledger is standalone.
    pub fn cluster(&self) -> Option<(&Client, &kube::Config)> {
        self.client.as_ref().zip(self.config.as_ref())
    }

    /// Every replica's log, with its name. A standalone server has one only while it runs.
    pub async fn logs(&self) -> Result<Vec<(String, Log)>> {
        Ok(match (&self.client, &self.socket) {
            (Some(client), _) => decision_log::list(client).await?,
            (_, Some(socket)) => vec![(STANDALONE.to_owned(), socket.call(LOG, &()).await?)],
            (None, None) => Vec::new(),
        })
    }
}
