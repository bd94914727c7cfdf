//! Asks the cloud, the provisioners and the ledger for what a decision needs.

mod adoption;
mod approvals;
mod gather;
mod join;
pub mod lifecycle;
mod permits;

pub use self::adoption::{Adoption, Obstacle, RunningMachine};
pub use self::approvals::is_waiting;
pub use self::gather::{Judge, csr_lifetime, terms_of};
pub use self::permits::permit_for;
