//! The conditions of the rule that `init` writes, and the names that are made from them.

use std::collections::BTreeMap;

/// The allowed values of each key, as `--match` gives them. A machine needs to match only one of a key's values.
#[derive(Default)]
pub struct RuleDraft(BTreeMap<String, Vec<String>>);

impl RuleDraft {
    pub fn add(&mut self, key: &str, value: Option<String>) {
        if let Some(value) = value {
            self.0.entry(key.to_owned()).or_default().push(value);
        }
    }

    pub fn has(&self, key: &str) -> bool {
        self.0.contains_key(key) || self.entries(key).next().is_some()
    }

    pub fn all(&self, key: &str) -> &[String] {
        self.0.get(key).map(Vec::as_slice).unwrap_or_default()
    }

    pub fn first(&self, key: &str) -> Option<&str> {
        self.all(key).first().map(String::as_str)
    }

    /// The entries of a map such as `tags`, with the values that each may have.
    pub fn entries(&self, map: &str) -> impl Iterator<Item = (&str, &[String])> {
        let prefix = format!("{map}.");
        self.0.iter().filter_map(move |(key, values)| Some((key.strip_prefix(&prefix)?, values.as_slice())))
    }

    /// For each entry of a map, a value that satisfies it.
    pub fn first_entries(&self, map: &str) -> impl Iterator<Item = (&str, &str)> {
        self.entries(map).filter_map(|(key, values)| Some((key, values.first()?.as_str())))
    }
}

/// A name of at most `length` characters that every cloud and Kubernetes take: lower case, starting with a letter.
pub fn label(text: &str, length: usize) -> String {
    let plain = text.to_ascii_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    let prefix = if plain.starts_with(|c: char| c.is_ascii_lowercase()) { "" } else { "k" };
    prefix.chars().chain(plain.chars()).take(length).collect::<String>().trim_end_matches('-').to_owned()
}

/// The name at the end of an ARN or a path.
pub fn last_part(text: &str) -> &str {
    text.rsplit('/').next().unwrap_or(text)
}
