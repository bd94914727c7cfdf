//! `nodes confirm-gone`: lets the admin confirm that absent machines are gone, when the brake holds them.

use anyhow::{Result, anyhow, ensure};

use super::picked::{Picked, required};
use super::report::{self, Row};
use super::session::Session;
use crate::ledger::{Action, Change, Event, NameState, RecordError};
use crate::machine::NodeState;
use crate::wire::NodeName;

#[derive(clap::Args)]
#[command(group = required(&["all"]))]
pub struct Options {
    #[command(flatten)]
    picked: Picked,

    /// Every node whose state is `absent`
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
        let mut names = self.picked.resolve(session).await?;
        if self.all {
            names = session.names_of(NameState::is_absent)?;
        }
        let change = session.change(Action::ConfirmGone, "").await?;
        let mut rows = Vec::new();
        for name in &names {
            let state = session.ledger.node_state(name.as_str()).await?;
            let outcome = if state == NodeState::ControlPlane && !self.control_plane {
                Err(anyhow!("it is a control-plane node; if you mean that, add --control-plane"))
            } else if !self.confirm(session, name, &change).await? {
                Err(anyhow!("its state is not `absent`"))
            } else {
                let detail = if state == NodeState::Running { "its kubelet is still running" } else { "" };
                Ok((if self.dry_run { "would be cut off" } else { "gone" }, detail.to_owned()))
            };
            rows.push(Row::new(name, outcome));
        }
        report::print(session, &rows, "No machine is absent.");
        let skipped = rows.iter().filter(|row| row.is_skipped()).count();
        ensure!(self.picked.names.is_empty() || skipped == 0, "{skipped} of the nodes were skipped");
        Ok(())
    }

    /// Returns whether the node was absent.
    async fn confirm(&self, session: &Session, name: &NodeName, change: &Change) -> Result<bool> {
        if self.dry_run {
            return Ok(session.ledger.get(name.as_str()).await?.is_some_and(|record| record.state().is_absent()));
        }
        match session.ledger.record(name.as_str(), &Event::ConfirmGone(session.stamped(change))).await {
            Err(RecordError::Rejected(_)) => Ok(false),
            recorded => Ok(recorded.map(|_| true)?),
        }
    }
}
