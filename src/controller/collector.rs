//! Finds the machines that are gone, removes the records that nothing needs, and counts Nodes that have none.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use jiff::{SignedDuration, Timestamp};
use prometheus_client::metrics::gauge::Gauge;
use tokio::time::Instant;

use super::LiveAdmission;
use super::brake::{self, Absent};
use crate::admission::Admission;
use crate::authorizer::Presence;
use crate::ledger::{NodeJoin, NodeState, StoreError};
use crate::protocol::Refusal;
use crate::util::meters::HELD_MACHINES;

/// One batch of EC2 look-ups.
const IN_FLIGHT: usize = 200;

/// Leaves most of the calls to the API server for joins.
const NODES_IN_FLIGHT: usize = 8;

/// A machine that was taken for gone because it was absent is looked for at every sweep for this long, and after that
/// at one sweep in [`RARELY`], for as long as it has a record.
const RECENTLY_GONE: SignedDuration = SignedDuration::from_hours(24);
const RARELY: u64 = 12;

pub async fn run(mut live: LiveAdmission, unrecorded_nodes: &Gauge) {
    for number in 0.. {
        let (admission, names) = loop {
            let admission = Arc::clone(&live.borrow());
            match admission.ledger.names().await {
                Ok(names) => break (admission, names),
                Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
            }
        };
        if let Err(error) = count_unrecorded(&admission, unrecorded_nodes).await {
            tracing::warn!(%error, "cannot count the Nodes that have no record");
        }
        sweep(&admission, names, number % RARELY == 0).await;
        drop(admission);

        // A reload can change the interval, and does not start a sweep by itself.
        let ended = Instant::now();
        loop {
            let interval = live.borrow_and_update().lifecycle.check_interval.0;
            tokio::select! {
                () = tokio::time::sleep_until(ended + interval) => break,
                Ok(()) = live.changed() => {}
            }
        }
    }
}

async fn sweep(admission: &Admission, names: Vec<String>, includes_long_gone: bool) {
    let mut absent = Vec::new();
    let mut answering = HashSet::new();
    let mut failures = Vec::new();
    let checks = futures::stream::iter(names).map(|name| check(admission, name, includes_long_gone));
    let mut checks = std::pin::pin!(checks.buffer_unordered(IN_FLIGHT));
    while let Some(outcome) = checks.next().await {
        match outcome {
            Ok(Some((record, Presence::Absent))) if record.spec.has_live_owner() => absent.push(record),
            Ok(Some((record, Presence::Present | Presence::Gone))) => {
                answering.insert(record.spec.location().to_owned());
            }
            Ok(_) => {}
            Err(cause) => failures.push(cause),
        }
    }
    failures.extend(settle_absences(admission, &absent, &answering).await.err());
    if let Some(cause) = failures.first() {
        tracing::warn!(machines = failures.len(), %cause, "cannot tell whether some machines still exist");
    }
}

/// Returns the record and what the cloud says of its machine, if the cloud was asked.
async fn check(
    admission: &Admission,
    name: String,
    includes_long_gone: bool,
) -> Result<Option<(Arc<NodeJoin>, Presence)>, Refusal> {
    let Some(record) = admission.ledger.last_seen(&name).await? else { return Ok(None) };
    let spec = &record.spec;
    let is_recent = spec.gone_at.is_some_and(|at| Timestamp::now().duration_since(at) < RECENTLY_GONE);
    let may_turn_up = spec.absent_since.is_some() && (is_recent || includes_long_gone);
    let mut answer = None;
    if spec.has_cloud() && (spec.has_live_owner() || may_turn_up) {
        answer = Some(admission.check_presence(Arc::clone(&record)).await?);
    }
    match admission.ledger.collect(&record).await {
        Ok(true) => {
            tracing::info!(target: "audit", node = record.name(), machine = spec.machine, action = "collect", "lifecycle")
        }
        Ok(false) | Err(StoreError::Conflict) => {}
        Err(error) => return Err(error.into()),
    }
    Ok(answer)
}

/// Takes the machines that have been absent for long enough as gone, unless the brake holds them.
async fn settle_absences(
    admission: &Admission,
    records: &[Arc<NodeJoin>],
    answering: &HashSet<String>,
) -> Result<(), Refusal> {
    let is_overdue = |record: &Arc<NodeJoin>| admission.has_outlasted_grace(&record.spec);
    if !records.iter().any(is_overdue) {
        HELD_MACHINES.set(0);
        return Ok(());
    }
    let states: Vec<_> = records.iter().map(|record| node_state(admission, record.name())).collect();
    let states: Vec<NodeState> = futures::stream::iter(states).buffered(NODES_IN_FLIGHT).collect().await;
    let absent: Vec<Absent<'_>> =
        records.iter().zip(states).map(|(record, node)| Absent { location: record.spec.location(), node }).collect();
    let verdicts = records.iter().zip(brake::holds(&absent, answering)).filter(|(record, _)| is_overdue(record));
    let (held, believed): (Vec<_>, Vec<_>) = verdicts.partition(|(_, hold)| hold.is_some());

    HELD_MACHINES.set(i64::try_from(held.len()).unwrap_or(i64::MAX));
    if let Some((record, cause)) = held.first() {
        tracing::error!(
            machines = held.len(),
            example = record.name(),
            cause,
            "the cloud does not list some machines, but they are not cut off; if they are really gone, run \
             `node-authorizer nodes confirm-gone --all`"
        );
    }
    for (record, _) in believed {
        admission.accept_absence(record).await?;
    }
    Ok(())
}

/// A kubelet that cannot be seen may be running, which is the safer guess.
async fn node_state(admission: &Admission, name: &str) -> NodeState {
    admission.ledger.node_state(name).await.unwrap_or(NodeState::Running)
}

async fn count_unrecorded(admission: &Admission, gauge: &Gauge) -> Result<(), StoreError> {
    let Some(nodes) = admission.ledger.nodes() else { return Ok(()) };
    let mut unrecorded = 0;
    for name in nodes.names().await? {
        let record = admission.ledger.last_seen(&name).await;
        unrecorded += i64::from(record.is_ok_and(|record| record.is_none_or(|record| record.spec.machine.is_empty())));
    }
    gauge.set(unrecorded);
    Ok(())
}
