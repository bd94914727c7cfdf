//! Judges and signs the CSRs of our tokens and our nodes, and records the certificates that others sign.

mod approver;
mod kubelets;
mod other_tokens;
mod queue;
mod signed;
mod signing;
mod tokens;
mod verdict;

pub use self::approver::run;
