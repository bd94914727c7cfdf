//! Decides which connection is served next, and which is dropped when there are too many.
//!
//! A connection that is served takes tens of KiB, and one that waits takes little more than its socket.
//! Sources take turns, so a source with many connections delays only itself. Networks take turns in the same way, since
//! one host can use every address of an IPv6 /64.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use super::stalls::Stalls;
use crate::limits::network_of;

pub struct ConnectionQueue {
    slots: Arc<Semaphore>,
    capacity: usize,
    state: Mutex<State>,
    stalls: Stalls,
}

#[derive(Default)]
struct State {
    next_id: u64,
    /// Dropping a sender evicts its connection.
    waiting: BTreeMap<Place, oneshot::Sender<()>>,
    sources: HashMap<IpAddr, Source>,
    networks: HashMap<IpAddr, Source>,
    /// The sources that have a waiting connection, by network. A network's last is its next to lose one.
    ranking: BTreeSet<(IpAddr, Rank)>,
    /// That last source of each network, with the whole network's count. The last is the next to lose a connection.
    network_ranking: BTreeSet<Rank>,
}

/// A waiting connection. A source's connections sort in the order of their eviction: silent ones, and then the oldest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    source: IpAddr,
    has_sent_data: bool,
    id: u64,
}

/// A source, by how many of its connections wait, and then by the first of them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    waiting: usize,
    is_silent: bool,
    id: Reverse<u64>,
    source: IpAddr,
}

/// An address, or a network.
struct Source {
    /// Lets one of its connections at a time wait for a slot.
    turn: Arc<Semaphore>,
    waiting: usize,
}

/// A connection's entry in the queue.
pub struct Ticket {
    queue: Arc<ConnectionQueue>,
    place: Place,
    /// The signal of an eviction. It is taken when the ticket is used.
    evicted: Option<oneshot::Receiver<()>>,
}

impl ConnectionQueue {
    /// `slots` connections are served at once, and `capacity` more may wait.
    pub fn new(slots: usize, capacity: usize) -> Arc<Self> {
        Arc::new(Self {
            slots: Arc::new(Semaphore::new(slots)),
            capacity,
            state: Mutex::default(),
            stalls: Stalls::default(),
        })
    }

    /// Adds a connection. When the queue is full, it evicts from the busiest source, silent connections first. `None`
    /// means that the new connection is the one to drop.
    pub fn enter(self: &Arc<Self>, source: IpAddr) -> Option<Ticket> {
        let mut state = self.state.lock();
        if state.waiting.len() >= self.capacity {
            let worst = *state.network_ranking.last()?;
            let (groups, theirs, own) = match (network_of(worst.source), network_of(source)) {
                (theirs, own) if theirs != own => (&state.networks, theirs, own),
                _ => (&state.sources, worst.source, source),
            };
            let waiting = |key: IpAddr| groups.get(&key).map_or(0, |group| group.waiting);
            if waiting(theirs) <= waiting(own) + 1 && !worst.is_silent {
                return None;
            }
            let place = Place { source: worst.source, has_sent_data: !worst.is_silent, id: worst.id.0 };
            state.set(place, None);
        }
        let place = Place { source, has_sent_data: false, id: state.next_id };
        let (evict_on_drop, evicted) = oneshot::channel();
        state.next_id += 1;
        state.set(place, Some(evict_on_drop));
        Some(Ticket { queue: Arc::clone(self), place, evicted: Some(evicted) })
    }
}

impl State {
    /// Fills or empties a place, and keeps its source and the ranking in step.
    fn set(&mut self, place: Place, sender: Option<oneshot::Sender<()>>) {
        self.change(place.source, |waiting| match sender {
            Some(sender) => _ = waiting.insert(place, sender),
            None => _ = waiting.remove(&place),
        });
    }

    fn change(&mut self, address: IpAddr, change: impl FnOnce(&mut BTreeMap<Place, oneshot::Sender<()>>)) {
        let network = network_of(address);
        if let Some(rank) = self.network_rank(network) {
            self.network_ranking.remove(&rank);
        }
        if let Some(rank) = self.rank(address) {
            self.ranking.remove(&(network, rank));
        }
        let before = self.waiting.len();
        change(&mut self.waiting);
        for (groups, key) in [(&mut self.sources, address), (&mut self.networks, network)] {
            let group = groups.entry(key).or_insert_with(|| Source { turn: Arc::new(Semaphore::new(1)), waiting: 0 });
            group.waiting = group.waiting + self.waiting.len() - before;
            if group.waiting == 0 {
                groups.remove(&key);
            }
        }
        self.ranking.extend(self.rank(address).map(|rank| (network, rank)));
        self.network_ranking.extend(self.network_rank(network));
    }

    fn network_rank(&self, network: IpAddr) -> Option<Rank> {
        let end = Rank { waiting: usize::MAX, is_silent: true, id: Reverse(0), source: network };
        let (_, worst) = self.ranking.range(..(network, end)).next_back().filter(|(own, _)| *own == network)?;
        Some(Rank { waiting: self.networks.get(&network)?.waiting, ..*worst })
    }

    fn rank(&self, source: IpAddr) -> Option<Rank> {
        let mut places = self.waiting.range(Place { source, has_sent_data: false, id: 0 }..);
        let (first, _) = places.next().filter(|(first, _)| first.source == source)?;
        let waiting = self.sources.get(&source)?.waiting;
        Some(Rank { waiting, is_silent: !first.has_sent_data, id: Reverse(first.id), source })
    }
}

impl Ticket {
    /// Waits until the client is `readable` and its turn has come, and returns its slot. `None` means that it was evicted.
    pub async fn slot(&mut self, readable: impl Future<Output = ()>) -> Option<OwnedSemaphorePermit> {
        let evicted = self.evicted.take()?;
        let wait = async {
            readable.await;
            let turns = self.note_data()?;
            let _source = turns[0].acquire().await.ok()?;
            let _network = turns[1].acquire().await.ok()?;
            Arc::clone(&self.queue.slots).acquire_owned().await.ok()
        };
        let slot = tokio::select! {
            biased;
            _ = evicted => None,
            slot = wait => slot,
        };
        self.queue.state.lock().set(self.place, None);
        slot
    }

    pub fn source(&self) -> IpAddr {
        self.place.source
    }

    /// Whether every slot is taken.
    pub fn is_port_full(&self) -> bool {
        self.queue.slots.available_permits() == 0
    }

    pub fn stalls(&self) -> &Stalls {
        &self.queue.stalls
    }

    /// Marks the connection as no longer silent, and returns the turns of its source and its network.
    fn note_data(&mut self) -> Option<[Arc<Semaphore>; 2]> {
        let mut state = self.queue.state.lock();
        let silent = self.place;
        self.place.has_sent_data = true;
        state.change(silent.source, |waiting| {
            if let Some(sender) = waiting.remove(&silent) {
                waiting.insert(self.place, sender);
            }
        });
        let groups = [state.sources.get(&silent.source)?, state.networks.get(&network_of(silent.source))?];
        Some(groups.map(|group| Arc::clone(&group.turn)))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.queue.state.lock().set(self.place, None);
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use futures::FutureExt;
    use futures::future::BoxFuture;

    use super::*;

    type Waiter = BoxFuture<'static, Option<OwnedSemaphorePermit>>;

    fn wait(queue: &Arc<ConnectionQueue>, source: u8, sends_data: bool) -> Option<Waiter> {
        wait_from(queue, [10, 0, 0, source].into(), sends_data)
    }

    fn wait_in(queue: &Arc<ConnectionQueue>, network: u16, host: u16) -> Option<Waiter> {
        wait_from(queue, [0x2001, 0xdb8, 0, network, 0, 0, 0, host].into(), true)
    }

    fn wait_from(queue: &Arc<ConnectionQueue>, source: IpAddr, sends_data: bool) -> Option<Waiter> {
        let readable = if sends_data { ready(()).boxed() } else { pending().boxed() };
        let mut ticket = queue.enter(source)?;
        let mut waiter = async move { ticket.slot(readable).await }.boxed();
        assert!((&mut waiter).now_or_never().is_none());
        Some(waiter)
    }

    fn full(capacity: usize) -> (Arc<ConnectionQueue>, OwnedSemaphorePermit) {
        let queue = ConnectionQueue::new(1, capacity);
        let slot = Arc::clone(&queue.slots).try_acquire_owned().unwrap();
        (queue, slot)
    }

    #[test]
    fn a_late_source_is_served_before_the_second_of_an_early_one() {
        let (queue, slot) = full(9);
        let [first, mut second, late] = [1, 1, 2].map(|source| wait(&queue, source, true).unwrap());
        drop(slot);
        drop(first.now_or_never().unwrap().unwrap());
        assert!((&mut second).now_or_never().is_none());
        drop(late.now_or_never().unwrap().unwrap());
        drop(second.now_or_never().unwrap().unwrap());
        let state = queue.state.lock();
        assert!(state.sources.is_empty() && state.waiting.is_empty() && state.ranking.is_empty());
        assert!(state.networks.is_empty() && state.network_ranking.is_empty());
    }

    #[test]
    fn a_host_with_many_ipv6_addresses_gives_way_to_another_network() {
        let (queue, slot) = full(4);
        let [first, mut second, mut third, _fourth] = [1, 2, 3, 4].map(|host| wait_in(&queue, 1, host).unwrap());
        assert!(wait_in(&queue, 1, 5).is_none());
        let other = wait_in(&queue, 2, 1).unwrap();
        assert!(first.now_or_never().unwrap().is_none());
        drop(slot);
        assert!((&mut second).now_or_never().is_none() && (&mut third).now_or_never().is_none());
        assert!(other.now_or_never().unwrap().is_some());
    }

    #[test]
    fn one_busy_address_gives_way_to_its_neighbours_in_an_ipv6_network() {
        let (queue, _slot) = full(4);
        let [mut quiet, oldest, _second, _third] = [1, 2, 2, 2].map(|host| wait_in(&queue, 1, host).unwrap());
        let _neighbour = wait_in(&queue, 1, 3).unwrap();
        assert!(oldest.now_or_never().unwrap().is_none() && (&mut quiet).now_or_never().is_none());
    }

    #[test]
    fn a_full_queue_evicts_from_the_busiest_source_and_then_an_idle_connection() {
        let (queue, _place) = full(4);
        let [mut idle, oldest, _second, _other] = [(1, false), (2, true), (2, true), (3, true)]
            .map(|(source, sends_data)| wait(&queue, source, sends_data).unwrap());
        assert!(wait(&queue, 2, true).is_none());
        let _fourth = wait(&queue, 4, true).unwrap();
        assert!(oldest.now_or_never().unwrap().is_none() && (&mut idle).now_or_never().is_none());
        let _fifth = wait(&queue, 5, true).unwrap();
        assert!(idle.now_or_never().unwrap().is_none());
        assert!(wait(&queue, 6, true).is_none());
    }
}
