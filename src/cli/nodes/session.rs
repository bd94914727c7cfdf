//! What every `nodes` command has: the ledger, the cluster and the way to print.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use kube::api::PostParams;
use kube::{Api, Client};
use serde_json::Value;

use super::identify::Identifier;
use crate::cli::output::{Cluster, Output};
use crate::clock::now_to_the_second;
use crate::config::Config;
use crate::ledger::{Action, Change, Ledger, NodeSummary};
use crate::text::printable;
use crate::wire::NodeName;

pub struct Session {
    pub ledger: Ledger,
    /// Absent for a standalone ledger.
    pub client: Option<Client>,
    pub output: Output,
}

/// Opens the config's standalone ledger, or else the cluster's.
pub async fn open_ledger(
    cluster: &Cluster,
    config: Option<&Config>,
    may_create: bool,
) -> Result<(Ledger, Option<Client>)> {
    if let Some(path) = config.and_then(Config::ledger_file) {
        ensure!(may_create || path.exists(), "there is no ledger at {}", path.display());
        return Ok((
            Ledger::in_file(&path).context("a standalone ledger can be used only while its server is stopped")?,
            None,
        ));
    }
    let client = cluster.connect().await?;
    let ledger = Ledger::in_cluster(&client, false);
    ledger.first_contact().await?;
    Ok((ledger, Some(client)))
}

impl Session {
    pub async fn resolve(&self, identifier: &Identifier) -> Result<NodeName> {
        identifier.resolve(&self.ledger, self.client.as_ref()).await
    }

    /// Resolves them all, so that one that is unknown stops a command before it changes anything.
    pub async fn resolve_all(&self, identifiers: &[Identifier]) -> Result<Vec<NodeName>> {
        futures::future::try_join_all(identifiers.iter().map(|identifier| self.resolve(identifier))).await
    }

    /// An entry for a record's history, in the name that the API server knows the admin by.
    pub async fn change(&self, action: Action, note: &str) -> Change {
        let mut by = std::env::var("USER").ok();
        if let Some(client) = &self.client {
            let reviews = Api::all(client.clone());
            let params = PostParams::default();
            let review = SelfSubjectReview::default();
            let review = crate::kube::call("learn who this is", reviews.create(&params, &review)).await;
            by = review.ok().and_then(|review| review.status?.user_info?.username).or(by);
        }
        Change {
            at: now_to_the_second(),
            action,
            by: by.unwrap_or_default(),
            note: printable(note),
            ..Change::default()
        }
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
