//! Everything that a decision rests on, besides the policy and the time.

use std::collections::BTreeMap;

use super::brake::{BrakeState, Objection};
use crate::machine::Machine;
use crate::policy::RequestFacts;
use crate::wire::{NodeName, Refusal};

pub struct Inputs<How> {
    /// The error is why the config rules the machine out before any rule is tried, as when its authorizer is off. It is
    /// never an outage, since there is then no decision to make.
    pub machine: Result<Machine<How>, Refusal>,
    /// Why no rule may admit the machine, as when its CA has been removed. Deny rules still apply to it.
    pub distrust: Option<Refusal>,
    pub request: RequestFacts,
    pub name: NameSource,
    /// Whether the machine owns a record, whoever is asking in its name.
    pub is_on_record: bool,
    /// Whether it is judged as a node that joined in another way.
    pub is_adopted: bool,
    /// Set if the caller is known to be a node on record, by its join secret or its certificate.
    pub node: Option<RunningNode>,
}

/// Where the node's name comes from.
#[derive(Clone)]
pub enum NameSource {
    /// The node has this name, or the admin gives it.
    Fixed(NodeName),
    /// A control-plane node has it. It is not checked, since its API server may have the same name.
    ControlPlane,
    /// The rule proposes it. A preview of a first join assumes that it is free.
    Rule,
    /// The ledger picks it after the decision, and makes the checks of a first join on a fresh read.
    Ledger,
}

/// A node on record that is live and not revoked.
#[derive(Clone, Default)]
pub struct RunningNode {
    /// The rule on its record.
    pub rule: String,
    /// This is looked up only if the rules object to the node.
    pub is_control_plane: bool,
    /// What the brake says of each objection to the node. One that is not listed applies.
    pub brake: BTreeMap<Objection, BrakeState>,
}

impl<How> Inputs<How> {
    /// The inputs for a preview of a machine's first join.
    pub fn of_new_machine(machine: Machine<How>, request: RequestFacts) -> Self {
        Self {
            machine: Ok(machine),
            distrust: None,
            request,
            name: NameSource::Rule,
            is_on_record: false,
            is_adopted: false,
            node: None,
        }
    }
}

impl RunningNode {
    pub(super) fn state_of(&self, objection: &Objection) -> BrakeState {
        let counted = self.brake.get(objection).copied().unwrap_or(BrakeState::Applies);
        if self.is_control_plane { BrakeState::Held } else { counted }
    }
}
