//! Keeps one owner for each node name, and one name for each machine.
//!
//! `state/` makes every decision, with no I/O and no clock. The rest reads records, and stores what was decided.

mod addresses;
mod approval_list;
mod approvals;
mod cache;
mod claim;
mod cluster;
mod duplicates;
mod file;
mod index;
mod nodes;
mod object;
mod packed;
mod records;
mod remote;
pub mod socket;
mod state;
mod store;
mod watch_lag;

pub use self::addresses::PinError;
pub use self::approval_list::{Approvals, EnqueueResult, MOST_PENDING, PendingEntry};
pub use self::approvals::{MachineStatus, rejection_record};
pub use self::claim::{Claim, Offer, details_of};
pub use self::nodes::{Nodes, summarize};
pub use self::object::NodeJoin;
pub use self::packed::Snapshot;
pub use self::records::{Ledger, RecordChange, RecordError};
pub use self::state::{
    Action, CertificateEntry, Change, Details, Enrolment, Event, Eviction, Exclusion, Exposure, Holder, Issuance,
    LONGEST_HISTORY, Lineage, MOST_ADDRESSES, NameApproval, NameState, NodeSummary, Owner, REVOKED, Rejection, Release,
    Standing, TokenEntry, TokenUse, Usage, apply, key_of,
};
pub use self::store::{ATTEMPTS, StoreError};
