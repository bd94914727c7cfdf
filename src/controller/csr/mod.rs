//! Approves or denies the CSRs of our tokens and our nodes, and records the certificates that result.

mod approver;
mod kubelets;
mod other_tokens;
mod queue;
mod signed;
mod tokens;
mod verdict;

pub use self::approver::run;
