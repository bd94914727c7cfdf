//! What an authorizer gives the client: a way to get the machine's proof.

use std::path::Path;

use clap::{Arg, ArgMatches};

use crate::outbound::retry::{AttemptError, Deadline, Failure};
use crate::wire::{NodeName, Secret};

/// An authorizer's entry in the client.
pub struct ProverEntry {
    /// Whether `--authorizer auto` may choose it on this machine.
    pub fits: fn(&ProverContext<'_>) -> bool,
    /// The flags that it adds to `node-join`. Giving one of them selects this authorizer.
    pub flags: fn() -> Vec<Arg>,
    pub build: fn(&ProverContext<'_>) -> Result<Box<dyn Prover>, Failure>,
}

pub struct ProverContext<'a> {
    /// Where sysfs is mounted.
    pub sys: &'a Path,
    /// The folder of `node-join`'s own files.
    pub state: &'a Path,
    pub flags: &'a ArgMatches,
    pub node_name: Option<&'a NodeName>,
    pub tls_certificate: Option<&'a Path>,
}

/// What a prover may need for one request.
pub struct Attempt<'a> {
    /// Computes the binding, which ties a proof to this request. It calls the server, to learn the cluster's name.
    pub binding: &'a dyn Fn() -> Result<String, AttemptError>,
    /// The data of the server's challenge, if this is a second round.
    pub challenge: Option<&'a str>,
    pub deadline: &'a Deadline,
}

pub trait Prover {
    /// Gets the proof for one request, if the request's body carries one.
    fn prove(&self, attempt: &Attempt<'_>) -> Result<Option<Secret>, AttemptError>;

    /// What tells this machine from one whose disk it was cloned from. `None` means that this cannot be found out now.
    ///
    /// A wrong answer can make the node discard its credentials, so an answer in an unexpected form must be `None`.
    fn machine_ids(&self, deadline: &Deadline) -> Option<Vec<String>>;

    /// The kind of those IDs. For a cloud, it is the scheme of its provider IDs, and one of the IDs is their last part.
    fn family(&self) -> &'static str;

    /// Whether a machine keeps those IDs for life. If not, other IDs may only mean that it has been renamed.
    fn has_permanent_ids(&self) -> bool {
        true
    }

    /// What the admin approves the machine by, if its authorizer has such a thing.
    fn fingerprint(&self) -> Option<anyhow::Result<String>> {
        None
    }

    /// The name that the machine gives itself, if its authorizer lets it.
    fn node_name(&self) -> Option<&NodeName> {
        None
    }
}

impl ProverContext<'_> {
    /// Whether one of the firmware's DMI fields contains its lower-case text. We do not probe for a cloud, because
    /// whoever answers at the metadata address could then choose the authorizer.
    pub fn has_dmi_sign(&self, signs: &[(&str, &str)]) -> bool {
        let read = |field: &str| std::fs::read_to_string(self.sys.join("class/dmi/id").join(field));
        signs.iter().any(|(field, sign)| read(field).is_ok_and(|text| text.to_lowercase().contains(sign)))
    }
}
