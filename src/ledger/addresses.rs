//! Keeps each address of a rule's `servingAddresses` with one name.
//!
//! Two replicas can pin one address to two names at once. The watch delivers writes in order, so the later writer always
//! sees the earlier pin, and takes its own back.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::object::NodeJoin;
use super::records::{Ledger, RecordChange, RecordError};
use super::state::{Change, Event, MOST_ADDRESSES, Rejection};
use super::store::StoreError;
use super::watch_lag::WATCH_TIMEOUT;

#[derive(Debug, thiserror::Error)]
pub enum PinError {
    #[error("{address} is pinned to {holder}")]
    Taken { address: IpAddr, holder: String },
    #[error("a node can have at most {MOST_ADDRESSES} addresses pinned to it")]
    TooMany,
    #[error("the name has no live owner")]
    NoOwner,
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl Ledger {
    /// The names to which the address is pinned. This may lag.
    pub fn names_at(&self, address: IpAddr) -> Result<Vec<String>, StoreError> {
        self.cache.read(|index| index.names_at(address).map(ToString::to_string).collect())
    }

    /// Makes sure that these addresses are pinned to this name, and to no other.
    pub async fn pin(&self, name: &str, addresses: &BTreeSet<IpAddr>, change: Option<Change>) -> Result<(), PinError> {
        self.check_not_taken(name, addresses)?;
        let event = Event::SetAddresses { add: addresses.clone(), remove: BTreeSet::new(), change };
        let RecordChange { before, after } = self.record(name, &event).await?;
        self.wait_until_seen(&after).await?;
        let outcome = self.check_not_taken(name, addresses);
        if let (Err(PinError::Taken { .. }), Some(before)) = (&outcome, before) {
            self.unpin(name, addresses - &before.state().addresses(), None).await?;
        }
        outcome
    }

    pub async fn unpin(&self, name: &str, remove: BTreeSet<IpAddr>, change: Option<Change>) -> Result<(), PinError> {
        let changed = self.record(name, &Event::SetAddresses { add: BTreeSet::new(), remove, change }).await?;
        Ok(self.wait_until_seen(&changed.after).await?)
    }

    fn check_not_taken(&self, name: &str, addresses: &BTreeSet<IpAddr>) -> Result<(), PinError> {
        for &address in addresses {
            if let Some(holder) = self.names_at(address)?.into_iter().find(|holder| holder != name) {
                return Err(PinError::Taken { address, holder });
            }
        }
        Ok(())
    }

    pub(super) async fn wait_until_seen(&self, record: &NodeJoin) -> Result<(), StoreError> {
        let seen = self.cache.wait_for(|index| index.has_seen(record).then_some(()));
        let late = || StoreError::Unavailable(format!("the watch did not deliver the record {}", record.name()));
        tokio::time::timeout(WATCH_TIMEOUT, seen).await.ok().flatten().ok_or_else(late)
    }
}

impl From<RecordError> for PinError {
    fn from(error: RecordError) -> Self {
        match error {
            RecordError::Rejected(Rejection::TooManyAddresses) => Self::TooMany,
            RecordError::Rejected(_) => Self::NoOwner,
            RecordError::Store(error) => Self::Store(error),
        }
    }
}
