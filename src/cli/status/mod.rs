//! `status`: the whole installation on one screen.

mod enforcement;
mod fleet;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::connection::Target;
use super::output::Output;
use super::table::table;
use super::times::{ago, parse_span};
use crate::kube::clocks::NOTICEABLE;
use crate::telemetry::decision_log::{Log, LogEntry};
use crate::telemetry::replica_status::merged_notices;
use crate::text::printable;

/// Refusals, and replicas that have stopped, are shown for this long.
const RECENT: SignedDuration = SignedDuration::from_hours(1);

#[derive(clap::Args)]
pub struct Options {
    /// How soon a certificate must expire to be listed
    #[arg(long, value_name = "DURATION", default_value = "7d", value_parser = parse_span)]
    expires_within: Duration,

    #[command(flatten)]
    target: Target,

    #[command(flatten)]
    output: Output,
}

/// A part of the screen, as text and as JSON.
type Section = (String, Value);

pub async fn run(options: Options) -> Result<()> {
    let connection = options.target.connect().await?;
    let logs = connection.logs().await?;
    let running: Vec<&Log> = logs.iter().map(|(_, log)| log).filter(|log| log.is_of_a_running_replica()).collect();
    let records = connection.ledger.snapshot()?;
    let now = connection.ledger.now();
    let sections = [
        ("replicas", replicas(&logs)),
        ("mode", mode(&running)),
        ("checks", enforcement::section(&connection, &running).await),
        ("nodes", fleet::by_rule(&records, &connection.ledger.unreadable(), now)?),
        ("unrecorded", fleet::unrecorded(&connection.ledger).await),
        ("notices", notices(&running)),
        ("expiring", fleet::expiring(&records, &running, options.expires_within, now)?),
        ("refusals", refusals(&logs)),
    ];
    let texts: Vec<&str> = sections.iter().map(|(_, (text, _))| text.as_str()).filter(|it| !it.is_empty()).collect();
    let json = sections.iter().map(|(key, (_, json))| (*key, json.clone())).collect();
    options.output.print(texts.join("\n\n"), &json);
    Ok(())
}

fn is_recent(time: Timestamp) -> bool {
    Timestamp::now().duration_since(time) < RECENT
}

fn replicas(logs: &[(String, Log)]) -> Section {
    let mut rows = vec![["REPLICA", "STATE", "VERSION", "REPORTED", "PROBLEMS"].map(str::to_owned)];
    let mut items = Vec::new();
    for (name, log) in logs.iter().filter(|(_, log)| is_recent(log.updated_at)) {
        let mut problems = log.replica.problems.clone();
        if log.clock_skew_seconds.unsigned_abs() > NOTICEABLE.as_secs().unsigned_abs() {
            problems.push(format!("its clock is {} seconds from another", log.clock_skew_seconds.unsigned_abs()));
        }
        let state = match (log.has_stopped, log.is_of_a_running_replica()) {
            (true, _) => "stopped",
            (false, false) => "silent",
            (false, true) if log.replica.is_unready => "unready",
            (false, true) => "running",
        };
        let version = &log.replica.version;
        rows.push([name, state, version, &ago(Some(log.updated_at)), &problems.join("; ")].map(str::to_owned));
        items.push(json!({ "name": name, "state": state, "version": version, "reportedAt": log.updated_at, "problems": problems }));
    }
    (
        if items.is_empty() { "No replica is running, so no node can join.".to_owned() } else { table(&rows) },
        items.into(),
    )
}

fn mode(running: &[&Log]) -> Section {
    if running.iter().any(|log| log.replica.is_observing) {
        let text = "The server only observes. It refuses and changes nothing of running nodes, unless you revoke them.";
        return (text.to_owned(), json!("observe"));
    }
    (String::new(), json!((!running.is_empty()).then_some("enforce")))
}

fn notices(running: &[&Log]) -> Section {
    let notices = merged_notices(running.iter().map(|log| &log.replica));
    let mut lines = Vec::new();
    for group in notices.chunk_by(|a, b| a.kind == b.kind) {
        lines.extend(group.iter().map(|it| format!("{:9} {}", it.kind.as_str(), printable(&it.to_string()))));
        lines.extend(group.first().map(|it| format!("{:9} {}", "", it.kind.advice())));
    }
    (lines.join("\n"), json!(notices))
}

fn refusals(logs: &[(String, Log)]) -> Section {
    let mut by_reason: BTreeMap<(&str, &str), Vec<&LogEntry>> = BTreeMap::new();
    for it in logs.iter().flat_map(|(_, log)| &log.decisions).filter(|it| it.outcome != "allow" && is_recent(it.at)) {
        by_reason.entry((&it.outcome, &it.reason)).or_default().push(it);
    }
    let mut rows = vec![["REFUSAL IN THE LAST HOUR", "ANSWER", "CALLERS", "LATEST"].map(str::to_owned)];
    let mut items = Vec::new();
    for ((outcome, reason), decisions) in by_reason {
        let callers = decisions.iter().map(|it| (&it.caller, &it.machine)).collect::<BTreeSet<_>>().len();
        let latest = decisions.iter().map(|it| it.at).max();
        rows.push([reason.to_owned(), outcome.to_owned(), callers.to_string(), ago(latest)]);
        items.push(json!({ "reason": reason, "outcome": outcome, "callers": callers, "latestAt": latest }));
    }
    (
        if items.is_empty() { "The logs show no refusal in the last hour.".to_owned() } else { table(&rows) },
        items.into(),
    )
}
