//! The one reconciler for a record. It keeps each record in step with its machine, and its Node, its tokens and the
//! API server's enforcement in step with the record.
//!
//! Those are two steps with a queue each, so that a slow cloud holds up no label and no token.

mod absences;
mod adoption;
mod batch;
mod history;
pub mod labels;
mod machines;
mod pace;
mod review;
mod revocations;
mod run;
mod tokens;
mod webhooks;

pub use self::run::Reconciler;
