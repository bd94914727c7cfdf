//! [`Ledger`]: reads records, and stores the result of an event.

use std::path::Path;
use std::sync::Arc;

use jiff::Timestamp;

use super::approval_list::{ApprovalList, Approvals};
use super::cluster::ClusterStore;
use super::file::FileStore;
use super::nodes::{NodeState, Nodes};
use super::object::NodeJoin;
use super::packed::Snapshot;
use super::remote::{self, RemoteStore};
use super::state::{Effect, Event, NameState, NodeSummary, Rejection, Transition, apply};
use super::store::{ATTEMPTS, Store, StoreError};
use crate::ledger::socket::AdminSocket;
use crate::system::time::now_to_the_second;
use crate::wire::JoinSecret;

pub struct Ledger {
    pub(super) store: Box<dyn Store>,
    /// Absent when standalone.
    nodes: Option<Nodes>,
    pub(super) deletes_stale_nodes: bool,
}

/// What an event did to a record.
pub struct Recorded {
    pub before: Option<Arc<NodeJoin>>,
    pub after: Arc<NodeJoin>,
}

#[derive(Debug, thiserror::Error)]
pub enum RecordError {
    #[error("the record does not allow it: {0:?}")]
    Rejected(Rejection),
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl Ledger {
    pub fn in_file(path: &Path) -> anyhow::Result<Self> {
        Ok(Self { store: Box::new(FileStore::open(path)?), nodes: None, deletes_stale_nodes: false })
    }

    /// The ledger of the standalone server that listens on this socket.
    pub fn through(socket: AdminSocket) -> Self {
        Self { store: Box::new(RemoteStore(socket)), nodes: None, deletes_stale_nodes: false }
    }

    /// Answers a call from a ledger that was opened with [`Self::through`].
    pub async fn answer_remote(&self, call: serde_json::Value) -> anyhow::Result<serde_json::Value> {
        remote::answer(self.store.as_ref(), call).await
    }

    /// Starts to follow the cluster's records. It is not ready until it has them all.
    pub fn in_cluster(client: &kube::Client, deletes_stale_nodes: bool) -> Self {
        Self { store: Box::new(ClusterStore::new(client)), nodes: Some(Nodes::new(client)), deletes_stale_nodes }
    }

    /// Applies an event to the name's present record, and stores the result in one conditional write if it differs.
    pub async fn record(&self, name: &str, event: &Event) -> Result<Recorded, RecordError> {
        for _ in 0..ATTEMPTS {
            let before = self.store.get(name).await?;
            let state = before.as_deref().map(NodeJoin::state);
            let transition = apply(state, event, now_to_the_second()).map_err(RecordError::Rejected)?;
            if let Some(same) = before.clone().filter(|before| before.state() == transition.state()) {
                return Ok(Recorded { before, after: same });
            }
            match self.write(name, before.as_deref(), transition).await {
                Err(StoreError::Conflict) => {}
                written => return Ok(Recorded { before, after: Arc::new(written?) }),
            }
        }
        Err(StoreError::Conflict.into())
    }

    /// Deletes a record that nothing needs any more, and returns whether it did.
    pub async fn collect(&self, record: &NodeJoin) -> Result<bool, StoreError> {
        let is_unneeded = |node: Option<NodeSummary>| {
            let transition = apply(Some(record.state()), &Event::Collect { node }, now_to_the_second());
            transition.is_ok_and(|transition| transition.effects().contains(&Effect::DeleteRecord))
        };
        // Read the Node only if nothing else needs the record, to save a call.
        if !is_unneeded(None) || !is_unneeded(self.node(record.name()).await?) {
            return Ok(false);
        }
        self.store.delete(record).await.map(|()| true)
    }

    /// Withdraws any second name that a replica gave a machine, while the order of the two is still known.
    pub async fn withdraw_second_names(&self) -> Result<(), StoreError> {
        for name in self.store.names_sharing_a_machine() {
            self.store.get(&name).await?;
        }
        Ok(())
    }

    /// The name's record as it is now.
    pub async fn get(&self, name: &str) -> Result<Option<Arc<NodeJoin>>, StoreError> {
        self.store.get(name).await
    }

    /// The name's record as it was last seen. This makes no call to the API server, and works while that is down.
    pub async fn last_seen(&self, name: &str) -> Result<Option<Arc<NodeJoin>>, StoreError> {
        self.store.last_seen(name).await
    }

    /// The records' names, for going through the records without holding them all. This may lag.
    pub async fn names(&self) -> Result<Vec<String>, StoreError> {
        self.store.names().await
    }

    /// Every record. This may lag.
    pub async fn snapshot(&self) -> Result<Snapshot, StoreError> {
        self.store.all().await.map(Snapshot::new)
    }

    /// The records that `wanted` picks, in order of name. This may lag.
    pub async fn select(&self, mut wanted: impl FnMut(&NameState) -> bool) -> Result<Vec<Arc<NodeJoin>>, StoreError> {
        Ok(self.snapshot().await?.filter(|record| wanted(record.state()))?.unpack()?)
    }

    /// The names whose records cannot be read, which [`Self::names`] and [`Self::snapshot`] leave out.
    pub fn unreadable(&self) -> Vec<String> {
        self.store.unreadable()
    }

    pub fn names_with_tokens(&self) -> Vec<String> {
        self.store.names_with_tokens()
    }

    /// The name that the machine has. This may lag.
    pub async fn name_of(&self, machine: &str) -> Result<Option<String>, StoreError> {
        Ok(self.record_of(machine).await?.map(|record| record.name().to_owned()))
    }

    /// The machine's record. This may lag.
    pub async fn record_of(&self, machine: &str) -> Result<Option<Arc<NodeJoin>>, StoreError> {
        Ok(self.store.find(machine, None).await?.filter(|record| record.state().machine() == Some(machine)))
    }

    /// The machine's record, if this is its join secret. This may lag.
    pub async fn with_secret(&self, machine: &str, secret: &JoinSecret) -> Result<Option<Arc<NodeJoin>>, StoreError> {
        let record = self.record_of(machine).await?;
        Ok(record.filter(|record| record.state().owner().is_some_and(|owner| owner.has_secret(secret))))
    }

    /// The approval list as it is now, without the entries that have lapsed.
    pub async fn approvals(&self) -> Result<Approvals, StoreError> {
        Ok(self.store.get_approvals().await?.map(|list| list.spec.at(Timestamp::now())).unwrap_or_default())
    }

    /// Changes the approval list in one conditional write. Nothing is stored if `change` fails.
    pub async fn change_approvals<T, E: From<StoreError>>(
        &self,
        change: impl Fn(&mut Approvals) -> Result<T, E>,
    ) -> Result<T, E> {
        for _ in 0..ATTEMPTS {
            let stored = self.store.get_approvals().await?.unwrap_or_else(ApprovalList::empty);
            let mut spec = stored.spec.at(Timestamp::now());
            let outcome = change(&mut spec)?;
            if spec == stored.spec {
                return Ok(outcome);
            }
            match self.store.put_approvals(ApprovalList { spec, ..stored }).await {
                Err(StoreError::Conflict) => {}
                written => return Ok(written.map(|()| outcome)?),
            }
        }
        Err(StoreError::Conflict.into())
    }

    pub fn nodes(&self) -> Option<&Nodes> {
        self.nodes.as_ref()
    }

    /// The Node of this name. A standalone server sees none.
    pub async fn node(&self, name: &str) -> Result<Option<NodeSummary>, StoreError> {
        match &self.nodes {
            Some(nodes) => nodes.summary(name).await,
            None => Ok(None),
        }
    }

    pub async fn node_state(&self, name: &str) -> Result<NodeState, StoreError> {
        match &self.nodes {
            Some(nodes) => nodes.state(name).await,
            None => Ok(NodeState::Unknown),
        }
    }

    pub async fn readiness(&self) -> Result<(), StoreError> {
        self.store.readiness().await
    }

    /// Checks that the storage works, for [`Self::readiness`]. Returns the API server's time, if one answered.
    pub async fn probe(&self) -> Option<Timestamp> {
        self.store.probe().await
    }

    /// Waits until the ledger is ready, or has failed for the first time.
    pub async fn first_contact(&self) -> Result<(), StoreError> {
        self.store.first_contact().await
    }

    /// Stores a transition from `current`. It conflicts if the record has changed since that was read.
    pub(super) async fn write(
        &self,
        name: &str,
        current: Option<&NodeJoin>,
        transition: Transition,
    ) -> Result<NodeJoin, StoreError> {
        match current {
            Some(current) => self.store.replace(current.next(transition)).await,
            None => self.store.create(NodeJoin::first(name, transition)).await,
        }
    }
}
