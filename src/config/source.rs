//! Reads the text of a config file, and finds our document in it.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::yaml::from_yaml;
use crate::system::files;

/// The largest file that is read. A ConfigMap holds 1 MiB, and the chart's manifests are under 100 KiB more.
const LARGEST_FILE: u64 = 4 << 20;

pub fn read_file(path: &Path) -> Result<String> {
    let file = File::open(path).map_err(anyhow::Error::from);
    file.and_then(read).with_context(|| format!("cannot read {}", path.display()))
}

pub fn read(from: impl Read) -> Result<String> {
    files::to_text(files::read_at_most(from, LARGEST_FILE)?)
}

/// Returns our document, padded with one empty line for each line before it, so that line numbers match the file's.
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
    for (number, line) in text.lines().enumerate() {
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
        // Check `apiVersion` too, because a kubeconfig's kind is also Config. A document that does not parse is kept if
        // it could be ours, so that its error is reported.
        documents.retain(|(_, document)| match from_yaml::<Head>(document) {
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
