//! The step that writes the history, and publishes the admins' actions as Events.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::{Stream, StreamExt};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry;
use kube::api::PartialObjectMeta;
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::admission::Admission;
use crate::history::{Entry, Recorder};
use crate::kube::list_in_pages;
use crate::ledger::{Action, Ledger, NodeJoin};
use crate::telemetry::events;

const PAUSE: Duration = Duration::from_millis(500);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);

/// How many Events may wait. At this pace, they all go out within twenty minutes.
const MOST_EVENTS: usize = 20_000;
const PAUSE_AFTER_EVENT: Duration = Duration::from_millis(50);

/// The managers that the API server names for our own writes, which send no name.
const OWN_MANAGERS: [&str; 2] = ["", "unknown"];

#[derive(Default)]
pub struct HistoryStep {
    failure: Mutex<Option<String>>,
}

impl HistoryStep {
    /// Why the latest write failed.
    pub fn failure(&self) -> Option<String> {
        self.failure.lock().clone()
    }

    /// Runs until it is dropped. `ready` waits until the ledger and the clock can be relied on.
    pub async fn run<F: Future<Output = Arc<Admission>>>(
        &self,
        client: Option<&Client>,
        recorder: Arc<Recorder>,
        removals: impl Stream<Item = Arc<NodeJoin>>,
        ready: impl Fn() -> F,
    ) {
        let removals = removals.map(|record| recorder.note_removal(&record)).collect::<()>();
        let (sender, mut actions) = mpsc::channel::<Entry>(MOST_EVENTS);
        let publish = async {
            while let Some((entry, client)) = actions.recv().await.zip(client) {
                let Entry { at, action, node, by, reason, detail, .. } = &entry;
                events::publish_action(client, *at, node, action, by, &[detail, reason]).await;
                tokio::time::sleep(PAUSE_AFTER_EVENT).await;
            }
        };
        let write = async {
            loop {
                let admission = ready().await;
                let outcome = admission.history.write(&admission.ledger).await;
                let failure = outcome.as_ref().err().map(|error| format!("cannot write the history: {error:#}"));
                if std::mem::replace(&mut *self.failure.lock(), failure.clone()) != failure {
                    failure.iter().for_each(|cause| tracing::error!(cause, "admins' actions are not audited yet"));
                }
                let pause = match outcome {
                    Ok(Some(written)) => {
                        let of_nodes = written.into_iter().filter(|entry| client.is_some() && !entry.node.is_empty());
                        of_nodes.for_each(|entry| _ = sender.try_send(entry));
                        PAUSE / 2
                    }
                    Ok(None) => PAUSE,
                    Err(_) => PAUSE_AFTER_FAILURE,
                };
                drop(admission);
                tokio::time::sleep(pause).await;
            }
        };
        tokio::join!(removals, publish, write);
    }
}

/// Finds the edits that no webhook saw, as when no replica ran. An object names the programs that wrote its fields, and
/// when, but not their users.
pub async fn find_unseen_edits(client: &Client, ledger: &Ledger) -> Result<Vec<Entry>> {
    let edits = |object: PartialObjectMeta<NodeJoin>| {
        let name = object.name_any();
        let edit = |writer: &ManagedFieldsEntry| {
            let manager = writer.manager.as_deref().filter(|manager| !OWN_MANAGERS.contains(manager))?;
            writer.fields_v1.as_ref()?.0.get("f:spec")?;
            let at = writer.time.as_ref()?.0;
            let record = ledger.last_seen(&name).ok().flatten();
            let mut changes = record.iter().flat_map(|record| record.state().history());
            let is_known = changes.any(|it| it.action == Action::Edit && it.at.duration_since(at).as_secs().abs() <= 5);
            let entry = Entry::new(at, &Action::Edit.to_string(), format!("with {manager}"));
            (!is_known).then(|| Entry { node: name.clone(), ..entry })
        };
        Some(object.managed_fields().iter().filter_map(edit).collect::<Vec<_>>()).filter(|found| !found.is_empty())
    };
    Ok(list_in_pages("list NodeJoins", &Api::all(client.clone()), edits).await?.concat())
}
