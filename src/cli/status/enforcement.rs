//! Whether revocation and the checks on renewals are really in force. Both depend on the API server's own setup.

use anyhow::Result;
use kube::Client;
use serde_json::{Value, json};

use crate::cli::table::table;
use crate::controller::renewals;
use crate::server::is_webhook_asked;
use crate::telemetry::decision_log::Log;

/// `enforced`, `off` or `unknown`, and the reason.
type State = (&'static str, String);

pub async fn section(client: Option<&Client>, running: &[&Log]) -> (String, Value) {
    let both = |state: &'static str, why: &str| [(state, why.to_owned()), (state, why.to_owned())];
    let [revocation, renewals] = match client {
        _ if running.is_empty() => both("off", "no replica is running"),
        None => standalone(running),
        Some(client) => {
            in_cluster(client, running).await.unwrap_or_else(|error| both("unknown", &format!("{error:#}")))
        }
    };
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

async fn in_cluster(client: &Client, running: &[&Log]) -> Result<[State; 2]> {
    let is_asked = is_webhook_asked(client).await?;
    let called = running.iter().filter(|log| log.replica.webhook_is_called).count();
    let revocation = match (is_asked, running.len() - called) {
        (false, _) => {
            ("off", "this API server does not ask the webhook, so a revoked certificate still works".to_owned())
        }
        // Each API server calls the replica on its own host, and only one of them can be tried from here.
        (true, uncalled @ 1..) if running.len() > 1 => (
            "unknown",
            format!(
                "this API server asks the webhook, but {uncalled} of {} replicas report no call in 15 minutes",
                running.len()
            ),
        ),
        (true, _) => ("enforced", "the API server asks the webhook".to_owned()),
    };
    let renewals = if !renewals::has_fingerprints(client).await? {
        ("off", "before Kubernetes 1.32, the API server does not say which certificate asks")
    } else if !renewals::may_all_renew(client).await? {
        ("enforced", "no binding lets every node renew by itself")
    } else if is_asked {
        (revocation.0, "the webhook keeps nodes on record from using the stock binding")
    } else {
        ("off", "the stock binding approves every renewal, because the webhook is not asked")
    };
    Ok([revocation, (renewals.0, renewals.1.to_owned())])
}
