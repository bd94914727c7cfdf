//! `why` with no subject: the latest refusals, of every machine.

use anyhow::Result;
use serde_json::{Value, json};

use crate::cli::connection::Connection;
use crate::cli::output::Output;
use crate::cli::table::table;
use crate::cli::times::ago;
use crate::telemetry::decision_log::LogEntry;

/// How many are shown as text. JSON has them all.
const MOST_SHOWN: usize = 20;

pub async fn run(connection: &Connection, output: Output) -> Result<()> {
    let logs = connection.logs().await?;
    let all = logs.iter().flat_map(|(replica, log)| log.decisions.iter().map(move |decision| (replica, decision)));
    let mut refusals: Vec<_> = all.filter(|(_, decision)| decision.outcome != "allow").collect();
    // Verified machines come last, and so are shown, however many strangers have called since.
    refusals.sort_by_key(|(_, decision)| (!decision.machine.is_empty(), decision.at));
    let hidden = refusals.len().saturating_sub(MOST_SHOWN);
    let mut shown: Vec<&LogEntry> = refusals.iter().skip(hidden).map(|(_, decision)| *decision).collect();
    shown.sort_by_key(|decision| decision.at);
    refusals.sort_by_key(|(_, decision)| decision.at);

    let mut rows = vec![["WHEN", "MACHINE", "CALLER", "TIMES", "ANSWER", "CAUSE"].map(str::to_owned)];
    rows.extend(shown.into_iter().map(|it| {
        [
            ago(Some(it.at)),
            it.machine.clone(),
            it.caller.clone(),
            it.count.to_string(),
            answer(it),
            cause(it).to_owned(),
        ]
    }));
    let text = match (refusals.len(), hidden) {
        (0, _) if logs.iter().any(|(_, log)| log.is_of_a_running_replica()) => {
            "No request has been refused lately.".to_owned()
        }
        (0, _) => "No replica is keeping a log of its decisions, so none may be running.".to_owned(),
        (_, 0) => table(&rows),
        (_, more) => format!("{}\n\n`--output json` has {more} more.", table(&rows)),
    };
    output.print(text, &refusals.into_iter().map(|(replica, it)| to_json(replica, it)).collect());
    Ok(())
}

pub fn answer(decision: &LogEntry) -> String {
    format!("{} {}", decision.outcome, decision.reason).trim_end().to_owned()
}

/// The cause for the admin, or else what the caller was told.
pub fn cause(decision: &LogEntry) -> &str {
    if decision.cause.is_empty() { &decision.detail } else { &decision.cause }
}

pub fn to_json(replica: &str, decision: &LogEntry) -> Value {
    let mut object = json!(decision);
    if let Some(fields) = object.as_object_mut() {
        fields.insert("replica".to_owned(), json!(replica));
    }
    object
}
