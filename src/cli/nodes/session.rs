//! What every `nodes` command has: the ledger, the cluster and the way to print.

use std::ops::Deref;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde_json::Value;
use tokio::sync::OnceCell;

use crate::cli::config_source::Installation;
use crate::cli::connection::Connection;
use crate::cli::output::Output;
use crate::config::Config;
use crate::enforcement::admission_policy;
use crate::ledger::{Action, Change, NameState, NodeSummary};
use crate::policy::Policy;
use crate::text::printable;
use crate::wire::NodeName;

pub struct Session {
    pub connection: Connection,
    pub output: Output,
    pub installation: Installation,
    /// The config of `--config`, or else the live one once it has been read.
    pub config: OnceCell<Config>,
}

impl Deref for Session {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}

impl Session {
    pub async fn config(&self) -> Result<&Config> {
        self.config.get_or_try_init(|| self.installation.config(None)).await
    }

    /// The rules, for a command that can do without them.
    pub async fn policy_if_known(&self) -> Result<Option<Policy>> {
        self.config().await.ok().map(|config| config.policy(&config.own_names())).transpose()
    }

    /// The names of the records that `wanted` picks, in order.
    pub fn names_of(&self, wanted: fn(&NameState) -> bool) -> Result<Vec<NodeName>> {
        let records = self.ledger.select(wanted)?;
        Ok(records.iter().filter_map(|record| record.name().parse().ok()).collect())
    }

    /// When the name was revoked, if the admission policy lists it.
    pub async fn listed_at(&self, name: &NodeName) -> Result<Option<Timestamp>> {
        let Some(client) = &self.client else { return Ok(None) };
        Ok(admission_policy::read(client).await?.remove(name.as_str()))
    }

    /// An entry for a record's history, in the name that the API server knows the admin by, or else the local one.
    pub async fn change(&self, action: Action, note: &str) -> Result<Change> {
        let by = match &self.client {
            Some(client) => crate::kube::own_user(client).await?,
            None => std::env::var("USER").unwrap_or_default(),
        };
        Ok(Change { at: self.ledger.now(), action, by, note: printable(note), ..Change::default() })
    }

    /// The same entry, at the present time. A long command needs this, since an admission policy refuses an old entry.
    pub fn stamped(&self, change: &Change) -> Change {
        Change { at: self.ledger.now(), ..change.clone() }
    }

    /// Fails if a record cannot be read, so that a list which leaves it out is not mistaken for a whole one.
    pub fn check_all_readable(&self) -> Result<()> {
        let names = self.ledger.unreadable();
        ensure!(
            names.is_empty(),
            "these records cannot be read, and are left out: {}; `nodes show NAME` says why",
            names.join(", ")
        );
        Ok(())
    }

    pub fn print(&self, text: impl std::fmt::Display, json: &Value) {
        self.output.print(text, json);
    }
}

/// Refuses a control-plane node unless `is_meant`, which is the flag `--control-plane`.
pub fn check_not_control_plane(name: &NodeName, node: Option<&NodeSummary>, is_meant: bool) -> Result<()> {
    let is_control_plane = node.is_some_and(|node| node.is_control_plane);
    ensure!(is_meant || !is_control_plane, "{name} is a control-plane node; if you mean that, add --control-plane");
    Ok(())
}
