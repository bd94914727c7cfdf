//! `alwaysallow` believes every caller. It is for trials, and for networks or mutual TLS that vouch for machines.

mod prover;
#[cfg(feature = "server")]
mod verifier;

pub use self::prover::PROVER;
#[cfg(feature = "server")]
pub use self::verifier::{SETUP, Settings, schema};
