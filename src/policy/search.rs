//! Goes through the rules in order, to find the one that decides on a machine.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::assessment::Assessment;
use super::matcher::Verdict;
use super::rule::{Action, Rule};
use super::rules::{Policy, no_rule_matched, summary};
use super::variables::RequestFacts;
use crate::machine::Machine;
use crate::wire::{Reason, Refusal};

/// For this long after a start, a tag or profile that is missing may still be on its way.
const SETTLING_TIME: Duration = Duration::from_secs(10 * 60);

/// The rules that have something to say of a machine. `decide` weighs them.
pub struct RuleMatches {
    /// The deny rules that match, and that come before any rule that admits the machine.
    pub denied_by: Vec<String>,
    /// The first rule that cannot be evaluated, before any that admits the machine.
    pub undecided: Option<Refusal>,
    /// The first rule that admits the machine, or why there is none.
    pub admission: Result<Assessment, Refusal>,
}

enum Fit {
    Yes,
    No { why: String, may_change: bool },
}

impl Policy {
    /// What the allow rule of this name gives the machine, whether or not it matches.
    pub fn assess_under<How>(
        &self,
        rule: &str,
        machine: &Machine<How>,
        request: &RequestFacts,
        now: Timestamp,
    ) -> Option<Assessment> {
        let rule = self.rules_for(machine.authorizer()).find(|it| it.name == rule && it.action == Action::Allow)?;
        Some(self.assess(rule, machine, request, now))
    }

    fn assess<How>(
        &self,
        rule: &Arc<Rule>,
        machine: &Machine<How>,
        request: &RequestFacts,
        now: Timestamp,
    ) -> Assessment {
        Assessment::new(rule, &self.reserved, machine, age(machine, now), rule.labels_for(machine, request, now))
    }

    /// The rules for a machine that joins, or has joined. Those that only adopt are left out.
    pub fn search<How>(&self, machine: &Machine<How>, request: &RequestFacts, now: Timestamp) -> RuleMatches {
        self.search_among(Rule::admits_joins, machine, request, now)
    }

    /// The rules for a node that joined in another way. One that adopts counts first, so that the order of a rule for
    /// old nodes and one for new nodes does not matter.
    pub fn search_adopted<How>(&self, machine: &Machine<How>, request: &RequestFacts, now: Timestamp) -> RuleMatches {
        let adopting = self.search_among(|rule| rule.adopts, machine, request, now);
        if adopting.admission.is_ok() { adopting } else { self.search_among(|_| true, machine, request, now) }
    }

    /// Goes through the deny rules, and the others that `may_admit` picks.
    fn search_among<How>(
        &self,
        may_admit: fn(&Rule) -> bool,
        machine: &Machine<How>,
        request: &RequestFacts,
        now: Timestamp,
    ) -> RuleMatches {
        let mut denied_by = Vec::new();
        let mut mismatches = Vec::new();
        let mut may_match_later = false;
        // Once a rule cannot be evaluated, no later one may admit what it was meant to catch. A later one can deny.
        let mut undecided = None;
        let mut unapproved = None;
        let assess = |rule: &Arc<Rule>| self.assess(rule, machine, request, now);
        for rule in self.rules_for(machine.authorizer()) {
            if rule.action == Action::Allow && !may_admit(rule) {
                mismatches.push(format!("rule {}: it only adopts", rule.name));
                continue;
            }
            match (fit(rule, machine, request, now), rule.action) {
                (Ok(Fit::Yes), Action::Deny) => denied_by.push(rule.name.clone()),
                // A later rule may admit the machine with no approval.
                (Ok(Fit::Yes), Action::Allow) if rule.needs_approval && !machine.facts().is_approved() => {
                    unapproved.get_or_insert_with(|| ask_for_approval(&assess(rule), request));
                }
                (Ok(Fit::Yes), Action::Allow) => {
                    return RuleMatches { denied_by, undecided, admission: Ok(assess(rule)) };
                }
                (Ok(Fit::No { .. }), Action::Deny) => {}
                (Ok(Fit::No { why, may_change }), Action::Allow) => {
                    may_match_later |= may_change;
                    mismatches.push(format!("rule {}: {why}", rule.name));
                }
                (Err(refusal), _) => _ = undecided.get_or_insert(refusal),
            }
        }
        let refusal = if may_match_later && age(machine, now).is_some_and(|age| age < SETTLING_TIME) {
            let detail =
                "No rule admits this machine yet, but the cloud may still be filling in its record. Try again.";
            Refusal::new(Reason::MachineNotReady, detail).because(summary(&mismatches))
        } else {
            no_rule_matched(&mismatches)
        };
        RuleMatches { denied_by, undecided, admission: Err(unapproved.unwrap_or(refusal)) }
    }
}

/// The time since the machine started. A start in the future is a difference between clocks, and counts as just now.
fn age<How>(machine: &Machine<How>, now: Timestamp) -> Option<Duration> {
    machine.facts().started_at.map(|start| Duration::try_from(now.duration_since(start)).unwrap_or_default())
}

/// Only a request that the rule would take may get a place in the list of waiting machines.
fn ask_for_approval(assessment: &Assessment, request: &RequestFacts) -> Refusal {
    assessment.check_request(request).err().unwrap_or_else(|| {
        let detail = "This machine needs the admin's approval.";
        Refusal::new(Reason::ApprovalPending, detail).because(format_args!("rule {}", assessment.rule()))
    })
}

fn fit<How>(rule: &Rule, machine: &Machine<How>, request: &RequestFacts, now: Timestamp) -> Result<Fit, Refusal> {
    let when = match (rule.matcher.judge(machine.facts()), &rule.when) {
        (Verdict::Mismatch(why), _) => return Ok(Fit::No { why, may_change: false }),
        (Verdict::Missing(why), _) => return Ok(Fit::No { why, may_change: true }),
        (Verdict::Match, None) => return Ok(Fit::Yes),
        (Verdict::Match, Some(when)) => when,
    };
    match when.holds(&rule.variables(when, machine, request, now)?) {
        Ok(true) => Ok(Fit::Yes),
        Ok(false) => Ok(Fit::No {
            why: "`when` is false".to_owned(),
            may_change: when.reads_a_late_fact(machine.schema(), machine.facts()),
        }),
        Err(error) => Err(Refusal::outage(Reason::PolicyError, format_args!("rule {}: when: {error}", rule.name))),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::machine::{Catalog, FactSchema, Key};
    use crate::policy::{ReservedNames, RuleSettings};
    use crate::wire::CredentialKind;

    /// Assesses a machine under two rules, for a schema whose fact names are made at run time.
    fn assess(machine: Value) -> Result<Assessment, Refusal> {
        let keys = vec![Key::new("pool", |_| true, ""), Key { arrives_late: true, ..Key::new("rack", |_| true, "") }];
        let schema = FactSchema { family: "test", keys, namings: &["name"], has_cloud: true, ..FactSchema::default() };
        let catalog = Catalog(vec![("test", schema.into())]);
        let rules: Vec<RuleSettings> = serde_json::from_value(json!([
            {"name": "gpu", "authorizer": "test", "match": {"pool": "gpu", "rack": "1"}, "joinWindow": "5m"},
            {"name": "web", "authorizer": "test", "when": "machine.pool.startsWith('web')", "credentials": "token"},
        ]))
        .unwrap();
        let offered = [CredentialKind::Certificate, CredentialKind::Token];
        let policy = Policy::new(&rules, &catalog, &offered, ReservedNames::new([], &[]), &Default::default()).unwrap();
        let now = Timestamp::UNIX_EPOCH;
        let machine = catalog.simulate("test", machine.as_object().unwrap(), now).unwrap();
        policy.search(&machine, &RequestFacts::default(), now).admission
    }

    #[test]
    fn a_fact_that_arrives_late_is_a_retry_at_first_and_then_a_denial() {
        let reason = |age: u32| assess(json!({"pool": "gpu", "ageSeconds": age})).err().unwrap().reason;
        assert_eq!([reason(599), reason(600)], [Reason::MachineNotReady, Reason::NoRuleMatched]);
    }

    #[test]
    fn the_join_window_includes_its_last_second() {
        let is_open =
            |age: u32| assess(json!({"pool": "gpu", "rack": "1", "ageSeconds": age})).unwrap().is_within_join_window();
        assert!(is_open(300) && !is_open(301));
    }

    #[test]
    fn the_matching_rule_limits_the_source_and_the_credential() {
        let assessment = assess(json!({"pool": "web-1", "addresses": "10.0.0.1"})).unwrap();
        let refusal = |source: [u8; 4], credential| {
            assessment
                .check_request(&RequestFacts { source: Some(source.into()), credential: Some(credential), time: None })
                .err()
                .map(|it| it.reason)
        };
        assert_eq!(refusal([10, 0, 0, 1], CredentialKind::Token), None);
        assert_eq!(refusal([10, 0, 0, 2], CredentialKind::Token), Some(Reason::WrongSourceAddress));
        assert_eq!(refusal([10, 0, 0, 1], CredentialKind::Certificate), Some(Reason::CredentialNotAllowed));
    }
}
