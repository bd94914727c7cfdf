//! The one line that each join request leaves.

use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use super::Fixed;
use super::journal::Decision;
use crate::admission::AuditFields;
use crate::limits::RateLimiter;
use crate::pki::random;
use crate::wire::{CredentialKind, Refusal};

/// Bounds the lines that anyone at all can cause, which would otherwise push the others out of a rotated log.
pub struct StrangersLines {
    budget: RateLimiter,
    unlogged: AtomicU64,
}

impl StrangersLines {
    pub fn new() -> Self {
        Self { budget: RateLimiter::new(20, 1000), unlogged: AtomicU64::new(0) }
    }

    /// If a line is to be written, how many have been left out since the one before it.
    pub fn admit(&self, is_strangers: bool) -> Option<u64> {
        if is_strangers && !self.budget.take(Instant::now()) {
            self.unlogged.fetch_add(1, Ordering::Relaxed);
            return None;
        }
        Some(self.unlogged.swap(0, Ordering::Relaxed))
    }
}

pub struct Audit {
    pub request_id: String,
    pub authorizer: Option<&'static str>,
    pub credential: Option<CredentialKind>,
    pub fields: AuditFields,
    /// Serials, or a token's ID.
    pub issued: Vec<String>,
    caller: IpAddr,
    start: Instant,
}

impl Audit {
    pub fn begin(caller: IpAddr) -> Self {
        let (fields, issued, start) = (AuditFields::default(), Vec::new(), Instant::now());
        Self { request_id: request_id(), authorizer: None, credential: None, fields, issued, caller, start }
    }

    pub fn finish(&self, refusal: Option<&Refusal>, fixed: &Fixed) {
        let outcome = outcome(refusal);
        let reason = refusal.map(|refusal| refusal.reason.as_str());
        let text = |text: Option<&String>| text.cloned().unwrap_or_default();
        fixed.journal.add(Decision {
            request_ids: vec![self.request_id.clone()],
            caller: self.caller.to_string(),
            machine: text(self.fields.machine.as_ref()),
            node: text(self.fields.node.as_ref()),
            rule: text(self.fields.rule.as_ref()),
            outcome: outcome.to_owned(),
            reason: reason.unwrap_or_default().to_owned(),
            detail: text(refusal.map(|refusal| &refusal.detail)),
            cause: text(refusal.and_then(|refusal| refusal.cause.as_ref())),
            ..Decision::default()
        });
        fixed.metrics.count_decision(self.authorizer.unwrap_or_default(), outcome, reason.unwrap_or_default());
        let Some(unlogged) = fixed.strangers_lines.admit(!self.fields.may_be_ours) else { return };
        tracing::info!(
            target: "audit",
            requestId = self.request_id,
            caller = %self.caller,
            authorizer = self.authorizer,
            credential = self.credential.map(CredentialKind::as_str),
            machine = self.fields.machine,
            rule = self.fields.rule,
            node = self.fields.node,
            outcome,
            reason,
            detail = refusal.map(|refusal| &refusal.detail),
            cause = refusal.and_then(|refusal| refusal.cause.as_ref()),
            shadow = self.fields.shadow,
            issued = Some(self.issued.join(" ")).filter(|issued| !issued.is_empty()),
            milliseconds = u64::try_from(self.start.elapsed().as_millis()).ok(),
            unlogged = (unlogged > 0).then_some(unlogged),
            "join"
        );
    }
}

pub fn outcome(refusal: Option<&Refusal>) -> &'static str {
    refusal.map_or("allow", Refusal::outcome)
}

/// Always our own: one from the caller could be made to collide with another's.
pub fn request_id() -> String {
    hex::encode(random::<8>().unwrap_or_default())
}
