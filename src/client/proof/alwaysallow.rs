use super::{Binding, Prover};
use crate::client::retry::{AttemptError, Deadline};
use crate::client::{Failure, Options};
use crate::wire::{NodeName, Secret};

struct SelfNamed(NodeName);

pub fn build(options: &Options) -> Result<Box<dyn Prover>, Failure> {
    let name = options.node_name.clone().map_or_else(host_name, Ok);
    let name =
        name.map_err(|why| Failure::Usage(format!("give --node-name, since the host name will not do: {why}")))?;
    Ok(Box::new(SelfNamed(name)))
}

/// Lower-cased, as the kubelet does for its own default.
pub fn host_name() -> Result<NodeName, String> {
    let text = std::fs::read_to_string("/proc/sys/kernel/hostname").map_err(|error| error.to_string())?;
    text.trim().to_ascii_lowercase().parse()
}

impl Prover for SelfNamed {
    fn prove(&self, _: Binding<'_>, _: &Deadline) -> Result<Option<Secret>, AttemptError> {
        Ok(None)
    }

    fn node_name(&self) -> Option<String> {
        Some(self.0.to_string())
    }
}
