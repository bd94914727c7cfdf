//! `aws` identifies an EC2 instance by the document that AWS signs for it. `aws-sts` shares its facts and its inventory.

#[cfg(feature = "aws")]
pub mod accounts;
#[cfg(feature = "aws")]
mod batch;
#[cfg(feature = "aws")]
pub mod certificates;
#[cfg(feature = "aws")]
pub mod document;
#[cfg(feature = "aws")]
pub mod ec2;
pub mod imds;
#[cfg(feature = "aws")]
pub mod instance;
#[cfg(feature = "aws")]
pub mod inventory;
mod prover;
#[cfg(feature = "aws")]
pub mod schema;
#[cfg(feature = "aws")]
pub mod setup;
#[cfg(feature = "aws")]
mod verifier;

pub use self::prover::PROVER;
#[cfg(feature = "aws")]
pub use self::{schema::schema, setup::SETUP, verifier::Settings};
