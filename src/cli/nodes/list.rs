//! `nodes list`.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;
use jiff::Timestamp;
use serde_json::Value;

use super::inventory;
use super::picked::Picked;
use super::session::Session;
use super::view::describe;
use crate::cli::output::{Format, say, warn};
use crate::cli::table::Columns;
use crate::cli::times::{ago, parse_span, until};
use crate::ledger::{NameState, NodeJoin, Snapshot};
use crate::text::{quoted, suggest};

const HEADS: [&str; 11] = [
    "NAME",
    "STATE",
    "MACHINE",
    "RULE",
    "LAST JOIN",
    "HEARTBEAT",
    "EXPIRES",
    "AUTHORIZER",
    "CREDENTIAL",
    "SOURCE",
    "PROVIDER ID",
];

/// How many of [`HEADS`] are shown without `-o wide`.
const NARROW_COLUMNS: usize = 7;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    picked: Picked,

    /// Only records in this state. Can be repeated, or have commas
    #[arg(long, value_name = "STATE", value_delimiter = ',', value_parser = PossibleValuesParser::new(NameState::SUMMARIES))]
    state: Vec<String>,

    /// Only nodes whose record has this rule. Can be repeated, or have commas
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    rule: Vec<String>,

    /// Only nodes whose certificate expires this soon, or has expired
    #[arg(long, value_name = "DURATION", value_parser = parse_span)]
    expires_within: Option<Duration>,
}

impl Options {
    pub(super) async fn run(&self, session: &Session, format: Format) -> Result<()> {
        let now = session.ledger.now();
        let mut rules = BTreeSet::new();
        let mut names: BTreeSet<String> =
            self.picked.resolve_any(session).await?.iter().map(ToString::to_string).collect();
        let records = session.ledger.snapshot()?.filter(|record| {
            rules.extend(record.state().details().map(|details| details.rule.clone()));
            (self.picked.is_empty() || names.remove(record.name())) && self.picks(record.state(), now)
        })?;
        for rule in self.rule.iter().filter(|rule| !rules.contains(*rule)) {
            let for_deny = "for a deny rule, use `nodes revoke --rule NAME --dry-run`";
            warn(format_args!("no record has the rule {}{}; {for_deny}", quoted(rule), suggest(rule, &rules)));
        }
        let heartbeats = match session.ledger.nodes().filter(|_| !matches!(format, Format::Name | Format::Csv)) {
            Some(nodes) => nodes.lease_renewals().await?,
            None => HashMap::new(),
        };
        let heartbeat = |record: &NodeJoin| heartbeats.get(record.name()).copied();
        match format {
            Format::Name => records.iter().try_for_each(|record| record.map(|record| say(record.name())))?,
            Format::Json | Format::Yaml => {
                session.output.print_array(records.iter().map(|it| it.map(|it| describe(&it, heartbeat(&it), now))))?;
            }
            Format::Csv => inventory::print(&records, now)?,
            Format::Text => print_table(session, &records, NARROW_COLUMNS, heartbeat)?,
            Format::Wide => print_table(session, &records, HEADS.len(), heartbeat)?,
        }
        session.check_all_readable()?;
        let missing = Vec::from_iter(names).join(", ");
        ensure!(self.picked.names.is_empty() || missing.is_empty(), "there is no record named {missing}");
        Ok(())
    }

    fn picks(&self, state: &NameState, now: Timestamp) -> bool {
        let expires_within =
            |span: Duration| state.expires_at().zip(now.checked_add(span).ok()).is_some_and(|(at, limit)| at <= limit);
        (self.state.is_empty() || self.state.iter().any(|wanted| wanted == state.summary(now)))
            && (self.rule.is_empty() || state.details().is_some_and(|details| self.rule.contains(&details.rule)))
            && self.expires_within.is_none_or(expires_within)
    }
}

/// Goes through the records twice, to measure and then to print, so that it holds one row at a time.
fn print_table(
    session: &Session,
    records: &Snapshot,
    columns: usize,
    heartbeat: impl Fn(&NodeJoin) -> Option<Timestamp>,
) -> Result<()> {
    let now = session.ledger.now();
    let rows = || {
        let rows = records.iter().map(|record| record.map(|record| row(&record, heartbeat(&record), now)));
        std::iter::once(Ok(HEADS.map(str::to_owned))).chain(rows)
    };
    let mut columns = Columns::new(columns);
    for row in rows() {
        columns.fit(&row?);
    }
    for row in rows() {
        session.print(columns.line(&row?), &Value::Null);
    }
    Ok(())
}

fn row(record: &NodeJoin, heartbeat: Option<Timestamp>, now: Timestamp) -> [String; 11] {
    let state = record.state();
    let details = state.details().cloned().unwrap_or_default();
    [
        record.name().to_owned(),
        state.summary(now).to_owned(),
        state.machine().or(state.approval(now).map(|it| it.fingerprint.as_str())).unwrap_or_default().to_owned(),
        details.rule,
        ago(state.last_join_at()),
        ago(heartbeat),
        until(state.expires_at()),
        details.authorizer,
        state.owner().and_then(|owner| owner.credential()).map(|kind| kind.to_string()).unwrap_or_default(),
        details.source_address.map(|address| address.to_string()).unwrap_or_default(),
        details.provider_id.unwrap_or_default(),
    ]
}
