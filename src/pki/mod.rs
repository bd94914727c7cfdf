//! Certificates, keys and hashes, for both programs.

mod certificates;
mod digest;

pub use self::certificates::*;
#[cfg(feature = "server")]
pub use self::digest::sha256;
pub use self::digest::{random, sha256_hex};
