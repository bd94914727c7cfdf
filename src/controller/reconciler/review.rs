//! Reports what the present rules say of the nodes on record.
//!
//! It moves no node, since one wrong rule or tag would then relabel a fleet. Its only change is to add a label that
//! `labelsFrom` has gained.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use parking_lot::Mutex;

use crate::decision::{Brake, BrakeState, Inputs, Objection, Purpose, Tally, decide};
use crate::ledger::{Details, Event, Owner};
use crate::machine::Recalled;
use crate::policy::{Assessment, Policy};
use crate::telemetry::replica_status::{Notice, NoticeKind};
use crate::wire::Reason;

/// The finding for each node that has one, apart from those of deny rules, which the brake has.
#[derive(Default)]
pub struct Findings(Mutex<BTreeMap<String, Finding>>);

struct Finding {
    kind: NoticeKind,
    text: String,
    /// Whether it says that the node cannot renew, which is not so while the brake holds that back.
    is_refusal: bool,
    /// The record that was judged.
    details: Details,
}

impl Findings {
    /// Notes what the rules say of a node. Returns an event for its record, if its rule has gained a computed label.
    pub fn review(&self, policy: &Policy, name: &str, owner: &Owner, inputs: &Inputs<Recalled>) -> Option<Event> {
        let details = owner.details();
        let decision = decide(policy, inputs, Purpose::Review, Timestamp::now());
        let is_control_plane = inputs.node.as_ref().is_some_and(|node| node.is_control_plane);
        let is_denied = !is_control_plane && decision.objections.iter().any(|(it, _)| it.deny_rule().is_some());
        let refusal = decision.objections.iter().find(|(it, _)| *it == Objection::NotAdmitted).map(|(_, why)| why);
        let admitted = decision.assessment.as_ref().filter(|_| refusal.is_none() && !is_denied);
        let notice = match (&decision.undecided, refusal) {
            _ if is_denied => None,
            (_, Some(_)) if is_control_plane => Some((
                NoticeKind::Drifted,
                "no rule admits, but that renew because they are control-plane nodes".into(),
            )),
            (Some(error), _) => {
                let renews = refusal.is_none() && decision.verdict.is_ok();
                let effect =
                    if renews { "go on renewing, but new machines like them get" } else { "cannot renew, and get" };
                let text = format!("a rule cannot be evaluated for, which {effect} {}", error.reason.as_str());
                Some((NoticeKind::Undecided, text))
            }
            (None, Some(why)) => Some((NoticeKind::Refused, format!("would be refused with {}", why.reason.as_str()))),
            (None, None) => {
                admitted.and_then(|it| drift(policy, inputs, details, it)).map(|it| (NoticeKind::Drifted, it))
            }
        };
        let is_refusal = refusal.is_some() && !is_control_plane;
        match notice {
            Some((kind, text)) => {
                self.0.lock().insert(name.to_owned(), Finding { kind, text, is_refusal, details: details.clone() })
            }
            None => self.0.lock().remove(name),
        };

        let computed = admitted.filter(|it| it.rule() == details.rule)?.computed_labels().ok()?;
        let has_gained = computed.keys().any(|key| !details.labels.contains_key(key));
        has_gained.then(|| Event::AddLabels {
            owner: owner.version(),
            rule: details.rule.clone(),
            labels: computed.clone(),
        })
    }

    /// Withdraws a node's finding after a new join, a move or a revocation. Returns whether it did.
    pub fn withdraw_if_outdated(&self, name: &str, owner: Option<&Owner>) -> bool {
        let mut all = self.0.lock();
        let is_outdated = all.get(name).is_some_and(|finding| owner.is_none_or(|it| *it.details() != finding.details));
        is_outdated && all.remove(name).is_some()
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }

    pub fn notices(&self, brake: &Brake) -> Vec<Notice> {
        let are_refusals_held = brake.tallies().any(|it| *it.objection == Objection::NotAdmitted && it.is_held());
        let all = self.0.lock();
        let mut groups: BTreeMap<(NoticeKind, &String), BTreeSet<String>> = BTreeMap::new();
        for (name, finding) in all.iter().filter(|(_, finding)| !(finding.is_refusal && are_refusals_held)) {
            groups.entry((finding.kind, &finding.text)).or_default().insert(name.clone());
        }
        let found = groups.into_iter().map(|((kind, text), nodes)| Notice::new(kind, text.clone(), &nodes));
        brake.tallies().filter_map(|tally| notice_of(&tally)).chain(found).collect()
    }
}

fn notice_of(tally: &Tally<'_>) -> Option<Notice> {
    let held = format!("but that go on renewing because they are more than {}", tally.limit);
    let (kind, text) = match (tally.objection, tally.state()) {
        (Objection::DenyRule(rule), BrakeState::Applies) => (NoticeKind::Denied, format!("the rule {rule} denies")),
        (Objection::DenyRule(rule), BrakeState::Counting) => {
            let unjudged = tally.unjudged?;
            (
                NoticeKind::Denied,
                format!("the rule {rule} matches, and that must retry until the brake has counted {unjudged} more"),
            )
        }
        (Objection::DenyRule(rule), BrakeState::Held) => (NoticeKind::Held, format!("the rule {rule} denies, {held}")),
        (Objection::NotAdmitted, BrakeState::Held) => {
            (NoticeKind::Held, format!("the config no longer admits, {held}"))
        }
        // Each of those nodes has a finding of its own, with the reason.
        (Objection::NotAdmitted, _) => return None,
    };
    Some(Notice::new(kind, text, tally.nodes))
}

/// Says how the node's rule or computed labels differ from those that a move would give it.
fn drift(policy: &Policy, inputs: &Inputs<Recalled>, details: &Details, assessment: &Assessment) -> Option<String> {
    let (old, new) = (&details.rule, assessment.rule());
    if old != new {
        let obstacle = match (decide(policy, inputs, Purpose::Move, Timestamp::now()).verdict, assessment.vouched_by())
        {
            (Ok(()), _) => String::new(),
            (Err(refusal), Some(by)) if refusal.reason == Reason::NotVouched => {
                format!(", which admits only those that {by} vouches for")
            }
            (Err(refusal), _) => format!(", which would refuse their next join with {}", refusal.reason.as_str()),
        };
        return Some(format!("joined under the rule {old}, and now match {new}{obstacle}"));
    }
    let Ok(computed) = assessment.computed_labels() else {
        return Some(format!("lack what the labelsFrom of the rule {old} needs, and could not join again"));
    };
    let (key, _) = details.labels.iter().find(|(key, value)| computed.get(*key).is_some_and(|new| new != *value))?;
    Some(format!("would now get another value for the label {key}"))
}
