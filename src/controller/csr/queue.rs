//! The CSRs that wait for a verdict, for a signer, or for their certificate to be recorded.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use kube::ResourceExt;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::controller::work_queue::{Attempt, WorkQueue};
use crate::kube::csr::{Request, is_signed, user};
use crate::telemetry::metrics::{METRICS, set_count};

/// The most unsigned requests that are kept for one user. The oldest is dropped first, because a waiting kubelet files a
/// new request every 15 minutes and watches only its latest.
const MOST_PENDING_FROM_ONE_USER: usize = 8;

/// The cluster has deleted a CSR by then, though a broken watch may not have told us.
const GIVE_UP_AFTER: Duration = Duration::from_hours(25);

pub struct Job {
    pub request: Request,
    pub queued_at: Instant,
    pub tries: AtomicU32,
    pub awaits_adoption: AtomicBool,
}

/// The user who filed a request, and its name.
type Key = (String, String);

pub struct CsrQueue {
    jobs: Mutex<BTreeMap<Key, Arc<Job>>>,
    due: WorkQueue<Key>,
}

impl CsrQueue {
    pub fn new() -> Self {
        let due = WorkQueue::new(|(_, csr): &Key, cause| tracing::warn!(csr, cause, "cannot decide on a CSR yet"));
        Self { jobs: Mutex::default(), due }
    }

    /// Runs each job until an attempt succeeds and asks for no other, up to `limit` at a time.
    pub async fn run<F: Future<Output = Attempt>>(&self, limit: usize, attempt: impl Fn(Arc<Job>) -> F) {
        self.due.run(limit, |key| self.run_job(key, &attempt)).await;
    }

    /// Adds a request that is due at once, in place of any earlier copy.
    pub fn add(&self, mut request: Request) {
        request.metadata.managed_fields = None;
        let key = key_of(&request);
        let mut jobs = self.jobs.lock();
        jobs.insert(
            key.clone(),
            Arc::new(Job { request, queued_at: Instant::now(), tries: 0.into(), awaits_adoption: false.into() }),
        );
        let own = jobs.range((key.0.clone(), String::new())..).take_while(|((user, _), _)| *user == key.0);
        let pending = own.filter(|(_, job)| !is_signed(&job.request));
        if pending.clone().count() > MOST_PENDING_FROM_ONE_USER
            && let Some(oldest) = pending.min_by_key(|(_, job)| job.request.creation_timestamp()).map(|it| it.0.clone())
        {
            jobs.remove(&oldest);
        }
        set_count(&METRICS.csr_backlog, jobs.len());
        self.due.add(key);
    }

    /// Makes this user's requests due, if they were waiting for its adoption.
    pub fn wake(&self, user: &str) {
        let jobs = self.jobs.lock();
        let own = jobs.range((user.to_owned(), String::new())..).take_while(|((own, _), _)| own == user);
        for (key, _) in own.filter(|(_, job)| job.awaits_adoption.swap(false, Ordering::SeqCst)) {
            self.due.add(key.clone());
        }
    }

    pub fn remove(&self, request: &Request) {
        let mut jobs = self.jobs.lock();
        jobs.remove(&key_of(request));
        set_count(&METRICS.csr_backlog, jobs.len());
    }

    async fn run_job<F: Future<Output = Attempt>>(&self, key: Key, attempt: impl Fn(Arc<Job>) -> F) -> Attempt {
        let Some(job) = self.jobs.lock().get(&key).cloned() else { return Ok(None) };
        let outcome = attempt(Arc::clone(&job)).await;
        let has_ended = matches!(outcome, Ok(None)) || job.queued_at.elapsed() > GIVE_UP_AFTER;
        // A later copy of the request may have come meanwhile, and is still to be tried.
        if has_ended && self.jobs.lock().get(&key).is_some_and(|latest| Arc::ptr_eq(latest, &job)) {
            self.remove(&job.request);
        }
        outcome
    }
}

fn key_of(request: &Request) -> Key {
    (user(request).to_owned(), request.name_any())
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
        let queue = CsrQueue::new();
        requests.into_iter().for_each(|request| queue.add(request));
        let start = Instant::now();
        let tries = Mutex::new(Vec::new());
        let attempt = |job: Arc<Job>| {
            tries.lock().push((job.request.name_any(), start.elapsed().as_secs()));
            let is_retried = job.tries.fetch_add(1, Ordering::Relaxed) < retries;
            std::future::ready(Ok(is_retried.then_some(Duration::from_secs(60))))
        };
        tokio::time::timeout(Duration::from_hours(1), queue.run(4, attempt)).await.unwrap_err();
        assert!(queue.jobs.lock().is_empty());
        tries.into_inner()
    }

    #[tokio::test(start_paused = true)]
    async fn keeps_each_users_newest_pending_requests_and_every_signed_one() {
        let approved = json!({"conditions": [{"type": "Approved", "status": "True"}], "certificate": ""});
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
