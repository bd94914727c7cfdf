//! Asks the cloud, the provisioners and the ledger for what a decision needs.

mod approvals;
mod gather;
mod join;
pub mod lifecycle;
mod permits;

pub use self::gather::{Applicant, Judge, Subject, csr_lifetime, terms_of};
pub use self::permits::permit_for;
