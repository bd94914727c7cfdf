//! The admin's approval as a step of a join: finds it for a machine, or lists the machine as waiting for it.

use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::ledger::{Approvals, EnqueueResult, Ledger, PendingEntry, StoreError};
use crate::machine::{Approval, Evidence};
use crate::system::time::now_to_the_second;
use crate::wire::{Fingerprint, Reason, Refusal};

/// How long a copy of the list is used. Anyone can make a key, so a request must not cost a read of its own.
const COPY_LIFETIME: Duration = Duration::from_secs(1);

const WAIT: Duration = Duration::from_secs(3);

/// This replica's copy of the approval list. Its lock also makes the replica's writes take turns.
#[derive(Default)]
pub struct ApprovalCache(Mutex<Option<(Instant, Approvals)>>);

impl ApprovalCache {
    /// The approval that is on the machine's record, or else in the list. A new machine that the admin has rejected is
    /// refused here, whichever rule it would match.
    pub async fn find(&self, ledger: &Ledger, machine: &str, reads_list: bool) -> Result<Option<Approval>, Refusal> {
        let record = ledger.record_of(machine)?;
        let on_record = record.as_ref().and_then(|record| {
            let by = record.state().owner()?.details().proven.approved_by()?.to_owned();
            Some(Approval { name: record.name().to_owned(), by })
        });
        let Some(fingerprint) = machine.parse().ok().filter(|_| reads_list && on_record.is_none()) else {
            return Ok(on_record);
        };
        let mut copy = self.0.lock().await;
        let list = match refreshed(&mut copy, ledger).await {
            // A node that has joined with no approval must not be held up by a list that it may not need.
            Err(_) if record.is_some() => return Ok(None),
            list => list?,
        };
        if record.is_none() && list.rejected().contains_key(&fingerprint) {
            return Err(rejected(&fingerprint));
        }
        Ok(list
            .approved()
            .get(&fingerprint)
            .map(|entry| Approval { name: entry.name.to_string(), by: entry.by.clone() }))
    }

    /// Lists a machine that a rule would admit if it were approved, and returns the answer for it.
    pub async fn add_waiting(
        &self,
        ledger: &Ledger,
        fingerprint: &Fingerprint,
        claim: &str,
        evidence: &Evidence,
    ) -> Refusal {
        let now = now_to_the_second();
        let request = PendingEntry {
            authorizer: evidence.request.authorizer.clone(),
            caller: evidence.caller,
            claim: claim.to_owned(),
            first_asked_at: now,
            last_asked_at: now,
        };
        let in_advance = "but the admin can still approve it";
        let state = match self.change(ledger, |list| list.ask(fingerprint, &request)).await {
            Ok(EnqueueResult::Listed) => "is waiting for the admin".to_owned(),
            Ok(EnqueueResult::ListIsFull) => {
                format!("is not listed, because the list of waiting machines is full, {in_advance}")
            }
            Ok(EnqueueResult::AddressHasTooMany) => {
                format!("is not listed, because too many wait at its address, {in_advance}")
            }
            Ok(EnqueueResult::Rejected) => return rejected(fingerprint),
            Err(error) => return error.into(),
        };
        let detail = format!("This machine {state}: node-authorizer nodes approve {fingerprint} --name NAME");
        Refusal::new(Reason::ApprovalPending, detail).after(WAIT)
    }

    /// Removes the entry of a machine that has joined. Left there, it would let the machine back in after `release
    /// --vacate`.
    pub async fn use_up(&self, ledger: &Ledger, fingerprint: &Fingerprint) {
        if let Err(error) = self.change(ledger, |list| list.forget(fingerprint)).await {
            tracing::warn!(%fingerprint, %error, "cannot remove a used approval, so it stays until it lapses");
        }
    }

    /// Tries a change on the copy, and goes to the store only if it changes something.
    async fn change<T>(&self, ledger: &Ledger, change: impl Fn(&mut Approvals) -> T) -> Result<T, StoreError> {
        let mut copy = self.0.lock().await;
        let list = refreshed(&mut copy, ledger).await?;
        let mut trial = list.clone();
        let outcome = change(&mut trial);
        if trial == *list {
            return Ok(outcome);
        }
        *copy = None;
        ledger.change_approvals(|list| Ok(change(list))).await
    }
}

fn rejected(fingerprint: &Fingerprint) -> Refusal {
    Refusal::new(Reason::ApprovalRejected, format!("The admin has rejected {fingerprint}."))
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
