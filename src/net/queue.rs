//! Decides which connection is served next, and which is dropped when there are too many.
//!
//! A connection that is served takes tens of KiB, and one that waits takes little more than its socket.
//! Sources take turns, so a source with many connections delays only itself.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::Instant;

/// A source counts as flooding once this many of its connections have stalled. One is not enough, because a balancer is
/// one source for many machines.
const STALLS_OF_A_FLOOD: u8 = 8;

/// How long a source counts as flooding. After that, it has to stall again.
const FLOOD_MEMORY: Duration = Duration::from_secs(30);

pub struct ConnectionQueue {
    slots: Arc<Semaphore>,
    capacity: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    next_id: u64,
    /// Dropping a sender evicts its connection.
    waiting: BTreeMap<Place, oneshot::Sender<()>>,
    /// The sources that have a connection, whether it waits or is served.
    sources: HashMap<IpAddr, Source>,
    /// The sources that have a waiting connection. The last is the next to lose one.
    ranking: BTreeSet<Rank>,
}

/// A waiting connection. A source's connections sort in the order of their eviction: silent ones, and then the oldest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    source: IpAddr,
    has_sent_data: bool,
    id: u64,
}

/// A source, by how many of its connections wait, and then by the first of them.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    waiting: usize,
    is_silent: bool,
    id: Reverse<u64>,
    source: IpAddr,
}

struct Source {
    /// Lets one of its connections at a time wait for a slot.
    turn: Arc<Semaphore>,
    connections: usize,
    waiting: usize,
    stalls: u8,
    flooding_until: Option<Instant>,
}

/// A connection's entry in the queue. It is held until the connection ends.
pub struct Ticket {
    queue: Arc<ConnectionQueue>,
    place: Place,
    /// The signal of an eviction. It is taken when the ticket is used.
    evicted: Option<oneshot::Receiver<()>>,
}

impl ConnectionQueue {
    /// `slots` connections are served at once, and `capacity` more may wait.
    pub fn new(slots: usize, capacity: usize) -> Arc<Self> {
        Arc::new(Self { slots: Arc::new(Semaphore::new(slots)), capacity, state: Mutex::default() })
    }

    /// Adds a connection. When the queue is full, it evicts from the busiest source, silent connections first. `None`
    /// means that the new connection is the one to drop.
    pub fn enter(self: &Arc<Self>, source: IpAddr) -> Option<Ticket> {
        let mut state = self.state.lock();
        if state.waiting.len() >= self.capacity {
            let worst = state.ranking.last()?;
            let own = state.sources.get(&source).map_or(0, |source| source.waiting) + 1;
            if worst.waiting <= own && !worst.is_silent {
                return None;
            }
            let place = Place { source: worst.source, has_sent_data: !worst.is_silent, id: worst.id.0 };
            state.set(place, None);
        }
        let place = Place { source, has_sent_data: false, id: state.next_id };
        let (evict_on_drop, evicted) = oneshot::channel();
        state.next_id += 1;
        state.sources.entry(source).or_insert_with(Source::new).connections += 1;
        state.set(place, Some(evict_on_drop));
        Some(Ticket { queue: Arc::clone(self), place, evicted: Some(evicted) })
    }
}

impl State {
    /// Fills or empties a place, and keeps the ranking in step. Returns what was there.
    fn set(&mut self, place: Place, sender: Option<oneshot::Sender<()>>) -> Option<oneshot::Sender<()>> {
        if let Some(rank) = self.rank(place.source) {
            self.ranking.remove(&rank);
        }
        let added = usize::from(sender.is_some());
        let earlier = match sender {
            Some(sender) => self.waiting.insert(place, sender),
            None => self.waiting.remove(&place),
        };
        if let Some(source) = self.sources.get_mut(&place.source) {
            source.waiting = source.waiting + added - usize::from(earlier.is_some());
        }
        self.ranking.extend(self.rank(place.source));
        earlier
    }

    fn rank(&self, source: IpAddr) -> Option<Rank> {
        let mut places = self.waiting.range(Place { source, has_sent_data: false, id: 0 }..);
        let (first, _) = places.next().filter(|(first, _)| first.source == source)?;
        let waiting = self.sources.get(&source)?.waiting;
        Some(Rank { waiting, is_silent: !first.has_sent_data, id: Reverse(first.id), source })
    }
}

impl Source {
    fn new() -> Self {
        Self { turn: Arc::new(Semaphore::new(1)), connections: 0, waiting: 0, stalls: 0, flooding_until: None }
    }

    fn is_flooding(&self) -> bool {
        self.flooding_until.is_some_and(|until| Instant::now() < until)
    }
}

impl Ticket {
    /// Waits until the client is `readable` and its turn has come, and returns its slot. `None` means that it was evicted.
    pub async fn slot(&mut self, readable: impl Future<Output = ()>) -> Option<OwnedSemaphorePermit> {
        let evicted = self.evicted.take()?;
        let wait = async {
            readable.await;
            let turn = self.note_data()?;
            let _turn = turn.acquire().await.ok()?;
            Arc::clone(&self.queue.slots).acquire_owned().await.ok()
        };
        let slot = tokio::select! {
            slot = wait => slot,
            _ = evicted => None,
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

    pub fn is_source_flooding(&self) -> bool {
        self.queue.state.lock().sources.get(&self.place.source).is_some_and(Source::is_flooding)
    }

    /// Counts against its source that this connection held a slot, and sent no whole request.
    pub fn note_stall(&self) {
        let mut state = self.queue.state.lock();
        let Some(source) = state.sources.get_mut(&self.place.source).filter(|source| !source.is_flooding()) else {
            return;
        };
        source.stalls = (source.stalls + 1) % STALLS_OF_A_FLOOD;
        source.flooding_until = (source.stalls == 0).then(|| Instant::now() + FLOOD_MEMORY);
    }

    /// Marks the connection as no longer silent, and returns its source's turn.
    fn note_data(&mut self) -> Option<Arc<Semaphore>> {
        let mut state = self.queue.state.lock();
        let sender = state.set(self.place, None)?;
        self.place.has_sent_data = true;
        state.set(self.place, Some(sender));
        Some(Arc::clone(&state.sources.get(&self.place.source)?.turn))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut state = self.queue.state.lock();
        state.set(self.place, None);
        let Some(source) = state.sources.get_mut(&self.place.source) else { return };
        source.connections -= 1;
        if source.connections == 0 {
            state.sources.remove(&self.place.source);
        }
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
        let readable = if sends_data { ready(()).boxed() } else { pending().boxed() };
        let mut ticket = queue.enter([10, 0, 0, source].into())?;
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

    #[tokio::test(start_paused = true)]
    async fn a_source_that_keeps_stalling_counts_as_flooding_for_a_while_and_no_other_does() {
        let queue = ConnectionQueue::new(1, 9);
        let [stalling, other] = [1, 2].map(|source| queue.enter([10, 0, 0, source].into()).unwrap());
        for _ in 0..2 {
            for _ in 0..STALLS_OF_A_FLOOD {
                assert!(!stalling.is_source_flooding());
                stalling.note_stall();
            }
            tokio::time::advance(FLOOD_MEMORY / 2).await;
            stalling.note_stall();
            assert!(stalling.is_source_flooding() && !other.is_source_flooding());
            tokio::time::advance(FLOOD_MEMORY / 2).await;
        }
    }
}
