//! `nodes move`: puts running nodes under the rule that matches them now, without a new join.

use anyhow::{Context, Result, bail, ensure};

use super::picked::{Picked, required};
use super::report::{self, Row};
use super::session::{Session, check_not_control_plane};
use crate::cli::differences::Difference;
use crate::cli::rules::{IN_FLIGHT, judge_of};
use crate::cli::terminal::with_progress;
use crate::controller::relabel;
use crate::decision::Purpose;
use crate::judge::{Judge, terms_of};
use crate::ledger::{Action, Change, Event, RecordError};
use crate::wire::NodeName;

#[derive(clap::Args)]
#[command(group = required(&["all"]))]
pub struct Options {
    #[command(flatten)]
    picked: Picked,

    /// Every node that a join would give another rule or label. Those that cannot be moved are listed, and are no error
    #[arg(long)]
    all: bool,

    /// Include control-plane nodes
    #[arg(long)]
    control_plane: bool,

    /// Say what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl Options {
    pub(super) async fn run(&self, session: &Session) -> Result<()> {
        let judge = judge_of(session.config().await?, session.client.as_ref()).await?;
        let mut names = self.picked.resolve(session).await?;
        if self.all {
            names = session.names_of(|state| state.active_owner().is_some())?;
        }
        let change = session.change(Action::Move, "").await?;
        let row = async |name: &NodeName| match self.move_one(session, &judge, name, &change).await.transpose() {
            Some(outcome) => Some(Row::new(name, outcome)),
            None => (!self.all).then(|| Row::new(name, Ok(("unchanged", String::new())))),
        };
        let rows = with_progress("Moving", IN_FLIGHT, names.iter().map(row)).await;
        let rows: Vec<Row> = rows.into_iter().flatten().collect();
        report::print(session, &rows, "Every node has the rule and the labels that a join would give it.");
        ensure!(self.all || !rows.iter().any(Row::is_skipped), "not every node was moved");
        Ok(())
    }

    /// Returns what was done and what changes, or `None` if nothing would.
    async fn move_one(
        &self,
        session: &Session,
        judge: &Judge,
        name: &NodeName,
        change: &Change,
    ) -> Result<Option<(&'static str, String)>> {
        let ledger = &session.ledger;
        let record = ledger.last_seen(name.as_str())?.context("there is no such record")?;
        let owner = record.state().active_owner().context("it is revoked, or has no live owner")?;
        let details = owner.details();
        let assessment = judge.decide_for_node(ledger, name.as_str(), owner, Purpose::Move).await?.into_assessment()?;
        let computed = assessment.computed_labels()?;

        let mut differences = Vec::from_iter(Difference::of_rule(&details.rule, assessment.rule()));
        let after = judge.policy.terms_of(assessment.rule(), computed, owner.credential().unwrap_or_default());
        if let Some((before, mut after)) = terms_of(&judge.policy, owner).zip(after) {
            after.kubelet = details.enrolment.over(after.kubelet);
            differences.extend(Difference::between(&before, &after));
        }
        if differences.is_empty() {
            return Ok(None);
        }
        check_not_control_plane(name, ledger.node(name.as_str()).await?.as_ref(), self.control_plane)?;
        let summary = differences.iter().map(ToString::to_string).collect::<Vec<_>>().join("; ");
        if self.dry_run {
            return Ok(Some(("would move", summary)));
        }
        let rule = assessment.rule().to_owned();
        let change = Change { note: format!("from the rule {} to {rule}", details.rule), ..session.stamped(change) };
        let event = Event::Move { owner: owner.version(), rule, labels: computed.clone(), change };
        let moved = match ledger.record(name.as_str(), &event).await {
            Err(RecordError::Rejected(_)) => bail!("it has just joined again"),
            recorded => recorded?.after,
        };
        if let Some(client) = &session.client
            && let Err(error) = relabel(client, &judge.policy, &moved).await
        {
            return Ok(Some(("moved", format!("{summary}; the server will label it, since: {error:#}"))));
        }
        Ok(Some(("moved", summary)))
    }
}
