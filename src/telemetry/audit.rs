//! Writes the audit line of each request, and adds its outcome to the decision log and the metrics.

use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use super::decision_log::{KUBELET_FAILED, LogEntry, REQUEST_DENIED, RecentDecisions};
use super::join_trace::JoinTrace;
use super::metrics::METRICS;
use crate::limits::RateLimiter;
use crate::pki::random;
use crate::text::{printable, without_type_names};
use crate::wire::{CredentialKind, NodeName, Reason, Refusal};

/// What the protocol knows of a request by the time it ends. Only the audit log reads it.
pub struct AuditFields {
    pub request_id: String,
    caller: IpAddr,
    start: Instant,
    pub authorizer: Option<&'static str>,
    pub credential: Option<CredentialKind>,
    /// The certificates' serials, or a token's ID.
    pub issued: Vec<String>,
    /// What an allowed request got, if that was not a credential.
    pub note: Option<&'static str>,
    /// The refusal that a protocol's shadow mode did not act on. It is audited as if it had been sent.
    pub waived: Option<Refusal>,
}

pub struct AuditLog {
    pub decisions: RecentDecisions,
    /// Limits the lines that strangers cause, which would otherwise push the others out of a rotated log.
    strangers: RateLimiter,
    /// How many lines have been left out since the last one that was written.
    unlogged: AtomicU64,
    protocol_warnings: RateLimiter,
    /// Limit the webhooks' refusals in the decision log and in the audit log. A node can cause any number of them.
    denial_entries: RateLimiter,
    denial_lines: RateLimiter,
    failure_reports: RateLimiter,
}

impl AuditFields {
    pub fn begin(caller: IpAddr) -> Self {
        Self {
            request_id: request_id(),
            caller,
            start: Instant::now(),
            authorizer: None,
            credential: None,
            issued: Vec::new(),
            note: None,
            waived: None,
        }
    }
}

impl AuditLog {
    pub fn new() -> Self {
        Self {
            decisions: RecentDecisions::new(),
            strangers: RateLimiter::new(20, 1000),
            unlogged: AtomicU64::new(0),
            protocol_warnings: RateLimiter::new(1, 1),
            denial_entries: RateLimiter::new(20, 200),
            denial_lines: RateLimiter::new(1, 100),
            failure_reports: RateLimiter::new(2, 200),
        }
    }

    pub fn record_join(&self, fields: &AuditFields, trace: &JoinTrace, refusal: Option<&Refusal>) {
        // A challenge is only the first half of a join, and decides nothing.
        if refusal.is_some_and(|refusal| refusal.reason == Reason::Challenge) {
            tracing::debug!(requestId = fields.request_id, caller = %fields.caller, "sent a challenge");
            return;
        }
        let refusal = refusal.or(fields.waived.as_ref());
        let outcome = refusal.map_or("allow", Refusal::outcome);
        let reason = refusal.map(|refusal| refusal.reason.as_str());
        let detail = refusal.map(|refusal| refusal.detail.as_str()).or(fields.note);
        let cause = refusal.and_then(|refusal| refusal.cause.as_ref());
        self.decisions.add(LogEntry {
            request_ids: vec![fields.request_id.clone()],
            caller: fields.caller.to_string(),
            machine: trace.machine.clone().unwrap_or_default(),
            node: trace.node.clone().unwrap_or_default(),
            names: trace
                .names
                .iter()
                .filter(|_| trace.node.is_none())
                .filter_map(|name| NodeName::in_any_case(name).ok())
                .map(|name| name.to_string())
                .collect(),
            rule: trace.rule.clone().unwrap_or_default(),
            outcome: outcome.to_owned(),
            reason: reason.unwrap_or_default().to_owned(),
            detail: detail.unwrap_or_default().to_owned(),
            cause: cause.cloned().unwrap_or_default(),
            is_check_only: refusal.is_none() && fields.note.is_some(),
            ..LogEntry::default()
        });
        METRICS.count_decision(fields.authorizer.unwrap_or_default(), outcome, reason.unwrap_or_default());
        if !trace.may_be_ours && self.skips_strangers_line() {
            return;
        }
        tracing::info!(
            target: "audit",
            requestId = fields.request_id,
            caller = %fields.caller,
            authorizer = fields.authorizer,
            credential = fields.credential.map(CredentialKind::as_str),
            machine = trace.machine,
            rule = trace.rule,
            approvedBy = trace.approved_by,
            node = trace.node,
            outcome,
            reason,
            detail,
            cause,
            shadow = trace.shadow,
            issued = Some(fields.issued.join(" ")).filter(|issued| !issued.is_empty()),
            milliseconds = u64::try_from(fields.start.elapsed().as_millis()).ok(),
            unlogged = self.take_unlogged(),
            "join"
        );
    }

    /// `node` is absent if the caller showed no valid kubelet certificate.
    pub fn record_bind(&self, request_id: &str, caller: IpAddr, node: Option<&NodeName>, refusal: Option<&Refusal>) {
        if node.is_none() && self.skips_strangers_line() {
            return;
        }
        tracing::info!(
            target: "audit",
            requestId = request_id,
            %caller,
            node = node.map(NodeName::as_str),
            outcome = refusal.map_or("allow", Refusal::outcome),
            reason = refusal.map(|refusal| refusal.reason.as_str()),
            detail = refusal.map(|refusal| &refusal.detail),
            unlogged = self.take_unlogged(),
            "bind"
        );
    }

    /// Notes that a webhook has refused a node's request to an API server. `request` is its verb and resource.
    pub fn record_denied_request(&self, webhook: &'static str, node: &str, request: &str, why: &'static str) {
        let now = Instant::now();
        if !self.denial_entries.take(now) {
            self.unlogged.fetch_add(1, Ordering::Relaxed);
            return;
        }
        let (node, request) = (printable(node), printable(request));
        if self.denial_lines.take(now) {
            tracing::info!(target: "audit", node, webhook, request, outcome = "deny", detail = why, unlogged = self.take_unlogged(), "request");
        } else {
            self.unlogged.fetch_add(1, Ordering::Relaxed);
        }
        self.decisions.add(LogEntry {
            caller: format!("system:node:{node}"),
            node,
            outcome: "deny".to_owned(),
            reason: REQUEST_DENIED.to_owned(),
            detail: format!("The API server refused its request, because {why}."),
            cause: format!("the {webhook} webhook, on {request}"),
            ..LogEntry::default()
        });
    }

    /// Lets `why` explain a node whose CSR is approved, but could not be signed.
    pub fn record_unsigned_csr(&self, csr: &str, node: &str, cause: &str) {
        if !self.denial_entries.take(Instant::now()) {
            return;
        }
        let node = printable(node);
        tracing::warn!(csr, node, cause, "cannot sign a CSR");
        self.decisions.add(LogEntry {
            caller: format!("system:node:{node}"),
            node,
            outcome: "retry".to_owned(),
            reason: Reason::SignerUnavailable.as_str().to_owned(),
            detail: "Its CSR is approved, but this server could not sign it.".to_owned(),
            cause: cause.to_owned(),
            ..LogEntry::default()
        });
    }

    /// Lets `why` explain a machine that has joined, and whose kubelet does not run. `cause` is the machine's own text.
    pub fn record_kubelet_failure(&self, caller: IpAddr, node: &NodeName, machine: &str, cause: &str) {
        METRICS.kubelet_failures.inc();
        if !self.failure_reports.take(Instant::now()) {
            return;
        }
        let cause = printable(cause);
        tracing::warn!(node = node.as_str(), machine, cause, "a machine has joined, but its kubelet does not run");
        self.decisions.add(LogEntry {
            caller: caller.to_string(),
            machine: machine.to_owned(),
            node: node.to_string(),
            outcome: "retry".to_owned(),
            reason: KUBELET_FAILED.to_owned(),
            detail: "It has joined, but reports that its kubelet does not run.".to_owned(),
            cause,
            ..LogEntry::default()
        });
    }

    /// Lets `why` explain a machine that never got as far as a request.
    pub fn record_failed_handshake(&self, caller: IpAddr, cause: &str, is_not_tls: bool) {
        let cause = &without_type_names(cause);
        // Scanners and health checks fail handshakes all day, but another protocol means that a balancer is set up wrongly.
        if is_not_tls && self.protocol_warnings.take(Instant::now()) {
            tracing::warn!(%caller, cause, "a connection was not TLS");
        } else {
            tracing::debug!(%caller, cause, "a TLS handshake failed");
        }
        self.decisions.add(LogEntry {
            caller: caller.to_string(),
            outcome: "retry".to_owned(),
            reason: "tls-handshake".to_owned(),
            detail: "The TLS handshake failed. Check the node's CA and clock, and the name that it calls.".to_owned(),
            cause: cause.to_owned(),
            ..LogEntry::default()
        });
    }

    fn skips_strangers_line(&self) -> bool {
        let is_over_limit = !self.strangers.take(Instant::now());
        self.unlogged.fetch_add(is_over_limit.into(), Ordering::Relaxed);
        is_over_limit
    }

    fn take_unlogged(&self) -> Option<u64> {
        Some(self.unlogged.swap(0, Ordering::Relaxed)).filter(|count| *count > 0)
    }
}

/// Makes an ID for a request. We never take one from the caller, who could make it collide with another's.
pub fn request_id() -> String {
    hex::encode(random::<8>().unwrap_or_default())
}
