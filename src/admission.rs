//! The steps of a join, in order. Every credential that a join gives comes through [`Admission::admit`].

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::enforcement::ListedNames;
use crate::gates::{Gates, Grant};
use crate::history::{Recorder, Retention};
use crate::issuer::{CredentialRequest, IssuedCredentials, Issuer};
use crate::judge::lifecycle::{self, Lifecycle};
use crate::judge::{Judge, permit_for};
use crate::kube::clocks::Clocks;
use crate::ledger::{ATTEMPTS, Ledger, Offer, Rejection, StoreError};
use crate::limits::{ConcurrencyLimiter, Permit};
use crate::machine::Evidence;
use crate::pki::CaUse;
use crate::telemetry::join_trace::JoinTrace;
use crate::telemetry::metrics::timed;
use crate::telemetry::observations::Observer;
use crate::wire::{Reason, Refusal};

/// Gives the [`Admission`] of the latest good config.
pub type LiveAdmission = tokio::sync::watch::Receiver<Arc<Admission>>;

/// Everything that a join needs, as one config makes it.
pub struct Admission {
    pub judge: Judge,
    /// Set under `mode: observe`, which refuses and changes nothing for running nodes.
    pub observer: Option<Observer>,
    pub gates: Arc<Gates>,
    pub ledger: Arc<Ledger>,
    pub listed: Arc<ListedNames>,
    pub issuer: Arc<Issuer>,
    pub history: Arc<Recorder>,
    pub retention: Retention,
    pub lifecycle: lifecycle::Settings,
    pub in_progress: Arc<ConcurrencyLimiter>,
    pub clocks: Arc<Clocks>,
    /// What the latest handshake with each API server showed, by address.
    pub api_server_cas: Arc<Mutex<BTreeMap<String, CaUse>>>,
}

impl Admission {
    pub async fn admit<'r>(
        &self,
        evidence: &'r Evidence,
        wanted: &CredentialRequest<'_>,
        trace: &mut JoinTrace,
    ) -> Result<(IssuedCredentials, Grant<'r>), Refusal> {
        let (grant, _permit) = self.grant(evidence, trace).await?;
        // Find the name, sign, record, and only then release. Start again if another write came first.
        for attempt in 0..ATTEMPTS {
            // Another server hears of a relayed join before our conditional write, so a stale record will not do.
            let may_use_cache = attempt == 0 && !matches!(wanted, CredentialRequest::Relayed(_));
            let offer = self.lifecycle().find_name(&grant, may_use_cache, trace).await?;
            self.listed.check_join(offer.name(), offer.state())?;
            self.check_may_change(&offer)?;
            let sealed = timed("sign", self.issuer.prepare(&offer, wanted)).await?;
            let cas = self.issuer.cas_given(&sealed);
            if let Some(claim) = timed("claim", self.ledger.claim(offer, sealed.issuance(), cas)).await? {
                let issued = timed("release", self.issuer.release(sealed, claim, &self.ledger)).await?;
                return Ok((issued, grant));
            }
        }
        Err(StoreError::Conflict.into())
    }

    /// Makes every check of a join, but issues nothing and claims no name. A refusal for one of the `excused` reasons is
    /// returned as a value, provided that the name is not revoked.
    pub async fn check(
        &self,
        evidence: &Evidence,
        excused: &[Reason],
        trace: &mut JoinTrace,
    ) -> Result<Option<Refusal>, Refusal> {
        let (grant, _permit) = self.grant(evidence, trace).await?;
        match self.lifecycle().find_name(&grant, false, trace).await {
            Ok(offer) => self.listed.check_join(offer.name(), offer.state()).map(|()| None),
            Err(refusal) if excused.contains(&refusal.reason) => {
                let record = self.ledger.record_of(&grant.machine().facts().id)?;
                let name = record.as_ref().and_then(|record| record.name().parse().ok());
                let name = name.as_ref().map_or_else(|| grant.assessment().proposed_name(), Ok)?;
                self.listed.check_join(name, record.as_ref().map(|record| record.state())).map(|()| Some(refusal))
            }
            Err(refusal) => Err(refusal),
        }
    }

    /// Verifies the proof, looks the machine up, and applies the rules and gates. Hold the permit until the join ends.
    async fn grant<'r>(
        &self,
        evidence: &'r Evidence,
        trace: &mut JoinTrace,
    ) -> Result<(Grant<'r>, Permit<'_>), Refusal> {
        self.clocks.check()?;
        let identified = self.judge.identify(&self.ledger, evidence, trace).await?;
        let permit = permit_for(&self.in_progress, &self.ledger, &identified.facts().id, evidence).await?;
        let candidate = self.judge.decide_join(&self.ledger, identified, evidence, trace).await?;
        Ok((self.gates.check(candidate).await?, permit))
    }

    /// A server that only observes deletes no Node, so the join must wait for the admin to do that.
    fn check_may_change(&self, offer: &Offer<'_>) -> Result<(), Refusal> {
        let Some(observer) = self.observer.as_ref().filter(|_| offer.deletes_node()) else { return Ok(()) };
        let successor = &offer.grant().machine().facts().id;
        observer.note(offer.name().as_str(), "would be deleted, since a new machine has their name", successor);
        let why = "its earlier owner's Node is still there, and the server only observes";
        Err(Rejection::NodeInTheWay { why }.into_refusal(offer.name()))
    }

    pub fn lifecycle(&self) -> Lifecycle<'_> {
        Lifecycle { authorizers: &self.judge.authorizers, ledger: &self.ledger, settings: self.lifecycle }
    }
}
