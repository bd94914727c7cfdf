//! The one decision, as its callers see it. `src/decision/tests.rs` has its table of cases.

mod brake;
mod previews;
