//! Takes a machine that has just proved itself to a decision, with its approval and its shadow verdict.

use std::collections::HashSet;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;

use super::gather::{Applicant, Judge, Subject};
use crate::decision::{Brake, Candidate, NameSource, Purpose, decide};
use crate::ledger::{Ledger, NodeJoin};
use crate::machine::{Evidence, Facts, IdentifiedMachine, Machine, Proved, Simulated};
use crate::policy::RequestFacts;
use crate::telemetry::join_trace::JoinTrace;
use crate::telemetry::metrics::timed;
use crate::wire::{Fingerprint, Reason, Refusal};

/// How long a join may wait for facts that only shadow rules read.
const SHADOW_TIMEOUT: Duration = Duration::from_secs(1);

impl Judge {
    /// Verifies the proof, and adds the admin's approval if there is one.
    pub async fn identify<'r>(
        &self,
        ledger: &Ledger,
        evidence: &'r Evidence,
        trace: &mut JoinTrace,
    ) -> Result<IdentifiedMachine<'_, Proved<'r>>, Refusal> {
        let mut identified = timed("proof", self.authorizers.verify_proof(evidence)).await?;
        note(trace, identified.facts());
        let approval = self.waiting.find_approval(ledger, identified.facts(), self.policy.needs_approvals()).await;
        // A machine that has been excluded is no stranger, and its refusal is always audited.
        trace.may_be_ours = approval.is_err();
        if let Some(approval) = approval? {
            trace.approved_by = Some(approval.by.clone());
            identified = identified.approved(Some(approval));
            note(trace, identified.facts());
        }
        let authorizer = identified.authorizer().name;
        trace.may_be_ours = self.policy.admits_joins_by(authorizer) && self.policy.screen(&identified).is_ok();
        if !trace.may_be_ours {
            identified.authorizer().verifier.penalize_source(evidence.caller);
        }
        Ok(identified)
    }

    /// Looks the machine up and decides. A machine that lacks only an approval is put on the waiting list.
    pub async fn decide_join<'r>(
        &self,
        ledger: &Ledger,
        identified: IdentifiedMachine<'_, Proved<'r>>,
        evidence: &Evidence,
        trace: &mut JoinTrace,
    ) -> Result<Candidate<'r>, Refusal> {
        // A failure of the ledger is returned only after the look-up, so that the trace has the machine's names.
        let record = ledger.record_of(&identified.facts().id);
        let own_record = record.as_ref().ok().and_then(Option::as_deref);
        let for_shadows = self.policy.has_shadows_for(identified.authorizer().name).then(|| identified.simulated());
        let applicant = applicant(Subject::IdentifiedMachine(identified), evidence, own_record);
        let inputs = timed("cloud", self.gather(ledger, applicant, Purpose::Join)).await;
        let machine = inputs.as_ref().ok().and_then(|inputs| inputs.machine.as_ref().ok());
        machine.inspect(|machine| note(trace, machine.facts()));
        if let Some(identified) = for_shadows {
            trace.shadow = Box::pin(self.shadow_verdict(ledger, identified, machine, evidence, own_record)).await;
        }
        let waiting = machine.and_then(|it| Some((self.fingerprint_of(it)?, it.facts().description.clone())));
        let inputs = inputs?;
        record?;

        let (rule, candidate) = Candidate::decide(&self.policy, inputs, Timestamp::now());
        trace.rule = rule;
        match (candidate, waiting) {
            (Err(refusal), Some((fingerprint, description))) if refusal.reason == Reason::ApprovalPending => {
                Err(self.waiting.add(ledger, &fingerprint, &description, evidence).await)
            }
            (candidate, _) => {
                candidate.inspect(|it| trace.node = it.assessment().proposed_name().ok().map(ToString::to_string))
            }
        }
    }

    /// The machine's key in the list of waiting machines, if it could be there.
    fn fingerprint_of<How>(&self, machine: &Machine<How>) -> Option<Fingerprint> {
        let may_be_listed = machine.schema().approval_unless.is_some() && self.policy.needs_approvals();
        Fingerprint::of_machine(&machine.facts().id).filter(|_| may_be_listed)
    }

    /// What the join would get if the shadow rules were real. `known` is used if it has every fact that they read.
    async fn shadow_verdict(
        &self,
        ledger: &Ledger,
        identified: IdentifiedMachine<'_, Simulated>,
        known: Option<&Machine<Proved<'_>>>,
        evidence: &Evidence,
        record: Option<&NodeJoin>,
    ) -> Option<String> {
        let policy = self.policy.with_shadows()?;
        let has_facts = |machine: &&Machine<Proved<'_>>| {
            policy.screen(&identified).is_ok_and(|keys| keys.iter().all(|key| machine.facts().has(key)))
        };
        let subject = match known.filter(has_facts) {
            Some(machine) => Subject::Known(machine.simulated()),
            None => Subject::IdentifiedMachine(identified),
        };
        let name = record.and_then(|record| record.name().parse().ok()).map_or(NameSource::Rule, NameSource::Fixed);
        let applicant = Applicant { name, ..applicant(subject, evidence, record) };
        // A brake of its own keeps the shadow rules out of the real counts.
        let brake = Mutex::new(Brake::default());
        brake.lock().start(HashSet::new());
        let gather = self.gather_under(policy, &brake, ledger, applicant, Purpose::Join);
        let Ok(inputs) = tokio::time::timeout(SHADOW_TIMEOUT, gather).await else {
            return Some("unknown: the cloud was slow".to_owned());
        };
        let decided =
            inputs.and_then(|inputs| decide(policy, &inputs, Purpose::Join, Timestamp::now()).into_assessment());
        Some(decided.map_or_else(|refusal| refusal.to_string(), |assessment| format!("allow {}", assessment.rule())))
    }
}

/// A caller who shows the join secret on the machine's record is that running node.
fn applicant<'a, How>(
    subject: Subject<'a, How>,
    evidence: &Evidence,
    record: Option<&'a NodeJoin>,
) -> Applicant<'a, How> {
    let node = record.zip(evidence.request.join_secret.as_ref()).and_then(|(record, secret)| {
        Some((record.name(), record.state().active_owner().filter(|owner| owner.has_secret(secret))?))
    });
    let name = node.and_then(|(name, _)| name.parse().ok()).map_or(NameSource::Ledger, NameSource::Fixed);
    Applicant { subject, request: RequestFacts::of(evidence), name, is_on_record: record.is_some(), node }
}

fn note(trace: &mut JoinTrace, facts: &Facts) {
    trace.machine = Some(facts.id.clone());
    trace.names = facts.names.values().cloned().collect();
}
