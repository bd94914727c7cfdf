//! What `nodes revoke` prints: what is in force, what a node can still do, and the next command.

use anyhow::{Result, ensure};
use serde_json::json;

use super::contain::Containment;
use super::session::Session;
use crate::cli::enforcement::{Coverage, Enforcement};
use crate::cli::output::{counted, some_of, warn};
use crate::ledger::Change;
use crate::telemetry::replica_status::Layer;
use crate::wire::NodeName;

pub const STATEFUL_SET_RISK: &str = "Their containers go on running until you stop the machine. So a StatefulSet's pod can \
    run twice under one name, and corrupt its data or split its quorum.";

pub fn print_one(session: &Session, name: &NodeName, change: &Change, done: &Containment, found: Option<&Enforcement>) {
    let is_cordoned = done.is_cordoned == Some(true);
    let also = if is_cordoned { " and cordoned" } else { "" };
    let mut lines = vec![format!("Revoked{also} {name}. It cannot join again. {}", effect(found))];
    if let Some(exposure) = &done.exposure {
        let (pods, secrets) = (counted(exposure.pods.len(), "pod"), counted(exposure.secrets.len(), "Secret"));
        lines.push(if done.is_evicted {
            format!("Removed {pods}. To see what it could reach, and when to rotate that, run:\n  node-authorizer nodes exposure {name}")
        } else {
            let reads = if exposure.pods.is_empty() {
                "It has no pods, but any watch that it has opened stays open.".to_owned()
            } else if found.is_some_and(refuses_reads) {
                format!("It has {pods}, with {secrets}. Their tokens can still read, and any watch that it has opened stays open.")
            } else {
                format!("It can still read {secrets} of its {pods}, and whatever their service accounts may read.")
            };
            format!("{reads} Next, run:\n  {}", evict_command(name, change.control_plane))
        });
    }
    let asks_webhook = found.and_then(|found| match found.of(&[Layer::AuthorizationWebhook]) {
        Coverage::UnknownOn(_) => None,
        coverage => Some(coverage == Coverage::Everywhere),
    });
    session.print(
        lines.join("\n"),
        &json!({
            "name": name, "change": change, "webhookAsked": asks_webhook, "cordoned": is_cordoned, "evicted": done.is_evicted,
            "apiServers": found.map(|found| &found.api_servers),
        }),
    );
    warn_of_stateful_sets(&[done]);
}

pub fn evict_command(name: &NodeName, is_control_plane: bool) -> String {
    format!("node-authorizer nodes revoke {name} --evict{}", if is_control_plane { " --control-plane" } else { "" })
}

/// The result and the detail of one node among many.
pub fn row(machine: Option<&str>, done: &Containment) -> (&'static str, String) {
    let result = match done {
        Containment { is_evicted: true, .. } => "revoked and evicted",
        Containment { is_cordoned: Some(_), .. } => "revoked and cordoned",
        _ => "revoked",
    };
    let no_node = (done.is_cordoned == Some(false)).then(|| "it has no Node to cordon".to_owned());
    let parts = [machine.map(str::to_owned), no_node, done.failure.as_ref().map(|error| format!("{error:#}"))];
    (result, Vec::from_iter(parts.into_iter().flatten()).join("; "))
}

pub fn summary_of_many(done: &[&Containment], found: Option<&Enforcement>) -> String {
    warn_of_stateful_sets(done);
    let next = match found {
        None => "",
        Some(_) if done.iter().all(|done| done.is_evicted) => {
            " `node-authorizer nodes exposure NAME` says what it could reach."
        }
        Some(_) => " Its pods still give it access. To remove them, run this again with --evict.",
    };
    format!("For each revoked node: {}{next}", effect(found))
}

/// Fails if an API server is known to accept a revoked node's writes.
pub fn check_in_force(found: Option<&Enforcement>) -> Result<()> {
    ensure!(
        !found.is_some_and(|found| found.of(&[Layer::Policy]).has_gap()),
        "the revocation is on record, but is not in force; `node-authorizer doctor` says why"
    );
    Ok(())
}

fn refuses_reads(found: &Enforcement) -> bool {
    found.of(&[Layer::AuthorizationWebhook]) == Coverage::Everywhere
}

fn effect(found: Option<&Enforcement>) -> String {
    let Some(found) = found else {
        return "Its certificate still works at any API server that does not ask the webhook, which was not checked."
            .to_owned();
    };
    match (found.of(&[Layer::Policy]), refuses_reads(found)) {
        (Coverage::Everywhere, _) if found.rests_on_replicas() => {
            "The admission policy refuses its writes. Some API servers cannot be asked from here, but the replicas last found it in force on each.".to_owned()
        }
        (Coverage::Everywhere, true) => "Every API server denies its requests.".to_owned(),
        (Coverage::Everywhere, false) => "Every API server refuses its writes.".to_owned(),
        (policy, true) => format!(
            "Every API server denies its certificate while this server runs, but the admission policy is {}.",
            policy.describe()
        ),
        (policy, false) => format!("But the admission policy, which refuses its writes, is {}.", policy.describe()),
    }
}

fn warn_of_stateful_sets(done: &[&Containment]) {
    let pods: Vec<String> =
        done.iter().filter(|done| done.is_evicted).flat_map(|done| done.stateful_pods.clone()).collect();
    some_of(&pods)
        .into_iter()
        .for_each(|pods| warn(format_args!("these pods were of StatefulSets: {pods}. {STATEFUL_SET_RISK}")));
}
