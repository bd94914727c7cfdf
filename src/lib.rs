//! Lets a freshly booted machine join a Kubernetes cluster with no shared secret.
//!
//! The product's interfaces are its two programs and its HTTP API. This library only holds their code, which
//! `docs/develop/architecture.md` describes.

mod authorizers;
mod client;
mod outbound;
mod pki;
mod system;
mod text;
mod wire;

#[cfg(feature = "server")]
mod admission;
#[cfg(feature = "server")]
mod cli;
#[cfg(feature = "server")]
mod cloud;
#[cfg(feature = "server")]
mod config;
#[cfg(feature = "server")]
mod controller;
#[cfg(feature = "server")]
mod decision;
#[cfg(feature = "server")]
mod enforcement;
#[cfg(feature = "server")]
mod gates;
#[cfg(feature = "server")]
mod history;
#[cfg(feature = "server")]
mod issuer;
#[cfg(feature = "server")]
mod judge;
#[cfg(feature = "server")]
mod kube;
#[cfg(feature = "server")]
mod ledger;
#[cfg(feature = "server")]
mod limits;
#[cfg(feature = "server")]
mod machine;
#[cfg(feature = "server")]
mod net;
#[cfg(feature = "server")]
mod policy;
#[cfg(feature = "server")]
mod protocols;
#[cfg(feature = "server")]
mod server;
#[cfg(feature = "server")]
mod settings;
#[cfg(feature = "server")]
mod signers;
#[cfg(feature = "server")]
mod telemetry;

#[cfg(any(forbidden_calls, fuzzing))]
mod checks;

#[cfg(fuzzing)]
pub use checks::fuzzing;
#[cfg(feature = "server")]
pub use cli::main as node_authorizer;
pub use client::main as node_join;
