//! Limits the requests that one machine has in progress from one address.

use crate::ledger::Ledger;
use crate::limits::{ConcurrencyLimiter, Permit};
use crate::machine::Evidence;
use crate::wire::{Reason, Refusal};

const PER_MACHINE: usize = 12;

/// How many more it may have if it shows its join secret. Behind a balancer, someone with a copy of the proof shares
/// the machine's address, and could otherwise take every permit.
const WITH_SECRET: usize = 4;

pub async fn permit_for<'a>(
    in_progress: &'a ConcurrencyLimiter,
    ledger: &Ledger,
    machine: &str,
    evidence: &Evidence,
) -> Result<Permit<'a>, Refusal> {
    let key = format!("{} {machine}", evidence.caller);
    let permit = match (in_progress.take(&key, PER_MACHINE), &evidence.request.join_secret) {
        (None, Some(secret)) if ledger.with_secret(machine, secret)?.is_some() => {
            in_progress.take(&key, PER_MACHINE + WITH_SECRET)
        }
        (permit, _) => permit,
    };
    permit
        .ok_or_else(|| Refusal::new(Reason::RateLimited, "This machine has too many requests in progress. Try again."))
}
