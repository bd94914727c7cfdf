//! `nodes revoke`: denies the requests and joins of one node, or of many, until they are released.

use std::io::IsTerminal;

use anyhow::{Result, bail, ensure};
use futures::StreamExt;
use serde_json::json;

use super::identify::Identifier;
use super::report::{self, Row};
use super::select::{Matches, Selection, Target};
use super::session::{Session, check_not_control_plane};
use crate::cli::output::counted;
use crate::cli::terminal::{ask, with_progress};
use crate::config::Config;
use crate::ledger::{Action, Change, Event, StoreError};
use crate::server::is_webhook_asked;
use crate::text::report;
use crate::wire::NodeName;

const IN_FLIGHT: usize = 16;

/// `--yes` alone revokes this many nodes whatever the size of the fleet.
const FEW: usize = 3;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("which").required(true).multiple(true).args(["name", "rule", "conditions"]))]
pub struct Options {
    /// The node's name, instance ID or provider ID
    #[arg(conflicts_with_all = ["rule", "conditions"])]
    name: Option<Identifier>,

    #[command(flatten)]
    selection: Selection,

    /// A note of why, which is kept in the record
    #[arg(long, value_name = "TEXT", default_value = "")]
    reason: String,

    /// Also mark each Node as unschedulable
    #[arg(long)]
    cordon: bool,

    /// Say what would be revoked, and change nothing
    #[arg(long)]
    dry_run: bool,

    /// With --rule or --match: do not ask for confirmation
    #[arg(long, short)]
    yes: bool,

    /// With --yes: go on even if more than half of the nodes are picked
    #[arg(long, requires = "yes")]
    most_nodes: bool,

    /// Include control-plane nodes
    #[arg(long)]
    control_plane: bool,
}

impl Options {
    /// `config` gives the server's config, which only some selections need.
    pub(super) async fn run(&self, session: &Session, config: impl AsyncFnOnce() -> Result<Config>) -> Result<()> {
        ensure!(!self.cordon || session.client.is_some(), "--cordon needs a cluster, and this config is standalone");
        match &self.name {
            Some(name) => self.revoke_named(session, &name.resolve(session).await?).await,
            None => self.revoke_selected(session, self.selection.find(session, config).await?).await,
        }
    }

    async fn revoke_named(&self, session: &Session, name: &NodeName) -> Result<()> {
        let node = session.ledger.node(name.as_str()).await?;
        // A mistyped name must not look like success.
        let record = session.ledger.get(name.as_str()).await?;
        ensure!(node.is_some() || record.is_some(), "there is no record and no Node named {name}");
        check_not_control_plane(name, node.as_ref(), self.control_plane)?;
        if self.dry_run {
            let (text, result) = match record.as_ref().and_then(|record| record.state().revocation()) {
                Some(_) => ("is already revoked", "unchanged"),
                None => ("would be revoked", "would revoke"),
            };
            session.print(format!("{name} {text}."), &json!({ "name": name, "result": result }));
            return Ok(());
        }
        let provider_id = node.and_then(|node| node.provider_id);
        let change = session.change(Action::Revoke, &self.reason).await;
        session.ledger.record(name.as_str(), &Event::Revoke(Change { provider_id, ..change.clone() })).await?;
        let cordon = self.cordon(session, name).await;
        let is_cordoned = matches!(cordon, Cordon::Done);
        let (is_enforced, effect) = effect(session).await;
        let also = if is_cordoned { " and cordoned" } else { "" };
        session.print(
            format!("Revoked{also} {name}. It cannot join again. {effect}"),
            &json!({ "name": name, "change": change, "webhookAsked": is_enforced, "cordoned": is_cordoned }),
        );
        if let Cordon::Failed(error) = cordon { Err(error.into()) } else { Ok(()) }
    }

    async fn revoke_selected(&self, session: &Session, matches: Matches) -> Result<()> {
        let check = async |target: Target| {
            let node = session.ledger.node(target.name.as_str()).await.map_err(anyhow::Error::from);
            (node.and_then(|node| check_not_control_plane(&target.name, node.as_ref(), self.control_plane)), target)
        };
        let checks: Vec<_> = futures::stream::iter(matches.targets).map(check).buffered(IN_FLIGHT).collect().await;
        let (mut targets, mut skipped) = (Vec::new(), Vec::new());
        for (check, target) in checks {
            match check {
                Ok(()) => targets.push(target),
                Err(why) => skipped.push(Row::new(target.name, Err(why))),
            }
        }
        skipped.extend(matches.undecided);
        ensure!(!targets.is_empty() || !skipped.is_empty(), "no node that is live and not yet revoked matches");

        let preview = |target: &Target| Row::new(&target.name, Ok(("would revoke", target.machine.clone())));
        let mut rows: Vec<Row> = targets.iter().map(preview).collect();
        let mut failures = skipped.len();
        let mut has_revoked = false;
        if !self.dry_run && !targets.is_empty() {
            self.confirm(&rows, matches.fleet)?;
            let change = session.change(Action::Revoke, &self.reason).await;
            let revocations = targets.iter().map(|target| self.revoke_one(session, target, &change));
            let outcomes = with_progress("Revoking", IN_FLIGHT, revocations).await;
            failures += outcomes.iter().filter(|outcome| matches!(outcome, Err(_) | Ok(Cordon::Failed(_)))).count();
            has_revoked = outcomes.iter().any(Result::is_ok);
            let row = |(target, outcome): (&Target, Result<Cordon>)| {
                Row::new(&target.name, outcome.map(|cordon| cordon.describe(&target.machine)))
            };
            rows = targets.iter().zip(outcomes).map(row).collect();
        }
        rows.extend(skipped);
        report::print(session, &rows, "");
        if has_revoked {
            report(format_args!("For each revoked node: {}", effect(session).await.1));
        }
        ensure!(failures == 0, "{failures} of the nodes were skipped, or could not be cordoned");
        Ok(())
    }

    fn confirm(&self, rows: &[Row], fleet: usize) -> Result<()> {
        let count = rows.len();
        let share = format!("{count} of {}", counted(fleet, "node"));
        if self.yes {
            let is_most = count > FEW && count > fleet / 2;
            ensure!(
                !is_most || self.most_nodes,
                "nothing was revoked: this picks {share}; if you mean that, add --most-nodes"
            );
            return Ok(());
        }
        if !std::io::stdin().is_terminal() {
            bail!("nothing was revoked: this picks {share}; see them with --dry-run, and confirm with --yes");
        }
        report(report::to_table(rows));
        // Typing the number makes the admin read it.
        let answer = ask(&format!("\nThis revokes {share}. To confirm, type how many"))?;
        ensure!(answer == Some(count.to_string()), "nothing was revoked");
        Ok(())
    }

    async fn revoke_one(&self, session: &Session, target: &Target, change: &Change) -> Result<Cordon> {
        let Target { name, machine } = target;
        // The admin may have taken long to confirm.
        let record = session.ledger.get(name.as_str()).await?;
        ensure!(
            record.is_some_and(|it| it.state().machine() == Some(machine)),
            "its name has passed to another machine"
        );
        session.ledger.record(name.as_str(), &Event::Revoke(change.clone())).await?;
        Ok(self.cordon(session, name).await)
    }

    async fn cordon(&self, session: &Session, name: &NodeName) -> Cordon {
        let Some(nodes) = session.ledger.nodes().filter(|_| self.cordon) else { return Cordon::NotAsked };
        match nodes.cordon(name.as_str()).await {
            Ok(true) => Cordon::Done,
            Ok(false) => Cordon::NoNode,
            Err(error) => Cordon::Failed(error),
        }
    }
}

/// What became of a revoked node's Node.
enum Cordon {
    NotAsked,
    Done,
    NoNode,
    Failed(StoreError),
}

impl Cordon {
    /// The result and the detail of the node's row.
    fn describe(self, machine: &str) -> (&'static str, String) {
        match self {
            Self::NotAsked => ("revoked", machine.to_owned()),
            Self::Done => ("revoked and cordoned", machine.to_owned()),
            Self::NoNode => ("revoked and cordoned", format!("{machine}; it has no Node to cordon")),
            Self::Failed(error) => ("revoked", format!("{machine}; {error}")),
        }
    }
}

/// Whether the API server asks the webhook, if that is known, and what this means for a revoked node.
async fn effect(session: &Session) -> (Option<bool>, &'static str) {
    let is_enforced = match &session.client {
        Some(client) => is_webhook_asked(client).await.ok(),
        None => None,
    };
    let effect = match is_enforced {
        Some(true) => "The API server denies its requests.",
        Some(false) => {
            "But its certificate still works until it expires, because the API server does not ask the webhook. \
             docs/tasks/revoke.md shows how to set that up."
        }
        None => "Its certificate still works at any API server that does not ask the webhook, which was not checked.",
    };
    (is_enforced, effect)
}
