//! The index as the ledger and its store share it. The store writes it, and the ledger reads it or waits on it.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};

use futures::{Stream, StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};

use super::index::Index;
use super::object::NodeJoin;
use super::packed::PackedRecord;
use super::store::StoreError;
use crate::kube::watch::Object;

#[derive(Clone, Default)]
pub struct Cache(watch::Sender<State>);

#[derive(Default)]
struct State {
    /// The index is kept while the watch is broken, so that the revocations in it still apply.
    index: Option<Index>,
    failure: Option<String>,
    /// Gets the last state of each record that is deleted.
    removals: Option<mpsc::UnboundedSender<PackedRecord>>,
    /// For each stream of changes, the names that it has yet to yield.
    backlogs: Vec<Weak<Mutex<BTreeSet<Arc<str>>>>>,
}

impl Cache {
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
        drop(self.0.subscribe().wait_for(|state| state.index.is_some() || state.failure.is_some()).await);
        self.read(|_| ())
    }

    /// Waits until `read` finds something in the index.
    pub async fn wait_for<T>(&self, read: impl Fn(&Index) -> Option<T>) -> Option<T> {
        let mut found = None;
        let has_it = |state: &State| {
            found = state.current().ok().and_then(&read);
            found.is_some()
        };
        self.0.subscribe().wait_for(has_it).await.ok()?;
        found
    }

    /// Yields every name in the index, and then each name whose record changes. A backlog is a set, so it loses no name
    /// and holds none twice, however slowly it is read.
    pub fn changes(&self) -> impl Stream<Item = Arc<str>> + use<> {
        let backlog = Arc::new(Mutex::new(BTreeSet::new()));
        self.0.send_modify(|state| {
            backlog.lock().extend(state.index.iter().flat_map(Index::every_name));
            state.backlogs.push(Arc::downgrade(&backlog));
        });
        let batches = stream::unfold((self.0.subscribe(), backlog), async |(mut state, backlog)| {
            state.wait_for(|_| !backlog.lock().is_empty()).await.ok()?;
            let names = std::mem::take(&mut *backlog.lock());
            Some((stream::iter(names), (state, backlog)))
        });
        batches.flatten()
    }

    /// Adds a record to a new list, which shares it with the present index if it has not changed.
    pub fn add_to_list(&self, list: &mut Index, object: Object<NodeJoin>) {
        list.set(object, self.0.borrow().index.as_ref());
    }

    /// Puts a whole list in place of the index. Only this clears a failure, since only this shows that we have caught up.
    pub fn replace(&self, list: Index) {
        let changed = list.differences(self.0.borrow().index.as_ref().unwrap_or(&Index::default()));
        // The earlier index is freed after the lock is released, so that the webhook does not wait for that.
        let mut earlier = None;
        self.0.send_modify(|state| {
            earlier = state.index.replace(list);
            state.failure = None;
            state.announce(&changed);
        });
    }

    pub fn set(&self, object: Object<NodeJoin>) {
        self.change(|index| index.set(object, None));
    }

    pub fn remove(&self, name: &str) {
        {
            let state = self.0.borrow();
            let index = state.index.as_ref().filter(|index| !index.is_duplicate(name));
            if let Some((removals, Ok(Some(record)))) =
                state.removals.as_ref().zip(index.map(|it| it.find(None, Some(name))))
            {
                let _ = removals.send(record);
            }
        }
        self.change(|index| index.delete(name));
    }

    /// Yields the last state of each record that is deleted from now on, apart from duplicates. There is one reader.
    pub fn removals(&self) -> mpsc::UnboundedReceiver<PackedRecord> {
        let (sender, receiver) = mpsc::unbounded_channel();
        self.0.send_modify(|state| state.removals = Some(sender));
        receiver
    }

    /// Marks the index as out of date. Returns false if it already was, for this cause.
    pub fn fail(&self, cause: &str) -> bool {
        self.0.send_if_modified(|state| state.failure.replace(cause.to_owned()).as_deref() != Some(cause))
    }

    fn change(&self, change: impl FnOnce(&mut Index) -> Arc<str>) {
        self.0.send_modify(|state| {
            let name = change(state.index.get_or_insert_default());
            state.announce(&[name]);
        });
    }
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

    /// Adds the names to each backlog. Their machines' other names go too, since those may have become duplicates.
    fn announce(&mut self, names: &[Arc<str>]) {
        self.backlogs.retain(|backlog| backlog.strong_count() > 0);
        for backlog in self.backlogs.iter().filter_map(Weak::upgrade) {
            let others = self.index.iter().flat_map(|index| names.iter().flat_map(|name| index.names_of_owner(name)));
            backlog.lock().extend(names.iter().chain(others).cloned());
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use serde_json::json;

    use super::*;
    use crate::kube::watch::decode;

    fn record(name: &str, machine: &str) -> Object<NodeJoin> {
        decode(json!({"metadata": {"name": name}, "spec": {"machine": machine}}))
    }

    fn list(cache: &Cache, records: &[(&str, &str)]) {
        let mut list = Index::default();
        records.iter().for_each(|(name, machine)| cache.add_to_list(&mut list, record(name, machine)));
        cache.replace(list);
    }

    fn ready(changes: &mut (impl Stream<Item = Arc<str>> + Unpin)) -> Vec<String> {
        std::iter::from_fn(|| changes.next().now_or_never().flatten()).map(|name| name.to_string()).collect()
    }

    #[test]
    fn changes_start_with_every_name_and_then_hold_each_changed_name_once() {
        let cache = Cache::default();
        let mut early = cache.changes().boxed();
        list(&cache, &[("a", "1"), ("b", "2")]);
        let mut late = cache.changes().boxed();
        assert_eq!([ready(&mut early), ready(&mut late)], [["a", "b"]; 2]);

        (0..100).for_each(|number| cache.set(record("c", &format!("m{number}"))));
        cache.remove("a");
        cache.set(decode(json!({"metadata": {"name": "unreadable"}})));
        assert_eq!([ready(&mut early), ready(&mut late)], [["a", "c", "unreadable"]; 2]);

        cache.set(record("duplicate", "2"));
        assert_eq!(ready(&mut early), ["b", "duplicate"]);
    }

    #[test]
    fn a_new_list_yields_only_its_differences() {
        let cache = Cache::default();
        list(&cache, &[("changed", "1"), ("removed", "2"), ("same", "3")]);
        let mut changes = cache.changes().boxed();
        ready(&mut changes);
        cache.fail("the watch broke");
        list(&cache, &[("added", "4"), ("changed", "5"), ("same", "3")]);
        assert_eq!(ready(&mut changes), ["added", "changed", "removed"]);
    }
}
