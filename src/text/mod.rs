//! Text that people read and write: safe messages, and durations.

pub mod duration;
mod escape;

pub use self::escape::*;
