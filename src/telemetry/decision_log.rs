//! This replica's recent decisions and its status, kept for `why` and `status` in a DecisionLog object.
//!
//! They are in an object so that the API server's RBAC decides who may read them, and so that they outlive the replica.

use std::collections::VecDeque;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use kube::api::{DeleteParams, ListParams, ObjectMeta, Patch, PatchParams};
use kube::core::DeserializeGuard;
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, broadcast};
use tokio_util::sync::CancellationToken;

use super::replica_status::ReplicaStatus;
use crate::kube::clocks::Clocks;
use crate::kube::{CallError, call};
use crate::system::time::now_to_the_second;
use crate::wire::NodeName;

/// How many decisions of each [`Class`] are kept, so that a flood of one cannot evict the others.
const KEPT: usize = 200;
const KEPT_REQUEST_IDS: usize = 8;

/// The reason in the entry for a node's request to an API server, which a webhook has refused.
pub const REQUEST_DENIED: &str = "request-denied";

/// The reason in the entry for a machine's report that its kubelet does not run.
pub const KUBELET_FAILED: &str = "kubelet-failed";

/// A log is written at least this often, which shows that its replica is running.
const HEARTBEAT: Duration = Duration::from_secs(60);

/// A log that has not been written for this long is deleted.
const FORGOTTEN_AFTER: SignedDuration = SignedDuration::from_hours(24);

/// This annotation repeats `spec.updatedAt`, so that other replicas can read this one's clock from the metadata alone.
const WRITTEN_AT: &str = "nodeauthorizer.dev/written-at";

/// One answer, and how often the same caller and machine got it.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct LogEntry {
    /// The latest time at which it was given.
    pub at: Timestamp,
    pub count: u64,
    pub request_ids: Vec<String>,
    pub caller: String,
    pub machine: String,
    pub node: String,
    /// If it was given no name: those that a rule could have given it, as far as they were known.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub names: Vec<String>,
    pub rule: String,
    pub outcome: String,
    pub reason: String,
    /// What the caller was told.
    pub detail: String,
    /// The cause in full, which is for the admin only.
    pub cause: String,
    /// Whether the request was allowed, but got no credential. It is not stored, since only Events need it.
    #[serde(skip)]
    pub is_check_only: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema, kube::CustomResource)]
#[kube(group = "nodeauthorizer.dev", version = "v1", kind = "DecisionLog")]
#[kube(doc = "One replica's recent decisions, for `node-authorizer why`. Deleting it loses nothing else.")]
#[kube(printcolumn = r#"{"name": "Updated", "type": "date", "jsonPath": ".spec.updatedAt"}"#)]
#[kube(printcolumn = r#"{"name": "Complete since", "type": "date", "jsonPath": ".spec.completeSince"}"#)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-map-type" = "atomic"))]
pub struct Log {
    /// No decision since this time has been dropped.
    pub complete_since: Timestamp,
    /// The time of the latest decision that was dropped for want of room.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dropped_until: Option<Timestamp>,
    pub updated_at: Timestamp,
    pub has_stopped: bool,
    /// The most by which the replica's clock was ahead of another.
    pub clock_skew_seconds: i64,
    pub replica: ReplicaStatus,
    pub decisions: VecDeque<LogEntry>,
}

#[derive(PartialEq)]
enum Class {
    Admitted,
    Refused,
    /// The caller gave no valid proof.
    Unverified,
    /// A webhook's refusal, which is no join.
    DeniedRequest,
}

/// This replica's log, in memory.
pub struct RecentDecisions {
    log: Mutex<Log>,
    changed: Notify,
    feed: broadcast::Sender<LogEntry>,
}

impl Log {
    pub fn is_of_a_running_replica(&self) -> bool {
        !self.has_stopped && Timestamp::now().duration_since(self.updated_at).unsigned_abs() < 3 * HEARTBEAT
    }

    /// Removes and returns the oldest decision that `wanted` picks.
    fn take(&mut self, wanted: impl Fn(&LogEntry) -> bool) -> Option<LogEntry> {
        self.decisions.remove(self.decisions.iter().position(wanted)?)
    }
}

impl LogEntry {
    fn class(&self) -> Class {
        match self.outcome.as_str() {
            _ if self.reason == REQUEST_DENIED => Class::DeniedRequest,
            _ if self.machine.is_empty() => Class::Unverified,
            "allow" => Class::Admitted,
            _ => Class::Refused,
        }
    }

    fn repeats(&self, other: &Self) -> bool {
        self.caller == other.caller && self.machine == other.machine && self.reason == other.reason
    }
}

impl RecentDecisions {
    pub fn new() -> Self {
        let log = Log { complete_since: now_to_the_second(), ..Log::default() };
        Self { log: Mutex::new(log), changed: Notify::new(), feed: broadcast::Sender::new(256) }
    }

    /// The decisions about verified machines, from now on. A reader that falls behind loses some, and never holds up
    /// a join.
    pub fn subscribe(&self) -> broadcast::Receiver<LogEntry> {
        self.feed.subscribe()
    }

    pub fn add(&self, decision: LogEntry) {
        let mut decision = LogEntry { at: Timestamp::now(), count: 1, ..decision };
        for text in [&mut decision.detail, &mut decision.cause, &mut decision.machine] {
            text.truncate(text.floor_char_boundary(400));
        }
        let class = decision.class();
        if matches!(class, Class::Admitted | Class::Refused) {
            let _ = self.feed.send(decision.clone());
        }
        let mut log = self.log.lock();
        if let Some(earlier) = log.take(|other| other.repeats(&decision)) {
            decision.count += earlier.count;
            decision.request_ids.extend(earlier.request_ids.into_iter().take(KEPT_REQUEST_IDS - 1));
        } else if log.decisions.iter().filter(|other| other.class() == class).count() >= KEPT
            && let Some(dropped) = log.take(|other| other.class() == class)
        {
            log.complete_since = log.complete_since.max(dropped.at);
            log.dropped_until = log.dropped_until.max(Some(dropped.at));
        }
        log.decisions.push_back(decision);
        self.changed.notify_one();
    }

    pub fn set_status(&self, status: ReplicaStatus) {
        let mut log = self.log.lock();
        if log.replica != status {
            log.replica = status;
            self.changed.notify_one();
        }
    }

    pub fn snapshot(&self, has_stopped: bool, clocks: &Clocks) -> Log {
        let now = Timestamp::now();
        let clock_skew_seconds = clocks.skews(now).largest().as_secs();
        Log { updated_at: now, has_stopped, clock_skew_seconds, ..self.log.lock().clone() }
    }

    /// Keeps the DecisionLog `name` up to date until `end`, and then marks it as stopped.
    pub async fn publish(&self, client: &Client, name: &str, clocks: &Clocks, end: &CancellationToken) {
        let logs = api(client);
        let params = PatchParams::apply("node-authorizer").force();
        let mut has_resumed = false;
        let mut is_failing = false;
        loop {
            let has_stopped = end.is_cancelled();
            let mut write = async || {
                if !has_resumed {
                    self.resume(call("get a DecisionLog", logs.get_opt(name)).await?.map(spec_of).unwrap_or_default());
                    has_resumed = true;
                }
                let patch = Patch::Apply(self.to_object(name, has_stopped, clocks));
                call("write a DecisionLog", logs.patch(name, &params, &patch)).await
            };
            let failure = write().await.err();
            if let Some(error) = failure.as_ref().filter(|_| !is_failing) {
                tracing::warn!(%error, "`why` cannot see this replica's decisions");
            }
            if has_stopped {
                return;
            }
            is_failing = failure.is_some();
            // The larger the object, the less often etcd gets it: every 16 seconds when it is full.
            let entries = self.log.lock().decisions.len();
            let pause = async {
                tokio::time::sleep(Duration::from_millis(1000 + 25 * entries as u64)).await;
                tokio::time::timeout(if is_failing { HEARTBEAT / 12 } else { HEARTBEAT }, self.changed.notified()).await
            };
            end.run_until_cancelled(pause).await;
        }
    }

    fn to_object(&self, name: &str, has_stopped: bool, clocks: &Clocks) -> DecisionLog {
        let mut object = DecisionLog::new(name, self.snapshot(has_stopped, clocks));
        let written_at = object.spec.updated_at.to_string();
        object.annotations_mut().insert(WRITTEN_AT.to_owned(), written_at);
        object
    }

    /// Carries on from the log of this replica's last run.
    fn resume(&self, mut earlier: Log) {
        let mut log = self.log.lock();
        earlier.decisions.append(&mut log.decisions);
        earlier.decisions.drain(..earlier.decisions.len().saturating_sub(4 * KEPT));
        log.decisions = earlier.decisions;
    }
}

/// The name of this replica's log.
pub fn own_name(port: u16) -> String {
    let host = NodeName::of_this_host();
    format!("{}-{port}", host.as_ref().map_or("server", NodeName::as_str))
}

/// When a log was written, by its replica's clock.
pub fn written_at(metadata: &ObjectMeta) -> Option<Timestamp> {
    metadata.annotations.as_ref()?.get(WRITTEN_AT)?.parse().ok()
}

/// Every replica's log, with its name.
pub async fn list(client: &Client) -> Result<Vec<(String, Log)>, CallError> {
    let objects = call("list DecisionLogs", api(client).list(&ListParams::default())).await?;
    Ok(objects.into_iter().map(|object| (object.name_any(), spec_of(object))).collect())
}

/// Deletes the logs of replicas whose hosts have gone.
pub async fn remove_old(client: &Client) -> Result<(), CallError> {
    for (name, log) in list(client).await? {
        if Timestamp::now().duration_since(log.updated_at) > FORGOTTEN_AFTER {
            match call("delete a DecisionLog", api(client).delete(&name, &DeleteParams::default())).await {
                Err(error) if !error.is_not_found() => return Err(error),
                _ => {}
            }
        }
    }
    Ok(())
}

fn api(client: &Client) -> Api<DeserializeGuard<DecisionLog>> {
    Api::all(client.clone())
}

/// A log that cannot be read counts as empty.
fn spec_of(object: DeserializeGuard<DecisionLog>) -> Log {
    object.0.map(|log| log.spec).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_strangers_evicts_only_strangers_and_says_so() {
        let recent = RecentDecisions::new();
        let began = recent.log.lock().complete_since;
        recent.add(LogEntry { machine: "ours".into(), ..LogEntry::default() });
        for caller in 0..3 * KEPT {
            recent.add(LogEntry { caller: caller.to_string(), ..LogEntry::default() });
        }
        let log = recent.log.lock();
        assert_eq!((log.decisions.len(), log.decisions[0].machine.as_str()), (KEPT + 1, "ours"));
        assert!(log.complete_since > began);
    }

    #[test]
    fn the_charts_crd_is_current() {
        crate::kube::definitions::assert_current::<DecisionLog>("decisionlogs.yaml");
    }
}
