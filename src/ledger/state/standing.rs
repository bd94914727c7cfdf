//! What the webhooks need to know of a name, in a form whose answers cost the same whatever the record's size.

use jiff::Timestamp;

use super::entries::Action;
use super::name::{Holder, NameState};
use crate::pki;

pub const REVOKED: &str = "the node is revoked";

#[derive(Debug)]
pub struct Standing {
    is_revoked: bool,
    released_at: Option<Timestamp>,
    has_admins_cut_off: bool,
    has_live_owner: bool,
    contested_until: Option<Timestamp>,
    /// In order of key. It is empty for most names, whose certificates all get the same answers.
    holders: Box<[(Key, Holder)]>,
}

/// The hash of a fingerprint's text, which needs no allocation of its own.
type Key = [u8; 32];

fn hash_of(fingerprint: &str) -> Key {
    pki::sha256(fingerprint.as_bytes()).as_ref().try_into().unwrap_or_default()
}

impl Standing {
    pub fn of(state: &NameState) -> Self {
        let contested_until = state.contested_until();
        let mut holders = Vec::new();
        if contested_until.is_some() || !state.foreign.is_empty() {
            holders.extend(state.listed_holders().map(|(sha256, holder)| (hash_of(sha256), holder)));
            // The sort is stable, so the first mention of a fingerprint stays.
            holders.sort_by_key(|(key, _)| *key);
            holders.dedup_by_key(|(key, _)| *key);
        }
        Self {
            is_revoked: state.revocation().is_some(),
            released_at: state.released_at(),
            has_admins_cut_off: (state.cut_off.unseen_until.is_some() || !state.cut_off.certificates.is_empty())
                && state.history.iter().any(|change| matches!(change.action, Action::Release | Action::Retire)),
            has_live_owner: state.live_owner().is_some(),
            contested_until,
            holders: holders.into(),
        }
    }

    fn holder(&self, sha256: &str) -> Option<Holder> {
        let index = self.holders.binary_search_by_key(&hash_of(sha256), |(key, _)| *key).ok()?;
        Some(self.holders.get(index)?.1)
    }

    /// Why the API server should refuse a request that this node made with this certificate.
    pub fn denial(&self, sha256: Option<&str>, now: Timestamp) -> Option<&'static str> {
        match sha256.map(|sha256| self.holder(sha256)) {
            _ if self.is_revoked => Some(REVOKED),
            Some(Some(Holder::Former)) => {
                Some("this certificate was issued to a machine that no longer has the node's name")
            }
            // A list of bad fingerprints is not enough. Anyone can change a certificate's fingerprint and leave it
            // valid, by adding bytes after its signature, or by negating the `s` of an ECDSA signature.
            Some(None) if self.contested_until.is_some_and(|until| now < until) => {
                Some("this name has had an earlier owner, and this certificate is not on its record")
            }
            _ => None,
        }
    }

    /// Whether the caller is held to the live owner's rule. A node that took the name without us is not.
    pub fn is_held_to_rule(&self, sha256: Option<&str>) -> bool {
        self.has_live_owner && sha256.is_none_or(|sha256| self.holder(sha256) != Some(Holder::Other))
    }

    /// Whether a denial may be the admin's own doing, by a revocation, or by a release or retirement that cut certificates off.
    pub fn is_admins_decision(&self) -> bool {
        self.is_revoked || self.has_admins_cut_off
    }

    pub fn has_live_owner(&self) -> bool {
        self.has_live_owner
    }

    /// Whether the admin has ended a revocation that was made at this time.
    pub fn is_released_since(&self, revoked_at: Timestamp) -> bool {
        !self.is_revoked && self.released_at >= Some(revoked_at)
    }
}
