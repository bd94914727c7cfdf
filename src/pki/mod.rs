//! Certificates, keys and hashes, for both programs.

mod ca_ids;
mod certificates;
#[cfg(feature = "server")]
pub mod cms;
mod digest;
mod pem_files;
mod signatures;

pub use self::ca_ids::*;
pub use self::certificates::*;
#[cfg(feature = "server")]
pub use self::digest::sha256;
pub use self::digest::{random, sha256_hex};
pub use self::pem_files::*;
pub use self::signatures::*;
