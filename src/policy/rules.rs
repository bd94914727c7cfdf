//! [`Policy`]: the list of rules, and what can be asked of it before a machine's facts are all known.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;

use super::kubelet::KubeletTemplate;
use super::reserved::ReservedNames;
use super::rule::{Action, ComputedLabels, Rule, RuleSettings};
use crate::machine::{Catalog, IdentifiedMachine, Provisioner};
use crate::settings::{SettingProblem, ensure_at};
use crate::text::printable;
use crate::wire::{CredentialKind, Kubelet, Reason, Refusal};

/// How many rules a refusal's cause lists.
const MOST_MISMATCHES: usize = 20;

pub struct Policy {
    pub(super) rules: Vec<Arc<Rule>>,
    pub(super) reserved: Arc<ReservedNames>,
    shadowed: Option<Box<Self>>,
}

/// What a rule gives one node.
pub struct Terms {
    pub kubelet: Kubelet,
    /// The keys of `labelsFrom` that have not been evaluated for the node yet.
    pub awaited_labels: Vec<String>,
    /// The keys of the labels in the rule's own `kubelet` block.
    pub own_labels: Vec<String>,
    pub lifetime: Duration,
    pub has_serving_certificate: bool,
    pub serving_addresses: Vec<IpNet>,
}

impl Policy {
    /// `offered` are the kinds of credential that this server can issue, and `kubelet` is what every rule starts from.
    pub fn new(
        settings: &[RuleSettings],
        catalog: &Catalog,
        offered: &[CredentialKind],
        reserved: ReservedNames,
        kubelet: &KubeletTemplate,
    ) -> anyhow::Result<Self> {
        let mut names = HashSet::new();
        let mut all = Vec::new();
        let reserved = Arc::new(reserved);
        for rule in settings {
            ensure_at!(names.insert(&rule.name), "rules", "two are named {:?}", rule.name);
            all.push(Arc::new(
                Rule::new(rule, catalog, offered, kubelet)
                    .map_err(|error| SettingProblem::from(error).in_rule(&rule.name))?,
            ));
        }
        let rules: Vec<_> = all.iter().filter(|rule| !rule.is_shadow).cloned().collect();
        ensure_at!(
            rules.iter().any(|rule| rule.action == Action::Allow),
            "rules",
            "there is none that decides to admit, so every machine would be denied"
        );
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

    /// What the rule of this name gives a node whose `labelsFrom` gave `computed`.
    pub fn terms_of(&self, rule: &str, computed: &ComputedLabels, credential: CredentialKind) -> Option<Terms> {
        self.with_action(Action::Allow).find(|known| known.name == rule).map(|rule| Terms {
            kubelet: rule.kubelet_with(computed),
            awaited_labels: rule.labels_from.keys().filter(|key| !computed.contains_key(*key)).cloned().collect(),
            own_labels: rule.own_labels.clone(),
            lifetime: rule.lifetime(credential),
            has_serving_certificate: rule.serving_certificate,
            serving_addresses: rule.serving_addresses.clone(),
        })
    }

    /// How long a certificate from a CSR lasts under the first of these rules that exists. `None` means as long as the
    /// cluster's own, which is the default for a node that could not join again after its certificate had expired.
    pub fn csr_lifetime(&self, rules: &[&str], has_secret: bool) -> Option<Duration> {
        let rule = rules.iter().find_map(|name| self.with_action(Action::Allow).find(|rule| rule.name == *name))?;
        rule.certificate_ttl.or((has_secret && rule.admits_joins()).then(|| rule.lifetime(CredentialKind::Certificate)))
    }

    /// The key of every label that a rule can give.
    pub fn label_keys(&self) -> BTreeSet<&str> {
        let keys = self.rules.iter().flat_map(|rule| rule.kubelet.labels.keys().chain(rule.labels_from.keys()));
        keys.map(String::as_str).collect()
    }

    /// Whether the server may have to label Nodes: for a rule, or for a machine that was enrolled with labels.
    pub fn gives_labels(&self) -> bool {
        !self.label_keys().is_empty() || self.rules.iter().any(|rule| rule.schema.approval_unless.is_some())
    }

    /// Whether a rule gives this label. A computed one can have any value.
    pub fn hands_out(&self, key: &str, value: &str) -> bool {
        let gives = |rule: &Arc<Rule>| {
            rule.labels_from.contains_key(key) || rule.kubelet.labels.get(key).is_some_and(|given| given == value)
        };
        self.with_action(Action::Allow).any(gives)
    }

    /// Keeps these SANs of an API server's certificate from new machines, and out of workers' serving certificates.
    pub fn reserve_api_server_names(&self, hosts: &BTreeSet<String>) {
        self.reserved.add_api_server_names(hosts);
    }

    /// Whether a worker's serving certificate could never hold this address.
    pub fn reserves(&self, host: &str) -> bool {
        !self.reserved.is_free(host, false)
    }

    pub fn adopts(&self) -> bool {
        self.rules.iter().any(|rule| rule.adopts)
    }

    pub fn adopts_by(&self, authorizer: &str) -> bool {
        self.rules_for(authorizer).any(|rule| rule.adopts)
    }

    pub fn admits_joins_by(&self, authorizer: &str) -> bool {
        self.rules_for(authorizer).any(|rule| rule.admits_joins())
    }

    pub fn needs_approvals(&self) -> bool {
        self.rules.iter().any(|rule| rule.needs_approval)
    }

    pub fn offers(&self, kind: CredentialKind) -> bool {
        self.with_action(Action::Allow).any(|rule| rule.credentials.contains(&kind))
    }

    /// Each deny rule's name and `maxNodes`.
    pub fn deny_rules(&self) -> impl Iterator<Item = (&str, Option<usize>)> {
        self.with_action(Action::Deny).map(|rule| (rule.name.as_str(), rule.max_nodes))
    }

    /// The provisioners that any rule names, each with whether a rule reads its objects.
    pub fn provisioners(&self) -> BTreeMap<Provisioner, bool> {
        let mut named: BTreeMap<Provisioner, bool> = BTreeMap::new();
        for rule in &self.with_shadows().unwrap_or(self).rules {
            if let Some(provisioner) = rule.vouched_by {
                *named.entry(provisioner).or_default() |= rule.reads_provisioner();
            }
        }
        named
    }

    /// Denies a machine that its proof alone rules out, or else returns the keys that the remaining rules read. This
    /// runs before the cloud is asked, because anyone can get a valid proof for a machine of their own, and must not be
    /// able to spend our cloud quota with it.
    pub fn screen<How>(&self, machine: &IdentifiedMachine<'_, How>) -> Result<Vec<&str>, Refusal> {
        let mut mismatches = Vec::new();
        let mut keys = Vec::new();
        let mut may_be_admitted = false;
        for rule in self.rules_for(machine.authorizer().name) {
            match rule.matcher.contradiction(machine.facts()) {
                None => {
                    keys.extend(rule.keys());
                    may_be_admitted |= rule.action == Action::Allow;
                }
                Some(_) if rule.action == Action::Deny => {}
                Some(why) => mismatches.push(format!("rule {}: {why}", rule.name)),
            }
        }
        if may_be_admitted { Ok(keys) } else { Err(no_rule_matched(&mismatches)) }
    }

    /// Every value that a rule admits for a `match` key.
    pub fn values_of(&self, key: &str) -> Vec<String> {
        let values: BTreeSet<&String> =
            self.with_action(Action::Allow).flat_map(|rule| rule.matcher.values_of(key)).collect();
        values.into_iter().cloned().collect()
    }

    pub(super) fn rules_for<'a>(&'a self, authorizer: &'a str) -> impl Iterator<Item = &'a Arc<Rule>> {
        self.rules.iter().filter(move |rule| rule.authorizers.contains(&authorizer))
    }

    fn with_action(&self, action: Action) -> impl Iterator<Item = &Arc<Rule>> {
        self.rules.iter().filter(move |rule| rule.action == action)
    }
}

pub(super) fn no_rule_matched(mismatches: &[String]) -> Refusal {
    let detail = "No rule admits this machine. The server's log compares it with each rule, under this request ID.";
    let cause = if mismatches.is_empty() { "no rule is for this authorizer".to_owned() } else { summary(mismatches) };
    Refusal::new(Reason::NoRuleMatched, detail).because(cause)
}

/// Joins the first few mismatches, to keep an audit line short. `explain` shows them all.
pub(super) fn summary(mismatches: &[String]) -> String {
    let shown: Vec<String> = mismatches.iter().take(MOST_MISMATCHES).map(|why| printable(why)).collect();
    match mismatches.len().saturating_sub(MOST_MISMATCHES) {
        0 => shown.join("; "),
        more => format!("{}; and {more} more rules", shown.join("; ")),
    }
}
