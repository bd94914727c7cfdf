//! At the end of a round, counts the machines that have been absent for long enough as gone, unless they are held.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use tokio::time::Instant;

use crate::admission::Admission;
use crate::decision::{Absence, absence_holds};
use crate::judge::lifecycle::Lifecycle;
use crate::ledger::{NodeJoin, Owner};
use crate::machine::{NodeState, Presence};
use crate::telemetry::metrics::{METRICS, set_count};
use crate::wire::Refusal;

/// How many Nodes are read at once. It is low, to leave most of the calls to the API server for joins.
const NODES_IN_FLIGHT: usize = 8;

/// How long a running machine that was cut off counts towards the brake's limit.
const BRAKE_MEMORY: Duration = Duration::from_hours(1);

/// What the clouds said in one round.
#[derive(Default)]
pub struct Answers {
    /// Each live record whose machine was not listed, and whether its grace period had passed at that answer.
    absent: BTreeMap<String, (Arc<NodeJoin>, bool)>,
    /// The locations in which a cloud knew at least one machine.
    answering: HashSet<String>,
}

/// When running machines were last cut off.
#[derive(Default)]
pub struct AbsenceHistory(Vec<Instant>);

impl Answers {
    pub fn add(&mut self, lifecycle: &Lifecycle<'_>, record: &Arc<NodeJoin>, presence: Presence) {
        self.absent.remove(record.name());
        if presence != Presence::Absent {
            self.answering.insert(location(record).to_owned());
        } else if record.state().live_owner().is_some() {
            let is_overdue = lifecycle.has_outlasted_grace(record.state());
            self.absent.insert(record.name().to_owned(), (Arc::clone(record), is_overdue));
        }
    }
}

impl AbsenceHistory {
    /// One record that cannot be written does not stop the others. The first such error is returned.
    pub async fn settle(&mut self, admission: &Admission, answers: Answers) -> Result<(), Refusal> {
        self.0.retain(|at| at.elapsed() < BRAKE_MEMORY);
        if !answers.absent.values().any(|(_, is_overdue)| *is_overdue) {
            METRICS.held_machines.set(0);
            return Ok(());
        }
        let absences: Vec<_> = answers.absent.values().map(|(record, _)| describe(admission, record)).collect();
        let absences: Vec<Absence<'_>> = futures::stream::iter(absences).buffered(NODES_IN_FLIGHT).collect().await;
        let holds = absence_holds(&absences, &answers.answering, self.0.len());

        let mut held = Vec::new();
        let mut outcome = Ok(());
        for (((record, is_overdue), absence), hold) in answers.absent.values().zip(&absences).zip(holds) {
            match hold {
                _ if !is_overdue => {}
                Some(cause) => held.push((record.name(), cause)),
                None => match admission.lifecycle().accept_absence(record).await {
                    Ok(is_gone) => self.0.extend((is_gone && absence.node == NodeState::Running).then(Instant::now)),
                    Err(refusal) => outcome = outcome.and(Err(refusal)),
                },
            }
        }
        set_count(&METRICS.held_machines, held.len());
        if let Some((example, cause)) = held.first() {
            tracing::error!(
                machines = held.len(),
                example,
                cause,
                "the cloud does not list some machines, but they are not cut off; if they are really gone, run \
                 `node-authorizer nodes confirm-gone --all`"
            );
        }
        outcome
    }
}

async fn describe<'r>(admission: &Admission, record: &'r NodeJoin) -> Absence<'r> {
    let node = admission.ledger.node_state(record.name()).await.unwrap_or_else(|error| {
        tracing::warn!(node = record.name(), %error, "cannot tell whether an absent machine's kubelet is running");
        NodeState::Unreadable
    });
    Absence { location: location(record), node }
}

fn location(record: &NodeJoin) -> &str {
    record.state().owner().map_or("", Owner::location)
}
