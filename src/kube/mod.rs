//! Talks to the Kubernetes API server.

pub mod access;
pub mod api_servers;
mod calls;
mod clamped;
mod client;
pub mod clocks;
pub mod csr;
#[cfg(test)]
pub mod definitions;
mod kubeconfig;
pub mod pods;
pub mod start_times;
pub mod watch;

pub use self::access::{Right, certificate_fingerprint};
pub use self::calls::{CallError, ahead_of_queue, call, create, list_in_pages, list_matching, own_user, probe};
pub use self::clamped::Clamped;
pub use self::client::{client, connect_with, server_config, user_config};
pub use self::kubeconfig::{current_cluster, read as read_kubeconfig};
