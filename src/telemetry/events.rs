//! Publishes a Kubernetes Event for each join of a verified machine, and for each admin's action. No request waits for this.

use std::collections::HashMap;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use tokio::sync::broadcast::error::RecvError;
use tokio::time::Instant;

use super::decision_log::{KUBELET_FAILED, LogEntry, RecentDecisions};
use crate::kube::call;
use crate::text::printable;

const PAUSE: Duration = Duration::from_millis(200);

/// One machine gets one Event for each reason in this time.
const REPEAT_INTERVAL: Duration = Duration::from_mins(10);

pub async fn publish(client: &Client, decisions: &RecentDecisions) {
    // Kubernetes keeps the Events of cluster-scoped objects in this namespace.
    let events = Api::<Event>::namespaced(client.clone(), "default");
    let mut feed = decisions.subscribe();
    let mut sent = HashMap::new();
    let mut is_failing = false;
    loop {
        let decision = match feed.recv().await {
            Ok(decision) => decision,
            Err(RecvError::Lagged(_)) => continue,
            Err(RecvError::Closed) => return,
        };
        let key = (decision.machine.clone(), decision.reason.clone(), decision.is_check_only);
        if sent.get(&key).is_some_and(|at: &Instant| at.elapsed() < REPEAT_INTERVAL) {
            continue;
        }
        sent.retain(|_, at| at.elapsed() < REPEAT_INTERVAL);
        sent.insert(key, Instant::now());
        let failure = call("create an Event", events.create(&PostParams::default(), &event(decision))).await.err();
        if let Some(error) = failure.as_ref().filter(|_| !is_failing) {
            tracing::warn!(%error, "joins leave no Events");
        }
        is_failing = failure.is_some();
        tokio::time::sleep(PAUSE).await;
    }
}

/// Events are widely readable, so this says no more than the caller was told.
fn event(decision: LogEntry) -> Event {
    let LogEntry { at, machine, node, reason, detail, request_ids, is_check_only, .. } = decision;
    let (kind, title, message) = match (reason.is_empty(), is_check_only) {
        (true, false) => ("Normal", "JoinAdmitted", format!("{machine} joined.")),
        (true, true) => ("Normal", "JoinChecked", format!("{machine}: {detail}")),
        _ if reason == KUBELET_FAILED => ("Warning", "KubeletFailed", format!("{machine}: {detail}")),
        (false, _) => ("Warning", "JoinRefused", format!("{machine}: {reason}: {detail}")),
    };
    // A machine that no rule matched has no name yet.
    let name = if node.is_empty() { printable(machine.rsplit([':', '/']).next().unwrap_or_default()) } else { node };
    let request = (!request_ids.is_empty()).then(|| format!(" (request {})", request_ids.join(" ")));
    about_node(at, name, kind, title, printable(&message) + &request.unwrap_or_default())
}

/// `more` says what exactly was done, and why.
pub async fn publish_action(client: &Client, at: Timestamp, node: &str, action: &str, by: &str, more: &[&String]) {
    let who = if by.is_empty() { "an unknown user" } else { by };
    let more: String = more.iter().filter(|text| !text.is_empty()).map(|text| format!(": {text}")).collect();
    let event =
        about_node(at, node.to_owned(), "Normal", "AdminAction", printable(&format!("{action} by {who}{more}")));
    let events = Api::<Event>::namespaced(client.clone(), "default");
    if let Err(error) = call("create an Event", events.create(&PostParams::default(), &event)).await {
        tracing::warn!(%error, node, action, "an admin's action leaves no Event");
    }
}

fn about_node(at: Timestamp, name: String, kind: &str, title: &str, message: String) -> Event {
    Event {
        metadata: ObjectMeta { generate_name: Some("node-authorizer-".to_owned()), ..ObjectMeta::default() },
        involved_object: ObjectReference {
            kind: Some("Node".to_owned()),
            uid: Some(name.clone()),
            name: Some(name),
            ..ObjectReference::default()
        },
        type_: Some(kind.to_owned()),
        reason: Some(title.to_owned()),
        message: Some(message),
        source: Some(EventSource { component: Some("node-authorizer".to_owned()), host: None }),
        first_timestamp: Some(Time(at)),
        last_timestamp: Some(Time(at)),
        count: Some(1),
        ..Event::default()
    }
}
