//! The steps of a join, in order. Every credential that goes on record comes through [`Admission::admit`].

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;

use crate::approvals::ApprovalCache;
use crate::authorizers::Authorizers;
use crate::deny_brake::DenyBrake;
use crate::gates::{Applicant, Gates};
use crate::issuer::{CredentialRequest, IssuedCredentials, Issuer};
use crate::kube::clocks::Clocks;
use crate::ledger::{ATTEMPTS, Ledger, NodeState, Offer, Owner, StoreError};
use crate::lifecycle::{self, Lifecycle};
use crate::limits::{ConcurrencyLimiter, Permit};
use crate::machine::{Evidence, Identified, Machine, Proved, Simulated};
use crate::policy::{Assessment, Exemptions, Grant, Judged, Judgement, Policy, RequestFacts};
use crate::telemetry::audit::AuditFields;
use crate::telemetry::metrics::timed;
use crate::telemetry::replica_status::Notice;
use crate::wire::{Fingerprint, Reason, Refusal};

/// How many requests one machine may have in progress from one address.
const PER_MACHINE: usize = 12;

/// How many more it may have if it shows its join secret.
const WITH_SECRET: usize = 4;

/// How long a join may wait for facts that only shadow rules read.
const SHADOW_TIMEOUT: Duration = Duration::from_secs(1);

/// Gives the [`Admission`] of the latest good config.
pub type LiveAdmission = tokio::sync::watch::Receiver<Arc<Admission>>;

/// Everything that decides a join, as one config makes it.
pub struct Admission {
    pub authorizers: Authorizers,
    pub policy: Policy,
    pub deny_brake: DenyBrake,
    /// What the latest review of the fleet found.
    pub review_notices: Mutex<Vec<Notice>>,
    pub approvals: ApprovalCache,
    pub gates: Gates,
    pub ledger: Arc<Ledger>,
    pub issuer: Issuer,
    pub lifecycle: lifecycle::Settings,
    pub in_progress: Arc<ConcurrencyLimiter>,
    pub clocks: Arc<Clocks>,
}

impl Admission {
    pub async fn admit<'r>(
        &self,
        evidence: &'r Evidence,
        wanted: &CredentialRequest<'_>,
        audit: &mut AuditFields,
    ) -> Result<(IssuedCredentials, Grant<'r>), Refusal> {
        let (grant, _permit) = self.grant(evidence, audit).await?;

        // Find the name, sign, record, and only then release. Start again if another write came first.
        for attempt in 0..ATTEMPTS {
            // Another server hears of a relayed join before our conditional write, so a stale record will not do.
            let may_use_cache = attempt == 0 && !matches!(wanted, CredentialRequest::Relayed(_));
            let offer = self.find_name(&grant, may_use_cache, audit).await?;
            let sealed = timed("sign", self.issuer.prepare(&offer, wanted)).await?;
            if let Some(claim) = timed("claim", self.ledger.claim(offer, sealed.issuance())).await? {
                let released = timed("release", self.issuer.release(sealed, claim, &self.ledger)).await?;
                if let Some(fingerprint) = self.fingerprint_of(grant.machine()) {
                    self.approvals.use_up(&self.ledger, &fingerprint).await;
                }
                return Ok((released, grant));
            }
        }
        Err(StoreError::Conflict.into())
    }

    /// Makes every check of a join, but issues nothing and claims no name.
    pub async fn check(&self, evidence: &Evidence, audit: &mut AuditFields) -> Result<(), Refusal> {
        let (grant, _permit) = self.grant(evidence, audit).await?;
        self.find_name(&grant, false, audit).await.map(drop)
    }

    /// The permit counts the request as in progress.
    async fn grant<'r>(
        &self,
        evidence: &'r Evidence,
        audit: &mut AuditFields,
    ) -> Result<(Grant<'r>, Permit<'_>), Refusal> {
        self.clocks.check()?;

        // The machine proves what it is. Its cloud, or the admin's approval, says the rest.
        let identified = timed("proof", self.authorizers.verify_proof(evidence)).await?;
        audit.machine = Some(identified.facts().id.clone());
        let identified = self.add_approval(identified).await?;
        let (machine, permit) = self.look_up(identified, evidence, audit).await?;

        // The rules and the gates decide.
        let waiting =
            self.fingerprint_of(&machine).map(|fingerprint| (fingerprint, machine.facts().description.clone()));
        let judged = self.policy.judge_join(machine, Timestamp::now());
        let exemptions = self.exemptions_for_join(&judged, audit).await?;
        let candidate = match (judged.decide(&exemptions), &waiting) {
            (Err(refusal), Some((fingerprint, description))) if refusal.reason == Reason::ApprovalPending => {
                return Err(self.approvals.add_waiting(&self.ledger, fingerprint, description, evidence).await);
            }
            (decided, _) => decided?,
        };
        audit.rule = Some(candidate.assessment().rule().to_owned());
        audit.node = candidate.assessment().proposed_name().ok().map(ToString::to_string);
        let passed = self.gates.check(&self.applicant(candidate.machine(), candidate.assessment()).await?).await?;
        Ok((candidate.grant(passed), permit))
    }

    /// Asks the ledger for the machine's name. If another machine has it, the cloud is asked whether that one is gone.
    async fn find_name<'g>(
        &self,
        grant: &'g Grant<'g>,
        may_use_cache: bool,
        audit: &mut AuditFields,
    ) -> Result<Offer<'g>, Refusal> {
        let mut offer = timed("name", self.ledger.offer(grant, may_use_cache)).await;
        if offer.as_ref().is_err_and(|refusal| refusal.reason == Reason::NameInUse)
            && self.lifecycle().try_to_free(grant.assessment().proposed_name()?).await?
        {
            offer = timed("name", self.ledger.offer(grant, false)).await;
        }
        offer.inspect(|offer| audit.node = Some(offer.name().to_string()))
    }

    /// What policy says of a node on record now, as for a renewal.
    pub async fn reassess(&self, name: &str, owner: &Owner) -> Result<Assessment, Refusal> {
        let judgement = self.lifecycle().rejudge(owner).await?;
        let exemptions = self.exemptions_for(name, owner, &judgement.denied_by).await?;
        judgement.except(&exemptions)
    }

    pub fn lifecycle(&self) -> Lifecycle<'_> {
        Lifecycle {
            authorizers: &self.authorizers,
            policy: &self.policy,
            gates: &self.gates,
            ledger: &self.ledger,
            settings: self.lifecycle,
        }
    }

    /// Why no join could succeed now, if that is so. The cloud is left out, because its outage would make every
    /// replica unready at once.
    pub async fn not_ready_reason(&self) -> Option<&'static str> {
        if self.ledger.readiness().await.is_err() {
            return Some("the ledger is unavailable");
        }
        if self.clocks.check().is_err() {
            return Some("the clock is wrong");
        }
        self.issuer.authority()?.not_ready_reason().await
    }

    async fn add_approval<'a, How>(&self, machine: Identified<'a, How>) -> Result<Identified<'a, How>, Refusal> {
        if machine.authorizer().schema.approval_unless.is_none() {
            return Ok(machine);
        }
        let approval = self.approvals.find(&self.ledger, &machine.facts().id, self.policy.needs_approvals()).await?;
        Ok(machine.approved(approval))
    }

    /// The machine's key in the approval list, if it could be there.
    fn fingerprint_of<How>(&self, machine: &Machine<How>) -> Option<Fingerprint> {
        let may_be_listed = machine.schema().approval_unless.is_some() && self.policy.needs_approvals();
        machine.facts().id.parse().ok().filter(|_| may_be_listed)
    }

    /// Asks the cloud for the facts that the rules read, unless the proof alone rules the machine out.
    async fn look_up<'r>(
        &self,
        identified: Identified<'_, Proved<'r>>,
        evidence: &Evidence,
        audit: &mut AuditFields,
    ) -> Result<(Machine<Proved<'r>>, Permit<'_>), Refusal> {
        audit.names = identified.facts().names.values().cloned().collect();
        let keys = self.policy.screen(&identified);
        audit.may_be_ours = keys.is_ok();
        if keys.is_err() {
            identified.authorizer().verifier.penalize_source(evidence.caller);
        }
        let permit = self.permit_for(&identified.facts().id, evidence).await?;
        let for_shadows = self.policy.has_shadows_for(identified.authorizer().name).then(|| identified.simulated());
        let machine = timed("cloud", async {
            Ok::<_, Refusal>(self.gates.add_vouchers(identified.look_up(&keys?).await?).await)
        })
        .await;
        if let Ok(machine) = &machine {
            audit.names = machine.facts().names.values().cloned().collect();
        }
        if let Some(identified) = for_shadows {
            audit.shadow = self.shadow_verdict(identified, machine.as_ref().ok(), &RequestFacts::of(evidence)).await;
        }
        Ok((machine?, permit))
    }

    /// A node that shows its join secret is renewing, and gets the same protection as a kubelet's own renewal does.
    async fn exemptions_for_join(&self, judged: &Judged<'_>, audit: &mut AuditFields) -> Result<Exemptions, Refusal> {
        let machine = judged.machine();
        if !self.policy.has_choice(machine.authorizer()) {
            return Ok(Exemptions::default());
        }
        let Judgement { denied_by, undecided, .. } = judged.judgement();
        let mut exemptions = Exemptions::default();
        if let Some(secret) = machine.evidence().request.join_secret.as_ref()
            && (!denied_by.is_empty() || undecided.is_some())
            && let Some(record) = self.ledger.with_secret(&machine.facts().id, secret).await?
            && let Some(owner) = record.state().active_owner()
        {
            exemptions = self.exemptions_for(record.name(), owner, denied_by).await?;
        }
        audit.rule = denied_by.iter().find(|rule| !exemptions.suspended.contains(rule)).cloned();
        Ok(exemptions)
    }

    /// No deny rule applies to the control plane. For another node, the brake decides once it has seen the whole fleet.
    async fn exemptions_for(&self, name: &str, owner: &Owner, denied_by: &[String]) -> Result<Exemptions, Refusal> {
        let own_rule = Some(owner.details().rule.clone());
        if !denied_by.is_empty() && self.ledger.node_state(name).await? == NodeState::ControlPlane {
            tracing::warn!(node = name, "a deny rule matches a control-plane node, which goes on renewing");
            return Ok(Exemptions { suspended: denied_by.to_vec(), own_rule });
        }
        let suspended = self.deny_brake.count(name, denied_by);
        if suspended != denied_by && !self.deny_brake.has_seen_fleet() {
            return Err(Refusal::not_ready("the server is still counting the nodes that a deny rule matches"));
        }
        Ok(Exemptions { suspended, own_rule })
    }

    async fn applicant<'a>(
        &self,
        machine: &'a Machine<Proved<'a>>,
        assessment: &Assessment,
    ) -> Result<Applicant<'a>, Refusal> {
        let vouched_by = assessment.vouched_by();
        let is_on_record = vouched_by.is_some() && self.ledger.name_of(&machine.facts().id).await?.is_some();
        Ok(Applicant { machine, vouched_by, is_on_record })
    }

    /// Limits the requests that one machine has in progress from one address. Behind a balancer, someone with a copy
    /// of the proof shares that address, so a few permits are kept for the holder of the join secret.
    async fn permit_for(&self, machine: &str, evidence: &Evidence) -> Result<Permit<'_>, Refusal> {
        let key = format!("{} {machine}", evidence.caller);
        let permit = match (self.in_progress.take(&key, PER_MACHINE), &evidence.request.join_secret) {
            (None, Some(secret)) if self.ledger.with_secret(machine, secret).await?.is_some() => {
                self.in_progress.take(&key, PER_MACHINE + WITH_SECRET)
            }
            (permit, _) => permit,
        };
        permit.ok_or_else(|| {
            Refusal::new(Reason::RateLimited, "This machine has too many requests in progress. Try again.")
        })
    }

    /// What policy would say if the shadow rules were real. `known` is used if it has every fact that they read.
    async fn shadow_verdict(
        &self,
        identified: Identified<'_, Simulated>,
        known: Option<&Machine<Proved<'_>>>,
        request: &RequestFacts,
    ) -> Option<String> {
        let policy = self.policy.with_shadows()?;
        let assess = async {
            let keys = policy.screen(&identified)?;
            let assessment = match known.filter(|machine| keys.iter().all(|key| machine.facts().has(key))) {
                Some(machine) => policy.assess(machine, request, Timestamp::now()),
                None => {
                    let machine = self.gates.add_vouchers(identified.look_up(&keys).await?).await;
                    policy.assess(&machine, request, Timestamp::now())
                }
            }?;
            assessment.check_join(request)?;
            assessment.check_vouched().map(|()| assessment)
        };
        Some(match tokio::time::timeout(SHADOW_TIMEOUT, assess).await {
            Ok(Ok(assessment)) => format!("allow {}", assessment.rule()),
            Ok(Err(refusal)) => refusal.to_string(),
            Err(_) => "unknown: the cloud was slow".to_owned(),
        })
    }
}
