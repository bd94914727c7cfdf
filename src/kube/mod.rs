//! Talks to the Kubernetes API server.

pub mod access;
mod client;
pub mod csr;
#[cfg(test)]
pub mod definitions;
mod kubeconfig;
pub mod watch;

pub use self::access::Right;
pub use self::client::{
    CallError, call, certificate_fingerprint, client, connect, connect_with, list_in_pages, probe, user_config,
};
pub use self::kubeconfig::read as read_kubeconfig;
