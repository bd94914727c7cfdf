//! Slots that callers hold for a long time, shared so that a few slow callers cannot take them all.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;

use super::network::network_of;

/// A network gets another slot only while more than this many are free for each that it holds.
const FREE_FOR_EACH_HELD: usize = 4;

/// Each network's share shrinks as the slots fill, so the last ones go only to networks that hold none.
pub struct SharedSlots(Arc<Mutex<State>>);

struct State {
    free: usize,
    held: HashMap<IpAddr, usize>,
}

/// It is given back when this is dropped.
pub struct SharedSlot(Arc<Mutex<State>>, IpAddr);

impl SharedSlots {
    pub fn new(slots: usize) -> Self {
        Self(Arc::new(Mutex::new(State { free: slots, held: HashMap::new() })))
    }

    pub fn take(&self, caller: IpAddr) -> Option<SharedSlot> {
        let network = network_of(caller);
        let mut state = self.0.lock();
        let held = state.held.get(&network).copied().unwrap_or_default();
        (held * FREE_FOR_EACH_HELD < state.free).then(|| {
            state.free -= 1;
            state.held.insert(network, held + 1);
            SharedSlot(Arc::clone(&self.0), network)
        })
    }
}

impl Drop for SharedSlot {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        state.free += 1;
        match state.held.get_mut(&self.1) {
            Some(held @ 2..) => *held -= 1,
            _ => _ = state.held.remove(&self.1),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take_all(slots: &SharedSlots, address: impl Fn(u16) -> IpAddr) -> Vec<SharedSlot> {
        (1..1000).map_while(|number| slots.take(address(number))).collect()
    }

    #[test]
    fn sixteen_greedy_callers_leave_room_and_a_whole_ipv6_network_is_one_of_them() {
        let slots = SharedSlots::new(128);
        let first = take_all(&slots, |host| [0x2001, 0xdb8, 0, 1, host, 0, 0, host].into());
        assert_eq!(first.len(), 26);
        let others: Vec<_> = (1..16).map(|host| take_all(&slots, |_| [10, 0, 0, host].into())).collect();
        assert!(slots.take([0x2001, 0xdb8, 0, 2, 0, 0, 0, 1].into()).is_some());
        drop((first, others));
        assert_eq!(take_all(&slots, |host| [0x2001, 0xdb8, 0, host, 0, 0, 0, 1].into()).len(), 128);
        assert!(slots.0.lock().held.is_empty());
    }
}
