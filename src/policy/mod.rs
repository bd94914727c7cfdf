//! Step two: may it join, and under what name?

mod cost;
mod explain;
mod grant;
mod kubelet;
mod kubelet_fields;
mod matcher;
mod mentions;
mod reserved;
mod rule;
mod when;

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use jiff::Timestamp;

pub use self::explain::Check;
pub use self::grant::Grant;
pub use self::kubelet::{KubeletSettings, defaults as kubelet_defaults};
use self::matcher::Verdict;
pub use self::reserved::Reserved;
pub use self::rule::RuleSettings;
use self::rule::{Rule, SourceAddress};
use crate::authorizers::{Attested, Catalog, Facts, Machine};
use crate::text::printable;
use crate::wire::{CredentialKind, Kubelet, Reason, Refusal};

/// For this long after a start, a tag or profile that is missing may still be on its way.
const SETTLING_TIME: Duration = Duration::from_secs(10 * 60);

/// The most by which a shadow rule may delay a real decision.
const SHADOW_TIMEOUT: Duration = Duration::from_secs(1);

/// How many rules a refusal's cause lists.
const MOST_MISMATCHES: usize = 20;

/// What policy knows of a request.
#[derive(Clone, Copy, Default)]
pub struct Ask {
    /// Absent for a node that was adopted, and has never asked.
    pub source: Option<IpAddr>,
    pub credential: CredentialKind,
}

pub struct Policy {
    rules: Vec<Arc<Rule>>,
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
        let (mut names, mut all, reserved) = (HashSet::new(), Vec::new(), Arc::new(reserved));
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
    pub fn all_keys(&self) -> Vec<&'static str> {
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

    /// Denies a machine that its proof alone rules out. Anyone can get a valid proof for a machine of their own,
    /// and must not be able to spend our cloud quota with it.
    /// Otherwise, returns the keys that the remaining rules match on.
    pub fn screen(&self, attested: &Attested) -> Result<Vec<&'static str>, Refusal> {
        let (mut mismatches, mut keys) = (Vec::new(), None::<Vec<_>>);
        for rule in self.rules_for(attested.authorizer()) {
            match rule.matcher.contradiction(attested.facts()) {
                None => keys.get_or_insert_default().extend(rule.keys()),
                Some(why) => mismatches.push(format!("rule {}: {why}", rule.name)),
            }
        }
        keys.ok_or_else(|| no_rule_matched(&mismatches))
    }

    /// Screens the machine, and has the cloud asked for the facts that the remaining rules need.
    pub async fn look_up(&self, attested: Attested) -> Result<Machine, Refusal> {
        let keys = self.screen(&attested)?;
        attested.look_up(&keys).await
    }

    /// `known` is the real look-up's result, which is used again if it has every fact that the shadow rules read.
    pub async fn shadow_verdict(&self, attested: Attested, known: Option<&Machine>, ask: &Ask) -> Option<String> {
        let all = self.with_shadows().filter(|_| self.has_shadows_for(attested.authorizer()))?;
        let decide = async {
            let keys = all.screen(&attested)?;
            let has_all = |machine: &&Machine| {
                keys.iter()
                    .all(|key| machine.facts().values.contains_key(key) || machine.facts().maps.contains_key(key))
            };
            let machine = match known.filter(has_all) {
                Some(machine) => machine.clone(),
                None => attested.look_up(&keys).await?,
            };
            all.decide(machine, ask, Timestamp::now())
        };
        Some(match tokio::time::timeout(SHADOW_TIMEOUT, decide).await {
            Ok(Ok(grant)) => format!("allow {}", grant.rule()),
            Ok(Err(refusal)) => refusal.to_string(),
            Err(_) => "unknown: the cloud was slow".to_owned(),
        })
    }

    pub fn decide(&self, machine: Machine, ask: &Ask, now: Timestamp) -> Result<Grant, Refusal> {
        let grant = self.review(machine, ask, now)?;
        self.check_request(&grant, ask)?;
        Ok(Grant { caller: ask.source, ..grant })
    }

    /// The part of a decision that is about the request.
    pub fn check_request(&self, grant: &Grant, ask: &Ask) -> Result<(), Refusal> {
        ask.source.map_or(Ok(()), |caller| check_source(&grant.rule, grant.machine.facts(), caller))?;
        if !grant.rule.credentials.contains(&ask.credential) {
            let detail =
                format!("This machine cannot have a {} here. Ask for the other kind of credential.", ask.credential);
            return Err(by_rule(&grant.rule, Reason::CredentialNotAllowed, detail));
        }
        Ok(())
    }

    /// Every value that a rule names for a `match` key.
    pub fn values_of(&self, key: &str) -> Vec<String> {
        let values: BTreeSet<&String> = self.rules.iter().flat_map(|rule| rule.matcher.values_of(key)).collect();
        values.into_iter().cloned().collect()
    }

    /// The part of a decision that is about the machine alone, for when there is no request.
    pub fn review(&self, machine: Machine, ask: &Ask, now: Timestamp) -> Result<Grant, Refusal> {
        let facts = machine.facts();
        // A start in the future is a difference between clocks, and counts as just now.
        let age = facts.started_at.map(|start| Duration::try_from(now.duration_since(start)).unwrap_or_default());
        let rule = self.first_match(&machine, ask, age, now)?;
        let name = match (facts.names.get(rule.naming), age) {
            (Some(name), _) => name.parse().map_err(|why| by_rule(rule, Reason::NameNotAllowed, format!("{why}."))),
            (None, Some(_)) => Err(Refusal::not_ready(format_args!("the cloud gives no {} for it", rule.naming))),
            (None, None) => Err(by_rule(
                rule,
                Reason::NameNotAllowed,
                format!("This machine has no {} to be named by.", rule.naming),
            )),
        };
        let may_be_first = rule.join_window.zip(age).is_none_or(|(window, age)| age <= window);
        let (rule, reserved) = (Arc::clone(rule), Arc::clone(&self.reserved));
        Ok(Grant { machine, rule, reserved, name, caller: None, may_be_first })
    }

    fn first_match(
        &self,
        machine: &Machine,
        ask: &Ask,
        age: Option<Duration>,
        now: Timestamp,
    ) -> Result<&Arc<Rule>, Refusal> {
        let (mut mismatches, mut may_match_later) = (Vec::new(), false);
        for rule in self.rules_for(machine.authorizer()) {
            let why = match rule.matcher.judge(machine.facts()) {
                Verdict::Match => match rule.when.as_ref().map(|when| {
                    when.holds(&when::variables(machine.schema(), machine.facts(), machine.authorizer(), ask, now))
                }) {
                    None | Some(Ok(true)) => return Ok(rule),
                    Some(Ok(false)) => {
                        may_match_later |=
                            rule.when.iter().any(|when| when.reads_a_late_fact(machine.schema(), machine.facts()));
                        "`when` is false".to_owned()
                    }
                    // Not passed on to later rules, which might admit what this one was there to catch.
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

    fn rules_for(&self, authorizer: &'static str) -> impl Iterator<Item = &Arc<Rule>> {
        self.rules.iter().filter(move |rule| rule.authorizers.contains(&authorizer))
    }
}

fn check_source(rule: &Rule, facts: &Facts, caller: IpAddr) -> Result<(), Refusal> {
    let allowed = rule.source_address.iter().any(|source| match source {
        SourceAddress::Any => true,
        SourceAddress::Instance => facts.addresses.contains(&caller),
        SourceAddress::Network(network) => network.contains(&caller),
    });
    let detail = format!(
        "The request came from {caller}, which this machine may not call from. Call the server directly; behind a load \
         balancer or NAT, the admin must name its addresses in the rule's sourceAddress."
    );
    if allowed { Ok(()) } else { Err(by_rule(rule, Reason::WrongSourceAddress, detail)) }
}

fn by_rule(rule: &Rule, reason: Reason, detail: String) -> Refusal {
    Refusal::new(reason, detail).because(format_args!("rule {}", rule.name))
}

fn no_rule_matched(mismatches: &[String]) -> Refusal {
    let detail = "No rule admits this machine. The server's log compares it with each rule, under this request ID.";
    let cause = if mismatches.is_empty() { "no rule is for this authorizer".to_owned() } else { summary(mismatches) };
    Refusal::new(Reason::NoRuleMatched, detail).because(cause)
}

/// Keeps an audit line short, however many rules there are. `explain` shows them all.
fn summary(mismatches: &[String]) -> String {
    let shown: Vec<String> = mismatches.iter().take(MOST_MISMATCHES).map(|why| printable(why)).collect();
    match mismatches.len().saturating_sub(MOST_MISMATCHES) {
        0 => shown.join("; "),
        more => format!("{}; and {more} more rules", shown.join("; ")),
    }
}
