//! What the admin's commands find out about enforcement: the layers on each API server, and whether the admission policy
//! agrees with the records.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::join_all;
use kube::{Client, Config};

use super::table::table;
use crate::enforcement::probe::{self, Subject};
use crate::enforcement::{Edit, Listing, admission_policy};
use crate::kube::api_servers::{self, ApiServer};
use crate::ledger::Ledger;
use crate::telemetry::decision_log;
use crate::telemetry::replica_status::{ApiServerStatus, Layer};

pub struct Enforcement {
    pub api_servers: Vec<ApiServerStatus>,
}

/// Where something is in force. The texts list API servers.
#[derive(PartialEq)]
pub enum Coverage {
    Everywhere,
    Nowhere,
    MissingOn(String),
    UnknownOn(String),
}

/// How the policy's list and the records differ.
#[derive(Default)]
pub struct Comparison {
    /// Revoked on record, and not in the policy.
    pub unlisted: Vec<String>,
    /// In the policy, though no record says so.
    pub without_record: Vec<String>,
    /// The name in the policy that was revoked last.
    pub latest: Option<String>,
}

impl Enforcement {
    /// Probes each API server. One whose policy is not in force is asked again for up to `patience`, since a change takes a
    /// second or two to reach it. For one that cannot be asked from here, a replica's latest probe counts.
    pub async fn find((client, config): (&Client, &Config), subject: &Subject, patience: Duration) -> Self {
        let started = Instant::now();
        let probe = async |server: &ApiServer| loop {
            let found = probe::api_server(server, subject).await;
            if found.has(Layer::Policy) != Some(false) || started.elapsed() >= patience {
                return found;
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        };
        let mut found = match api_servers::list(client, config).await {
            Ok(servers) => join_all(servers.iter().map(&probe)).await,
            Err(error) => {
                vec![ApiServerStatus { address: "any other".to_owned(), layers: None, error: error.to_string() }]
            }
        };
        let own = ApiServer { address: api_servers::address_of(config), config: config.clone() };
        if found.iter().all(|it| it.layers.is_none() && it.address != own.address) {
            found.extend(Some(probe(&own).await).filter(|it| it.layers.is_some()));
        }
        if found.iter().any(|it| it.layers.is_none()) {
            let logs = decision_log::list(client).await.unwrap_or_default();
            let running = logs.iter().map(|(_, log)| log).filter(|log| log.is_of_a_running_replica());
            for reported in running.flat_map(|log| &log.replica.api_servers).filter(|it| it.layers.is_some()) {
                let unknown = found.iter_mut().find(|it| it.layers.is_none() && it.address == reported.address);
                unknown.into_iter().for_each(|it| it.layers = reported.layers);
            }
        }
        Self { api_servers: found }
    }

    /// Where at least one of these layers is in force.
    pub fn of(&self, layers: &[Layer]) -> Coverage {
        let has = |server: &ApiServerStatus| {
            server.layers.map(|_| layers.iter().any(|layer| server.has(*layer) == Some(true)))
        };
        let [lacking, unknown] = [Some(false), None].map(|wanted| {
            self.api_servers.iter().filter(|it| has(it) == wanted).map(|it| it.address.as_str()).collect::<Vec<_>>()
        });
        match (lacking.len(), unknown.len()) {
            (0, 0) => Coverage::Everywhere,
            (0, _) => Coverage::UnknownOn(unknown.join(", ")),
            (count, _) if count == self.api_servers.len() => Coverage::Nowhere,
            _ => Coverage::MissingOn(lacking.join(", ")),
        }
    }

    /// Whether any result is a replica's, which may be from before the latest change.
    pub fn rests_on_replicas(&self) -> bool {
        self.api_servers.iter().any(|it| it.layers.is_some() && !it.error.is_empty())
    }

    /// Where the controller manager's own approval of a renewal is held back.
    pub fn of_renewals(&self) -> Coverage {
        self.of(&[Layer::AdmissionWebhooks, Layer::AuthorizationWebhook])
    }

    pub fn to_table(&self) -> String {
        let mut rows = vec![["API SERVER", "POLICY", "ADMISSION WEBHOOKS", "AUTHORIZATION WEBHOOK"].map(str::to_owned)];
        for server in &self.api_servers {
            let [policy, admission, authorization] = Layer::ALL.map(|layer| match server.has(layer) {
                Some(true) => "enforced",
                Some(false) => "off",
                None => "unknown",
            });
            rows.push([&server.address, policy, admission, authorization].map(str::to_owned));
        }
        let note = |it: &ApiServerStatus| {
            let source = if it.layers.is_some() { ", so that row is a replica's" } else { "" };
            format!("\n{} cannot be checked from here{source}: {}", it.address, it.error)
        };
        table(&rows) + &self.api_servers.iter().filter(|it| !it.error.is_empty()).map(note).collect::<String>()
    }
}

impl Coverage {
    /// `enforced`, `off` or `unknown`.
    pub fn state(&self) -> &'static str {
        match self {
            Self::Everywhere => "enforced",
            Self::Nowhere | Self::MissingOn(_) => "off",
            Self::UnknownOn(_) => "unknown",
        }
    }

    pub fn has_gap(&self) -> bool {
        matches!(self, Self::Nowhere | Self::MissingOn(_))
    }

    /// Says where it is in force, to follow a subject such as "the policy is".
    pub fn describe(&self) -> String {
        match self {
            Self::Everywhere => "in force on every API server".to_owned(),
            Self::Nowhere => "not in force on any API server".to_owned(),
            Self::MissingOn(servers) => format!("not in force on {servers}"),
            Self::UnknownOn(servers) => format!("not known to be in force on {servers}"),
        }
    }
}

impl Comparison {
    pub async fn of(client: &Client, ledger: &Ledger) -> Result<Self> {
        let mut listed = admission_policy::read(client).await?;
        let latest = listed.iter().max_by_key(|(_, at)| **at).map(|(name, _)| name.clone());
        let mut comparison = Self { latest, ..Self::default() };
        for record in ledger.snapshot()?.iter() {
            let record = record?;
            let at = listed.remove(record.name());
            match Listing::of(at, Some(record.state()), ledger.now()) {
                Listing::Needs(Edit::Add(_)) if at.is_none() => comparison.unlisted.push(record.name().to_owned()),
                Listing::WithoutRecord => comparison.without_record.push(record.name().to_owned()),
                Listing::Right | Listing::Needs(_) => {}
            }
        }
        comparison.without_record.extend(listed.into_keys());
        Ok(comparison)
    }
}
