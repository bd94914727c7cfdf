//! Reads the whole history a segment at a time: for `nodes history`, and for an export and its import.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::entry::{Entry, GAP};
use super::segment::{Segment, Series};
use super::store::{HistoryStore, Key};
use crate::ledger::Ledger;

const READS_IN_FLIGHT: usize = 8;

/// How far the history can be relied on.
#[derive(Default)]
pub struct Coverage {
    /// Absent if no server has written to it yet.
    pub complete_since: Option<Timestamp>,
    /// In order of time.
    pub gaps: Vec<Entry>,
}

/// The history in an export.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Backup {
    complete_since: Option<Timestamp>,
    exported_at: Timestamp,
    segments: Vec<Segment>,
}

/// Gives each entry once, in no order. That includes those that are still only in the records.
pub async fn read(store: &HistoryStore, ledger: &Ledger, mut each: impl FnMut(Entry)) -> Result<Coverage> {
    let (mut seen, mut gaps) = (HashSet::new(), Vec::new());
    let mut take = |entry: Entry| match seen.insert(entry.id()) {
        true if entry.action == GAP => gaps.push(entry),
        true => each(entry),
        false => {}
    };
    let mut coverage = each_segment(store, |_, entries| entries.into_iter().for_each(&mut take)).await?;
    for record in ledger.snapshot()?.iter() {
        let record = record?;
        Entry::all_in(&record).into_iter().filter(|_| !ledger.is_duplicate(record.name())).for_each(&mut take);
    }
    coverage.gaps.extend(gaps);
    coverage.gaps.sort_by_key(|gap| gap.at);
    Ok(coverage)
}

pub async fn export(store: &HistoryStore, now: Timestamp) -> Result<Backup> {
    let mut segments = Vec::new();
    let coverage = each_segment(store, |segment, _| segments.push(segment)).await?;
    if !coverage.gaps.is_empty() {
        let mut gaps = Segment::default();
        gaps.append(&coverage.gaps)?;
        segments.push(gaps);
    }
    Ok(Backup { complete_since: coverage.complete_since, exported_at: now, segments })
}

/// Stores the entries of an export that the history lacks, in the importer's name, and returns how many those are.
pub async fn import(store: &HistoryStore, backup: &Backup, by: &str, dry_run: bool) -> Result<usize> {
    if backup.segments.is_empty() {
        return Ok(0);
    }
    backup
        .segments
        .iter()
        .try_for_each(|segment| segment.read().map(drop))
        .context("the export's history is damaged")?;
    let mut seen = HashSet::new();
    each_segment(store, |_, entries| seen.extend(entries.iter().map(Entry::id))).await?;
    let imported = store.list().await?.into_keys().filter(|(series, _)| *series == Series::Imported);
    let mut number = imported.map(|(_, number)| number).max().unwrap_or(0);
    let mut count = 0;
    for own in &backup.segments {
        let mut entries = own.read()?;
        entries.retain(|entry| seen.insert(entry.id()));
        count += entries.len();
        while !entries.is_empty() && !dry_run {
            let since = backup.complete_since.unwrap_or(backup.exported_at);
            let mut segment =
                Segment { since, until: backup.exported_at, imported_by: by.to_owned(), ..Segment::default() };
            entries.drain(..segment.append(&entries)?);
            number += 1;
            let version = store.put((Series::Imported, number), &segment, None).await?;
            ensure!(version.is_some(), "another import is running; run this again when it has ended");
        }
    }
    Ok(count)
}

/// Gives each segment that can be read, with its entries. The gaps are those that the segments' numbers and times show.
async fn each_segment(store: &HistoryStore, mut each: impl FnMut(Segment, Vec<Entry>)) -> Result<Coverage> {
    let keys: Vec<Key> = store.list().await?.into_keys().collect();
    let reads = futures::stream::iter(keys).map(async |key| store.get(key).await.map(|it| (key, it)));
    let mut reads = reads.buffered(READS_IN_FLIGHT);
    let mut spans: BTreeMap<Key, (Timestamp, Timestamp)> = BTreeMap::new();
    let mut gaps = Vec::new();
    while let Some((key @ (series, number), segment)) = reads.try_next().await? {
        let Some((segment, _)) = segment else { continue };
        let earlier = spans.last_key_value().filter(|((own, _), _)| *own == series);
        if let Some(((_, last), (_, until))) = earlier.filter(|((_, last), _)| last + 1 < number) {
            let detail = format!("{} has been deleted, with entries up to {}.", series.name(last + 1), segment.since);
            gaps.push(Entry::new(*until, GAP, detail));
        }
        spans.insert(key, (segment.since, segment.until));
        match segment.read() {
            Ok(entries) => each(segment, entries),
            Err(error) => {
                gaps.push(Entry::new(segment.since, GAP, format!("{} cannot be read: {error:#}", series.name(number))))
            }
        }
    }
    let oldest =
        |series: Series| spans.range((series, 0)..=(series, u64::MAX)).next().map(|((_, n), (since, _))| (*n, *since));
    let own = [Series::Actions, Series::Joins].map(oldest);
    let dropped_until = own.iter().flatten().filter(|(number, _)| *number > 1).map(|(_, since)| *since).max();
    let mut complete_since = dropped_until.or(own.iter().flatten().map(|(_, since)| *since).min());
    // Imports take the history further back, as long as nothing of it has been dropped.
    let is_whole = dropped_until.is_none() && oldest(Series::Imported).is_some_and(|(number, _)| number == 1);
    let mut imports: Vec<_> =
        spans.range((Series::Imported, 0)..).map(|(_, span)| *span).filter(|_| is_whole).collect();
    imports.sort_by_key(|(_, until)| std::cmp::Reverse(*until));
    for (since, until) in imports {
        if let Some(start) = complete_since.filter(|start| until < *start) {
            gaps.push(Entry::new(until, GAP, format!("An import ends here, and the history goes on at {start}.")));
        }
        complete_since = Some(complete_since.map_or(since, |start| start.min(since)));
    }
    Ok(Coverage { complete_since, gaps })
}
