//! What the admin's commands share: the cluster to use, and how to print.

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use jiff::Timestamp;
use serde_json::Value;

use super::terminal::{GAP, colour};
use crate::duration;
use crate::text::{escape_controls, printable, report};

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
}

#[derive(Clone, Copy, clap::Args)]
pub struct Output {
    /// For a terminal, or for a program
    #[arg(long, short, value_name = "FORMAT", global = true, default_value = "text")]
    #[arg(value_parser = PossibleValuesParser::new(["text", "json", "yaml"]).try_map(|name| Format::from_str(&name, false)))]
    pub output: Format,
}

impl Output {
    pub fn print(self, text: impl std::fmt::Display, json: &Value) {
        let _ = writeln!(std::io::stdout(), "{}", self.render(text, json));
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
            Format::Text | Format::Wide | Format::Name => return colour(&escape_controls(&text.to_string())),
        };
        escape_controls(data.trim_end_matches('\n')).into_owned()
    }
}

#[derive(clap::Args)]
pub struct Cluster {
    /// The cluster [default: $KUBECONFIG, ~/.kube/config, or the pod's account]
    #[arg(long, value_name = "FILE", global = true)]
    kubeconfig: Option<PathBuf>,

    /// The kubeconfig's context [default: its current one]
    #[arg(long, value_name = "NAME", global = true)]
    context: Option<String>,
}

impl Cluster {
    /// The name that the kubeconfig has for the cluster.
    pub fn name(&self) -> Option<String> {
        let file = crate::kube::read_kubeconfig(self.kubeconfig.as_deref()).ok()?;
        let wanted = self.context.clone().or(file.current_context)?;
        Some(file.contexts.into_iter().find(|context| context.name == wanted)?.context?.cluster)
    }

    pub async fn config(&self) -> anyhow::Result<::kube::Config> {
        crate::kube::user_config(self.kubeconfig.as_deref(), self.context.clone()).await
    }

    pub async fn connect(&self) -> anyhow::Result<::kube::Client> {
        crate::kube::client(self.config().await?)
    }
}

/// Prints a line to stdout. Unlike `println!`, it survives a closed pipe.
pub fn say(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{}", escape_controls(&line.to_string()));
}

/// Prints a warning to stderr.
pub fn warn(text: impl std::fmt::Display) {
    report(format_args!("node-authorizer: warning: {text}"));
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

/// Formats rows as columns that line up, with `-` for an empty cell.
pub fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let mut columns = Columns::new(N);
    rows.iter().for_each(|row| columns.fit(row));
    rows.iter().map(|row| columns.line(row)).collect::<Vec<_>>().join("\n")
}

/// The widths of a table's columns. Cells beyond the last column are left out.
pub struct Columns(Vec<usize>);

impl Columns {
    pub fn new(count: usize) -> Self {
        Self(vec![0; count])
    }

    /// Widens the columns to hold this row.
    pub fn fit(&mut self, row: &[String]) {
        for (width, text) in self.0.iter_mut().zip(row) {
            *width = cell(text).chars().count().max(*width);
        }
    }

    pub fn line(&self, row: &[String]) -> String {
        let cells = row.iter().zip(&self.0).map(|(text, width)| format!("{:width$}{GAP}", cell(text)));
        cells.collect::<String>().trim_end().to_owned()
    }
}

fn cell(text: &str) -> String {
    if text.is_empty() { "-".to_owned() } else { printable(text) }
}

/// Such as `1 node` or `3 nodes`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Such as `5m ago`, or nothing.
pub fn ago(time: Option<Timestamp>) -> String {
    time.map(|time| format!("{} ago", rough(Timestamp::now().duration_since(time).as_secs()))).unwrap_or_default()
}

/// How far off an expiry is, such as `in 27d` or `expired 2h ago`.
pub fn until(expiry: Option<Timestamp>) -> String {
    match expiry.map(|expiry| expiry.duration_since(Timestamp::now()).as_secs()) {
        None => String::new(),
        Some(seconds @ 1..) => format!("in {}", rough(seconds)),
        Some(_) => format!("expired {}", ago(expiry)),
    }
}

/// Reads a flag's duration. Unlike those of the config, it can be a number of days, as the tables show them.
pub fn parse_span(text: &str) -> Result<Duration, String> {
    match text.strip_suffix('d').and_then(|days| days.parse::<u32>().ok()) {
        Some(days) => duration::parse(&format!("{}h", u64::from(days) * 24)),
        None => duration::parse(text),
    }
    .map_err(|_| "it is not a duration of up to ten years, such as 30m, 12h or 7d".to_owned())
}

fn rough(seconds: i64) -> String {
    match seconds.max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}
