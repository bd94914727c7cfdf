//! Decides whether a machine may have a name, and records its join.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::entries::{Details, Enrolment};
use super::event::{Effect, Issuance, Join, NodeSummary, Rejection};
use super::name::{Access, Liveness, NameState, Occupancy, Owner, OwnerSecret, Tenure, hash_secret};
use crate::wire::CredentialKind;

/// Start times this close together count as the same start. Two sources can report one start slightly differently, and
/// that must not look like a restart.
const SAME_START: SignedDuration = SignedDuration::from_secs(30);

/// A record lists every live credential. Past this many, a machine may join only [`SLOW_JOINS_PER_LIFETIME`] times in
/// one credential's lifetime. That keeps the record far below etcd's size limit, and never locks the machine out.
const UNLIMITED_CREDENTIALS: usize = 128;
const SLOW_JOINS_PER_LIFETIME: u32 = 512;

/// A join with a new secret cuts off the owner's certificates, and the record lists those too. Past this many, the owner
/// cannot bring a new secret until one has expired or the admin releases the name.
const MOST_CUT_OFF: usize = 1000;

pub(super) fn join(state: &mut NameState, join: &Join, now: Timestamp) -> Result<Vec<Effect>, Rejection> {
    if let Some(change) = state.revocation() {
        return Err(Rejection::Revoked { note: change.note.clone() });
    }
    if let Some(exclusion) = state.exclusion_of(&join.machine, now) {
        return Err(exclusion.into());
    }
    let enrolment = match state.owner().filter(|owner| owner.machine == join.machine) {
        Some(owner) if state.approval.is_none() => owner.details().enrolment.clone(),
        _ => match use_approval(state, &join.machine, now)? {
            None if join.details.proven.approved_by().is_some() => return Err(Rejection::NotApproved),
            enrolment => enrolment.unwrap_or_default(),
        },
    };
    let secret_hash = join.secret.as_ref().map(|secret| hash_secret(&join.machine, secret));
    if secret_hash.as_ref().is_some_and(|hash| state.cut_off.secrets.contains(hash)) {
        return Err(Rejection::SecretVoided);
    }
    let mut effects = Vec::new();
    let same_machine = state.owner().filter(|owner| owner.machine == join.machine);
    let has_secret = same_machine.zip(join.secret.as_ref()).is_some_and(|(owner, secret)| owner.has_secret(secret));
    match same_machine {
        Some(_) if has_secret || state.is_released(now) => {}
        Some(owner) if join.is_relayed() => check_relayed_repeat(owner, join)?,
        Some(owner) if may_go_without_secret(owner, join) => check_room_to_cut_off(state, now)?,
        Some(_) => return Err(Rejection::AlreadyJoined),
        None => effects.extend(check_newcomer(state, join, now)?),
    }
    // A relayed repeat keeps the earlier certificates. Its kubelet may have started with them, and a copied or late
    // request must not cut off those of a newer one.
    let is_relayed_repeat = join.is_relayed() && same_machine.is_some_and(|owner| owner.secret_hash().is_none());
    let joined_at = same_machine.map_or(Some(now), |owner| owner.tenure.joined_at);
    let last_join_at = state.last_join_at();
    effects.extend(state.token().map(|token| Effect::DeleteTokenSecret(token.id.clone())));

    if same_machine.is_none() {
        state.addresses.clear();
    }
    // Whatever was issued to another machine, or under another secret, is cut off.
    if !has_secret && !is_relayed_repeat {
        state.cut_off_all_certificates(now);
        let secret = secret_hash.map_or(OwnerSecret::Repeatable, OwnerSecret::Bound);
        state.occupancy = Occupancy::Owned(Owner::new(&join.machine, secret, Tenure::default()));
    }
    drop_expired(state, now);
    check_rate(state, join, last_join_at, now)?;
    state.end_token();
    state.access = Access::Normal;
    if let Some(owner) = state.owner_mut() {
        let credential = add_credentials(owner, &join.issuance);
        owner.liveness = Liveness::Present;
        let mut details = Details { enrolment, ..join.details.clone() };
        if join.is_relayed() {
            owner.secret = OwnerSecret::Repeatable;
            details.earlier_heartbeat = join.node.as_ref().and_then(|node| node.heartbeat);
        }
        owner.tenure = Tenure { joined_at, last_join_at: Some(now), credential: Some(credential), details };
    }
    Ok(effects)
}

/// Uses up the name's approval, and returns what came with it. It fails if the name is kept for another machine.
pub(super) fn use_approval(
    state: &mut NameState,
    machine: &str,
    now: Timestamp,
) -> Result<Option<Enrolment>, Rejection> {
    match state.approval.take().filter(|approval| approval.holds(now)) {
        Some(other) if !other.is_for(machine) => {
            Err(Rejection::NameInUse { why: format!("the admin has approved {} for it", other.fingerprint) })
        }
        approval => Ok(approval.map(|approval| approval.enrolment)),
    }
}

impl NameState {
    /// Whether the Node belongs to the name's present or last owner. A record outlives its machine, and a control-plane
    /// node can take the name in the meantime. A kubelet writes its own provider ID, so a matching ID alone never proves
    /// that a Node is ours.
    pub fn has_left(&self, node: &NodeSummary) -> bool {
        let (tenure, gone_at) = match &self.occupancy {
            Occupancy::Unused => return false,
            Occupancy::Owned(owner) => (&owner.tenure, owner.gone_at()),
            Occupancy::Vacated { tenure, at, .. } => (tenure, Some(*at)),
        };
        let is_later = node.created_at.zip(gone_at).is_some_and(|(created, gone)| created > gone);
        let provider_ids = node.provider_id.as_ref().zip(tenure.details.provider_id.as_ref());
        !node.is_control_plane && provider_ids.map_or(!is_later, |(nodes, owners)| nodes == owners)
    }
}

/// Whether the owner may join without its secret: because it never had one, or because its rule allows a new secret
/// after a reinstall, or after a restart that has happened since its latest join.
fn may_go_without_secret(owner: &Owner, join: &Join) -> bool {
    join.is_within_join_window
        && match owner.secret {
            OwnerSecret::Repeatable => !owner.awaits_kubelet(),
            _ if join.allows_new_secret_after_reinstall => true,
            OwnerSecret::Bound(_) => join.allows_new_secret_after_restart && has_restarted(owner, join),
            OwnerSecret::Unbound => false,
        }
}

/// Checks an owner that asks for certificates again, and has no join secret to show.
///
/// Until its kubelet reports, no pod can be running on it, so it may ask at any time, as from a warm pool. After that,
/// it may ask only within the join window of a start, and only if its certificate had expired before that start or its
/// rule has `newSecretAfterRestart`.
fn check_relayed_repeat(owner: &Owner, join: &Join) -> Result<(), Rejection> {
    let is_unregistered = owner.awaits_kubelet() && !join.node.as_ref().is_some_and(|node| has_reported(node, owner));
    let expiry_and_start = owner.latest_certificate().map(|entry| entry.expires_at).zip(join.details.started_at);
    let needs_certificate = expiry_and_start.is_some_and(|(expiry, start)| expiry < start)
        || (join.allows_new_secret_after_restart && has_restarted(owner, join));
    let may_start_again = needs_certificate && join.is_within_join_window && owner.secret_hash().is_none();
    if is_unregistered || may_start_again { Ok(()) } else { Err(Rejection::AlreadyRegistered) }
}

/// Whether a kubelet has reported since the owner's latest relayed join. No clocks are compared, since the heartbeat is
/// by the node's own.
pub(super) fn has_reported(node: &NodeSummary, owner: &Owner) -> bool {
    node.has_had_kubelet && owner.details().earlier_heartbeat.is_none_or(|earlier| node.heartbeat != Some(earlier))
}

fn has_restarted(owner: &Owner, join: &Join) -> bool {
    let starts = join.details.started_at.zip(owner.details().started_at);
    starts.is_some_and(|(latest, recorded)| latest.duration_since(recorded) > SAME_START)
}

/// Checks a machine that is not the owner, and says if a stale Node must be deleted for it.
fn check_newcomer(state: &NameState, join: &Join, now: Timestamp) -> Result<Option<Effect>, Rejection> {
    // A live owner keeps the name. If no cloud can say that the owner is gone, the admin's release frees it.
    if let Some(owner) = state.live_owner().filter(|owner| owner.has_cloud() || !state.is_released(now)) {
        return Err(Rejection::NameInUse { why: format!("it belongs to {}", owner.machine) });
    }
    if !join.is_within_join_window && !state.is_released(now) {
        return Err(Rejection::JoinWindowClosed);
    }
    let Some(node) = &join.node else { return Ok(None) };
    let objection = if node.has_had_kubelet {
        "a Node of that name has had a kubelet, and did not join through us"
    } else if node.is_control_plane {
        "a Node of that name is labelled as part of the control plane"
    } else if node.provider_id.is_none() || node.provider_id != join.details.provider_id {
        "a Node of that name exists, without this machine's provider ID"
    } else {
        return Ok(None);
    };
    if !state.has_left(node) {
        return Err(Rejection::NodeInTheWay { why: objection });
    }
    if !join.may_delete_stale_node {
        return Err(Rejection::NodeInTheWay {
            why: "its earlier owner's Node is still there, and lifecycle.deleteStaleNodes is off",
        });
    }
    Ok(Some(Effect::DeleteNode { uid: node.uid.clone() }))
}

fn check_rate(
    state: &NameState,
    join: &Join,
    last_join_at: Option<Timestamp>,
    now: Timestamp,
) -> Result<(), Rejection> {
    let live = match join.issuance {
        Issuance::Certificates(_) => state.certificates().len(),
        Issuance::Token(_) => state.ended_tokens.len(),
    };
    let since_last = Duration::try_from(now.duration_since(last_join_at.unwrap_or_default())).unwrap_or_default();
    let wait = (join.lifetime / SLOW_JOINS_PER_LIFETIME).saturating_sub(since_last);
    // Relayed certificates can outlast the rule's lifetime by far, so the rate alone does not bound their number.
    if (live >= UNLIMITED_CREDENTIALS && !wait.is_zero()) || (join.is_relayed() && state.is_full()) {
        return Err(Rejection::TooManyCredentials { live, wait });
    }
    Ok(())
}

fn check_room_to_cut_off(state: &NameState, now: Timestamp) -> Result<(), Rejection> {
    let expiries = state.cut_off.certificates.iter().map(|entry| entry.expires_at).filter(|expiry| now < *expiry);
    let live = expiries.clone().count();
    match expiries.min().filter(|_| live >= MOST_CUT_OFF) {
        Some(first) => Err(Rejection::TooManyCredentials { live, wait: first.duration_since(now).unsigned_abs() }),
        None => Ok(()),
    }
}

fn drop_expired(state: &mut NameState, now: Timestamp) {
    if let Some(owner) = state.owner_mut() {
        owner.certificates.retain(|entry| entry.expires_at > now);
    }
    state.foreign.retain(|entry| entry.expires_at > now);
    state.cut_off.certificates.retain(|entry| entry.expires_at > now);
}

fn add_credentials(owner: &mut Owner, issuance: &Issuance) -> CredentialKind {
    match issuance {
        Issuance::Certificates(entries) => {
            owner.certificates.extend_from_slice(entries);
            CredentialKind::Certificate
        }
        Issuance::Token(entry) => {
            owner.token = Some(entry.clone());
            CredentialKind::Token
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ledger::state::entries::CertificateEntry;

    #[test]
    fn a_machine_that_keeps_bringing_new_secrets_cannot_grow_its_record_without_end() {
        let lifetime = Duration::from_hours(720);
        let start = Timestamp::UNIX_EPOCH;
        let mut state = NameState::default();
        let mut join_with = |secret: usize, now: Timestamp| {
            let entry =
                CertificateEntry { sha256: secret.to_string(), expires_at: now + lifetime, ..Default::default() };
            let event = Join {
                machine: "tpm:1".to_owned(),
                details: Details::default(),
                secret: Some(format!("{secret:016}").parse().unwrap()),
                is_within_join_window: true,
                allows_new_secret_after_restart: false,
                allows_new_secret_after_reinstall: true,
                issuance: Issuance::Certificates(vec![entry]),
                lifetime,
                node: None,
                may_delete_stale_node: false,
            };
            join(&mut state, &event, now).map(drop)
        };
        (0..=1000).for_each(|secret| join_with(secret, start).unwrap());
        let refused = join_with(1001, start);
        assert!(matches!(refused, Err(Rejection::TooManyCredentials { live: 1000, wait }) if wait == lifetime));
        // Its present secret still works, and a new one does once the old certificates have expired.
        join_with(1000, start).unwrap();
        join_with(1001, start + lifetime).unwrap();
    }
}
