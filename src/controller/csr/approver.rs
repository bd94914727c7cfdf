//! Follows the cluster's CSRs, has each one judged, and writes the verdict.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::StreamExt;
use kube::{Api, Client, ResourceExt};

use super::queue::{CsrQueue, Job};
use super::verdict::Verdict;
use super::{kubelets, other_tokens, signed, tokens};
use crate::admission::LiveAdmission;
use crate::controller::work_queue::Attempt;
use crate::kube::csr::{self, CLIENT_SIGNER, Request, SERVING_SIGNER, is_from_our_token, is_pending, write_verdict};
use crate::kube::watch::{self, Event};
use crate::ledger::Nodes;
use crate::telemetry::metrics::METRICS;

/// How many CSRs are judged at once. It is enough for their look-ups in the cloud to be batched.
const IN_FLIGHT: usize = 128;

const PAUSE: Duration = Duration::from_secs(1);

/// How long a request may wait for the ledger or the cloud to catch up with it.
const DENIAL_DELAY: Duration = Duration::from_secs(15);

/// How many times we try to record a renewed certificate while the one that it replaces is not on record yet.
const MOST_TRIES: u32 = 60;

pub async fn run(client: &Client, live: &LiveAdmission) {
    let queue = CsrQueue::new();
    let approver = Approver { client, api: Api::all(client.clone()), nodes: Nodes::new(client), live, queue };
    tokio::join!(
        approver.follow("client-csrs", CLIENT_SIGNER),
        approver.follow("serving-csrs", SERVING_SIGNER),
        approver.queue.run(IN_FLIGHT, |job| approver.attempt(job)),
    );
}

struct Approver<'a> {
    client: &'a Client,
    api: Api<Request>,
    nodes: Nodes,
    live: &'a LiveAdmission,
    queue: CsrQueue,
}

impl Approver<'_> {
    async fn follow(&self, name: &'static str, signer: &str) {
        let fields = Some(format!("spec.signerName={signer}"));
        let mut events = std::pin::pin!(watch::follow(self.client, fields, METRICS.watch_broken(name)));
        let mut last_failure = String::new();
        while let Some(event) = events.next().await {
            match event {
                Event::ListStarted | Event::ListFinished | Event::Deleted(Err(_)) => {}
                Event::Listed(Ok(request)) | Event::Changed(Ok(request)) if needs_us(&request) => {
                    self.queue.add(request);
                }
                // Keep the job of a signed request that is deleted, because its certificate must still be recorded.
                Event::Deleted(Ok(request)) if needs_us(&request) && !is_pending(&request) => {}
                Event::Listed(Ok(request)) | Event::Changed(Ok(request)) | Event::Deleted(Ok(request)) => {
                    self.queue.remove(&request);
                }
                Event::Listed(Err(object)) | Event::Changed(Err(object)) => {
                    tracing::warn!(csr = object.name, cause = object.cause, "cannot read a CSR");
                }
                Event::Broken(failure) => {
                    if failure.cause != last_failure {
                        tracing::warn!(cause = failure.cause, signer, "cannot watch CSRs, so none is approved");
                    }
                    last_failure = failure.cause;
                }
            }
        }
    }

    async fn attempt(&self, job: Arc<Job>) -> Attempt {
        let is_settled = self.settle(&job.request, job.queued_at.elapsed()).await?;
        Ok((!is_settled && job.tries.fetch_add(1, Ordering::Relaxed) < MOST_TRIES).then_some(PAUSE))
    }

    /// Judges the request, or records its certificate. Returns false if it must be tried again.
    async fn settle(&self, request: &Request, waited: Duration) -> anyhow::Result<bool> {
        let admission = Arc::clone(&self.live.borrow());
        if !is_pending(request) {
            return signed::record(&admission, request).await;
        }
        admission.clocks.check()?;
        let verdict = if is_from_our_token(request) {
            tokens::judge(&admission.ledger, &self.nodes, request).await?
        } else if csr::is_from_other_token(request) {
            other_tokens::judge(&admission, request).await?
        } else {
            kubelets::judge(&admission, request).await?
        };
        let (kind, outcome, reason, detail) = match verdict {
            Verdict::NotOurs => return Ok(true),
            Verdict::DenyLater(..) if waited < DENIAL_DELAY => return Ok(false),
            Verdict::Approve(reason, message) => ("Approved", "allow", reason, message),
            Verdict::Deny(reason, message) | Verdict::DenyLater(reason, message) => ("Denied", "deny", reason, message),
        };
        match write_verdict(&self.api, request, kind, reason, &detail).await {
            Ok(()) => {
                let signer = &request.spec.signer_name;
                tracing::info!(target: "audit", csr = request.name_any(), user = csr::user(request), signer, outcome, reason, detail, "csr");
                METRICS.count_csr_verdict(outcome, reason);
                Ok(true)
            }
            Err(error) if error.is_conflict() || error.is_not_found() => Ok(true),
            Err(error) => Err(error.into()),
        }
    }
}

/// Whether it awaits a verdict that may be ours, or has a client certificate that we may have to record.
fn needs_us(request: &Request) -> bool {
    let is_client = request.spec.signer_name == CLIENT_SIGNER;
    let is_signed = request.status.as_ref().is_some_and(|status| status.certificate.is_some());
    let is_from_node = csr::user(request).starts_with("system:node:");
    let is_from_token = is_from_our_token(request) || csr::is_from_other_token(request);
    (is_client && is_signed) || (is_pending(request) && (is_from_node || (is_client && is_from_token)))
}
