//! Slots that callers hold for a long time, shared so that a few slow callers cannot take them all.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::network::network_of;

/// An address gets another slot only while more than this many are free for each that it holds.
const FREE_FOR_EACH_OF_AN_ADDRESS: usize = 4;

/// The same for a network. Its share is larger, so that one address cannot keep its neighbours out.
const FREE_FOR_EACH_OF_A_NETWORK: usize = 2;

/// Each caller's share shrinks as the slots fill, so the last ones go only to callers that hold none.
pub struct SharedSlots(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    free: usize,
    by_address: HashMap<IpAddr, usize>,
    by_network: HashMap<IpAddr, usize>,
    refused_at: Option<Instant>,
}

/// It is given back when this is dropped.
pub struct SharedSlot(Arc<Mutex<State>>, IpAddr);

impl SharedSlots {
    pub fn new(slots: usize) -> Self {
        Self(Arc::new(Mutex::new(State { free: slots, ..State::default() })))
    }

    pub fn take(&self, caller: IpAddr) -> Option<SharedSlot> {
        let mut state = self.0.lock();
        let of_address = state.by_address.get(&caller).map_or(0, |held| held * FREE_FOR_EACH_OF_AN_ADDRESS);
        let of_network = state.by_network.get(&network_of(caller)).map_or(0, |held| held * FREE_FOR_EACH_OF_A_NETWORK);
        if of_address.max(of_network) >= state.free {
            state.refused_at = Some(Instant::now());
            return None;
        }
        state.free -= 1;
        *state.by_address.entry(caller).or_default() += 1;
        *state.by_network.entry(network_of(caller)).or_default() += 1;
        Some(SharedSlot(Arc::clone(&self.0), caller))
    }
}

impl SharedSlot {
    /// Whether any caller has been refused within this time.
    pub fn is_wanted(&self, within: Duration) -> bool {
        self.0.lock().refused_at.is_some_and(|at| at.elapsed() < within)
    }
}

impl Drop for SharedSlot {
    fn drop(&mut self) {
        let state = &mut *self.0.lock();
        state.free += 1;
        for (counts, key) in [(&mut state.by_address, self.1), (&mut state.by_network, network_of(self.1))] {
            match counts.get_mut(&key) {
                Some(held @ 2..) => *held -= 1,
                _ => _ = counts.remove(&key),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take_all(slots: &SharedSlots, address: impl Fn(u16) -> IpAddr) -> Vec<SharedSlot> {
        (1..1000).map_while(|number| slots.take(address(number))).collect()
    }

    fn v6(network: u16, host: u16) -> IpAddr {
        [0x2001, 0xdb8, 0, network, host, 0, 0, host].into()
    }

    #[test]
    fn a_whole_ipv6_network_and_twelve_greedy_addresses_leave_room() {
        let slots = SharedSlots::new(128);
        let first = take_all(&slots, |host| v6(1, host));
        assert_eq!(first.len(), 43);
        let others: Vec<_> = (1..=12).map(|host| take_all(&slots, |_| [10, 0, 0, host].into())).collect();
        assert!(slots.take(v6(2, 1)).is_some());
        drop((first, others));
        assert_eq!(take_all(&slots, |network| v6(network, 1)).len(), 128);
        let state = slots.0.lock();
        assert!(state.by_address.is_empty() && state.by_network.is_empty());
    }

    #[test]
    fn a_greedy_address_leaves_room_for_its_neighbours() {
        let slots = SharedSlots::new(128);
        let greedy = take_all(&slots, |_| v6(1, 0xffff));
        assert_eq!([greedy.len(), take_all(&slots, |host| v6(1, host)).len()], [26, 17]);
    }
}
