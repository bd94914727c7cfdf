//! The records in memory, by name and by machine.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::ops::Bound;
use std::sync::Arc;

use serde_json::json;

use super::object::NodeJoin;
use super::packed::PackedRecord;
use super::state::Standing;
use super::store::StoreError;
use crate::kube::watch::{Object, UnreadableObject};

#[derive(Default)]
pub struct Index {
    by_name: BTreeMap<Arc<str>, Slot>,
    /// Each machine's names. It has more than one only while a duplicate record waits to be removed.
    by_machine: HashMap<Arc<str>, Vec<Arc<str>>>,
    /// The names whose records approve or exclude a machine, or are owned by one that has a fingerprint.
    by_machine_key: BTreeSet<(Arc<str>, Arc<str>)>,
    by_address: BTreeSet<(IpAddr, Arc<str>)>,
    /// Objects that are not valid records, by name. Each blocks its own name and machine, and nothing else.
    unreadable: BTreeMap<Arc<str>, UnreadableObject>,
    /// For each revoked name with no live owner: the provider ID or short name that identifies its machine under
    /// another name.
    revoked_aliases: HashMap<Arc<str>, String>,
    /// The UIDs of the duplicates that have been deleted since the list. Their writers may still be waiting for them.
    deleted_duplicates: HashSet<String>,
}

struct Slot {
    entry: Arc<Entry>,
    /// The resource version at which the record was first seen with this machine. The current version would not do,
    /// because adding a label changes it and must not change the order of records.
    first_version: u64,
}

/// A record, with what has to be known of it without unpacking it.
pub struct Entry {
    pub record: PackedRecord,
    standing: Arc<Standing>,
    machine: Arc<str>,
    addresses: Box<[IpAddr]>,
    machine_keys: Box<[Arc<str>]>,
    pub uid: Option<String>,
    generation: Option<i64>,
    is_settled: bool,
}

impl Index {
    /// The machine's record, or else the name's. It fails if that cannot be read.
    pub fn find(&self, machine: Option<&str>, name: Option<&str>) -> Result<Option<PackedRecord>, StoreError> {
        let found = machine.and_then(|machine| self.of_machine(machine));
        let is_of_machine = |object: &&UnreadableObject| {
            object.json.pointer("/spec/machine").zip(machine).is_some_and(|(owner, machine)| owner == machine)
        };
        let unreadable = name.and_then(|name| self.unreadable.get(name));
        match unreadable.or_else(|| self.unreadable().find(is_of_machine)) {
            Some(object) if found.is_none() => Err(object.into()),
            _ => Ok(found.or_else(|| self.of_name(name?)).map(|entry| entry.record.clone())),
        }
    }

    /// It fails if the name's record cannot be read.
    pub fn standing(&self, name: &str) -> Result<Option<Arc<Standing>>, StoreError> {
        let standing = self.of_name(name).map(|entry| Arc::clone(&entry.standing));
        self.unreadable.get(name).map_or(Ok(standing), |object| Err(object.into()))
    }

    /// Returns the earliest of the machine's records. A settled record always wins, because we change a record only
    /// after seeing that it is the earliest.
    pub fn of_machine(&self, machine: &str) -> Option<&Arc<Entry>> {
        let all = self.by_machine.get(machine)?.iter().filter_map(|name| self.by_name.get(name));
        Some(&all.min_by_key(|slot| (!slot.entry.is_settled, slot.first_version))?.entry)
    }

    /// Every name that this name's machine has.
    pub fn names_of_owner(&self, name: &str) -> &[Arc<str>] {
        self.of_name(name).and_then(|entry| self.by_machine.get(&entry.machine)).map_or(&[], Vec::as_slice)
    }

    /// Whether this name's machine has an earlier record.
    pub fn is_duplicate(&self, name: &str) -> bool {
        let earliest = self.of_name(name).and_then(|entry| self.of_machine(&entry.machine));
        earliest.is_some_and(|entry| **entry.record.name() != *name)
    }

    /// The names to which this address is pinned. There are two only after a race or an import.
    pub fn names_at(&self, address: IpAddr) -> impl Iterator<Item = &Arc<str>> {
        let from_here = self.by_address.range((address, Arc::default())..);
        from_here.take_while(move |(own, _)| *own == address).map(|(_, name)| name)
    }

    /// The records that have this among their machine keys.
    pub fn about(&self, key: &str) -> Vec<PackedRecord> {
        let from_here = self.by_machine_key.range((key.into(), Arc::default())..);
        let names = from_here.take_while(|(own, _)| **own == *key);
        names.filter_map(|(_, name)| Some(self.of_name(name)?.record.clone())).collect()
    }

    /// Whether the write that made this version of the record has reached the index.
    pub fn has_seen(&self, record: &NodeJoin) -> bool {
        let (uid, generation) = (&record.metadata.uid, record.metadata.generation);
        self.of_name(record.name()).is_some_and(|entry| entry.uid == *uid && entry.generation >= generation)
            || uid.as_ref().is_some_and(|uid| self.deleted_duplicates.contains(uid))
    }

    /// The readable records, in order of name.
    pub fn all(&self) -> impl Iterator<Item = &PackedRecord> {
        self.after("")
    }

    /// Those of them that come after this name.
    pub fn after(&self, name: &str) -> impl Iterator<Item = &PackedRecord> + use<'_> {
        self.by_name.range::<str, _>((Bound::Excluded(name), Bound::Unbounded)).map(|(_, slot)| &slot.entry.record)
    }

    pub fn unreadable(&self) -> impl Iterator<Item = &UnreadableObject> {
        self.unreadable.values()
    }

    /// The names of the records, readable or not.
    pub fn every_name(&self) -> impl Iterator<Item = Arc<str>> {
        self.by_name.keys().chain(self.unreadable.keys()).cloned()
    }

    /// The names that were revoked with no owner on record, and whose Node had this provider ID or short name.
    pub fn revoked_as(&self, alias: &str) -> Vec<String> {
        self.revoked_aliases.iter().filter(|(_, own)| *own == alias).map(|(name, _)| name.to_string()).collect()
    }

    /// The names whose records the two indexes do not share.
    pub fn differences(&self, earlier: &Self) -> Vec<Arc<str>> {
        let is_shared =
            |name: &str| self.of_name(name).zip(earlier.of_name(name)).is_some_and(|(a, b)| Arc::ptr_eq(a, b));
        self.every_name().chain(earlier.every_name()).filter(|name| !is_shared(name)).collect()
    }

    /// Adds or replaces a record, and returns its name. If `earlier` has the same record, the two indexes share it, so
    /// that a new list takes little memory beside the index that it will replace.
    pub fn set(&mut self, object: Object<NodeJoin>, earlier: Option<&Self>) -> Arc<str> {
        let packed = object.and_then(|record| match PackedRecord::new(&record) {
            Ok(packed) => Ok((record, packed)),
            Err(error) => {
                Err(UnreadableObject { name: record.name().to_owned(), cause: error.to_string(), json: json!(record) })
            }
        });
        match packed {
            Ok((record, packed)) => {
                let same = earlier.and_then(|index| index.of_name(record.name())).filter(|it| it.record == packed);
                self.insert(&record, same.cloned().unwrap_or_else(|| Arc::new(Entry::new(&record, packed))))
            }
            Err(object) => {
                let UnreadableObject { name, cause, .. } = &object;
                tracing::error!(node = name, cause, "a record cannot be read, so its node cannot join");
                let name = self.delete(name);
                self.unreadable.insert(Arc::clone(&name), object);
                name
            }
        }
    }

    /// Removes a record, and returns its name.
    pub fn delete(&mut self, name: &str) -> Arc<str> {
        let duplicate = self.remove(name).filter(|slot| self.by_machine.contains_key(&slot.entry.machine));
        self.deleted_duplicates.extend(duplicate.and_then(|slot| slot.entry.uid.clone()));
        name.into()
    }

    fn of_name(&self, name: &str) -> Option<&Arc<Entry>> {
        Some(&self.by_name.get(name)?.entry)
    }

    fn insert(&mut self, record: &NodeJoin, entry: Arc<Entry>) -> Arc<str> {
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
        self.by_machine_key.extend(entry.machine_keys.iter().map(|key| (Arc::clone(key), Arc::clone(&name))));
        self.by_address.extend(entry.addresses.iter().map(|address| (*address, Arc::clone(&name))));
        let own_version = || record.metadata.resource_version.as_ref()?.parse().ok();
        let first_version = earlier.map(|earlier| earlier.first_version).or_else(own_version).unwrap_or(u64::MAX);
        self.by_name.insert(Arc::clone(&name), Slot { entry, first_version });
        name
    }

    fn remove(&mut self, name: &str) -> Option<Slot> {
        self.unreadable.remove(name);
        self.revoked_aliases.remove(name);
        let (own_name, removed) = self.by_name.remove_entry(name)?;
        for key in &removed.entry.machine_keys {
            self.by_machine_key.remove(&(Arc::clone(key), Arc::clone(&own_name)));
        }
        for address in &removed.entry.addresses {
            self.by_address.remove(&(*address, Arc::clone(&own_name)));
        }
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
            standing: Arc::new(Standing::of(record.state())),
            machine: record.state().machine().unwrap_or_default().into(),
            addresses: record.state().addresses().into_iter().collect(),
            machine_keys: record.state().machine_keys().into_iter().map(Arc::from).collect(),
            uid: record.metadata.uid.clone(),
            generation: record.metadata.generation,
            is_settled: record.is_settled(),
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
            index.set(record(name, *generation, version, "m"), None);
        }
        index.of_machine("m").unwrap().record.name().to_string()
    }

    #[test]
    fn a_new_list_shares_a_record_only_if_it_is_the_same_whatever_its_version() {
        let [mut earlier, mut listed] = [Index::default(), Index::default()];
        earlier.set(record("same", 1, "7", "m"), None);
        earlier.set(record("restored", 1, "8", "before"), None);
        listed.set(record("same", 1, "7", "m"), Some(&earlier));
        listed.set(record("restored", 1, "8", "after"), Some(&earlier));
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

    #[test]
    fn a_duplicate_counts_as_seen_after_another_replica_has_deleted_it() {
        let mut duplicate = record("late", 1, "100", "m").ok().unwrap();
        duplicate.metadata.uid = Some("uid".into());
        let mut index = Index::default();
        index.set(record("early", 1, "99", "m"), None);
        assert!(!index.has_seen(&duplicate));
        index.set(Ok(duplicate.clone()), None);
        index.delete("late");
        assert!(index.has_seen(&duplicate));
    }
}
