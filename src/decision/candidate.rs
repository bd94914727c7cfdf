//! The result of a decision to admit a machine that has proved itself in this request.

use jiff::Timestamp;

use super::decide::{Purpose, decide};
use super::inputs::Inputs;
use crate::machine::{Machine, Proved};
use crate::policy::{Assessment, Policy};
use crate::wire::Refusal;

/// A machine that the rules admit, and that still has to pass the gates.
pub struct Candidate<'r> {
    machine: Machine<Proved<'r>>,
    assessment: Assessment,
}

impl<'r> Candidate<'r> {
    /// Decides on a join. Also returns the name of the rule that the answer comes from.
    pub fn decide(
        policy: &Policy,
        inputs: Inputs<Proved<'r>>,
        now: Timestamp,
    ) -> (Option<String>, Result<Self, Refusal>) {
        let mut decision = decide(policy, &inputs, Purpose::Join, now);
        let rule = decision.rule.take();
        (rule, decision.into_assessment().and_then(|assessment| Ok(Self { machine: inputs.machine?, assessment })))
    }

    pub fn machine(&self) -> &Machine<Proved<'r>> {
        &self.machine
    }

    pub fn assessment(&self) -> &Assessment {
        &self.assessment
    }
}
