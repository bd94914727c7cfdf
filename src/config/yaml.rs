//! Parses YAML in the way that every file of the admin's is parsed, and improves the parser's messages.

use anyhow::{Result, anyhow};
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_path_to_error::{Segment, Track};
use serde_saphyr::{Location, MessageFormatter, UserMessageFormatter};

use crate::settings::SettingProblem;
use crate::text::{odd_space, printable, suggest};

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
    serde_saphyr::from_str_with_options(without_empty_end(text), yaml_options()).map_err(|error| {
        let mut message = in_users_terms(&error.render_with_formatter(&UserMessageFormatter));
        let place = error.location().and_then(line_and_column);
        // What comes after the error's own line, and the one below it, cannot be its cause.
        let before: String = text.split_inclusive('\n').take(place.map_or(usize::MAX, |(line, _)| line + 1)).collect();
        message.extend(odd_space(&before).map(|odd| format!("; {odd}")));
        anyhow!(YamlError { message, place })
    })
}

/// Takes off a last `---` that nothing follows, which the parser would count as a second document.
fn without_empty_end(text: &str) -> &str {
    let is_blank = |line: &str| line.split('#').next().unwrap_or_default().trim().is_empty();
    let before = text.rsplit_once("\n---").filter(|(_, after)| after.lines().all(is_blank));
    before.and_then(|(before, _)| text.get(..=before.len())).unwrap_or(text)
}

/// Parses a config that was generated as JSON. Its lines mean nothing to the user, so an error has keys in their place.
pub fn from_generated<T: DeserializeOwned>(json: &str) -> Result<T> {
    let mut track = Track::new();
    let outcome = serde_saphyr::with_deserializer_from_str_with_options(json, yaml_options(), |deserializer| {
        T::deserialize(serde_path_to_error::Deserializer::new(deserializer, &mut track))
    });
    outcome.map_err(|error| {
        let config: Value = serde_json::from_str(json).unwrap_or_default();
        let path = track.path();
        let segments: Vec<&Segment> = path.iter().collect();
        let (rule, keys) = match segments.as_slice() {
            [Segment::Map { key }, Segment::Seq { index }, rest @ ..] if key == "rules" => {
                let name = config.pointer(&format!("/rules/{index}/name")).and_then(Value::as_str);
                (name, if name.is_some() { rest } else { &segments })
            }
            all => (None, all),
        };
        let message = in_users_terms(&printable(&UserMessageFormatter.format_message(&error)));
        let problem = keys.iter().rfold(SettingProblem::from(message), |problem, segment| match segment {
            Segment::Map { key } => problem.at_key(key),
            _ => problem,
        });
        rule.into_iter().fold(problem, SettingProblem::in_rule).into()
    })
}

pub fn line_and_column(at: Location) -> Option<(usize, usize)> {
    usize::try_from(at.line()).ok().zip(usize::try_from(at.column()).ok())
}

/// The parser's message, with the names of Rust's types put into words, and a likely spelling for an unknown key.
fn in_users_terms(message: &str) -> String {
    const WORDS: [(&str, &str); 7] = [
        ("unknown variant", "unknown value"),
        ("externally tagged enum expected scalar or mapping", "expected a single word"),
        ("a nonzero u16", "a nonzero number, up to 65535"),
        ("invalid u16", "expected a whole number, up to 65535,"),
        ("unit value", "nothing"),
        ("mapping start", "a block of keys and values"),
        ("sequence start", "a list"),
    ];
    let message = WORDS.iter().fold(message.to_owned(), |message, (rust, words)| message.replace(rust, words));
    let unknown = message.split_once("unknown field `").and_then(|(_, rest)| rest.split_once('`'));
    let hint =
        unknown.map(|(field, known)| suggest(field, known.split(|c: char| !c.is_ascii_alphanumeric() && c != '-')));
    format!("{message}{}", hint.unwrap_or_default())
}
