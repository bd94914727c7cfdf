//! Remembers which machine and which cluster the files on disk are for, and notices when either has changed.
//!
//! Neither check may keep a valid node from booting, so what cannot be found out counts as unchanged.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::files::NodeFiles;
use super::installed_credentials::InstalledCertificate;
use super::options::Options;
use super::provers::Provers;
use super::transport::Servers;
use crate::outbound::retry::{Deadline, Failure};
use crate::pki::{self, Certificate, sha256_hex};
use crate::system::files::{self, PUBLIC};
use crate::text::{printable, report};
use crate::wire::ProviderId;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Origin {
    /// The kind of `machine`, such as `aws`.
    pub family: String,
    /// Empty if it could not be found out.
    pub machine: String,
    /// What `machine` was before it was renamed. Its join secret is kept, in case it gets that name back.
    pub earlier_machine: String,
    pub provider_id: ProviderId,
    /// The API server that a server last gave. An earlier release did not note it.
    pub api_server: Option<String>,
    /// A hash of the servers and CAs that the flags named.
    pub servers: String,
    /// Whether a server gave the node its credentials, and did not merely adopt it.
    pub has_joined: bool,
}

pub enum Machine {
    /// It is the same, or that cannot be found out.
    Same,
    /// It is certainly another.
    Cloned,
    /// It has another name, and may be another machine. `is_back` means that it has had this name before.
    Renamed { is_back: bool },
}

impl Origin {
    /// An earlier release left no such file, but the provider ID in its `node.env` names the machine too.
    pub fn read(files: &NodeFiles) -> Self {
        let saved = fs::read(path(files)).ok().and_then(|json| serde_json::from_slice(&json).ok());
        let mut origin: Self = saved.unwrap_or_default();
        if let Some((_, provider_id)) = files.saved_name() {
            origin.provider_id = provider_id;
        }
        // With no join secret, `node-authorizer issue` wrote that ID, and it is only what the admin typed.
        if origin.machine.is_empty()
            && files.state().join("join-secret").exists()
            && let Some((scheme, rest)) = origin.provider_id.as_str().split_once("://")
        {
            origin.family = scheme.to_owned();
            origin.machine = rest.rsplit('/').next().unwrap_or_default().to_owned();
        }
        origin
    }

    pub fn save(&self, files: &NodeFiles) -> Result<()> {
        files::update(&path(files), &serde_json::to_string(self)?, PUBLIC).map(drop)
    }

    /// Compares this machine with the one that the files are for.
    pub fn compare(&self, provers: &Provers, deadline: &Deadline) -> Machine {
        let Some(prover) = provers.of_family(&self.family).filter(|_| !self.machine.is_empty()) else {
            return Machine::Same;
        };
        let ids = prover.machine_ids(deadline).unwrap_or_default();
        let Some(own) = ids.first().filter(|_| !ids.contains(&self.machine)) else { return Machine::Same };
        report(printable(&format!(
            "node-join: this disk has the credentials of {}, and this machine is {own}",
            self.machine
        )));
        if prover.has_permanent_ids() {
            Machine::Cloned
        } else {
            Machine::Renamed { is_back: *own == self.earlier_machine }
        }
    }

    /// Removes the other machine's credentials and join secret.
    pub fn discard(files: &NodeFiles) -> Result<()> {
        files.discard_identity()?;
        // This goes last, so that a run that is cut short is repeated.
        files::remove(&path(files)).map(drop)
    }

    /// Notes which machine this is, if an earlier release or an adoption left that open and it costs no call.
    pub fn fill_in(&mut self, provers: &Provers, files: &NodeFiles, deadline: &Deadline) -> Result<()> {
        let prover = provers.only().filter(|prover| self.machine.is_empty() && !prover.has_permanent_ids());
        if let Some((prover, id)) = prover.and_then(|prover| Some((prover, prover.machine_ids(deadline)?.pop()?))) {
            self.family = prover.family().to_owned();
            self.machine = id;
            self.save(files)?;
        }
        Ok(())
    }

    /// Fails if the flags lead to another cluster than the one that issued the node's certificate.
    pub fn check_cluster(
        &self,
        options: &Options,
        servers: &Servers<'_>,
        files: &NodeFiles,
        held: &InstalledCertificate,
        deadline: &Deadline,
    ) -> Result<(), Failure> {
        let digest = digest_of_servers(options)?;
        let trusted =
            [options.discovery.local_roots()?, options.discovery.pinned(&pki::to_pem(&held.cluster_cas))].concat();
        let is_ours =
            |cas: &[Certificate]| held.cluster_cas.is_empty() || cas.iter().any(|ca| held.cluster_cas.contains(ca));
        // The server is asked only if its CA is not the cluster's, and the flags have changed.
        if is_ours(&trusted) || self.servers == digest {
            return Ok(());
        }
        let Ok(info) = servers.first_answer(deadline, |server| server.info().cloned()) else { return Ok(()) };
        let bundle = pki::certificates(&info.ca_bundle)?;
        if is_ours(&bundle) || held.is_issued_by(&bundle) {
            return Ok(Self { servers: digest, ..self.clone() }.save(files)?);
        }
        Err(Failure::Usage(format!(
            "{} holds credentials from a CA that the cluster {} does not have, so they are another cluster's. To join \
             this one in its place, add --force",
            held.node,
            printable(&info.cluster_name)
        )))
    }
}

pub fn digest_of_servers(options: &Options) -> Result<String> {
    let urls: String = options.servers.iter().map(|url| format!("{url} ")).collect();
    Ok(sha256_hex((urls + &options.discovery.digest()?).as_bytes()))
}

fn path(files: &NodeFiles) -> PathBuf {
    files.state().join("origin.json")
}
