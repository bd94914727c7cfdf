//! Certificates, keys and hashes, for both programs.

mod certificates;
mod digest;

pub use self::certificates::*;
pub use self::digest::{random, sha256, sha256_hex};
