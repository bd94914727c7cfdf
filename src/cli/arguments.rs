//! Lets the flags for the cluster and the output stand anywhere on the line, as kubectl does.

use std::ffi::{OsStr, OsString};

const LONG: [&str; 5] = ["--kubeconfig", "--context", "--namespace", "--output", "--config"];
const SHORT: [&str; 2] = ["-n", "-o"];

/// Moves those flags from before a subcommand to behind it. clap's own global flags would also be accepted, and then
/// ignored, by the commands that do not have them.
pub fn reordered(root: &clap::Command, words: impl IntoIterator<Item = OsString>) -> Vec<OsString> {
    let mut words = words.into_iter().peekable();
    let (mut path, mut flags) = (Vec::from_iter(words.next()), Vec::new());
    let mut command = root;
    while let Some(word) = words.peek().filter(|_| command.has_subcommands()) {
        if let Some(length) = flag_length(word) {
            flags.extend(words.by_ref().take(length));
        } else if let Some(subcommand) = command.find_subcommand(word) {
            command = subcommand;
            path.extend(words.next());
        } else {
            return path.into_iter().chain(words).chain(flags).collect();
        }
    }
    path.into_iter().chain(flags).chain(words).collect()
}

/// Only those flags, each with its value.
pub fn shared_flags(words: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let (mut words, mut flags) = (words.peekable(), Vec::new());
    while let Some(word) = words.peek() {
        match flag_length(word) {
            Some(length) => flags.extend(words.by_ref().take(length)),
            None => _ = words.next(),
        }
    }
    flags
}

/// How many words the flag and its value are, if this word starts one.
fn flag_length(word: &OsStr) -> Option<usize> {
    let text = word.to_string_lossy();
    if LONG.contains(&&*text) || SHORT.contains(&&*text) {
        return Some(2);
    }
    let is_long = text.split_once('=').is_some_and(|(flag, _)| LONG.contains(&flag));
    (is_long || SHORT.iter().any(|flag| text.starts_with(flag))).then_some(1)
}
