//! Talks to the Kubernetes API server.

pub mod access;
mod calls;
mod client;
pub mod clocks;
pub mod csr;
#[cfg(test)]
pub mod definitions;
mod kubeconfig;
pub mod watch;

pub use self::access::{Right, certificate_fingerprint};
pub use self::calls::{CallError, call, create, list_in_pages, probe};
pub use self::client::{client, connect, connect_with, user_config};
pub use self::kubeconfig::read as read_kubeconfig;
