//! Follows the cluster's CSRs, has each one judged and signed, and writes the verdict.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Result, bail};
use futures::StreamExt;
use kube::{Api, Client, ResourceExt};

use super::queue::{CsrQueue, Job};
use super::signing::{self, Signing};
use super::verdict::Verdict;
use super::{kubelets, other_tokens, signed, tokens};
use crate::admission::{Admission, LiveAdmission};
use crate::controller::work_queue::Attempt;
use crate::enforcement::requested_node;
use crate::kube::CallError;
use crate::kube::csr::{self, CLIENT_SIGNER, Request, SERVING_SIGNER, is_from_our_token, is_pending, write_verdict};
use crate::kube::watch::{self, Event};
use crate::telemetry::audit::AuditLog;
use crate::telemetry::metrics::METRICS;

/// How many CSRs are judged at once. It is enough for their look-ups in the cloud to be batched.
const IN_FLIGHT: usize = 128;

const PAUSE: Duration = Duration::from_secs(1);

/// How long a request may wait for the ledger or the cloud to catch up with it.
const DENIAL_DELAY: Duration = Duration::from_secs(15);

/// How long another replica's claim holds. It may have died.
const CLAIM_LIFETIME: Duration = Duration::from_secs(10);

/// How many times we try to record a renewed certificate while the one that it replaces is not on record yet.
const MOST_TRIES: u32 = 60;

/// How often a request whose node is not on record is judged again. A change to the record makes it due at once.
const PAUSE_FOR_ADOPTION: Duration = Duration::from_mins(10);

/// What an attempt has left to do.
enum Progress {
    Settled,
    Unsettled,
    AwaitsAdoption,
}

pub async fn run(client: &Client, live: &LiveAdmission, audit: &AuditLog) {
    let queue = CsrQueue::new();
    let approver = Approver { client, api: Api::all(client.clone()), audit, live, queue };
    let changes = live.borrow().ledger.changes();
    let adoptions = changes.map(|name| approver.queue.wake(&format!("system:node:{name}"))).collect::<()>();
    tokio::join!(
        approver.follow("client-csrs", CLIENT_SIGNER),
        approver.follow_serving(),
        adoptions,
        approver.queue.run(IN_FLIGHT, |job| approver.attempt(job)),
    );
}

struct Approver<'a> {
    client: &'a Client,
    api: Api<Request>,
    audit: &'a AuditLog,
    live: &'a LiveAdmission,
    queue: CsrQueue,
}

impl Approver<'_> {
    /// Lists the requests again under each new config, since one that was left alone may now be ours.
    async fn follow_serving(&self) {
        let mut live = self.live.clone();
        loop {
            live.mark_unchanged();
            tokio::select! {
                () = self.follow("serving-csrs", SERVING_SIGNER) => return,
                Ok(()) = live.changed() => {}
            }
        }
    }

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
                Event::Deleted(Ok(request))
                    if needs_us(&request) && csr::is_signed(&request) && !is_pending(&request) => {}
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
        let progress = match self.settle(&job.request, job.queued_at.elapsed()).await {
            // Another writer was first. The watch brings its version.
            Err(error) if error.downcast_ref().is_some_and(|it: &CallError| it.is_conflict() || it.is_not_found()) => {
                Progress::Settled
            }
            outcome => outcome?,
        };
        if let Progress::AwaitsAdoption = progress {
            job.awaits_adoption.store(true, Ordering::SeqCst);
            // The record may have come since the request was judged.
            let node = csr::user(&job.request).trim_start_matches("system:node:");
            let is_recorded = self.live.borrow().ledger.standing(node)?.is_some_and(|it| it.has_live_owner());
            if !is_recorded || job.tries.load(Ordering::Relaxed) >= MOST_TRIES {
                return Ok(Some(PAUSE_FOR_ADOPTION));
            }
        }
        let is_settled = matches!(progress, Progress::Settled);
        Ok((!is_settled && job.tries.fetch_add(1, Ordering::Relaxed) < MOST_TRIES).then_some(PAUSE))
    }

    /// Judges and signs the request, or records its certificate.
    async fn settle(&self, request: &Request, waited: Duration) -> Result<Progress> {
        let settled_if = |is_done: bool| if is_done { Progress::Settled } else { Progress::Unsettled };
        let admission = Arc::clone(&self.live.borrow());
        if csr::awaits_signer(request) {
            tokens::pin_if_unused(&admission.ledger, request).await?;
            return Ok(settled_if(waited >= csr::SIGNING_PATIENCE && self.sign_overdue(&admission, request).await?));
        } else if !is_pending(request) {
            return signed::record(&admission, request).await.map(settled_if);
        } else if csr::is_claimed(request) && waited < CLAIM_LIFETIME {
            return Ok(Progress::Unsettled);
        }
        let mut latest = None;
        let mut counted_as = None;
        let (kind, outcome, reason, detail) =
            match unless_observed(&admission, request, judge(&admission, request).await?, waited) {
                Verdict::NotOurs => return Ok(Progress::Settled),
                Verdict::AwaitsAdoption => return Ok(Progress::AwaitsAdoption),
                Verdict::DenyLater(..) if waited < DENIAL_DELAY => return Ok(Progress::Unsettled),
                Verdict::Deny(reason, message) | Verdict::DenyLater(reason, message) => {
                    ("Denied", "deny", reason, message)
                }
                Verdict::Approve(reason, message, approved) => {
                    let mut verdict = ("Approved", "allow", reason, message);
                    latest = Some(match signing::sign(&admission, &self.api, request, &approved).await? {
                        Signing::Done(request) | Signing::Left(request) => request,
                        Signing::Failed(request, error) => {
                            self.note_unsigned(&request, &format!("{error:#}; it is left to the controller manager"));
                            counted_as = Some("SignerFailed");
                            request
                        }
                        Signing::Refused(request, rejection) => {
                            let (reason, message) = tokens::denial(&rejection, &approved.node);
                            verdict = ("Denied", "deny", reason, message);
                            request
                        }
                    });
                    verdict
                }
            };
        write_verdict(&self.api, latest.as_deref().unwrap_or(request), kind, reason, &detail).await?;
        let signer = &request.spec.signer_name;
        tracing::info!(target: "audit", csr = request.name_any(), user = csr::user(request), signer, outcome, reason, detail, "csr");
        METRICS.count_csr_verdict(outcome, counted_as.unwrap_or(reason));
        Ok(Progress::Settled)
    }

    /// Signs an approved request that the controller manager has not, as when it has no key. Whoever approved it, we
    /// sign only what we would approve.
    async fn sign_overdue(&self, admission: &Admission, request: &Request) -> Result<bool> {
        let why = match judge(admission, request).await? {
            Verdict::Deny(..) | Verdict::DenyLater(..) => return Ok(true),
            Verdict::NotOurs | Verdict::AwaitsAdoption => "this server signs only for nodes on record".to_owned(),
            Verdict::Approve(.., approved) => match signing::sign(admission, &self.api, request, &approved).await? {
                Signing::Done(_) => {
                    tracing::info!(target: "audit", csr = request.name_any(), user = csr::user(request), outcome = "allow", reason = "Overdue", "csr");
                    return Ok(true);
                }
                Signing::Refused(..) => return Ok(true),
                Signing::Left(_) => "this server has no CA key".to_owned(),
                Signing::Failed(_, error) => format!("{error:#}"),
            },
        };
        let cause = format!("the controller manager has not signed it, and may have no signing key; {why}");
        self.note_unsigned(request, &cause);
        bail!(cause)
    }

    fn note_unsigned(&self, request: &Request, cause: &str) {
        self.audit.record_unsigned_csr(&request.name_any(), &requested_node(request).unwrap_or_default(), cause);
    }
}

async fn judge(admission: &Admission, request: &Request) -> Result<Verdict> {
    admission.clocks.check()?;
    if is_from_our_token(request) {
        tokens::judge(admission, request).await
    } else if csr::is_from_other_token(request) {
        other_tokens::judge(admission, request).await
    } else {
        kubelets::judge(admission, request).await
    }
}

/// Under `mode: observe`, notes a denial and leaves the request to others. A revoked node's is still denied, and so is one
/// made with our own token, which nobody else would approve.
fn unless_observed(admission: &Admission, request: &Request, verdict: Verdict, waited: Duration) -> Verdict {
    let (reason, message) = match &verdict {
        Verdict::Deny(reason, message) => (reason, message),
        Verdict::DenyLater(reason, message) if waited >= DENIAL_DELAY => (reason, message),
        _ => return verdict,
    };
    let observer = admission.observer.as_ref().filter(|_| *reason != "Revoked" && !is_from_our_token(request));
    let Some(observer) = observer else { return verdict };
    let node = requested_node(request).unwrap_or_else(|| csr::user(request).to_owned());
    observer.note(&node, &format!("would have a CSR denied with {reason}"), message);
    Verdict::NotOurs
}

/// Whether it awaits a verdict or a signature that may be ours, or has a client certificate that we may have to record.
fn needs_us(request: &Request) -> bool {
    let is_client = request.spec.signer_name == CLIENT_SIGNER;
    let is_ours = csr::user(request).starts_with("system:node:") || (is_client && is_from_our_token(request));
    (is_client && csr::is_signed(request))
        || (is_pending(request) && (is_ours || (is_client && csr::is_from_other_token(request))))
        || (csr::awaits_signer(request) && is_ours)
}
