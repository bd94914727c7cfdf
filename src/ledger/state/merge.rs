//! Merges an exported copy of a record with the one in the ledger.
//!
//! The copy that changed later wins. But no fingerprint is lost, and neither is an exclusion or a revocation, unless a later release
//! ended it.

use jiff::Timestamp;

use super::decisions::expel;
use super::entries::{Action, Change};
use super::name::{NameState, Occupancy, Owner, OwnerSecret};
use super::steps::LONGEST_HISTORY;

pub(super) fn import(current: Option<&NameState>, copy: &NameState, now: Timestamp) -> NameState {
    // Drop the copy's tokens, which have no Secrets in this cluster.
    let mut copy = copy.clone();
    copy.end_token();
    copy.ended_tokens.clear();
    let Some(mut own) = current.cloned() else { return copy };

    let is_same_holder = is_same_holder(&own, &copy);
    // Times are to the second. Within one second, the copy that has cut off the other's certificates came later.
    let order =
        |one: &NameState, other: &NameState| (changed_at(one), has_cut_off(one, other), has_gone_on(one, other));
    if order(&copy, &own) > order(&own, &copy) {
        own.end_token();
        copy.ended_tokens = std::mem::take(&mut own.ended_tokens);
        return merge(copy, own, is_same_holder, now);
    }
    merge(own, copy, is_same_holder, now)
}

fn merge(mut later: NameState, mut earlier: NameState, is_same_holder: bool, now: Timestamp) -> NameState {
    let revocation = earlier.revocation().cloned();
    later.exposure = later.exposure.or(earlier.exposure.take());
    // An exclusion ends only if the later copy knows of it, and so must have ended it.
    let forgotten_until = later.history.first().filter(|_| later.history.len() >= LONGEST_HISTORY).map(|it| it.at);
    let is_known = |change: &Change| later.history.contains(change) || Some(change.at) < forgotten_until;
    let unknown_to_later = earlier.exclusions.drain(..).filter(|it| !is_known(&it.change)).collect();
    add_missing(&mut later.exclusions, unknown_to_later);
    add_missing(&mut later.foreign, std::mem::take(&mut earlier.foreign));
    if !is_same_holder && !earlier.owner().is_some_and(Owner::is_unmanaged) {
        earlier.cut_off_owners_certificates(now);
    }
    if let (Occupancy::Owned(own), Occupancy::Owned(other)) = (&mut later.occupancy, earlier.occupancy)
        && is_same_holder
    {
        match other.secret {
            _ if own.secret_hash().is_some() => {}
            OwnerSecret::Bound(hash) if !later.cut_off.secrets.contains(&hash) => own.secret = OwnerSecret::Bound(hash),
            OwnerSecret::Bound(_) | OwnerSecret::Unbound => own.end_repeats(),
            OwnerSecret::Repeatable => {}
        }
        add_missing(&mut own.certificates, other.certificates);
    }

    add_missing(&mut later.cut_off.certificates, earlier.cut_off.certificates);
    add_missing(&mut later.cut_off.secrets, earlier.cut_off.secrets);
    let secret = later.owner().and_then(|owner| owner.secret_hash());
    if secret.is_some_and(|hash| later.cut_off.secrets.iter().any(|voided| voided == hash)) {
        later.void_credentials(now);
    }
    later.cut_off.unseen_until = later.cut_off.unseen_until.max(earlier.cut_off.unseen_until);

    let was_ended =
        |revoked: &Change| later.history.iter().any(|it| it.action == Action::Release && it.at >= revoked.at);
    if let Some(revoked) = revocation.filter(|revoked| later.revocation().is_none() && !was_ended(revoked)) {
        later.revoke(&revoked);
    }
    // After a restore, a machine can use an approval that had been taken back.
    let exclusion = later.machine().and_then(|machine| later.exclusion_of(machine, now));
    if let Some(key) = exclusion.map(|it| it.change.machine.clone()) {
        expel(&mut later, &key, now);
    }
    later
}

/// Whether both copies describe the same machine, with no new secret between them that cut off its certificates.
fn is_same_holder(own: &NameState, copy: &NameState) -> bool {
    match (own.owner(), copy.owner()) {
        (Some(own), Some(other)) => {
            let shares_a_certificate = own.certificates.iter().any(|entry| other.certificates.contains(entry));
            own.machine == other.machine
                && (own.secret_hash() == other.secret_hash() || own.adopted_at.is_some() || shares_a_certificate)
        }
        (own, other) => own.is_none() && other.is_none(),
    }
}

fn has_cut_off(state: &NameState, other: &NameState) -> bool {
    other.certificates().iter().any(|entry| state.cut_off.certificates.contains(entry))
}

/// Whether the state has used up the other's approval, or has had another change since the other's latest.
fn has_gone_on(state: &NameState, other: &NameState) -> bool {
    let has_used = state.machine().zip(other.approval.as_ref()).is_some_and(|(own, approval)| approval.is_for(own));
    let mut since = state.history.iter().skip_while(|change| Some(*change) != other.history.last()).skip(1);
    has_used || since.any(|change| change.action != Action::Import)
}

/// An import does not count as a change, so that a newer backup still wins over an older one that was imported first.
fn changed_at(state: &NameState) -> Option<Timestamp> {
    let changes = state.history.iter().filter(|change| change.action != Action::Import);
    // With no cloud, a rule's adoption says only that the Node exists, and so yields to a record of who joined.
    let adopted_at = state.owner().filter(|owner| owner.has_cloud() && owner.is_unmanaged()).and(state.joined_at());
    changes.map(|change| change.at).max().max(state.last_join_at()).max(adopted_at)
}

fn add_missing<T: PartialEq>(list: &mut Vec<T>, more: Vec<T>) {
    for item in more {
        if !list.contains(&item) {
            list.push(item);
        }
    }
}
