//! Finds everything that uses the cluster's CAs, as far as it can be seen.

use std::collections::BTreeMap;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::SignedDuration;
use k8s_openapi::api::core::v1::{ConfigMap, Node};
use kube::api::PartialObjectMeta;
use kube::{Api, Client, Config, ResourceExt};
use serde::Serialize;

use crate::cli::connection::Connection;
use crate::kube::{Clamped, call, list_in_pages};
use crate::ledger::Nodes;
use crate::machine::CONTROL_PLANE_LABELS;
use crate::pki::{self, CaUse, Certificate};
use crate::telemetry::decision_log::Log;

/// A node whose kubelet has been silent for this long counts as switched off.
const SILENCE: SignedDuration = SignedDuration::from_mins(5);

#[derive(Serialize)]
pub struct User {
    pub name: String,
    pub kind: Kind,
    #[serde(flatten)]
    pub cas: CaUse,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    /// Anything that the admin changes, other than a kubelet.
    ControlPlane,
    ControlPlaneNode,
    Node,
    StoppedNode,
}

/// `logs` are those of the running replicas.
pub async fn all(connection: &Connection, logs: &[(String, Log)]) -> Result<Vec<User>> {
    let mut parts = BTreeMap::new();
    for (name, log) in logs {
        parts.insert(format!("replica {name}"), log.replica.cas.own.clone());
        // A replica may be unable to reach another host's API server.
        for (address, cas) in &log.replica.cas.api_servers {
            let known: &mut CaUse = parts.entry(format!("API server {address}")).or_default();
            if known.is_unknown() {
                known.clone_from(cas);
            }
        }
    }
    if let Some((client, config)) = connection.cluster() {
        parts.extend(of_pods(client).await?.map(|cas| ("new pods".to_owned(), cas)));
        parts.insert("your kubeconfig".to_owned(), of_kubeconfig(config));
    }
    // A kubeconfig may lead through a proxy that has a CA of its own.
    let is_ours = |id: &String| logs.iter().any(|(_, log)| log.replica.cas.bundle.contains_key(id));
    parts.retain(|name, cas| name != "your kubeconfig" || cas.trusts.iter().any(is_ours));
    let parts = parts.into_iter().map(|(name, cas)| User { name, kind: Kind::ControlPlane, cas });
    Ok(parts.chain(nodes(connection).await?).collect())
}

async fn of_pods(client: &Client) -> Result<Option<CaUse>> {
    let maps = Api::<ConfigMap>::namespaced(client.clone(), "kube-system");
    let map = call("get the pods' CAs", maps.get_opt("kube-root-ca.crt")).await?;
    let cas = map.and_then(|map| pki::certificates(map.data?.get("ca.crt")?).ok());
    Ok(cas.map(|cas| CaUse { trusts: pki::ca_ids(&cas), ..CaUse::default() }))
}

fn of_kubeconfig(config: &Config) -> CaUse {
    let cas: Vec<Certificate> = config.root_cert.iter().flatten().cloned().map(Certificate::from).collect();
    let inline = config.auth_info.client_certificate_data.as_ref().and_then(|data| BASE64_STANDARD.decode(data).ok());
    let pem = inline.or_else(|| std::fs::read(config.auth_info.client_certificate.as_ref()?).ok());
    let chain = pem.and_then(|pem| pki::certificates(pem).ok()).unwrap_or_default();
    CaUse { trusts: pki::ca_ids(&cas), issuers: pki::issuer_id(&chain, &cas).into_iter().collect() }
}

/// Each Node, and each record whose machine may come back. Those that are revoked or gone are left out.
async fn nodes(connection: &Connection) -> Result<Vec<User>> {
    let mut all: BTreeMap<String, User> = BTreeMap::new();
    let mut heartbeats = None;
    if let Some(client) = &connection.client {
        let user = |Clamped(node): Clamped<PartialObjectMeta<Node>>| {
            let is_control_plane = CONTROL_PLANE_LABELS.iter().any(|label| node.labels().contains_key(*label));
            let kind = if is_control_plane { Kind::ControlPlaneNode } else { Kind::Node };
            Some((node.name_any(), User { name: node.name_any(), kind, cas: CaUse::default() }))
        };
        all.extend(list_in_pages("list Nodes", &Api::all(client.clone()), user).await?);
        heartbeats = Some(Nodes::new(client).lease_renewals().await?);
    }
    let now = connection.ledger.now();
    let is_silent = |name: &str| {
        heartbeats.as_ref().is_some_and(|all| all.get(name).is_none_or(|at| now.duration_since(*at) > SILENCE))
    };
    let new = |name: &str| User { name: name.to_owned(), kind: Kind::Node, cas: CaUse::default() };
    for record in connection.ledger.snapshot()?.iter() {
        let record = record?;
        let name = record.name();
        match record.state().active_owner() {
            Some(owner) => all.entry(name.to_owned()).or_insert_with(|| new(name)).cas.clone_from(&owner.details().cas),
            // A Node that still reports under a dead machine's name is another machine's.
            None if record.state().revocation().is_some() || is_silent(name) => drop(all.remove(name)),
            None => {}
        }
    }
    for name in connection.ledger.unreadable() {
        all.entry(name.clone()).or_insert_with(|| new(&name));
    }
    for user in all.values_mut().filter(|user| is_silent(&user.name)) {
        if user.kind == Kind::Node {
            user.kind = Kind::StoppedNode;
        } else {
            // It has no replica and no API server to speak for it.
            *user =
                User { name: format!("{} (switched off)", user.name), kind: Kind::ControlPlane, cas: CaUse::default() };
        }
    }
    Ok(all.into_values().collect())
}
