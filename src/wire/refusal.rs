//! The server's answer to a request that it does not admit.

use std::fmt::Display;
use std::time::Duration;

use jiff::Timestamp;

use super::messages::{Challenge, ExpectedCsr};
use super::reason::{Outcome, Reason};
use crate::text::without_type_names;

/// Any answer but "allow".
#[derive(Clone, Debug)]
pub struct Refusal {
    pub reason: Reason,
    /// Tells the caller what to do next. It reveals no rule's values and nothing about other machines.
    pub detail: String,
    /// The underlying cause, which the admin sees in the audit line and the caller never sees.
    pub cause: Option<String>,
    pub expected: Option<Box<ExpectedCsr>>,
    pub challenge: Option<Box<Challenge>>,
    /// Whether the cloud has said that the machine is not running. Other causes of `machine-not-ready` may be faults.
    pub is_stopped: bool,
    wait: Duration,
}

impl Refusal {
    pub fn new(reason: Reason, detail: impl Into<String>) -> Self {
        Self {
            reason,
            detail: detail.into(),
            cause: None,
            expected: None,
            challenge: None,
            is_stopped: false,
            wait: Duration::from_secs(2),
        }
    }

    pub fn malformed(detail: impl Into<String>) -> Self {
        Self::new(Reason::MalformedRequest, detail)
    }

    pub fn invalid_proof(why: impl Display) -> Self {
        Self::new(Reason::InvalidProof, format!("The proof is not valid: {why}."))
    }

    /// A failure on the server's side, whose particulars are not the caller's business.
    pub fn outage(reason: Reason, cause: impl Display) -> Self {
        let what = match reason {
            Reason::CloudUnavailable => "The server cannot ask the cloud about this machine",
            Reason::ProvisionerUnavailable => "The server cannot ask the provisioner about this machine",
            Reason::PluginUnavailable => "The server's plug-in cannot check this machine at present",
            Reason::LedgerUnavailable => "The server cannot reach its ledger",
            Reason::SignerUnavailable => "The server cannot issue credentials at present",
            Reason::PolicyError => "A rule could not be evaluated for this machine",
            _ => "The server could not finish the request",
        };
        Self::new(reason, format!("{what}. Try again; its log has the cause under this request ID.")).because(cause)
    }

    pub fn not_ready(why: impl Display) -> Self {
        Self::new(Reason::MachineNotReady, format!("This machine is not ready yet: {why}. Try again."))
    }

    pub fn stopped(why: impl Display) -> Self {
        Self { is_stopped: true, ..Self::not_ready(why) }
    }

    /// A refusal for a time that disagrees with our clock. It is a retry, because the wrong clock may yet be corrected.
    pub fn clock_skew(what: impl Display, now: Timestamp) -> Self {
        Self::new(
            Reason::ClockSkew,
            format!("{what}, and the server's clock says {now:.0}. Check both clocks, and try again."),
        )
    }

    pub fn csr_mismatch(expected: ExpectedCsr) -> Self {
        let detail = format!(
            "This cluster's signer copies names from the CSRs, so they must be exact. Ask again with the subject \
             O=system:nodes, CN=system:node:{} in both, and no extension but these SANs in servingCsr: {}.",
            expected.node_name,
            expected.serving_names.join(", ")
        );
        Self { expected: Some(expected.into()), wait: Duration::ZERO, ..Self::new(Reason::CsrMismatch, detail) }
    }

    pub fn challenge(challenge: Challenge) -> Self {
        let detail =
            "This proof needs a second round. Answer the challenge, and ask again with its state as challengeState.";
        Self { challenge: Some(challenge.into()), wait: Duration::ZERO, ..Self::new(Reason::Challenge, detail) }
    }

    pub fn because(self, cause: impl Display) -> Self {
        Self { cause: Some(without_type_names(&format!("{cause:#}"))), ..self }
    }

    pub fn after(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }

    /// The outcome as the audit line spells it.
    pub fn outcome(&self) -> &'static str {
        if self.reason.outcome() == Outcome::Retry { "retry" } else { "deny" }
    }

    /// The value of `Retry-After`, if asking again can help.
    pub fn retry_after(&self) -> Option<u64> {
        (self.reason.outcome() == Outcome::Retry).then(|| self.wait.as_secs().max(1))
    }
}

impl std::error::Error for Refusal {}

/// This is for the admin, so it shows the cause.
impl Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}: {}", self.reason.as_str(), self.cause.as_ref().unwrap_or(&self.detail))
    }
}
