//! `why --follow`: prints decisions as the replicas add them to their logs.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Result, bail};
use futures::StreamExt;
use futures::stream::LocalBoxStream;
use jiff::Timestamp;
use kube::ResourceExt;

use super::recent::{answer, cause, to_json};
use super::subject::SearchTerm;
use crate::cli::connection::{Connection, STANDALONE};
use crate::cli::output::{Output, warn};
use crate::cli::terminal::GAP;
use crate::kube::watch::{self, Event};
use crate::ledger::socket::{AdminSocket, LOG};
use crate::telemetry::decision_log::{DecisionLog, Log, LogEntry};
use crate::text::{printable, report};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub async fn run(connection: Connection, subject: Option<&SearchTerm>, output: Output) -> Result<()> {
    let latest_of = |log: &Log| log.decisions.iter().map(|decision| decision.at).max().unwrap_or_default();
    let mut seen: HashMap<String, Timestamp> =
        connection.logs().await?.into_iter().map(|(replica, log)| (replica, latest_of(&log))).collect();
    let mut updates = updates(connection)?;
    report("Waiting for decisions. Press Ctrl-C to stop.");
    let mut is_failing = false;
    while let Some(update) = updates.next().await {
        let (replica, log) = match update {
            Ok(update) => update,
            Err(cause) => {
                if !std::mem::replace(&mut is_failing, true) {
                    warn(format_args!("{cause}; trying again"));
                }
                continue;
            }
        };
        is_failing = false;
        let since = seen.get(&replica).copied().unwrap_or_default();
        if log.dropped_until.is_some_and(|at| at > since) {
            warn(format_args!("{replica} made decisions too fast to show them all; its audit log has the rest"));
        }
        let is_wanted = |it: &&LogEntry| it.at > since && subject.is_none_or(|subject| subject.covers(it));
        for decision in log.decisions.iter().filter(is_wanted) {
            // Stop once nothing reads the output, as after `| head`.
            if output.print_one_of_many(line(&replica, decision), &to_json(&replica, decision)).is_err() {
                return Ok(());
            }
        }
        seen.insert(replica, since.max(latest_of(&log)));
    }
    Ok(())
}

/// Each new version of a replica's log, or why the logs cannot be read at present.
fn updates(connection: Connection) -> Result<LocalBoxStream<'static, Result<(String, Log), String>>> {
    match (connection.client, connection.socket) {
        (Some(client), _) => {
            let read = async |event: Event<DecisionLog>| match event {
                Event::Listed(Ok(log)) | Event::Changed(Ok(log)) => Some(Ok((log.name_any(), log.spec))),
                Event::Broken(failure) => Some(Err(format!("cannot watch DecisionLogs: {}", failure.cause))),
                _ => None,
            };
            Ok(watch::follow(&client, None, Default::default()).filter_map(read).boxed_local())
        }
        (_, Some(socket)) => {
            let poll = async |socket: AdminSocket| {
                tokio::time::sleep(POLL_INTERVAL).await;
                let log = socket.call(LOG, &()).await.map_err(|error| format!("{error:#}"))?;
                Ok((STANDALONE.to_owned(), log))
            };
            Ok(futures::stream::repeat(socket).then(poll).boxed_local())
        }
        (None, None) => bail!("the server is not running"),
    }
}

fn line(replica: &str, decision: &LogEntry) -> String {
    let about = match decision.outcome.as_str() {
        "allow" => format!("as {} by the rule {}", decision.node, decision.rule),
        _ => cause(decision).to_owned(),
    };
    let at = format!("{:.0}", decision.at);
    let machine = if decision.machine.is_empty() { "-" } else { &decision.machine };
    [&at, replica, &decision.caller, machine, &answer(decision), &about].map(printable).join(GAP)
}
