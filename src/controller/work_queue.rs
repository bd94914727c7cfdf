//! A queue of names, each of which is worked on, and retried, by itself. kube's scheduler says when each is due.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::time::Duration;

use futures::channel::mpsc::{self, UnboundedReceiver, UnboundedSender};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use kube::runtime::scheduler::{ScheduleRequest, scheduler};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::limits::RateLimiter;

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// The result of one attempt. A success can ask for another after a pause.
pub type Attempt = anyhow::Result<Option<Duration>>;

pub struct WorkQueue<Name = String> {
    requests: UnboundedSender<ScheduleRequest<Name>>,
    receiver: tokio::sync::Mutex<UnboundedReceiver<ScheduleRequest<Name>>>,
    failures: Mutex<BTreeMap<Name, Failure>>,
    /// Logs a failure, with its cause.
    warn: fn(&Name, &str),
    /// An outage fails every name, and must not flood the log.
    warnings: RateLimiter,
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
            requests,
            receiver: receiver.into(),
            failures: Mutex::default(),
            warn,
            warnings: RateLimiter::new(1, 20),
        }
    }

    /// Makes the name due at once. If it is being worked on, it is due again after that.
    pub fn add(&self, name: Name) {
        self.schedule(name, Duration::ZERO);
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
        let mut due = std::pin::pin!(scheduler(&mut *receiver));
        let mut running = FuturesUnordered::new();
        // For each name that is running, whether it has become due again.
        let mut is_due_again: HashMap<Name, bool> = HashMap::new();
        loop {
            tokio::select! {
                Some(name) = due.next(), if running.len() < limit => match is_due_again.entry(name.clone()) {
                    Entry::Occupied(mut entry) => _ = entry.insert(true),
                    Entry::Vacant(entry) => {
                        entry.insert(false);
                        running.push(work(name.clone()).map(move |attempt| (name, attempt)));
                    }
                },
                Some((name, attempt)) = running.next() => {
                    let pause = self.note(&name, attempt);
                    let at_once = is_due_again.remove(&name).unwrap_or_default().then_some(Duration::ZERO);
                    if let Some(pause) = at_once.or(pause) {
                        self.schedule(name, pause);
                    }
                }
                else => return,
            }
            // Let joins run, since work that only reads the cache never waits.
            tokio::task::coop::consume_budget().await;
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
