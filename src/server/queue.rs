//! Decides which connection is served next, and which is dropped when there are too many.
//!
//! One that is served takes tens of KiB, and one that waits little more than its socket. Sources take turns, so a
//! source with many connections delays only itself.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

pub struct ConnectionQueue {
    places: Arc<Semaphore>,
    room: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    next_id: u64,
    /// In order of arrival.
    waiting: BTreeMap<u64, Entry>,
    sources: HashMap<IpAddr, Turn>,
}

/// Held by the one connection of a source that is in line for a place. The count of its clones tells how many wait.
type Turn = Arc<Semaphore>;

struct Entry {
    turn: Turn,
    has_spoken: Arc<AtomicBool>,
    /// Dropping it turns the connection away.
    _stay: oneshot::Sender<()>,
}

pub struct Ticket {
    queue: Arc<ConnectionQueue>,
    id: u64,
    source: IpAddr,
    has_spoken: Arc<AtomicBool>,
    /// Until it is used.
    wait: Option<(Turn, oneshot::Receiver<()>)>,
}

impl ConnectionQueue {
    /// `places` are served at once, and `room` more may wait.
    pub fn new(places: usize, room: usize) -> Arc<Self> {
        Arc::new(Self { places: Arc::new(Semaphore::new(places)), room, state: Mutex::default() })
    }

    pub fn is_full(&self) -> bool {
        self.places.available_permits() == 0
    }

    /// With no room, someone goes: of the source with the most waiting, a silent one first. `None` means the newcomer.
    pub fn enter(self: &Arc<Self>, source: IpAddr) -> Option<Ticket> {
        let mut state = self.state();
        if state.waiting.len() >= self.room {
            let rank = |entry: &Entry| (Arc::strong_count(&entry.turn), !entry.has_spoken.load(Ordering::Relaxed));
            let (&id, worst) = state.waiting.iter().max_by_key(|(id, entry)| (rank(entry), Reverse(**id)))?;
            // The newcomer would add two clones: its entry's and its ticket's.
            let own = state.sources.get(&source).map_or(1, Arc::strong_count) + 2;
            let (count, is_silent) = rank(worst);
            if count <= own && !is_silent {
                return None;
            }
            state.waiting.remove(&id);
        }
        let turn = Arc::clone(state.sources.entry(source).or_insert_with(|| Arc::new(Semaphore::new(1))));
        let (id, has_spoken, (stay, ended)) = (state.next_id, Arc::default(), oneshot::channel());
        state.next_id += 1;
        state.waiting.insert(id, Entry { turn: Arc::clone(&turn), has_spoken: Arc::clone(&has_spoken), _stay: stay });
        Some(Ticket { queue: Arc::clone(self), id, source, has_spoken, wait: Some((turn, ended)) })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Ticket {
    /// A place, once the client has `spoken` and its turn has come. `None` means that it was turned away.
    pub async fn place(mut self, spoken: impl Future<Output = ()>) -> Option<OwnedSemaphorePermit> {
        let (turn, ended) = self.wait.take()?;
        let line = async {
            spoken.await;
            self.has_spoken.store(true, Ordering::Relaxed);
            let _turn = turn.acquire().await.ok()?;
            Arc::clone(&self.queue.places).acquire_owned().await.ok()
        };
        tokio::select! {
            place = line => place,
            _ = ended => None,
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

    fn wait(queue: &Arc<ConnectionQueue>, source: u8, speaks: bool) -> Option<Waiter> {
        let spoken = if speaks { ready(()).boxed() } else { pending().boxed() };
        let mut waiter = queue.enter([10, 0, 0, source].into())?.place(spoken).boxed();
        assert!((&mut waiter).now_or_never().is_none());
        Some(waiter)
    }

    fn full(room: usize) -> (Arc<ConnectionQueue>, OwnedSemaphorePermit) {
        let queue = ConnectionQueue::new(1, room);
        let place = Arc::clone(&queue.places).try_acquire_owned().unwrap();
        (queue, place)
    }

    #[test]
    fn a_late_source_is_served_before_the_second_of_an_early_one() {
        let (queue, place) = full(9);
        let [first, mut second, late] = [1, 1, 2].map(|source| wait(&queue, source, true).unwrap());
        drop(place);
        drop(first.now_or_never().unwrap().unwrap());
        assert!((&mut second).now_or_never().is_none());
        drop(late.now_or_never().unwrap().unwrap());
        drop(second.now_or_never().unwrap().unwrap());
        assert!(queue.state().sources.is_empty() && queue.state().waiting.is_empty());
    }

    #[test]
    fn with_no_room_the_heaviest_source_gives_way_and_then_a_silent_connection() {
        let (queue, _place) = full(4);
        let [mut silent, oldest, _second, _other] =
            [(1, false), (2, true), (2, true), (3, true)].map(|(source, speaks)| wait(&queue, source, speaks).unwrap());
        assert!(wait(&queue, 2, true).is_none());
        let _fourth = wait(&queue, 4, true).unwrap();
        assert!(oldest.now_or_never().unwrap().is_none() && (&mut silent).now_or_never().is_none());
        let _fifth = wait(&queue, 5, true).unwrap();
        assert!(silent.now_or_never().unwrap().is_none());
        assert!(wait(&queue, 6, true).is_none());
    }
}
