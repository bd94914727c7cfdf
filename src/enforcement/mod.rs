//! Has the API server refuse what a revoked node asks, and hold every other node to its record.
//!
//! There are three layers: an admission policy that lists the revoked names, admission webhooks, and the authorization
//! webhook. `docs/concepts/enforcement.md` says what each does.

pub mod admission_policy;
pub mod admission_review;
mod denials;
mod node_patch;
mod objects;
pub mod probe;
mod record_edits;
mod revoked_names;
pub mod webhook_config;

pub use self::denials::{denial, is_enforced, requested_node};
pub use self::revoked_names::{Edit, ListedNames, Listing, RevokedNames};
