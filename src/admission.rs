//! The four steps, in order. Every route that admits a machine comes through here.

use std::sync::Arc;

use jiff::Timestamp;

use crate::authorizers::{Authorizers, Evidence};
use crate::clock::Clocks;
use crate::issuer::{Credentials, Issuer, Wanted};
use crate::ledger::{ATTEMPTS, Ledger, StoreError};
use crate::lifecycle;
use crate::limits::{ConcurrencyLimiter, Permit};
use crate::policy::{Ask, Grant, Policy};
use crate::telemetry::metrics::timed;
use crate::wire::{Reason, Refusal};

/// How many requests one machine may have in progress from one address.
const PER_MACHINE: usize = 12;

pub struct Admission {
    pub authorizers: Authorizers,
    pub policy: Policy,
    pub ledger: Arc<Ledger>,
    pub issuer: Issuer,
    pub lifecycle: lifecycle::Settings,
    pub in_progress: Arc<ConcurrencyLimiter>,
    pub clocks: Arc<Clocks>,
}

/// What is known of a request by the time it ends, however it ends.
#[derive(Default)]
pub struct AuditFields {
    pub machine: Option<String>,
    /// The proof holds, and does not by itself fail every rule.
    pub may_be_ours: bool,
    pub rule: Option<String>,
    pub node: Option<String>,
    /// What policy would have said if the shadow rules were real: `allow` and a rule, or a reason.
    pub shadow: Option<String>,
}

impl Admission {
    pub async fn admit(&self, evidence: &Evidence, fields: &mut AuditFields) -> Result<(Credentials, Grant), Refusal> {
        let request = &evidence.request;
        let wanted = Wanted::of(request)?;
        self.clocks.check()?;

        let attested = timed("proof", self.authorizers.verify(evidence)).await?;
        fields.machine = Some(attested.facts().id.clone());
        fields.may_be_ours = self.policy.screen(&attested).is_ok();
        if !fields.may_be_ours {
            attested.penalize_source(evidence.caller);
        }
        let _share = self.share_of(&attested.facts().id, evidence).await?;
        let machine = timed("cloud", self.policy.look_up(attested.clone())).await;

        let ask = Ask { source: Some(evidence.caller), credential: request.credential };
        fields.shadow = self.policy.shadow_verdict(attested, machine.as_ref().ok(), &ask).await;
        let grant = self.policy.decide(machine?, &ask, Timestamp::now())?;
        fields.rule = Some(grant.rule().to_owned());
        fields.node = grant.proposed_name().ok().map(ToString::to_string);

        for attempt in 0..ATTEMPTS {
            let offer = match timed("name", self.ledger.offer(&grant, request.join_secret.as_ref(), attempt == 0)).await
            {
                Err(refusal) if refusal.reason == Reason::NameInUse && self.frees(&grant).await? => continue,
                offer => offer?,
            };
            fields.node = Some(offer.name().to_string());
            let sealed = timed("sign", self.issuer.seal(&offer, &wanted)).await?;
            if let Some(claim) = timed("claim", self.ledger.claim(offer, &sealed.issuance())).await? {
                let credentials = timed("release", self.issuer.release(sealed, claim, &self.ledger)).await?;
                return Ok((credentials, grant));
            }
        }
        Err(StoreError::Conflict.into())
    }

    /// A copy of the proof at another address has a share of its own. At the same address, as behind a balancer, it
    /// cannot use up the few more that the holder of the join secret has.
    async fn share_of(&self, machine: &str, evidence: &Evidence) -> Result<Permit<'_>, Refusal> {
        let party = format!("{} {machine}", evidence.caller);
        let share = match (self.in_progress.take(&party, PER_MACHINE), &evidence.request.join_secret) {
            (None, Some(secret)) if self.ledger.has_secret(machine, secret).await? => {
                self.in_progress.take(&party, PER_MACHINE + 4)
            }
            (share, _) => share,
        };
        share.ok_or_else(|| {
            Refusal::new(Reason::RateLimited, "This machine has too many requests in progress. Try again.")
        })
    }

    /// Why no join could succeed now. The cloud is left out: its outage would take every replica out at once.
    pub async fn unready_part(&self) -> Option<&'static str> {
        if self.ledger.readiness().await.is_err() {
            return Some("the ledger is unavailable");
        }
        if self.clocks.check().is_err() {
            return Some("the clock is wrong");
        }
        self.issuer.authority()?.unreadiness().await
    }
}
