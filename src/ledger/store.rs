//! What the ledger needs from its storage.

use std::sync::Arc;

use async_trait::async_trait;
use jiff::Timestamp;

use super::approval_list::ApprovalList;
use super::object::NodeJoin;
use super::packed::PackedRecord;
use crate::kube::CallError;
use crate::kube::watch::Unreadable;
use crate::wire::{Reason, Refusal};

/// How many times a write is tried if it keeps conflicting with other writes.
pub const ATTEMPTS: usize = 5;

/// Storage with one record for each name and for each machine. It knows nothing of secrets or policy.
#[async_trait]
pub trait Store: Send + Sync {
    /// Finds the machine's record, or else the name's. The answer may be stale, so it can be the basis of a conditional
    /// write but never of a denial.
    async fn find(&self, machine: &str, name: Option<&str>) -> Result<Option<Arc<NodeJoin>>, StoreError>;

    /// The name's record as it is now.
    async fn get(&self, name: &str) -> Result<Option<Arc<NodeJoin>>, StoreError>;

    /// The name's record as it was last seen, however long ago that was.
    async fn last_seen(&self, name: &str) -> Result<Option<Arc<NodeJoin>>, StoreError> {
        self.get(name).await
    }

    /// Lists every record's name. The list may be stale.
    async fn names(&self) -> Result<Vec<String>, StoreError>;

    /// The names whose records have tokens. Only the cluster store has any.
    fn names_with_tokens(&self) -> Vec<String> {
        Vec::new()
    }

    /// Every record, in any order. This may lag.
    async fn all(&self) -> Result<Vec<PackedRecord>, StoreError>;

    /// Conflicts if the name or the machine has a record.
    async fn create(&self, record: NodeJoin) -> Result<NodeJoin, StoreError>;

    /// Conflicts if the record has changed since it was read, or if its new owner already has another record.
    async fn replace(&self, record: NodeJoin) -> Result<NodeJoin, StoreError>;

    /// Conflicts if the record has changed since it was read.
    async fn delete(&self, record: &NodeJoin) -> Result<(), StoreError>;

    /// The approval list as it is now, if one has been stored.
    async fn get_approvals(&self) -> Result<Option<ApprovalList>, StoreError>;

    /// Conflicts if the list has been changed or created since it was read.
    async fn put_approvals(&self, list: ApprovalList) -> Result<(), StoreError>;

    /// The names whose machine also has another. Reading such a record withdraws the later of the two.
    fn names_sharing_a_machine(&self) -> Vec<String> {
        Vec::new()
    }

    /// The names whose records cannot be read. [`Self::names`] and [`Self::all`] leave them out.
    fn unreadable(&self) -> Vec<String> {
        Vec::new()
    }

    /// Checks that the storage works, for [`Self::readiness`]. Returns the API server's time, if one answered.
    async fn probe(&self) -> Option<Timestamp>;

    /// The names that were revoked with no owner on record, and whose Node had this provider ID or short name.
    fn revoked_as(&self, _alias: &str) -> Vec<String> {
        Vec::new()
    }

    async fn readiness(&self) -> Result<(), StoreError>;

    /// Waits until the store is ready, or has first failed.
    async fn first_contact(&self) -> Result<(), StoreError> {
        self.readiness().await
    }
}

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("another write came first")]
    Conflict,
    /// The storage failed or did not answer. A write that ends this way may still have happened.
    #[error("{0}")]
    Unavailable(String),
    #[error("the record {name} cannot be read ({cause}); correct it with `kubectl edit nodejoin {name}`")]
    Unreadable {
        name: String,
        cause: String,
        is_revoked: bool,
        /// The fingerprints of earlier owners, as far as they can be made out.
        cut_off: Vec<String>,
    },
}

impl From<&Unreadable> for StoreError {
    fn from(object: &Unreadable) -> Self {
        let is_revoked = object.json.pointer("/spec/revoked").is_some_and(|change| !change.is_null());
        let entries = object.json.pointer("/spec/cutOff").and_then(serde_json::Value::as_array).into_iter().flatten();
        let cut_off = entries.filter_map(|entry| Some(entry.get("sha256")?.as_str()?.to_owned())).collect();
        Self::Unreadable { name: object.name.clone(), cause: object.cause.clone(), is_revoked, cut_off }
    }
}

impl From<std::io::Error> for StoreError {
    fn from(error: std::io::Error) -> Self {
        Self::Unavailable(error.to_string())
    }
}

impl From<CallError> for StoreError {
    fn from(error: CallError) -> Self {
        if error.is_conflict() { Self::Conflict } else { Self::Unavailable(error.to_string()) }
    }
}

impl From<StoreError> for Refusal {
    fn from(error: StoreError) -> Self {
        Self::outage(Reason::LedgerUnavailable, error)
    }
}
