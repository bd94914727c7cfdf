//! [`Ledger`]: reads records, and stores the result of an event.

use std::sync::Arc;

use futures::{Stream, StreamExt};
use jiff::{SignedDuration, Timestamp};

use super::approval_list::{ApprovalList, Approvals, OBJECT_NAME};
use super::cache::Cache;
use super::nodes::{Nodes, summarize};
use super::object::NodeJoin;
use super::packed::{PackedRecord, Snapshot};
use super::state::{Effect, Event, NameState, NodeSummary, Rejection, Standing, Transition, apply};
use super::store::{ATTEMPTS, Store, StoreError};
use super::watch_lag::WatchLag;
use crate::machine::NodeState;
use crate::wire::{JoinSecret, NodeName};

/// A Lease counts as live for this long. A kubelet renews it every ten seconds, and the rest allows for clock skew.
const LIVE_LEASE: SignedDuration = SignedDuration::from_mins(2);

/// Each store's file has the constructor for its kind of ledger.
pub struct Ledger {
    pub(super) store: Box<dyn Store>,
    pub(super) cache: Cache,
    pub(super) watch_lag: WatchLag,
    /// Absent when standalone.
    pub(super) nodes: Option<Nodes>,
    pub(super) deletes_stale_nodes: bool,
    /// How far the ledger's time is ahead of this host's. It is zero in a server.
    pub(super) clock_offset: SignedDuration,
}

/// What an event did to a record.
pub struct RecordChange {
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
    pub(super) fn new(store: impl Store + 'static, cache: Cache) -> Self {
        let clock_offset = SignedDuration::ZERO;
        Self {
            store: Box::new(store),
            cache,
            watch_lag: WatchLag::default(),
            nodes: None,
            deletes_stale_nodes: false,
            clock_offset,
        }
    }

    /// Takes the time from the server that keeps the records, so that nothing rests on the clock of an admin's laptop.
    pub async fn with_servers_clock(self) -> Result<Self, StoreError> {
        let asked_at = Timestamp::now();
        let unknown = || StoreError::Unavailable("the server that keeps the records did not give its time".to_owned());
        let time = self.probe().await.ok_or_else(unknown)?;
        // That time was read during the call, and may be cut to the second. Our own stands as far as it fits those bounds.
        let least = time.duration_since(Timestamp::now());
        let most = time.duration_since(asked_at).saturating_add(SignedDuration::from_secs(1));
        Ok(Self { clock_offset: SignedDuration::ZERO.max(least).min(most), ..self })
    }

    /// The time by which records are written and judged, to the second.
    pub fn now(&self) -> Timestamp {
        let now = Timestamp::now();
        now.checked_add(self.clock_offset).and_then(|now| Timestamp::from_second(now.as_second())).unwrap_or(now)
    }

    /// Applies an event to the name's present record, and stores the result in one conditional write if it differs.
    pub async fn record(&self, name: &str, event: &Event) -> Result<RecordChange, RecordError> {
        for _ in 0..ATTEMPTS {
            match self.record_on(name, self.get(name).await?, event).await {
                Err(RecordError::Store(StoreError::Conflict)) => {}
                outcome => return outcome,
            }
        }
        Err(StoreError::Conflict.into())
    }

    /// The same, but it saves the read if `known` is still the record. Only a write proves that it is, so any other
    /// outcome is worked out again from a fresh read.
    pub async fn record_after(&self, known: Arc<NodeJoin>, event: &Event) -> Result<RecordChange, RecordError> {
        let name = known.name();
        if !self.is_duplicate(name) {
            match self.record_on(name, Some(Arc::clone(&known)), event).await {
                Ok(change) if Arc::ptr_eq(&change.after, &known) => {}
                Err(RecordError::Rejected(_) | RecordError::Store(StoreError::Conflict)) => {}
                outcome => return outcome,
            }
        }
        self.record(name, event).await
    }

    /// The same, starting from the record as it was last seen.
    pub async fn record_after_last_seen(&self, name: &str, event: &Event) -> Result<RecordChange, RecordError> {
        match self.last_seen(name) {
            Ok(Some(known)) => self.record_after(known, event).await,
            Ok(None) | Err(_) => self.record(name, event).await,
        }
    }

    /// Returns a record that allows the event, and writes nothing. That record may be stale, so it is good only as the
    /// basis of [`Self::record_after`]. A rejection always comes from a fresh read.
    pub async fn check(&self, name: &str, event: &Event) -> Result<Arc<NodeJoin>, RecordError> {
        let allowing = |record: Option<Arc<NodeJoin>>| {
            apply(record.as_deref().map(NodeJoin::state), event, self.now())?;
            record.ok_or(Rejection::NoRecord)
        };
        match allowing(self.last_seen(name).ok().flatten()) {
            Ok(record) => Ok(record),
            Err(_) => allowing(self.get(name).await?).map_err(RecordError::Rejected),
        }
    }

    async fn record_on(
        &self,
        name: &str,
        before: Option<Arc<NodeJoin>>,
        event: &Event,
    ) -> Result<RecordChange, RecordError> {
        let transition =
            apply(before.as_deref().map(NodeJoin::state), event, self.now()).map_err(RecordError::Rejected)?;
        let after = match before.clone().filter(|before| before.state() == transition.state()) {
            Some(same) => same,
            None => Arc::new(self.write(name, before.as_deref(), transition).await?),
        };
        Ok(RecordChange { before, after })
    }

    /// Deletes a record that nothing needs any more, and returns whether it did.
    pub async fn collect(&self, record: &NodeJoin) -> Result<bool, StoreError> {
        let is_unneeded = |node: Option<NodeSummary>| {
            let transition = apply(Some(record.state()), &Event::Collect { node }, self.now());
            transition.is_ok_and(|transition| transition.effects().contains(&Effect::DeleteRecord))
        };
        // Read the Node only if nothing else needs the record, to save a call.
        if !is_unneeded(None) || !is_unneeded(self.node(record.name()).await?) {
            return Ok(false);
        }
        self.store.delete(record).await.map(|()| true)
    }

    /// The name's record as it is now. A duplicate is an error, so that no caller can act on one.
    pub async fn get(&self, name: &str) -> Result<Option<Arc<NodeJoin>>, StoreError> {
        for _ in 0..ATTEMPTS {
            let Some(record) = self.fetch(name).await? else { return Ok(None) };
            match self.check_not_duplicate(&record).await {
                Err(StoreError::Conflict) => {}
                checked => return checked.map(|()| Some(Arc::new(record))),
            }
        }
        Err(StoreError::Conflict)
    }

    /// The name's record as it was last seen, which may be a duplicate. This makes no call, and works in an outage.
    pub fn last_seen(&self, name: &str) -> Result<Option<Arc<NodeJoin>>, StoreError> {
        let found = self.cache.read_last(|index| index.find(None, Some(name)))??;
        Ok(found.as_ref().map(PackedRecord::unpack).transpose()?)
    }

    /// The standing of the record that [`Self::last_seen`] gives. This unpacks nothing.
    pub fn standing(&self, name: &str) -> Result<Option<Arc<Standing>>, StoreError> {
        self.cache.read_last(|index| index.standing(name))?
    }

    /// Yields every name that has a record, and then a name whenever any replica creates, changes or deletes its
    /// record. [`Self::last_seen`] has the change by then. No name is lost, but several changes may yield it only once.
    pub fn changes(&self) -> impl Stream<Item = Arc<str>> + use<> {
        self.cache.changes().filter(|name| std::future::ready(name.parse::<NodeName>().is_ok()))
    }

    /// Yields the last state of each record that is deleted from now on. There can be only one reader.
    pub fn removals(&self) -> impl Stream<Item = Arc<NodeJoin>> + use<> {
        let mut removals = self.cache.removals();
        let packed = futures::stream::poll_fn(move |context| removals.poll_recv(context));
        packed.filter_map(|record| std::future::ready(record.unpack().ok()))
    }

    /// Whether this name's machine has an earlier record, as far as has been seen.
    pub fn is_duplicate(&self, name: &str) -> bool {
        self.cache.read_last(|index| index.is_duplicate(name)).unwrap_or_default()
    }

    /// The records' names, in order. It unpacks no record, and may lag.
    pub fn names(&self) -> Result<Vec<Arc<str>>, StoreError> {
        self.cache.read(|index| index.all().map(|record| Arc::clone(record.name())).collect())
    }

    /// Every record. This may lag.
    pub fn snapshot(&self) -> Result<Snapshot, StoreError> {
        self.cache.read(|index| Snapshot(index.all().cloned().collect()))
    }

    /// The records that `wanted` picks, in order of name. This may lag.
    pub fn select(&self, mut wanted: impl FnMut(&NameState) -> bool) -> Result<Vec<Arc<NodeJoin>>, StoreError> {
        Ok(self.snapshot()?.filter(|record| wanted(record.state()))?.unpack()?)
    }

    /// The names whose records cannot be read, which [`Self::names`] and [`Self::snapshot`] leave out.
    pub fn unreadable(&self) -> Vec<String> {
        self.cache.read_last(|index| index.unreadable().map(|it| it.name.clone()).collect()).unwrap_or_default()
    }

    /// The machine's record. This may lag.
    pub fn record_of(&self, machine: &str) -> Result<Option<Arc<NodeJoin>>, StoreError> {
        self.find(machine, None)
    }

    /// The machine's record, if this is its join secret. This may lag.
    pub fn with_secret(&self, machine: &str, secret: &JoinSecret) -> Result<Option<Arc<NodeJoin>>, StoreError> {
        let record = self.record_of(machine)?;
        Ok(record.filter(|record| record.state().owner().is_some_and(|owner| owner.has_secret(secret))))
    }

    /// The list of waiting machines as it is now, without the entries that have lapsed.
    pub async fn approvals(&self) -> Result<Approvals, StoreError> {
        Ok(self.store.get_approvals().await?.map(|list| list.spec.at(self.now())).unwrap_or_default())
    }

    /// Changes that list in one conditional write.
    pub async fn change_approvals<T>(&self, change: impl Fn(&mut Approvals) -> T) -> Result<T, StoreError> {
        for _ in 0..ATTEMPTS {
            let stored = self.store.get_approvals().await?;
            let stored = stored.unwrap_or_else(|| ApprovalList::new(OBJECT_NAME, Approvals::default()));
            let mut spec = stored.spec.at(self.now());
            let outcome = change(&mut spec);
            if spec == stored.spec {
                return Ok(outcome);
            }
            match self.store.put_approvals(ApprovalList { spec, ..stored }).await {
                Err(StoreError::Conflict) => {}
                written => return written.map(|()| outcome),
            }
        }
        Err(StoreError::Conflict)
    }

    pub fn nodes(&self) -> Option<&Nodes> {
        self.nodes.as_ref()
    }

    /// The Node of this name. A standalone server sees none.
    pub async fn node(&self, name: &str) -> Result<Option<NodeSummary>, StoreError> {
        let Some(nodes) = &self.nodes else { return Ok(None) };
        Ok(nodes.get(name).await?.as_ref().map(summarize))
    }

    /// Whether a Node of this name exists and is labelled as control plane.
    pub async fn is_control_plane(&self, name: &str) -> Result<bool, StoreError> {
        let Some(nodes) = &self.nodes else { return Ok(false) };
        nodes.is_control_plane(name).await
    }

    /// When the node's kubelet last renewed its Lease.
    pub async fn lease_renewed_at(&self, name: &str) -> Result<Option<Timestamp>, StoreError> {
        let Some(nodes) = &self.nodes else { return Ok(None) };
        nodes.lease_renewed_at(name).await
    }

    pub async fn node_state(&self, name: &str) -> Result<NodeState, StoreError> {
        let node = self.node(name).await?;
        if node.as_ref().is_some_and(|node| node.is_control_plane) {
            return Ok(NodeState::ControlPlane);
        }
        Ok(match (self.lease_renewed_at(name).await?, node) {
            _ if self.nodes.is_none() => NodeState::Unknown,
            (Some(at), _) if self.now().duration_since(at) < LIVE_LEASE => NodeState::Running,
            (_, Some(_)) => NodeState::Silent,
            (_, None) => NodeState::Deleted,
        })
    }

    pub fn readiness(&self) -> Result<(), StoreError> {
        self.store.health().and_then(|()| self.cache.read(|_| ()))
    }

    /// Checks that the storage works, for [`Self::readiness`]. Returns the API server's time, if one answered.
    pub async fn probe(&self) -> Option<Timestamp> {
        self.store.probe().await
    }

    /// Waits until the ledger is ready, or has failed for the first time.
    pub async fn first_contact(&self) -> Result<(), StoreError> {
        self.cache.first_contact().await
    }

    /// The machine's record, or else the name's. It may be stale, so it can be the basis of a conditional write but
    /// never of a denial.
    pub(super) fn find(&self, machine: &str, name: Option<&str>) -> Result<Option<Arc<NodeJoin>>, StoreError> {
        Ok(self.cache.read(|index| index.find(Some(machine), name))??.as_ref().map(PackedRecord::unpack).transpose()?)
    }

    /// Stores a transition from `current`. It conflicts if the record has changed since that was read, or if a new
    /// owner has another name.
    pub(super) async fn write(
        &self,
        name: &str,
        current: Option<&NodeJoin>,
        transition: Transition,
    ) -> Result<NodeJoin, StoreError> {
        let record = match current {
            Some(current) => current.next(transition),
            None => NodeJoin::first(name, transition),
        };
        // `is_settled` alone is not enough here. A restored object's generation starts again, although its owner is not
        // new.
        let machine = record.state().machine();
        if machine.is_none() || current.is_some_and(|current| current.state().machine() == machine) {
            return self.store.put(record).await;
        }
        self.watch_lag.check()?;
        let record = self.store.put(record).await.inspect_err(|_| self.watch_lag.note_failed_write())?;
        match self.withdraw_if_duplicate(&record).await.inspect(|_| self.watch_lag.note_caught_up()) {
            Ok(false) => Ok(record),
            Ok(true) => Err(StoreError::Conflict),
            Err(error) => {
                if matches!(error, StoreError::Unavailable(_)) {
                    self.watch_lag.note_behind();
                }
                // The record may be a duplicate. If it cannot be withdrawn either, each reader checks it.
                let _ = self.withdraw(&record).await;
                Err(error)
            }
        }
    }

    /// Reads a record that may be a duplicate.
    pub(super) async fn fetch(&self, name: &str) -> Result<Option<NodeJoin>, StoreError> {
        self.store.get(name).await?.transpose().map_err(|object| StoreError::from(&object))
    }
}
