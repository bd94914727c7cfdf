//! Keeps each recorded node's labels as its rule gives them, since a kubelet may not set a role label for itself.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::api::{PartialObjectMeta, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use crate::admission::Admission;
use crate::kube::call;
use crate::kube::watch::{self, Event};
use crate::ledger::StoreError;
use crate::telemetry::metrics::METRICS;

const MANAGER: &str = "node-authorizer";
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);

type Meta = PartialObjectMeta<Node>;

pub async fn run(client: &Client, admission: &Admission) {
    let nodes = Api::<Meta>::all(client.clone());
    let mut last_failure = String::new();
    // After any failure, start again from a full list. That also retries a Node that could not be labelled.
    loop {
        // If no rule gives labels, stop after one list, which removes any labels that an earlier config gave.
        let keeps_watching = |event: &Event<Meta>| {
            std::future::ready(admission.policy.has_labels() || !matches!(event, Event::ListFinished))
        };
        let outcomes =
            watch::follow(client, None, METRICS.watch_broken("nodes")).take_while(keeps_watching).map(async |event| {
                match event {
                    Event::Listed(Ok(node)) | Event::Changed(Ok(node)) => label(&nodes, admission, &node).await,
                    Event::Broken(failure) => Err(anyhow::anyhow!(failure.cause)),
                    _ => Ok(()),
                }
            });
        let mut failures =
            std::pin::pin!(outcomes.buffer_unordered(16).filter_map(|outcome| std::future::ready(outcome.err())));
        let Some(cause) = failures.next().await.map(|error| format!("{error:#}")) else { return };
        if cause != last_failure && admission.ledger.readiness().await.is_ok() {
            tracing::warn!(cause, "cannot keep Nodes' labels");
        }
        last_failure = cause;
        tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
    }
}

async fn label(nodes: &Api<Meta>, admission: &Admission, node: &Meta) -> anyhow::Result<()> {
    admission.ledger.first_contact().await?;
    let name = node.name_any();
    let record = match admission.ledger.last_seen(&name).await {
        Err(StoreError::Unreadable { .. }) => None,
        record => record?,
    };
    // A node whose rule is no longer in the config keeps its labels until its next join.
    let owner = record.as_ref().and_then(|record| record.state().live_owner());
    let Some(kubelet) = owner.and_then(|owner| admission.policy.kubelet_of(&owner.details().rule)) else {
        return Ok(());
    };
    let is_set = kubelet.labels.iter().all(|(key, value)| node.labels().get(key) == Some(value));
    if is_set && our_labels(node).iter().all(|key| kubelet.labels.contains_key(*key)) {
        return Ok(());
    }
    // A server-side apply also removes the labels that we set before and no longer name. The UID keeps it from creating
    // a Node.
    let patch = json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": name, "uid": node.uid(), "labels": kubelet.labels } });
    match call("label a Node", nodes.patch(&name, &PatchParams::apply(MANAGER).force(), &Patch::Apply(patch))).await {
        Err(error) if !error.is_conflict() && !error.is_not_found() => Err(error.into()),
        _ => Ok(()),
    }
}

/// The keys of the labels that we have set.
fn our_labels(node: &Meta) -> BTreeSet<&str> {
    let entries = node.managed_fields().iter().filter(|entry| entry.manager.as_deref() == Some(MANAGER));
    let labels = entries.filter_map(|entry| entry.fields_v1.as_ref()?.0.pointer("/f:metadata/f:labels")?.as_object());
    labels.flat_map(|labels| labels.keys()).filter_map(|key| key.strip_prefix("f:")).collect()
}
