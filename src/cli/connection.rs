//! Where the admin's commands find the ledger and the replicas' logs: in a cluster, or with a standalone server.

use anyhow::{Context, Result, ensure};
use kube::Client;

use super::cluster::Cluster;
use crate::config::Config;
use crate::ledger::Ledger;
use crate::ledger::socket::{AdminSocket, LOG};
use crate::telemetry::decision_log::{self, Log};

/// The name under which a standalone server is listed among replicas.
pub const STANDALONE: &str = "standalone";

pub struct Connection {
    pub ledger: Ledger,
    /// Absent for a standalone ledger.
    pub client: Option<Client>,
    /// Set for a standalone server that is running.
    pub socket: Option<AdminSocket>,
}

impl Connection {
    /// Opens the config's standalone ledger, through its server if that is running; or else the cluster's.
    pub async fn open(cluster: &Cluster, config: Option<&Config>, may_create: bool) -> Result<Self> {
        let Some(path) = config.and_then(Config::ledger_file) else {
            let client = cluster.connect().await?;
            let ledger = Ledger::in_cluster(&client, false);
            ledger.first_contact().await?;
            return Ok(Self { ledger: ledger.with_servers_clock().await?, client: Some(client), socket: None });
        };
        if let Some(socket) = AdminSocket::connect(&path).await? {
            let ledger = Ledger::through(socket.clone()).await?.with_servers_clock().await?;
            return Ok(Self { ledger, client: None, socket: Some(socket) });
        }
        ensure!(may_create || path.exists(), "there is no ledger at {}", path.display());
        let ledger = Ledger::in_file(&path).context("no server answers on the admin socket")?;
        Ok(Self { ledger, client: None, socket: None })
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
