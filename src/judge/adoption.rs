//! Finds the machine behind a running Node, and the rule under which it goes on record. `nodes adopt`, the reconciler
//! and `doctor --pre` all go by this.

use std::collections::BTreeMap;
use std::net::IpAddr;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::gather::{Applicant, Judge, Subject};
use crate::decision::{NameSource, Purpose, decide};
use crate::ledger::{
    Details, Ledger, MOST_ADDRESSES, NodeSummary, PinError, StoreError, details_of, key_of, summarize,
};
use crate::machine::{Facts, IdentifiedMachine, Machine, Simulated};
use crate::policy::{Assessment, Policy, RequestFacts};
use crate::wire::{NodeName, Outcome, ProviderId, Reason, Refusal};

/// A kubelet registers with this taint if a cloud controller is still to set its provider ID.
const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";

/// What an adoption reads of a Node.
pub struct RunningMachine {
    pub name: NodeName,
    pub node: NodeSummary,
    /// Those that its Node shows.
    pub addresses: Vec<IpAddr>,
    labels: BTreeMap<String, String>,
    awaits_cloud_controller: bool,
}

/// A machine that the rules admit under its Node's name.
pub struct Adoption {
    pub machine: Machine<Simulated>,
    pub assessment: Assessment,
}

/// Why a Node is not adopted.
#[derive(Debug, thiserror::Error)]
#[error("{detail}")]
pub struct Obstacle {
    /// The end of a sentence about every Node that has this obstacle. It names no machine.
    pub summary: String,
    pub detail: String,
    pub reason: Option<Reason>,
}

impl RunningMachine {
    pub fn of(name: NodeName, node: &Node) -> Self {
        let mut taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
        let awaits_cloud_controller = taints.any(|taint| taint.key == UNINITIALIZED);
        let shown = node.status.iter().flat_map(|status| status.addresses.iter().flatten());
        let addresses = shown.filter_map(|it| it.address.parse().ok()).collect();
        Self { name, node: summarize(node), addresses, labels: node.labels().clone(), awaits_cloud_controller }
    }

    pub fn provider_id(&self) -> Option<ProviderId> {
        self.node.provider_id.as_ref()?.parse().ok()
    }
}

impl Adoption {
    pub fn machine_id(&self) -> &str {
        &self.machine.facts().id
    }

    pub fn details(&self) -> Details {
        details_of(&self.machine, &self.assessment, None)
    }

    /// Describes each of the Node's labels to which the rule gives another value.
    pub fn label_changes(&self, running: &RunningMachine) -> Vec<String> {
        let change = |(key, new): (&String, &String)| {
            let old = running.labels.get(key).filter(|old| *old != new)?;
            Some(format!("its label {key} changes from {old:?} to {new:?}"))
        };
        self.assessment.kubelet().labels.iter().filter_map(change).collect()
    }

    /// Pins the addresses of `servingAddresses` that the Node shows and that are free. Its kubelet may not ask for a
    /// certificate for months, and until then another node could take them.
    pub async fn pin_addresses(
        &self,
        policy: &Policy,
        ledger: &Ledger,
        running: &RunningMachine,
    ) -> Result<(), Obstacle> {
        let is_wanted = |address: &&IpAddr| {
            self.assessment.is_in_serving_addresses(address)
                && (running.node.is_control_plane || !policy.reserves(&address.to_string()))
        };
        for address in running.addresses.iter().filter(is_wanted).take(MOST_ADDRESSES) {
            if let Err(PinError::Store(error)) = ledger.pin(running.name.as_str(), &[*address].into(), None).await {
                return Err(error.into());
            }
        }
        Ok(())
    }

    /// Fails if the machine is on record under another name, or the admin has excluded it.
    pub fn check_ledger(&self, ledger: &Ledger, name: &NodeName) -> Result<(), Obstacle> {
        if ledger.status_of(&key_of(self.machine_id()))?.exclusion.is_some() {
            let detail = format!("the admin has retired or rejected {}", self.machine_id());
            return Err(Obstacle::new("the admin has retired their machines", detail));
        }
        match ledger.record_of(self.machine_id())?.filter(|other| other.name() != name.as_str()) {
            Some(other) => {
                let detail = format!("{} already has the name {}", self.machine_id(), other.name());
                Err(Obstacle::new("their machines are on record under other names", detail))
            }
            None => Ok(()),
        }
    }
}

impl Obstacle {
    pub fn new(summary: &str, detail: impl Into<String>) -> Self {
        Self { summary: summary.to_owned(), detail: detail.into(), reason: None }
    }

    /// Whether a service that had to be asked did not answer.
    pub fn is_outage(&self) -> bool {
        self.reason.is_some_and(|reason| reason.outcome() == Outcome::Retry && reason != Reason::MachineNotReady)
    }
}

impl From<Refusal> for Obstacle {
    fn from(refusal: Refusal) -> Self {
        let summary = format!("they get {}", refusal.reason.as_str());
        Self { summary, detail: refusal.to_string(), reason: Some(refusal.reason) }
    }
}

impl From<StoreError> for Obstacle {
    fn from(error: StoreError) -> Self {
        Refusal::from(error).into()
    }
}

impl Judge {
    /// Decides on a Node as a rule with `adopt` would. It reads no record.
    pub async fn adopt_by_rule(&self, ledger: &Ledger, running: &RunningMachine) -> Result<Adoption, Obstacle> {
        if !running.node.has_had_kubelet {
            return Err(Obstacle::new("no kubelet has reported for them", "no kubelet has reported for it"));
        }
        let in_cloud = match running.provider_id() {
            Some(id) => self.adopt_in_cloud(ledger, running, &id, false).await?,
            None => None,
        };
        let without_cloud = self.authorizers.self_named().filter(|name| self.policy.adopts_by(name));
        // A cloud's machine must not go on record as one that has none, just because its provider ID comes late.
        let may_have_cloud = running.awaits_cloud_controller && running.provider_id().is_none();
        let adoption = match (in_cloud, without_cloud.filter(|_| !may_have_cloud), &running.node.provider_id) {
            (Some(adoption), ..) => adoption,
            (None, Some(authorizer), _) => {
                let identified = self.authorizers.simulate_proof(authorizer, running.name.as_str()).await?;
                self.decide_adoption(ledger, running, identified).await?
            }
            (None, None, None) => return Err(Obstacle::new("they have no provider ID", "it has no provider ID")),
            (None, None, Some(id)) => {
                let detail = format!("no authorizer that is on knows a machine {id}");
                return Err(Obstacle::new("no authorizer that is on knows their provider IDs", detail));
            }
        };
        if !adoption.assessment.adopts() {
            let summary = format!("they match the rule {}, which does not adopt", adoption.assessment.rule());
            return Err(Obstacle::new(&summary, &summary));
        }
        let changes = adoption.label_changes(running);
        // A control-plane node that a rule has adopted is never labelled.
        if !changes.is_empty() && !running.node.is_control_plane {
            return Err(Obstacle::new("their rule would change one of their labels", changes.join("; ")));
        }
        Ok(adoption)
    }

    /// Finds the machine with this provider ID that the rules admit. The ID need not name an account, so there can be
    /// several candidates. It is `None` if no authorizer knows such IDs.
    pub async fn adopt_in_cloud(
        &self,
        ledger: &Ledger,
        running: &RunningMachine,
        id: &ProviderId,
        is_admins_id: bool,
    ) -> Result<Option<Adoption>, Obstacle> {
        let mut obstacles: Vec<Obstacle> = Vec::new();
        for identified in self.authorizers.locate(id, &|key| self.policy.values_of(key)).await? {
            match self.decide_adoption(ledger, running, identified.simulated()).await {
                Ok(found) if is_admins_id || has_name(found.machine.facts(), &running.name) => return Ok(Some(found)),
                Ok(found) => {
                    let detail = format!(
                        "the cloud does not give this name to {}, and a kubelet writes its own provider ID; if it is \
                         right, run `node-authorizer nodes adopt {} --provider-id {id}`",
                        found.machine_id(),
                        running.name
                    );
                    return Err(Obstacle::new("the cloud gives their machines other names", detail));
                }
                Err(refusal) => obstacles.push(refusal.into()),
            }
        }
        // Two authorizers of one family find the same machine, and often have the same rules.
        obstacles.dedup_by(|one, other| one.detail == other.detail);
        let detail = obstacles.iter().map(|it| it.detail.as_str()).collect::<Vec<_>>().join("; ");
        // The accounts that do not list the machine say the least.
        let telling =
            obstacles.into_iter().max_by_key(|it| (it.is_outage(), it.reason != Some(Reason::MachineNotReady)));
        telling.map_or(Ok(None), |obstacle| Err(Obstacle { detail, ..obstacle }))
    }

    pub async fn decide_adoption(
        &self,
        ledger: &Ledger,
        running: &RunningMachine,
        identified: IdentifiedMachine<'_, Simulated>,
    ) -> Result<Adoption, Refusal> {
        let is_control_plane = running.node.is_control_plane;
        let applicant = Applicant {
            subject: Subject::IdentifiedMachine(identified),
            request: RequestFacts::default(),
            name: if is_control_plane { NameSource::ControlPlane } else { NameSource::Fixed(running.name.clone()) },
            is_on_record: false,
            node: None,
        };
        let inputs = self.gather(ledger, applicant, Purpose::Adopt).await?;
        let assessment = decide(&self.policy, &inputs, Purpose::Adopt, ledger.now()).into_assessment()?;
        Ok(Adoption { machine: inputs.machine?, assessment })
    }
}

/// Whether this is one of the names of the machine, under any domain.
fn has_name(facts: &Facts, name: &NodeName) -> bool {
    facts.names.values().any(|known| known.split('.').next() == name.as_str().split('.').next())
}
