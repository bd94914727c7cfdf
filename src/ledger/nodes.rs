//! Reads, cordons and deletes Node objects. They are never cached, because a stale "no such Node" would give a name away.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;
use kube::api::{DeleteParams, PartialObjectMeta, Patch, PatchParams, Preconditions};
use kube::{Api, Client, ResourceExt};

use super::state::NodeSummary;
use super::store::StoreError;
use crate::kube::{Clamped, call, list_in_pages};
use crate::machine::marks_control_plane;

#[derive(Clone)]
pub struct Nodes(Api<Clamped<Node>>);

impl Nodes {
    pub fn new(client: &Client) -> Self {
        Self(Api::all(client.clone()))
    }

    /// When a kubelet last reported, by its own clock.
    pub async fn heartbeat(&self, name: &str) -> Result<Option<Timestamp>, StoreError> {
        Ok(self.get(name).await?.as_ref().and_then(heartbeat))
    }

    pub(super) async fn lease_renewed_at(&self, name: &str) -> Result<Option<Timestamp>, StoreError> {
        Ok(call("get a Lease", self.leases().get_opt(name)).await?.and_then(renewed_at))
    }

    /// When each node's kubelet last renewed its Lease, by name.
    pub async fn lease_renewals(&self) -> Result<HashMap<String, Timestamp>, StoreError> {
        let renewal = |lease: Clamped<Lease>| Some((lease.name_any(), renewed_at(lease)?));
        Ok(list_in_pages("list Leases", &self.leases(), renewal).await?.into_iter().collect())
    }

    fn leases(&self) -> Api<Clamped<Lease>> {
        Api::namespaced(self.0.clone().into_client(), "kube-node-lease")
    }

    pub async fn get(&self, name: &str) -> Result<Option<Node>, StoreError> {
        Ok(call("get a Node", self.0.get_opt(name)).await?.map(|node| node.0))
    }

    /// It reads only the metadata, which is a small part of a Node.
    pub(super) async fn is_control_plane(&self, name: &str) -> Result<bool, StoreError> {
        let node = call("get a Node", self.metadata().get_opt(name)).await?;
        Ok(node.is_some_and(|node| marks_control_plane(node.labels())))
    }

    fn metadata(&self) -> Api<Clamped<PartialObjectMeta<Node>>> {
        Api::all(self.0.clone().into_client())
    }

    /// Lists every Node's name. It reads only their metadata.
    pub async fn names(&self) -> Result<Vec<String>, StoreError> {
        Ok(list_in_pages("list Nodes", &self.metadata(), |node| node.0.metadata.name).await?)
    }

    /// The labels of every Node, as far as `is_wanted` picks their keys.
    pub async fn labels(
        &self,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<HashMap<String, BTreeMap<String, String>>, StoreError> {
        let keep = |Clamped(node): Clamped<PartialObjectMeta<Node>>| {
            let labels = node.metadata.labels.into_iter().flatten().filter(|(key, _)| is_wanted(key));
            Some((node.metadata.name?, labels.collect()))
        };
        Ok(list_in_pages("list Nodes", &self.metadata(), keep).await?.into_iter().collect())
    }

    /// The Nodes that show this address. Their kubelets wrote it, so it proves nothing.
    pub async fn showing(&self, address: &str) -> Result<Vec<String>, StoreError> {
        let keep = |Clamped(node): Clamped<Node>| {
            node.metadata.name.filter(|_| {
                node.status.into_iter().flat_map(|it| it.addresses).flatten().any(|it| it.address == address)
            })
        };
        Ok(list_in_pages("list Nodes", &self.0, keep).await?)
    }

    /// Each Node's name and provider ID.
    pub async fn provider_ids(&self) -> Result<Vec<(String, String)>, StoreError> {
        Ok(list_in_pages("list Nodes", &self.0, |Clamped(node)| node.metadata.name.zip(node.spec?.provider_id)).await?)
    }

    /// Marks the Node as unschedulable. Returns false if there is none.
    pub async fn cordon(&self, name: &str) -> Result<bool, StoreError> {
        let patch = Patch::Merge(serde_json::json!({ "spec": { "unschedulable": true } }));
        match call("cordon a Node", self.0.patch(name, &PatchParams::default(), &patch)).await {
            Err(error) if error.is_not_found() => Ok(false),
            patched => Ok(patched.map(|_| true)?),
        }
    }

    /// Deletes the Node with this UID, and not a later one of the same name.
    pub async fn delete(&self, name: &str, uid: Option<String>) -> Result<(), StoreError> {
        let params = DeleteParams::default().preconditions(Preconditions { uid, resource_version: None });
        match call("delete a Node", self.0.delete(name, &params)).await {
            Err(error) if !error.is_not_found() => Err(error.into()),
            _ => Ok(()),
        }
    }
}

pub fn summarize(node: &Node) -> NodeSummary {
    let info = node.status.as_ref().and_then(|status| status.node_info.as_ref());
    NodeSummary {
        uid: node.uid(),
        created_at: node.creation_timestamp().map(|time| time.0),
        provider_id: node.spec.as_ref().and_then(|spec| spec.provider_id.clone()).filter(|id| !id.is_empty()),
        is_control_plane: marks_control_plane(node.labels()),
        has_had_kubelet: info.is_some_and(|info| !info.kubelet_version.is_empty()) || heartbeat(node).is_some(),
        heartbeat: heartbeat(node),
    }
}

fn renewed_at(Clamped(lease): Clamped<Lease>) -> Option<Timestamp> {
    Some(lease.spec?.renew_time?.0)
}

fn heartbeat(node: &Node) -> Option<Timestamp> {
    let ready = node.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == "Ready")?;
    // The node controller writes this condition itself for a Node that no kubelet has touched.
    let is_from_kubelet = ready.reason.as_deref() != Some("NodeStatusNeverUpdated");
    ready.last_heartbeat_time.as_ref().filter(|_| is_from_kubelet).map(|time| time.0)
}
