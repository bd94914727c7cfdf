//! `nodes retire`: cuts machines off for good, deletes their Nodes, and frees their names.

use anyhow::{Context, Result, bail, ensure};

use super::confirm::Confirmation;
use super::identify::is_id_of;
use super::picked::{IN_FLIGHT, Picked, required};
use super::release::cut_off_warning;
use super::report::{self, Row};
use super::session::{Session, check_not_control_plane};
use crate::cli::output::warn;
use crate::cli::terminal::with_progress;
use crate::ledger::{Action, Change, Event, Exclusion, NameState, NodeSummary};
use crate::wire::NodeName;

const RISK: &str = "Their Nodes are deleted with their pods, so drain them first.";

#[derive(clap::Args)]
#[command(group = required(&[]))]
pub struct Options {
    #[command(flatten)]
    picked: Picked,

    /// A note of why, which is kept in the history
    #[arg(long, value_name = "TEXT", default_value = "")]
    reason: String,

    /// Let the machines that were retired under these names be admitted again
    #[arg(long, conflicts_with = "selector")]
    undo: bool,

    /// With --undo: the fingerprint or ID of the machine, if several were retired under one name
    #[arg(long, value_name = "ID", requires = "undo")]
    machine: Option<String>,

    /// Include control-plane nodes
    #[arg(long)]
    control_plane: bool,

    #[command(flatten)]
    confirmation: Confirmation,
}

struct Target {
    name: NodeName,
    /// Absent if it is retired already, and at most its Node is left.
    machine: Option<String>,
    is_active: bool,
    is_revoked: bool,
    node: Option<NodeSummary>,
}

impl Options {
    pub(super) async fn run(&self, session: &Session) -> Result<()> {
        let names = self.picked.resolve(session).await?;
        if self.undo {
            return self.undo(session, &names).await;
        }
        let (targets, skipped) = self.picked.check_each(&names, async |name| self.check(session, name).await).await?;
        let row = |target: &Target, result: &'static str| match &target.machine {
            Some(machine) if target.is_revoked => {
                (result, format!("{machine}; its name stays revoked until you release it"))
            }
            Some(machine) => (result, machine.clone()),
            None => ("already retired", String::new()),
        };
        let mut rows: Vec<Row> = targets.iter().map(|it| Row::new(&it.name, Ok(row(it, "would retire")))).collect();
        if let Some(first) = targets.first().filter(|_| !self.confirmation.dry_run) {
            self.confirmation.ask(session, "retire", &rows, targets.iter().filter(|it| !it.is_active).count(), RISK)?;
            let change = session.change(Action::Retire, &self.reason).await?;
            let retire =
                async |it: &Target| Row::new(&it.name, retire(session, it, &change).await.map(|()| row(it, "retired")));
            rows = with_progress("Retiring", IN_FLIGHT, targets.iter().map(retire)).await;
            if targets.iter().any(|target| target.node.is_some()) {
                cut_off_warning(session, &first.name).await.into_iter().for_each(warn);
            }
        }
        rows.extend(skipped);
        report::print(session, &rows, "");
        ensure!(!rows.iter().any(Row::is_skipped), "not every node was retired");
        Ok(())
    }

    async fn check(&self, session: &Session, name: &NodeName) -> Result<Target> {
        let record =
            session.ledger.get(name.as_str()).await?.with_context(|| format!("there is no record named {name}"))?;
        let (state, mut node) = (record.state(), session.ledger.node(name.as_str()).await?);
        check_not_control_plane(name, node.as_ref(), self.control_plane)?;
        let machine = state.latest_machine(session.ledger.now());
        if let Some(key) = machine.as_ref().filter(|_| state.owner().is_none()) {
            let status = session.ledger.status_of(key)?;
            let joined = status.joined.or(session.ledger.record_of(key)?).map(|record| record.name().to_owned());
            if let Some(other) = joined.or(status.approval.map(|(other, _)| other)).filter(|it| it != name.as_str()) {
                bail!("the machine that had the name {name} is now {other}");
            }
        }
        match (&machine, retirements(session, state).last()) {
            (Some(_), _) if state.live_owner().is_some() => {}
            // The Node may be that of a machine which has taken the name without us since.
            (Some(_), _) => node = node.filter(|node| state.has_left(node)),
            (None, Some(retirement)) => node = node.filter(|node| node.created_at <= Some(retirement.change.at)),
            (None, None) => bail!("no machine has the name {name}"),
        }
        Ok(Target {
            name: name.clone(),
            machine,
            is_active: state.active_owner().is_some(),
            is_revoked: state.revocation().is_some(),
            node,
        })
    }

    async fn undo(&self, session: &Session, names: &[NodeName]) -> Result<()> {
        let mut found = Vec::new();
        for name in names {
            let record = session.ledger.get(name.as_str()).await?;
            let all = record
                .iter()
                .flat_map(|record| retirements(session, record.state()))
                .map(|it| it.change.machine.clone());
            let all: Vec<String> =
                all.filter(|key| self.machine.as_ref().is_none_or(|given| is_id_of(given, key))).collect();
            match all.as_slice() {
                [] => bail!("no such machine was retired as {name}"),
                [machine] => found.push((name, machine.clone())),
                _ => bail!("several machines were retired as {name}; pick one with --machine: {}", all.join(", ")),
            }
        }
        let change = session.change(Action::Readmit, &self.reason).await?;
        let mut rows = Vec::new();
        for (name, machine) in found {
            if !self.confirmation.dry_run {
                let change = Change { machine: machine.clone(), ..session.stamped(&change) };
                session.ledger.record(name.as_str(), &Event::Readmit(change)).await?;
            }
            rows.push(Row::new(
                name,
                Ok((if self.confirmation.dry_run { "would readmit" } else { "readmitted" }, machine)),
            ));
        }
        report::print(session, &rows, "");
        Ok(())
    }
}

/// The record comes first, so that the kubelet cannot register again once its Node is gone.
async fn retire(session: &Session, Target { name, machine, node, .. }: &Target, change: &Change) -> Result<()> {
    let ledger = &session.ledger;
    if machine.is_some() {
        // The admin may have taken long to confirm.
        let now = ledger.get(name.as_str()).await?.and_then(|record| record.state().latest_machine(ledger.now()));
        ensure!(now == *machine, "its name has passed to another machine");
        ledger.record(name.as_str(), &Event::Retire(session.stamped(change))).await?;
    }
    if let Some((nodes, node)) = ledger.nodes().zip(node.as_ref()) {
        nodes
            .delete(name.as_str(), node.uid.clone())
            .await
            .context("it is retired, but its Node is left; run this again")?;
    }
    Ok(())
}

fn retirements<'a>(session: &Session, state: &'a NameState) -> impl Iterator<Item = &'a Exclusion> + use<'a> {
    state.exclusions(session.ledger.now()).filter(|exclusion| exclusion.is_retirement())
}
