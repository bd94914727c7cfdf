//! The parts of `status` that come from the ledger: the nodes under each rule, and what expires soon.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::cli::output::some_of;
use crate::cli::table::table;
use crate::cli::times::until;
use crate::ledger::{Ledger, Snapshot};
use crate::telemetry::decision_log::Log;

/// How many expiring certificates are named.
const MOST_SHOWN: usize = 5;

/// A CA takes long to replace, so it is listed at least this long before it expires.
const CA_NOTICE: Duration = Duration::from_hours(24 * 60);

pub fn by_rule(records: &Snapshot, unreadable: &[String], now: Timestamp) -> Result<(String, Value)> {
    let mut counts: BTreeMap<String, BTreeMap<&str, usize>> = BTreeMap::new();
    let mut count = |rule: &str, state| *counts.entry(rule.to_owned()).or_default().entry(state).or_default() += 1;
    for record in records.iter() {
        let record = record?;
        count(record.state().details().map_or("", |details| &details.rule), record.state().summary(now));
    }
    unreadable.iter().for_each(|_| count("", "unreadable"));
    let mut rows = vec![["RULE", "NODES", "STATES"].map(str::to_owned)];
    let mut items = Vec::new();
    for (rule, states) in &counts {
        let total: usize = states.values().sum();
        let parts: Vec<String> = states.iter().map(|(state, count)| format!("{count} {state}")).collect();
        rows.push([rule.clone(), total.to_string(), parts.join(", ")]);
        items.push(json!({ "rule": rule, "total": total, "states": states }));
    }
    Ok((if items.is_empty() { "No node is on record.".to_owned() } else { table(&rows) }, items.into()))
}

/// The Nodes that have no owner on record.
pub async fn unrecorded(ledger: &Ledger) -> (String, Value) {
    let Some(nodes) = ledger.nodes() else { return (String::new(), json!([])) };
    let mut names = match nodes.names().await {
        Ok(names) => names,
        Err(error) => return (format!("Cannot tell which Nodes have no record: {error}"), Value::Null),
    };
    names.retain(|name| ledger.last_seen(name).is_ok_and(|it| it.is_none_or(|it| it.state().owner().is_none())));
    let describe = |some: String| {
        format!("Nodes that have no record ({}): {some}\nA rule with `adopt: true` puts them on record.", names.len())
    };
    (some_of(&names).map(describe).unwrap_or_default(), json!(names))
}

pub fn expiring(records: &Snapshot, running: &[&Log], within: Duration, now: Timestamp) -> Result<(String, Value)> {
    let is_within = |at: Timestamp, span: Duration| now.checked_add(span).is_ok_and(|limit| at <= limit);
    let mut own: BTreeMap<&str, Timestamp> = BTreeMap::new();
    for (name, &at) in running.iter().flat_map(|log| &log.replica.expiries) {
        let (what, span) = match name.as_str() {
            "server" => ("the server's certificate", within),
            "nodeup" => ("the certificate for nodeup", within),
            "signer" => ("the signing CA", within.max(CA_NOTICE)),
            _ => ("the CA bundle", within.max(CA_NOTICE)),
        };
        if is_within(at, span) {
            own.entry(what).and_modify(|first| *first = at.min(*first)).or_insert(at);
        }
    }
    let mut nodes: Vec<(Timestamp, String)> = Vec::new();
    for record in records.iter() {
        let record = record?;
        nodes.extend(record.state().expires_at().map(|at| (at, record.name().to_owned())));
    }
    nodes.sort();
    let next = nodes.first().map(|(at, name)| format!(" The first node to expire is {name}, {}.", until(Some(*at))));
    nodes.retain(|(at, _)| is_within(*at, within));

    let mut rows = vec![["EXPIRES SOON", "WHEN"].map(str::to_owned)];
    rows.extend(own.iter().map(|(what, at)| [(*what).to_owned(), until(Some(*at))]));
    rows.extend(nodes.iter().take(MOST_SHOWN).map(|(at, name)| [format!("node {name}"), until(Some(*at))]));
    let text = match nodes.len().saturating_sub(MOST_SHOWN) {
        _ if rows.len() == 1 => format!("Nothing expires soon.{}", next.unwrap_or_default()),
        0 => table(&rows),
        more => format!("{}\nand {more} more nodes, which `nodes list --expires-within` shows", table(&rows)),
    };
    let own = own.iter().map(|(what, at)| json!({ "kind": "server", "name": what, "expiresAt": at }));
    let nodes = nodes.iter().map(|(at, name)| json!({ "kind": "node", "name": name, "expiresAt": at }));
    Ok((text, own.chain(nodes).collect()))
}
