//! `azure` identifies a VM by the attested document that Azure signs for each request, and then asks ARM about it.

#[cfg(feature = "server")]
mod arm;
#[cfg(feature = "server")]
pub mod document;
#[cfg(feature = "server")]
mod inventory;
#[cfg(feature = "server")]
mod issuers;
#[cfg(feature = "server")]
mod listings;
mod proof;
mod prover;
#[cfg(feature = "server")]
pub mod resource;
#[cfg(feature = "server")]
mod schema;
#[cfg(feature = "server")]
mod setup;
#[cfg(feature = "server")]
mod verifier;
#[cfg(feature = "server")]
mod vm;

pub use self::prover::PROVER;
#[cfg(feature = "server")]
pub use self::{schema::schema, setup::SETUP, verifier::Settings};
