//! `nodes approve` and `nodes reject`, and the checks of a name that `nodes enroll` shares.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use serde_json::json;

use super::session::Session;
use crate::cli::times::parse_span;
use crate::ledger::{
    Action, Change, Enrolment, Event, Exclusion, MachineStatus, NameApproval, NameState, PendingEntry, rejection_record,
};
use crate::policy::{LONGEST_NEW_NAME, Policy, ReservedNames};
use crate::wire::{Fingerprint, NodeName};

/// Anyone can make a new key, so there is no point in keeping a stranger's for longer.
const REJECTION_LIFETIME: Duration = Duration::from_hours(7 * 24);

#[derive(clap::Args)]
pub struct Options {
    /// The fingerprint that the machine shows on its console, or a TPM's whole hash
    fingerprint: Fingerprint,

    /// The name that its node will have
    #[arg(long, value_name = "NAME", value_parser = NodeName::in_any_case)]
    name: NodeName,

    /// How long the machine has to join
    #[arg(long, value_name = "DURATION", default_value = "7d", value_parser = parse_span)]
    valid_for: Duration,

    /// A note of why, which is kept in the history
    #[arg(long, value_name = "TEXT", default_value = "")]
    reason: String,
}

#[derive(clap::Args)]
pub struct Rejection {
    /// As `nodes pending` shows it
    fingerprint: Fingerprint,

    /// A note of why, which is kept in the history
    #[arg(long, value_name = "TEXT", default_value = "")]
    reason: String,
}

impl Options {
    pub(super) async fn run(&self, session: &Session) -> Result<()> {
        let (Self { fingerprint, name, .. }, ledger) = (self, &session.ledger);
        let status = ledger.status_of(fingerprint.as_str())?;
        if let Some((own, _)) = status.exclusion.as_ref().filter(|(_, it)| it.is_retirement()) {
            bail!(
                "{fingerprint} is retired; to let it back, first run `node-authorizer nodes retire {own} --undo --machine {fingerprint}`"
            );
        }
        let record = ledger.get(name.as_str()).await?;
        let state = record.as_ref().map(|record| record.state());
        let has_node = ledger.node(name.as_str()).await?.is_some();
        check_name(session.policy_if_known().await?.as_ref(), name, fingerprint, &status, state, has_node)?;
        ensure!(!has_joined_by_approval(&status), "{fingerprint} is already approved, and has joined as {name}");
        if let Some(other) = state.and_then(|it| it.approval(ledger.now())).filter(|it| it.fingerprint != *fingerprint)
        {
            bail!(
                "{0} is already approved as {name}; `node-authorizer nodes reject {0}` withdraws that",
                other.fingerprint
            );
        }

        let change =
            Change { machine: fingerprint.to_string(), ..session.change(Action::Approve, &self.reason).await? };
        let until = change.at.checked_add(Duration::from_secs(self.valid_for.as_secs()))?;
        let approval = NameApproval::new(
            fingerprint.clone(),
            &change.by,
            Some(until),
            enrolment_of(session, name, &status, |_| false)?,
        );
        let request = forget_earlier_decision(session, fingerprint).await?;
        if let Some((own, _)) = &status.exclusion {
            ledger.record(own, &Event::Readmit(Change { action: Action::Readmit, ..change.clone() })).await?;
        }
        withdraw_other(session, &status, name, &change).await?;
        let change = Change { detail: format!("until {until}"), ..change };
        ledger.record(name.as_str(), &Event::Approve(approval.into(), change)).await?;
        let next = match &request {
            Some(request) => format!("It is waiting at {}, and joins when it next asks.", request.caller),
            None => format!("It is not waiting now, and has until {until} to join."),
        };
        let json = json!({ "fingerprint": fingerprint, "name": name, "until": until, "wasWaiting": request.is_some() });
        session.print(format!("Approved {fingerprint} as {name}. {next}"), &json);
        Ok(())
    }
}

impl Rejection {
    pub(super) async fn run(&self, session: &Session) -> Result<()> {
        let (fingerprint, ledger) = (&self.fingerprint, &session.ledger);
        let MachineStatus { joined, approval, exclusion } = ledger.status_of(fingerprint.as_str())?;
        if let Some(record) = joined {
            bail!(
                "{fingerprint} has already joined; to cut it off, run `node-authorizer nodes revoke {}`",
                record.name()
            );
        }
        ensure!(!exclusion.as_ref().is_some_and(|(_, it)| it.is_retirement()), "{fingerprint} is retired already");
        let list = ledger.approvals().await?;
        // Anything else is most likely a typing mistake, which must not look like success.
        ensure!(
            approval.is_some()
                || exclusion.is_some()
                || list.pending().contains_key(fingerprint)
                || list.has_decision(fingerprint),
            "{fingerprint} is neither waiting nor approved"
        );
        let change = Change { machine: fingerprint.to_string(), ..session.change(Action::Reject, &self.reason).await? };
        // It outlasts the approval that it ends, so that a backup cannot bring that back.
        let least = change.at.checked_add(REJECTION_LIFETIME)?;
        let lapses = approval.as_ref().map(|(_, it)| it.until).or(exclusion.as_ref().map(|(_, it)| it.until));
        let until = lapses.unwrap_or(Some(least)).map(|until| until.max(least));
        let name = approval.map(|(name, _)| name).or(exclusion.map(|(name, _)| name));
        let event = Event::Exclude(Exclusion { change, until, ..Exclusion::default() }.into());
        ledger.record(&name.unwrap_or_else(|| rejection_record(fingerprint)), &event).await?;
        forget_earlier_decision(session, fingerprint).await?;
        let end = until.map_or("you approve it".to_owned(), |until| until.to_string());
        let text = format!("Rejected {fingerprint}. It is denied, and stays off the list until {end}.");
        session.print(text, &json!({ "fingerprint": fingerprint, "until": until }));
        Ok(())
    }
}

/// Checks that the machine can have the name. Its join checks this too, but then only the machine would hear of it.
pub(super) fn check_name(
    policy: Option<&Policy>,
    name: &NodeName,
    fingerprint: &Fingerprint,
    status: &MachineStatus,
    state: Option<&NameState>,
    has_node: bool,
) -> Result<()> {
    if let Some(own) = status.joined.as_ref().map(|record| record.name()) {
        ensure!(own == name.as_str(), "{fingerprint} has joined as {own}, and keeps that name");
        return Ok(());
    }
    ensure!(name.as_str().len() <= LONGEST_NEW_NAME, "a node's name has at most {LONGEST_NEW_NAME} characters");
    ensure!(!is_reserved(policy, name.as_str()), "{name} is reserved for the control plane");
    ensure!(
        state.is_some_and(|state| state.details().is_some()) || !has_node,
        "{name} has a Node that did not join through us; choose another name, or adopt that Node"
    );
    ensure!(
        state.is_none_or(|state| state.revocation().is_none() && state.live_owner().is_none()),
        "{name} is taken or revoked. If this machine replaces the one that had it, first run `node-authorizer nodes \
         release {name} --vacate`"
    );
    Ok(())
}

/// Without the config, only what is reserved in every cluster is known.
pub(super) fn is_reserved(policy: Option<&Policy>, host: &str) -> bool {
    policy.map_or_else(|| ReservedNames::new([], &[]).covers(host), |policy| policy.reserves(host))
}

pub(super) fn has_joined_by_approval(status: &MachineStatus) -> bool {
    status.joined.as_ref().and_then(|record| record.state().details()?.proven.approved_by()).is_some()
}

/// What the machine has been enrolled with so far. A new one has what the name's last machine had, apart from its notes,
/// since a re-imaged or replaced machine has the same place in its rack. A machine that `is_moving` to another name takes
/// its enrolment along.
pub(super) fn enrolment_of(
    session: &Session,
    name: &NodeName,
    status: &MachineStatus,
    is_moving: impl Fn(&Fingerprint) -> bool,
) -> Result<Enrolment> {
    let of_owner = status.joined.as_ref().and_then(|record| record.state().enrolment());
    if let Some(own) = of_owner.or(status.approval.as_ref().map(|(_, it)| &it.enrolment)) {
        return Ok(own.clone());
    }
    let record = session.ledger.last_seen(name.as_str())?;
    let state = record.as_ref().map(|record| record.state());
    let stays = !state.and_then(|it| it.approval(session.ledger.now())).is_some_and(|it| is_moving(&it.fingerprint));
    let of_name = state.and_then(|it| it.enrolment().filter(|_| stays).or_else(|| Some(&it.details()?.enrolment)));
    let of_name = || Some(Enrolment { notes: BTreeMap::new(), ..of_name?.clone() });
    let rejected = status.exclusion.as_ref().map(|(_, it)| it.enrolment.clone()).filter(|it| !it.is_empty());
    let mut enrolment = rejected.or_else(of_name).unwrap_or_default();
    let is_free = |holders: Vec<String>| holders.iter().all(|holder| holder == name.as_str());
    enrolment.addresses.retain(|address| session.ledger.names_at(*address).is_ok_and(is_free));
    Ok(enrolment)
}

/// Takes back the machine's approval for any name but this one.
pub(super) async fn withdraw_other(
    session: &Session,
    status: &MachineStatus,
    name: &NodeName,
    change: &Change,
) -> Result<()> {
    let Some((own, approval)) = status.approval.as_ref().filter(|(own, _)| own != name.as_str()) else { return Ok(()) };
    let change = Change {
        action: Action::Withdraw,
        detail: format!("the machine is to be {name}"),
        machine: approval.fingerprint.to_string(),
        ..session.stamped(change)
    };
    session.ledger.record(own, &Event::WithdrawApproval(approval.fingerprint.clone(), Some(change))).await?;
    Ok(())
}

/// Removes what an earlier release has stored of the machine in the list, and returns its request if it is waiting.
async fn forget_earlier_decision(session: &Session, fingerprint: &Fingerprint) -> Result<Option<PendingEntry>> {
    let list = session.ledger.approvals().await?;
    if list.has_decision(fingerprint) {
        session.ledger.change_approvals(|list| list.remove_decision(fingerprint)).await?;
    }
    Ok(list.pending().get(fingerprint).cloned())
}
