//! This replica's recent decisions, kept for `why` in a DecisionLog object. The API server's RBAC decides who may
//! read them, and they outlive the replica.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use jiff::Timestamp;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::{Api, Client};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::{Notify, broadcast};
use tokio_util::sync::CancellationToken;

use crate::kube::call;
use crate::ledger::whole_second;

/// For each of admissions, refusals of verified machines, and the rest, so that a flood of one cannot evict the others.
const KEPT: usize = 200;
const KEPT_REQUEST_IDS: usize = 8;

/// A log is written at least this often, which shows that its replica is running.
const HEARTBEAT: Duration = Duration::from_secs(60);

/// Repeats `spec.updatedAt`, so that other replicas can read this one's clock from the metadata alone.
const WRITTEN_AT: &str = "nodeauthorizer.dev/written-at";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Decision {
    /// Of the latest, where the same request was answered the same way `count` times.
    pub at: Timestamp,
    pub count: u64,
    pub request_ids: Vec<String>,
    pub caller: String,
    pub machine: String,
    pub node: String,
    pub rule: String,
    pub outcome: String,
    pub reason: String,
    /// What the caller was told.
    pub detail: String,
    /// What it was not.
    pub cause: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Log {
    /// Nothing since then has been dropped.
    pub complete_since: Timestamp,
    pub updated_at: Timestamp,
    pub has_stopped: bool,
    /// The most by which the replica's clock was ahead of another.
    pub clock_skew_seconds: i64,
    pub decisions: VecDeque<Decision>,
}

pub struct Journal {
    log: Mutex<Log>,
    news: Notify,
    /// Those about verified machines. A reader that falls behind loses some, and never holds up a join.
    pub(super) feed: broadcast::Sender<Decision>,
}

impl Log {
    pub fn is_of_a_running_replica(&self) -> bool {
        !self.has_stopped && Timestamp::now().duration_since(self.updated_at).unsigned_abs() < 3 * HEARTBEAT
    }
}

impl Decision {
    fn class(&self) -> (bool, bool) {
        (self.outcome == "allow", self.machine.is_empty())
    }
}

impl Journal {
    pub(super) fn new() -> Self {
        let log = Log { complete_since: whole_second(Timestamp::now()), ..Log::default() };
        Self { log: Mutex::new(log), news: Notify::new(), feed: broadcast::Sender::new(256) }
    }

    pub(super) fn add(&self, mut decision: Decision) {
        (decision.at, decision.count) = (Timestamp::now(), 1);
        for text in [&mut decision.detail, &mut decision.cause, &mut decision.machine] {
            text.truncate(text.floor_char_boundary(400));
        }
        if !decision.machine.is_empty() {
            let _ = self.feed.send(decision.clone());
        }
        let mut log = self.log();
        let is_same = |other: &Decision| {
            (&other.caller, &other.machine, &other.reason) == (&decision.caller, &decision.machine, &decision.reason)
        };
        if let Some(earlier) = log.decisions.iter().position(is_same).and_then(|at| log.decisions.remove(at)) {
            decision.count += earlier.count;
            decision.request_ids.extend(earlier.request_ids.into_iter().take(KEPT_REQUEST_IDS - 1));
        } else if log.decisions.iter().filter(|other| other.class() == decision.class()).count() >= KEPT
            && let Some(dropped) = log
                .decisions
                .iter()
                .position(|other| other.class() == decision.class())
                .and_then(|at| log.decisions.remove(at))
        {
            log.complete_since = log.complete_since.max(dropped.at);
        }
        log.decisions.push_back(decision);
        self.news.notify_one();
    }

    /// Until `end`, and then once more.
    pub(super) async fn publish(
        &self,
        client: &Client,
        name: &str,
        clocks: &crate::clock::Clocks,
        end: &CancellationToken,
    ) {
        let (logs, params, mut has_resumed, mut is_failing) =
            (api(client), PatchParams::apply("node-authorizer").force(), false, false);
        loop {
            let has_stopped = end.is_cancelled();
            let mut write = async || {
                if !has_resumed {
                    self.resume(call("get a DecisionLog", logs.get_opt(name)).await?.as_ref().map(read));
                    has_resumed = true;
                }
                let log = Log {
                    updated_at: Timestamp::now(),
                    has_stopped,
                    clock_skew_seconds: clocks.skews(Timestamp::now()).largest().as_secs(),
                    ..self.log().clone()
                };
                let metadata = json!({ "name": name, "annotations": { WRITTEN_AT: log.updated_at } });
                let object = json!({ "apiVersion": "nodeauthorizer.dev/v1", "kind": "DecisionLog", "metadata": metadata, "spec": log });
                call("write a DecisionLog", logs.patch(name, &params, &Patch::Apply(object))).await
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
            let entries = self.log().decisions.len();
            let pause = async {
                tokio::time::sleep(Duration::from_millis(1000 + 25 * entries as u64)).await;
                tokio::time::timeout(if is_failing { HEARTBEAT / 12 } else { HEARTBEAT }, self.news.notified()).await
            };
            end.run_until_cancelled(pause).await;
        }
    }

    /// Carries on from the log of this replica's last run.
    fn resume(&self, earlier: Option<Log>) {
        let (Some(mut earlier), mut log) = (earlier, self.log()) else { return };
        earlier.decisions.append(&mut log.decisions);
        earlier.decisions.drain(..earlier.decisions.len().saturating_sub(3 * KEPT));
        log.decisions = earlier.decisions;
    }

    fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The name of this replica's log.
pub fn name(port: u16) -> String {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().to_ascii_lowercase();
    let host = host.parse::<crate::wire::NodeName>().map_or_else(|_| "server".to_owned(), |host| host.to_string());
    format!("{host}-{port}")
}

/// When a log was written, by its replica's clock.
pub fn written_at(metadata: &kube::api::ObjectMeta) -> Option<Timestamp> {
    metadata.annotations.as_ref()?.get(WRITTEN_AT)?.parse().ok()
}

#[derive(Clone, Debug, Deserialize)]
pub struct DecisionLog {
    metadata: kube::api::ObjectMeta,
}

impl k8s_openapi::Resource for DecisionLog {
    const API_VERSION: &'static str = "nodeauthorizer.dev/v1";
    const GROUP: &'static str = "nodeauthorizer.dev";
    const KIND: &'static str = "DecisionLog";
    const VERSION: &'static str = "v1";
    const URL_PATH_SEGMENT: &'static str = "decisionlogs";
    type Scope = k8s_openapi::ClusterResourceScope;
}

impl k8s_openapi::Metadata for DecisionLog {
    type Ty = kube::api::ObjectMeta;

    fn metadata(&self) -> &Self::Ty {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut Self::Ty {
        &mut self.metadata
    }
}

pub fn api(client: &Client) -> Api<DynamicObject> {
    Api::all_with(
        client.clone(),
        &ApiResource::from_gvk(&GroupVersionKind::gvk("nodeauthorizer.dev", "v1", "DecisionLog")),
    )
}

pub fn read(object: &DynamicObject) -> Log {
    object.data.get("spec").and_then(|spec| Log::deserialize(spec).ok()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_strangers_evicts_only_strangers_and_says_so() {
        let journal = Journal::new();
        let began = journal.log().complete_since;
        journal.add(Decision { machine: "ours".into(), ..Decision::default() });
        for caller in 0..3 * KEPT {
            journal.add(Decision { caller: caller.to_string(), ..Decision::default() });
        }
        let log = journal.log();
        assert_eq!((log.decisions.len(), log.decisions[0].machine.as_str()), (KEPT + 1, "ours"));
        assert!(log.complete_since > began);
    }
}
