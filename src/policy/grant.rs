use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::Reserved;
use super::rule::Rule;
use crate::authorizers::{HostName, Machine};
use crate::wire::{Kubelet, NodeName, Reason, Refusal};

/// Policy's leave for a machine to join. Only [`super::Policy`] makes one.
pub struct Grant {
    pub(super) machine: Machine,
    pub(super) rule: Arc<Rule>,
    pub(super) reserved: Arc<Reserved>,
    pub(super) name: Result<NodeName, Refusal>,
    pub(super) caller: Option<IpAddr>,
    pub(super) may_be_first: bool,
}

impl Grant {
    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    pub fn rule(&self) -> &str {
        &self.rule.name
    }

    pub fn caller(&self) -> Option<IpAddr> {
        self.caller
    }

    /// The name for a first join. A machine that has joined before keeps the one that it has.
    pub fn proposed_name(&self) -> Result<&NodeName, Refusal> {
        self.name.as_ref().map_err(Refusal::clone)
    }

    /// Whether the join window is still open. It binds a first join only.
    pub fn may_be_first(&self) -> bool {
        self.may_be_first
    }

    /// Checks the name that the ledger settles on, whether new or pinned.
    pub fn check_name(&self, name: &NodeName) -> Result<(), Refusal> {
        if self.reserved.covers(name.as_str()) {
            let detail = format!("The name {name} belongs to the control plane, and no node may have it.");
            return Err(Refusal::new(Reason::NameNotAllowed, detail));
        }
        Ok(())
    }

    /// The SANs of the serving certificate, if the rule gives one.
    pub fn serving_names(&self, name: &NodeName) -> Option<BTreeSet<HostName>> {
        let all = self.machine.facts().serving_names.iter().cloned().chain([HostName::Dns(name.clone())]);
        self.rule.serving_certificate.then(|| all.filter(|host| !self.reserved.covers(&host.to_string())).collect())
    }

    /// The SANs that the machine's kubelet may ask for: those, and the names and addresses that it has for now.
    pub fn names_on_request(&self, name: &NodeName) -> Option<BTreeSet<HostName>> {
        let facts = self.machine.facts();
        let lent = facts.addresses.iter().copied().map(HostName::Address).chain(facts.lent_names.iter().cloned());
        let mut names = self.serving_names(name)?;
        names.extend(lent.filter(|host| !self.reserved.covers(&host.to_string())));
        Some(names)
    }

    pub fn allows_new_secret_after_restart(&self) -> bool {
        self.rule.new_secret_after_restart
    }

    pub fn kubelet(&self) -> &Kubelet {
        &self.rule.kubelet
    }

    pub fn certificate_ttl(&self) -> Duration {
        self.rule.certificate_ttl
    }

    pub fn token_ttl(&self) -> Duration {
        self.rule.token_ttl
    }
}
