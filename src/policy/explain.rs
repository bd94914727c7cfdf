//! Explains the policy: how each rule judges one machine, and which rules look like mistakes.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

use super::matcher::Check;
use super::rule::{Action, Rule, SourceAddress};
use super::rules::Policy;
use super::variables::RequestFacts;
use crate::machine::Machine;
use crate::settings::SettingProblem;

#[derive(Serialize)]
pub struct RuleReport {
    pub rule: String,
    pub shadow: bool,
    pub denies: bool,
    #[serde(rename = "onlyAdopts")]
    pub only_adopts: bool,
    pub matches: bool,
    pub checks: Vec<Check>,
}

/// A rule's name, and what is amiss with it.
pub type Warning = (String, SettingProblem);

impl Policy {
    /// Evaluates every condition of every rule for the machine's authorizer, without stopping at the first failure.
    pub fn explain<How>(&self, machine: &Machine<How>, request: &RequestFacts, now: Timestamp) -> Vec<RuleReport> {
        let report = |rule: &Rule| {
            let mut checks = rule.matcher.checks(machine.facts());
            checks.extend(rule.when.as_ref().map(|when| {
                let variables = rule.variables(when, machine, request, now);
                let outcome = variables.map_err(anyhow::Error::from).and_then(|variables| when.holds(&variables));
                let seen = outcome.as_ref().map_or_else(|error| format!("an error: {error}"), ToString::to_string);
                Check { fact: "when".to_owned(), expected: when.source.clone(), seen, holds: outcome.unwrap_or(false) }
            }));
            // A gate does not decide whether the rule matches, so it is listed after that is known.
            let matches = checks.iter().all(|check| check.holds);
            checks.extend(rule.vouched_by.map(|by| {
                let voucher = machine.voucher(by);
                let holds = voucher.is_ok();
                let seen = voucher.map_or_else(|refusal| refusal.to_string(), |it| format!("{} {}", it.kind, it.name));
                Check { fact: "vouchedBy".to_owned(), expected: by.to_string(), seen, holds }
            }));
            RuleReport {
                rule: rule.name.clone(),
                shadow: rule.is_shadow,
                denies: rule.action == Action::Deny,
                only_adopts: rule.adopts && !rule.admits_joins(),
                matches,
                checks,
            }
        };
        self.with_shadows().unwrap_or(self).rules_for(machine.authorizer()).map(|rule| report(rule)).collect()
    }

    pub fn warnings(&self, has_mutual_tls: bool) -> Vec<Warning> {
        let rules = &self.with_shadows().unwrap_or(self).rules;
        let mut warnings = Vec::new();
        for (index, rule) in rules.iter().enumerate() {
            let earlier = rules.get(..index).unwrap_or_default();
            let of_action: Vec<String> = match rule.action {
                Action::Allow if !rule.admits_joins() => unfit_for_adoption(rule).collect(),
                Action::Allow => too_wide(rule, has_mutual_tls).collect(),
                Action::Deny => earlier.iter().filter_map(|it| escape(it, rule)).chain(denies_all(rule)).collect(),
            };
            let of_order = never_reached(earlier, rule)
                .into_iter()
                .chain(kept_waiting(earlier, rule))
                .chain(listed_twice(earlier, rule));
            let problems = (of_action.into_iter().map(SettingProblem::from))
                .chain(rule.matcher.doubts())
                .chain(super::kubelet_fields::unknown(&rule.kubelet.config))
                .chain(of_order.map(SettingProblem::from));
            warnings.extend(problems.map(|problem| (rule.name.clone(), problem)));
        }
        warnings
    }
}

fn unfit_for_adoption(rule: &Rule) -> impl Iterator<Item = String> {
    let ways = [
        (
            rule.certificate_ttl.is_some_and(|ttl| ttl < Duration::from_hours(168)),
            "its certificateTtl is under a week, and its nodes cannot join again once a certificate has expired",
        ),
        (!rule.kubelet.taints.is_empty(), "it only adopts, and a running node is never tainted"),
    ];
    ways.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text.to_owned())
}

fn denies_all(deny: &Rule) -> Option<String> {
    (deny.when.is_none() && deny.matcher.keys().next().is_none())
        .then(|| "it has no `match` and no `when`, so it denies every machine that reaches it".to_owned())
}

fn never_reached(earlier: &[Arc<Rule>], rule: &Rule) -> Option<String> {
    let first = earlier.iter().find(|earlier| {
        !earlier.is_shadow
            && earlier.when.is_none()
            && (earlier.action == Action::Deny || serves_all_of(earlier, rule))
            && (!earlier.needs_approval || rule.needs_approval)
            && rule.authorizers.iter().all(|name| earlier.authorizers.contains(name))
            && earlier.matcher.covers(&rule.matcher)
    })?;
    let advice = if first.action == Action::Deny { "narrow that rule" } else { "put it first" };
    Some(format!("it is never reached, since the rule {:?} matches all that it does; {advice}", first.name))
}

/// Whether the earlier rule is tried wherever the other is: for joins, and for adoptions.
fn serves_all_of(earlier: &Rule, rule: &Rule) -> bool {
    (earlier.admits_joins() || (rule.adopts && !rule.admits_joins())) && (earlier.adopts || !rule.adopts)
}

/// Warns of a machine that two rules admit by its own key. Only the first would count.
fn listed_twice(earlier: &[Arc<Rule>], rule: &Rule) -> Option<String> {
    let is_decisive = |rule: &Rule| rule.action == Action::Allow && rule.when.is_none() && !rule.is_shadow;
    ["endorsementKey", "fingerprint"].into_iter().filter(|_| is_decisive(rule)).find_map(|key| {
        let own: HashSet<&String> = rule.matcher.values_of(key).collect();
        let (first, value) = earlier
            .iter()
            .filter(|it| is_decisive(it))
            .find_map(|earlier| Some((earlier, earlier.matcher.values_of(key).find(|value| own.contains(value))?)))?;
        Some(format!("the rule {:?} lists {value} too, and comes first; take it out of one of them", first.name))
    })
}

fn kept_waiting(earlier: &[Arc<Rule>], rule: &Rule) -> Option<String> {
    let first = earlier.iter().filter(|_| rule.action == Action::Allow).find(|earlier| {
        let reads_provisioner = earlier.when.as_ref().is_some_and(|when| when.reads_provisioner);
        reads_provisioner && !earlier.is_shadow && earlier.vouched_by != rule.vouched_by && overlap(earlier, rule)
    })?;
    Some(format!(
        "a new machine that also fits the `match` of the rule {:?} waits for that rule's provisioner, and never \
         reaches this one; make the two differ in `match`",
        first.name
    ))
}

/// Describes each way in which a rule admits more than the admin is likely to mean.
fn too_wide(rule: &Rule, has_mutual_tls: bool) -> impl Iterator<Item = String> {
    let from_anywhere = rule.source_address.iter().any(|source| match source {
        SourceAddress::Network(network) => network.prefix_len() == 0,
        other => *other == SourceAddress::Any,
    });
    let has_match_only = rule.when.is_none() && rule.vouched_by.is_none();
    let ways = [
        (
            has_match_only && rule.schema.self_named && from_anywhere && !has_mutual_tls,
            "it admits anyone who can reach the port; give it a sourceAddress, or set tls.clientCaFile",
        ),
        (
            has_match_only && rule.schema.has_cloud && rule.matcher.is_broad(),
            "it admits every machine of the account, node or not; also match on what only nodes have",
        ),
        (
            rule.schema.has_cloud && from_anywhere && rule.join_window.is_none(),
            "with no limit on source or time, a copied proof of a machine that never joined works for ever",
        ),
    ];
    ways.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text.to_owned())
}

/// Warns if an earlier rule can admit machines that a deny rule matches. An earlier rule that matches only such
/// machines is taken to be an exception that the admin means.
fn escape(earlier: &Rule, deny: &Rule) -> Option<String> {
    let overlaps = earlier.action == Action::Allow && !earlier.is_shadow && overlap(earlier, deny);
    let is_exception = deny.when.is_none() && deny.matcher.covers(&earlier.matcher);
    (overlaps && !is_exception)
        .then(|| format!("it does not deny the machines that the earlier rule {:?} admits; put it first", earlier.name))
}

/// Whether one machine could fit the `match` of both rules.
fn overlap(one: &Rule, other: &Rule) -> bool {
    one.authorizers.iter().any(|name| other.authorizers.contains(name)) && !one.matcher.excludes(&other.matcher)
}
