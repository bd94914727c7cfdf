//! `config`: what an admin can learn of a file before it goes live.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use futures::StreamExt;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::config_source::{self, Installation};
use super::explain;
use super::output::{Cluster, Output, say, table};
use crate::authorizers::Authorizers;
use crate::config::{self, Config};
use crate::duration;
use crate::files;
use crate::ledger::{NodeJoin, Record};
use crate::lifecycle;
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
    let (policy, catalog) = (config.policy(&config.own_names())?, config.authorizers.catalog());
    let (mut lines, mut items, mut failed) = (Vec::new(), Vec::new(), 0);
    for Case { name, authorizer, machine, request, expect } in cases {
        ensure!(!expect.is_empty(), "the case {name:?} expects nothing");
        let machine = catalog.suppose(&authorizer, &machine).with_context(|| format!("the case {name:?}"))?;
        let result = explain::result(&policy, machine.clone(), &request.by(&machine));
        if let Some(unknown) = expect.keys().find(|field| !FIELDS.contains(&field.as_str())) {
            bail!("the case {name:?}: expect: there is no field {unknown:?}{}", suggest(unknown, FIELDS));
        }
        let passed = expect.iter().all(|(field, expected)| {
            result.get(field).is_some_and(|seen| plain(field, seen) == plain(field, expected))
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

/// A field's value, apart from how it is spelled.
fn plain(field: &str, value: &Value) -> Value {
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
    let (policy, authorizers) =
        (config.policy(&config.own_names())?, Authorizers::for_admin(&config.authorizers, &config.folder)?);
    let judge = async |record: &NodeJoin| -> Result<(), Refusal> {
        let grant = lifecycle::review(&authorizers, &policy, &record.spec).await?;
        policy.check_request(&grant, &lifecycle::latest_ask(&record.spec))?;
        record.name().parse().map_or(Ok(()), |name| grant.check_name(&name))
    };
    let mut records = ledger.select(Record::has_live_owner).await?;
    records.sort_by(|a, b| a.name().cmp(b.name()));
    let verdicts: Vec<_> = futures::stream::iter(&records).map(|record| judge(record)).buffered(50).collect().await;
    let (mut rows, mut items) = (vec![["NAME", "RESULT", "RULE NOW", "WHY"].map(str::to_owned)], Vec::new());
    for (record, refusal) in records.iter().zip(verdicts).filter_map(|(record, verdict)| Some((record, verdict.err()?)))
    {
        let result = if refusal.reason.outcome() == Outcome::Retry { "unknown" } else { "refused" };
        items.push(
            json!({ "name": record.name(), "result": result, "rule": record.spec.rule, "why": refusal.to_string() }),
        );
        rows.push([record.name().to_owned(), result.to_owned(), record.spec.rule.clone(), refusal.to_string()]);
    }
    let (count, all) = (items.len(), records.len());
    output.print(
        if count == 0 { format!("All {all} nodes on record would still be admitted.") } else { table(&rows) },
        &items.into(),
    );
    ensure!(count == 0, "{count} of {all} nodes would be refused, or could not be judged");
    Ok(())
}
