//! `approval` identifies a machine by a key that it made itself, and whose fingerprint the admin has approved.

mod proof;
mod prover;
#[cfg(feature = "server")]
pub mod verifier;

pub use self::prover::PROVER;
#[cfg(feature = "server")]
pub use self::verifier::{SETUP, Settings, schema};
