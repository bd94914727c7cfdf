//! Keeps one name for each machine.
//!
//! Objects are keyed by name, so two replicas can each give one machine a record. The order in which the watch delivers
//! them decides which stays. The later one is a duplicate, and nothing may be issued or approved by it.

use super::object::NodeJoin;
use super::records::Ledger;
use super::state::{Event, apply};
use super::store::StoreError;
use super::watch_lag::WATCH_TIMEOUT;

impl Ledger {
    /// Removes the name's record if its machine has an older one. It makes no call unless the index shows such a pair.
    /// Call it for each of [`Self::changes`], while the order of the two is still known.
    pub async fn remove_if_duplicate(&self, name: &str) -> Result<(), StoreError> {
        if self.cache.read(|index| index.names_of_owner(name).len())? > 1
            && let Some(record) = self.fetch(name).await?
        {
            self.withdraw_if_duplicate(&record).await?;
        }
        Ok(())
    }

    /// Fails if an older record names the same machine, or if that cannot be told. It writes nothing.
    ///
    /// Once the watch has delivered the write that named the owner, it has delivered every earlier write too. Every
    /// reader checks, because the writer may have died just after its write.
    pub(super) async fn check_not_duplicate(&self, record: &NodeJoin) -> Result<(), StoreError> {
        let Some(machine) = record.state().machine().filter(|_| !record.is_settled()) else { return Ok(()) };
        let name = record.name();
        let earliest = self.cache.wait_for(|index| index.has_seen(record).then(|| index.of_machine(machine).cloned()));
        match tokio::time::timeout(WATCH_TIMEOUT, earliest).await.ok().flatten() {
            Some(Some(entry)) if entry.uid == record.metadata.uid => Ok(()),
            Some(Some(entry)) => {
                Err(StoreError::Duplicate { name: name.to_owned(), original: entry.record.name().to_string() })
            }
            // The record has lost this owner since it was read.
            Some(None) => Err(StoreError::Conflict),
            None => Err(StoreError::Unavailable(format!(
                "the watch did not deliver the record {name} in {WATCH_TIMEOUT:?}"
            ))),
        }
    }

    /// Returns whether the record was a duplicate.
    pub(super) async fn withdraw_if_duplicate(&self, record: &NodeJoin) -> Result<bool, StoreError> {
        let checked = self.check_not_duplicate(record).await;
        let Err(StoreError::Duplicate { name, original }) = checked else { return checked.map(|()| false) };
        self.withdraw(record).await?;
        let machine = record.state().machine();
        tracing::warn!(
            node = name,
            machine,
            "deleted a duplicate record: this machine is already registered as {original}"
        );
        Ok(true)
    }

    /// Deletes the record. If it has had an earlier owner, it is only vacated, to keep that owner's fingerprints.
    pub(super) async fn withdraw(&self, record: &NodeJoin) -> Result<(), StoreError> {
        if record.owned_since_generation().is_none() {
            return self.store.delete(record).await;
        }
        let vacated = apply(Some(record.state()), &Event::Withdraw, self.now()).map_err(|_| StoreError::Conflict)?;
        self.store.put(record.next(vacated)).await.map(drop)
    }
}
