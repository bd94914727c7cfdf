//! `why SUBJECT`: what became of one machine's attempts to join, even if it is gone by now.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::net::IpAddr;
use std::str::FromStr;

use anyhow::Result;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use super::present;
use crate::cli::connection::Connection;
use crate::cli::nodes::identify::{instance_of, is_id_of, is_of_owner};
use crate::cli::output::Output;
use crate::cli::table::table;
use crate::issuer::Csr;
use crate::kube::call;
use crate::kube::csr::{self, Request};
use crate::ledger::NodeJoin;
use crate::telemetry::decision_log::{KUBELET_FAILED, Log, LogEntry};
use crate::text::printable;
use crate::wire::NodeName;

/// Many nodes can share an address, and the table has them all.
const MOST_STATES: usize = 3;

/// What the admin asks about. An address or a name is spelled as the logs have it.
#[derive(Clone)]
pub struct SearchTerm(String);

impl FromStr for SearchTerm {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        let text = text.parse().map_or(text.to_owned(), |address: IpAddr| address.to_canonical().to_string());
        Ok(Self(NodeName::in_any_case(&text).map_or(text, |name| name.to_string())))
    }
}

impl SearchTerm {
    pub fn covers(&self, decision: &LogEntry) -> bool {
        let instance = instance_of(&self.0);
        is_id_of(instance, &decision.machine)
            || decision.names.iter().chain([&decision.node]).any(|name| name == instance)
            || decision.caller == self.0
            || decision.request_ids.contains(&self.0)
    }
}

pub async fn run(connection: &Connection, asked: &SearchTerm, output: Output) -> Result<()> {
    let subject = &asked.0;
    let ledger = &connection.ledger;
    let logs = connection.logs().await?;
    let all = logs.iter().flat_map(|(replica, log)| log.decisions.iter().map(move |decision| (replica, decision)));
    let mut decisions: Vec<_> = all.filter(|(_, decision)| asked.covers(decision)).collect();
    decisions.sort_by_key(|(_, decision)| decision.at);

    let mut at_address = Vec::new();
    if let Ok(address) = subject.parse() {
        at_address = ledger.names_at(address)?;
        // An adopted node has never called us, so only its Node shows its address.
        if let Some(nodes) = ledger.nodes().filter(|_| at_address.is_empty() && decisions.is_empty()) {
            at_address = nodes.showing(subject).await?;
        }
    }
    let mut names: BTreeSet<&str> =
        decisions.iter().map(|(_, decision)| decision.node.as_str()).chain([subject.as_str()]).collect();
    names.extend(at_address.iter().map(String::as_str));
    let records = ledger.snapshot()?.filter(|record| {
        let source = record.state().details().and_then(|details| details.source_address);
        names.contains(record.name())
            || is_of_owner(subject, record.state())
            || record.state().machine_keys().iter().any(|key| is_id_of(subject, key))
            || source.is_some_and(|address| address.to_string() == *subject)
    })?;
    let records = records.unpack()?;
    names.extend(records.iter().map(|record| record.name()));
    let mut requests: Vec<[String; 3]> = Vec::new();
    if let Some(client) = &connection.client {
        let all = call("list CSRs", Api::<Request>::all(client.clone()).list(&ListParams::default())).await?;
        requests.extend(all.iter().filter(|request| is_from(request, &names, &records)).map(describe_request));
    }

    let latest = decisions.last().map(|(_, decision)| *decision);
    let (mut nodes, mut opening) = (Vec::new(), Vec::new());
    for record in &records {
        opening.extend(present::describe(record, ledger.now()));
        let kubelet = match ledger.nodes() {
            Some(nodes) => {
                let heartbeat = nodes.heartbeat(record.name()).await?;
                let failure = latest.filter(|it| it.reason == KUBELET_FAILED && it.node == record.name());
                if failure.is_some_and(|it| heartbeat > Some(it.at)) {
                    opening.push(format!("The kubelet of {} has reported since it failed.", record.name()));
                }
                heartbeat.map_or_else(|| "has not reported".to_owned(), |at| format!("reported at {at}"))
            }
            None => String::new(),
        };
        let token = record.state().token().map(|token| {
            format!("{}, until {}", if token.key_sha256.is_some() { "used" } else { "not used yet" }, token.expires_at)
        });
        nodes.push([
            record.name().to_owned(),
            record.state().summary(ledger.now()).to_owned(),
            record.state().machine().unwrap_or_default().to_owned(),
            token.unwrap_or_default(),
            kubelet,
        ]);
    }

    opening.truncate(MOST_STATES);
    if latest.is_some() || opening.is_empty() {
        opening.push(answer(subject, latest, &logs, !records.is_empty()));
    }
    let answer = opening.iter().map(|sentence| printable(sentence)).collect::<Vec<_>>().join(" ");
    let row = |(replica, it): &(&String, &LogEntry)| {
        [
            format!("{:.0}", it.at),
            (*replica).clone(),
            it.caller.clone(),
            it.count.to_string(),
            format!("{} {}", it.outcome, it.reason),
            it.cause.clone(),
        ]
    };
    let replicas: Vec<_> = logs
        .iter()
        .map(|(name, log)| [name.clone(), format!("{:.0}", log.complete_since), format!("{:.0}", log.updated_at)])
        .collect();
    let sections = [
        section(["AT", "REPLICA", "CALLER", "TIMES", "ANSWER", "CAUSE"], decisions.iter().map(row).collect()),
        section(["RECORD", "STATE", "MACHINE", "TOKEN", "KUBELET"], nodes),
        section(["CSR", "STATE", "MESSAGE"], requests),
        section(["REPLICA", "COMPLETE SINCE", "UPDATED"], replicas),
    ];
    let [decisions, records, csrs, replicas] = sections.each_ref().map(|(_, json)| json);
    let text: Vec<&str> =
        [answer.as_str()].into_iter().chain(sections.iter().filter_map(|(text, _)| text.as_deref())).collect();
    output.print(
        text.join("\n\n"),
        &json!({ "answer": answer, "decisions": decisions, "records": records, "csrs": csrs, "replicas": replicas }),
    );
    Ok(())
}

fn answer(subject: &str, latest: Option<&LogEntry>, logs: &[(String, Log)], is_on_record: bool) -> String {
    let since =
        logs.iter().map(|(_, log)| log).filter(|log| log.is_of_a_running_replica()).map(|log| log.complete_since).max();
    let could_be_a_name =
        subject.parse::<NodeName>().is_ok() && !subject.starts_with("i-") && subject.parse::<IpAddr>().is_err();
    let unnamed = logs.iter().flat_map(|(_, log)| log.decisions.iter().rev());
    let unnamed = unnamed.filter(|it| {
        !it.machine.is_empty()
            && it.node.is_empty()
            && it.names.iter().all(|name| it.machine.ends_with(name) && name.starts_with("i-"))
    });
    let unnamed: Vec<&str> = unnamed.map(|it| it.machine.as_str()).take(3).collect();
    match (latest, since) {
        (Some(it), _) if it.outcome == "allow" => {
            format!("It was admitted as {} by the rule {}, at {:.0}.", it.node, it.rule, it.at)
        }
        (Some(it), _) if it.reason == KUBELET_FAILED => {
            format!("It has joined as {}, but reported at {:.0} that {}", it.node, it.at, it.cause)
        }
        (Some(it), _) => format!("Its latest attempt, at {:.0}, got {}: {}", it.at, it.reason, it.detail),
        (None, _) if subject.len() == 16 && hex::decode(subject).is_ok() => {
            "That request ID is not kept: only a machine's latest few are. Ask by instance or address, or search the servers' logs.".to_owned()
        }
        (None, None) => {
            "No replica is keeping a log of its decisions, so none may be running. Try `node-authorizer doctor`."
                .to_owned()
        }
        (None, Some(since)) if is_on_record => {
            format!("It has joined before, and has not asked again since {since:.0}.")
        }
        // A machine that its proof alone rules out is refused before its cloud is asked for its name.
        (None, Some(since)) if could_be_a_name && !unnamed.is_empty() => format!(
            "No request since {since:.0} is known by that name. But some machines were refused before their names were \
             known, such as {}. Ask by its instance ID or address.",
            unnamed.join(", ")
        ),
        (None, Some(since)) => format!(
            "It never reached us with a valid proof: no replica has had such a request since {since:.0}. A machine whose proof was not \
             verified is known by its address only. On the machine, `node-join check` tests the route."
        ),
    }
}

/// Returns the rows as a table, unless there are none, and as JSON.
fn section<const N: usize>(heads: [&str; N], rows: Vec<[String; N]>) -> (Option<String>, Value) {
    let key = |head: &str| head.to_lowercase().replace(" since", "Since");
    let json = rows
        .iter()
        .map(|row| heads.iter().zip(row).map(|(head, cell)| (key(head), cell.as_str())).collect::<Value>())
        .collect();
    ((!rows.is_empty()).then(|| table(&[vec![heads.map(str::to_owned)], rows].concat())), json)
}

/// Whether the CSR was filed by the node or by one of its tokens, or asks for its name.
fn is_from(request: &Request, names: &BTreeSet<&str>, records: &[std::sync::Arc<NodeJoin>]) -> bool {
    let user = csr::user(request);
    let mut tokens =
        records.iter().flat_map(|record| record.state().token().into_iter().chain(record.state().ended_tokens()));
    user.strip_prefix("system:node:").is_some_and(|node| names.contains(node))
        || tokens.any(|token| csr::token_id(user) == Some(&token.id))
        || Csr::parse(&request.spec.request.0)
            .is_ok_and(|csr| csr.kubelet_client().is_some_and(|node| names.contains(node)))
}

fn describe_request(request: &Request) -> [String; 3] {
    let status = request.status.clone().unwrap_or_default();
    let condition = status.conditions.and_then(|mut conditions| conditions.pop()).unwrap_or_default();
    let state = if status.certificate.is_some() {
        "Issued"
    } else if condition.type_.is_empty() {
        "Pending"
    } else {
        &condition.type_
    };
    [request.name_any(), state.to_owned(), condition.message.clone().unwrap_or_default()]
}
