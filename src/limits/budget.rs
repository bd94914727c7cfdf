//! Limits the calls to a cloud that bad proofs can cause, where only the cloud can tell that a proof is bad.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::network::network_of;
use super::rate::RateLimiter;
use crate::wire::{Reason, Refusal};

/// For this long after a bad proof, its source must wait while the budget is spent.
const SUSPECT_FOR: Duration = Duration::from_mins(1);
const MOST_SUSPECTS: usize = 4096;

/// With more than this in an IPv6 /64, the whole network is the suspect, so that one host cannot fill the table.
const MOST_SUSPECTS_IN_A_NETWORK: usize = 16;

/// A proof that the cloud confirms is not charged, so that one bad node does not slow the others behind its balancer. One
/// that the cloud throttles is charged, since a flood of forgeries would otherwise be free once it was large enough.
pub struct BadProofBudget {
    suspects: Mutex<BTreeMap<IpAddr, Instant>>,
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
        let is_clear = |key: &IpAddr| suspects.get(key).is_none_or(|at| now.duration_since(*at) >= SUSPECT_FOR);
        suspects.len() < MOST_SUSPECTS && is_clear(&source) && is_clear(&network_of(source))
    }

    pub fn penalize_source(&self, source: IpAddr, now: Instant) {
        self.calls.owe(now);
        let mut suspects = self.suspects.lock();
        let network = network_of(source);
        let is_crowded = |suspects: &BTreeMap<IpAddr, Instant>| {
            let mut neighbours = suspects.range(network..).take_while(|(other, _)| network_of(**other) == network);
            neighbours.nth(MOST_SUSPECTS_IN_A_NETWORK - 1).is_some()
        };
        if suspects.len() >= MOST_SUSPECTS || is_crowded(&suspects) {
            suspects.retain(|_, at| now.duration_since(*at) < SUSPECT_FOR);
        }
        let source = if is_crowded(&suspects) { network } else { source };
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
        let address = |number: u128| IpAddr::V6((number << 64).into());
        let allowed = (0..50_000).map(address).filter(|it| budget.allows(*it, now));
        assert_eq!(allowed.inspect(|it| budget.penalize_source(*it, now)).count(), MOST_SUSPECTS);
        assert!(budget.allows(address(0), now + Duration::from_secs(6)));
    }

    #[test]
    fn a_forger_with_a_whole_ipv6_network_keeps_no_other_network_out_and_one_address_no_neighbour() {
        let budget = BadProofBudget::new();
        let now = Instant::now();
        let address = |network: u16, host: u16| IpAddr::from([0x2001, 0xdb8, 0, network, 0, 0, 0, host]);
        (1..10_000).for_each(|host| budget.penalize_source(address(1, host), now));
        budget.penalize_source(address(2, 1), now);
        let allowed = [address(1, 20_000), address(2, 1), address(2, 2)].map(|it| budget.allows(it, now));
        assert_eq!(allowed, [false, false, true]);
    }
}
