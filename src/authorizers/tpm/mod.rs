//! `tpm` identifies a machine by its TPM's endorsement key. The server encrypts a secret to that key, and the machine
//! shows that its TPM could decrypt it.
//!
//! Section numbers are those of the TPM 2.0 Library specification.

#[cfg(feature = "server")]
pub mod certificates;
#[cfg(feature = "server")]
mod challenge;
#[cfg(feature = "server")]
pub mod credential;
mod device;
pub mod endorsement;
mod marshal;
mod proof;
mod prover;
pub mod public;
#[cfg(feature = "server")]
mod verifier;

pub use self::prover::PROVER;
#[cfg(feature = "server")]
pub use self::verifier::{SETUP, Settings, schema};
