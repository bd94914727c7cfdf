//! Stores the ledger as NodeJoin objects. etcd keeps names unique. If a machine gets two records, the order in which
//! the watch delivers them decides which one stays.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use kube::api::{ApiResource, DeleteParams, DynamicObject, ObjectMeta, PostParams, Preconditions};
use kube::{Api, Client};

use super::approval_list::{ApprovalList, OBJECT_NAME};
use super::cache::LedgerCache;
use super::index::Index;
use super::object::NodeJoin;
use super::packed::PackedRecord;
use super::state::{Event, apply};
use super::store::{ATTEMPTS, Store, StoreError};
use crate::kube::watch;
use crate::kube::{self as api, call};
use crate::system::time::now_to_the_second;

const WATCH_TIMEOUT: Duration = Duration::from_secs(5);

/// How many probes in a row may fail while this replica stays ready. One slow answer must not take every replica out of
/// its balancer.
const MOST_FAILED_PROBES: u32 = 2;

pub struct ClusterStore {
    api: Api<NodeJoin>,
    /// Used for reads, so that an invalid record can be told apart from a failed call.
    untyped: Api<DynamicObject>,
    approvals: Api<ApprovalList>,
    cache: LedgerCache,
    /// How many probes in a row have failed.
    failed_probes: AtomicU32,
}

impl ClusterStore {
    pub fn new(client: &Client) -> Self {
        let untyped = Api::all_with(client.clone(), &ApiResource::erase::<NodeJoin>(&()));
        Self {
            api: Api::all(client.clone()),
            untyped,
            approvals: Api::all(client.clone()),
            cache: LedgerCache::start(client),
            failed_probes: AtomicU32::new(0),
        }
    }

    /// Withdraws this record and returns a conflict if an older record names the same machine.
    ///
    /// Once the watch has delivered the write that named the owner, it has delivered every earlier write too. Every
    /// reader checks, because the writer may have died just after its write.
    async fn check(&self, record: &NodeJoin) -> Result<(), StoreError> {
        let Some(machine) = record.state().machine().filter(|_| !record.is_settled()) else {
            return Ok(());
        };
        let ObjectMeta { uid, generation, .. } = &record.metadata;
        let delivered = self.cache.wait_for(|index| {
            index.of_name(record.name()).filter(|seen| seen.uid == *uid && seen.generation >= *generation)?;
            Some(index.of_machine(machine).is_some_and(|earliest| earliest.uid == *uid))
        });
        match tokio::time::timeout(WATCH_TIMEOUT, delivered).await.ok().flatten() {
            Some(true) => Ok(()),
            Some(false) => {
                self.withdraw(record).await?;
                tracing::warn!(node = record.name(), machine, "withdrew a machine's second name");
                Err(StoreError::Conflict)
            }
            None => Err(StoreError::Unavailable(format!(
                "the watch did not deliver the record {} in {WATCH_TIMEOUT:?}",
                record.name()
            ))),
        }
    }

    /// Runs [`Self::check`] on a record that we have just written. If it cannot be checked, it is withdrawn, because it
    /// may be the machine's second name.
    async fn check_own(&self, record: NodeJoin) -> Result<NodeJoin, StoreError> {
        let outcome = self.check(&record).await;
        if matches!(outcome, Err(StoreError::Unavailable(_))) {
            // If the withdrawal fails too, the next reader or sweep checks the record.
            let _ = self.withdraw(&record).await;
        }
        outcome.map(|()| record)
    }

    /// Deletes the record. If it has had an earlier owner, it is only vacated, to keep that owner's fingerprints.
    async fn withdraw(&self, record: &NodeJoin) -> Result<(), StoreError> {
        if record.owned_since_generation().is_none() {
            return self.delete(record).await;
        }
        let vacated =
            apply(Some(record.state()), &Event::Withdraw, now_to_the_second()).map_err(|_| StoreError::Conflict)?;
        self.put(&record.next(vacated)).await.map(drop)
    }

    async fn put(&self, record: &NodeJoin) -> Result<NodeJoin, StoreError> {
        match call("update a NodeJoin", self.api.replace(record.name(), &PostParams::default(), record)).await {
            Err(error) if error.is_not_found() => Err(StoreError::Conflict),
            written => Ok(written?),
        }
    }
}

#[async_trait]
impl Store for ClusterStore {
    async fn find(&self, machine: &str, name: Option<&str>) -> Result<Option<Arc<NodeJoin>>, StoreError> {
        let name = name.unwrap_or_default();
        let find = |index: &Index| match index.of_machine(machine) {
            Some(entry) => Ok(Some(Arc::clone(entry))),
            None => index.check_readable(name, machine).map(|()| index.of_name(name).cloned()),
        };
        Ok(self.cache.read(find)??.map(|entry| entry.record.unpack()).transpose()?)
    }

    async fn get(&self, name: &str) -> Result<Option<Arc<NodeJoin>>, StoreError> {
        for _ in 0..ATTEMPTS {
            let Some(object) = call("get a NodeJoin", self.untyped.get_opt(name)).await? else { return Ok(None) };
            let json = serde_json::to_value(object).unwrap_or_default();
            let record: NodeJoin = watch::decode(json).map_err(|object| StoreError::from(&object))?;
            match self.check(&record).await {
                Err(StoreError::Conflict) => {}
                checked => return checked.map(|()| Some(Arc::new(record))),
            }
        }
        Err(StoreError::Conflict)
    }

    async fn last_seen(&self, name: &str) -> Result<Option<Arc<NodeJoin>>, StoreError> {
        let find = |index: &Index| index.check_readable(name, "").map(|()| index.of_name(name).cloned());
        Ok(self.cache.read_last(find)??.map(|entry| entry.record.unpack()).transpose()?)
    }

    async fn all(&self) -> Result<Vec<PackedRecord>, StoreError> {
        self.cache.read(|index| index.all().map(|entry| entry.record.clone()).collect())
    }

    async fn names(&self) -> Result<Vec<String>, StoreError> {
        self.cache.read(|index| index.all().map(|entry| entry.record.name().to_string()).collect())
    }

    fn names_with_tokens(&self) -> Vec<String> {
        let names = |index: &Index| {
            index.all().filter(|entry| entry.has_tokens).map(|entry| entry.record.name().to_string()).collect()
        };
        self.cache.read(names).unwrap_or_default()
    }

    async fn create(&self, record: NodeJoin) -> Result<NodeJoin, StoreError> {
        self.check_own(call("create a NodeJoin", self.api.create(&PostParams::default(), &record)).await?).await
    }

    async fn replace(&self, record: NodeJoin) -> Result<NodeJoin, StoreError> {
        let generation = record.metadata.generation;
        let written = self.put(&record).await?;
        // `is_settled` alone is not enough here. A restored object's generation starts again, although its owner is not
        // new.
        let is_new_owner =
            written.owned_since_generation() == generation.map(|generation| generation.saturating_add(1));
        if is_new_owner { self.check_own(written).await } else { Ok(written) }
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
            // Helm installs no new resource definition in an upgrade.
            Err(error) if error.is_not_found() => {
                Err(StoreError::Unavailable(format!("{error}; run `kubectl apply -f charts/node-authorizer/crds/`")))
            }
            written => Ok(written.map(drop)?),
        }
    }

    fn names_sharing_a_machine(&self) -> Vec<String> {
        self.cache.read(Index::names_sharing_a_machine).unwrap_or_default()
    }

    fn unreadable(&self) -> Vec<String> {
        self.cache.read_last(Index::unreadable_names).unwrap_or_default()
    }

    async fn first_contact(&self) -> Result<(), StoreError> {
        self.cache.first_contact().await
    }

    fn revoked_as(&self, alias: &str) -> Vec<String> {
        self.cache.read_last(|index| index.revoked_as(alias)).unwrap_or_default()
    }

    /// Probes by reading a record that does not exist. While etcd is frozen, a watch stays open and silent, but a read
    /// hangs.
    async fn probe(&self) -> Option<Timestamp> {
        let path = format!("{}/node-authorizer-probe", self.api.resource_url());
        let answer = api::probe(&self.api.clone().into_client(), &path).await;
        if answer.works {
            self.failed_probes.store(0, Ordering::Relaxed);
        } else if self.failed_probes.fetch_add(1, Ordering::Relaxed) == MOST_FAILED_PROBES {
            tracing::error!("the API server does not answer reads, so this replica is not ready; check etcd");
        }
        answer.time
    }

    async fn readiness(&self) -> Result<(), StoreError> {
        if self.failed_probes.load(Ordering::Relaxed) > MOST_FAILED_PROBES {
            return Err(StoreError::Unavailable("the API server does not answer reads".to_owned()));
        }
        self.cache.read(|_| ())
    }
}
