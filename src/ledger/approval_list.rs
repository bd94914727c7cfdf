//! The machines that wait for the admin's approval. They are all in one object, which every replica shares.
//!
//! An earlier release kept approvals and rejections here too. Those are only read, and moved to records.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use jiff::{SignedDuration, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::wire::{Fingerprint, NodeName};

/// The name of the one object.
pub const OBJECT_NAME: &str = "default";

/// With this many, the object has under 500 KiB.
pub const MOST_PENDING: usize = 1000;
const MOST_PENDING_PER_ADDRESS: usize = 4;

/// A machine that has not asked for this long is dropped from the list.
const PENDING_LIFETIME: SignedDuration = SignedDuration::from_mins(10);

/// A waiting machine's entry is written for its own sake at most this often.
const REFRESH_INTERVAL: SignedDuration = SignedDuration::from_mins(4);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, kube::CustomResource)]
#[kube(group = "nodeauthorizer.dev", version = "v1", kind = "ApprovalList")]
#[kube(doc = "The machines that wait for approval. See `node-authorizer nodes pending`.")]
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

    /// The answer to a machine, if giving it takes no write.
    pub fn answer_without_change(&self, fingerprint: &Fingerprint, request: &PendingEntry) -> Option<EnqueueResult> {
        match self.pending.get(fingerprint) {
            Some(entry) => {
                let is_fresh = request.last_asked_at.duration_since(entry.last_asked_at) < REFRESH_INTERVAL;
                is_fresh.then_some(EnqueueResult::Listed)
            }
            None => self.room_for(request.caller).err(),
        }
    }

    /// Lists a machine as waiting.
    pub fn ask(&mut self, fingerprint: &Fingerprint, request: &PendingEntry) -> EnqueueResult {
        if let Some(entry) = self.pending.get_mut(fingerprint) {
            entry.last_asked_at = entry.last_asked_at.max(request.last_asked_at);
            return EnqueueResult::Listed;
        }
        match self.room_for(request.caller) {
            Ok(evicted) => {
                evicted.cloned().into_iter().for_each(|evicted| _ = self.pending.remove(&evicted));
                self.pending.insert(fingerprint.clone(), request.clone());
                EnqueueResult::Listed
            }
            Err(answer) => answer,
        }
    }

    /// Says which entry must go, if any, for a new one from this address. In a full list, the address that has the most
    /// entries gives one up, or else the network that has the most. So a few callers cannot keep the others out.
    fn room_for(&self, caller: IpAddr) -> Result<Option<&Fingerprint>, EnqueueResult> {
        if self.pending.values().filter(|entry| entry.caller == caller).count() >= MOST_PENDING_PER_ADDRESS {
            return Err(EnqueueResult::AddressHasTooMany);
        } else if self.pending.len() < MOST_PENDING {
            return Ok(None);
        }
        let newest_of_largest = |group_of: fn(IpAddr) -> IpNet| {
            let mut sizes: BTreeMap<IpNet, usize> = BTreeMap::new();
            self.pending.values().for_each(|entry| *sizes.entry(group_of(entry.caller)).or_default() += 1);
            let size = |address: IpAddr| sizes.get(&group_of(address)).copied().unwrap_or_default();
            let larger = self.pending.iter().filter(|(_, entry)| size(entry.caller) > size(caller) + 1);
            larger.max_by_key(|(_, entry)| (size(entry.caller), entry.first_asked_at)).map(|(key, _)| key)
        };
        let network = |it: IpAddr| IpNet::new(it, if it.is_ipv4() { 24 } else { 64 }).unwrap_or_default().trunc();
        let evicted = newest_of_largest(IpNet::from).or_else(|| newest_of_largest(network));
        evicted.map(Some).ok_or(EnqueueResult::ListIsFull)
    }

    pub fn retain_pending(&mut self, is_waiting: impl Fn(&Fingerprint) -> bool) {
        self.pending.retain(|fingerprint, _| is_waiting(fingerprint));
    }

    /// Removes an earlier release's approval, unless it has been replaced.
    pub(super) fn remove_approval(&mut self, fingerprint: &Fingerprint, entry: &ApprovalEntry) {
        if self.approved.get(fingerprint) == Some(entry) {
            self.approved.remove(fingerprint);
        }
    }

    /// Whether it has an earlier release's approval or rejection of this machine.
    pub fn has_decision(&self, fingerprint: &Fingerprint) -> bool {
        self.approved.contains_key(fingerprint) || self.rejected.contains_key(fingerprint)
    }

    pub fn remove_decision(&mut self, fingerprint: &Fingerprint) {
        self.approved.remove(fingerprint);
        self.rejected.remove(fingerprint);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(caller: &str, minutes: i64) -> PendingEntry {
        let at = Timestamp::from_second(60 * minutes).unwrap();
        let caller = caller.parse().unwrap();
        PendingEntry { authorizer: "tpm".into(), caller, claim: String::new(), first_asked_at: at, last_asked_at: at }
    }

    fn key(number: usize) -> Fingerprint {
        Fingerprint::of_key(&number.to_be_bytes())
    }

    #[test]
    fn a_few_callers_that_have_filled_the_list_cannot_keep_others_out() {
        let floods: [fn(usize) -> String; 2] = [|n| format!("10.0.0.{}", n / 4), |n| format!("fd00::{n:x}")];
        for flood in floods {
            let mut list = Approvals::default();
            (0..MOST_PENDING).for_each(|number| _ = list.ask(&key(number), &request(&flood(number), 0)));
            for host in 1..=200 {
                assert_eq!(list.ask(&key(5000 + host), &request(&format!("10.0.1.{host}"), 1)), EnqueueResult::Listed);
            }
            (0..200).for_each(|number| _ = list.ask(&key(9000 + number), &request(&flood(800 + number), 2)));
            assert_eq!(list.pending.len(), MOST_PENDING);
            assert!((1..=200).all(|host| list.pending.contains_key(&key(5000 + host))));
        }
    }

    #[test]
    fn asking_again_takes_a_write_only_every_four_minutes_and_silence_ends_an_entry() {
        let mut list = Approvals::default();
        list.ask(&key(1), &request("10.0.0.1", 0));
        let answer = |minutes| list.answer_without_change(&key(1), &request("10.0.0.1", minutes));
        assert_eq!([3, 4].map(answer), [Some(EnqueueResult::Listed), None]);
        assert_eq!([9, 10].map(|minutes| list.at(request("::1", minutes).last_asked_at).pending.len()), [1, 0]);
    }

    #[test]
    fn the_charts_crd_is_current() {
        crate::kube::definitions::assert_current::<ApprovalList>("approvallists.yaml");
    }
}
