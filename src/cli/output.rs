//! How the admin's commands print: as text, JSON or YAML, and always with control characters escaped.

use std::io::Write;

use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde_json::Value;

use super::terminal::colour;
use crate::text::{escape_controls, report, without_type_names};

/// How many names a sentence lists.
const MOST_NAMES: usize = 10;

#[derive(Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
    Yaml,
    /// For `list`: more columns
    Wide,
    /// For `list`: only the names
    Name,
    /// For `list`, `pending` and `history`
    Csv,
}

#[derive(Clone, Copy, clap::Args)]
pub struct Output {
    /// The format of the output
    #[arg(long, short, value_name = "FORMAT", global = true, default_value = "text")]
    #[arg(value_parser = PossibleValuesParser::new(["text", "json", "yaml"]).try_map(|name| Format::from_str(&name, false)))]
    pub output: Format,
}

impl Output {
    pub fn print(self, text: impl std::fmt::Display, json: &Value) {
        let _ = writeln!(std::io::stdout(), "{}", self.render(text, json));
    }

    /// Prints the sections of one node as they are, and those of several as one text or one array.
    pub fn print_each(self, is_one: bool, separator: &str, items: Vec<(String, Value)>) {
        let (texts, mut values): (Vec<String>, Vec<Value>) = items.into_iter().unzip();
        let json = values.pop_if(|_| is_one).unwrap_or_else(|| values.into());
        self.print(texts.join(separator), &json);
    }

    /// Prints items as one array in JSON or YAML, without holding them.
    pub fn print_array<E>(self, items: impl Iterator<Item = Result<Value, E>>) -> Result<(), E> {
        let mut items = items.peekable();
        if self.output != Format::Yaml || items.peek().is_none() {
            return say_json_array("", ["", ""], items);
        }
        // Arrays of one item, one after the other, are one array in YAML.
        items.try_for_each(|item| item.map(|item| self.print("", &Value::Array(vec![item]))))
    }

    /// Prints one item of a stream: a line of text or of JSON, or a YAML document.
    pub fn print_one_of_many(self, text: impl std::fmt::Display, json: &Value) -> std::io::Result<()> {
        match self.output {
            Format::Json => writeln!(std::io::stdout(), "{}", escape_controls(&json.to_string())),
            Format::Yaml => writeln!(std::io::stdout(), "---\n{}", self.render(text, json)),
            _ => writeln!(std::io::stdout(), "{}", self.render(text, json)),
        }
    }

    fn render(self, text: impl std::fmt::Display, json: &Value) -> String {
        let data = match self.output {
            Format::Json => format!("{json:#}"),
            // JSON is YAML too.
            Format::Yaml => serde_saphyr::to_string(json).unwrap_or_else(|_| json.to_string()),
            Format::Text | Format::Wide | Format::Name | Format::Csv => {
                return colour(&escape_controls(&text.to_string()));
            }
        };
        escape_controls(data.trim_end_matches('\n')).into_owned()
    }
}

/// Prints a line to stdout. Unlike `println!`, it survives a closed pipe.
pub fn say(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{}", escape_controls(&line.to_string()));
}

/// Prints a warning to stderr.
pub fn warn(text: impl std::fmt::Display) {
    report(format_args!("node-authorizer: warning: {}", without_type_names(&text.to_string())));
}

/// Prints a JSON array as `{:#}` would, without holding its items. `before` and `after` surround it on its own lines,
/// which are indented by `indent`.
pub fn say_json_array<E>(
    indent: &str,
    [before, after]: [&str; 2],
    items: impl Iterator<Item = Result<Value, E>>,
) -> Result<(), E> {
    let mut items = items.peekable();
    if items.peek().is_none() {
        say(format_args!("{indent}{before}[]{after}"));
        return Ok(());
    }
    say(format_args!("{indent}{before}["));
    while let Some(item) = items.next() {
        let text = format!("{:#}", item?).replace('\n', &format!("\n{indent}  "));
        say(format_args!("{indent}  {text}{}", if items.peek().is_some() { "," } else { "" }));
    }
    say(format_args!("{indent}]{after}"));
    Ok(())
}

/// Such as `1 node` or `3 nodes`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The first few names in order, and how many more there are.
pub fn some_of(names: &[String]) -> Option<String> {
    let mut names = names.to_vec();
    names.sort();
    let more = names.len().saturating_sub(MOST_NAMES);
    names.truncate(MOST_NAMES);
    let rest = if more > 0 { format!(" and {more} more") } else { String::new() };
    (!names.is_empty()).then(|| format!("{}{rest}", names.join(", ")))
}
