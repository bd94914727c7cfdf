//! Asks the cluster and its provisioners about a machine. The decision reads what a provisioner says, and a gate's own
//! check runs after the decision and before the ledger.

mod cluster_api;
mod gate;
mod karpenter;
mod token_approval;
mod vouching;

use anyhow::Result;

pub use self::gate::{BuildContext, ClusterApiSettings, TokenSettings};
use self::gate::{Gate, GateEntry};
use crate::decision::Candidate;
use crate::kube::Right;
use crate::machine::{Machine, Proved, Vouchers};
use crate::policy::Assessment;
use crate::wire::Refusal;

/// The list of gates, in the order in which they are asked.
const ALL: [&dyn GateEntry; 3] = [&karpenter::Entry, &cluster_api::Entry, &token_approval::Entry];

/// The gates of one config.
pub struct Gates(Vec<Box<dyn Gate>>);

/// Permission for a machine to claim a name. Only [`Gates::check`] makes one.
pub struct Grant<'r>(Candidate<'r>);

impl Gates {
    pub async fn new(context: &BuildContext<'_>) -> Result<Self> {
        let mut gates = Vec::new();
        for entry in ALL {
            gates.extend(entry.build(context).await?);
        }
        Ok(Self(gates))
    }

    pub async fn check<'r>(&self, candidate: Candidate<'r>) -> Result<Grant<'r>, Refusal> {
        for gate in &self.0 {
            gate.check(&candidate).await?;
        }
        Ok(Grant(candidate))
    }

    /// Adds what the provisioners say of the machine.
    pub async fn add_vouchers<How>(&self, machine: Machine<How>) -> Machine<How> {
        let mut vouchers = Vouchers::new();
        for gate in self.0.iter().filter(|_| machine.schema().has_cloud) {
            vouchers.extend(gate.vouchers(&machine.facts().provider_id).await);
        }
        machine.with_vouchers(vouchers)
    }

    /// Logs what would make a gate refuse, so that the admin hears of it before a node does.
    pub async fn report(&self) {
        futures::future::join_all(self.0.iter().map(|gate| gate.report())).await;
    }

    pub fn problems(&self) -> impl Iterator<Item = String> {
        self.0.iter().filter_map(|gate| gate.problem())
    }
}

impl<'r> Grant<'r> {
    pub fn machine(&self) -> &Machine<Proved<'r>> {
        self.0.machine()
    }

    pub fn assessment(&self) -> &Assessment {
        self.0.assessment()
    }
}

impl BuildContext<'_> {
    /// Finds the errors that can be seen without reading a file.
    pub fn check(&self, is_standalone: bool) -> Result<()> {
        ALL.iter().try_for_each(|entry| entry.check(self, is_standalone))
    }

    /// What the server's account must be allowed to do in its own cluster.
    pub fn rights(&self) -> Vec<Right> {
        ALL.iter().flat_map(|entry| entry.rights(self)).collect()
    }
}
