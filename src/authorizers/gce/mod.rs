//! `gce` identifies a Compute Engine VM by the token that Google signs for each request.

#[cfg(feature = "server")]
mod api;
#[cfg(feature = "server")]
mod instance;
#[cfg(feature = "server")]
mod keys;
#[cfg(feature = "server")]
pub mod nodeup;
mod prover;
#[cfg(feature = "server")]
mod schema;
#[cfg(feature = "server")]
mod setup;
#[cfg(feature = "server")]
mod token;
#[cfg(feature = "server")]
mod verifier;

pub use self::prover::PROVER;
#[cfg(feature = "server")]
pub use self::{schema::schema, setup::SETUP, verifier::Settings};
