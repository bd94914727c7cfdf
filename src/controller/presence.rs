//! Finds the machines that are gone, and removes the records that nothing needs.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use jiff::{SignedDuration, Timestamp};
use kube::Client;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::brake::{self, Absent};
use super::pace::{IN_FLIGHT, Pace};
use super::renewals;
use crate::admission::{Admission, LiveAdmission};
use crate::ledger::{NodeJoin, NodeState, Owner, StoreError};
use crate::machine::Presence;
use crate::telemetry::metrics::{METRICS, set_count};
use crate::wire::Refusal;

/// How many Nodes are read at once. It is low, to leave most of the calls to the API server for joins.
const NODES_IN_FLIGHT: usize = 8;

/// A machine that was taken for gone because it was absent is looked for at every sweep for this long, and after that
/// at one sweep in [`FULL_SWEEP_EVERY`], for as long as it has a record.
const RECENTLY_GONE: SignedDuration = SignedDuration::from_hours(24);
const FULL_SWEEP_EVERY: u64 = 12;

/// How long a running machine that was cut off counts towards the brake's limit.
const BRAKE_MEMORY: Duration = Duration::from_hours(1);

pub async fn run(client: Option<&Client>, mut live: LiveAdmission) {
    let mut cut_off_at: Vec<Instant> = Vec::new();
    for number in 0.. {
        let (admission, names) = loop {
            let admission = Arc::clone(&live.borrow());
            match admission.ledger.names().await {
                Ok(names) if admission.clocks.check().is_ok() => break (admission, names),
                _ => tokio::time::sleep(Duration::from_secs(1)).await,
            }
        };
        let started = Instant::now();
        if let Some(client) = client
            && let Err(error) = renewals::measure(client, &admission.ledger).await
        {
            tracing::warn!(cause = format!("{error:#}"), "cannot tell whether every Node will be renewed");
        }
        cut_off_at.retain(|at| at.elapsed() < BRAKE_MEMORY);
        Sweep::new(&admission, names.len(), number % FULL_SWEEP_EVERY == 0).run(names, &mut cut_off_at).await;
        drop(admission);

        // A reload can change the interval, and does not start a sweep by itself.
        let ended = Instant::now();
        loop {
            let interval = live.borrow_and_update().lifecycle.check_interval.0;
            tokio::select! {
                () = tokio::time::sleep_until((started + interval).max(ended + interval / 5)) => break,
                Ok(()) = live.changed() => {}
            }
        }
    }
}

struct Sweep<'a> {
    admission: &'a Admission,
    includes_long_gone: bool,
    pace: Pace<'a>,
    node_reads: Semaphore,
}

/// A machine with a live record that its cloud did not list.
struct Absence {
    record: Arc<NodeJoin>,
    /// Whether the grace period had passed when the cloud answered.
    is_overdue: bool,
}

impl<'a> Sweep<'a> {
    fn new(admission: &'a Admission, records: usize, includes_long_gone: bool) -> Self {
        let node_reads = Semaphore::new(NODES_IN_FLIGHT);
        Self { admission, includes_long_gone, pace: Pace::new(admission, records), node_reads }
    }

    async fn run(&self, names: Vec<String>, cut_off_at: &mut Vec<Instant>) {
        let mut absences = Vec::new();
        let mut answering = HashSet::new();
        let mut failures = Vec::new();
        let checks = futures::stream::iter(names).map(|name| self.check(name));
        let mut checks = std::pin::pin!(checks.buffer_unordered(IN_FLIGHT));
        while let Some(outcome) = checks.next().await {
            match outcome {
                Ok(Some((record, Presence::Absent))) if record.state().live_owner().is_some() => {
                    absences.push(Absence {
                        is_overdue: self.admission.lifecycle().has_outlasted_grace(record.state()),
                        record,
                    });
                }
                Ok(Some((record, Presence::Present | Presence::Gone))) => {
                    answering.insert(location(&record).to_owned());
                }
                Ok(_) => {}
                Err(cause) => failures.push(cause),
            }
        }
        failures.extend(self.settle(&absences, &answering, cut_off_at).await.err());
        if let Some(cause) = failures.first() {
            tracing::warn!(machines = failures.len(), %cause, "cannot tell whether some machines still exist");
        }
    }

    /// Returns the record and what the cloud says of its machine, if the cloud was asked.
    async fn check(&self, name: String) -> Result<Option<(Arc<NodeJoin>, Presence)>, Refusal> {
        let admission = self.admission;
        let Some(record) = admission.ledger.last_seen(&name).await? else { return Ok(None) };
        let mut answer = None;
        if let Some(owner) = record.state().owner().filter(|owner| self.asks_about(owner)) {
            self.pace.wait_for(owner).await;
            let record = {
                let _slot = self.node_reads.acquire().await;
                admission.lifecycle().check_kubelet(Arc::clone(&record)).await?
            };
            answer = Some(admission.lifecycle().check_presence(record).await?);
        }
        admission.clocks.check()?;
        match admission.ledger.collect(&record).await {
            Ok(true) => {
                tracing::info!(target: "audit", node = record.name(), machine = record.state().machine().unwrap_or_default(), action = "collect", "lifecycle")
            }
            Ok(false) | Err(StoreError::Conflict) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(answer)
    }

    /// An owner that counts as gone is asked about only if it was merely absent, since then it may turn up again.
    fn asks_about(&self, owner: &Owner) -> bool {
        let may_turn_up = |gone_at: Timestamp| {
            owner.absent_since().is_some()
                && (self.includes_long_gone || Timestamp::now().duration_since(gone_at) < RECENTLY_GONE)
        };
        owner.has_cloud() && owner.gone_at().is_none_or(may_turn_up)
    }

    /// Counts the machines that have been absent for long enough as gone, unless the brake holds them.
    async fn settle(
        &self,
        absences: &[Absence],
        answering: &HashSet<String>,
        cut_off_at: &mut Vec<Instant>,
    ) -> Result<(), Refusal> {
        self.admission.clocks.check()?;
        if !absences.iter().any(|absence| absence.is_overdue) {
            METRICS.held_machines.set(0);
            return Ok(());
        }
        let absent: Vec<_> = absences.iter().map(|absence| self.describe(&absence.record)).collect();
        let absent: Vec<Absent<'_>> = futures::stream::iter(absent).buffered(NODES_IN_FLIGHT).collect().await;
        let holds = brake::holds(&absent, answering, cut_off_at.len());
        let verdicts = absences.iter().zip(&absent).zip(holds).filter(|((absence, _), _)| absence.is_overdue);
        let (held, believed): (Vec<_>, Vec<_>) = verdicts.partition(|(_, hold)| hold.is_some());

        set_count(&METRICS.held_machines, held.len());
        if let Some(((absence, _), cause)) = held.first() {
            tracing::error!(
                machines = held.len(),
                example = absence.record.name(),
                cause,
                "the cloud does not list some machines, but they are not cut off; if they are really gone, run \
                 `node-authorizer nodes confirm-gone --all`"
            );
        }
        for ((absence, machine), _) in believed {
            if self.admission.lifecycle().accept_absence(&absence.record).await? && machine.node == NodeState::Running {
                cut_off_at.push(Instant::now());
            }
        }
        Ok(())
    }

    async fn describe<'r>(&self, record: &'r NodeJoin) -> Absent<'r> {
        let node = self.admission.ledger.node_state(record.name()).await.unwrap_or_else(|error| {
            tracing::warn!(node = record.name(), %error, "cannot tell whether an absent machine's kubelet is running");
            NodeState::Unreadable
        });
        Absent { location: location(record), node }
    }
}

fn location(record: &NodeJoin) -> &str {
    record.state().owner().map_or("", Owner::location)
}
