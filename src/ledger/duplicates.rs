//! Keeps one name for each machine.
//!
//! Objects are keyed by name, so two replicas can each give one machine a record. The order in which the watch delivers
//! them decides which stays. The later one is a duplicate, and nothing may be issued or approved by it.

use std::time::Duration;

use super::cache::Cache;
use super::object::NodeJoin;
use super::state::{Event, apply};
use super::store::{Store, StoreError};
use crate::system::time::now_to_the_second;

const WATCH_TIMEOUT: Duration = Duration::from_secs(5);

/// Fails if an older record names the same machine, or if that cannot be told. It writes nothing.
///
/// Once the watch has delivered the write that named the owner, it has delivered every earlier write too. Every reader
/// checks, because the writer may have died just after its write.
pub async fn check(cache: &Cache, record: &NodeJoin) -> Result<(), StoreError> {
    let Some(machine) = record.state().machine().filter(|_| !record.is_settled()) else { return Ok(()) };
    let name = record.name();
    let earliest = cache.wait_for(|index| index.has_seen(record).then(|| index.of_machine(machine).cloned()));
    match tokio::time::timeout(WATCH_TIMEOUT, earliest).await.ok().flatten() {
        Some(Some(entry)) if entry.uid == record.metadata.uid => Ok(()),
        Some(Some(entry)) => {
            Err(StoreError::Duplicate { name: name.to_owned(), original: entry.record.name().to_string() })
        }
        // The record has lost this owner since it was read.
        Some(None) => Err(StoreError::Conflict),
        None => {
            Err(StoreError::Unavailable(format!("the watch did not deliver the record {name} in {WATCH_TIMEOUT:?}")))
        }
    }
}

/// Removes the record if it is a duplicate, and returns whether it was.
pub async fn remove_if_duplicate(store: &dyn Store, cache: &Cache, record: &NodeJoin) -> Result<bool, StoreError> {
    match check(cache, record).await {
        Err(StoreError::Duplicate { name, original }) => {
            withdraw(store, record).await?;
            let machine = record.state().machine();
            tracing::warn!(
                node = name,
                machine,
                "deleted a duplicate record: this machine is already registered as {original}"
            );
            Ok(true)
        }
        checked => checked.map(|()| false),
    }
}

/// Deletes the record. If it has had an earlier owner, it is only vacated, to keep that owner's fingerprints.
pub async fn withdraw(store: &dyn Store, record: &NodeJoin) -> Result<(), StoreError> {
    if record.owned_since_generation().is_none() {
        return store.delete(record).await;
    }
    let vacated =
        apply(Some(record.state()), &Event::Withdraw, now_to_the_second()).map_err(|_| StoreError::Conflict)?;
    store.put(record.next(vacated)).await.map(drop)
}
