//! The wire formats in which a machine can ask to join. Each folder turns its format into one join, and back.
//!
//! `Config::protocols` has the list of those that a server speaks.

pub mod kops_legacy;
pub mod kubeconfig;
pub mod nodeup;
mod pipeline;
mod protocol;
pub mod v1;

pub use self::pipeline::Pipeline;
pub use self::protocol::{Call, Protocol, ServerSetup};
