//! The history of joins and of the admins' actions, which outlasts the records.
//!
//! A join or an action is first written to its node's record, in the one write that makes it. The replicas then copy it
//! here, in batches. So nothing waits for the history, and an action that was made while no replica ran is not lost.

mod entry;
mod journal;
mod query;
mod recorder;
mod segment;
mod store;

pub use self::entry::{ACTIONS, Entry, GAP};
pub use self::journal::Retention;
pub use self::query::{Backup, Coverage, export, import, read};
pub use self::recorder::Recorder;
pub use self::store::HistoryStore;
