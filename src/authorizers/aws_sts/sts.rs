//! Sends a signed GetCallerIdentity call to STS, and reads who signed it.

use std::net::IpAddr;
use std::time::Instant;

use anyhow::{Context, ensure};
use jiff::Timestamp;
use reqwest::{Client, StatusCode, Url};
use roxmltree::{Document, Node};
use tokio::sync::Semaphore;

use super::call::Call;
use crate::authorizers::aws::instance::InstanceId;
use crate::cloud::{aws, http};
use crate::limits::BadProofBudget;
use crate::machine::Facts;
use crate::text::quoted;
use crate::wire::{Reason, Refusal};

/// Limits concurrent calls to STS. Anyone can make us call it, since only STS can recognise a forgery.
const CALLS_IN_FLIGHT: usize = 32;

const LARGEST_REPLY: usize = 64 << 10;

pub struct Sts {
    client: Client,
    endpoint: Option<Url>,
    dual_stack: bool,
    slots: Semaphore,
    budget: BadProofBudget,
}

impl Sts {
    pub fn from_environment() -> anyhow::Result<Self> {
        let endpoint =
            aws::endpoint("STS").map(|url| url.parse()).transpose().context("AWS_ENDPOINT_URL_STS is not a URL")?;
        ensure!(
            endpoint.as_ref().is_none_or(http::is_trustworthy),
            "AWS_ENDPOINT_URL_STS must be https://, or on loopback"
        );
        let is_on = |variable| std::env::var(variable).is_ok_and(|value| value.eq_ignore_ascii_case("true"));
        if is_on("AWS_USE_FIPS_ENDPOINT") {
            tracing::warn!(
                "aws-sts does not follow AWS_USE_FIPS_ENDPOINT, since nodes sign for STS's usual host; the authorizer \
                 aws makes no such call"
            );
        }
        Ok(Self {
            client: http::client().build()?,
            endpoint,
            dual_stack: is_on("AWS_USE_DUALSTACK_ENDPOINT"),
            slots: Semaphore::new(CALLS_IN_FLIGHT),
            budget: BadProofBudget::new(),
        })
    }

    pub async fn verify(&self, call: &Call, binding: &str, caller: IpAddr) -> Result<Facts, Refusal> {
        let request = call.to_request(&self.client, self.endpoint.as_ref(), self.dual_stack, binding)?;
        let _slot = self.slots.acquire().await.map_err(unavailable)?;
        self.budget.check(caller)?;
        let (status, body) = http::call("sts", request, LARGEST_REPLY).await.map_err(unavailable)?;
        if status.is_client_error() {
            self.penalize_source(caller);
        }
        let reply = Document::parse(&body).map_err(|_| unavailable(format!("HTTP {status}, and no XML")))?;
        if status != StatusCode::OK {
            return Err(refusal(status, reply.root()));
        }
        let field = |name: &str| only(reply.root(), &["GetCallerIdentityResponse", "GetCallerIdentityResult", name]);
        let (arn, account) =
            field("Arn").zip(field("Account")).ok_or_else(|| unavailable("the reply is not one identity"))?;
        let proof = call.proof();
        let partition = proof.endpoints().0;
        let session = arn
            .strip_prefix(&format!("arn:{partition}:sts::{account}:assumed-role/"))
            .and_then(|rest| rest.split_once('/'));
        let signer =
            session.and_then(|(role, session)| Some((role, InstanceId::new(account, &proof.region, session)?)));
        let Some((role, id)) = signer else {
            self.penalize_source(caller);
            return Err(Refusal::invalid_proof("its credentials are not an EC2 instance's").because(quoted(arn)));
        };
        let mut facts = id.facts();
        facts.set("role", [role]);
        Ok(facts)
    }

    pub fn penalize_source(&self, caller: IpAddr) {
        self.budget.penalize_source(caller, Instant::now());
    }
}

/// Turns an error from STS into a refusal. Only the code is kept, because STS's message can repeat the whole request,
/// token included.
pub fn refusal(status: StatusCode, reply: Node<'_, '_>) -> Refusal {
    let field = |name: &str| {
        reply.descendants().find(|node| node.tag_name().name() == name).and_then(|node| node.text()).unwrap_or_default()
    };
    let code = field("Code");
    let message = field("Message");
    let is_about_time = message.starts_with("Signature expired") || message.starts_with("Signature not yet current");
    let cause = format!("HTTP {status}, {}", quoted(code));
    match code {
        _ if is_about_time || matches!(code, "ExpiredToken" | "RequestExpired") => {
            Refusal::clock_skew("STS finds the call or its credentials out of date", Timestamp::now()).because(cause)
        }
        // Only a mismatch is a denial. An endpoint for the wrong region is our fault, and an unknown key may just be
        // new.
        "SignatureDoesNotMatch" if status.is_client_error() && !message.starts_with("Credential should be scoped") => {
            Refusal::invalid_proof("STS does not accept its signature for this request and this cluster").because(cause)
        }
        _ => unavailable(cause),
    }
}

/// Returns the text at a path, provided that each element on the path is the only one of its name under its parent.
pub fn only<'a>(mut node: Node<'a, '_>, path: &[&str]) -> Option<&'a str> {
    for name in path {
        let mut found = node.children().filter(|child| child.tag_name().name() == *name);
        node = found.next().filter(|_| found.next().is_none())?;
    }
    node.text().filter(|_| node.children().count() == 1)
}

fn unavailable(cause: impl std::fmt::Display) -> Refusal {
    Refusal::outage(Reason::CloudUnavailable, format_args!("sts:GetCallerIdentity: {cause:#}"))
}
