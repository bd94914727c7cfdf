//! [`Policy`]: the list of rules, and the search for the first that matches a machine.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use jiff::Timestamp;

use super::assessment::Assessment;
use super::matcher::Verdict;
use super::reserved::Reserved;
use super::rule::{Rule, RuleSettings};
use super::when::{self, RequestFacts};
use crate::machine::{Catalog, Identified, Machine};
use crate::text::printable;
use crate::wire::{CredentialKind, Kubelet, Reason, Refusal};

/// For this long after a start, a tag or profile that is missing may still be on its way.
const SETTLING_TIME: Duration = Duration::from_secs(10 * 60);

/// How many rules a refusal's cause lists.
const MOST_MISMATCHES: usize = 20;

pub struct Policy {
    pub(super) rules: Vec<Arc<Rule>>,
    reserved: Arc<Reserved>,
    shadowed: Option<Box<Self>>,
}

impl Policy {
    /// `offered` are the kinds of credential that this server can issue, and `kubelet` is what every rule starts from.
    pub fn new(
        settings: &[RuleSettings],
        catalog: &Catalog,
        offered: &[CredentialKind],
        reserved: Reserved,
        kubelet: &Kubelet,
    ) -> anyhow::Result<Self> {
        let mut names = HashSet::new();
        let mut all = Vec::new();
        let reserved = Arc::new(reserved);
        for rule in settings {
            ensure!(names.insert(&rule.name), "rules: two are named {:?}", rule.name);
            all.push(Arc::new(
                Rule::new(rule, catalog, offered, kubelet).with_context(|| format!("rule {:?}", rule.name))?,
            ));
        }
        let rules: Vec<_> = all.iter().filter(|rule| !rule.is_shadow).cloned().collect();
        ensure!(!rules.is_empty(), "rules: there is none that decides, so every machine would be denied");
        let shadowed = (rules.len() < all.len())
            .then(|| Box::new(Self { rules: all, reserved: Arc::clone(&reserved), shadowed: None }));
        Ok(Self { rules, reserved, shadowed })
    }

    /// The policy that there would be if the shadow rules were real.
    pub fn with_shadows(&self) -> Option<&Self> {
        self.shadowed.as_deref()
    }

    pub fn has_shadows_for(&self, authorizer: &'static str) -> bool {
        self.with_shadows().is_some_and(|all| all.rules_for(authorizer).any(|rule| rule.is_shadow))
    }

    /// Every key that a rule, real or shadow, reads.
    pub fn all_keys(&self) -> Vec<&str> {
        self.with_shadows().unwrap_or(self).rules.iter().flat_map(|rule| rule.keys()).collect()
    }

    pub fn kubelet_of(&self, rule: &str) -> Option<&Kubelet> {
        self.rules.iter().find(|known| known.name == rule).map(|rule| &rule.kubelet)
    }

    pub fn has_labels(&self) -> bool {
        self.rules.iter().any(|rule| !rule.kubelet.labels.is_empty())
    }

    pub fn offers(&self, kind: CredentialKind) -> bool {
        self.rules.iter().any(|rule| rule.credentials.contains(&kind))
    }

    /// Denies a machine that its proof alone rules out, or else returns the keys that the remaining rules read. This
    /// runs before the cloud is asked, because anyone can get a valid proof for a machine of their own, and must not be
    /// able to spend our cloud quota with it.
    pub fn screen<How>(&self, machine: &Identified<'_, How>) -> Result<Vec<&str>, Refusal> {
        let mut mismatches = Vec::new();
        let mut keys = None::<Vec<_>>;
        for rule in self.rules_for(machine.authorizer().name) {
            match rule.matcher.contradiction(machine.facts()) {
                None => keys.get_or_insert_default().extend(rule.keys()),
                Some(why) => mismatches.push(format!("rule {}: {why}", rule.name)),
            }
        }
        keys.ok_or_else(|| no_rule_matched(&mismatches))
    }

    /// Every value that a rule names for a `match` key.
    pub fn values_of(&self, key: &str) -> Vec<String> {
        let values: BTreeSet<&String> = self.rules.iter().flat_map(|rule| rule.matcher.values_of(key)).collect();
        values.into_iter().cloned().collect()
    }

    /// Finds the first rule that matches the machine.
    pub fn assess<How>(
        &self,
        machine: &Machine<How>,
        request: &RequestFacts,
        now: Timestamp,
    ) -> Result<Assessment, Refusal> {
        // A start in the future is a difference between clocks, and counts as just now.
        let age =
            machine.facts().started_at.map(|start| Duration::try_from(now.duration_since(start)).unwrap_or_default());
        Ok(Assessment::new(self.first_match(machine, request, age, now)?, &self.reserved, machine.facts(), age))
    }

    fn first_match<How>(
        &self,
        machine: &Machine<How>,
        request: &RequestFacts,
        age: Option<Duration>,
        now: Timestamp,
    ) -> Result<&Arc<Rule>, Refusal> {
        let mut mismatches = Vec::new();
        let mut may_match_later = false;
        for rule in self.rules_for(machine.authorizer()) {
            let why = match rule.matcher.judge(machine.facts()) {
                Verdict::Match => match rule.when.as_ref().map(|when| {
                    when.holds(&when::variables(machine.schema(), machine.facts(), machine.authorizer(), request, now))
                }) {
                    None | Some(Ok(true)) => return Ok(rule),
                    Some(Ok(false)) => {
                        may_match_later |=
                            rule.when.iter().any(|when| when.reads_a_late_fact(machine.schema(), machine.facts()));
                        "`when` is false".to_owned()
                    }
                    // An error stops the search, because a later rule might admit what this one was meant to catch.
                    Some(Err(error)) => {
                        return Err(Refusal::outage(
                            Reason::PolicyError,
                            format_args!("rule {}: when: {error}", rule.name),
                        ));
                    }
                },
                Verdict::Mismatch(why) => why,
                Verdict::Missing(why) => {
                    may_match_later = true;
                    why
                }
            };
            mismatches.push(format!("rule {}: {why}", rule.name));
        }
        if may_match_later && age.is_some_and(|age| age < SETTLING_TIME) {
            let detail =
                "No rule admits this machine yet, but the cloud may still be filling in its record. Try again.";
            return Err(Refusal::new(Reason::MachineNotReady, detail).because(summary(&mismatches)));
        }
        Err(no_rule_matched(&mismatches))
    }

    pub(super) fn rules_for(&self, authorizer: &'static str) -> impl Iterator<Item = &Arc<Rule>> {
        self.rules.iter().filter(move |rule| rule.authorizers.contains(&authorizer))
    }
}

fn no_rule_matched(mismatches: &[String]) -> Refusal {
    let detail = "No rule admits this machine. The server's log compares it with each rule, under this request ID.";
    let cause = if mismatches.is_empty() { "no rule is for this authorizer".to_owned() } else { summary(mismatches) };
    Refusal::new(Reason::NoRuleMatched, detail).because(cause)
}

/// Joins the first few mismatches, to keep an audit line short. `explain` shows them all.
fn summary(mismatches: &[String]) -> String {
    let shown: Vec<String> = mismatches.iter().take(MOST_MISMATCHES).map(|why| printable(why)).collect();
    match mismatches.len().saturating_sub(MOST_MISMATCHES) {
        0 => shown.join("; "),
        more => format!("{}; and {more} more rules", shown.join("; ")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::machine::{FactSchema, Key};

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
        let policy = Policy::new(&rules, &catalog, &offered, Reserved::new([], &[]), &Kubelet::default()).unwrap();
        let now = Timestamp::UNIX_EPOCH;
        policy.assess(
            &catalog.simulate("test", machine.as_object().unwrap(), now).unwrap(),
            &RequestFacts::default(),
            now,
        )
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
                .check_request(&RequestFacts { source: Some(source.into()), credential })
                .err()
                .map(|it| it.reason)
        };
        assert_eq!(refusal([10, 0, 0, 1], CredentialKind::Token), None);
        assert_eq!(refusal([10, 0, 0, 2], CredentialKind::Token), Some(Reason::WrongSourceAddress));
        assert_eq!(refusal([10, 0, 0, 1], CredentialKind::Certificate), Some(Reason::CredentialNotAllowed));
    }
}
