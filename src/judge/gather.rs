//! [`Judge::gather`]: collects the inputs of a decision, whatever its purpose.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;

use super::approvals::WaitingList;
use crate::authorizers::Authorizers;
use crate::decision::{Brake, Decision, Inputs, NameSource, Purpose, RunningNode, decide, objections};
use crate::gates::Gates;
use crate::ledger::{Ledger, Owner, StoreError};
use crate::machine::{IdentifiedMachine, Machine, Recalled};
use crate::policy::{Policy, RequestFacts, Terms};
use crate::wire::{NodeName, Refusal};

/// One config's rules, with what it needs to apply them to live machines. The server and the commands each have one.
pub struct Judge {
    pub authorizers: Authorizers,
    pub policy: Policy,
    pub brake: Mutex<Brake>,
    /// Absent for a command that cannot reach the provisioners.
    pub gates: Option<Arc<Gates>>,
    pub(super) waiting: WaitingList,
}

/// A machine to decide on, and what its caller knows of it. [`Inputs`] describes the fields.
pub struct Applicant<'a, How> {
    pub subject: Subject<'a, How>,
    pub request: RequestFacts,
    pub name: NameSource,
    pub is_on_record: bool,
    /// The name and owner of the running node that the caller is known to be.
    pub node: Option<(&'a str, &'a Owner)>,
}

pub enum Subject<'a, How> {
    IdentifiedMachine(IdentifiedMachine<'a, How>),
    /// Its cloud has been asked already.
    Known(Machine<How>),
    /// The config no longer trusts what vouched for it.
    Distrusted(IdentifiedMachine<'a, How>, Refusal),
    /// The config no longer has its authorizer.
    RuledOut(Refusal),
}

impl Judge {
    pub fn new(authorizers: Authorizers, policy: Policy, gates: Option<Arc<Gates>>) -> Self {
        let brake = Mutex::new(Brake::new(policy.deny_rules()));
        Self { authorizers, policy, brake, gates, waiting: WaitingList::default() }
    }

    /// Collects the inputs of a decision. A running node is also counted for the brake, since that is one of them.
    ///
    /// An error means that no decision can be made: the machine is not running, or someone cannot be asked.
    pub async fn gather<How>(
        &self,
        ledger: &Ledger,
        applicant: Applicant<'_, How>,
        purpose: Purpose,
    ) -> Result<Inputs<How>, Refusal> {
        self.gather_under(&self.policy, &self.brake, ledger, applicant, purpose).await
    }

    /// The same for a node on record. Its latest join stands in for the request.
    pub async fn gather_for_node(
        &self,
        ledger: &Ledger,
        name: &str,
        owner: &Owner,
        purpose: Purpose,
    ) -> Result<Inputs<Recalled>, Refusal> {
        let applicant = Applicant {
            subject: match self.authorizers.recall(&owner.stored_machine()) {
                Ok((identified, None)) => Subject::IdentifiedMachine(identified),
                Ok((identified, Some(why))) => Subject::Distrusted(identified, why),
                Err(why) => Subject::RuledOut(why),
            },
            request: RequestFacts {
                source: owner.details().source_address,
                credential: owner.credential(),
                time: owner.latest_join_or_adoption(),
            },
            name: NameSource::Fixed(name.parse::<NodeName>().map_err(StoreError::Unavailable)?),
            is_on_record: true,
            node: Some((name, owner)),
        };
        self.gather(ledger, applicant, purpose).await
    }

    pub async fn decide_for_node(
        &self,
        ledger: &Ledger,
        name: &str,
        owner: &Owner,
        purpose: Purpose,
    ) -> Result<Decision, Refusal> {
        let inputs = self.gather_for_node(ledger, name, owner, purpose).await?;
        Ok(decide(&self.policy, &inputs, purpose, Timestamp::now()))
    }

    /// Asks the cloud for the facts with these keys, and the provisioners for their objects.
    pub async fn look_up<How>(
        &self,
        identified: IdentifiedMachine<'_, How>,
        keys: &[&str],
    ) -> Result<Machine<How>, Refusal> {
        let machine = identified.look_up(keys).await?;
        Ok(match &self.gates {
            Some(gates) => gates.add_vouchers(machine).await,
            None => machine,
        })
    }

    /// [`Self::gather`] under another policy, as for shadow rules.
    pub(super) async fn gather_under<How>(
        &self,
        policy: &Policy,
        brake: &Mutex<Brake>,
        ledger: &Ledger,
        Applicant { subject, request, name, is_on_record, node }: Applicant<'_, How>,
        purpose: Purpose,
    ) -> Result<Inputs<How>, Refusal> {
        let mut distrust = None;
        let machine = match subject {
            Subject::Distrusted(identified, why) => {
                distrust = Some(why);
                Ok(self.look_up(identified, &policy.all_keys()).await?)
            }
            Subject::Known(machine) => Ok(machine),
            Subject::RuledOut(refusal) => Err(refusal),
            Subject::IdentifiedMachine(identified) => match policy.screen(&identified) {
                Ok(keys) => Ok(self.look_up(identified, &keys).await?),
                // The brake may still let this node have credentials, if its machine exists and no deny rule matches it.
                Err(_) if node.is_some() && purpose.protects_running_nodes() => {
                    Ok(self.look_up(identified, &policy.all_keys()).await?)
                }
                Err(refusal) => Err(refusal),
            },
        };
        let running =
            node.map(|(_, owner)| RunningNode { rule: owner.details().rule.clone(), ..RunningNode::default() });
        let is_adopted = match purpose {
            Purpose::Join => false,
            Purpose::Adopt => true,
            Purpose::Renew | Purpose::Review | Purpose::Move => node.is_some_and(|(_, it)| it.credential().is_none()),
        };
        let mut inputs = Inputs { machine, distrust, request, name, is_on_record, is_adopted, node: running };
        let Some((name, _)) = node else { return Ok(inputs) };

        let objections = objections(policy, &inputs, Timestamp::now())?;
        let is_control_plane = !objections.is_empty() && ledger.is_control_plane(name).await?;
        if let Some(node) = &mut inputs.node {
            let mut brake = brake.lock();
            brake.count(name, if is_control_plane { &[] } else { &objections });
            node.is_control_plane = is_control_plane;
            node.brake = brake.states(name);
        }
        Ok(inputs)
    }
}

/// What the rule on the owner's record and its enrolment give it, if the policy still has that rule.
pub fn terms_of(policy: &Policy, owner: &Owner) -> Option<Terms> {
    let details = owner.details();
    let terms = policy.terms_of(&details.rule, &details.labels, owner.credential().unwrap_or_default())?;
    Some(Terms { kubelet: details.enrolment.over(terms.kubelet), ..terms })
}

/// How long the owner's next certificate from a CSR lasts. `admitting` counts if the rule on its record is gone.
pub fn csr_lifetime(
    policy: &Policy,
    owner: &Owner,
    admitting: Option<&str>,
    is_control_plane: bool,
) -> Option<Duration> {
    let rules: Vec<&str> = [owner.details().rule.as_str()].into_iter().chain(admitting).collect();
    policy.csr_lifetime(&rules, owner.has_any_secret() && !is_control_plane)
}
