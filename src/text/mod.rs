//! Text that people read and write: safe messages, durations and byte-order marks.

mod checked;
pub mod duration;
mod errors;
mod escape;

pub(crate) use self::checked::{checked_text, try_from_string};
pub use self::errors::*;
pub use self::escape::*;

/// Takes off the byte-order mark with which Windows programs start a UTF-8 file.
pub fn without_bom(text: &str) -> &str {
    text.trim_start_matches('\u{feff}')
}
