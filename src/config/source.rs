//! The text of a config file: finding our document in it, and the place that a message is about.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use serde_path_to_error::{Segment, Track};

use super::{Config, yaml_options};
use crate::text::suggest;

/// A ConfigMap holds 1 MiB, and the chart's manifests are under 100 KiB more.
const LARGEST_FILE: u64 = 4 << 20;

pub fn read_file(path: &Path) -> Result<String> {
    let file = File::open(path).map_err(anyhow::Error::from);
    file.and_then(read).with_context(|| format!("cannot read {}", path.display()))
}

/// Reads no further than the limit.
pub fn read(from: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    from.take(LARGEST_FILE + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= LARGEST_FILE, "a config may have 4 MiB at most");
    Ok(io::read_to_string(bytes.as_slice())?)
}

/// Our document, after as many empty lines as come before it in the file, so that line numbers hold.
pub fn our_document(text: &str) -> Result<String> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Head {
        api_version: String,
        kind: String,
    }

    // Each document, with the number of lines that come before it.
    let mut documents = Vec::new();
    let mut current = (0, String::new());
    for (number, line) in text.trim_start_matches('\u{feff}').lines().enumerate() {
        if line.strip_prefix("---").is_some_and(|rest| rest.is_empty() || rest.starts_with([' ', '\t'])) {
            documents.push(std::mem::replace(&mut current, (number, String::new())));
        }
        current.1.extend([line, "\n"]);
    }
    documents.push(current);
    let is_blank =
        |line: &str| line.starts_with('%') || matches!(line.split('#').next().map(str::trim), Some("" | "---" | "..."));
    documents.retain(|(_, document)| !document.lines().all(is_blank));
    if documents.len() > 1 {
        // A kubeconfig's kind is Config too. One that does not parse is kept if it could be ours, for its error.
        documents.retain(|(_, document)| match serde_saphyr::from_str::<Head>(document) {
            Ok(head) => head.kind == "Config" && head.api_version.starts_with("nodeauthorizer.dev/"),
            Err(_) => document.contains("nodeauthorizer.dev/"),
        });
    }
    let Some((lines_before, document)) = documents.pop() else {
        bail!("it has no document of the kind Config in nodeauthorizer.dev/v1")
    };
    ensure!(documents.is_empty(), "it has more than one document of the kind Config in nodeauthorizer.dev/v1");
    Ok("\n".repeat(lines_before) + &document)
}

/// A parser's message, with a likely spelling added if it is about an unknown key.
pub fn with_suggestion(message: &str) -> String {
    let hint = message
        .split_once("unknown field `")
        .and_then(|(_, rest)| rest.split_once('`'))
        .map(|(field, known)| suggest(field, known.split(|c: char| !c.is_ascii_alphanumeric() && c != '-')));
    format!("{message}{}", hint.unwrap_or_default())
}

/// A parser's message about a config that was generated as JSON. The line and column give way to the keys that lead
/// there, in the form that [`place`] follows.
pub fn with_keys_for_place(message: &str, generated: &str) -> String {
    let mut track = Track::new();
    let _ = serde_saphyr::with_deserializer_from_str_with_options(generated, yaml_options(), |deserializer| {
        Config::deserialize(serde_path_to_error::Deserializer::new(deserializer, &mut track))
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

/// The line and column of a message such as `rule "a": match: vpc: …` or `cluster.name: …`, found by following its
/// keys through the text for as long as they are there.
pub fn place(document: &str, message: &str) -> Option<(usize, usize)> {
    let mut words = Vec::new();
    for part in message.split(": ") {
        match part
            .strip_prefix("rule ")
            .or_else(|| part.strip_prefix("unknown key "))
            .and_then(|rest| rest.split('"').nth(1))
        {
            Some(name) if part.starts_with("rule ") => words.extend(["rules", name]),
            Some(name) => words.push(name),
            None if part.contains(' ') => break,
            None => words.extend(part.split('.')),
        }
    }
    let is_part_of_word = |c: char| c.is_alphanumeric() || "-_./".contains(c);
    let mut found = None;
    let mut searched_to = None;
    let rule = words.get(1).copied().filter(|_| words.first() == Some(&"rules"));
    for (index, word) in words.into_iter().enumerate() {
        let is_whole = |at: &usize| {
            let (before, after) =
                (document.get(..*at).unwrap_or_default(), document.get(at + word.len()..).unwrap_or_default());
            let is_in_comment = before.rsplit('\n').next().is_some_and(|line| line.contains('#'));
            let is_a_name = before.trim_end_matches([' ', '"', '\'', ':']).ends_with("name");
            !before.ends_with(is_part_of_word)
                && !after.starts_with(is_part_of_word)
                && !is_in_comment
                && (index != 1 || rule.is_none() || is_a_name)
        };
        match document.match_indices(word).map(|(at, _)| at).filter(|at| Some(*at) > searched_to).find(is_whole) {
            Some(at) => found = Some(at),
            None => break,
        }
        // Helm sorts keys, so some of a rule's come before its name.
        searched_to = if index == 1 && rule.is_some() { found.map(|at| start_of_item(document, at)) } else { found };
    }
    let before = document.get(..found?)?;
    Some((before.matches('\n').count() + 1, before.rsplit('\n').next()?.chars().count() + 1))
}

/// Where the list item starts that has a key on the line of `at`.
fn start_of_item(document: &str, at: usize) -> usize {
    let indent = |line: &str| line.len() - line.trim_start().len();
    let before = document.get(..at).unwrap_or_default();
    let mut lines = before.rsplit('\n');
    let own = lines.next().unwrap_or_default();
    let mut start = at - own.len();
    if !own.trim_start().starts_with("- ") {
        for line in lines {
            start = start.saturating_sub(line.len() + 1);
            if line.trim_start().starts_with("- ") && indent(line) < indent(own) {
                return start;
            }
        }
    }
    at - own.len()
}
