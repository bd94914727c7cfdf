//! Writes values into the YAML that `init` generates. The files have comments, so no serializer can write them whole.

/// A YAML value that Helm, cloud-init and the server all read as this text. Plain words and paths go without quotes.
pub fn yaml_text(text: &str) -> String {
    let is_plain = text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '/')
        && text.ends_with(|c: char| c.is_ascii_alphanumeric())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-@".contains(&byte))
        && !["y", "n", "yes", "no", "on", "off", "true", "false", "null", "inf", "infinity", "nan"]
            .contains(&text.to_ascii_lowercase().as_str());
    if is_plain { text.to_owned() } else { serde_json::Value::from(text).to_string() }
}

/// Formats a single value as a scalar, and several as a list.
pub fn yaml_values(values: &[String]) -> String {
    match values {
        [one] => yaml_text(one),
        several => format!("[{}]", several.iter().map(|value| yaml_text(value)).collect::<Vec<_>>().join(", ")),
    }
}

/// The lines of `text`, each after this many spaces, with no newline at the end.
pub fn indent(text: &str, spaces: usize) -> String {
    text.lines().map(|line| format!("{:spaces$}{line}", "")).collect::<Vec<_>>().join("\n")
}
