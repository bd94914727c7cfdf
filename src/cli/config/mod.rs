//! `config`: what an admin can learn of a file before it goes live.

mod cases;
mod diff;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::json;

use super::config_source::{self, Installation};
use super::output::{Output, say};
use crate::config;
use crate::text::report;

#[derive(clap::Args)]
pub struct Options {
    #[command(subcommand)]
    command: Command,

    #[command(flatten)]
    installation: Installation,

    #[command(flatten)]
    output: Output,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Find errors, and rules that are too wide or never reached; it also tries those of the config's files that are here
    Check {
        /// A config file, the chart's values, its manifests, or - for standard input [default: the live ConfigMap]
        file: Option<PathBuf>,
        /// Fail on a warning too
        #[arg(long)]
        strict: bool,
    },
    /// Print the JSON Schema of the config file
    Schema {
        /// Print the chart's values.schema.json instead, which has the config's keys in it
        #[arg(long)]
        chart: bool,
    },
    /// Run a file of cases against the rules
    #[command(allow_missing_positional = true)]
    Test {
        /// The config, in any form that `check` takes [default: the live ConfigMap]
        file: Option<PathBuf>,
        cases: PathBuf,
    },
    /// Show which nodes on record this file would refuse, and what it would change for the others
    Diff {
        /// The config, in any form that `check` takes [default: the live ConfigMap]
        file: Option<PathBuf>,
        /// The config in use now [default: the live ConfigMap, or that of a running standalone server]
        #[arg(long, value_name = "FILE")]
        from: Option<PathBuf>,
        /// Fail on a change too
        #[arg(long)]
        strict: bool,
    },
}

pub async fn run(Options { command, installation, output }: Options) -> Result<()> {
    match command {
        Command::Check { file, strict } => check(&installation.read(file.as_deref()).await?, strict, output).await,
        Command::Schema { chart } => {
            say(format_args!("{:#}", if chart { config::schema::of_values()? } else { config::schema::of_config() }));
            Ok(())
        }
        Command::Test { file, cases } => cases::run(&installation.config(file.as_deref()).await?, &cases, output),
        Command::Diff { file, from, strict } => {
            let config = installation.config(file.as_deref()).await?;
            diff::run(&config, from.as_deref(), strict, &installation, output).await
        }
    }
}

async fn check(source: &config_source::Source, strict: bool, output: Output) -> Result<()> {
    let mut findings = config::findings(&source.text);
    if let Ok(config) = source.config() {
        findings.extend(config::findings_in_files(&config, None).await);
    }
    for untried in findings.extract_if(.., |finding| finding.level == config::Level::Ok) {
        report(format_args!("node-authorizer: not checked: {}", untried.message));
    }
    let line = |finding: &config::Finding| {
        let place =
            finding.line.zip(finding.column).map(|(line, column)| format!(":{line}:{column}")).unwrap_or_default();
        format!("{}{place}: {}: {}", source.name, finding.level, finding.message)
    };
    let lines: Vec<String> = findings.iter().map(line).collect();
    output.print(if lines.is_empty() { format!("{}: ok", source.name) } else { lines.join("\n") }, &json!(findings));
    ensure!(
        findings.iter().all(|finding| finding.level == config::Level::Warning && !strict),
        "the config does not pass"
    );
    Ok(())
}
