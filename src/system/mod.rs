//! What the programs need of the operating system: files, the time and background tasks.

pub mod files;
#[cfg(feature = "server")]
pub mod tasks;
#[cfg(feature = "server")]
pub mod time;
