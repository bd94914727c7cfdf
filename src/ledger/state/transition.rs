//! [`apply`], the only way in which a record changes.

use jiff::Timestamp;

use super::entries::{Change, Details};
use super::event::{Effect, Event, NodeSummary, Rejection, Release};
use super::name::{Access, Liveness, MOST_ADDRESSES, NameState, Occupancy, Owner, OwnerSecret, OwnerVersion, Tenure};
use super::{certificates, decisions, join, merge};
use crate::machine::Presence;

/// The result of an event. A store accepts nothing else, and only [`apply`] makes one.
#[derive(Debug)]
pub struct Transition {
    state: NameState,
    effects: Vec<Effect>,
}

impl Transition {
    pub fn state(&self) -> &NameState {
        &self.state
    }

    pub fn effects(&self) -> &[Effect] {
        &self.effects
    }

    pub fn into_state(self) -> NameState {
        self.state
    }
}

/// Decides what an event does to a name. `current` is `None` if the name has no record.
pub fn apply(current: Option<&NameState>, event: &Event, now: Timestamp) -> Result<Transition, Rejection> {
    let may_create = matches!(
        event,
        Event::Join(_)
            | Event::Revoke(_)
            | Event::Release(_)
            | Event::Adopt { .. }
            | Event::Import { .. }
            | Event::Approve(..)
            | Event::Exclude(_)
            | Event::CarryOver(..)
    );
    let mut state = current.cloned().or_else(|| may_create.then(NameState::default)).ok_or(Rejection::NoRecord)?;
    let mut effects = Vec::new();
    match event {
        Event::Join(request) => effects = join::join(&mut state, request, now)?,
        Event::Bind { secret, certificate } => certificates::bind(&mut state, secret, certificate, now)?,
        Event::UseToken(token) => certificates::use_token(&mut state, token)?,
        Event::ForgetTokens(ids) => forget_tokens(&mut state, ids),
        Event::AddCertificates { entries, lineage, issuer } => {
            entries.iter().try_for_each(|entry| certificates::add(&mut state, entry, lineage, issuer.as_ref(), now))?;
        }
        Event::ReportCas { sha256, cas } => {
            let owner = state.authenticate(sha256, now)?.version();
            details_of(&mut state, &owner).into_iter().for_each(|details| details.cas.clone_from(cas));
        }
        Event::SeeNode { owner, node } => {
            let awaiting = state.owner_mut().filter(|own| own.version() == *owner && own.awaits_kubelet());
            awaiting.into_iter().filter(|own| join::has_reported(node, own)).for_each(Owner::end_repeats);
        }
        Event::Observe { owner, presence } => observe(&mut state, owner, *presence, now),
        Event::AcceptAbsence { owner, since } => {
            if state.owner().is_some_and(|own| own.version() == *owner && own.absent_since() == Some(*since)) {
                state.mark_gone(now);
            }
        }
        Event::ConfirmGone(change) if state.is_absent() => {
            state.mark_gone(now);
            state.log(change);
        }
        Event::ConfirmGone(_) => return Err(Rejection::NotAbsent),
        Event::Revoke(change) => {
            // The provider ID is needed only to recognise a machine that is not on record.
            let provider_id = change.provider_id.clone().filter(|_| state.live_owner().is_none());
            state.exposure = state.exposure.take().filter(|_| current.is_some_and(|it| it.revocation().is_some()));
            state.revoke(&Change { provider_id, ..change.clone() });
        }
        Event::AddExposure(_) if state.revocation().is_none() => return Err(Rejection::NotRevoked),
        Event::AddExposure(found) => state.exposure.get_or_insert_default().add(found.clone()),
        Event::Release(request) => release(&mut state, request, now),
        Event::Adopt { machine, details, change } => {
            let tenure = Tenure { joined_at: Some(now), details: details.clone(), ..Tenure::default() };
            adopt(&mut state, machine, tenure, change.is_none(), now)?;
            change.iter().for_each(|change| state.log(change));
        }
        Event::SetAddresses { add, .. } if !add.is_empty() && state.live_owner().is_none() => {
            return Err(Rejection::OwnerChanged);
        }
        Event::SetAddresses { add, remove, change } => {
            let owners = state.owner_mut().map(|owner| &mut owner.tenure.details.enrolment);
            owners.into_iter().for_each(|it| it.addresses = &it.addresses - remove);
            state.approval.iter_mut().for_each(|it| it.enrolment.addresses = &it.enrolment.addresses - remove);
            state.addresses = &(&state.addresses - remove) | add;
            if !add.is_empty() && state.addresses.len() > MOST_ADDRESSES {
                return Err(Rejection::TooManyAddresses);
            }
            change.iter().for_each(|change| state.log(change));
        }
        Event::Approve(approval, change) => decisions::approve(&mut state, approval, change)?,
        Event::WithdrawApproval(fingerprint, change) => {
            let withdrawn = state.approval.take_if(|approval| approval.fingerprint == *fingerprint);
            withdrawn.and(change.as_ref()).into_iter().for_each(|change| state.log(change));
        }
        Event::Exclude(exclusion) => decisions::exclude(&mut state, exclusion)?,
        Event::Retire(change) => decisions::retire(&mut state, change, now)?,
        Event::Expel(key) => decisions::expel(&mut state, key, now),
        Event::Readmit(change) => {
            if state.exclusions.extract_if(.., |it| it.change.machine == change.machine).count() > 0 {
                state.log(change);
            }
        }
        Event::CarryOver(event, change) => {
            if !state.history.iter().any(|it| (&it.machine, &it.detail) == (&change.machine, &change.detail)) {
                return apply(current, event, now);
            }
        }
        Event::DropLapsed => decisions::drop_lapsed(&mut state, now),
        Event::Move { owner, rule, labels, change } => {
            let details = details_of(&mut state, owner).ok_or(Rejection::OwnerChanged)?;
            details.rule.clone_from(rule);
            details.labels.clone_from(labels);
            state.log(change);
        }
        Event::AddLabels { owner, rule, labels } => {
            if let Some(details) = details_of(&mut state, owner).filter(|details| details.rule == *rule) {
                details.labels = labels.clone().into_iter().chain(std::mem::take(&mut details.labels)).collect();
            }
        }
        Event::Import { copy, change } => {
            state = merge::import(current, copy, now);
            if current != Some(&state) {
                state.log(change);
            }
        }
        Event::Withdraw => state.vacate(now),
        Event::Collect { node } if is_needed(&state, node.as_ref(), now) => return Err(Rejection::StillNeeded),
        Event::Collect { .. } => effects.push(Effect::DeleteRecord),
    }
    Ok(Transition { state, effects })
}

/// The owner's details, unless the name has had another join since `version`.
fn details_of<'a>(state: &'a mut NameState, version: &OwnerVersion) -> Option<&'a mut Details> {
    state.owner_mut().filter(|owner| owner.version() == *version).map(|owner| &mut owner.tenure.details)
}

fn forget_tokens(state: &mut NameState, ids: &[String]) {
    if let Some(owner) = state.owner_mut() {
        owner.token.take_if(|token| ids.contains(&token.id));
    }
    state.ended_tokens.retain(|token| !ids.contains(&token.id));
}

/// Notes what the cloud says. An owner that was taken for gone, and turns up again, gets its certificates back.
fn observe(state: &mut NameState, asked_about: &OwnerVersion, presence: Presence, now: Timestamp) {
    // Ignore the answer if the machine has rejoined since we asked.
    let Some(owner) = state.owner_mut().filter(|owner| owner.version() == *asked_about) else { return };
    match (presence, owner.liveness) {
        (Presence::Present, _) => owner.liveness = Liveness::Present,
        (Presence::Absent, Liveness::Present) => owner.liveness = Liveness::Absent { since: now },
        (Presence::Absent, _) => {}
        (Presence::Gone, _) => state.mark_gone(now),
    }
}

fn release(state: &mut NameState, request: &Release, now: Timestamp) {
    let machine = state.machine().filter(|_| request.vacate).unwrap_or_default().to_owned();
    if request.cut_off {
        state.void_credentials(now);
    }
    if request.vacate {
        state.vacate(now);
        state.approval = None;
    }
    state.access = request.until.map_or(Access::Normal, |until| Access::Released { until });
    state.log(&Change { machine, ..request.change.clone() });
}

fn adopt(
    state: &mut NameState,
    machine: &str,
    mut tenure: Tenure,
    is_by_rule: bool,
    now: Timestamp,
) -> Result<(), Rejection> {
    // The admin may say who a node is that a rule has adopted by its name alone.
    let is_replaceable = |owner: &Owner| !is_by_rule && owner.is_unmanaged() && !owner.has_cloud();
    if let Some(owner) = state.live_owner().filter(|owner| !is_replaceable(owner)) {
        return Err(Rejection::NameInUse { why: format!("it belongs to {}", owner.machine) });
    }
    tenure.details.enrolment = join::use_approval(state, machine, now)?.unwrap_or_default();
    if !state.owner().is_some_and(Owner::is_unmanaged) {
        state.vacate(now);
    }
    // The foreign certificates belong to the node that is being adopted, so they become the owner's.
    let mut certificates = state.take_foreign();
    certificates.extend(state.live_owner().into_iter().flat_map(|owner| owner.certificates.clone()));
    let owner = Owner::new(machine, OwnerSecret::Unbound, tenure);
    state.occupancy =
        Occupancy::Owned(Owner { adopted_at: Some(now), is_adopted_by_rule: is_by_rule, certificates, ..owner });
    Ok(())
}

/// Whether the record must be kept, because deleting it would lose something that still matters.
fn is_needed(state: &NameState, node: Option<&NodeSummary>, now: Timestamp) -> bool {
    state.live_owner().is_some()
        || state.has_tokens()
        || state.approval.is_some()
        || !state.exclusions.is_empty()
        || state.is_released(now)
        || state.denies_unknown_certificates(now)
        // Without its record, a stale Node would look like a control-plane node's, and keep its name for ever.
        || node.is_some_and(|node| state.has_left(node))
}
