//! Decides how long a connection may keep its slot while others wait.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep};

use super::queue::Ticket;
use crate::limits::SharedSlot;

/// While every slot is taken, a client has this long for its handshake and its first request. A booting machine can be
/// slow. It is under five seconds, after which `node-join` tries its next server.
const PATIENCE: Duration = Duration::from_secs(4);

/// This replaces [`PATIENCE`] in a flood, and for a connection that has had a reply.
const SHORT_PATIENCE: Duration = Duration::from_secs(1);

const CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// What lets a connection be served. It is given back when it is dropped.
pub(super) enum Slot {
    Port { _permit: OwnedSemaphorePermit },
    Download(SharedSlot),
}

/// Since when we have been waiting for the client.
#[derive(Clone)]
pub struct Activity(Arc<Mutex<Waiting>>);

struct Waiting {
    since: Instant,
    /// How much work for the client is in progress.
    work: usize,
}

/// Ends one piece of work, also if that is cancelled.
struct Working<'a>(&'a Activity);

impl Drop for Working<'_> {
    fn drop(&mut self) {
        self.0.restart();
        self.0.0.lock().work -= 1;
    }
}

impl Activity {
    pub(super) fn start() -> Self {
        Self(Arc::new(Mutex::new(Waiting { since: Instant::now(), work: 0 })))
    }

    /// Runs `work`. The connection does not count as slow meanwhile.
    pub async fn during<T>(&self, work: impl Future<Output = T>) -> T {
        self.0.lock().work += 1;
        let _working = Working(self);
        work.await
    }

    /// Notes that the client has taken something.
    pub fn restart(&self) {
        self.0.lock().since = Instant::now();
    }

    fn has_waited(&self, limit: Duration) -> bool {
        let waiting = self.0.lock();
        waiting.work == 0 && waiting.since.elapsed() >= limit
    }
}

/// A connection that has a slot.
pub(super) struct ActiveConnection {
    ticket: Ticket,
    slot: Arc<Mutex<Slot>>,
    activity: Activity,
    has_had_reply: Arc<AtomicBool>,
    /// Whether its first request kept others waiting.
    was_slow: AtomicBool,
}

impl ActiveConnection {
    pub fn new(ticket: Ticket, slot: Arc<Mutex<Slot>>, activity: Activity) -> Self {
        Self { ticket, slot, activity, has_had_reply: Arc::default(), was_slow: AtomicBool::new(false) }
    }

    /// The function to call with each reply.
    pub fn on_reply<T>(&self) -> impl Fn(T) -> T + Clone + use<T> {
        let has_had_reply = Arc::clone(&self.has_had_reply);
        let activity = self.activity.clone();
        move |reply| {
            activity.restart();
            has_had_reply.store(true, Ordering::Relaxed);
            reply
        }
    }

    /// Returns once the connection is a second old, has had a reply, and every slot is taken.
    pub async fn until_turn_ends(&self) {
        sleep(SHORT_PATIENCE).await;
        while !(self.has_had_reply() && self.ticket.is_port_full()) {
            sleep(CHECK_INTERVAL).await;
        }
    }

    fn has_had_reply(&self) -> bool {
        self.has_had_reply.load(Ordering::Relaxed)
    }

    pub fn is_download(&self) -> bool {
        matches!(*self.slot.lock(), Slot::Download(_))
    }

    /// Some readers take a download in bursts, so one that stands still is cut only if others have been turned away.
    fn is_download_in_the_way(&self, limit: Duration) -> bool {
        self.activity.has_waited(limit) && matches!(&*self.slot.lock(), Slot::Download(slot) if slot.is_wanted(limit))
    }

    /// Returns once the client is too slow to keep its slot. While others are refused, a download may stand still only for
    /// `read_timeout`.
    pub async fn until_too_slow(&self, read_timeout: Duration) {
        let keeps_others_waiting = |limit: Duration| self.ticket.is_port_full() && self.activity.has_waited(limit);
        sleep(SHORT_PATIENCE).await;
        loop {
            if self.is_download() {
                if self.is_download_in_the_way(read_timeout) {
                    return;
                }
            } else if keeps_others_waiting(SHORT_PATIENCE) {
                if self.has_had_reply() {
                    return;
                }
                self.was_slow.store(true, Ordering::Relaxed);
                if self.ticket.stalls().is_flood() || keeps_others_waiting(PATIENCE) {
                    return;
                }
            }
            sleep(CHECK_INTERVAL).await;
        }
    }
}

impl Drop for ActiveConnection {
    fn drop(&mut self) {
        if *self.was_slow.get_mut() {
            self.ticket.stalls().note_slow_connection(self.has_had_reply());
        }
    }
}
