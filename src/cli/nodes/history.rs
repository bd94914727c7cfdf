//! `nodes history`: the joins and the admins' actions, in order of time.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde_json::json;

use super::picked::Picked;
use super::session::Session;
use crate::cli::output::{Format, say, say_json_array};
use crate::cli::spreadsheet;
use crate::cli::table::Columns;
use crate::cli::times::{parse_end, parse_start};
use crate::history::{self, Coverage, Entry};
use crate::text::{printable, report};

const HEADS: [&str; 9] = ["at", "action", "node", "machine", "rule", "by", "reason", "detail", "imported by"];

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    picked: Picked,

    /// From this time on: 90d, 2026-01-31 or 2026-01-31T09:00:00Z. A date is in UTC
    #[arg(long, value_name = "TIME", value_parser = parse_start)]
    since: Option<Timestamp>,

    /// Up to this time. A date includes its whole day
    #[arg(long, value_name = "TIME", value_parser = parse_end)]
    until: Option<Timestamp>,

    /// Only nodes that were under this rule. Can be repeated, or have commas
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    rule: Vec<String>,

    /// Only this user's actions, and the joins that they approved. Can be repeated, or have commas
    #[arg(long, value_name = "USER")]
    by: Vec<String>,

    /// Only this action, such as join, approve or revoke. Can be repeated, or have commas
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = history::ACTIONS, hide_possible_values = true)]
    action: Vec<String>,
}

impl Options {
    pub(super) async fn run(&self, session: &Session) -> Result<()> {
        ensure!(self.since.zip(self.until).is_none_or(|(since, until)| since <= until), "--since is after --until");
        let mut labelled = HashSet::new();
        if let Some(selector) = &self.picked.selector {
            labelled.extend(selector.names(session).await?);
        }
        let is_picked = |entry: &Entry| {
            self.picked.is_empty()
                || labelled.contains(&entry.node)
                || self.picked.names.iter().any(|it| it.means(&entry.node, &entry.machine))
        };
        let mut entries = Vec::new();
        let keep = |entry: Entry| entries.extend((is_picked(&entry) && self.picks(&entry)).then_some(entry));
        let mut coverage = history::read(&session.history, &session.ledger, keep).await?;
        entries.sort_by_key(|entry| entry.at);
        entries.chunk_by_mut(|one, other| one.at == other.at).for_each(order_within_a_second);
        coverage.gaps.retain(|gap| self.until.is_none_or(|until| gap.at <= until));
        print(session, &entries, &coverage)?;
        session.check_all_readable()
    }

    fn picks(&self, entry: &Entry) -> bool {
        let is_among = |wanted: &[String], own: &String| wanted.is_empty() || wanted.contains(own);
        self.since.is_none_or(|since| since <= entry.at)
            && self.until.is_none_or(|until| entry.at <= until)
            && is_among(&self.rule, &entry.rule)
            && // A user's name can have commas of its own.
            (is_among(&self.by, &entry.by) || self.by.iter().any(|given| given.split(',').any(|it| it == entry.by)))
            && is_among(&self.action, &entry.action)
    }
}

/// The admins' actions are in order already. A join goes after the last of them that let its machine in.
fn order_within_a_second(entries: &mut [Entry]) {
    let lets_in = |entry: &Entry| ["approve", "enroll", "release", "readmit"].contains(&entry.action.as_str());
    let last: HashMap<String, usize> =
        entries.iter().enumerate().filter(|(_, it)| lets_in(it)).map(|(index, it)| (it.node.clone(), index)).collect();
    let mut keyed: Vec<_> = entries.iter_mut().map(std::mem::take).enumerate().collect();
    keyed.sort_by_key(
        |(index, it)| if it.is_of_a_machine() { (last.get(&it.node).copied(), true) } else { (Some(*index), false) },
    );
    entries.iter_mut().zip(keyed).for_each(|(place, (_, entry))| *place = entry);
}

fn print(session: &Session, entries: &[Entry], coverage: &Coverage) -> Result<()> {
    let Coverage { complete_since, gaps } = coverage;
    match session.output.output {
        Format::Csv => {
            spreadsheet::say_row(HEADS)?;
            entries.iter().try_for_each(|entry| spreadsheet::say_row(cells(entry).iter().map(String::as_str)))?;
            report(describe(coverage));
        }
        Format::Json => {
            say(format_args!("{{\n  \"completeSince\": {},", json!(complete_since)));
            say_json_array("  ", ["\"gaps\": ", ","], gaps.iter().map(serde_json::to_value))?;
            say_json_array("  ", ["\"entries\": ", ""], entries.iter().map(serde_json::to_value))?;
            say("}");
        }
        Format::Yaml => {
            session.print("", &json!({ "completeSince": complete_since, "gaps": gaps, "entries": entries }))
        }
        _ if entries.is_empty() => say(format_args!("No entry matches.\n\n{}", describe(coverage))),
        _ => {
            let rows = || std::iter::once(HEADS.map(str::to_uppercase)).chain(entries.iter().map(cells));
            let has_imports = entries.iter().any(|entry| !entry.imported_by.is_empty());
            let mut columns = Columns::new(HEADS.len() - usize::from(!has_imports));
            rows().for_each(|row| columns.fit(&row));
            rows().for_each(|row| say(columns.line(&row)));
            say(format_args!("\n{}", describe(coverage)));
        }
    }
    Ok(())
}

fn cells(entry: &Entry) -> [String; 9] {
    let Entry { at, action, node, machine, rule, by, reason, detail, imported_by } = entry.clone();
    [format!("{at:.0}"), action, node, machine, rule, by, reason, detail, imported_by]
}

fn describe(Coverage { complete_since, gaps }: &Coverage) -> String {
    let Some(since) = complete_since else {
        return "No server has written to the history yet, so this is only what the records show.".to_owned();
    };
    let gaps: String = gaps
        .iter()
        .map(|it| format!("\n  {:.0} {}", it.at, printable(format!("{} {}", it.node, it.detail).trim())))
        .collect();
    format!(
        "The history is complete since {since:.0}{}{gaps}",
        if gaps.is_empty() { "." } else { ", except for these gaps:" }
    )
}
