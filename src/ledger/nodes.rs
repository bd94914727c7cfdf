//! What a Node object can tell us. It is always read afresh: a stale "no such Node" would give a name away.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;
use kube::api::{DeleteParams, ListParams, Preconditions};
use kube::{Api, Client, ResourceExt};

use super::{Record, StoreError};
use crate::kube::call;
use crate::wire::ProviderId;

const CONTROL_PLANE_LABELS: [&str; 2] = ["node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master"];

/// A kubelet renews its Lease every ten seconds. The rest allows for its clock.
const LIVE_LEASE: SignedDuration = SignedDuration::from_mins(2);

/// What the cluster shows of a node, whatever its cloud says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeState {
    ControlPlane,
    /// Something renews its Lease.
    Running,
    /// It has a Node, and no kubelet.
    Silent,
    Deleted,
    /// Its Node or Lease could not be read, so it may be any of those.
    Unreadable,
    /// There is no cluster to ask.
    Unknown,
}

#[derive(Clone)]
pub struct Nodes(Api<Node>);

impl Nodes {
    pub fn new(client: &Client) -> Self {
        Self(Api::all(client.clone()))
    }

    /// When a kubelet last reported, by its own clock.
    pub async fn heartbeat(&self, name: &str) -> Result<Option<Timestamp>, StoreError> {
        Ok(self.get(name).await?.as_ref().and_then(heartbeat))
    }

    pub async fn get(&self, name: &str) -> Result<Option<Node>, StoreError> {
        Ok(call("get a Node", self.0.get_opt(name)).await?)
    }

    pub(super) async fn state(&self, name: &str) -> Result<NodeState, StoreError> {
        let node = self.get(name).await?;
        if node.as_ref().is_some_and(is_control_plane) {
            return Ok(NodeState::ControlPlane);
        }
        let leases: Api<Lease> = Api::namespaced(self.0.clone().into_client(), "kube-node-lease");
        let renewed_at = call("get a Lease", leases.get_opt(name)).await?.and_then(|lease| lease.spec?.renew_time);
        Ok(match (renewed_at, node) {
            (Some(at), _) if Timestamp::now().duration_since(at.0) < LIVE_LEASE => NodeState::Running,
            (_, Some(_)) => NodeState::Silent,
            (_, None) => NodeState::Deleted,
        })
    }

    /// Every Node's name. It goes by pages of metadata, so that no whole Node is held.
    pub async fn names(&self) -> Result<Vec<String>, StoreError> {
        let (mut names, mut params) = (Vec::new(), ListParams::default().limit(100));
        loop {
            let page = call("list Nodes", self.0.list_metadata(&params)).await?;
            names.extend(page.items.iter().map(ResourceExt::name_any));
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(names);
            }
        }
    }

    /// Deletes this very Node, and not a later one of its name.
    pub(super) async fn delete(&self, node: &Node) -> Result<(), StoreError> {
        let params = DeleteParams::default().preconditions(Preconditions { uid: node.uid(), resource_version: None });
        match call("delete a Node", self.0.delete(&node.name_any(), &params)).await {
            Err(error) if !error.is_not_found() => Err(error.into()),
            _ => Ok(()),
        }
    }
}

/// Why this Node's name must not go to a newcomer with this provider ID.
pub fn objection(node: &Node, newcomer: &ProviderId) -> Option<&'static str> {
    let info = node.status.as_ref().and_then(|status| status.node_info.as_ref());
    if info.is_some_and(|info| !info.kubelet_version.is_empty()) || heartbeat(node).is_some() {
        Some("a Node of that name has had a kubelet, and did not join through us")
    } else if is_control_plane(node) {
        Some("a Node of that name is labelled as part of the control plane")
    } else if provider_id(node) != Some(newcomer.as_str()) {
        Some("a Node of that name exists, without this machine's provider ID")
    } else {
        None
    }
}

/// Whether the Node is that of the record's owner. A record outlives its machine, and meanwhile a control-plane node
/// can come to have the name. A kubelet writes its own provider ID, so this can save a Node but never proves one ours.
pub fn is_left_by(node: &Node, record: &Record) -> bool {
    let had_owner = !record.machine.is_empty() || record.gone_at.is_some();
    let is_later = node.creation_timestamp().zip(record.gone_at).is_some_and(|(created, gone)| created.0 > gone);
    had_owner
        && !is_control_plane(node)
        && match provider_id(node) {
            Some(id) if !record.provider_id.is_empty() => id == record.provider_id,
            _ => !is_later,
        }
}

pub fn is_control_plane(node: &Node) -> bool {
    CONTROL_PLANE_LABELS.iter().any(|label| node.labels().contains_key(*label))
}

fn provider_id(node: &Node) -> Option<&str> {
    node.spec.as_ref()?.provider_id.as_deref().filter(|id| !id.is_empty())
}

fn heartbeat(node: &Node) -> Option<Timestamp> {
    let ready = node.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == "Ready")?;
    // The node controller writes this condition itself for a Node that no kubelet has touched.
    let is_from_kubelet = ready.reason.as_deref() != Some("NodeStatusNeverUpdated");
    ready.last_heartbeat_time.as_ref().filter(|_| is_from_kubelet).map(|time| time.0)
}
