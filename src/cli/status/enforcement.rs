//! Whether revocation and the checks on renewals are really in force, and on which API servers.

use std::time::Duration;

use anyhow::Result;
use kube::{Client, Config};
use serde_json::{Value, json};

use crate::cli::connection::Connection;
use crate::cli::enforcement::{Comparison, Coverage, Enforcement};
use crate::cli::output::some_of;
use crate::cli::table::table;
use crate::controller::renewals;
use crate::enforcement::probe::Subject;
use crate::ledger::Ledger;
use crate::telemetry::decision_log::Log;
use crate::telemetry::replica_status::Layer;

/// `enforced`, `off` or `unknown`, and the reason.
type State = (&'static str, String);

pub async fn section(connection: &Connection, running: &[&Log]) -> (String, Value) {
    let both = |state: &'static str, why: &str| checks([(state, why.to_owned()), (state, why.to_owned())]);
    match connection.cluster() {
        None if running.is_empty() => both("off", "no replica is running"),
        None => checks(standalone(running)),
        Some(cluster) => (in_cluster(cluster, &connection.ledger, running).await)
            .unwrap_or_else(|error| both("unknown", &format!("{error:#}"))),
    }
}

fn checks([revocation, renewals]: [State; 2]) -> (String, Value) {
    let json = |(state, detail): &State| json!({ "state": state, "detail": detail });
    let json = json!({ "revocation": json(&revocation), "renewals": json(&renewals) });
    let rows = [
        ["CHECK", "STATE", "DETAIL"].map(str::to_owned),
        ["revocation".to_owned(), revocation.0.to_owned(), revocation.1],
        ["renewals".to_owned(), renewals.0.to_owned(), renewals.1],
    ];
    (table(&rows), json)
}

fn standalone(running: &[&Log]) -> [State; 2] {
    let revocation = if running.iter().any(|log| log.replica.webhook_is_called) {
        ("enforced", "an API server has called the webhook in the last 15 minutes")
    } else {
        ("off", "no API server calls the webhook, so a revoked node's certificate still works")
    };
    let renewals = ("off", "a standalone server judges joins, and sees no kubelet's own renewal");
    [revocation, renewals].map(|(state, why)| (state, why.to_owned()))
}

async fn in_cluster(cluster: (&Client, &Config), ledger: &Ledger, running: &[&Log]) -> Result<(String, Value)> {
    let (client, _) = cluster;
    let comparison = Comparison::of(client, ledger).await?;
    let found = Enforcement::find(cluster, &Subject::pick(comparison.latest.clone(), ledger), Duration::ZERO).await;
    let refuses_reads = found.of(&[Layer::AuthorizationWebhook]) == Coverage::Everywhere;
    let revocation = match (found.of(&[Layer::Policy]), some_of(&comparison.unlisted)) {
        (Coverage::Everywhere, None) if refuses_reads => {
            ("enforced", "a revoked node can change nothing, and its certificate can read nothing".to_owned())
        }
        (Coverage::Everywhere, None) => {
            ("enforced", "a revoked node can change nothing, and --evict ends its reads of Secrets".to_owned())
        }
        (Coverage::Everywhere, Some(names)) => ("off", format!("the admission policy does not list {names}")),
        (coverage, _) => (coverage.state(), format!("the admission policy is {}", coverage.describe())),
    };
    let renewals = match found.of_renewals() {
        _ if running.is_empty() => ("off", "no replica is running".to_owned()),
        _ if running.iter().any(|log| log.replica.is_observing) => ("off", "the server only observes".to_owned()),
        _ if !renewals::has_fingerprints(client).await? => {
            ("off", "before Kubernetes 1.32, the API server does not say which certificate asks".to_owned())
        }
        _ if !renewals::may_all_renew(client).await? => {
            ("enforced", "no binding lets every node renew by itself".to_owned())
        }
        Coverage::Everywhere => ("enforced", "a webhook keeps nodes on record from using the stock binding".to_owned()),
        coverage => (
            coverage.state(),
            format!("the stock binding approves renewals where no webhook is asked; they are {}", coverage.describe()),
        ),
    };

    let now = ledger.now();
    let reused = ledger.select(|state| !refuses_reads && state.is_reused(now))?;
    let exposed: Vec<String> = reused.iter().map(|record| record.name().to_owned()).collect();
    let (text, mut json) = checks([revocation, renewals]);
    let notes = [
        some_of(&comparison.without_record)
            .map(|names| format!("Revoked in the admission policy, but their records have been lost: {names}")),
        some_of(&exposed).map(|names| {
            format!("An earlier holder's certificate can still read the Secrets of these nodes' pods: {names}")
        }),
    ];
    let more = [
        ("apiServers", json!(found.api_servers)),
        ("exposedNames", json!(exposed)),
        ("revokedWithoutRecord", json!(comparison.without_record)),
    ];
    json.as_object_mut()
        .into_iter()
        .for_each(|fields| fields.extend(more.clone().map(|(key, value)| (key.to_owned(), value))));
    let parts: Vec<String> = [text, found.to_table()].into_iter().chain(notes.into_iter().flatten()).collect();
    Ok((parts.join("\n\n"), json))
}
