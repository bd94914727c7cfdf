//! What a provisioner, such as Karpenter, says about a machine that it has launched.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::wire::{Reason, Refusal};

/// The values of a rule's `vouchedBy`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum Provisioner {
    Karpenter,
    ClusterApi,
}

/// The provisioner's object that names a machine. CEL sees it as `provisioner`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Voucher {
    /// `NodeClaim`, `Machine` or `MachinePool`.
    pub kind: String,
    pub name: String,
    pub labels: BTreeMap<String, String>,
    /// The name of a NodeClaim's node class.
    pub node_class: String,
    #[serde(skip)]
    pub is_deleting: bool,
    /// The Node that the provisioner has seen its machine become.
    #[serde(skip)]
    pub node: Option<String>,
}

/// The answer of each provisioner that was asked about a machine.
pub type Vouchers = BTreeMap<Provisioner, Result<Voucher, Refusal>>;

impl Voucher {
    /// Checks that the object lets its machine join.
    pub fn check(&self, by: Provisioner, is_on_record: bool) -> Result<(), Refusal> {
        let Self { kind, name, .. } = self;
        if self.is_deleting {
            return Err(by.does_not_vouch(format_args!("its {kind} {name} is being deleted")));
        }
        // The machine joined some other way, so this request is not its first join, and may be from one of its pods.
        if let Some(node) = self.node.as_ref().filter(|_| !is_on_record) {
            return Err(by.does_not_vouch(format_args!(
                "its {kind} {name} already has the Node {node}, which has no record; `nodes adopt` gives it one"
            )));
        }
        Ok(())
    }
}

impl Provisioner {
    pub const ALL: [Self; 2] = [Self::Karpenter, Self::ClusterApi];

    /// The refusal for a machine that no live object names. It is a retry, because the object lags behind the launch.
    pub fn does_not_vouch(self, cause: impl Display) -> Refusal {
        let detail =
            format!("Only machines that {self} has launched may join, and it does not list this one. Try again.");
        Refusal::new(Reason::NotVouched, detail).because(cause)
    }
}

impl Display for Provisioner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Karpenter => "Karpenter",
            Self::ClusterApi => "Cluster API",
        })
    }
}
