//! Appends to the stored history, which every replica shares, and keeps it within its limits.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;

use super::entry::{CONFIG, Entry, GAP};
use super::segment::{Segment, Series};
use super::store::{HistoryStore, Key};
use crate::system::time::now_to_the_second;

/// The `history` block of the config file.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[schemars(rename = "History")]
pub struct Retention {
    /// How long entries are kept.
    pub keep_days: u16,
    /// The most that joins may take. The admins' actions may take as much again, and so may imports.
    #[serde(rename = "maxMiB")]
    pub max_mib: u16,
}

impl Default for Retention {
    fn default() -> Self {
        Self { keep_days: 400, max_mib: 24 }
    }
}

impl Retention {
    /// A slip must not delete the history.
    pub fn check(self) -> Result<()> {
        ensure!(self.keep_days >= 30 && self.max_mib >= 1, "keepDays must be at least 30, and maxMiB at least 1");
        Ok(())
    }
}

pub struct Journal {
    store: HistoryStore,
    /// It is absent until the history has been read once.
    known: Mutex<Option<BTreeMap<Key, Known>>>,
}

/// What a replica remembers of a segment.
struct Known {
    version: String,
    since: Timestamp,
    until: Timestamp,
    size: usize,
    /// In order.
    ids: Box<[u64]>,
    /// The detail of its last entry about the config.
    config: Option<String>,
}

impl Known {
    fn of(segment: &Segment, version: String) -> Self {
        let entries = segment.read().unwrap_or_default();
        let mut ids: Box<[u64]> = entries.iter().map(Entry::id).collect();
        ids.sort_unstable();
        let config = entries.into_iter().rfind(|entry| entry.action == CONFIG).map(|entry| entry.detail);
        Self { version, since: segment.since, until: segment.until, size: segment.entries.len(), ids, config }
    }
}

impl Journal {
    pub fn new(store: HistoryStore) -> Self {
        Self { store, known: Mutex::default() }
    }

    pub fn is_loaded(&self) -> bool {
        self.known.lock().is_some()
    }

    /// Whether the entry is still to be stored. One that is older than what has been dropped is not.
    pub fn lacks(&self, entry: &Entry) -> bool {
        let known = self.known.lock();
        let Some(known) = &*known else { return true };
        if entry.action == CONFIG {
            return of_series(known, Series::Actions).rev().find_map(|(_, it)| it.config.as_ref())
                != Some(&entry.detail);
        }
        let oldest = of_series(known, Series::of(entry)).next();
        let is_dropped = oldest.is_some_and(|((_, number), oldest)| *number > 1 && entry.at < oldest.since);
        let id = entry.id();
        !is_dropped && !known.values().rev().any(|segment| segment.ids.binary_search(&id).is_ok())
    }

    /// Reads the segments that have changed. Returns a gap if entries have vanished from the end of a series.
    pub async fn refresh(&self) -> Result<Option<Entry>> {
        let listed = self.store.list().await?;
        let is_changed = |(key, version): &(&Key, &String)| {
            self.known.lock().as_ref().and_then(|known| known.get(key)).is_none_or(|it| it.version != **version)
        };
        let changed: Vec<Key> = listed.iter().filter(is_changed).map(|(key, _)| *key).collect();
        let mut fresh = Vec::new();
        for key in changed {
            fresh.extend(self.store.get(key).await?.map(|(segment, version)| (key, Known::of(&segment, version))));
        }
        let mut known = self.known.lock();
        let known = known.get_or_insert_default();
        let ends = |known: &BTreeMap<Key, Known>| {
            [Series::Actions, Series::Joins].map(|series| {
                of_series(known, series).next_back().map(|((_, number), last)| (*number, last.ids.len(), last.until))
            })
        };
        let before = ends(known);
        known.retain(|key, _| listed.contains_key(key));
        known.extend(fresh);
        let lost = before.into_iter().zip(ends(known)).filter(|(before, after)| after < before);
        let since = lost.map(|(_, after)| after.map_or_else(now_to_the_second, |(.., until)| until)).min();
        let detail = "The latest entries were lost, as by a restore of etcd or a deletion. Import a later export.";
        Ok(since.map(|since| Entry::new(since, GAP, detail.to_owned())))
    }

    /// Writes the first of these entries, which must be of this series, and returns how many. It is none if another
    /// replica has written since the latest [`Self::refresh`].
    pub async fn append(&self, series: Series, entries: &[Entry]) -> Result<usize> {
        let last = self
            .known
            .lock()
            .iter()
            .find_map(|known| of_series(known, series).next_back().map(|(key, last)| (*key, last.version.clone())));
        let now = now_to_the_second();
        let mut open = None;
        if let Some((key, version)) = &last {
            let Some((mut segment, _)) = self.store.get(*key).await?.filter(|(_, own)| own == version) else {
                return Ok(0);
            };
            // A segment that cannot be read is left as it is. One that is a month old is closed, so that it can expire.
            let is_recent = now.duration_since(segment.since) < SignedDuration::from_hours(30 * 24);
            let added = if is_recent { segment.append(entries).unwrap_or(0) } else { 0 };
            open = (added > 0).then(|| (*key, segment, Some(version.clone()), added));
        }
        let (key, mut segment, version, added) = if let Some(open) = open {
            open
        } else {
            let mut segment = Segment { since: now, ..Segment::default() };
            let added = segment.append(entries)?;
            ((series, last.map_or(1, |((_, number), _)| number + 1)), segment, None, added)
        };
        segment.until = now;
        let Some(version) = self.store.put(key, &segment, version).await? else { return Ok(0) };
        self.known.lock().get_or_insert_default().insert(key, Known::of(&segment, version));
        Ok(added)
    }

    /// Deletes the oldest segments of each series that is over a limit. The newest stays, since it has the series' number.
    pub async fn prune(&self, Retention { keep_days, max_mib }: Retention, now: Timestamp) -> Result<()> {
        let is_expired =
            |it: &Known| now.duration_since(it.until) > SignedDuration::from_hours(24 * i64::from(keep_days));
        let mut dropped: Vec<Key> = Vec::new();
        for (known, series) in self.known.lock().iter().flat_map(|known| Series::ALL.map(|series| (known, series))) {
            let mut size: usize = of_series(known, series).map(|(_, it)| it.size).sum();
            let mut older = of_series(known, series);
            older.next_back();
            for (key, segment) in older {
                if size <= usize::from(max_mib) << 20 && !is_expired(segment) {
                    break;
                }
                size -= segment.size;
                dropped.push(*key);
            }
        }
        for key in dropped {
            self.store.delete(key).await?;
            self.known.lock().get_or_insert_default().remove(&key);
        }
        Ok(())
    }
}

fn of_series(known: &BTreeMap<Key, Known>, series: Series) -> impl DoubleEndedIterator<Item = (&Key, &Known)> {
    known.range((series, 0)..=(series, u64::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pki::sha256_hex;

    /// Its detail does not compress well, so a few hundred fill a segment.
    fn entry(action: &str, number: usize) -> Entry {
        let detail = (0..20).map(|part| sha256_hex(format!("{number} {part}").as_bytes())).collect();
        Entry { node: number.to_string(), ..Entry::new(Timestamp::UNIX_EPOCH, action, detail) }
    }

    async fn write_all(journal: &Journal, mut entries: &[Entry]) {
        while let Some(first) = entries.first() {
            entries = &entries[journal.append(Series::of(first), entries).await.unwrap()..];
        }
    }

    #[tokio::test]
    async fn a_flood_of_joins_pushes_out_only_joins_and_age_pushes_out_both() {
        let folder = tempfile::tempdir().unwrap();
        let journal = Journal::new(HistoryStore::Folder(folder.path().to_owned()));
        journal.refresh().await.unwrap();
        write_all(&journal, &Vec::from_iter((0..400).map(|number| entry("revoke", number)))).await;
        write_all(&journal, &Vec::from_iter((0..2000).map(|number| entry("join", number)))).await;
        let has = |name: &str| folder.path().join(name).exists();
        let retention = Retention { keep_days: 400, max_mib: 1 };

        journal.prune(retention, Timestamp::now()).await.unwrap();
        assert!(has("actions-00000001") && !has("joins-00000001") && has("joins-00000006"));
        // A record still shows a join that has been dropped, and must not bring it back.
        assert!(!journal.lacks(&entry("join", 0)) && journal.lacks(&entry("revoke", 999)));
        journal.prune(retention, Timestamp::now() + SignedDuration::from_hours(24 * 401)).await.unwrap();
        assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 2);
    }

    #[tokio::test]
    async fn a_writer_that_is_behind_writes_nothing_and_a_lost_end_is_a_gap() {
        let folder = tempfile::tempdir().unwrap();
        let [first, second] = [(); 2].map(|()| Journal::new(HistoryStore::Folder(folder.path().to_owned())));
        let revocation = [entry("revoke", 1)];
        write_all(&first, &revocation).await;
        assert_eq!(second.append(Series::Actions, &revocation).await.unwrap(), 0);
        assert!(second.refresh().await.unwrap().is_none() && !second.lacks(&revocation[0]));
        std::fs::remove_file(folder.path().join("actions-00000001")).unwrap();
        assert_eq!(second.refresh().await.unwrap().unwrap().action, GAP);
    }
}
