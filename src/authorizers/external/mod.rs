//! `external` has a plug-in, in another process, turn a proof into facts. `docs/plugin-openapi.yaml` is the contract.

#[cfg(feature = "server")]
mod plugin;
mod prover;
#[cfg(feature = "server")]
pub mod reply;
#[cfg(feature = "server")]
mod settings;
#[cfg(feature = "server")]
mod verifier;

pub use self::prover::PROVER;
#[cfg(feature = "server")]
pub use self::settings::{SETUP, Settings, schema};
