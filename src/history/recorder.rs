//! Collects what the records show that the history lacks, and writes it in batches.
//!
//! Every replica collects the same entries. The one whose write comes first gives them their audit lines and Events.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::entry::{CONFIG, DELETE, Entry, GAP, RESTORE};
use super::journal::{Journal, Retention};
use super::segment::Series;
use super::store::HistoryStore;
use crate::ledger::{Event, LONGEST_HISTORY, Ledger, NodeJoin, apply};
use crate::system::time::now_to_the_second;

/// The rest stay in their records until there is room.
const MOST_PENDING: usize = 4000;

/// Joins wait this long for others to share their write.
const JOIN_DELAY: Duration = Duration::from_secs(10);

/// How long a deletion waits for the replica that knows who made it.
const DELETION_DELAY: Duration = Duration::from_secs(10);

/// A request to delete a record that is still there after this long has failed.
const DELETER_MEMORY: Duration = Duration::from_mins(1);

pub struct Recorder {
    journal: Journal,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By ID, each with the time at which it is due.
    pending: HashMap<u64, (Entry, Instant)>,
    /// Whether some entries were passed over, so that every record must be read again.
    needs_scan: bool,
    /// Who has asked to delete the record with each UID.
    deleters: HashMap<String, (String, Instant)>,
}

impl Recorder {
    pub fn new(store: HistoryStore) -> Self {
        Self { journal: Journal::new(store), state: Mutex::default() }
    }

    /// Adds an entry that no record shows.
    pub fn note(&self, entry: Entry) {
        self.add(entry, Duration::ZERO);
    }

    /// Adds an entry that may have been found before. If there is no room, it is found again later.
    pub fn note_if_new(&self, entry: Entry) {
        if self.state.lock().pending.len() < MOST_PENDING && self.journal.lacks(&entry) {
            self.note(entry);
        }
    }

    /// Audits that a config is now in use. The history gets an entry only if it differs from the last.
    pub fn note_config(&self, sha256: &str) {
        tracing::info!(target: "audit", sha256, "config");
        self.note(Entry::new(now_to_the_second(), CONFIG, format!("sha256:{sha256}")));
    }

    pub fn note_record(&self, record: &NodeJoin) {
        if !self.journal.is_loaded() || self.state.lock().pending.len() >= MOST_PENDING {
            self.state.lock().needs_scan = true;
            return;
        }
        let mut new = Entry::all_in(record);
        new.retain(|entry| self.journal.lacks(entry));
        let changes = new.iter().filter(|entry| !entry.is_of_a_machine() && entry.imported_by.is_empty());
        if let Some(first) = new.first().filter(|_| changes.count() >= LONGEST_HISTORY) {
            let detail =
                format!("A record keeps {LONGEST_HISTORY} changes, so earlier ones to this one may be missing.");
            self.note(Entry { node: first.node.clone(), ..Entry::new(first.at, GAP, detail) });
        }
        // A change may have taken a join out of the record, so that the join is now only in memory.
        if record.state().owner().is_none() && record.state().details().is_some() {
            let pending = &mut self.state.lock().pending;
            let own = pending.values_mut().filter(|(entry, _)| entry.node == record.name() && entry.is_of_a_machine());
            own.for_each(|(_, due)| *due = Instant::now());
        }
        for entry in new {
            let delay = if entry.is_of_a_machine() { JOIN_DELAY } else { Duration::ZERO };
            self.add(entry, delay);
        }
    }

    /// Notes who asks to delete a record. It counts only once the record has gone.
    pub fn note_deleter(&self, uid: &str, user: &str) {
        let deleters = &mut self.state.lock().deleters;
        if deleters.len() < MOST_PENDING {
            deleters.insert(uid.to_owned(), (user.to_owned(), Instant::now()));
        }
    }

    /// Notes the last state of a record, and its deletion unless that was the server's own tidying.
    pub fn note_removal(&self, record: &NodeJoin) {
        self.note_record(record);
        let (state, now) = (record.state(), now_to_the_second());
        let by = self.state.lock().deleters.remove(record.uid()).map(|(user, _)| user);
        if by.is_none() && apply(Some(state), &Event::Collect { node: None }, now).is_ok() {
            return;
        }
        let delay = if by.is_some() { Duration::ZERO } else { DELETION_DELAY };
        let entry = Entry {
            node: record.name().to_owned(),
            machine: state.machine().unwrap_or_default().to_owned(),
            rule: state.details().map(|details| details.rule.clone()).unwrap_or_default(),
            by: by.unwrap_or_default(),
            ..Entry::new(now, DELETE, format!("the record {}, which was {}", record.uid(), state.summary(now)))
        };
        self.add(entry, delay);
    }

    /// Makes one write if any entry is due, and returns the admins' actions that this replica has stored by it. It is
    /// `None` if there was nothing to do.
    pub async fn write(&self, ledger: &Ledger) -> Result<Option<Vec<Entry>>> {
        self.state.lock().deleters.retain(|_, (_, at)| at.elapsed() < DELETER_MEMORY);
        if self.journal.is_loaded() {
            self.scan_if_needed(ledger).await?;
            if self.due().is_none() {
                return Ok(None);
            }
        }
        self.refresh().await?;
        let Some(series) = self.due() else { return Ok(Some(Vec::new())) };
        let now = Instant::now();
        let is_taken =
            |(entry, due): &&(Entry, Instant)| Series::of(entry) == series && (series == Series::Joins || *due <= now);
        let mut entries: Vec<(Entry, Instant)> = self.state.lock().pending.values().filter(is_taken).cloned().collect();
        entries.sort_by_key(|(entry, due)| (entry.at, *due));
        let mut entries: Vec<Entry> = entries.into_iter().map(|(entry, _)| entry).collect();
        let written = self.journal.append(series, &entries).await?;
        entries.truncate(written);
        entries.iter().for_each(|entry| _ = self.state.lock().pending.remove(&entry.id()));
        // An import has a line of its own, and a restore has none.
        entries.retain(|entry| {
            !entry.is_of_a_machine() && entry.action != CONFIG && ["", RESTORE].contains(&&*entry.imported_by)
        });
        for Entry { at, action, node, machine, by, reason, detail, imported_by, .. } in &entries {
            tracing::info!(target: "audit", %at, action, node, machine, by, reason, detail, importedBy = imported_by, "admin");
        }
        Ok(Some(entries))
    }

    /// Writes what is waiting, before the server stops. A record shows only its latest join, and may be deleted.
    pub async fn flush(&self, ledger: &Ledger) -> Result<()> {
        self.state.lock().pending.values_mut().for_each(|(_, due)| *due = Instant::now());
        while self.write(ledger).await?.is_some() {}
        Ok(())
    }

    pub async fn prune(&self, retention: Retention) -> Result<()> {
        self.refresh().await?;
        self.journal.prune(retention, Timestamp::now()).await
    }

    /// Catches up with the other replicas, and forgets what they have stored.
    async fn refresh(&self) -> Result<()> {
        if let Some(gap) = self.journal.refresh().await? {
            self.note(gap);
            self.state.lock().needs_scan = true;
        }
        self.state.lock().pending.retain(|_, (entry, _)| self.journal.lacks(entry));
        Ok(())
    }

    async fn scan_if_needed(&self, ledger: &Ledger) -> Result<()> {
        let has_room = self.state.lock().pending.len() < MOST_PENDING / 4;
        if !has_room || !self.state.lock().needs_scan {
            return Ok(());
        }
        let records = ledger.snapshot()?;
        self.state.lock().needs_scan = false;
        for record in records.iter().flatten().filter(|record| !ledger.is_duplicate(record.name())) {
            self.note_record(&record);
            if self.state.lock().needs_scan {
                break;
            }
            tokio::task::coop::consume_budget().await;
        }
        Ok(())
    }

    /// The series to write next.
    fn due(&self) -> Option<Series> {
        let (pending, now) = (&self.state.lock().pending, Instant::now());
        let is_crowded = pending.len() >= MOST_PENDING / 4;
        let is_due = |(entry, due): &&(Entry, Instant)| *due <= now || (is_crowded && entry.is_of_a_machine());
        pending.values().filter(is_due).map(|(entry, _)| Series::of(entry)).min()
    }

    fn add(&self, entry: Entry, delay: Duration) {
        self.state.lock().pending.entry(entry.id()).or_insert((entry, Instant::now() + delay));
    }
}
