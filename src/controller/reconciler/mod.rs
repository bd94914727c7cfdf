//! The one reconciler for a record. It keeps each record in step with its machine, and its Node and tokens in step
//! with the record.
//!
//! Those are two steps with a queue each, so that a slow cloud holds up no label and no token.

mod absences;
pub mod labels;
mod machines;
mod pace;
mod review;
mod run;
mod tokens;

pub use self::run::Reconciler;
