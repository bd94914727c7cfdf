//! A queue of names, each of which is worked on, and retried, by itself.
//!
//! kube's scheduler times the retries. Names that are due at once bypass it, because a round makes every record due,
//! and the scheduler keeps several times as much memory for each and never frees it.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use futures::channel::mpsc::{self, UnboundedReceiver, UnboundedSender};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use kube::runtime::scheduler::{ScheduleRequest, scheduler};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::limits::RateLimiter;

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// The result of one attempt. A success can ask for another after a pause.
pub type Attempt = anyhow::Result<Option<Duration>>;

pub struct WorkQueue<Name = Arc<str>> {
    due: Mutex<Due<Name>>,
    added: Notify,
    requests: UnboundedSender<ScheduleRequest<Name>>,
    receiver: tokio::sync::Mutex<UnboundedReceiver<ScheduleRequest<Name>>>,
    failures: Mutex<BTreeMap<Name, Failure>>,
    /// Logs a failure, with its cause.
    warn: fn(&Name, &str),
    /// An outage fails every name, and must not flood the log.
    warnings: RateLimiter,
}

/// The names that are due now, each of them once.
struct Due<Name> {
    in_order: VecDeque<Name>,
    members: BTreeSet<Name>,
}

struct Failure {
    cause: String,
    /// The pause before the next attempt.
    pause: Duration,
}

impl<Name: Clone + Ord + Hash> WorkQueue<Name> {
    pub fn new(warn: fn(&Name, &str)) -> Self {
        let (requests, receiver) = mpsc::unbounded();
        Self {
            due: Mutex::new(Due { in_order: VecDeque::new(), members: BTreeSet::new() }),
            added: Notify::new(),
            requests,
            receiver: receiver.into(),
            failures: Mutex::default(),
            warn,
            warnings: RateLimiter::new(1, 20),
        }
    }

    /// Makes the name due at once. If it is being worked on, it is due again after that.
    pub fn add(&self, name: Name) {
        let mut due = self.due.lock();
        if due.members.insert(name.clone()) {
            due.in_order.push_back(name);
            self.added.notify_one();
        }
    }

    /// Each name that has failed more than once in a row, with the latest cause.
    pub fn failures(&self) -> Vec<(Name, String)> {
        let failures = self.failures.lock();
        let lasting = failures.iter().filter(|(_, failure)| failure.pause > SHORTEST_PAUSE);
        lasting.map(|(name, failure)| (name.clone(), failure.cause.clone())).collect()
    }

    /// Works on up to `limit` names at a time, and never on one name twice at once.
    pub async fn run<F: Future<Output = Attempt>>(&self, limit: usize, work: impl Fn(Name) -> F) {
        let mut receiver = self.receiver.lock().await;
        let mut retries = std::pin::pin!(scheduler(&mut *receiver));
        let mut running = FuturesUnordered::new();
        // For each name that is running, whether it has become due again.
        let mut is_due_again: HashMap<Name, bool> = HashMap::new();
        loop {
            tokio::select! {
                Some(name) = retries.next() => self.add(name),
                name = self.next_due(), if running.len() < limit => match is_due_again.entry(name.clone()) {
                    Entry::Occupied(mut entry) => _ = entry.insert(true),
                    Entry::Vacant(entry) => {
                        entry.insert(false);
                        running.push(work(name.clone()).map(move |attempt| (name, attempt)));
                    }
                },
                Some((name, attempt)) = running.next() => {
                    let pause = self.note(&name, attempt);
                    if is_due_again.remove(&name).unwrap_or_default() {
                        self.add(name);
                    } else if let Some(pause) = pause {
                        self.schedule(name, pause);
                    }
                }
            }
            // Let joins run, since work that only reads the cache never waits.
            tokio::task::coop::consume_budget().await;
        }
    }

    async fn next_due(&self) -> Name {
        loop {
            if let Some(name) = self.due.lock().pop() {
                return name;
            }
            self.added.notified().await;
        }
    }

    /// Notes how an attempt ended, and returns the pause before the next, if there is to be one.
    fn note(&self, name: &Name, attempt: Attempt) -> Option<Duration> {
        let earlier = self.failures.lock().remove(name);
        let cause = match attempt {
            Ok(pause) => return pause,
            Err(error) => format!("{error:#}"),
        };
        if self.warnings.take(std::time::Instant::now()) {
            (self.warn)(name, &cause);
        }
        let pause = earlier.map_or(SHORTEST_PAUSE, |earlier| LONGEST_PAUSE.min(earlier.pause * 2));
        self.failures.lock().insert(name.clone(), Failure { cause, pause });
        Some(pause)
    }

    fn schedule(&self, name: Name, pause: Duration) {
        // This cannot fail, since the queue owns the receiver.
        let _ = self.requests.unbounded_send(ScheduleRequest { message: name, run_at: Instant::now() + pause });
    }
}

impl<Name: Ord> Due<Name> {
    fn pop(&mut self) -> Option<Name> {
        let name = self.in_order.pop_front()?;
        self.members.remove(&name);
        Some(name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_name_that_fails_is_retried_by_itself_and_reported_until_it_works() {
        let queue = WorkQueue::new(|_, _| {});
        ["bad", "good"].into_iter().for_each(|name| queue.add(name.to_owned()));
        let start = Instant::now();
        let tries = Mutex::new(Vec::new());
        let work = |name: String| {
            let second = start.elapsed().as_secs();
            tries.lock().push(format!("{name} {second} {}", queue.failures().len()));
            std::future::ready(if name == "bad" && second < 5 { Err(anyhow::anyhow!("no")) } else { Ok(None) })
        };
        tokio::time::timeout(Duration::from_hours(1), queue.run(1, work)).await.unwrap_err();
        tries.lock().sort();
        assert_eq!(*tries.lock(), ["bad 0 0", "bad 1 0", "bad 3 1", "bad 7 1", "good 0 0"]);
        assert!(queue.failures().is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn names_run_in_the_order_in_which_they_were_first_added() {
        let queue = WorkQueue::new(|_, _| {});
        ["c", "a", "c", "b", "a"].into_iter().for_each(|name| queue.add(name));
        let names = Mutex::new(Vec::new());
        let work = |name| {
            names.lock().push(name);
            std::future::ready(Ok(None))
        };
        tokio::time::timeout(Duration::from_hours(1), queue.run(1, work)).await.unwrap_err();
        assert_eq!(*names.lock(), ["c", "a", "b"]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_name_that_is_added_while_it_runs_is_run_once_more_afterwards() {
        let queue = WorkQueue::new(|_, _| {});
        queue.add("a".to_owned());
        let start = Instant::now();
        let starts = Mutex::new(Vec::new());
        let work = async |name: String| {
            starts.lock().push(start.elapsed().as_secs());
            for _ in 0..3 {
                if start.elapsed().as_secs() < 3 {
                    queue.add(name.clone());
                }
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            Ok(None)
        };
        tokio::time::timeout(Duration::from_hours(1), queue.run(8, work)).await.unwrap_err();
        assert_eq!(*starts.lock(), [0, 3]);
    }
}
