//! Machines, each marked in its type with how we came to know of it.
//!
//! Policy can assess any machine, but grants only a `Machine<Proved>`. The fields here are private to this file, and
//! [`Authorizer::verify_proof`] is the only function that makes a [`Proved`].

use std::sync::Arc;

use super::facts::{APPROVED_BY, APPROVED_NAME, Approval, Facts, Presence, ProvenFacts, StoredMachine};
use super::schema::FactSchema;
use super::verifier::{Evidence, Inventory, RuleValues, Verifier};
use super::voucher::{Provisioner, Voucher, Vouchers};
use crate::limits::BackEndLimiter;
use crate::wire::{ProviderId, Refusal};

/// The machine proved itself with this evidence. It borrows the request, so it cannot be kept for a later one.
pub struct Proved<'r>(&'r Evidence);

/// The machine is known from its record or its provider ID, and has shown no proof now.
pub struct Recalled;

/// The machine is used only to see what policy would say of it.
pub struct Simulated;

/// An authorizer that is turned on.
pub struct Authorizer {
    pub name: &'static str,
    pub schema: Arc<FactSchema>,
    pub verifier: Arc<dyn Verifier>,
    /// Absent if there is no cloud to ask.
    pub inventory: Option<Arc<dyn Inventory>>,
    /// The verifier and the inventory have a limiter each, because they may call different services.
    pub proofs: BackEndLimiter,
    pub look_ups: BackEndLimiter,
}

/// A machine whose identity is known, before its cloud has been asked about it.
pub struct IdentifiedMachine<'a, How> {
    authorizer: &'a Authorizer,
    facts: Facts,
    how: How,
}

/// A machine with all of its facts.
pub struct Machine<How> {
    authorizer: &'static str,
    schema: Arc<FactSchema>,
    proven: ProvenFacts,
    facts: Facts,
    vouchers: Vouchers,
    how: How,
}

impl Authorizer {
    pub async fn verify_proof<'r>(&self, evidence: &'r Evidence) -> Result<IdentifiedMachine<'_, Proved<'r>>, Refusal> {
        let facts = self.proofs.run(self.verifier.verify(evidence)).await?;
        Ok(IdentifiedMachine { authorizer: self, facts, how: Proved(evidence) })
    }

    /// A machine on record, with the facts that its proof showed at its latest join, and why that proof would no longer
    /// be trusted, if that is so.
    pub fn recall(&self, machine: &StoredMachine<'_>) -> (IdentifiedMachine<'_, Recalled>, Option<Refusal>) {
        let mut facts = machine.facts();
        let distrust = self.verifier.check_still_trusted(&mut facts).err();
        (IdentifiedMachine { authorizer: self, facts, how: Recalled }, distrust)
    }

    /// The machine that the admin means by a fingerprint. It is `None` if this authorizer has no fingerprints.
    pub fn identify(&self, text: &str) -> Option<Result<IdentifiedMachine<'_, Simulated>, Refusal>> {
        let facts = self.verifier.identify(text)?.map_err(Refusal::malformed);
        Some(facts.map(|facts| IdentifiedMachine { authorizer: self, facts, how: Simulated }))
    }

    /// The machines that a provider ID may mean.
    pub async fn locate(
        &self,
        id: &ProviderId,
        values: RuleValues<'_>,
    ) -> Result<Vec<IdentifiedMachine<'_, Recalled>>, Refusal> {
        let Some(inventory) = &self.inventory else { return Ok(Vec::new()) };
        let found = inventory.locate(id, values).await?;
        Ok(found.into_iter().map(|facts| IdentifiedMachine { authorizer: self, facts, how: Recalled }).collect())
    }

    /// Whether a machine on record still exists. If the authorizer has no cloud, the machine always counts as present.
    pub async fn presence(&self, machine: &StoredMachine<'_>) -> Result<Presence, Refusal> {
        match &self.inventory {
            Some(inventory) => inventory.presence(&machine.facts()).await,
            None => Ok(Presence::Present),
        }
    }
}

impl<'a, How> IdentifiedMachine<'a, How> {
    pub fn authorizer(&self) -> &'a Authorizer {
        self.authorizer
    }

    pub fn facts(&self) -> &Facts {
        &self.facts
    }

    /// Adds the admin's approval to the facts, with which it then goes on the machine's record.
    pub fn approved(mut self, approval: Option<Approval>) -> Self {
        if let Some(Approval { name, by }) = approval.filter(|_| self.authorizer.schema.approval_unless.is_some()) {
            self.facts.set(APPROVED_BY, [by]);
            if !self.facts.is_name_fixed {
                self.facts.set_name(APPROVED_NAME, name);
            }
        }
        self
    }

    /// A copy that can be assessed, and never granted.
    pub fn simulated(&self) -> IdentifiedMachine<'a, Simulated> {
        IdentifiedMachine { authorizer: self.authorizer, facts: self.facts.clone(), how: Simulated }
    }

    /// Asks the cloud for the rest of the facts. `wanted` are the keys that the rules read.
    pub async fn look_up(self, wanted: &[&str]) -> Result<Machine<How>, Refusal> {
        let Self { authorizer, facts, how } = self;
        let proven = ProvenFacts::of(&facts);
        let facts = match &authorizer.inventory {
            Some(inventory) => authorizer.look_ups.run(inventory.look_up(facts, wanted)).await?,
            None => facts,
        };
        let schema = Arc::clone(&authorizer.schema);
        Ok(Machine { authorizer: authorizer.name, schema, proven, facts, vouchers: Vouchers::new(), how })
    }
}

impl<How> Machine<How> {
    pub fn authorizer(&self) -> &'static str {
        self.authorizer
    }

    pub fn schema(&self) -> &FactSchema {
        &self.schema
    }

    pub fn proven(&self) -> &ProvenFacts {
        &self.proven
    }

    pub fn facts(&self) -> &Facts {
        &self.facts
    }

    /// A copy that can be decided on, and never granted.
    pub fn simulated(&self) -> Machine<Simulated> {
        Machine::simulate(self.authorizer, Arc::clone(&self.schema), self.facts.clone())
            .with_vouchers(self.vouchers.clone())
    }

    /// Adds what provisioners say of it.
    pub fn with_vouchers(self, vouchers: Vouchers) -> Self {
        Self { vouchers, ..self }
    }

    pub fn voucher(&self, by: Provisioner) -> Result<&Voucher, Refusal> {
        let answer = self.vouchers.get(&by).ok_or_else(|| by.does_not_vouch(format_args!("{by} was not asked")))?;
        answer.as_ref().map_err(Refusal::clone)
    }
}

impl<'r> Machine<Proved<'r>> {
    /// The request in which it proved itself.
    pub fn evidence(&self) -> &'r Evidence {
        self.how.0
    }
}

impl Machine<Simulated> {
    pub fn simulate(authorizer: &'static str, schema: Arc<FactSchema>, facts: Facts) -> Self {
        Self { authorizer, schema, proven: ProvenFacts::default(), facts, vouchers: Vouchers::new(), how: Simulated }
    }
}

#[cfg(test)]
mod tests {
    use async_trait::async_trait;

    use super::*;
    use crate::limits::{BackEnd, BackEndLimits};
    use crate::wire::{Challenge, JoinRequest, Reason};

    /// Accepts a proof that repeats the challenge which it sent.
    struct TwoRounds;

    #[async_trait]
    impl Verifier for TwoRounds {
        async fn verify(&self, evidence: &Evidence) -> Result<Facts, Refusal> {
            match &evidence.request.challenge_state {
                Some(state) if evidence.proof()? == state => Ok(Facts { id: "m".into(), ..Facts::default() }),
                _ => Err(Refusal::challenge(Challenge { data: "42".into(), state: "42".into() })),
            }
        }
    }

    #[tokio::test]
    async fn a_challenge_proves_nothing_until_it_is_answered() {
        let [proofs, look_ups] = [(); 2].map(|()| BackEndLimiter::new(BackEnd::CLOUD, BackEndLimits::NONE));
        let verifier = Arc::new(TwoRounds);
        let authorizer =
            Authorizer { name: "two", schema: Arc::default(), verifier, inventory: None, proofs, look_ups };
        let mut evidence = Evidence {
            request: JoinRequest::default(),
            caller: [127, 0, 0, 1].into(),
            certificates: [].into(),
            binding: String::new().into(),
            proof_format: None,
            request_id: String::new(),
            mutual_tls: None,
        };
        let refusal = authorizer.verify_proof(&evidence).await.err().unwrap();
        assert_eq!(refusal.reason, Reason::Challenge);
        let challenge = refusal.challenge.unwrap();
        evidence.request.proof = Some(challenge.data.into());
        evidence.request.challenge_state = Some(challenge.state);
        assert_eq!(authorizer.verify_proof(&evidence).await.unwrap().facts().id, "m");
    }
}
