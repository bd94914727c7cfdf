//! What the admin's commands do only on a terminal: colour, progress bars and questions.

use std::io::Write;

use anstream::{AutoStream, ColorChoice};
use anstyle::{AnsiColor, Style};
use anyhow::{Context, Result};
use futures::StreamExt;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// The words that are coloured when they start a line or a table's cell.
const WORDS: [(AnsiColor, &str); 3] = [
    (AnsiColor::Green, "ok allow joined running enforced adopted moved"),
    (AnsiColor::Yellow, "warning retry absent released no-secret skipped changed unknown stopped drifted"),
    (
        AnsiColor::Red,
        "error FAIL NO deny denied revoked retired rejected refused failed: expired silent unready held off",
    ),
];

/// What separates two cells of a table.
pub const GAP: &str = "   ";

/// Colours text for stdout, if that is a terminal and `NO_COLOR` is not set. The text must already be escaped.
pub fn colour(text: &str) -> String {
    if AutoStream::choice(&std::io::stdout()) == ColorChoice::Never {
        return text.to_owned();
    }
    text.split('\n').map(colour_line).collect::<Vec<_>>().join("\n")
}

fn colour_line(line: &str) -> String {
    if line.contains(GAP) && line.chars().all(|c| c.is_ascii_uppercase() || c == ' ') {
        let bold = Style::new().bold();
        return format!("{bold}{line}{bold:#}");
    }
    let colour_cell = |cell: &str| {
        let word = cell.split_whitespace().next().unwrap_or_default();
        let found = WORDS.iter().find(|(_, words)| words.split(' ').any(|known| known == word));
        let Some(style) = found.map(|(colour, _)| colour.on_default()) else { return cell.to_owned() };
        cell.replacen(word, &format!("{style}{word}{style:#}"), 1)
    };
    line.split(GAP).map(colour_cell).collect::<Vec<_>>().join(GAP)
}

/// A bar on stderr, which is drawn only if that is a terminal, and is cleared when it is dropped.
pub fn progress(what: &'static str, total: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} [{bar:30}] {pos}/{len}, {eta} left");
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ");
    ProgressBar::new(total as u64).with_style(style).with_message(what).with_finish(ProgressFinish::AndClear)
}

/// Runs the jobs, up to `at_once` at a time, behind a bar. The results are in the order of the jobs.
pub async fn with_progress<T>(
    what: &'static str,
    at_once: usize,
    jobs: impl ExactSizeIterator<Item = impl Future<Output = T>>,
) -> Vec<T> {
    let bar = progress(what, jobs.len());
    futures::stream::iter(jobs).buffered(at_once).inspect(|_| bar.inc(1)).collect().await
}

/// Asks on stderr, and reads a line. `None` means that the input has ended.
pub fn ask(prompt: &str) -> Result<Option<String>> {
    let _ = write!(std::io::stderr(), "{prompt}: ");
    let mut answer = String::new();
    let length = std::io::stdin().read_line(&mut answer).context("cannot read the answer")?;
    Ok((length > 0).then(|| answer.trim().to_owned()))
}
