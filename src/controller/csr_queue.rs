//! The CSRs that wait for a verdict, or for their certificate to be recorded.

use std::collections::HashMap;
use std::time::Duration;

use kube::ResourceExt;
use tokio::time::Instant;

use super::requests::{Request, is_pending};

/// A kubelet that waits files a new request every 15 minutes, and watches only its latest.
const MOST_PENDING_FROM_ONE_USER: usize = 8;

pub struct Job {
    pub request: Request,
    pub queued_at: Instant,
    pub due: Instant,
    pub pause: Duration,
    pub tries: u32,
}

/// By the user who filed them.
#[derive(Default)]
pub struct CsrQueue(HashMap<String, Vec<Job>>);

impl CsrQueue {
    /// Replaces any earlier copy of the request.
    pub fn add(&mut self, mut request: Request) {
        request.metadata.managed_fields = None;
        self.remove(&request);
        self.add_again(Job {
            request,
            queued_at: Instant::now(),
            due: Instant::now(),
            pause: Duration::ZERO,
            tries: 0,
        });
    }

    /// Does nothing if a later copy has come in the meantime.
    pub fn add_again(&mut self, job: Job) {
        let jobs = self.0.entry(user(&job.request).to_owned()).or_default();
        if jobs.iter().all(|other| other.request.metadata.name != job.request.metadata.name) {
            jobs.push(job);
        }
        let pending = || jobs.iter().enumerate().filter(|(_, job)| is_pending(&job.request));
        if pending().count() > MOST_PENDING_FROM_ONE_USER
            && let Some((oldest, _)) = pending().min_by_key(|(_, job)| job.request.creation_timestamp())
        {
            jobs.remove(oldest);
        }
    }

    pub fn remove(&mut self, request: &Request) {
        if let Some(jobs) = self.0.get_mut(user(request)) {
            jobs.retain(|job| job.request.metadata.name != request.metadata.name);
        }
    }

    /// Takes out up to `most` of the jobs whose time has come.
    pub fn take_due(&mut self, most: usize) -> Vec<Job> {
        let now = Instant::now();
        let due =
            self.0.values_mut().flat_map(|jobs| jobs.extract_if(.., move |job| job.due <= now)).take(most).collect();
        self.0.retain(|_, jobs| !jobs.is_empty());
        due
    }

    pub fn len(&self) -> usize {
        self.0.values().map(Vec::len).sum()
    }
}

fn user(request: &Request) -> &str {
    request.spec.username.as_deref().unwrap_or_default()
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

    #[test]
    fn keeps_each_users_newest_pending_requests_and_every_signed_one() {
        let mut queue = CsrQueue::default();
        let approved = json!({"conditions": [{"type": "Approved", "status": "True"}]});
        // A list is in order of name, which is random.
        for minute in (0..50).map(|index| index * 7 % 50) {
            queue.add(request("busy", minute, json!({})));
            queue.add(request("signed", minute, approved.clone()));
        }
        queue.add(request("quiet", 0, json!({})));
        queue.add(request("quiet", 0, json!({})));
        assert_eq!(queue.len(), 8 + 50 + 1);
        let mut names: Vec<String> = queue.take_due(usize::MAX).iter().map(|job| job.request.name_any()).collect();
        names.retain(|name| name.starts_with("busy"));
        names.sort();
        assert_eq!(names, (42..50).map(|minute| format!("busy-{minute}")).collect::<Vec<_>>());
    }
}
