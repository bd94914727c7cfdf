//! Permission to join. Only a machine that has proved itself in this request can get it.

use jiff::Timestamp;

use super::assessment::Assessment;
use super::rules::Policy;
use super::search::{Exemptions, Judgement};
use super::variables::RequestFacts;
use crate::gates::GatesPassed;
use crate::machine::{Machine, Proved};
use crate::wire::Refusal;

/// A machine, and what the rules say of it before any exemption.
pub struct Judged<'r> {
    machine: Machine<Proved<'r>>,
    judgement: Judgement,
}

/// A machine that the rules admit, and that still has to pass the gates.
pub struct Candidate<'r> {
    machine: Machine<Proved<'r>>,
    assessment: Assessment,
}

/// Permission for a machine to claim a name. Only [`Candidate::grant`] makes one.
pub struct Grant<'r>(Candidate<'r>);

impl Policy {
    /// Applies the rules to a machine, and to the request in which it proved itself.
    pub fn judge_join<'r>(&self, machine: Machine<Proved<'r>>, now: Timestamp) -> Judged<'r> {
        let judgement = self.judge(&machine, &RequestFacts::of(machine.evidence()), now);
        Judged { machine, judgement }
    }
}

impl<'r> Judged<'r> {
    pub fn machine(&self) -> &Machine<Proved<'r>> {
        &self.machine
    }

    pub fn judgement(&self) -> &Judgement {
        &self.judgement
    }

    pub fn decide(self, exemptions: &Exemptions) -> Result<Candidate<'r>, Refusal> {
        let assessment = self.judgement.except(exemptions)?;
        assessment.check_join(&RequestFacts::of(self.machine.evidence()))?;
        Ok(Candidate { machine: self.machine, assessment })
    }
}

impl<'r> Candidate<'r> {
    pub fn machine(&self) -> &Machine<Proved<'r>> {
        &self.machine
    }

    pub fn assessment(&self) -> &Assessment {
        &self.assessment
    }

    pub fn grant(self, _: GatesPassed) -> Grant<'r> {
        Grant(self)
    }
}

impl<'r> Grant<'r> {
    pub fn machine(&self) -> &Machine<Proved<'r>> {
        &self.0.machine
    }

    pub fn assessment(&self) -> &Assessment {
        &self.0.assessment
    }
}
