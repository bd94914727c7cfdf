//! When each API server was started, which tells whether a watch that was opened earlier can still be open.
//!
//! An API server's Lease is no help with that, since it keeps its holder across a restart.

use std::collections::BTreeMap;

use anyhow::Result;
use futures::future::join_all;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::ListParams;
use kube::{Api, Client, Config, ResourceExt};

use super::api_servers::{self, ApiServer};
use super::calls::{CallError, call, list_matching};
use super::clamped::Clamped;

/// An API server renews its Lease every ten seconds. One that has not done so for this long has stopped.
const SILENCE: SignedDuration = SignedDuration::from_mins(1);

/// Each API server's start, by its address or its node. `None` means that some cannot be seen from here.
///
/// `now` is by the cluster's clock.
pub async fn of_api_servers(
    client: &Client,
    config: &Config,
    now: Timestamp,
) -> Result<Option<BTreeMap<String, Timestamp>>> {
    let servers = api_servers::list(client, config).await?;
    let count = count_running(client, now).await?.max(servers.len());
    let mut found: BTreeMap<_, _> = join_all(servers.iter().map(from_metrics)).await.into_iter().flatten().collect();
    if found.len() < count {
        found = from_static_pods(client).await?;
    }
    Ok((found.len() >= count).then_some(found))
}

/// The Service can list fewer than this, as when every API server advertises a balancer's address.
async fn count_running(client: &Client, now: Timestamp) -> Result<usize, CallError> {
    let is_running = |lease: Lease| (now.duration_since(lease.spec?.renew_time?.0) < SILENCE).then_some(());
    let leases = Api::<Lease>::namespaced(client.clone(), "kube-system");
    let params = ListParams::default().labels("apiserver.kubernetes.io/identity=kube-apiserver");
    Ok(list_matching("list the API servers' Leases", &leases, params, is_running).await?.len())
}

async fn from_metrics(server: &ApiServer) -> Option<(String, Timestamp)> {
    let client = server.connect().await.ok()?;
    let request = hyper::Request::get("/metrics").body(Vec::new()).ok()?;
    let metrics = call("read its metrics", client.request_text(request)).await.ok()?;
    let seconds = metrics.lines().find_map(|line| line.strip_prefix("process_start_time_seconds "))?.parse().ok()?;
    let since_epoch = SignedDuration::try_from_secs_f64(seconds).ok()?;
    Some((server.address.clone(), Timestamp::from_duration(since_epoch).ok()?))
}

/// What the kubelets report. A container that is not running counts as one that was never restarted.
async fn from_static_pods(client: &Client) -> Result<BTreeMap<String, Timestamp>, CallError> {
    let start = |Clamped(pod): Clamped<Pod>| {
        pod.annotations().get("kubernetes.io/config.mirror")?;
        let container = pod.status?.container_statuses?.into_iter().find(|it| it.name == "kube-apiserver")?;
        let started_at = container.state.and_then(|state| state.running?.started_at);
        Some((pod.spec?.node_name?, started_at.map_or(Timestamp::UNIX_EPOCH, |time| time.0)))
    };
    // Any kubelet can make a mirror pod, but it cannot give its Node these labels.
    let api = Api::<Clamped<Node>>::all(client.clone());
    let mut nodes = Vec::new();
    for role in ["control-plane", "api-server"] {
        let params = ListParams::default().labels(&format!("node-role.kubernetes.io/{role}"));
        nodes.extend(list_matching("list the control-plane Nodes", &api, params, |node| Some(node.name_any())).await?);
    }
    let pods = Api::namespaced(client.clone(), "kube-system");
    let mut found = BTreeMap::new();
    for node in nodes {
        let params = ListParams::default().fields(&format!("spec.nodeName={node}"));
        found.extend(list_matching("list a control-plane node's pods", &pods, params, start).await?);
    }
    Ok(found)
}
