//! Limits the calls to a cloud that bad proofs can cause, where only the cloud can tell that a proof is bad.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::rate::RateLimiter;
use crate::wire::{Reason, Refusal};

/// For this long after a bad proof, its source must wait while the budget is spent.
const SUSPECT_FOR: Duration = Duration::from_mins(1);
const MOST_SUSPECTS: usize = 4096;

/// A proof that the cloud confirms is not charged, so that one bad node does not slow the others behind its balancer. One
/// that the cloud throttles is charged, since a flood of forgeries would otherwise be free once it was large enough.
pub struct BadProofBudget {
    suspects: Mutex<HashMap<IpAddr, Instant>>,
    calls: RateLimiter,
}

impl BadProofBudget {
    pub fn new() -> Self {
        Self { suspects: Mutex::default(), calls: RateLimiter::new(20, 100) }
    }

    pub fn check(&self, source: IpAddr) -> Result<(), Refusal> {
        let detail = "Too many proofs from this address have been refused. Try again.";
        self.allows(source, Instant::now()).then_some(()).ok_or_else(|| Refusal::new(Reason::RateLimited, detail))
    }

    fn allows(&self, source: IpAddr, now: Instant) -> bool {
        if !self.calls.is_empty(now) {
            return true;
        }
        let suspects = self.suspects.lock();
        // If the table of suspects is full, new ones cannot be tracked, so every source is treated as a suspect.
        suspects.len() < MOST_SUSPECTS && suspects.get(&source).is_none_or(|at| now.duration_since(*at) >= SUSPECT_FOR)
    }

    pub fn penalize_source(&self, source: IpAddr, now: Instant) {
        self.calls.owe(now);
        let mut suspects = self.suspects.lock();
        if suspects.len() >= MOST_SUSPECTS {
            suspects.retain(|_, at| now.duration_since(*at) < SUSPECT_FOR);
        }
        if suspects.len() < MOST_SUSPECTS || suspects.contains_key(&source) {
            suspects.insert(source, now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_address_for_each_forgery_buys_a_bounded_number_of_calls() {
        let budget = BadProofBudget::new();
        let now = Instant::now();
        let address = |number: u128| IpAddr::V6(number.into());
        let allowed = (0..50_000).map(address).filter(|it| budget.allows(*it, now));
        assert_eq!(allowed.inspect(|it| budget.penalize_source(*it, now)).count(), MOST_SUSPECTS);
        assert!(budget.allows(address(0), now + Duration::from_secs(6)));
    }
}
