//! `aws-sts` identifies an EC2 instance by a GetCallerIdentity call that it signs, and that the server sends.

#[cfg(feature = "aws")]
pub mod call;
#[cfg(feature = "aws")]
pub mod nodeup;
mod prover;
#[cfg(feature = "aws")]
mod setup;
pub mod signed_call;
#[cfg(feature = "aws")]
pub mod sts;
#[cfg(feature = "aws")]
mod verifier;

pub use self::prover::PROVER;
#[cfg(feature = "aws")]
pub use self::{setup::SETUP, verifier::Settings};
#[cfg(feature = "aws")]
pub use crate::authorizers::aws::schema::schema;
