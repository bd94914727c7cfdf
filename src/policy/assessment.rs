//! What the matching rule says about a machine. This is information only, and no credential can be issued from it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::reserved::ReservedNames;
use super::rule::{ComputedLabels, Rule, SourceAddress};
use super::variables::RequestFacts;
use crate::machine::{Facts, HostName, Machine, Provisioner};
use crate::wire::{CredentialKind, Kubelet, NodeName, Reason, Refusal};

/// The longest value of a label. A kubelet puts its name in one.
pub const LONGEST_NEW_NAME: usize = 63;

pub struct Assessment {
    rule: Arc<Rule>,
    reserved: Arc<ReservedNames>,
    name: Result<NodeName, Refusal>,
    is_within_join_window: bool,
    addresses: Vec<IpAddr>,
    serving_names: Vec<HostName>,
    movable_names: Vec<HostName>,
    /// The values of `labelsFrom`. An error here stops a join, but not a renewal, which sets no label.
    computed_labels: Result<ComputedLabels, Refusal>,
}

impl Assessment {
    /// `age` is the time since the machine started, where a cloud records that.
    pub(super) fn new<How>(
        rule: &Arc<Rule>,
        reserved: &Arc<ReservedNames>,
        machine: &Machine<How>,
        age: Option<Duration>,
        computed_labels: Result<ComputedLabels, Refusal>,
    ) -> Self {
        let facts = machine.facts();
        let name = match (facts.names.get(rule.naming), age) {
            (Some(name), _) => new_name(name, rule, facts).map_err(|why| by_rule(rule, Reason::NameNotAllowed, why)),
            (None, Some(_)) => Err(Refusal::not_ready(format_args!("the cloud gives no {} for it", rule.naming))),
            (None, None) => Err(by_rule(
                rule,
                Reason::NameNotAllowed,
                format!("This machine has no {} to be named by.", rule.naming),
            )),
        };
        Self {
            rule: Arc::clone(rule),
            reserved: Arc::clone(reserved),
            name,
            is_within_join_window: rule.join_window.zip(age).is_none_or(|(window, age)| age <= window),
            addresses: facts.addresses.clone(),
            serving_names: facts.serving_names.clone(),
            movable_names: facts.movable_names.clone(),
            computed_labels,
        }
    }

    pub fn rule(&self) -> &str {
        &self.rule.name
    }

    /// The name for a first join. A machine that has joined before keeps the name that it has.
    pub fn proposed_name(&self) -> Result<&NodeName, Refusal> {
        self.name.as_ref().map_err(Refusal::clone)
    }

    /// Whether the machine started recently enough for a first join.
    pub fn is_within_join_window(&self) -> bool {
        self.is_within_join_window
    }

    /// Checks that the rule allows the request's source address and its kind of credential.
    pub fn check_request(&self, request: &RequestFacts) -> Result<(), Refusal> {
        if let Some(caller) = request.source.filter(|caller| !self.allows_source(*caller)) {
            let detail = format!(
                "The request came from {caller}, which this machine may not call from. Call the server directly; behind \
                 a load balancer or NAT, the admin must name its addresses in the rule's sourceAddress."
            );
            return Err(by_rule(&self.rule, Reason::WrongSourceAddress, detail));
        }
        if let Some(kind) = request.credential.filter(|kind| !self.rule.credentials.contains(kind)) {
            let detail = format!("This machine cannot have a {kind} here. Ask for the other kind of credential.");
            return Err(by_rule(&self.rule, Reason::CredentialNotAllowed, detail));
        }
        Ok(())
    }

    /// Checks that a name is not reserved, whether it is new or the machine already has it.
    pub fn check_name(&self, name: &NodeName) -> Result<(), Refusal> {
        if self.reserved.covers(name.as_str()) { Err(reserved(name)) } else { Ok(()) }
    }

    /// The same for a machine's first name, which may not be in an API server's certificate either.
    pub fn check_new_name(&self, name: &NodeName) -> Result<(), Refusal> {
        if self.reserved.is_of_an_api_server(name.as_str()) {
            return Err(reserved(name).because("it is in an API server's certificate"));
        }
        self.check_name(name)
    }

    /// The SANs of the serving certificate, if the rule gives one. `pinned` are the addresses that its record allows.
    pub fn serving_names(&self, name: &NodeName, pinned: &BTreeSet<IpAddr>) -> Option<BTreeSet<HostName>> {
        self.unreserved(name, pinned.iter().copied().map(HostName::Address), false)
    }

    /// The SANs that the machine's kubelet may ask for. They include the names and addresses that can move elsewhere,
    /// and `pinned`, which the caller must make sure are the node's alone.
    pub fn names_on_request(
        &self,
        name: &NodeName,
        pinned: &BTreeSet<IpAddr>,
        is_control_plane: bool,
    ) -> Option<BTreeSet<HostName>> {
        let movable = self
            .addresses
            .iter()
            .chain(pinned)
            .copied()
            .map(HostName::Address)
            .chain(self.movable_names.iter().cloned());
        self.unreserved(name, movable, is_control_plane)
    }

    pub fn gives_serving_certificate(&self) -> bool {
        self.rule.serving_certificate
    }

    pub fn is_in_serving_addresses(&self, address: &IpAddr) -> bool {
        self.rule.serving_addresses.iter().any(|range| range.contains(address))
    }

    fn unreserved(
        &self,
        name: &NodeName,
        more: impl IntoIterator<Item = HostName>,
        is_control_plane: bool,
    ) -> Option<BTreeSet<HostName>> {
        let all = self.serving_names.iter().cloned().chain([HostName::Dns(name.clone())]).chain(more);
        let free = all.filter(|host| self.reserved.is_free(&host.to_string(), is_control_plane));
        self.rule.serving_certificate.then(|| free.collect())
    }

    pub fn adopts(&self) -> bool {
        self.rule.adopts
    }

    pub fn allows_new_secret_after_restart(&self) -> bool {
        self.rule.new_secret_after_restart
    }

    pub fn allows_new_secret_after_reinstall(&self) -> bool {
        self.rule.new_secret_after_reinstall
    }

    pub fn vouched_by(&self) -> Option<Provisioner> {
        self.rule.vouched_by
    }

    pub fn computed_labels(&self) -> Result<&ComputedLabels, Refusal> {
        self.computed_labels.as_ref().map_err(Refusal::clone)
    }

    /// The kubelet's settings, with the computed labels if they could all be evaluated.
    pub fn kubelet(&self) -> Kubelet {
        self.rule.kubelet_with(self.computed_labels.as_ref().unwrap_or(&BTreeMap::new()))
    }

    pub fn lifetime(&self, credential: CredentialKind) -> Duration {
        self.rule.lifetime(credential)
    }

    fn allows_source(&self, caller: IpAddr) -> bool {
        self.rule.source_address.iter().any(|source| match source {
            SourceAddress::Any => true,
            SourceAddress::Instance => self.addresses.contains(&caller),
            SourceAddress::Network(network) => network.contains(&caller),
        })
    }
}

/// Checks a name for a first join. If another of the machine's names would do, the message says which.
fn new_name(text: &str, rule: &Rule, facts: &Facts) -> Result<NodeName, String> {
    let check = |text: &str| match text.parse::<NodeName>()? {
        name if text.len() <= LONGEST_NEW_NAME => Ok(name),
        name => Err(format!(
            "The name {name} has {} characters, and the API server would refuse its Node, because the label \
             kubernetes.io/hostname holds only {LONGEST_NEW_NAME}",
            text.len()
        )),
    };
    check(text).map_err(|why| {
        let works = |naming: &&&str| facts.names.get(**naming).is_some_and(|other| check(other).is_ok());
        match rule.schema.namings.iter().rfind(works) {
            Some(naming) => format!("{why}. The admin can give its rule `nodeName: {naming}`."),
            None => format!("{why}."),
        }
    })
}

fn reserved(name: &NodeName) -> Refusal {
    let detail = format!("The name {name} belongs to the control plane, and no node may have it.");
    Refusal::new(Reason::NameNotAllowed, detail)
}

fn by_rule(rule: &Rule, reason: Reason, detail: String) -> Refusal {
    Refusal::new(reason, detail).because(format_args!("rule {}", rule.name))
}
