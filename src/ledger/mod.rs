//! Step three: is the name its own? One name has one owner, and one machine has one name.

mod changes;
mod claim;
mod cluster;
mod file;
mod index;
mod nodes;
mod offer;
mod record;
mod store;

use std::path::Path;
use std::sync::Arc;

use jiff::Timestamp;

pub use self::changes::Holder;
pub use self::claim::{Claim, Issuance};
use self::cluster::ClusterStore;
use self::file::FileStore;
pub use self::nodes::{NodeState, Nodes, is_control_plane};
pub use self::offer::Offer;
pub use self::record::{CertificateEntry, Change, NodeJoin, Record, TokenEntry};
use self::store::Store;
pub use self::store::StoreError;
use crate::wire::{JoinSecret, NodeName};

/// How often a write is tried again after another came first.
pub const ATTEMPTS: usize = 5;

pub struct Ledger {
    store: Box<dyn Store>,
    /// Absent when standalone.
    nodes: Option<Nodes>,
    deletes_stale_nodes: bool,
}

impl Ledger {
    pub fn in_file(path: &Path) -> anyhow::Result<Self> {
        Ok(Self { store: Box::new(FileStore::open(path)?), nodes: None, deletes_stale_nodes: false })
    }

    /// Starts to follow the cluster's records, and is not ready until it has them all.
    pub fn in_cluster(client: &kube::Client, deletes_stale_nodes: bool) -> Self {
        Self { store: Box::new(ClusterStore::new(client)), nodes: Some(Nodes::new(client)), deletes_stale_nodes }
    }

    pub fn nodes(&self) -> Option<&Nodes> {
        self.nodes.as_ref()
    }

    pub async fn readiness(&self) -> Result<(), StoreError> {
        self.store.readiness().await
    }

    /// Checks that the storage works, for [`Self::readiness`]. Returns the API server's time, if one answered.
    pub async fn probe(&self) -> Option<Timestamp> {
        self.store.probe().await
    }

    /// Waits until the ledger is ready, or has first failed.
    pub async fn first_contact(&self) -> Result<(), StoreError> {
        self.store.first_contact().await
    }

    /// The name's record as it is now.
    pub async fn get(&self, name: &str) -> Result<Option<Arc<NodeJoin>>, StoreError> {
        self.store.get(name).await
    }

    /// The name's record as it was last seen, with no call to the API server, even while that is down.
    pub async fn last_seen(&self, name: &str) -> Result<Option<Arc<NodeJoin>>, StoreError> {
        self.store.last_seen(name).await
    }

    /// The records' names, for going through them without holding them all. This may lag.
    pub async fn names(&self) -> Result<Vec<String>, StoreError> {
        self.store.names().await
    }

    /// The names whose records cannot be read, which the lists here leave out.
    pub fn unreadable(&self) -> Vec<String> {
        self.store.unreadable()
    }

    pub async fn node_state(&self, name: &str) -> Result<NodeState, StoreError> {
        match &self.nodes {
            Some(nodes) => nodes.state(name).await,
            None => Ok(NodeState::Unknown),
        }
    }

    /// The names of the records that list a token.
    pub fn names_with_tokens(&self) -> Vec<String> {
        self.store.names_with_tokens()
    }

    /// The records that `wanted` picks, which may lag.
    pub async fn select(&self, wanted: fn(&Record) -> bool) -> Result<Vec<Arc<NodeJoin>>, StoreError> {
        self.store.select(wanted).await
    }

    /// The name that the machine has, if the cache knows one.
    pub async fn name_of(&self, machine: &str) -> Result<Option<String>, StoreError> {
        Ok(self.store.recall(machine, "").await?.map(|record| record.name().to_owned()))
    }

    /// Whether this is the machine's join secret, as far as the cache knows.
    pub async fn has_secret(&self, machine: &str, secret: &JoinSecret) -> Result<bool, StoreError> {
        Ok(self.store.recall(machine, "").await?.is_some_and(|record| record.spec.has_secret(secret)))
    }

    /// Applies `change` to the name's record as one conditional write, if it changes anything.
    /// `None` means that there is no such record.
    pub async fn amend<T>(
        &self,
        name: &NodeName,
        mut change: impl FnMut(&mut Record) -> T,
    ) -> Result<Option<T>, StoreError> {
        self.edit(name, |record, exists| exists.then(|| change(record))).await
    }

    /// The same, but a name with no record starts from an empty one. `change` is told whether it existed.
    pub async fn edit<T>(
        &self,
        name: &NodeName,
        mut change: impl FnMut(&mut Record, bool) -> T,
    ) -> Result<T, StoreError> {
        for _ in 0..ATTEMPTS {
            let current = self.store.get(name.as_str()).await?;
            let before = current.as_ref().map(|current| current.spec.clone()).unwrap_or_default();
            let mut after = before.clone();
            let outcome = change(&mut after, current.is_some());
            if after == before {
                return Ok(outcome);
            }
            match self.write(name, current.as_deref(), after).await {
                Err(StoreError::Conflict) => {}
                written => return written.map(|_| outcome),
            }
        }
        Err(StoreError::Conflict)
    }

    /// Removes a record whose machine is gone and that nothing needs. Returns whether it did.
    pub async fn collect(&self, record: &NodeJoin) -> Result<bool, StoreError> {
        if !record.spec.is_spent(Timestamp::now()) {
            return Ok(false);
        }
        // Without its record, a stale Node would look like a control-plane node's, and keep its name for ever.
        if let Some(nodes) = &self.nodes
            && nodes.get(record.name()).await?.is_some_and(|node| nodes::is_left_by(&node, &record.spec))
        {
            return Ok(false);
        }
        self.store.delete(record).await.map(|()| true)
    }

    /// Withdraws the second names that replicas left behind, while the order in which they came is still known.
    pub async fn settle_contests(&self) -> Result<(), StoreError> {
        for name in self.store.contested() {
            self.store.get(&name).await?;
        }
        Ok(())
    }

    /// Every write comes through here, so that a change of owner is always marked as one.
    async fn write(
        &self,
        name: &NodeName,
        current: Option<&NodeJoin>,
        mut spec: Record,
    ) -> Result<NodeJoin, StoreError> {
        let Some(current) = current else {
            return self.store.create(NodeJoin::new(name, Record { owned_since_generation: None, ..spec })).await;
        };
        spec.owned_since_generation = if spec.machine == current.spec.machine {
            current.spec.owned_since_generation
        } else {
            current.metadata.generation.map(|generation| generation.saturating_add(1))
        };
        let mut record = current.clone();
        record.spec = spec;
        self.store.replace(record).await
    }
}

/// Kubernetes and X.509 both keep time to the second.
pub fn whole_second(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}
