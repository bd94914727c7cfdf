//! The programs, tested from outside. The folders follow those of `src/`.
//!
//! A test that needs more than this machine has is in a module that is named for its tier, such as `cluster`.
//! `tests/run` skips a tier by that name.
#![allow(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::string_slice, clippy::unwrap_used)]

#[macro_use]
mod support;

mod authorizers;
mod cli;
mod client;
mod config;
mod controller;
mod decision;
mod deploy;
mod enforcement;
mod gates;
mod issuer;
mod kubelet;
mod layout;
mod ledger;
mod manual;
mod net;
mod policy;
mod protocols;
mod released;
mod server;
mod signers;
mod telemetry;
