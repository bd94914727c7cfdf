//! The ledger as an embedded redb file, for one standalone server.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, anyhow, ensure};
use async_trait::async_trait;
use jiff::Timestamp;
use parking_lot::RwLock;
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition, TableError, WriteTransaction};

use super::approval_list::ApprovalList;
use super::object::NodeJoin;
use super::packed::PackedRecord;
use super::store::{Store, StoreError};
use crate::pki::random;
use crate::system::files;

/// Maps a node name to its record's JSON.
const RECORDS: TableDefinition<&str, &[u8]> = TableDefinition::new("records");
/// Maps a machine ID to its node name.
const MACHINES: TableDefinition<&str, &str> = TableDefinition::new("machines");
/// Holds the approval list's JSON. It exists only once something has been listed.
const APPROVALS: TableDefinition<(), &[u8]> = TableDefinition::new("approvals");
const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
/// A scratch table, which exists only while a probe tests the disk.
const TRIAL: TableDefinition<(), &[u8]> = TableDefinition::new("trial");

const FORMAT: u64 = 1;
const CACHE_BYTES: usize = 8 << 20;

pub struct FileStore(Arc<Handle>);

struct Handle {
    path: PathBuf,
    /// The database is closed after a failure, since redb refuses all further work until it is opened again.
    database: RwLock<Option<Database>>,
    /// True from a failed write until one succeeds. Reads cannot show this, since a full disk still serves them.
    has_failed: AtomicBool,
}

impl Handle {
    fn with<T>(&self, work: impl FnOnce(&Database) -> Result<T>) -> Result<T> {
        if self.database.read().is_none()
            && let mut database = self.database.write()
            && database.is_none()
        {
            *database = Some(open(&self.path)?);
        }
        let outcome = work(self.database.read().as_ref().context("it has just failed")?);
        outcome.inspect_err(|_| drop(self.database.write().take()))
    }
}

impl FileStore {
    pub fn open(path: &Path) -> Result<Self> {
        let database = if path.exists() { open(path) } else { initialise(path).and_then(|()| open(path)) };
        let database = database.with_context(|| format!("cannot open the ledger {}", path.display()))?;
        Ok(Self(Arc::new(Handle {
            path: path.to_owned(),
            database: RwLock::new(Some(database)),
            has_failed: AtomicBool::new(false),
        })))
    }

    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Database) -> Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let handle = Arc::clone(&self.0);
        let outcome =
            tokio::task::spawn_blocking(move || handle.with(work)).await.map_err(anyhow::Error::from).flatten();
        outcome.map_err(|error| StoreError::Unavailable(format!("the ledger file: {error:#}")))
    }

    /// Stores or removes the record. It conflicts if the stored version has changed, or if the machine has another
    /// name.
    async fn write(&self, mut record: NodeJoin, remove: bool) -> Result<NodeJoin, StoreError> {
        let written = self.run(move |database| {
            let transaction = begin_write(database)?;
            {
                let mut records = transaction.open_table(RECORDS)?;
                let mut machines = transaction.open_table(MACHINES)?;
                let current = read(&records, record.name())?;
                let version = current.as_ref().and_then(|current| current.metadata.resource_version.as_ref());
                let has_other_name = machines
                    .get(record.state().machine().unwrap_or_default())?
                    .is_some_and(|name| name.value() != record.name());
                if version != record.metadata.resource_version.as_ref() || has_other_name {
                    return Ok(None);
                }
                if let Some(current) = current {
                    machines.remove(current.state().machine().unwrap_or_default())?;
                    records.remove(current.name())?;
                }
                if !remove {
                    // The version is random, because a counter would start again when a name is collected and then
                    // reused.
                    record.metadata.resource_version = Some(hex::encode(random::<8>()?));
                    records.insert(record.name(), serde_json::to_vec(&record)?.as_slice())?;
                    if let Some(machine) = record.state().machine() {
                        machines.insert(machine, record.name())?;
                    }
                }
            }
            transaction.commit()?;
            Ok(Some(record))
        });
        let written = written.await;
        if !matches!(written, Ok(None)) {
            self.0.has_failed.store(written.is_err(), Ordering::Relaxed);
        }
        written?.ok_or(StoreError::Conflict)
    }
}

#[async_trait]
impl Store for FileStore {
    async fn find(&self, machine: &str, name: Option<&str>) -> Result<Option<Arc<NodeJoin>>, StoreError> {
        let machine = machine.to_owned();
        let name = name.unwrap_or_default().to_owned();
        self.run(move |database| {
            let transaction = database.begin_read()?;
            let pinned = transaction.open_table(MACHINES)?.get(machine.as_str())?.map(|name| name.value().to_owned());
            Ok(read(&transaction.open_table(RECORDS)?, &pinned.unwrap_or(name))?.map(Arc::new))
        })
        .await
    }

    async fn get(&self, name: &str) -> Result<Option<Arc<NodeJoin>>, StoreError> {
        let name = name.to_owned();
        self.run(move |database| Ok(read(&database.begin_read()?.open_table(RECORDS)?, &name)?.map(Arc::new))).await
    }

    async fn names(&self) -> Result<Vec<String>, StoreError> {
        self.run(|database| {
            database.begin_read()?.open_table(RECORDS)?.iter()?.map(|entry| Ok(entry?.0.value().to_owned())).collect()
        })
        .await
    }

    async fn all(&self) -> Result<Vec<PackedRecord>, StoreError> {
        self.run(|database| {
            let mut found = Vec::new();
            for entry in database.begin_read()?.open_table(RECORDS)?.iter()? {
                let record: NodeJoin = serde_json::from_slice(entry?.1.value()).context("a record is damaged")?;
                found.push(PackedRecord::new(&record)?);
            }
            Ok(found)
        })
        .await
    }

    async fn delete(&self, record: &NodeJoin) -> Result<(), StoreError> {
        self.write(record.clone(), true).await.map(drop)
    }

    async fn get_approvals(&self) -> Result<Option<ApprovalList>, StoreError> {
        self.run(|database| match database.begin_read()?.open_table(APPROVALS) {
            Err(TableError::TableDoesNotExist(_)) => Ok(None),
            table => read_approvals(&table?),
        })
        .await
    }

    async fn put_approvals(&self, mut list: ApprovalList) -> Result<(), StoreError> {
        let is_written = self.run(move |database| {
            let transaction = begin_write(database)?;
            let mut table = transaction.open_table(APPROVALS)?;
            if read_approvals(&table)?.and_then(|it| it.metadata.resource_version) != list.metadata.resource_version {
                return Ok(false);
            }
            list.metadata.resource_version = Some(hex::encode(random::<8>()?));
            table.insert((), serde_json::to_vec(&list)?.as_slice())?;
            drop(table);
            transaction.commit()?;
            Ok(true)
        });
        is_written.await?.then_some(()).ok_or(StoreError::Conflict)
    }

    /// After a failed write, makes a trial write. A server that is not ready gets no joins, so nothing else would show
    /// that the disk works again.
    async fn probe(&self) -> Option<Timestamp> {
        let trial = |database: &Database| {
            let transaction = begin_write(database)?;
            transaction.open_table(TRIAL)?.insert((), vec![0; 1 << 20].as_slice())?;
            transaction.commit()?;
            let transaction = begin_write(database)?;
            transaction.delete_table(TRIAL)?;
            Ok(transaction.commit()?)
        };
        if self.0.has_failed.load(Ordering::Relaxed) && self.run(trial).await.is_ok() {
            self.0.has_failed.store(false, Ordering::Relaxed);
        }
        None
    }

    async fn readiness(&self) -> Result<(), StoreError> {
        if self.0.has_failed.load(Ordering::Relaxed) {
            return Err(StoreError::Unavailable("the ledger file cannot be written".to_owned()));
        }
        self.run(|_| Ok(())).await
    }

    async fn create(&self, record: NodeJoin) -> Result<NodeJoin, StoreError> {
        self.write(record, false).await
    }

    async fn replace(&self, record: NodeJoin) -> Result<NodeJoin, StoreError> {
        self.write(record, false).await
    }
}

/// Begins a write with a two-phase commit. Without that, redb mistakes a damaged last commit for an unfinished one, and
/// silently goes back to the one before.
fn begin_write(database: &Database) -> Result<WriteTransaction> {
    let mut transaction = database.begin_write()?;
    transaction.set_two_phase_commit(true);
    Ok(transaction)
}

fn open(path: &Path) -> Result<Database> {
    // Catch panics, because redb panics on some kinds of damage instead of returning an error.
    let open = || Database::builder().set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true).open(path);
    let database = std::panic::catch_unwind(open).map_err(|_| anyhow!("the file is damaged"))??;
    let format = database.begin_read()?.open_table(META)?.get("format")?.map(|format| format.value());
    ensure!(format == Some(FORMAT), "this version reads format {FORMAT}, and the file has another");
    Ok(database)
}

fn read(records: &impl ReadableTable<&'static str, &'static [u8]>, name: &str) -> Result<Option<NodeJoin>> {
    let record = records.get(name)?.map(|json| serde_json::from_slice(json.value())).transpose();
    record.with_context(|| format!("the record of {name} is damaged"))
}

fn read_approvals(table: &impl ReadableTable<(), &'static [u8]>) -> Result<Option<ApprovalList>> {
    table.get(())?.map(|json| serde_json::from_slice(json.value())).transpose().context("the approval list is damaged")
}

/// Builds a new ledger aside and moves it into place whole. An empty or short file is then always damage, and is
/// never mistaken for a ledger with no names in it.
fn initialise(path: &Path) -> Result<()> {
    files::create(path, |folder| {
        let temporary = tempfile::Builder::new().tempfile_in(folder)?.into_temp_path();
        let database = Database::create(&temporary)?;
        let transaction = database.begin_write()?;
        transaction.open_table(RECORDS)?;
        transaction.open_table(MACHINES)?;
        transaction.open_table(META)?.insert("format", FORMAT)?;
        transaction.commit()?;
        Ok(temporary)
    })
}
