//! Escapes and shortens untrusted text, so that it is safe in a log, a terminal or a shell.

use std::borrow::Cow;

/// Quotes and escapes a value for a message, cut to a length that cannot flood a log.
pub fn quoted(text: &str) -> String {
    format!("{:?}", shorten(text, 100))
}

/// Makes text into one line of bounded length that cannot control a terminal.
pub fn printable(text: &str) -> String {
    escape_controls(&shorten(text, 1000).replace(|c: char| c.is_ascii_control(), " ")).into_owned()
}

/// Escapes the characters that control a terminal, hide text or change its direction, and keeps tabs and newlines. The
/// escapes are those of JSON, so a JSON text still has the same value.
pub fn escape_controls(text: &str) -> Cow<'_, str> {
    if !text.contains(is_hidden) {
        return text.into();
    }
    text.chars().map(|c| if is_hidden(c) { format!("\\u{:04x}", u32::from(c)) } else { c.to_string() }).collect()
}

pub fn is_hidden(c: char) -> bool {
    (c.is_control() && !matches!(c, '\n' | '\t'))
        || matches!(c, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}')
}

/// One word for a shell, in quotes only if it needs them.
pub fn shell_word(text: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/._-:=,@+%".contains(&byte);
    if !text.is_empty() && text.bytes().all(is_plain) {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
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
    let _ = writeln!(std::io::stderr(), "{}", escape_controls(&line.to_string()));
}
