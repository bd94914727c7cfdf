//! What every `nodes` command has: the ledger, the cluster and the way to print.

use std::ops::Deref;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use serde_json::Value;

use super::identify::Identifier;
use crate::cli::connection::Connection;
use crate::cli::output::Output;
use crate::enforcement::admission_policy;
use crate::ledger::{Action, Change, NameState, NodeSummary};
use crate::text::printable;
use crate::wire::NodeName;

pub struct Session {
    pub connection: Connection,
    pub output: Output,
}

impl Deref for Session {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.connection
    }
}

impl Session {
    /// Resolves every identifier, so that one that is unknown stops a command before it changes anything.
    pub async fn resolve_all(&self, identifiers: &[Identifier]) -> Result<Vec<NodeName>> {
        futures::future::try_join_all(identifiers.iter().map(|identifier| identifier.resolve(self))).await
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

    /// The name that the API server knows the admin by, or else the local one.
    pub async fn user(&self) -> String {
        let mut by = std::env::var("USER").ok();
        if let Some(client) = &self.client {
            let review = crate::kube::create("learn who this is", client, SelfSubjectReview::default()).await;
            by = review.ok().and_then(|review| review.status?.user_info?.username).or(by);
        }
        by.unwrap_or_default()
    }

    /// An entry for a record's history.
    pub async fn change(&self, action: Action, note: &str) -> Change {
        let by = self.user().await;
        Change { at: self.ledger.now(), action, by, note: printable(note), ..Change::default() }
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
