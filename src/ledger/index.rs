//! A replica's records, by name and by machine.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde_json::json;

use super::object::NodeJoin;
use super::packed::PackedRecord;
use super::store::StoreError;
use crate::kube::watch::{Object, Unreadable};

#[derive(Default)]
pub struct Index {
    by_name: HashMap<Arc<str>, Indexed>,
    /// Each machine's names. It has more than one only while a duplicate record waits to be withdrawn.
    by_machine: HashMap<Arc<str>, Vec<Arc<str>>>,
    /// Objects that are not valid records, by name. Each blocks its own name and machine, and nothing else.
    unreadable: BTreeMap<String, Unreadable>,
    /// For each revoked name with no live owner: the provider ID or short name that identifies its machine under
    /// another name.
    revoked_aliases: HashMap<Arc<str>, String>,
}

struct Indexed {
    entry: Arc<Entry>,
    /// The resource version at which the record was first seen with this machine. The current version would not do,
    /// because adding a label changes it and must not change the order of records.
    first_version: u64,
}

/// A record, with what has to be known of it without unpacking it.
pub struct Entry {
    pub record: PackedRecord,
    machine: Arc<str>,
    pub uid: Option<String>,
    pub generation: Option<i64>,
    is_settled: bool,
    pub has_tokens: bool,
}

impl Index {
    pub fn of_name(&self, name: &str) -> Option<&Arc<Entry>> {
        Some(&self.by_name.get(name)?.entry)
    }

    /// Returns the earliest of the machine's records. A settled record always wins, because we change a record only
    /// after seeing that it is the earliest.
    pub fn of_machine(&self, machine: &str) -> Option<&Arc<Entry>> {
        let all = self.by_machine.get(machine)?.iter().filter_map(|name| self.by_name.get(name));
        Some(&all.min_by_key(|indexed| (!indexed.entry.is_settled, indexed.first_version))?.entry)
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Entry>> {
        self.by_name.values().map(|indexed| &indexed.entry)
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

    /// Adds or replaces a record. If `earlier` has the same record, the two indexes share it, so that a new list takes
    /// little memory beside the index that it will replace.
    pub fn apply(&mut self, object: Object<NodeJoin>, earlier: Option<&Self>) {
        let packed = object.and_then(|record| match PackedRecord::new(&record) {
            Ok(packed) => Ok((record, packed)),
            Err(error) => {
                Err(Unreadable { name: record.name().to_owned(), cause: error.to_string(), json: json!(record) })
            }
        });
        match packed {
            Ok((record, packed)) => {
                let same = earlier.and_then(|index| index.of_name(record.name())).filter(|it| it.record == packed);
                self.unreadable.remove(record.name());
                self.insert(&record, same.cloned().unwrap_or_else(|| Arc::new(Entry::new(&record, packed))));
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

    pub fn delete(&mut self, object: &Object<NodeJoin>) {
        let name = object.as_ref().map_or_else(|object| object.name.as_str(), NodeJoin::name);
        self.unreadable.remove(name);
        self.remove(name);
    }

    /// The names of the records whose machine also has another record.
    pub fn names_sharing_a_machine(&self) -> Vec<String> {
        self.by_machine.values().filter(|names| names.len() > 1).flatten().map(ToString::to_string).collect()
    }

    fn insert(&mut self, record: &NodeJoin, entry: Arc<Entry>) {
        let name = Arc::clone(entry.record.name());
        let machine = &entry.machine;
        let earlier = self.remove(&name).filter(|it| it.entry.uid == entry.uid && it.entry.machine == *machine);
        if !machine.is_empty() {
            let names = self.by_machine.entry(Arc::clone(machine)).or_insert_with(|| Vec::with_capacity(1));
            names.push(Arc::clone(&name));
        }
        if let Some(revoked) = record.state().revocation().filter(|_| record.state().live_owner().is_none()) {
            let short_name = || name.split('.').next().filter(|_| machine.is_empty()).map(str::to_owned);
            self.revoked_aliases
                .extend(revoked.provider_id.clone().or_else(short_name).map(|alias| (Arc::clone(&name), alias)));
        }
        let own_version = || record.metadata.resource_version.as_ref()?.parse().ok();
        let first_version = earlier.map(|earlier| earlier.first_version).or_else(own_version).unwrap_or(u64::MAX);
        self.by_name.insert(name, Indexed { entry, first_version });
    }

    fn remove(&mut self, name: &str) -> Option<Indexed> {
        self.revoked_aliases.remove(name);
        let removed = self.by_name.remove(name)?;
        if let Some(names) = self.by_machine.get_mut(&removed.entry.machine) {
            names.retain(|other| **other != *name);
            if names.is_empty() {
                self.by_machine.remove(&removed.entry.machine);
            }
        }
        Some(removed)
    }
}

impl Entry {
    fn new(record: &NodeJoin, packed: PackedRecord) -> Self {
        Self {
            record: packed,
            machine: record.state().machine().unwrap_or_default().into(),
            uid: record.metadata.uid.clone(),
            generation: record.metadata.generation,
            is_settled: record.is_settled(),
            has_tokens: record.state().has_tokens(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(name: &str, generation: i64, version: &str, machine: &str) -> Object<NodeJoin> {
        let metadata = json!({"name": name, "generation": generation, "resourceVersion": version});
        Ok(serde_json::from_value(json!({"metadata": metadata, "spec": {"machine": machine}})).unwrap())
    }

    fn earliest(records: &[(&str, i64, &str)]) -> String {
        let mut index = Index::default();
        for (name, generation, version) in records {
            index.apply(record(name, *generation, version, "m"), None);
        }
        index.of_machine("m").unwrap().record.name().to_string()
    }

    #[test]
    fn a_new_list_shares_a_record_only_if_it_is_the_same_whatever_its_version() {
        let [mut earlier, mut listed] = [Index::default(), Index::default()];
        earlier.apply(record("same", 1, "7", "m"), None);
        earlier.apply(record("restored", 1, "8", "before"), None);
        listed.apply(record("same", 1, "7", "m"), Some(&earlier));
        listed.apply(record("restored", 1, "8", "after"), Some(&earlier));
        assert!(Arc::ptr_eq(earlier.of_name("same").unwrap(), listed.of_name("same").unwrap()));
        assert!(listed.of_machine("after").is_some() && listed.of_machine("before").is_none());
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
