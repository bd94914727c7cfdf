//! The events by which the admin approves, rejects and retires machines.

use jiff::Timestamp;

use super::approvals::{Exclusion, NameApproval, key_of};
use super::entries::{Change, Enrolment};
use super::event::Rejection;
use super::name::{Access, NameState, Occupancy};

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
