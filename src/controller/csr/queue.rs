//! The CSRs that wait for a verdict, or for their certificate to be recorded. kube's scheduler says when each is due.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::StreamExt;
use futures::channel::mpsc::{self, UnboundedReceiver, UnboundedSender};
use kube::ResourceExt;
use kube::runtime::scheduler::{ScheduleRequest, scheduler};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::kube::csr::{Request, is_pending, user};
use crate::telemetry::metrics::{METRICS, set_count};

/// The most pending requests that are kept for one user. The oldest is dropped first, because a waiting kubelet files a
/// new request every 15 minutes and watches only its latest.
const MOST_PENDING_FROM_ONE_USER: usize = 8;

pub struct Job {
    pub request: Request,
    pub queued_at: Instant,
    /// The pause before this try.
    pub pause: Duration,
    pub tries: u32,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key {
    user: String,
    name: String,
}

pub struct CsrQueue {
    /// The jobs that are waiting, by the user who filed them.
    jobs: Mutex<HashMap<String, Vec<Job>>>,
    /// How many jobs are waiting or running.
    backlog: AtomicUsize,
    schedule: UnboundedSender<ScheduleRequest<Key>>,
}

impl CsrQueue {
    /// Returns the queue, and the receiver to pass to [`Self::run`].
    pub fn new() -> (Self, UnboundedReceiver<ScheduleRequest<Key>>) {
        let (schedule, requests) = mpsc::unbounded();
        (Self { jobs: Mutex::default(), backlog: AtomicUsize::new(0), schedule }, requests)
    }

    /// Runs each job when it is due, up to `limit` at a time.
    pub async fn run<F: Future<Output = ()>>(
        &self,
        requests: UnboundedReceiver<ScheduleRequest<Key>>,
        limit: usize,
        attempt: impl Fn(Job) -> F,
    ) {
        let attempts = scheduler(requests).filter_map(|key| std::future::ready(self.take(&key).map(&attempt)));
        attempts.buffer_unordered(limit).for_each(async |()| self.count(0, 1)).await;
    }

    /// Adds a request that is due at once, in place of any earlier copy.
    pub fn add(&self, mut request: Request) {
        request.metadata.managed_fields = None;
        self.remove(&request);
        self.insert(Job { request, queued_at: Instant::now(), pause: Duration::ZERO, tries: 0 });
    }

    /// Tries the job again after a pause, unless a later copy of its request has come in the meantime.
    pub fn retry(&self, job: Job, pause: Duration) {
        self.insert(Job { pause, tries: job.tries.saturating_add(1), ..job });
    }

    pub fn remove(&self, request: &Request) {
        self.count(0, self.take(&Key::of(request)).is_some().into());
    }

    fn insert(&self, job: Job) {
        let key = Key::of(&job.request);
        let mut all = self.jobs.lock();
        let jobs = all.entry(key.user.clone()).or_default();
        if jobs.iter().any(|other| other.request.metadata.name == job.request.metadata.name) {
            return;
        }
        // This fails only once `run` has been dropped.
        let _ = self.schedule.unbounded_send(ScheduleRequest { message: key, run_at: Instant::now() + job.pause });
        jobs.push(job);
        let pending = || jobs.iter().enumerate().filter(|(_, job)| is_pending(&job.request));
        let oldest = pending().min_by_key(|(_, job)| job.request.creation_timestamp());
        match oldest.filter(|_| pending().count() > MOST_PENDING_FROM_ONE_USER) {
            Some((index, _)) => _ = jobs.remove(index),
            None => self.count(1, 0),
        }
    }

    fn take(&self, key: &Key) -> Option<Job> {
        let mut all = self.jobs.lock();
        let jobs = all.get_mut(&key.user)?;
        let job = jobs.remove(jobs.iter().position(|job| job.request.metadata.name.as_ref() == Some(&key.name))?);
        if jobs.is_empty() {
            all.remove(&key.user);
        }
        Some(job)
    }

    fn count(&self, added: usize, ended: usize) {
        self.backlog.fetch_add(added, Ordering::Relaxed);
        set_count(&METRICS.csr_backlog, self.backlog.fetch_sub(ended, Ordering::Relaxed).saturating_sub(ended));
    }
}

impl Key {
    fn of(request: &Request) -> Self {
        Self { user: user(request).to_owned(), name: request.name_any() }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn request(user: &str, minute: u32, status: serde_json::Value) -> Request {
        let metadata =
            json!({"name": format!("{user}-{minute}"), "creationTimestamp": format!("2026-01-01T00:{minute:02}:00Z")});
        serde_json::from_value(json!({"metadata": metadata, "spec": {"username": user}, "status": status})).unwrap()
    }

    /// Runs the queue for an hour, and returns the name and the second of each try.
    async fn tries(requests: Vec<Request>, retries: u32) -> Vec<(String, u64)> {
        let (queue, due) = CsrQueue::new();
        requests.into_iter().for_each(|request| queue.add(request));
        let start = Instant::now();
        let tries = Mutex::new(Vec::new());
        let attempt = |job: Job| {
            tries.lock().push((job.request.name_any(), start.elapsed().as_secs()));
            if job.tries < retries {
                queue.retry(job, Duration::from_secs(60));
            }
            std::future::ready(())
        };
        tokio::time::timeout(Duration::from_hours(1), queue.run(due, 4, attempt)).await.unwrap_err();
        assert_eq!(queue.backlog.load(Ordering::Relaxed), 0);
        tries.into_inner()
    }

    #[tokio::test(start_paused = true)]
    async fn keeps_each_users_newest_pending_requests_and_every_signed_one() {
        let approved = json!({"conditions": [{"type": "Approved", "status": "True"}]});
        let mut requests = vec![request("quiet", 0, json!({})); 2];
        // Shuffle the requests, because a real list is sorted by name and the names are random.
        for minute in (0..50).map(|index| index * 7 % 50) {
            requests.extend([request("busy", minute, json!({})), request("signed", minute, approved.clone())]);
        }
        let mut names: Vec<String> = tries(requests, 0).await.into_iter().map(|(name, _)| name).collect();
        assert_eq!(names.len(), 8 + 50 + 1);
        names.retain(|name| name.starts_with("busy"));
        names.sort();
        assert_eq!(names, (42..50).map(|minute| format!("busy-{minute}")).collect::<Vec<_>>());
    }

    #[tokio::test(start_paused = true)]
    async fn a_retry_waits_for_its_pause() {
        let tries = tries(vec![request("node", 0, json!({}))], 2).await;
        assert_eq!(tries.iter().map(|(_, second)| *second).collect::<Vec<_>>(), [0, 60, 120]);
    }
}
