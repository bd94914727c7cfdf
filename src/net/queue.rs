//! Decides which connection is served next, and which is dropped when there are too many.
//!
//! A connection that is served takes tens of KiB, and one that waits takes little more than its socket.
//! Sources take turns, so a source with many connections delays only itself.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

pub struct ConnectionQueue {
    slots: Arc<Semaphore>,
    capacity: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    next_id: u64,
    /// In order of arrival.
    waiting: BTreeMap<u64, Entry>,
    sources: HashMap<IpAddr, Turn>,
}

/// Lets one of a source's connections at a time wait for a slot. Its reference count shows how many the source has.
type Turn = Arc<Semaphore>;

struct Entry {
    turn: Turn,
    has_sent_data: Arc<AtomicBool>,
    /// Dropping this evicts the connection.
    _evict_on_drop: oneshot::Sender<()>,
}

pub struct Ticket {
    queue: Arc<ConnectionQueue>,
    id: u64,
    source: IpAddr,
    has_sent_data: Arc<AtomicBool>,
    /// The source's turn, and the signal of an eviction. They are taken when the ticket is used.
    wait: Option<(Turn, oneshot::Receiver<()>)>,
}

impl ConnectionQueue {
    /// `slots` connections are served at once, and `capacity` more may wait.
    pub fn new(slots: usize, capacity: usize) -> Arc<Self> {
        Arc::new(Self { slots: Arc::new(Semaphore::new(slots)), capacity, state: Mutex::default() })
    }

    pub fn is_full(&self) -> bool {
        self.slots.available_permits() == 0
    }

    /// Adds a connection. When the queue is full, it evicts from the busiest source, idle connections first. `None`
    /// means that the new connection is the one to drop.
    pub fn enter(self: &Arc<Self>, source: IpAddr) -> Option<Ticket> {
        let mut state = self.state();
        if state.waiting.len() >= self.capacity {
            let rank = |entry: &Entry| (Arc::strong_count(&entry.turn), !entry.has_sent_data.load(Ordering::Relaxed));
            let (&id, worst) = state.waiting.iter().max_by_key(|(id, entry)| (rank(entry), Reverse(**id)))?;
            // The newcomer would add two clones: its entry's and its ticket's.
            let own = state.sources.get(&source).map_or(1, Arc::strong_count) + 2;
            let (count, is_idle) = rank(worst);
            if count <= own && !is_idle {
                return None;
            }
            state.waiting.remove(&id);
        }
        let turn = Arc::clone(state.sources.entry(source).or_insert_with(|| Arc::new(Semaphore::new(1))));
        let id = state.next_id;
        let has_sent_data = Arc::default();
        let (evict_on_drop, evicted) = oneshot::channel();
        state.next_id += 1;
        state.waiting.insert(
            id,
            Entry { turn: Arc::clone(&turn), has_sent_data: Arc::clone(&has_sent_data), _evict_on_drop: evict_on_drop },
        );
        Some(Ticket { queue: Arc::clone(self), id, source, has_sent_data, wait: Some((turn, evicted)) })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }
}

impl Ticket {
    /// Waits until the client is `readable` and its turn has come, and returns its slot. `None` means that it was evicted.
    pub async fn slot(mut self, readable: impl Future<Output = ()>) -> Option<OwnedSemaphorePermit> {
        let (turn, evicted) = self.wait.take()?;
        let wait = async {
            readable.await;
            self.has_sent_data.store(true, Ordering::Relaxed);
            let _turn = turn.acquire().await.ok()?;
            Arc::clone(&self.queue.slots).acquire_owned().await.ok()
        };
        tokio::select! {
            slot = wait => slot,
            _ = evicted => None,
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.wait.take();
        let mut state = self.queue.state();
        state.waiting.remove(&self.id);
        if state.sources.get(&self.source).is_some_and(|turn| Arc::strong_count(turn) == 1) {
            state.sources.remove(&self.source);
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
        let mut waiter = queue.enter([10, 0, 0, source].into())?.slot(readable).boxed();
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
        assert!(queue.state().sources.is_empty() && queue.state().waiting.is_empty());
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
