//! `nodes list` and `nodes show`.

use std::collections::HashMap;

use anyhow::{Context, Result};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use super::session::Session;
use crate::cli::output::table;
use crate::kube::call;
use crate::ledger::NodeJoin;
use crate::wire::NodeName;

pub async fn list(session: &Session) -> Result<()> {
    let mut heartbeats = HashMap::new();
    if let Some(leases) = leases(session) {
        let all = call("list Leases", leases.list(&ListParams::default())).await?;
        heartbeats.extend(all.iter().filter_map(|lease| Some((lease.name_any(), renewed_at(lease)?))));
    }
    let mut records = session.ledger.select(|_| true).await?;
    records.sort_by(|a, b| a.name().cmp(b.name()));
    let mut rows = vec![["NAME", "STATE", "MACHINE", "RULE", "LAST JOIN", "HEARTBEAT"].map(str::to_owned)];
    let mut items = Vec::new();
    for record in &records {
        let state = record.state();
        let heartbeat = heartbeats.get(record.name()).copied();
        let row = [
            record.name(),
            state.summary(Timestamp::now()),
            state.machine().unwrap_or_default(),
            state.details().map_or("", |details| &details.rule),
            &ago(state.last_join_at()),
            &ago(heartbeat),
        ];
        rows.push(row.map(str::to_owned));
        items.push(describe(record, heartbeat));
    }
    session.print(table(&rows), &items.into());
    session.check_all_readable()
}

pub async fn show(session: &Session, name: &NodeName) -> Result<()> {
    let record =
        session.ledger.get(name.as_str()).await?.with_context(|| format!("there is no record named {name}"))?;
    let description = describe(&record, heartbeat(session, name).await?);
    session.print(serde_saphyr::to_string(&description)?.trim_end(), &description);
    Ok(())
}

/// When the node's kubelet last renewed its Lease.
pub async fn heartbeat(session: &Session, name: &NodeName) -> Result<Option<Timestamp>> {
    let Some(leases) = leases(session) else { return Ok(None) };
    Ok(call("get a Lease", leases.get_opt(name.as_str())).await?.as_ref().and_then(renewed_at))
}

fn describe(record: &NodeJoin, heartbeat: Option<Timestamp>) -> Value {
    json!({ "name": record.name(), "state": record.state().summary(Timestamp::now()), "heartbeat": heartbeat, "record": record.stored_spec() })
}

fn ago(time: Option<Timestamp>) -> String {
    match time.map(|time| Timestamp::now().duration_since(time).as_secs().max(0)) {
        None => String::new(),
        Some(seconds @ ..120) => format!("{seconds}s ago"),
        Some(seconds @ ..7200) => format!("{}m ago", seconds / 60),
        Some(seconds @ ..172_800) => format!("{}h ago", seconds / 3600),
        Some(seconds) => format!("{}d ago", seconds / 86_400),
    }
}

fn leases(session: &Session) -> Option<Api<Lease>> {
    Some(Api::namespaced(session.client.clone()?, "kube-node-lease"))
}

fn renewed_at(lease: &Lease) -> Option<Timestamp> {
    Some(lease.spec.as_ref()?.renew_time.as_ref()?.0)
}
