//! `x509` identifies a machine by its own TLS client certificate, from a device CA.

mod prover;
#[cfg(feature = "server")]
mod verifier;

pub use self::prover::PROVER;
#[cfg(feature = "server")]
pub use self::verifier::{SETUP, Settings, schema};
