//! Small changes that several events share.

use jiff::Timestamp;

use super::entries::{CertificateEntry, Change, Usage};
use super::name::{Access, Liveness, NameState, Occupancy, Owner, OwnerSecret, Tenure, UNSEEN_LIFETIME};

/// How many of the admin's changes, and how many voided secrets, a record keeps.
pub const LONGEST_HISTORY: usize = 32;

impl NameState {
    pub(super) fn owner_mut(&mut self) -> Option<&mut Owner> {
        match &mut self.occupancy {
            Occupancy::Owned(owner) => Some(owner),
            Occupancy::Unused | Occupancy::Vacated { .. } => None,
        }
    }

    /// Frees the name. The owner's certificates are denied for as long as it counts as gone.
    pub(super) fn mark_gone(&mut self, now: Timestamp) {
        if let Some(owner) = self.owner_mut() {
            owner.liveness = Liveness::Gone { at: owner.gone_at().unwrap_or(now), absent_since: owner.absent_since() };
        }
        self.addresses.clear();
        self.end_token();
    }

    pub(super) fn revoke(&mut self, change: &Change) {
        self.access = Access::Revoked(change.clone());
        self.end_token();
        self.log(change);
    }

    /// Forgets the owner, and cuts off its certificates.
    pub(super) fn vacate(&mut self, now: Timestamp) {
        self.cut_off_owners_certificates(now);
        self.addresses.clear();
        if let Some(owner) = self.owner() {
            self.occupancy = Occupancy::Vacated {
                tenure: owner.tenure.clone(),
                absent_since: owner.absent_since(),
                at: owner.gone_at().unwrap_or(now),
            };
        }
    }

    /// Voids every existing certificate and the join secret, as is needed after a theft.
    pub(super) fn void_credentials(&mut self, now: Timestamp) {
        self.cut_off_all_certificates(now);
        let Some(owner) = self.owner_mut() else {
            // There is no owner on record, so we have never seen the stolen certificate. Deny every unknown one
            // instead.
            self.cut_off.unseen_until = now.checked_add(UNSEEN_LIFETIME).ok();
            return;
        };
        if let OwnerSecret::Bound(hash) = std::mem::replace(&mut owner.secret, OwnerSecret::Unbound)
            && !self.cut_off.secrets.contains(&hash)
        {
            push_bounded(&mut self.cut_off.secrets, hash);
        }
    }

    pub(super) fn cut_off_all_certificates(&mut self, now: Timestamp) {
        self.cut_off_owners_certificates(now);
        let foreign = self.take_foreign();
        self.cut_off.certificates.extend(foreign);
    }

    pub(super) fn cut_off_owners_certificates(&mut self, now: Timestamp) {
        self.end_token();
        let Occupancy::Owned(owner) = &mut self.occupancy else { return };
        owner.end_repeats();
        self.cut_off.certificates.extend(owner.certificates.drain(..).filter(CertificateEntry::is_client));
        if owner.adopted_at.take().is_some() {
            self.cut_off.unseen_until = now.checked_add(UNSEEN_LIFETIME).ok();
        }
    }

    /// Removes the foreign certificates, and returns them as ordinary client certificates.
    pub(super) fn take_foreign(&mut self) -> Vec<CertificateEntry> {
        self.foreign.drain(..).map(|entry| entry.with_usage(Usage::Client)).collect()
    }

    pub(super) fn end_token(&mut self) {
        let token = self.owner_mut().and_then(|owner| owner.token.take());
        self.ended_tokens.extend(token);
    }

    pub(super) fn log(&mut self, change: &Change) {
        push_bounded(&mut self.history, change.clone());
    }
}

impl Owner {
    pub(super) fn new(machine: &str, secret: OwnerSecret, tenure: Tenure) -> Self {
        Self {
            machine: machine.to_owned(),
            secret,
            liveness: Liveness::Present,
            tenure,
            adopted_at: None,
            is_adopted_by_rule: false,
            certificates: Vec::new(),
            token: None,
        }
    }

    /// Stops an owner that has no secret from asking again.
    pub(super) fn end_repeats(&mut self) {
        if self.secret == OwnerSecret::Repeatable {
            self.secret = OwnerSecret::Unbound;
        }
    }
}

fn push_bounded<T>(list: &mut Vec<T>, item: T) {
    list.push(item);
    list.drain(..list.len().saturating_sub(LONGEST_HISTORY));
}
