//! There is no proof. The machine only says which name it wants.

use crate::authorizers::prover::{Attempt, Prover, ProverContext, ProverEntry};
use crate::outbound::retry::{AttemptError, Deadline, Failure};
use crate::wire::{NodeName, Secret};

/// `auto` never chooses it, because it proves nothing.
pub const PROVER: ProverEntry = ProverEntry { fits: |_| false, flags: Vec::new, build };

struct OwnName {
    name: NodeName,
    is_host_name: bool,
}

fn build(context: &ProverContext<'_>) -> Result<Box<dyn Prover>, Failure> {
    let name = context.node_name.cloned().map_or_else(NodeName::of_this_host, Ok);
    let name =
        name.map_err(|why| Failure::Usage(format!("give --node-name, since the host name will not do: {why}")))?;
    Ok(Box::new(OwnName { name, is_host_name: context.node_name.is_none() }))
}

impl Prover for OwnName {
    fn family(&self) -> &'static str {
        // A run by hand that leaves out `--node-name` is not another machine.
        if self.is_host_name { "host-name" } else { "node-name" }
    }

    fn has_permanent_ids(&self) -> bool {
        false
    }

    fn machine_ids(&self, _: &Deadline) -> Option<Vec<String>> {
        // A machine is called this until it has been given its host name.
        (!self.name.as_str().starts_with("localhost")).then(|| vec![self.name.to_string()])
    }

    fn prove(&self, _: &Attempt<'_>) -> Result<Option<Secret>, AttemptError> {
        Ok(None)
    }

    fn node_name(&self) -> Option<&NodeName> {
        Some(&self.name)
    }
}
