//! Follows the cluster's CSRs, hands each to its judge, and writes the verdict.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
pub use k8s_openapi::api::certificates::v1::CertificateSigningRequest as Request;
use kube::{Api, Client, ResourceExt};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::csr_queue::{CsrQueue, Job};
use super::{LiveAdmission, kubelets, tokens};
use crate::issuer::{CLIENT_SIGNER, Csr, SERVING_SIGNER, TOKEN_GROUP, decide};
use crate::kube::watch::{self, Event};
use crate::ledger::Nodes;
use crate::telemetry::metrics::{CSR_BACKLOG, CSR_VERDICTS};
use crate::wire::NodeName;

/// Enough for look-ups in the cloud to be batched.
const IN_FLIGHT: usize = 128;

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// How long a request may wait for the ledger or the cloud to catch up with it.
const BENEFIT_OF_DOUBT: Duration = Duration::from_secs(15);

/// How often a certificate is offered to a record that lacks its parent.
const MOST_TRIES: u32 = 60;

/// Each has the condition's reason and message.
pub enum Verdict {
    Approve(&'static str, String),
    Deny(&'static str, String),
    /// A denial that a record which lags could be the cause of, so it waits a little.
    Doubt(&'static str, String),
    NotOurs,
}

impl Verdict {
    pub fn too_many() -> Self {
        Self::deny("TooManyCertificates", "The node has too many live certificates.")
    }

    pub fn deny(reason: &'static str, message: impl Into<String>) -> Self {
        Self::Deny(reason, message.into())
    }
}

/// The request for a kubelet's client certificate, and the node that it is for.
pub fn read_client_csr(request: &Request) -> Result<(Csr, NodeName), Verdict> {
    let csr = read_csr(request, "client auth")?;
    let node = csr.kubelet_client().and_then(|node| node.parse().ok());
    let exact = "The request must be for O=system:nodes, CN=system:node:NAME, with nothing more.";
    Ok((csr, node.ok_or_else(|| Verdict::deny("NotAKubeletRequest", exact))?))
}

pub fn read_csr(request: &Request, usage: &str) -> Result<Csr, Verdict> {
    let mut usages = request.spec.usages.iter().flatten().map(String::as_str);
    if !usages.all(|asked| [usage, "digital signature", "key encipherment"].contains(&asked)) {
        return Err(Verdict::deny(
            "NotAKubeletRequest",
            "The request asks for usages that a kubelet's certificate does not have.",
        ));
    }
    Csr::parse(&request.spec.request.0)
        .map_err(|why| Verdict::deny("NotAKubeletRequest", format!("The request is refused: {why}.")))
}

pub async fn run(client: &Client, live: &LiveAdmission) {
    let approver = Approver {
        client,
        api: Api::all(client.clone()),
        nodes: Nodes::new(client),
        live,
        queue: Mutex::default(),
        news: Notify::new(),
    };
    let clients = approver.follow("client-csrs", CLIENT_SIGNER);
    tokio::join!(clients, approver.follow("serving-csrs", SERVING_SIGNER), approver.work());
}

struct Approver<'a> {
    client: &'a Client,
    api: Api<Request>,
    nodes: Nodes,
    live: &'a LiveAdmission,
    queue: Mutex<CsrQueue>,
    news: Notify,
}

impl Approver<'_> {
    async fn follow(&self, name: &'static str, signer: &str) {
        let mut events = std::pin::pin!(watch::follow(self.client, name, Some(format!("spec.signerName={signer}"))));
        let mut last_failure = String::new();
        while let Some(event) = events.next().await {
            match event {
                Event::ListStarted | Event::ListFinished | Event::Deleted(Err(_)) => {}
                Event::Listed(Ok(request)) | Event::Changed(Ok(request)) if needs_us(&request) => {
                    self.queue().add(request);
                    self.news.notify_one();
                }
                // A signed request that is deleted at once still has a certificate to record.
                Event::Deleted(Ok(request)) if needs_us(&request) && !is_pending(&request) => {}
                Event::Listed(Ok(request)) | Event::Changed(Ok(request)) | Event::Deleted(Ok(request)) => {
                    self.queue().remove(&request);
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

    async fn work(&self) {
        let mut running = FuturesUnordered::new();
        loop {
            let due = self.queue().take_due(IN_FLIGHT.saturating_sub(running.len()));
            running.extend(due.into_iter().map(|job| self.attempt(job)));
            CSR_BACKLOG.set(i64::try_from(self.queue().len() + running.len()).unwrap_or(i64::MAX));
            tokio::select! {
                Some(()) = running.next() => {}
                () = self.news.notified() => {}
                () = tokio::time::sleep(SHORTEST_PAUSE) => {}
            }
        }
    }

    async fn attempt(&self, job: Job) {
        let name = job.request.name_any();
        let pause = match self.settle(&job.request, job.queued_at.elapsed()).await {
            Ok(true) => return,
            Ok(false) if job.tries >= MOST_TRIES => return,
            Ok(false) => SHORTEST_PAUSE,
            Err(error) => {
                tracing::warn!(csr = name, cause = format!("{error:#}"), "cannot decide on a CSR yet");
                (job.pause * 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
            }
        };
        // The cluster deletes a CSR within a day, and the watch may have said so while this ran.
        if job.queued_at.elapsed() < Duration::from_hours(25) {
            self.queue().add_again(Job {
                due: Instant::now() + pause,
                pause,
                tries: job.tries.saturating_add(1),
                ..job
            });
        }
    }

    /// Returns whether the request is done with.
    async fn settle(&self, request: &Request, waited: Duration) -> anyhow::Result<bool> {
        let admission = Arc::clone(&self.live.borrow());
        if !is_pending(request) {
            return kubelets::record_certificate(&admission, request).await;
        }
        admission.clocks.check().map_err(|refusal| anyhow::anyhow!("{refusal}"))?;
        let verdict = if is_from_token(request) {
            tokens::judge(&admission.ledger, &self.nodes, request).await?
        } else {
            kubelets::judge(&admission, request).await?
        };
        let (kind, outcome, reason, detail) = match verdict {
            Verdict::NotOurs => return Ok(true),
            Verdict::Doubt(..) if waited < BENEFIT_OF_DOUBT => return Ok(false),
            Verdict::Approve(reason, message) => ("Approved", "allow", reason, message),
            Verdict::Deny(reason, message) | Verdict::Doubt(reason, message) => ("Denied", "deny", reason, message),
        };
        match decide(&self.api, request, kind, reason, &detail).await {
            Ok(()) => {
                let (csr, user, signer) = (request.name_any(), &request.spec.username, &request.spec.signer_name);
                tracing::info!(target: "audit", csr, user, signer, outcome, reason, detail, "csr");
                CSR_VERDICTS.get_or_create(&[("outcome", outcome), ("reason", reason)]).inc();
                Ok(true)
            }
            Err(error) if error.is_conflict() || error.is_not_found() => Ok(true),
            Err(error) => Err(error.into()),
        }
    }

    fn queue(&self) -> MutexGuard<'_, CsrQueue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Whether it awaits a verdict that may be ours, or has a client certificate that we may have to record.
fn needs_us(request: &Request) -> bool {
    let is_client = request.spec.signer_name == CLIENT_SIGNER;
    let is_signed = request.status.as_ref().is_some_and(|status| status.certificate.is_some());
    let is_from_node = request.spec.username.as_deref().is_some_and(|user| user.starts_with("system:node:"));
    (is_client && is_signed) || (is_pending(request) && (is_from_node || (is_client && is_from_token(request))))
}

fn is_from_token(request: &Request) -> bool {
    request.spec.groups.iter().flatten().any(|group| group == TOKEN_GROUP)
}

/// Whether it was filed with a bootstrap token that we did not issue, such as kubeadm's.
pub fn is_from_other_token(request: &Request) -> bool {
    request.spec.username.as_deref().is_some_and(|user| user.starts_with("system:bootstrap:"))
        && !is_from_token(request)
}

pub fn is_pending(request: &Request) -> bool {
    let conditions = request.status.as_ref().and_then(|status| status.conditions.as_deref()).unwrap_or_default();
    !conditions.iter().any(|condition| matches!(condition.type_.as_str(), "Approved" | "Denied" | "Failed"))
}
