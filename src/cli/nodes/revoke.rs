//! `nodes revoke`: refuses the requests and joins of one node, or of many, until they are released.
//!
//! Each step can be repeated, so running the command again finishes one that was interrupted.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use futures::StreamExt;
use serde_json::json;

use super::confirm::{Confirmation, FEW};
use super::contain::{Containment, Steps};
use super::picked::{IN_FLIGHT, Picked, required};
use super::report::{self, Row};
use super::revoke_report::{self, STATEFUL_SET_RISK};
use super::select::{Matches, Selection, Target};
use super::session::{Session, check_not_control_plane};
use crate::cli::enforcement::Enforcement;
use crate::cli::output::warn;
use crate::cli::terminal::{progress, with_progress};
use crate::enforcement::probe::Subject;
use crate::enforcement::{Edit, admission_policy};
use crate::ledger::{Action, Change, Event, NodeSummary};
use crate::telemetry::replica_status::Layer;
use crate::text::report;
use crate::wire::NodeName;

/// How many records are written before the admission policy is.
const BATCH: usize = 500;

/// How long the API servers get to apply the policy.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(group = required(&["rule", "conditions"]).multiple(true))]
pub struct Options {
    #[command(flatten)]
    picked: Picked,

    #[command(flatten)]
    selection: Selection,

    /// A note of why, which is kept in the record
    #[arg(long, value_name = "TEXT", default_value = "")]
    reason: String,

    /// Also mark each Node as unschedulable
    #[arg(long)]
    cordon: bool,

    /// Also cordon each Node and force-delete its pods, which ends the node's reads of their Secrets
    #[arg(long)]
    evict: bool,

    #[command(flatten)]
    confirmation: Confirmation,

    /// Include control-plane nodes
    #[arg(long)]
    control_plane: bool,
}

/// A node that may be revoked, with its Node.
type Checked = (Target, Option<NodeSummary>);

/// What became of one node: the revocation on its record, and what followed.
type Outcome = Result<(Change, Containment)>;

impl Options {
    pub(super) async fn run(&self, session: &Session) -> Result<()> {
        for (flag, is_given) in [("--cordon", self.cordon), ("--evict", self.evict)] {
            ensure!(!is_given || session.client.is_some(), "{flag} needs a cluster, and this config is standalone");
        }
        let is_named = !self.picked.names.is_empty();
        let Matches { targets, undecided } =
            if self.picked.is_empty() { self.selection.find(session).await? } else { self.find_named(session).await? };
        let check = async |target: Target| {
            let node = session.ledger.node(target.name.as_str()).await.map_err(anyhow::Error::from);
            (
                node.and_then(|node| {
                    check_not_control_plane(&target.name, node.as_ref(), self.control_plane).map(|()| node)
                }),
                target,
            )
        };
        let checks: Vec<_> = futures::stream::iter(targets).map(check).buffered(IN_FLIGHT).collect().await;
        let (mut targets, mut skipped) = (Vec::new(), Vec::new());
        for (check, target) in checks {
            match check {
                Ok(node) => targets.push((target, node)),
                Err(why) if is_named => return Err(why),
                Err(why) => skipped.push(Row::new(target.name, Err(why))),
            }
        }
        skipped.extend(undecided);
        ensure!(!targets.is_empty() || !skipped.is_empty(), "no node that is live and not yet revoked matches");
        match targets.as_slice() {
            [one] if is_named => self.revoke_one(session, one).await,
            _ => self.revoke_many(session, &targets, skipped).await,
        }
    }

    /// A mistyped name must not look like success, so it stops the command before it changes anything.
    async fn find_named(&self, session: &Session) -> Result<Matches> {
        let find = async |name: NodeName| {
            let record = session.ledger.get(name.as_str()).await?;
            let is_known = record.is_some()
                || session.ledger.node(name.as_str()).await?.is_some()
                || session.listed_at(&name).await?.is_some();
            ensure!(is_known, "there is no record and no Node named {name}");
            let state = record.as_ref().map(|record| record.state());
            let machine = state.and_then(|state| state.machine()).map(str::to_owned);
            let is_revoked = state.is_some_and(|state| state.revocation().is_some());
            Ok((name.to_string(), Target { name, machine, is_revoked }))
        };
        let found =
            with_progress("Looking up", IN_FLIGHT, self.picked.resolve(session).await?.into_iter().map(find)).await;
        let targets = found.into_iter().collect::<Result<BTreeMap<_, _>>>()?.into_values().collect();
        Ok(Matches { targets, undecided: Vec::new() })
    }

    async fn revoke_one(&self, session: &Session, checked: &Checked) -> Result<()> {
        let Target { name, is_revoked, .. } = &checked.0;
        if self.confirmation.dry_run {
            let (text, result) =
                if *is_revoked { ("is already revoked", "unchanged") } else { ("would be revoked", "would revoke") };
            let eviction = if self.evict {
                format!(" Its pods would be removed: `node-authorizer nodes exposure {name}` lists them.")
            } else {
                String::new()
            };
            session.print(format!("{name} {text}.{eviction}"), &json!({ "name": name, "result": result }));
            return Ok(());
        }
        let targets = std::slice::from_ref(checked);
        if self.evict {
            self.confirm(session, targets)?;
        }
        let (mut outcomes, enforcement) = self.revoke(session, targets).await?;
        let (change, done) = outcomes.pop().ok_or_else(|| anyhow!("nothing was revoked"))??;
        revoke_report::print_one(session, name, &change, &done, enforcement.as_ref());
        revoke_report::check_in_force(enforcement.as_ref())?;
        done.failure.map_or(Ok(()), Err)
    }

    async fn revoke_many(&self, session: &Session, targets: &[Checked], skipped: Vec<Row>) -> Result<()> {
        let mut failures = skipped.len();
        let mut rows = preview(targets);
        let mut summary = None;
        let mut enforcement = None;
        if !self.confirmation.dry_run && !targets.is_empty() {
            if self.picked.names.is_empty() || self.evict || targets.len() > FEW {
                self.confirm(session, targets)?;
            }
            let outcomes;
            (outcomes, enforcement) = self.revoke(session, targets).await?;
            let done: Vec<&Containment> = outcomes.iter().flatten().map(|(_, done)| done).collect();
            failures += outcomes.len() - done.iter().filter(|done| done.failure.is_none()).count();
            summary = (!done.is_empty()).then(|| revoke_report::summary_of_many(&done, enforcement.as_ref()));
            let row = |((target, _), outcome): (&Checked, Outcome)| {
                Row::new(&target.name, outcome.map(|(_, done)| revoke_report::row(target.machine.as_deref(), &done)))
            };
            rows = targets.iter().zip(outcomes).map(row).collect();
        }
        rows.extend(skipped);
        report::print(session, &rows, "");
        summary.into_iter().for_each(report);
        revoke_report::check_in_force(enforcement.as_ref())?;
        ensure!(failures == 0, "{failures} of the nodes were skipped, or have a step left; run this again to finish");
        Ok(())
    }

    fn confirm(&self, session: &Session, targets: &[Checked]) -> Result<()> {
        let revoked = targets.iter().filter(|(target, _)| target.is_revoked).count();
        let risk = self
            .evict
            .then(|| format!("Their pods are force-deleted, whatever their disruption budgets. {STATEFUL_SET_RISK}"));
        self.confirmation.ask(session, "revoke", &preview(targets), revoked, &risk.unwrap_or_default())
    }

    /// The policy is in force before a Node is cordoned or a pod is removed, so that the node cannot undo either.
    async fn revoke(&self, session: &Session, targets: &[Checked]) -> Result<(Vec<Outcome>, Option<Enforcement>)> {
        let listed = async || admission_policy::read(session.client.as_ref()?).await.ok();
        let before = listed().await.unwrap_or_default();
        let changes = self.record_all(session, targets).await?;
        // Ask about the name that is the least likely to be in force: one that the policy lacks, or else the newest in it.
        let after = listed().await.unwrap_or_default();
        let revoked = targets
            .iter()
            .zip(&changes)
            .filter(|(_, change)| change.is_ok())
            .map(|((target, _), _)| target.name.as_str());
        let last = revoked.max_by_key(|name| (!after.contains_key(*name), !before.contains_key(*name)));
        let (Some(cluster), Some(last)) = (session.cluster(), last) else {
            return Ok((changes.into_iter().map(|change| Ok((change?, Containment::default()))).collect(), None));
        };
        let enforcement = Enforcement::find(cluster, &Subject::Revoked(last.to_owned()), PATIENCE).await;
        let is_closed_to_pods = !enforcement.of(&[Layer::Policy]).has_gap();
        let steps = Steps { cordon: self.cordon || self.evict, evict: self.evict, is_closed_to_pods };
        let contain = async |((target, _), change): (&Checked, Result<Change>)| {
            Ok((change?, Containment::run(session, cluster.0, &target.name, steps).await))
        };
        Ok((with_progress("Containing", IN_FLIGHT, targets.iter().zip(changes).map(contain)).await, Some(enforcement)))
    }

    /// Writes the records, and lists the names in the policy. A running server would list them too, but none may be running.
    async fn record_all(&self, session: &Session, targets: &[Checked]) -> Result<Vec<Result<Change>>> {
        let change = session.change(Action::Revoke, &self.reason).await?;
        let bar = progress("Revoking", targets.len());
        let (mut all, mut edits, mut failure) = (Vec::new(), BTreeMap::new(), None);
        for batch in targets.chunks(BATCH) {
            let writes = futures::stream::iter(batch).map(|checked| record(session, checked, &change));
            let changes: Vec<_> = writes.buffered(IN_FLIGHT).inspect(|_| bar.inc(1)).collect().await;
            let edit = |((target, _), change): (&Checked, &Result<Change>)| {
                Some((target.name.to_string(), Edit::Add(change.as_ref().ok()?.at)))
            };
            edits.extend(batch.iter().zip(&changes).filter_map(edit));
            if let Some(client) = &session.client {
                failure = admission_policy::update(client, &edits).await.err();
            }
            all.extend(changes);
        }
        failure.into_iter().for_each(|error| warn(format_args!("{error:#}")));
        Ok(all)
    }
}

/// Returns the revocation that is then on record. An earlier one stays, unless this one says something new.
async fn record(session: &Session, (target, node): &Checked, change: &Change) -> Result<Change> {
    let name: &NodeName = &target.name;
    // The admin may have taken long to confirm.
    let record = session.ledger.get(name.as_str()).await?;
    let state = record.as_ref().map(|record| record.state());
    ensure!(
        state.and_then(|state| state.machine()) == target.machine.as_deref(),
        "its name has passed to another machine"
    );
    let control_plane = node.as_ref().is_some_and(|node| node.is_control_plane);
    let says_the_same = |earlier: &&Change| {
        ["", &earlier.note].contains(&change.note.as_str()) && earlier.control_plane >= control_plane
    };
    let earlier = state.and_then(|state| state.revocation_with_live_certificates(change.at));
    if let Some(earlier) = earlier.filter(says_the_same) {
        return Ok(earlier.clone());
    }
    let change = Change { control_plane, ..session.stamped(change) };
    let provider_id = node.as_ref().and_then(|node| node.provider_id.clone());
    session.ledger.record(name.as_str(), &Event::Revoke(Change { provider_id, ..change.clone() })).await?;
    Ok(change)
}

fn preview(targets: &[Checked]) -> Vec<Row> {
    let row = |(target, _): &Checked| {
        let result = if target.is_revoked { "already revoked" } else { "would revoke" };
        Row::new(&target.name, Ok((result, target.machine.clone().unwrap_or_default())))
    };
    targets.iter().map(row).collect()
}
