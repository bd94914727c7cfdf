//! What the ledger needs from its storage.

use async_trait::async_trait;
use jiff::Timestamp;

use super::approval_list::ApprovalList;
use super::object::NodeJoin;
use crate::kube::CallError;
use crate::kube::watch::{Object, UnreadableObject};
use crate::wire::{Reason, Refusal};

/// How many times a write is tried if it keeps conflicting with other writes.
pub const ATTEMPTS: usize = 5;

/// Storage with one record for each name. It knows nothing of secrets or policy. It also fills the ledger's index,
/// which answers every other look-up.
#[async_trait]
pub trait Store: Send + Sync {
    /// The name's record as it is now.
    async fn get(&self, name: &str) -> Result<Option<Object<NodeJoin>>, StoreError>;

    /// Creates the record if it has no version, and otherwise replaces that version. Anything else is a conflict.
    async fn put(&self, record: NodeJoin) -> Result<NodeJoin, StoreError>;

    /// Conflicts if the record has changed since it was read.
    async fn delete(&self, record: &NodeJoin) -> Result<(), StoreError>;

    /// The approval list as it is now, if one has been stored.
    async fn get_approvals(&self) -> Result<Option<ApprovalList>, StoreError>;

    /// Conflicts if the list has been changed or created since it was read.
    async fn put_approvals(&self, list: ApprovalList) -> Result<(), StoreError>;

    /// Checks that the storage works, for [`Self::health`]. Returns the time at the server that keeps the records, if
    /// that is another process and it answered.
    async fn probe(&self) -> Option<Timestamp>;

    /// Fails while the storage is known not to work.
    fn health(&self) -> Result<(), StoreError>;
}

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("another write came first")]
    Conflict,
    /// The storage failed or did not answer. A write that ends this way may still have happened.
    #[error("{0}")]
    Unavailable(String),
    #[error(
        "the record {name} is a duplicate, which a running server removes: its machine is already registered as \
         {original}"
    )]
    Duplicate { name: String, original: String },
    #[error(
        "the record {name} cannot be read ({cause}); correct it with `kubectl edit nodejoin {name}`, or for a \
         standalone server, see docs/tasks/troubleshoot.md"
    )]
    Unreadable {
        name: String,
        cause: String,
        is_revoked: bool,
        /// The fingerprints of earlier owners, as far as they can be made out.
        cut_off: Vec<String>,
    },
}

impl From<&UnreadableObject> for StoreError {
    fn from(object: &UnreadableObject) -> Self {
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
