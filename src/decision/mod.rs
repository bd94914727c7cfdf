//! The only place that says what a machine may have. Nothing here does I/O or reads a clock.

mod absence;
mod brake;
mod candidate;
mod decide;
mod inputs;
#[cfg(test)]
mod tests;

pub use self::absence::{Absence, absence_holds};
pub use self::brake::{Brake, BrakeState, Objection, Tally};
pub use self::candidate::Candidate;
pub use self::decide::{Decision, Purpose, decide, objections};
pub use self::inputs::{Inputs, NameSource, RunningNode};
