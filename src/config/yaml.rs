//! Parses YAML in the way that every file of the admin's is parsed, and improves the parser's messages.

use anyhow::{Result, anyhow};
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_path_to_error::{Segment, Track};

use crate::text::suggest;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct YamlError {
    pub message: String,
    /// The line and the column.
    pub place: Option<(usize, usize)>,
}

/// With these, an account ID keeps its leading zeros and `no` stays a word. Errors quote no line of the file, because
/// a file that was given by mistake could hold a secret.
pub fn yaml_options() -> serde_saphyr::Options {
    serde_saphyr::options! {
        leading_zero_numbers_as_strings: true,
        underscored_numbers_as_strings: true,
        strict_booleans: true,
        with_snippet: false,
        // Any number of rules may share one anchor. The limits on the size of the result still apply.
        budget: serde_saphyr::budget! { enforce_alias_anchor_ratio: false },
    }
}

pub fn from_yaml<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_saphyr::from_str_with_options(text, yaml_options()).map_err(|error| {
        let place =
            error.location().and_then(|at| usize::try_from(at.line()).ok().zip(usize::try_from(at.column()).ok()));
        anyhow!(YamlError { message: with_suggestion(&in_users_terms(&error)), place })
    })
}

/// A parser's message, with a likely spelling added if it is about an unknown key.
fn with_suggestion(message: &str) -> String {
    let hint = message
        .split_once("unknown field `")
        .and_then(|(_, rest)| rest.split_once('`'))
        .map(|(field, known)| suggest(field, known.split(|c: char| !c.is_ascii_alphanumeric() && c != '-')));
    format!("{message}{}", hint.unwrap_or_default())
}

/// Rewrites a parser's message about a config that was generated as JSON. It replaces the line and column with the
/// keys that lead there, in the form that `place::of_message` follows.
pub fn with_keys_for_place<T: DeserializeOwned>(message: &str, generated: &str) -> String {
    let mut track = Track::new();
    let _ = serde_saphyr::with_deserializer_from_str_with_options(generated, yaml_options(), |deserializer| {
        T::deserialize(serde_path_to_error::Deserializer::new(deserializer, &mut track))
    });
    let config: Value = serde_json::from_str(generated).unwrap_or_default();
    let mut parts: Vec<String> = Vec::new();
    for segment in &track.path() {
        match segment {
            Segment::Map { key } => parts.push(key.clone()),
            Segment::Seq { index } if parts == ["rules"] => {
                if let Some(name) = config.pointer(&format!("/rules/{index}/name")) {
                    parts = vec![format!("rule {name}")];
                }
            }
            _ => {}
        }
    }
    let (cause, rest) = message.rsplit_once(" at line ").unwrap_or((message, ""));
    let suggestion = rest.trim_start_matches(|c: char| c != ';');
    parts.push(format!("{cause}{suggestion}"));
    parts.join(": ")
}

/// The parser's message, with the names of Rust's types put into words.
fn in_users_terms(error: &serde_saphyr::Error) -> String {
    const WORDS: [(&str, &str); 7] = [
        ("unknown variant", "unknown value"),
        ("externally tagged enum expected scalar or mapping", "expected a single word"),
        ("a nonzero u16", "a nonzero number, up to 65535"),
        ("invalid u16", "expected a whole number, up to 65535,"),
        ("unit value", "nothing"),
        ("mapping start", "a block of keys and values"),
        ("sequence start", "a list"),
    ];
    let message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
    WORDS.iter().fold(message, |message, (rust, words)| message.replace(rust, words))
}
