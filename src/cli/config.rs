//! `config`: what an admin can learn of a file before it goes live.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use futures::StreamExt;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::config_source::{self, Installation};
use super::explain;
use super::output::{Cluster, Output, say, table};
use crate::config::{self, Config};
use crate::duration;
use crate::files;
use crate::ledger::NodeJoin;
use crate::lifecycle::{self, Lifecycle};
use crate::settings::List;
use crate::text::suggest;
use crate::wire::{Outcome, Refusal};

const FIELDS: [&str; 8] =
    ["outcome", "reason", "rule", "nodeName", "credential", "lifetime", "servingNames", "kubelet"];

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
    /// Find errors, and rules that are too wide or never reached; it needs none of the files that the config names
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
    /// List the nodes on record that this file would no longer admit
    Diff {
        /// The config, in any form that `check` takes [default: the live ConfigMap]
        file: Option<PathBuf>,
    },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Case {
    name: String,
    authorizer: String,
    machine: Map<String, Value>,
    #[serde(default)]
    request: explain::Request,
    /// Fields of `explain`'s result.
    expect: Map<String, Value>,
}

pub async fn run(Options { command, installation, output }: Options) -> Result<()> {
    match command {
        Command::Check { file, strict } => check(&installation.read(file.as_deref()).await?, strict, output),
        Command::Schema { chart } => {
            say(format_args!("{:#}", if chart { config::schema::of_values()? } else { config::schema::of_config() }));
            Ok(())
        }
        Command::Test { file, cases } => test(&installation.config(file.as_deref()).await?, &cases, output),
        Command::Diff { file } => {
            diff(&installation.config(file.as_deref()).await?, &installation.cluster, output).await
        }
    }
}

fn check(source: &config_source::Source, strict: bool, output: Output) -> Result<()> {
    let findings = config::review(&source.text);
    let line = |finding: &config::Finding| {
        let place =
            finding.line.zip(finding.column).map(|(line, column)| format!(":{line}:{column}")).unwrap_or_default();
        format!("{}{place}: {}: {}", source.name, finding.level, finding.message)
    };
    let lines: Vec<String> = findings.iter().map(line).collect();
    output.print(if lines.is_empty() { format!("{}: ok", source.name) } else { lines.join("\n") }, &json!(findings));
    ensure!(findings.iter().all(|finding| finding.level == "warning" && !strict), "the config does not pass");
    Ok(())
}

fn test(config: &Config, path: &Path, output: Output) -> Result<()> {
    let cases: Vec<Case> = config::from_yaml(&files::read_text(path)?).with_context(|| path.display().to_string())?;
    ensure!(!cases.is_empty(), "{} has no case", path.display());
    let policy = config.policy(&config.own_names())?;
    let catalog = config.authorizers.given().catalog();
    let mut lines = Vec::new();
    let mut items = Vec::new();
    let mut failed = 0;
    for Case { name, authorizer, machine, request, expect } in cases {
        ensure!(!expect.is_empty(), "the case {name:?} expects nothing");
        let machine =
            catalog.simulate(&authorizer, &machine, Timestamp::now()).with_context(|| format!("the case {name:?}"))?;
        let result = explain::result(&policy, &machine, &request.by(&machine));
        if let Some(unknown) = expect.keys().find(|field| !FIELDS.contains(&field.as_str())) {
            bail!("the case {name:?}: expect: there is no field {unknown:?}{}", suggest(unknown, FIELDS));
        }
        let passed = expect.iter().all(|(field, expected)| {
            result.get(field).is_some_and(|seen| normalize(field, seen) == normalize(field, expected))
        });
        failed += usize::from(!passed);
        lines.push(if passed {
            format!("ok    {name}")
        } else {
            format!("FAIL  {name}\n      expected {}\n      got      {result}", json!(expect))
        });
        items.push(json!({ "name": name, "passed": passed, "expected": expect, "result": result }));
    }
    output.print(lines.join("\n"), &items.into());
    ensure!(failed == 0, "{failed} of the cases failed");
    Ok(())
}

/// Makes two spellings of one value compare equal, such as `1h` and `60m`.
fn normalize(field: &str, value: &Value) -> Value {
    match field {
        "lifetime" => value.as_str().and_then(|text| duration::parse(text).ok()).map(|span| json!(span.as_secs())),
        "servingNames" => List::<String>::deserialize(value).ok().map(|names| json!(BTreeSet::from_iter(names.0))),
        _ => None,
    }
    .unwrap_or_else(|| value.clone())
}

/// Judges each live owner as if it repeated its latest join.
async fn diff(config: &Config, cluster: &Cluster, output: Output) -> Result<()> {
    let (ledger, _) = super::nodes::open_ledger(cluster, Some(config), false).await?;
    let policy = &config.policy(&config.own_names())?;
    let authorizers = &config.authorizers.given().build_for_admin(&config.folder)?;
    let lifecycle = Lifecycle { authorizers, policy, ledger: &ledger, settings: config.lifecycle };
    let judge = async |record: &NodeJoin| -> Result<(), Refusal> {
        let Some(owner) = record.state().owner() else { return Ok(()) };
        let assessment = lifecycle.reassess(owner).await?;
        assessment.check_request(&lifecycle::latest_request(owner))?;
        record.name().parse().map_or(Ok(()), |name| assessment.check_name(&name))
    };
    let mut records = ledger.select(|state| state.live_owner().is_some()).await?;
    records.sort_by(|a, b| a.name().cmp(b.name()));
    let verdicts: Vec<_> = futures::stream::iter(&records).map(|record| judge(record)).buffered(50).collect().await;
    let mut rows = vec![["NAME", "RESULT", "RULE NOW", "WHY"].map(str::to_owned)];
    let mut items = Vec::new();
    for (record, refusal) in records.iter().zip(verdicts).filter_map(|(record, verdict)| Some((record, verdict.err()?)))
    {
        let result = if refusal.reason.outcome() == Outcome::Retry { "unknown" } else { "refused" };
        let rule = record.state().details().map_or("", |details| &details.rule);
        items.push(json!({ "name": record.name(), "result": result, "rule": rule, "why": refusal.to_string() }));
        rows.push([record.name().to_owned(), result.to_owned(), rule.to_owned(), refusal.to_string()]);
    }
    let count = items.len();
    let all = records.len();
    output.print(
        if count == 0 { format!("All {all} nodes on record would still be admitted.") } else { table(&rows) },
        &items.into(),
    );
    ensure!(count == 0, "{count} of {all} nodes would be refused, or could not be judged");
    Ok(())
}
