//! The step that puts Nodes on record under the rules with `adopt`, and lets such a record go with its Node.
//!
//! It works in rounds of many Nodes, and asks the cloud about all of a round at once. If it took each Node by itself, the
//! look-ups would come at the pace of the writes, and few would share a call.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::machines::readable_record;
use super::pace::Pace;
use crate::admission::Admission;
use crate::judge::{Adoption, Obstacle, RunningMachine};
use crate::ledger::{Event, NodeJoin, RecordError};
use crate::machine::Presence;
use crate::telemetry::replica_status::{Notice, NoticeKind};
use crate::text::printable;

/// The most Nodes in one round. They fill two calls to EC2.
const ROUND: usize = 400;

/// How many Nodes may call the API server at once. It is low, to leave most of the calls for joins.
const CALLS_IN_FLIGHT: usize = 16;

/// A new Node may lack its provider ID for some seconds, so it is tried again this soon.
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
const PAUSE_AFTER_OUTAGE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Adopter {
    nodes: Mutex<HashMap<String, Tracked>>,
}

#[derive(Default)]
struct Tracked {
    /// Absent if the name has no Node, as far as the watch has shown.
    uid: Option<String>,
    created_at: Option<Timestamp>,
    due_at: Option<Instant>,
    obstacle: Option<Obstacle>,
}

impl Adopter {
    pub fn note_node(&self, name: String, uid: Option<String>, created_at: Option<Timestamp>) {
        let mut nodes = self.nodes.lock();
        let tracked = nodes.entry(name).or_default();
        if tracked.uid != uid {
            *tracked = Tracked { uid, created_at, due_at: Some(Instant::now()), obstacle: None };
        }
    }

    /// Notes that only these Nodes exist.
    pub fn note_list(&self, listed: &HashSet<String>) {
        for (_, tracked) in self.nodes.lock().iter_mut().filter(|(name, _)| !listed.contains(*name)) {
            *tracked = Tracked { due_at: Some(Instant::now()), ..Tracked::default() };
        }
    }

    /// Makes a name due if its Node has lost its owner, or if its owner may have lost its Node.
    pub fn note_record(&self, name: &str, record: Option<&NodeJoin>) {
        let mut nodes = self.nodes.lock();
        let has_node = nodes.get(name).is_some_and(|tracked| tracked.uid.is_some());
        let is_due = match record.and_then(|record| record.state().live_owner()) {
            Some(owner) => !has_node && owner.is_unmanaged() && !owner.has_cloud(),
            None => has_node,
        };
        if is_due {
            nodes.entry(name.to_owned()).or_default().due_at = Some(Instant::now());
        } else if let Some(tracked) = nodes.get_mut(name) {
            tracked.obstacle = None;
        }
    }

    /// Forgets every Node, so that a new config's list makes each one due.
    pub fn clear(&self) {
        self.nodes.lock().clear();
    }

    pub fn notices(&self) -> Vec<Notice> {
        let nodes = self.nodes.lock();
        let mut groups: BTreeMap<&str, BTreeSet<String>> = BTreeMap::new();
        for (name, obstacle) in nodes.iter().filter_map(|(name, it)| Some((name, it.obstacle.as_ref()?))) {
            groups.entry(&obstacle.summary).or_default().insert(name.clone());
        }
        let notice = |(why, names): (&&str, &BTreeSet<String>)| {
            Notice::new(NoticeKind::Unadopted, format!("are not adopted, because {why}"), names)
        };
        groups.iter().map(notice).collect()
    }

    /// Each Node that an outage keeps from being adopted, with the cause.
    pub fn failures(&self) -> Vec<(String, String)> {
        let failure = |(name, tracked): (&String, &Tracked)| {
            let obstacle = tracked.obstacle.as_ref().filter(|obstacle| obstacle.is_outage())?;
            Some((name.clone(), format!("cannot adopt it: {obstacle}")))
        };
        self.nodes.lock().iter().filter_map(failure).collect()
    }

    /// Works on the names that are due, and returns whether there were any.
    pub async fn run_round(&self, admission: &Admission, pace: &Pace) -> bool {
        let due = self.take_due();
        let reads: Vec<_> = due.iter().map(|(name, created_at)| find_work(admission, name, *created_at)).collect();
        let found: Vec<_> = stream::iter(reads).buffered(CALLS_IN_FLIGHT).collect().await;
        let decided = futures::future::join_all(found.into_iter().map(|found| decide(admission, pace, found))).await;
        let writes: Vec<_> = decided.into_iter().map(|decided| write(admission, decided)).collect();
        let outcomes: Vec<_> = stream::iter(writes).buffered(CALLS_IN_FLIGHT).collect().await;
        for ((name, _), outcome) in due.iter().zip(outcomes) {
            self.note_outcome(name, outcome.err(), admission.lifecycle.check_interval.0);
        }
        !due.is_empty()
    }

    /// Each replica's map has an order of its own, so the replicas share a first pass between them.
    fn take_due(&self) -> Vec<(String, Option<Timestamp>)> {
        let now = Instant::now();
        let take = |(name, tracked): (&String, &mut Tracked)| {
            tracked.due_at.take_if(|at| *at <= now).map(|_| (name.clone(), tracked.created_at))
        };
        self.nodes.lock().iter_mut().filter_map(take).take(ROUND).collect()
    }

    fn note_outcome(&self, name: &str, obstacle: Option<Obstacle>, interval: Duration) {
        let mut nodes = self.nodes.lock();
        let Some(tracked) = nodes.get_mut(name) else { return };
        if let Some(obstacle) = &obstacle {
            // The longer a Node has been as it is, the less likely it is to change soon.
            let age = tracked.created_at.and_then(|at| Timestamp::now().duration_since(at).try_into().ok());
            let usual = age.map_or(SHORTEST_PAUSE, |age: Duration| SHORTEST_PAUSE.max(age / 4));
            let pause = if obstacle.is_outage() { PAUSE_AFTER_OUTAGE } else { usual };
            tracked.due_at.get_or_insert(Instant::now() + pause.min(interval));
            if tracked.obstacle.as_ref().is_none_or(|earlier| earlier.summary != obstacle.summary)
                && !obstacle.is_outage()
            {
                tracing::info!(node = name, cause = printable(&obstacle.detail), "a Node is not adopted");
            }
        }
        tracked.obstacle = obstacle;
        if tracked.uid.is_none() && tracked.due_at.is_none() {
            nodes.remove(name);
        }
    }
}

/// Follows an adopted owner that may have been replaced or removed. Returns the Node, if it is to be adopted.
async fn find_work(
    admission: &Admission,
    name: &str,
    created_at: Option<Timestamp>,
) -> Result<Option<RunningMachine>, Obstacle> {
    let Admission { ledger, judge, listed, .. } = admission;
    let (Some(nodes), Ok(node_name)) = (ledger.nodes(), name.parse()) else { return Ok(None) };
    let mut record = readable_record(ledger, name)?;
    if let Some(seen) = record.clone()
        && let Some(owner) = seen.state().live_owner()
    {
        let lifecycle = admission.lifecycle();
        let has_new_node = owner.credential().is_none() && created_at > owner.latest_join_or_adoption();
        if owner.has_cloud() && has_new_node {
            record = Some(lifecycle.check_presence(Arc::clone(&seen)).await?.0);
        } else if !owner.has_cloud() && owner.is_unmanaged() && created_at.is_none() && nodes.get(name).await?.is_none()
        {
            // With no cloud to ask, the Node is all that we know of the machine.
            record = Some(lifecycle.record_presence(Arc::clone(&seen), Presence::Gone).await?);
        }
    }
    let state = record.as_deref().map(NodeJoin::state);
    if !judge.policy.adopts() || state.is_some_and(|state| state.live_owner().is_some()) {
        return Ok(None);
    }
    let Some(node) = nodes.get(name).await? else { return Ok(None) };
    let running = RunningMachine::of(node_name, &node);
    let is_open = state.is_none_or(|state| state.is_open_to_adoption(running.node.created_at));
    if !is_open || listed.check_join(&running.name, state).is_err() {
        return Err(Obstacle::new(
            "the admin has revoked, vacated or reserved their names",
            "the admin has revoked, vacated or reserved its name",
        ));
    }
    Ok(Some(running))
}

type Decided = Result<Option<(RunningMachine, Adoption)>, Obstacle>;

async fn decide(admission: &Admission, pace: &Pace, found: Result<Option<RunningMachine>, Obstacle>) -> Decided {
    let Some(running) = found? else { return Ok(None) };
    if let Some(id) = running.provider_id() {
        pace.wait_for_provider(admission, &id).await;
    }
    let adoption = Box::pin(admission.judge.adopt_by_rule(&admission.ledger, &running)).await?;
    Ok(Some((running, adoption)))
}

async fn write(admission: &Admission, decided: Decided) -> Result<(), Obstacle> {
    let ledger = &admission.ledger;
    let Some((running, adoption)) = decided? else { return Ok(()) };
    let name = &running.name;
    adoption.check_ledger(ledger, name)?;
    let machine = adoption.machine_id();
    // An owner that was wrongly taken for gone keeps its join secret and its certificates.
    if let Some(own) = readable_record(ledger, name.as_str())?.filter(|it| it.state().machine() == Some(machine)) {
        admission.lifecycle().record_presence(own, Presence::Present).await?;
        return adoption.pin_addresses(&admission.judge.policy, ledger, &running).await;
    }
    let event = Event::Adopt { machine: machine.to_owned(), details: adoption.details(), change: None };
    match ledger.record(name.as_str(), &event).await {
        Ok(_) => {
            let rule = adoption.assessment.rule();
            tracing::info!(target: "audit", node = name.as_str(), machine, rule, action = "adopt", "lifecycle");
            adoption.pin_addresses(&admission.judge.policy, ledger, &running).await
        }
        // Another replica, or a join, was first.
        Err(RecordError::Rejected(_)) => Ok(()),
        Err(RecordError::Store(error)) => Err(error.into()),
    }
}
