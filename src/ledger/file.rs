//! The ledger as an embedded redb file, for one standalone server.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, anyhow, ensure};
use async_trait::async_trait;
use jiff::Timestamp;
use parking_lot::Mutex;
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition, TableError, WriteTransaction};

use super::approval_list::ApprovalList;
use super::cache::Cache;
use super::index::Index;
use super::object::NodeJoin;
use super::records::Ledger;
use super::store::{Store, StoreError};
use crate::kube::watch::{self, Object, UnreadableObject};
use crate::pki::random;
use crate::system::files;

/// Maps a node name to its record's JSON.
const RECORDS: TableDefinition<&str, &[u8]> = TableDefinition::new("records");
/// Maps a machine ID to its node name. It keeps a machine to one name, even if its record cannot be read.
const MACHINES: TableDefinition<&str, &str> = TableDefinition::new("machines");
/// Holds the approval list's JSON. It exists only once something has been listed.
const APPROVALS: TableDefinition<(), &[u8]> = TableDefinition::new("approvals");
const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
/// A scratch table, which exists only while a probe tests the disk.
const TRIAL: TableDefinition<(), &[u8]> = TableDefinition::new("trial");

const FORMAT: u64 = 1;

/// redb's own cache is small, because the index answers most reads.
const CACHE_BYTES: usize = 1 << 20;

#[derive(Clone)]
struct FileStore {
    path: Arc<PathBuf>,
    /// The database is closed after a failure, since redb refuses all further work until it is opened again. The index
    /// is changed under this lock too, so it gets the writes in their order.
    database: Arc<Mutex<Option<Database>>>,
    cache: Cache,
    /// True from a failure until a write succeeds. Reads cannot show this, since a full disk still serves them.
    has_failed: Arc<AtomicBool>,
}

impl Ledger {
    pub fn in_file(path: &Path) -> Result<Self> {
        let cache = Cache::default();
        let database = if path.exists() { Ok(()) } else { initialise(path) }.and_then(|()| open(path, &cache));
        let database = database.with_context(|| format!("cannot open the ledger {}", path.display()))?;
        let store = FileStore {
            path: Arc::new(path.to_owned()),
            database: Arc::new(Mutex::new(Some(database))),
            cache: cache.clone(),
            has_failed: Arc::default(),
        };
        Ok(Self::new(store, cache))
    }
}

impl FileStore {
    /// Runs `work` on the open database. Any error counts as the file's, so `work` must not fail for one bad value.
    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self, &Database) -> Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let store = self.clone();
        let task = tokio::task::spawn_blocking(move || {
            let mut slot = store.database.lock();
            let outcome = slot.take().map_or_else(|| open(&store.path, &store.cache), Ok).and_then(|database| {
                let value = work(&store, &database)?;
                *slot = Some(database);
                Ok(value)
            });
            outcome.inspect_err(|_| store.has_failed.store(true, Ordering::Relaxed))
        });
        let outcome = task.await.map_err(anyhow::Error::from).flatten();
        outcome.map_err(|error| StoreError::Unavailable(format!("the ledger file: {error:#}")))
    }

    /// Commits what `change` does in a transaction, and then lets `update_index` see its result. If `change` returns
    /// `None`, nothing is stored, and that is a conflict.
    async fn write<T: Send + 'static>(
        &self,
        change: impl FnOnce(&WriteTransaction) -> Result<Option<T>> + Send + 'static,
        update_index: fn(&Cache, &T),
    ) -> Result<T, StoreError> {
        let written = self.run(move |store, database| {
            let mut transaction = database.begin_write()?;
            // Without this, redb mistakes a damaged last commit for an unfinished one, and silently goes back to the
            // one before.
            transaction.set_two_phase_commit(true);
            let Some(value) = change(&transaction)? else { return Ok(None) };
            transaction.commit()?;
            store.has_failed.store(false, Ordering::Relaxed);
            update_index(&store.cache, &value);
            Ok(Some(value))
        });
        written.await?.ok_or(StoreError::Conflict)
    }
}

#[async_trait]
impl Store for FileStore {
    async fn get(&self, name: &str) -> Result<Option<Object<NodeJoin>>, StoreError> {
        let name = name.to_owned();
        self.run(move |_, database| read(&database.begin_read()?.open_table(RECORDS)?, &name)).await
    }

    /// It also conflicts if the machine has another name.
    async fn put(&self, mut record: NodeJoin) -> Result<NodeJoin, StoreError> {
        let put = move |transaction: &WriteTransaction| {
            if !remove_version(transaction, &record)? {
                return Ok(None);
            }
            if let Some(machine) = record.state().machine()
                && transaction.open_table(MACHINES)?.insert(machine, record.name())?.is_some()
            {
                return Ok(None);
            }
            record.metadata.resource_version = Some(new_version()?);
            transaction.open_table(RECORDS)?.insert(record.name(), serde_json::to_vec(&record)?.as_slice())?;
            Ok(Some(record))
        };
        self.write(put, |cache, record| cache.set(Ok(record.clone()))).await
    }

    async fn delete(&self, record: &NodeJoin) -> Result<(), StoreError> {
        let record = record.clone();
        let delete = move |transaction: &WriteTransaction| Ok(remove_version(transaction, &record)?.then_some(record));
        self.write(delete, |cache, record| cache.remove(record.name())).await.map(drop)
    }

    async fn get_approvals(&self) -> Result<Option<ApprovalList>, StoreError> {
        let list = self.run(|_, database| match database.begin_read()?.open_table(APPROVALS) {
            Err(TableError::TableDoesNotExist(_)) => Ok(None),
            table => read_approvals(&table?),
        });
        let list = list.await?.transpose();
        list.map_err(|error| StoreError::Unavailable(format!("the approval list cannot be read: {error}")))
    }

    async fn put_approvals(&self, mut list: ApprovalList) -> Result<(), StoreError> {
        let put = move |transaction: &WriteTransaction| {
            let Ok(stored) = read_approvals(&transaction.open_table(APPROVALS)?)?.transpose() else { return Ok(None) };
            if stored.and_then(|stored| stored.metadata.resource_version) != list.metadata.resource_version {
                return Ok(None);
            }
            list.metadata.resource_version = Some(new_version()?);
            transaction.open_table(APPROVALS)?.insert((), serde_json::to_vec(&list)?.as_slice())?;
            Ok(Some(()))
        };
        self.write(put, |_, ()| {}).await
    }

    /// After a failure, makes a trial write. A server that is not ready gets no joins, so nothing else would show that
    /// the disk works again.
    async fn probe(&self) -> Option<Timestamp> {
        let trial = |transaction: &WriteTransaction| {
            transaction.open_table(TRIAL)?.insert((), vec![0; 1 << 20].as_slice())?;
            Ok(Some(()))
        };
        if self.health().is_err() && self.write(trial, |_, ()| {}).await.is_ok() {
            let _ = self.write(|transaction| Ok(Some(transaction.delete_table(TRIAL)?)), |_, _| {}).await;
        }
        None
    }

    fn health(&self) -> Result<(), StoreError> {
        if self.has_failed.load(Ordering::Relaxed) {
            return Err(StoreError::Unavailable("the ledger file cannot be written".to_owned()));
        }
        Ok(())
    }
}

/// Removes the stored version of the record. Returns false if that is not the version which `record` was read at.
fn remove_version(transaction: &WriteTransaction, record: &NodeJoin) -> Result<bool> {
    let mut records = transaction.open_table(RECORDS)?;
    match read(&records, record.name())? {
        None => Ok(record.metadata.resource_version.is_none()),
        Some(Ok(stored)) if stored.metadata.resource_version == record.metadata.resource_version => {
            transaction.open_table(MACHINES)?.remove(stored.state().machine().unwrap_or_default())?;
            records.remove(record.name())?;
            Ok(true)
        }
        Some(_) => Ok(false),
    }
}

/// A version is random, because a counter would start again when a name is collected and then reused.
fn new_version() -> Result<String> {
    Ok(hex::encode(random::<8>()?))
}

/// Opens the file and lists it into the index. It does so after a failure too, since a failed write may have happened.
fn open(path: &Path, cache: &Cache) -> Result<Database> {
    // Catch panics, because redb panics on some kinds of damage instead of returning an error.
    let open = || Database::builder().set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true).open(path);
    let database = std::panic::catch_unwind(open).map_err(|_| anyhow!("the file is damaged"))??;
    let format = database.begin_read()?.open_table(META)?.get("format")?.map(|format| format.value());
    ensure!(format == Some(FORMAT), "this version reads format {FORMAT}, and the file has another");
    let mut list = Index::default();
    for entry in database.begin_read()?.open_table(RECORDS)?.iter()? {
        let (name, json) = entry?;
        cache.add_to_list(&mut list, decode(name.value(), json.value()));
    }
    cache.replace(list);
    Ok(database)
}

fn read(records: &impl ReadableTable<&'static str, &'static [u8]>, name: &str) -> Result<Option<Object<NodeJoin>>> {
    Ok(records.get(name)?.map(|json| decode(name, json.value())))
}

fn decode(name: &str, json: &[u8]) -> Object<NodeJoin> {
    let json = serde_json::from_slice(json)
        .map_err(|error| UnreadableObject { cause: error.to_string(), ..Default::default() });
    json.and_then(watch::decode).map_err(|object| UnreadableObject { name: name.to_owned(), ..object })
}

fn read_approvals(table: &impl ReadableTable<(), &'static [u8]>) -> Result<Option<serde_json::Result<ApprovalList>>> {
    Ok(table.get(())?.map(|json| serde_json::from_slice(json.value())))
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
