//! This replica's copy of the cluster's records, kept up by a watch.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use futures::StreamExt;
use kube::Client;
use tokio::sync::watch;

use super::object::NodeJoin;
use super::store::StoreError;
use crate::kube::watch::{self as resource, Event, Object, Unreadable};
use crate::tasks::supervised;
use crate::telemetry::metrics::METRICS;

#[derive(Default)]
pub struct Index {
    by_name: HashMap<Arc<str>, Arc<Entry>>,
    /// Each machine's names. It has more than one only while a duplicate record waits to be withdrawn.
    by_machine: HashMap<Arc<str>, Vec<Arc<str>>>,
    /// Objects that are not valid records, by name. Each blocks its own name and machine, and nothing else.
    unreadable: BTreeMap<String, Unreadable>,
    /// For each revoked name with no live owner: the provider ID or short name that identifies its machine under
    /// another name.
    revoked_aliases: HashMap<Arc<str>, String>,
}

/// A cached record. It is kept as JSON, which takes a fifth of the memory of the parsed form.
pub struct Entry {
    pub name: Arc<str>,
    machine: Arc<str>,
    pub uid: Option<String>,
    pub generation: Option<i64>,
    /// The resource version at which the record was first seen with this machine. The current version would not do,
    /// because adding a label changes it and must not change the order of records.
    first_version: String,
    is_settled: bool,
    pub has_tokens: bool,
    json: Box<[u8]>,
}

impl Entry {
    pub fn record(&self) -> Result<Arc<NodeJoin>, StoreError> {
        serde_json::from_slice(&self.json)
            .map_err(|error| StoreError::Unavailable(format!("the record {}: {error}", self.name)))
    }
}

impl Index {
    pub fn of_name(&self, name: &str) -> Option<&Arc<Entry>> {
        self.by_name.get(name)
    }

    /// Returns the earliest of the machine's records. A settled record always wins, because we change a record only
    /// after seeing that it is the earliest.
    pub fn of_machine(&self, machine: &str) -> Option<&Arc<Entry>> {
        let entries = self.by_machine.get(machine)?.iter().filter_map(|name| self.by_name.get(name));
        entries.min_by_key(|entry| (!entry.is_settled, entry.first_version.len(), &entry.first_version))
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Entry>> {
        self.by_name.values()
    }

    pub fn revoked_as(&self, alias: &str) -> Vec<String> {
        self.revoked_aliases.iter().filter(|(_, own)| *own == alias).map(|(name, _)| name.to_string()).collect()
    }

    pub fn unreadable_names(&self) -> Vec<String> {
        self.unreadable.keys().cloned().collect()
    }

    /// Fails if the record of this name, or of this machine, cannot be read.
    pub fn check_readable(&self, name: &str, machine: &str) -> Result<(), StoreError> {
        let is_of_machine = |object: &&Unreadable| {
            !machine.is_empty() && object.json.pointer("/spec/machine").is_some_and(|owner| owner == machine)
        };
        let found = self.unreadable.get(name).or_else(|| self.unreadable.values().find(is_of_machine));
        found.map_or(Ok(()), |object| Err(object.into()))
    }

    fn apply(&mut self, object: Object<NodeJoin>) {
        match object {
            Ok(record) => {
                self.unreadable.remove(record.name());
                self.insert(record);
            }
            Err(object) => {
                tracing::error!(
                    node = object.name,
                    cause = object.cause,
                    "a record cannot be read, so its node cannot join"
                );
                self.remove(&object.name);
                self.unreadable.insert(object.name.clone(), object);
            }
        }
    }

    fn delete(&mut self, object: &Object<NodeJoin>) {
        let name = object.as_ref().map_or_else(|object| object.name.as_str(), NodeJoin::name);
        self.unreadable.remove(name);
        self.remove(name);
    }

    /// The names of the records whose machine also has another record.
    pub fn names_sharing_a_machine(&self) -> Vec<String> {
        self.by_machine.values().filter(|names| names.len() > 1).flatten().map(ToString::to_string).collect()
    }

    fn insert(&mut self, record: NodeJoin) {
        let (name, machine): (Arc<str>, Arc<str>) =
            (record.name().into(), record.state().machine().unwrap_or_default().into());
        let earlier =
            self.remove(&name).filter(|earlier| earlier.uid == record.metadata.uid && earlier.machine == machine);
        if !machine.is_empty() {
            self.by_machine
                .entry(Arc::clone(&machine))
                .or_insert_with(|| Vec::with_capacity(1))
                .push(Arc::clone(&name));
        }
        if let Some(revoked) = record.state().revocation().filter(|_| record.state().live_owner().is_none()) {
            let short_name = || name.split('.').next().filter(|_| machine.is_empty()).map(str::to_owned);
            self.revoked_aliases
                .extend(revoked.provider_id.clone().or_else(short_name).map(|alias| (Arc::clone(&name), alias)));
        }
        let entry = Entry {
            // This cannot fail, because the record was just read from JSON.
            json: serde_json::to_vec(&record).unwrap_or_default().as_slice().into(),
            is_settled: record.is_settled(),
            has_tokens: record.state().has_tokens(),
            first_version: earlier
                .map(|earlier| earlier.first_version.clone())
                .or(record.metadata.resource_version)
                .unwrap_or_default(),
            name: Arc::clone(&name),
            machine,
            uid: record.metadata.uid,
            generation: record.metadata.generation,
        };
        self.by_name.insert(name, Arc::new(entry));
    }

    fn remove(&mut self, name: &str) -> Option<Arc<Entry>> {
        self.revoked_aliases.remove(name);
        let entry = self.by_name.remove(name)?;
        if let Some(names) = self.by_machine.get_mut(&entry.machine) {
            names.retain(|other| **other != *name);
            if names.is_empty() {
                self.by_machine.remove(&entry.machine);
            }
        }
        Some(entry)
    }
}

#[derive(Default)]
struct State {
    /// The index is kept while the watch is broken, so that the revocations in it still apply.
    index: Option<Index>,
    failure: Option<String>,
}

impl State {
    fn current(&self) -> Result<&Index, StoreError> {
        self.index.as_ref().filter(|_| self.failure.is_none()).ok_or_else(|| self.error())
    }

    fn error(&self) -> StoreError {
        StoreError::Unavailable(
            self.failure.as_deref().unwrap_or("the NodeJoin objects have not been listed yet").to_owned(),
        )
    }
}

pub struct LedgerCache(watch::Receiver<State>);

impl LedgerCache {
    pub fn start(client: &Client) -> Self {
        let (sender, receiver) = watch::channel(State::default());
        tokio::spawn(supervised("follows the ledger", follow(client.clone(), sender)));
        Self(receiver)
    }

    /// Reads the current index. It fails while the watch is broken.
    pub fn read<T>(&self, read: impl FnOnce(&Index) -> T) -> Result<T, StoreError> {
        self.0.borrow().current().map(read)
    }

    /// Reads the index as it was last seen. It fails only if the first list has never finished.
    pub fn read_last<T>(&self, read: impl FnOnce(&Index) -> T) -> Result<T, StoreError> {
        let state = self.0.borrow();
        state.index.as_ref().map(read).ok_or_else(|| state.error())
    }

    pub async fn first_contact(&self) -> Result<(), StoreError> {
        drop(self.0.clone().wait_for(|state| state.index.is_some() || state.failure.is_some()).await);
        self.read(|_| ())
    }

    /// Waits until `read` finds something in the index.
    pub async fn wait_for<T>(&self, read: impl Fn(&Index) -> Option<T>) -> Option<T> {
        let mut found = None;
        let has_it = |state: &State| {
            found = state.current().ok().and_then(&read);
            found.is_some()
        };
        self.0.clone().wait_for(has_it).await.ok()?;
        found
    }
}

/// Keeps the index up to date. A failure is cleared only when a list finishes, since only that shows we have caught up.
async fn follow(client: Client, state: watch::Sender<State>) {
    let mut events = std::pin::pin!(
        resource::follow::<NodeJoin>(&client, None, METRICS.watch_broken("nodejoins")).take_until(state.closed())
    );
    let mut listed = Index::default();
    while let Some(event) = events.next().await {
        match event {
            Event::ListStarted => listed = Index::default(),
            Event::Listed(object) => listed.apply(object),
            Event::ListFinished => {
                tracing::info!(records = listed.by_name.len(), "the ledger is in step with the cluster");
                state.send_replace(State { index: Some(std::mem::take(&mut listed)), failure: None });
            }
            Event::Changed(object) => state.send_modify(|state| state.index.get_or_insert_default().apply(object)),
            Event::Deleted(object) => state.send_modify(|state| state.index.get_or_insert_default().delete(&object)),
            Event::Broken(failure) => {
                let why = if failure.is_not_found {
                    "the NodeJoin resource is not defined; run `kubectl apply -f charts/node-authorizer/crds/`"
                        .to_owned()
                } else {
                    format!("cannot list or watch NodeJoin objects: {}", failure.cause)
                };
                if state.borrow().failure.as_ref() != Some(&why) {
                    tracing::warn!(cause = why, "the ledger is unavailable, so joins are told to retry");
                    state.send_modify(|state| state.failure = Some(why));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn earliest(records: &[(&str, i64, &str)]) -> String {
        let mut index = Index::default();
        for (name, generation, version) in records {
            let metadata = serde_json::json!({"name": name, "generation": generation, "resourceVersion": version});
            index.insert(
                serde_json::from_value(serde_json::json!({"metadata": metadata, "spec": {"machine": "m"}})).unwrap(),
            );
        }
        index.of_machine("m").unwrap().name.to_string()
    }

    #[test]
    fn the_record_that_was_created_first_wins() {
        assert_eq!(earliest(&[("late", 1, "100"), ("early", 1, "99")]), "early");
    }

    #[test]
    fn it_still_wins_once_it_has_been_labelled() {
        assert_eq!(earliest(&[("early", 1, "99"), ("late", 1, "100"), ("early", 1, "101")]), "early");
    }

    #[test]
    fn it_still_wins_once_a_rejoin_has_changed_it() {
        assert_eq!(earliest(&[("late", 1, "100"), ("early", 2, "101")]), "early");
    }
}
