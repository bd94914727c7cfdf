//! A name's states, and the one function that changes them.
//!
//! Nothing here does I/O or reads a clock. The fields of [`NameState`] are private to this folder, so the only way to
//! get a changed state is [`apply`]. `docs/develop/architecture.md` has a diagram.

mod approvals;
mod certificates;
mod decisions;
mod entries;
mod event;
mod exposure;
mod join;
mod merge;
#[cfg(test)]
mod model_tests;
mod name;
mod standing;
mod steps;
mod stored;
mod transition;

pub use self::approvals::{Exclusion, NameApproval, key_of};
pub use self::entries::{Action, CertificateEntry, Change, Details, Enrolment, TokenEntry, Usage};
pub use self::event::{Effect, Event, Issuance, Join, Lineage, NodeSummary, Rejection, Release, TokenUse};
pub use self::exposure::{Eviction, Exposure};
pub use self::name::{Holder, MOST_ADDRESSES, NameState, Owner};
pub use self::standing::{REVOKED, Standing};
pub use self::steps::LONGEST_HISTORY;
pub use self::stored::{NodeJoinDefinition, Spec};
pub use self::transition::{Transition, apply};
