//! The protocol of the node-authorizer that kops shipped until 1.19, with its client. `cli/kops_flags.rs` has the
//! flags of its server.

pub mod client;
mod messages;
#[cfg(feature = "aws")]
mod own_instance;
mod server;

pub use self::messages::Authorizer;
#[cfg(feature = "aws")]
pub use self::own_instance::OwnInstance;
pub use self::server::Settings;
