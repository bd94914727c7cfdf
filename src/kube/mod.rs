//! Talks to the Kubernetes API server.

mod client;
pub mod watch;

pub use self::client::*;
