//! The events by which the admin approves, rejects and retires machines, and what a name's state says of them.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::approvals::{Exclusion, NameApproval, key_of};
use super::entries::{Action, Change, Enrolment};
use super::event::Rejection;
use super::name::{Access, NameState, Occupancy};
use crate::wire::Fingerprint;

impl NameState {
    /// The approval that a machine can still use.
    pub fn approval(&self, now: Timestamp) -> Option<&NameApproval> {
        self.approval.as_deref().filter(|approval| approval.holds(now))
    }

    pub fn exclusions(&self, now: Timestamp) -> impl Iterator<Item = &Exclusion> {
        self.exclusions.iter().filter(move |exclusion| exclusion.holds(now))
    }

    pub fn has_lapsed_entries(&self, now: Timestamp) -> bool {
        self.approval.iter().any(|it| !it.holds(now)) || self.exclusions.iter().any(|it| !it.holds(now))
    }

    /// The keys of the machines that it approves or excludes, and the owner's if that is a fingerprint.
    pub fn machine_keys(&self) -> BTreeSet<String> {
        let fingerprints = self.approval.iter().map(|approval| approval.fingerprint.clone());
        let fingerprints = fingerprints.chain(self.machine().and_then(Fingerprint::of_machine));
        fingerprints
            .map(|it| it.to_string())
            .chain(self.exclusions.iter().map(|it| it.change.machine.clone()))
            .collect()
    }

    /// The key of the owner, or else of the approved machine, or else of the one that a release has vacated.
    pub fn latest_machine(&self, now: Timestamp) -> Option<String> {
        let approved = || Some(self.approval(now)?.fingerprint.to_string());
        let ends_tenure =
            |it: &&Change| matches!(it.action, Action::Release | Action::Retire) && !it.machine.is_empty();
        let vacated = || self.history.iter().rfind(ends_tenure).filter(|it| it.action == Action::Release);
        self.machine().map(key_of).or_else(approved).or_else(|| Some(key_of(&vacated()?.machine)))
    }

    /// Whether the admin has approved a machine after this exclusion of it, which an older backup has then brought back.
    pub fn has_approved_since(&self, exclusion: &Change) -> bool {
        let mut approvals = self.history.iter().filter(|it| matches!(it.action, Action::Approve | Action::Enroll));
        approvals.any(|it| it.machine == exclusion.machine && it.at > exclusion.at)
    }

    /// The exclusion that keeps this machine out.
    pub(super) fn exclusion_of(&self, machine: &str, now: Timestamp) -> Option<&Exclusion> {
        self.exclusions(now).find(|it| it.change.machine == key_of(machine) && !self.has_approved_since(&it.change))
    }

    /// What the admin has given the live owner, or else the machine that is approved.
    pub fn enrolment(&self) -> Option<&Enrolment> {
        self.live_owner().map(|owner| &owner.details().enrolment).or(self.approval.as_ref().map(|it| &it.enrolment))
    }
}

/// An approval of the owner itself takes effect at once, and one that changes nothing leaves no entry in the history.
pub(super) fn approve(state: &mut NameState, approval: &NameApproval, change: &Change) -> Result<(), Rejection> {
    let before = state.clone();
    match state.owner_mut().filter(|owner| owner.gone_at().is_none()) {
        Some(owner) if approval.is_for(&owner.machine) => {
            owner.tenure.details.proven.approve(&approval.by);
            owner.tenure.details.enrolment.clone_from(&approval.enrolment);
        }
        Some(owner) => return Err(Rejection::NameInUse { why: format!("it belongs to {}", owner.machine) }),
        None => {
            if let Some(change) = state.revocation() {
                return Err(Rejection::Revoked { note: change.note.clone() });
            }
            let is_same = |own: &NameApproval| NameApproval { by: own.by.clone(), ..approval.clone() } == *own;
            if !state.approval.as_deref().is_some_and(is_same) {
                state.approval = Some(Box::new(approval.clone()));
            }
        }
    }
    if *state != before {
        state.log(change);
    }
    Ok(())
}

pub(super) fn exclude(state: &mut NameState, exclusion: &Exclusion) -> Result<(), Rejection> {
    let key = &exclusion.change.machine;
    if state.machine().is_some_and(|machine| key_of(machine) == *key) {
        return Err(Rejection::AlreadyJoined);
    }
    let approved = state.approval.take_if(|approval| approval.fingerprint.as_str() == key).map(|it| it.enrolment);
    let earlier = state.exclusions.extract_if(.., |earlier| earlier.change.machine == *key).last();
    let enrolment = approved.or(earlier.map(|it| it.enrolment)).filter(|_| !exclusion.is_retirement());
    state.exclusions.push(Exclusion { enrolment: enrolment.unwrap_or_default(), ..exclusion.clone() });
    state.log(&exclusion.change);
    Ok(())
}

/// A revoked name stays revoked, since the admission policy refuses more than a cut-off does.
pub(super) fn retire(state: &mut NameState, change: &Change, now: Timestamp) -> Result<(), Rejection> {
    let key = state.latest_machine(now).ok_or(Rejection::NoRecord)?;
    expel(state, &key, now);
    if state.revocation().is_none() {
        state.access = Access::Normal;
    }
    exclude(state, &Exclusion { change: Change { machine: key, ..change.clone() }, ..Exclusion::default() })
}

/// Takes the name from this machine, and leaves nothing of it for the next one to inherit.
pub(super) fn expel(state: &mut NameState, key: &str, now: Timestamp) {
    if state.machine().is_some_and(|machine| key_of(machine) == key) {
        state.void_credentials(now);
        state.vacate(now);
    }
    if let Occupancy::Vacated { tenure, .. } = &mut state.occupancy {
        tenure.details.enrolment = Enrolment::default();
    }
}

pub(super) fn drop_lapsed(state: &mut NameState, now: Timestamp) {
    state.approval.take_if(|approval| !approval.holds(now));
    state.exclusions.retain(|exclusion| exclusion.holds(now));
}
