//! What the admin's commands share: the cluster to use, and how to print.

use std::io::Write;
use std::path::PathBuf;

use serde_json::Value;

use crate::text::{escape_controls, printable, report};

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, clap::Args)]
pub struct Output {
    /// For a terminal, or for a program
    #[arg(long, short, value_enum, value_name = "FORMAT", global = true, default_value_t)]
    output: Format,
}

impl Output {
    pub fn print(self, text: impl std::fmt::Display, json: &Value) {
        match self.output {
            Format::Text => say(text),
            Format::Json => say(format_args!("{json:#}")),
        }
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

/// Formats rows as columns that line up, with `-` for an empty cell.
pub fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let cell = |text: &String| if text.is_empty() { "-".to_owned() } else { printable(text) };
    let rows: Vec<[String; N]> = rows.iter().map(|row| row.each_ref().map(cell)).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().filter_map(|row| Some(row.get(column)?.chars().count())).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        row.iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}   "))
            .collect::<String>()
            .trim_end()
            .to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}
