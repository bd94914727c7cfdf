//! Lets the flags for the cluster and the output stand anywhere on the line, as kubectl does.

use std::ffi::OsString;

const LONG: [&str; 5] = ["--kubeconfig", "--context", "--namespace", "--output", "--config"];
const SHORT: [&str; 2] = ["-n", "-o"];

/// Moves those flags from before a subcommand to behind it. clap's own global flags would also be accepted, and then
/// ignored, by the commands that do not have them.
pub fn reordered(root: &clap::Command, words: impl IntoIterator<Item = OsString>) -> Vec<OsString> {
    let mut words = words.into_iter().peekable();
    let (mut path, mut flags) = (Vec::from_iter(words.next()), Vec::new());
    let mut command = root;
    while let Some(word) = words.peek().filter(|_| command.has_subcommands()) {
        let text = word.to_string_lossy();
        if LONG.contains(&&*text) || SHORT.contains(&&*text) {
            flags.extend(words.by_ref().take(2));
        } else if text.split_once('=').is_some_and(|(flag, _)| LONG.contains(&flag))
            || SHORT.iter().any(|flag| text.starts_with(flag))
        {
            flags.extend(words.next());
        } else if let Some(subcommand) = command.find_subcommand(word) {
            command = subcommand;
            path.extend(words.next());
        } else {
            return path.into_iter().chain(words).chain(flags).collect();
        }
    }
    path.into_iter().chain(flags).chain(words).collect()
}
