//! Escapes and shortens untrusted text, so that it is safe in a log, a terminal or a shell.

use std::error::Error;

/// Quotes and escapes a value for a message, cut to a length that cannot flood a log.
pub fn quoted(text: &str) -> String {
    format!("{:?}", shorten(text, 100))
}

/// Returns the text as one line of bounded length, free of terminal control codes.
pub fn printable(text: &str) -> String {
    shorten(text, 1000).chars().map(|c| if c.is_control() { ' ' } else { c }).collect()
}

/// One word for a shell, in quotes only if it needs them.
pub fn shell_word(text: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/._-:=,@+%".contains(&byte);
    if !text.is_empty() && text.bytes().all(is_plain) {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// An error with its causes, leaving out those that the text so far repeats.
pub fn causes(error: &(dyn Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |&cause| cause.source()).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

/// Returns `; did you mean "x"?` with the known word that is most like `wrong`, or nothing if none is close.
#[cfg(feature = "server")]
pub fn suggest(wrong: &str, known: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let likeness = |word: &str| strsim::jaro_winkler(&wrong.to_lowercase(), &word.to_lowercase());
    let nearest = known.into_iter().max_by(|a, b| likeness(a.as_ref()).total_cmp(&likeness(b.as_ref())));
    nearest
        .filter(|word| likeness(word.as_ref()) > 0.8)
        .map(|word| format!("; did you mean {:?}?", word.as_ref()))
        .unwrap_or_default()
}

fn shorten(text: &str, limit: usize) -> String {
    let mut short: String = text.chars().take(limit).collect();
    if short.len() < text.len() {
        short.push('…');
    }
    short
}

/// Prints a line to stderr. Unlike `eprintln!`, it survives a closed pipe.
pub fn report(line: impl std::fmt::Display) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "{line}");
}
