//! `nodes exposure`: what a node could reach, and whether it is safe to rotate those Secrets yet.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kube::{Client, Config};
use serde_json::{Value, json};

use super::contain::{cluster_time, exposure_of};
use super::picked::Picked;
use super::revoke_report::evict_command;
use super::session::Session;
use crate::cli::enforcement::{Coverage, Enforcement};
use crate::enforcement::probe::Subject;
use crate::kube::{pods, start_times};
use crate::ledger::{Eviction, Exposure};
use crate::telemetry::replica_status::Layer;
use crate::wire::NodeName;

pub async fn run(session: &Session, picked: &Picked) -> Result<()> {
    let is_one = picked.names.len() == 1;
    let (mut items, mut is_safe) = (Vec::new(), true);
    for name in picked.resolve(session).await? {
        let (text, json, is_own_safe) = of_node(session, &name).await?;
        items.push((if is_one { text } else { format!("Node: {name}\n{text}") }, json));
        is_safe &= is_own_safe;
    }
    session.output.print_each(is_one, "\n\n", items);
    ensure!(is_safe, "it is not safe to rotate them yet");
    Ok(())
}

/// Returns the text, the JSON, and whether it is safe to rotate.
async fn of_node(session: &Session, name: &NodeName) -> Result<(String, Value, bool)> {
    let cluster = session.cluster().context("this needs a cluster, and the config is standalone")?;
    let (client, config) = cluster;
    let record = session.ledger.get(name.as_str()).await?;
    let node = session.ledger.node(name.as_str()).await?;
    ensure!(record.is_some() || node.is_some(), "there is no record and no Node named {name}");
    let revocation = record.as_ref().and_then(|record| record.state().revocation());
    let mut exposure = record.as_ref().and_then(|record| record.state().exposure().cloned()).unwrap_or_default();
    exposure.add(exposure_of(client, &pods::on_node(client, name.as_str()).await?).await?);

    let evict = evict_command(name, node.is_some_and(|node| node.is_control_plane));
    let mut left = Vec::new();
    match revocation.map(|change| exposure.eviction.as_ref().filter(|eviction| eviction.at >= change.at)) {
        None => left.push(format!("Revoke the node, and remove its pods: {evict}")),
        Some(None) => left.push(format!("Remove its pods: {evict}")),
        Some(Some(eviction)) => left.extend(restarts_left(client, config, eviction).await?),
    }
    if revocation.is_some() {
        let found = Enforcement::find(cluster, &Subject::Revoked(name.to_string()), Duration::ZERO).await;
        let policy = found.of(&[Layer::Policy]);
        if policy != Coverage::Everywhere {
            left.push(format!(
                "Keep new pods off it. The admission policy is {}: node-authorizer doctor",
                policy.describe()
            ));
        }
    }

    let Exposure { pods, secrets, service_accounts, .. } = &exposure;
    let verdict = match left.as_slice() {
        [] => {
            "It is safe to rotate these Secrets now. Rotate also those that these service accounts may read.".to_owned()
        }
        steps => format!(
            "The node could still read a new value of these Secrets. Before you rotate them:\n  {}",
            steps.join("\n  ")
        ),
    };
    let sections = [section("Pods", pods), section("Secrets", secrets), section("Service accounts", service_accounts)];
    Ok((
        format!("{}\n\n{verdict}", sections.join("\n")),
        json!({
            "name": name, "pods": pods, "secrets": secrets, "serviceAccounts": service_accounts,
            "safeToRotate": left.is_empty(), "stepsLeft": left,
        }),
        left.is_empty(),
    ))
}

/// A watch is authorized only when it is opened, and lasts as long as its caller has asked. Only a restart ends it.
async fn restarts_left(client: &Client, config: &Config, eviction: &Eviction) -> Result<Vec<String>> {
    let Some(starts) = start_times::of_api_servers(client, config, cluster_time(client).await?).await? else {
        return Ok(vec![format!(
            "Make sure that every API server was restarted after {}. Some cannot be seen from here, so run this on a \
             control-plane node",
            eviction.at
        )]);
    };
    let earlier = starts.into_iter().filter(|(_, started_at)| *started_at <= eviction.at);
    Ok(earlier
        .map(|(host, _)| format!("End any watch that it has left open: restart the API server on {host}"))
        .collect())
}

fn section(title: &str, items: &BTreeSet<String>) -> String {
    let lines: String = items.iter().map(|item| format!("\n  {item}")).collect();
    format!("{title}:{}", if items.is_empty() { " none" } else { &lines })
}
