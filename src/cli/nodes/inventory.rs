//! The CSV file of machines that `nodes enroll` reads, and `nodes list -o csv` writes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::Timestamp;

use crate::cli::output::{counted, warn};
use crate::cli::spreadsheet;
use crate::ledger::{Enrolment, MOST_ADDRESSES, NodeJoin, Snapshot};
use crate::policy::{check_label, check_taint};
use crate::system::files;
use crate::text::{printable, quoted, suggest};
use crate::wire::{Fingerprint, NodeName, Taint};

const LARGEST_FILE: u64 = 16 << 20;
const MOST_ROWS: usize = 50_000;

/// The header is among this many rows at the top, after any title.
const HEADER_WITHIN: usize = 20;

// These keep a record small.
const MOST_COLUMNS: usize = 32;
const MOST_IN_A_CELL: usize = 32;
const LONGEST_NOTE: usize = 200;

const HEADS: [&str; 5] = ["name", "fingerprint", "addresses", "labels", "taints"];

/// One row. A field is `None` if the file has no such column.
pub struct Machine {
    /// As a spreadsheet numbers it.
    pub row: usize,
    pub name: NodeName,
    pub fingerprint: Fingerprint,
    pub addresses: Option<Vec<IpAddr>>,
    labels: Option<Vec<(String, String)>>,
    taints: Option<Vec<Taint>>,
    /// In the order of [`Inventory::note_heads`].
    notes: Vec<String>,
}

pub struct Inventory {
    pub machines: Vec<Machine>,
    pub note_heads: Vec<String>,
    /// What is wrong with the other rows, each with its number.
    pub problems: Vec<(usize, String)>,
}

impl Inventory {
    pub fn lists(&self, fingerprint: &Fingerprint) -> bool {
        self.machines.iter().any(|machine| machine.fingerprint == *fingerprint)
    }

    pub fn read(path: &Path) -> Result<Self> {
        let bytes = files::read_at_most(File::open(path)?, LARGEST_FILE)?;
        let text = files::to_text(bytes)
            .ok()
            .context("it is not text in UTF-8; save it as CSV in UTF-8, which Excel calls \"CSV UTF-8\"")?;
        let (heads, rows) = [b',', b';', b'\t'].into_iter().find_map(|delimiter| after_header(&text, delimiter)).context(
            "no row at its top has the columns `name` and `fingerprint`, with commas, semicolons or tabs between them",
        )?;
        let named: Vec<&String> = heads.iter().filter(|head| !head.is_empty()).collect();
        ensure!(named.len() <= MOST_COLUMNS, "it may have {MOST_COLUMNS} columns at most");
        let mut seen = BTreeSet::new();
        for head in &named {
            ensure!(seen.insert(head), "it has two columns named {}", quoted(head));
            ensure!(head.len() <= LONGEST_NOTE, "a heading may have {LONGEST_NOTE} characters at most");
        }
        let note_heads: Vec<String> =
            named.into_iter().filter(|head| !HEADS.contains(&head.as_str())).cloned().collect();
        for (missing, stem) in [("addresses", "address"), ("labels", "label"), ("taints", "taint")] {
            // It would be kept as a note, and the machines would join without what it was meant to give them.
            let is_near =
                |head: &&String| !head.contains("mac") && (head.contains(stem) || !suggest(head, [missing]).is_empty());
            if let Some(near) = note_heads.iter().find(is_near).filter(|_| !heads.iter().any(|head| head == missing)) {
                bail!(
                    "is the column {} meant to be `{missing}`? Give it that heading, or for a note, one that is less like it",
                    quoted(near)
                );
            }
        }
        let mut inventory = Self { machines: Vec::new(), note_heads, problems: Vec::new() };
        for (count, (row, cells)) in rows.enumerate() {
            ensure!(count < MOST_ROWS, "it may have {MOST_ROWS} rows at most");
            match cells.and_then(|cells| Machine::parse(row, &heads, &cells)) {
                Ok(machine) => inventory.machines.push(machine),
                Err(error) => inventory.problems.push((row, format!("{error:#}"))),
            }
        }
        ensure!(!inventory.machines.is_empty() || !inventory.problems.is_empty(), "it has a header, and no machine");
        Ok(inventory)
    }

    /// What the machine has after its row is applied. A column that the file lacks changes nothing.
    pub fn applied(&self, machine: &Machine, mut enrolment: Enrolment) -> Enrolment {
        machine.addresses.iter().for_each(|all| enrolment.addresses = all.iter().copied().collect());
        machine.labels.iter().for_each(|all| enrolment.labels = all.iter().cloned().collect());
        machine.taints.iter().for_each(|all| enrolment.taints.clone_from(all));
        enrolment.notes.extend(self.note_heads.iter().cloned().zip(machine.notes.iter().cloned()));
        enrolment.notes.retain(|_, note| !note.is_empty());
        enrolment
    }
}

type Row = (usize, Result<Vec<String>>);

/// The headings and the rows below them, if this delimiter gives a header.
fn after_header(text: &str, delimiter: u8) -> Option<(Vec<String>, impl Iterator<Item = Row>)> {
    let mut rows = rows(text, delimiter);
    let heads = |cells: Vec<String>| cells.iter().map(|cell| heading(cell)).collect::<Vec<_>>();
    let mut candidates = rows.by_ref().take(HEADER_WITHIN).filter_map(|(_, cells)| cells.ok()).map(heads);
    let heads = candidates.find(|heads| HEADS.iter().take(2).all(|needed| heads.iter().any(|head| head == needed)))?;
    Some((heads, rows))
}

fn heading(cell: &str) -> String {
    match cell.to_lowercase().as_str() {
        "names" => "name",
        "fingerprints" => "fingerprint",
        "address" => "addresses",
        "label" => "labels",
        "taint" => "taints",
        other => other,
    }
    .to_owned()
}

/// The rows that are not empty. The library skips empty lines, which a spreadsheet counts, so they are counted here.
fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = Row> {
    const BREAKS: [char; 2] = ['\r', '\n'];
    let mut reader =
        csv::ReaderBuilder::new().has_headers(false).flexible(true).delimiter(delimiter).from_reader(text.as_bytes());
    let (mut row, mut end, mut record) = (1, 0, csv::StringRecord::new());
    let all = std::iter::from_fn(move || {
        // It cannot fail, since the text is in memory and rows may have any length.
        reader.read_record(&mut record).ok().filter(|has_read| *has_read)?;
        let raw = text.get(end..usize::try_from(reader.position().byte()).ok()?)?.trim_end_matches(BREAKS);
        end += raw.len();
        let (before, own) = raw.split_at(raw.len() - raw.trim_start_matches(BREAKS).len());
        row += before.matches('\n').count().max(before.matches('\r').count());
        // Two stray marks, such as ditto marks, close each other and take in the rows between them.
        let has_row = |cell: &str| {
            cell.contains(BREAKS) && cell.split(char::from(delimiter)).any(|it| it.parse::<Fingerprint>().is_ok())
        };
        let has_other_row = record.iter().any(|cell| has_row(cell) && cell.contains(char::from(delimiter)));
        if has_other_row || (own.contains(BREAKS) && own.matches('"').count() % 2 == 1) {
            return Some((row, Err(anyhow!("it has a quotation mark that is not closed"))));
        }
        let clean = |cell: &str| spreadsheet::unmarked(cell.trim()).split_whitespace().collect::<Vec<_>>().join(" ");
        Some((row, Ok(record.iter().map(clean).collect::<Vec<_>>())))
    });
    all.filter(|(_, cells)| !cells.as_ref().is_ok_and(|cells| cells.iter().all(String::is_empty)))
}

impl Machine {
    fn parse(row: usize, heads: &[String], cells: &[String]) -> Result<Self> {
        if let Some((_, cell)) =
            cells.iter().enumerate().find(|(at, cell)| !cell.is_empty() && heads.get(*at).is_none_or(String::is_empty))
        {
            bail!(
                "{} is in a column with no heading; put a cell that has commas or semicolons in quotation marks",
                quoted(cell)
            );
        }
        // A separator that is missing has moved the later cells, and a cell that is empty would remove something.
        if let Some(head) = heads.iter().skip(cells.len()).find(|head| HEADS.contains(&head.as_str())) {
            bail!("it ends before the column `{head}`; give it as many cells as the header, even empty ones");
        }
        let at = |index: usize| cells.get(index).map_or("", String::as_str);
        let [name, fingerprint, addresses, labels, taints] =
            HEADS.map(|head| heads.iter().position(|it| it == head).map(at));
        let name = name.filter(|it| !it.is_empty()).context("it has no name; give it one, or delete the row")?;
        let is_note = |(_, head): &(usize, &String)| !head.is_empty() && !HEADS.contains(&head.as_str());
        let notes: Vec<String> =
            heads.iter().enumerate().filter(is_note).map(|(index, _)| printable(at(index))).collect();
        ensure!(
            notes.iter().all(|it| it.chars().count() <= LONGEST_NOTE),
            "a note may have {LONGEST_NOTE} characters at most"
        );
        let machine = Self {
            row,
            name: NodeName::in_any_case(name).map_err(anyhow::Error::msg)?,
            fingerprint: parse_fingerprint(fingerprint.unwrap_or_default())?,
            addresses: addresses.map(|cell| list(cell, "addresses", MOST_ADDRESSES, parse_address)).transpose()?,
            labels: labels.map(|cell| list(cell, "labels", MOST_IN_A_CELL, parse_label)).transpose()?,
            taints: taints.map(|cell| list(cell, "taints", MOST_IN_A_CELL, parse_taint)).transpose()?,
            notes,
        };
        let mut keys = BTreeSet::new();
        for (key, _) in machine.labels.iter().flatten() {
            ensure!(keys.insert((key, None)), "labels: {key} is there twice");
        }
        for Taint { key, effect, .. } in machine.taints.iter().flatten() {
            ensure!(keys.insert((key, Some(effect))), "taints: {key}:{effect} is there twice");
        }
        Ok(machine)
    }
}

fn list<T>(cell: &str, head: &str, most: usize, parse: fn(&str) -> Result<T>) -> Result<Vec<T>> {
    let cell = cell.replace(" = ", "=");
    let items: Vec<&str> = cell.split([',', ';', ' ']).filter(|item| !item.is_empty()).collect();
    ensure!(items.len() <= most, "{head}: a machine may have {most} at most");
    items.into_iter().map(parse).collect()
}

fn parse_fingerprint(cell: &str) -> Result<Fingerprint> {
    ensure!(!cell.is_empty(), "it has no fingerprint");
    // A spreadsheet keeps 15 digits of a number, and shows the rest as zeros or as an exponent.
    let is_number = cell.replace(',', ".").parse::<f64>().is_ok();
    ensure!(
        !is_number || !(cell.contains(['.', ',', '+']) || cell.ends_with("0000000000")),
        "a spreadsheet has turned the fingerprint into the number {}; format the column as text, and enter it again",
        quoted(cell)
    );
    cell.parse().map_err(anyhow::Error::msg)
}

fn parse_address(item: &str) -> Result<IpAddr> {
    let address: IpAddr =
        item.parse().ok().with_context(|| format!("addresses: {} is not an IP address", quoted(item)))?;
    let address = address.to_canonical();
    ensure!(
        !address.is_loopback() && !address.is_unspecified() && !address.is_multicast(),
        "addresses: {address} is no machine's own"
    );
    Ok(address)
}

fn parse_label(item: &str) -> Result<(String, String)> {
    let (key, value) = item.split_once('=').with_context(|| format!("labels: {} is not KEY=VALUE", quoted(item)))?;
    check_label("labels", key, value)?;
    Ok((key.to_owned(), value.to_owned()))
}

fn parse_taint(item: &str) -> Result<Taint> {
    let form = || format!("taints: {} is not KEY=VALUE:EFFECT or KEY:EFFECT", quoted(item));
    let (pair, effect) = item.rsplit_once(':').with_context(form)?;
    let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
    let taint = Taint { key: key.to_owned(), value: value.to_owned(), effect: effect.to_owned() };
    check_taint(&taint)?;
    Ok(taint)
}

/// Prints the machines that have a fingerprint, whether they have joined or are only approved. A revoked one is left out,
/// so that enrolling the file elsewhere does not let it in.
pub fn print(records: &Snapshot, now: Timestamp) -> Result<()> {
    let machine = |record: &NodeJoin| {
        let state = record.state();
        let owner = state.active_owner().and_then(|owner| Fingerprint::of_machine(owner.machine()));
        let fingerprint = owner.or_else(|| Some(state.approval(now)?.fingerprint.clone()));
        fingerprint.filter(|_| state.revocation().is_none()).zip(state.enrolment().cloned())
    };
    let (mut note_heads, mut left_out) = (BTreeSet::new(), 0);
    for record in records.iter() {
        note_heads.extend(machine(&*record?).into_iter().flat_map(|(_, enrolment)| enrolment.notes.into_keys()));
    }
    spreadsheet::say_row(HEADS.into_iter().chain(note_heads.iter().map(String::as_str)))?;
    for record in records.iter() {
        let record = record?;
        let Some((fingerprint, Enrolment { addresses, labels, taints, notes, .. })) = machine(&record) else {
            left_out += 1;
            continue;
        };
        let own = [joined(&addresses, ToString::to_string), pairs(&labels), joined(&taints, taint_text)];
        let notes = note_heads.iter().map(|head| notes.get(head).map_or("", String::as_str));
        spreadsheet::say_row(
            [record.name(), fingerprint.as_str()].into_iter().chain(own.iter().map(String::as_str)).chain(notes),
        )?;
    }
    if left_out > 0 {
        warn(format_args!(
            "left out {} with no fingerprint, or revoked; `-o json` has them all",
            counted(left_out, "record")
        ));
    }
    Ok(())
}

/// Says what differs, other than the notes, with the new values.
pub fn differences(old: &Enrolment, new: &Enrolment) -> Vec<String> {
    let parts = [
        (old.addresses != new.addresses, "addresses", joined(&new.addresses, ToString::to_string)),
        (old.labels != new.labels, "labels", pairs(&new.labels)),
        (old.taints != new.taints, "taints", joined(&new.taints, taint_text)),
    ];
    let describe = |(_, head, text): (bool, &str, String)| {
        if text.is_empty() { format!("no {head}") } else { format!("{head} {text}") }
    };
    parts.into_iter().filter(|(differs, ..)| *differs).map(describe).collect()
}

fn pairs(labels: &BTreeMap<String, String>) -> String {
    joined(labels, |(key, value)| format!("{key}={value}"))
}

fn taint_text(Taint { key, value, effect }: &Taint) -> String {
    if value.is_empty() { format!("{key}:{effect}") } else { format!("{key}={value}:{effect}") }
}

fn joined<T>(items: impl IntoIterator<Item = T>, text: impl Fn(T) -> String) -> String {
    items.into_iter().map(text).collect::<Vec<_>>().join(" ")
}
