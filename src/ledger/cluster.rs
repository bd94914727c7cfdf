//! Stores the ledger as NodeJoin objects, and keeps the index up to date by a watch.

use std::sync::atomic::{AtomicU32, Ordering};

use async_trait::async_trait;
use futures::StreamExt;
use jiff::Timestamp;
use kube::api::{ApiResource, DeleteParams, DynamicObject, ObjectMeta, PostParams, Preconditions};
use kube::{Api, Client};
use tokio_util::task::AbortOnDropHandle;

use super::approval_list::{ApprovalList, OBJECT_NAME};
use super::cache::Cache;
use super::index::Index;
use super::nodes::Nodes;
use super::object::NodeJoin;
use super::records::Ledger;
use super::store::{Store, StoreError};
use crate::kube::watch::{self, Event, Object};
use crate::kube::{self as api, call};
use crate::system::tasks::supervised;
use crate::telemetry::metrics::METRICS;

/// How many probes in a row may fail while this replica stays ready. One slow answer must not take every replica out of
/// its balancer.
const MOST_FAILED_PROBES: u32 = 2;

/// Helm installs no new resource definition in an upgrade.
const INSTALL_DEFINITIONS: &str = "run `kubectl apply -f charts/node-authorizer/crds/`";

struct ClusterStore {
    api: Api<NodeJoin>,
    /// Used for reads, so that an invalid record can be told apart from a failed call.
    untyped: Api<DynamicObject>,
    approvals: Api<ApprovalList>,
    /// How many probes in a row have failed.
    failed_probes: AtomicU32,
    _watch: AbortOnDropHandle<()>,
}

impl Ledger {
    /// Starts to follow the cluster's records. It is not ready until it has them all.
    pub fn in_cluster(client: &Client, deletes_stale_nodes: bool) -> Self {
        let cache = Cache::default();
        let watch = tokio::spawn(supervised("follows the ledger", follow(client.clone(), cache.clone())));
        let store = ClusterStore {
            api: Api::all(client.clone()),
            untyped: Api::all_with(client.clone(), &ApiResource::erase::<NodeJoin>(&())),
            approvals: Api::all(client.clone()),
            failed_probes: AtomicU32::new(0),
            _watch: AbortOnDropHandle::new(watch),
        };
        Self { nodes: Some(Nodes::new(client)), deletes_stale_nodes, ..Self::new(store, cache) }
    }
}

#[async_trait]
impl Store for ClusterStore {
    async fn get(&self, name: &str) -> Result<Option<Object<NodeJoin>>, StoreError> {
        let object = call("get a NodeJoin", self.untyped.get_opt(name)).await?;
        Ok(object.map(|object| watch::decode(serde_json::to_value(object).unwrap_or_default())))
    }

    async fn put(&self, record: NodeJoin) -> Result<NodeJoin, StoreError> {
        let params = PostParams::default();
        if record.metadata.resource_version.is_none() {
            return Ok(call("create a NodeJoin", self.api.create(&params, &record)).await?);
        }
        match call("update a NodeJoin", self.api.replace(record.name(), &params, &record)).await {
            Err(error) if error.is_not_found() => Err(StoreError::Conflict),
            written => Ok(written?),
        }
    }

    async fn delete(&self, record: &NodeJoin) -> Result<(), StoreError> {
        let ObjectMeta { uid, resource_version, .. } = record.metadata.clone();
        let params = DeleteParams::default().preconditions(Preconditions { uid, resource_version });
        match call("delete a NodeJoin", self.api.delete(record.name(), &params)).await {
            Err(error) if !error.is_not_found() => Err(error.into()),
            _ => Ok(()),
        }
    }

    async fn get_approvals(&self) -> Result<Option<ApprovalList>, StoreError> {
        Ok(call("get the ApprovalList", self.approvals.get_opt(OBJECT_NAME)).await?)
    }

    async fn put_approvals(&self, list: ApprovalList) -> Result<(), StoreError> {
        let params = PostParams::default();
        let written = match list.metadata.resource_version {
            Some(_) => call("update the ApprovalList", self.approvals.replace(OBJECT_NAME, &params, &list)).await,
            None => call("create the ApprovalList", self.approvals.create(&params, &list)).await,
        };
        match written {
            Err(error) if error.is_not_found() => {
                Err(StoreError::Unavailable(format!("{error}; {INSTALL_DEFINITIONS}")))
            }
            written => Ok(written.map(drop)?),
        }
    }

    /// Probes by reading a record that does not exist. While etcd is frozen, a watch stays open and silent, but a read
    /// hangs.
    async fn probe(&self) -> Option<Timestamp> {
        let path = format!("{}/node-authorizer-probe", self.api.resource_url());
        let answer = api::probe(&self.api.clone().into_client(), &path).await;
        if answer.as_ref().is_some_and(|answer| answer.works) {
            self.failed_probes.store(0, Ordering::Relaxed);
        } else if self.failed_probes.fetch_add(1, Ordering::Relaxed) == MOST_FAILED_PROBES {
            tracing::error!("the API server does not answer reads, so this replica is not ready; check etcd");
        }
        answer?.time
    }

    fn health(&self) -> Result<(), StoreError> {
        if self.failed_probes.load(Ordering::Relaxed) > MOST_FAILED_PROBES {
            return Err(StoreError::Unavailable("the API server does not answer reads".to_owned()));
        }
        Ok(())
    }
}

async fn follow(client: Client, cache: Cache) {
    let mut events = std::pin::pin!(watch::follow::<NodeJoin>(&client, None, METRICS.watch_broken("nodejoins")));
    let mut list = Index::default();
    while let Some(event) = events.next().await {
        match event {
            Event::ListStarted => list = Index::default(),
            Event::Listed(object) => cache.add_to_list(&mut list, object),
            Event::ListFinished => {
                tracing::info!(records = list.all().count(), "the ledger is in step with the cluster");
                cache.replace(std::mem::take(&mut list));
            }
            Event::Changed(object) => cache.set(object),
            Event::Deleted(object) => cache.remove(object.as_ref().map_or_else(|it| it.name.as_str(), NodeJoin::name)),
            Event::Broken(failure) => {
                let cause = if failure.is_not_found {
                    format!("the NodeJoin resource is not defined; {INSTALL_DEFINITIONS}")
                } else {
                    format!("cannot list or watch NodeJoin objects: {}", failure.cause)
                };
                if cache.fail(&cause) {
                    tracing::warn!(cause, "the ledger is unavailable, so joins are told to retry");
                }
            }
        }
    }
}
