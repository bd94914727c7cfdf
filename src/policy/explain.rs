//! Explains the policy: how each rule judges one machine, and which rules look like mistakes.

use jiff::Timestamp;
use serde::Serialize;

use super::matcher::Check;
use super::rule::{Rule, SourceAddress};
use super::rules::Policy;
use super::when::{self, RequestFacts};
use crate::machine::Machine;

#[derive(Serialize)]
pub struct RuleReport {
    pub rule: String,
    pub shadow: bool,
    pub matches: bool,
    pub checks: Vec<Check>,
}

/// A rule's name, and what is amiss with it.
pub type Warning = (String, String);

impl Policy {
    /// Evaluates every condition of every rule for the machine's authorizer, without stopping at the first failure.
    pub fn explain<How>(&self, machine: &Machine<How>, request: &RequestFacts, now: Timestamp) -> Vec<RuleReport> {
        let variables = when::variables(machine.schema(), machine.facts(), machine.authorizer(), request, now);
        let report = |rule: &Rule| {
            let mut checks = rule.matcher.checks(machine.facts());
            checks.extend(rule.when.as_ref().map(|when| {
                let outcome = when.holds(&variables);
                let seen = outcome.as_ref().map_or_else(|error| format!("an error: {error}"), ToString::to_string);
                Check { fact: "when".to_owned(), expected: when.source.clone(), seen, holds: outcome.unwrap_or(false) }
            }));
            RuleReport {
                rule: rule.name.clone(),
                shadow: rule.is_shadow,
                matches: checks.iter().all(|check| check.holds),
                checks,
            }
        };
        self.with_shadows().unwrap_or(self).rules_for(machine.authorizer()).map(|rule| report(rule)).collect()
    }

    pub fn warnings(&self, has_mutual_tls: bool) -> Vec<Warning> {
        let rules = &self.with_shadows().unwrap_or(self).rules;
        let mut warnings = Vec::new();
        for (index, rule) in rules.iter().enumerate() {
            let mut warn = |text: String| warnings.push((rule.name.clone(), text));
            let from_anywhere = rule.source_address.iter().any(|source| match source {
                SourceAddress::Network(network) => network.prefix_len() == 0,
                other => *other == SourceAddress::Any,
            });
            if rule.when.is_none() && rule.schema.self_named && from_anywhere && !has_mutual_tls {
                warn(
                    "it admits anyone who can reach the port; give it a sourceAddress, or set tls.clientCaFile"
                        .to_owned(),
                );
            }
            if rule.when.is_none() && rule.schema.has_cloud && rule.matcher.is_broad() {
                warn(
                    "it admits every machine of the account, node or not; also match on what only nodes have"
                        .to_owned(),
                );
            }
            if rule.schema.has_cloud && from_anywhere && rule.join_window.is_none() {
                warn(
                    "with no limit on source or time, a copied proof of a machine that never joined works for ever"
                        .to_owned(),
                );
            }
            rule.matcher.doubts().for_each(&mut warn);
            super::kubelet_fields::unknown(&rule.kubelet.config).for_each(&mut warn);
            let covers = |earlier: &&std::sync::Arc<Rule>| {
                !earlier.is_shadow
                    && earlier.when.is_none()
                    && rule.authorizers.iter().all(|name| earlier.authorizers.contains(name))
                    && earlier.matcher.covers(&rule.matcher)
            };
            if let Some(earlier) = rules.iter().take(index).find(covers) {
                warn(format!(
                    "it is never reached, since the rule {:?} matches all that it does; put it first",
                    earlier.name
                ));
            }
        }
        warnings
    }
}
