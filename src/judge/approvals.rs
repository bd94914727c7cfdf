//! The admin's approval as a step of a join: finds it for a machine, or lists the machine as waiting for it.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::ledger::{
    Action, Approvals, Change, EnqueueResult, Event, Ledger, MOST_PENDING, MachineStatus, NameApproval, PendingEntry,
    RecordError, Rejection, StoreError, key_of,
};
use crate::machine::{APPROVED_NAME, Approval, Evidence, Facts};
use crate::system::time::now_to_the_second;
use crate::wire::{Fingerprint, Reason, Refusal};

/// How long a copy of the list is used. Anyone can make a key, so a request must not cost a read of its own.
const COPY_LIFETIME: Duration = Duration::from_secs(1);

const WAIT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct WaitingList {
    /// This replica's copy. Its lock also makes the replica's writes take turns.
    copy: Mutex<Option<(Instant, Approvals)>>,
    /// The requests since the latest write. The next write takes them all.
    queued: parking_lot::Mutex<BTreeMap<Fingerprint, PendingEntry>>,
}

impl WaitingList {
    /// The machine's approval, if it has one. A machine that the admin has rejected or retired is refused here, whichever
    /// rule it would match.
    pub async fn find_approval(
        &self,
        ledger: &Ledger,
        facts: &Facts,
        reads_list: bool,
    ) -> Result<Option<Approval>, Refusal> {
        let key = key_of(&facts.id);
        let fingerprint = Fingerprint::of_machine(&facts.id);
        let mut status = match ledger.status_of(&key) {
            // The ledger's own step reports its outage, once the machine's names are known.
            Err(_) if fingerprint.is_none() => return Ok(None),
            status => status?,
        };
        if let Some(fingerprint) = fingerprint.as_ref().filter(|_| reads_list && !status.is_decided()) {
            let mut copy = self.copy.lock().await;
            let list = refreshed(&mut copy, ledger).await?;
            if list.has_decision(fingerprint) {
                ledger.carry_over(list, &[fingerprint]).await?;
                status = ledger.status_of(&key)?;
            }
        }
        let MachineStatus { joined, approval, exclusion } = status;
        if let Some((name, exclusion)) = exclusion {
            return Err(Rejection::from(&exclusion).into_refusal(&name.parse().map_err(StoreError::Unavailable)?));
        }
        if let Some(record) = joined {
            let by = record.state().details().and_then(|details| details.proven.approved_by());
            return Ok(by.map(|by| Approval { name: record.name().to_owned(), by: by.to_owned() }));
        }
        let Some((name, approval)) = approval else { return Ok(None) };
        if let Some(fixed) = facts.names.get(APPROVED_NAME).filter(|fixed| facts.is_name_fixed && **fixed != name) {
            move_approval(ledger, &approval, &name, fixed).await?;
        }
        Ok(Some(Approval { name, by: approval.by }))
    }

    /// Lists a machine that a rule would admit if it were approved, and returns the answer for it.
    pub async fn add(&self, ledger: &Ledger, fingerprint: &Fingerprint, claim: &str, evidence: &Evidence) -> Refusal {
        let now = now_to_the_second();
        let request = PendingEntry {
            authorizer: evidence.request.authorizer.clone(),
            caller: evidence.caller,
            claim: claim.to_owned(),
            first_asked_at: now,
            last_asked_at: now,
        };
        let in_advance = "but the admin can still approve it";
        let state = match self.enqueue(ledger, fingerprint, &request).await {
            Ok(EnqueueResult::Listed) => "is waiting for the admin".to_owned(),
            Ok(EnqueueResult::ListIsFull) => {
                format!("is not listed, because the list of waiting machines is full, {in_advance}")
            }
            Ok(EnqueueResult::AddressHasTooMany) => {
                format!("is not listed, because too many wait at its address, {in_advance}")
            }
            Err(error) => return error.into(),
        };
        let detail = format!("This machine {state}: node-authorizer nodes approve {fingerprint} --name NAME");
        Refusal::new(Reason::ApprovalPending, detail).after(WAIT)
    }

    /// Writes only if this request needs that, and then for every machine that has asked since the latest write.
    async fn enqueue(
        &self,
        ledger: &Ledger,
        fingerprint: &Fingerprint,
        request: &PendingEntry,
    ) -> Result<EnqueueResult, StoreError> {
        if self.queued.lock().len() < MOST_PENDING {
            self.queued.lock().insert(fingerprint.clone(), request.clone());
        }
        let mut copy = self.copy.lock().await;
        if let Some(answer) = refreshed(&mut copy, ledger).await?.answer_without_change(fingerprint, request) {
            if answer != EnqueueResult::Listed {
                self.queued.lock().remove(fingerprint);
            }
            return Ok(answer);
        }
        let queued = std::mem::take(&mut *self.queued.lock());
        let change = |list: &mut Approvals| {
            let answer = list.ask(fingerprint, request);
            queued.iter().for_each(|(other, request)| _ = list.ask(other, request));
            list.retain_pending(|other| other == fingerprint || is_waiting(ledger, other));
            (answer, list.clone())
        };
        let (answer, list) = ledger.change_approvals(change).await?;
        *copy = Some((Instant::now(), list));
        Ok(answer)
    }
}

/// Whether the admin has yet to decide on a machine that is in the list.
pub fn is_waiting(ledger: &Ledger, fingerprint: &Fingerprint) -> bool {
    let Ok(MachineStatus { joined, approval, exclusion }) = ledger.status_of(fingerprint.as_str()) else { return true };
    let is_approved = joined.is_some_and(|it| it.state().details().is_some_and(|it| it.proven.approved_by().is_some()));
    !is_approved && approval.is_none() && exclusion.is_none()
}

/// The config gives this machine another name than its approval does, and a join can use up only its own name's approval.
async fn move_approval(ledger: &Ledger, approval: &NameApproval, from: &str, to: &str) -> Result<(), Refusal> {
    let change = Change {
        at: ledger.now(),
        action: Action::Approve,
        by: approval.by.clone(),
        detail: format!("moved from {from}, since the config names the machine"),
        machine: approval.fingerprint.to_string(),
        ..Change::default()
    };
    let events = [
        (to, Event::Approve(approval.clone().into(), change)),
        (from, Event::WithdrawApproval(approval.fingerprint.clone(), None)),
    ];
    for (name, event) in events {
        match ledger.record(name, &event).await {
            Ok(_) => {}
            Err(RecordError::Store(error)) => return Err(error.into()),
            Err(RecordError::Rejected(why)) => {
                return Err(why.into_refusal(&name.parse().map_err(StoreError::Unavailable)?));
            }
        }
    }
    Ok(())
}

async fn refreshed<'a>(
    copy: &'a mut Option<(Instant, Approvals)>,
    ledger: &Ledger,
) -> Result<&'a Approvals, StoreError> {
    let fresh = match copy.take().filter(|(read_at, _)| read_at.elapsed() < COPY_LIFETIME) {
        Some(fresh) => fresh,
        None => {
            let list = ledger.approvals().await?;
            (Instant::now(), list)
        }
    };
    Ok(&copy.insert(fresh).1)
}
