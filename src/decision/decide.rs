//! [`decide`], and which of its checks apply to each purpose.

use jiff::Timestamp;

use super::brake::{BrakeState, Objection};
use super::inputs::{Inputs, NameSource, RunningNode};
use crate::policy::{Assessment, Policy, RuleMatches};
use crate::wire::{Reason, Refusal};

/// What a decision is for. A preview has the purpose that it previews.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A machine asks for credentials, for the first time or again.
    Join,
    /// A node asks with its certificate, for a new one or for its settings.
    Renew,
    /// The server works out what a node's next renewal would get.
    Review,
    /// The admin, or a rule with `adopt`, puts a running node on record.
    Adopt,
    /// The admin puts a node under the rule that matches it now.
    Move,
}

/// A check that follows the choice of a rule.
#[derive(Clone, Copy)]
enum Check {
    /// The rule allows the request's source address and its kind of credential.
    Request,
    /// Each of the rule's `labelsFrom` can be evaluated.
    Labels,
    /// The rule's provisioner has launched the machine.
    Voucher,
    /// The name is not reserved. For a first join, it is also valid, and the join window is open.
    Name,
}

impl Purpose {
    pub fn protects_running_nodes(self) -> bool {
        self.checks(false).0
    }

    /// Whether a running node is protected from a mistake in the config, and the checks that its rule must pass.
    fn checks(self, is_own_rule: bool) -> (bool, &'static [Check]) {
        use Check::{Labels, Name, Request, Voucher};
        match self {
            Self::Join => (true, &[Request, Labels, Voucher, Name]),
            // A renewal sets no label, and comes through the API server. Its provisioner may have forgotten it by now.
            Self::Renew | Self::Review => (true, &[]),
            // The node has made no request, and its provisioner's object already has a Node.
            Self::Adopt => (false, &[Name, Labels]),
            Self::Move if is_own_rule => (false, &[Labels]),
            // A move must give a node no rule that a join would not.
            Self::Move => (false, &[Labels, Request, Voucher]),
        }
    }
}

pub struct Decision {
    pub verdict: Result<(), Refusal>,
    /// What the admitting rule gives, even if a later check fails. A running node can be allowed without one, if its
    /// rule has left the config.
    pub assessment: Option<Assessment>,
    /// The deny rule or the admitting rule that the verdict comes from.
    pub rule: Option<String>,
    /// Each reason that the config has to refuse the machine, whether or not it applies.
    pub objections: Vec<(Objection, Refusal)>,
    /// Why an earlier rule than the admitting one cannot be evaluated.
    pub undecided: Option<Refusal>,
}

impl Decision {
    /// The admitting rule's assessment, for a caller that cannot do without a rule.
    pub fn into_assessment(self) -> Result<Assessment, Refusal> {
        self.verdict?;
        self.assessment.ok_or_else(rule_is_gone)
    }
}

pub fn decide<How>(policy: &Policy, inputs: &Inputs<How>, purpose: Purpose, now: Timestamp) -> Decision {
    let node = inputs.node.as_ref().filter(|_| purpose.protects_running_nodes());
    let mut decision = apply_rules(policy, inputs, node, now);
    if let Some(node) = node
        && decision.objections.iter().any(|(objection, _)| *objection == Objection::NotAdmitted)
    {
        // If the objection is held, the node stays under the rule on its record.
        let machine = inputs.machine.as_ref().ok();
        decision.assessment =
            machine.and_then(|machine| policy.assess_under(&node.rule, machine, &inputs.request, now));
    }
    if let Some((objection, refusal)) = strongest(&decision.objections, node) {
        let rule = objection.deny_rule().map(str::to_owned);
        return Decision { verdict: Err(refusal), rule, ..decision };
    }
    let verdict = decision.verdict.clone().and_then(|()| match &decision.assessment {
        Some(assessment) => {
            let is_own_rule = inputs.node.as_ref().is_some_and(|node| node.rule == assessment.rule());
            purpose.checks(is_own_rule).1.iter().try_for_each(|check| check.run(assessment, inputs))
        }
        None if purpose.checks(true).1.is_empty() => Ok(()),
        None => Err(rule_is_gone()),
    });
    Decision { verdict, rule: decision.assessment.as_ref().map(|it| it.rule().to_owned()), ..decision }
}

/// What the config has against a running node, for the brake to count. It is an error if an outage hides that.
pub fn objections<How>(policy: &Policy, inputs: &Inputs<How>, now: Timestamp) -> Result<Vec<Objection>, Refusal> {
    let Decision { verdict, objections, .. } = apply_rules(policy, inputs, inputs.node.as_ref(), now);
    match verdict {
        Err(refusal) if refusal.reason == Reason::ProvisionerUnavailable => Err(refusal),
        _ => Ok(objections.into_iter().map(|(objection, _)| objection).collect()),
    }
}

/// Finds the admitting rule and the objections. The verdict is an error only if a rule waits for its provisioner.
fn apply_rules<How>(policy: &Policy, inputs: &Inputs<How>, node: Option<&RunningNode>, now: Timestamp) -> Decision {
    let RuleMatches { denied_by, undecided, admission } = match &inputs.machine {
        Ok(machine) if inputs.is_adopted => policy.search_adopted(machine, &inputs.request, now),
        Ok(machine) => policy.search(machine, &inputs.request, now),
        Err(refusal) => RuleMatches { denied_by: Vec::new(), undecided: None, admission: Err(refusal.clone()) },
    };
    let admission = inputs.distrust.clone().map_or(admission, Err);
    // A rule that cannot be evaluated does not stop a running node that its own rule still admits.
    let has_own_rule = node.zip(admission.as_ref().ok()).is_some_and(|(node, found)| node.rule == found.rule());
    let (verdict, refusal) = match (undecided.clone().filter(|_| !has_own_rule), &admission, &inputs.name) {
        // A provisioner's silence is no mistake in the config, so the brake must not excuse it.
        (Some(refusal), ..) if refusal.reason != Reason::PolicyError => (Err(refusal), None),
        (Some(refusal), ..) => (Ok(()), Some(refusal)),
        (None, Err(refusal), _) => (Ok(()), Some(refusal.clone())),
        (None, Ok(assessment), NameSource::Fixed(name)) if node.is_some_and(|node| !node.is_control_plane) => {
            (Ok(()), assessment.check_name(name).err())
        }
        (None, Ok(_), _) => (Ok(()), None),
    };
    let denials = denied_by.into_iter().map(|rule| (denied_by_rule(&rule), Objection::DenyRule(rule)));
    let all = denials.chain(refusal.map(|refusal| (refusal, Objection::NotAdmitted)));
    let objections = all.map(|(refusal, objection)| (objection, refusal)).collect();
    Decision { verdict, assessment: admission.ok(), rule: None, objections, undecided }
}

/// The first objection that applies, or else one that the brake is still counting. A new machine has no brake.
fn strongest<'a>(all: &'a [(Objection, Refusal)], node: Option<&RunningNode>) -> Option<(&'a Objection, Refusal)> {
    let first = |state: BrakeState| {
        all.iter().find(|(objection, _)| node.map_or(BrakeState::Applies, |node| node.state_of(objection)) == state)
    };
    let counting = |(objection, refusal): &'a (Objection, Refusal)| {
        let retry = Refusal::not_ready("the server is still counting the nodes that its rules would refuse");
        (objection, retry.because(format_args!("the brake is still counting the nodes that get {refusal}")))
    };
    let applying = first(BrakeState::Applies).map(|(objection, refusal)| (objection, refusal.clone()));
    applying.or_else(|| first(BrakeState::Counting).map(counting))
}

impl Check {
    fn run<How>(self, assessment: &Assessment, inputs: &Inputs<How>) -> Result<(), Refusal> {
        match (self, &inputs.name) {
            (Self::Request, _) => assessment.check_request(&inputs.request),
            (Self::Labels, _) => assessment.computed_labels().map(drop),
            (Self::Voucher, _) => match (assessment.vouched_by(), &inputs.machine) {
                (Some(by), Ok(machine)) => machine.voucher(by)?.check(by, inputs.is_on_record),
                (None, _) => Ok(()),
                (_, Err(refusal)) => Err(refusal.clone()),
            },
            (Self::Name, NameSource::Fixed(name)) => assessment.check_name(name),
            (Self::Name, NameSource::Rule) => check_first_join(assessment),
            (Self::Name, NameSource::Ledger | NameSource::ControlPlane) => Ok(()),
        }
    }
}

fn check_first_join(assessment: &Assessment) -> Result<(), Refusal> {
    assessment.check_new_name(assessment.proposed_name()?)?;
    if !assessment.is_within_join_window() {
        return Err(Refusal::new(Reason::JoinWindowClosed, "The machine started too long ago for a first join."));
    }
    Ok(())
}

fn denied_by_rule(rule: &str) -> Refusal {
    let detail = "A rule denies this machine. The server's log names the rule, under this request ID.";
    Refusal::new(Reason::DeniedByRule, detail).because(format_args!("rule {rule}"))
}

fn rule_is_gone() -> Refusal {
    Refusal::outage(Reason::PolicyError, "no rule admits the node, and the rule on its record cannot be used any more")
}
