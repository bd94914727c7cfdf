//! The machines that wait for the admin's approval, and those that have it and have not joined yet.
//!
//! They are all in one object, which every replica shares. Once a machine has joined, its record holds the approval.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Result, bail, ensure};
use jiff::{SignedDuration, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::wire::{Fingerprint, NodeName};

/// The name of the one object.
pub const OBJECT_NAME: &str = "default";

pub const MOST_PENDING: usize = 64;
const MOST_PENDING_PER_ADDRESS: usize = 4;

/// With this many approvals and as many rejections, the object is still far below etcd's size limit.
const MOST_DECIDED: usize = 2000;

/// A machine that has not asked for this long is dropped from the list.
const PENDING_LIFETIME: SignedDuration = SignedDuration::from_mins(10);

/// A waiting machine's entry is written at most this often. With the limits above, that bounds the writes that
/// strangers can cause.
const REFRESH_INTERVAL: SignedDuration = SignedDuration::from_mins(2);

const REJECTION_LIFETIME: SignedDuration = SignedDuration::from_hours(7 * 24);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, kube::CustomResource)]
#[kube(group = "nodeauthorizer.dev", version = "v1", kind = "ApprovalList")]
#[kube(
    doc = "The machines that wait for approval, or have it and have not joined. See `node-authorizer nodes pending`."
)]
#[serde(default, rename_all = "camelCase")]
pub struct Approvals {
    #[schemars(with = "BTreeMap<String, PendingEntry>")]
    pending: BTreeMap<Fingerprint, PendingEntry>,
    #[schemars(with = "BTreeMap<String, ApprovalEntry>")]
    approved: BTreeMap<Fingerprint, ApprovalEntry>,
    #[schemars(with = "BTreeMap<String, RejectionEntry>")]
    rejected: BTreeMap<Fingerprint, RejectionEntry>,
    #[serde(flatten)]
    unknown: serde_json::Map<String, serde_json::Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PendingEntry {
    pub authorizer: String,
    pub caller: IpAddr,
    /// What the machine says of itself. Nothing has checked it.
    pub claim: String,
    pub first_asked_at: Timestamp,
    pub last_asked_at: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ApprovalEntry {
    #[schemars(with = "String")]
    pub name: NodeName,
    pub by: String,
    /// The approval lapses if the machine has not joined by then.
    pub until: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RejectionEntry {
    pub by: String,
    pub until: Timestamp,
}

/// The answer to a machine that asks, and is not approved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EnqueueResult {
    Listed,
    Rejected,
    ListIsFull,
    AddressHasTooMany,
}

impl Approvals {
    pub fn pending(&self) -> &BTreeMap<Fingerprint, PendingEntry> {
        &self.pending
    }

    pub fn approved(&self) -> &BTreeMap<Fingerprint, ApprovalEntry> {
        &self.approved
    }

    pub fn rejected(&self) -> &BTreeMap<Fingerprint, RejectionEntry> {
        &self.rejected
    }

    /// A copy without the entries that have lapsed.
    pub fn at(&self, now: Timestamp) -> Self {
        let mut list = self.clone();
        list.pending.retain(|_, entry| now.duration_since(entry.last_asked_at) < PENDING_LIFETIME);
        list.approved.retain(|_, entry| now < entry.until);
        list.rejected.retain(|_, entry| now < entry.until);
        list
    }

    /// Lists a machine as waiting. A full list refuses it and evicts no one, so that a flood cannot replace the entry
    /// that the admin is looking at.
    pub fn ask(&mut self, fingerprint: &Fingerprint, request: &PendingEntry) -> EnqueueResult {
        if self.rejected.contains_key(fingerprint) {
            return EnqueueResult::Rejected;
        }
        if let Some(entry) = self.pending.get_mut(fingerprint) {
            if request.last_asked_at.duration_since(entry.last_asked_at) >= REFRESH_INTERVAL {
                entry.last_asked_at = request.last_asked_at;
            }
        } else if self.approved.contains_key(fingerprint) {
            // It has just been approved, and its next request will find that.
        } else if self.pending.values().filter(|it| it.caller == request.caller).count() >= MOST_PENDING_PER_ADDRESS {
            return EnqueueResult::AddressHasTooMany;
        } else if self.pending.len() >= MOST_PENDING {
            return EnqueueResult::ListIsFull;
        } else {
            self.pending.insert(fingerprint.clone(), request.clone());
        }
        EnqueueResult::Listed
    }

    /// Returns the machine's request, if it was waiting.
    pub fn approve(&mut self, fingerprint: &Fingerprint, approval: &ApprovalEntry) -> Result<Option<PendingEntry>> {
        let name = &approval.name;
        if let Some((other, _)) = self.approved.iter().find(|(other, it)| it.name == *name && *other != fingerprint) {
            bail!(
                "{other} is already approved as {name}; to withdraw that, run `node-authorizer nodes reject {other}`"
            );
        }
        self.approved.insert(fingerprint.clone(), approval.clone());
        ensure!(
            self.approved.len() <= MOST_DECIDED,
            "{MOST_DECIDED} approved machines have not joined yet, which is the limit"
        );
        self.rejected.remove(fingerprint);
        Ok(self.pending.remove(fingerprint))
    }

    pub fn reject(&mut self, fingerprint: &Fingerprint, by: &str, now: Timestamp) -> Result<Timestamp> {
        // A mistyped fingerprint must not look like success.
        ensure!(
            self.forget(fingerprint),
            "{fingerprint} is neither waiting nor approved; see `node-authorizer nodes pending`"
        );
        let oldest = self.rejected.iter().min_by_key(|(_, entry)| entry.until).map(|(oldest, _)| oldest.clone());
        if let Some(oldest) = oldest.filter(|_| self.rejected.len() >= MOST_DECIDED) {
            self.rejected.remove(&oldest);
        }
        let until = now.checked_add(REJECTION_LIFETIME)?;
        self.rejected.insert(fingerprint.clone(), RejectionEntry { by: by.to_owned(), until });
        Ok(until)
    }

    /// Removes a machine's entry, and returns whether it had one.
    pub fn forget(&mut self, fingerprint: &Fingerprint) -> bool {
        self.pending.remove(fingerprint).is_some()
            | self.approved.remove(fingerprint).is_some()
            | self.rejected.remove(fingerprint).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn minute(minutes: i64) -> Timestamp {
        Timestamp::from_second(60 * minutes).unwrap()
    }

    fn ask(list: &mut Approvals, key: u8, host: u8, minutes: i64) -> EnqueueResult {
        let at = minute(minutes);
        let caller = [10, 0, 0, host].into();
        let request = PendingEntry {
            authorizer: "tpm".into(),
            caller,
            claim: String::new(),
            first_asked_at: at,
            last_asked_at: at,
        };
        *list = list.at(at);
        list.ask(&Fingerprint::of_key(&[key]), &request)
    }

    #[test]
    fn a_full_list_keeps_those_who_still_ask_and_blocks_no_approval() {
        let mut list = Approvals::default();
        assert!((0..64).all(|key| ask(&mut list, key, key, 0) == EnqueueResult::Listed));
        assert_eq!(
            [ask(&mut list, 99, 99, 9), ask(&mut list, 0, 0, 9)],
            [EnqueueResult::ListIsFull, EnqueueResult::Listed]
        );
        let approval = ApprovalEntry { name: "a".parse().unwrap(), by: "admin".into(), until: minute(11) };
        assert_eq!(list.approve(&Fingerprint::of_key(&[98]), &approval).unwrap(), None);
        assert_eq!(ask(&mut list, 99, 99, 10), EnqueueResult::Listed);
        assert_eq!((list.pending.len(), list.approved.len(), list.at(minute(11)).approved.len()), (2, 1, 0));
    }

    #[test]
    fn asking_again_changes_the_list_only_every_two_minutes() {
        let mut list = Approvals::default();
        let mut changes = |minutes| {
            let before = list.clone();
            ask(&mut list, 1, 1, minutes);
            list != before
        };
        assert_eq!([0, 1, 2, 3].map(&mut changes), [true, false, true, false]);
    }

    #[test]
    fn the_charts_crd_is_current() {
        crate::kube::definitions::assert_current::<ApprovalList>("approvallists.yaml");
    }
}
