//! Remembers which machine and which cluster the files on disk are for, and notices when either has changed.
//!
//! Neither check may keep a valid node from booting, so what cannot be found out counts as unchanged.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::certificate::InstalledCertificate;
use super::options::Options;
use super::provers::Provers;
use super::transport::Servers;
use crate::outbound::retry::{Deadline, Failure};
use crate::pki::{self, Certificate, sha256_hex};
use crate::text::{printable, report};
use crate::wire::ProviderId;

/// The contents of `origin.json`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DiskOwner {
    /// The kind of `machine`, such as `aws`.
    pub family: String,
    /// Empty if it could not be found out.
    pub machine: String,
    /// What `machine` was before it was renamed. Its join secret is kept, in case it gets that name back.
    pub earlier_machine: String,
    pub provider_id: ProviderId,
    /// The API server that a server last gave. The first release did not note it.
    pub api_server: Option<String>,
    /// A hash of the servers and CAs that the flags named.
    pub servers: String,
    /// Whether a server gave the node its credentials, and did not merely adopt it.
    pub has_joined: bool,
}

/// How this machine differs from the one that the files are for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum IdentityChange {
    /// It is the same, or that cannot be found out.
    #[default]
    None,
    /// It is certainly another.
    Clone,
    /// It has another name, and may be another machine. `is_back` means that it has had this name before.
    Rename { is_back: bool },
}

impl DiskOwner {
    /// `provider_id` is that of `node.env`. It names the machine too, where the first release left no `origin.json`.
    pub fn parse(json: Option<&str>, provider_id: Option<&str>, has_secret: bool) -> Self {
        let mut owner: Self = json.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
        owner.provider_id = provider_id.and_then(|id| id.parse().ok()).unwrap_or(owner.provider_id);
        // With no join secret, `node-authorizer issue` wrote that ID, and it is only what the admin typed.
        if owner.machine.is_empty()
            && has_secret
            && let Some((scheme, rest)) = owner.provider_id.as_str().split_once("://")
        {
            owner.family = scheme.to_owned();
            owner.machine = rest.rsplit('/').next().unwrap_or_default().to_owned();
        }
        owner
    }

    pub fn to_json(&self) -> Result<String> {
        Ok(serde_json::to_string(self)?)
    }

    pub fn compare(&self, provers: &Provers, deadline: &Deadline) -> IdentityChange {
        let prover = provers.of_family(&self.family).filter(|_| !self.machine.is_empty());
        let ids = prover.and_then(|prover| prover.machine_ids(deadline)).unwrap_or_default();
        let Some(own) = ids.first().filter(|_| !ids.contains(&self.machine)) else { return IdentityChange::None };
        let machine = &self.machine;
        report(printable(&format!("node-join: this disk has the credentials of {machine}, and this machine is {own}")));
        if prover.is_some_and(|prover| prover.has_permanent_ids()) {
            IdentityChange::Clone
        } else {
            IdentityChange::Rename { is_back: *own == self.earlier_machine }
        }
    }

    /// Notes which machine this is, if the first release or an adoption left that open and it costs no call.
    pub fn fill_in(&mut self, provers: &Provers, deadline: &Deadline) {
        let prover = provers.only().filter(|prover| self.machine.is_empty() && !prover.has_permanent_ids());
        if let Some((prover, id)) = prover.and_then(|prover| Some((prover, prover.machine_ids(deadline)?.pop()?))) {
            self.family = prover.family().to_owned();
            self.machine = id;
        }
    }

    /// Fails if the flags lead to another cluster than the one that issued the node's certificate. If a server had to
    /// be asked, this notes the flags, so that it is not asked again.
    pub fn check_cluster(
        &mut self,
        options: &Options,
        servers: &Servers<'_>,
        certificate: &InstalledCertificate,
        deadline: &Deadline,
    ) -> Result<(), Failure> {
        let digest = digest_of_servers(options)?;
        let own = &certificate.cluster_cas;
        let trusted = [options.discovery.local_roots()?, options.discovery.pinned(&pki::to_pem(own))].concat();
        let is_ours = |cas: &[Certificate]| own.is_empty() || cas.iter().any(|ca| own.contains(ca));
        // The server is asked only if its CA is not the cluster's, and the flags have changed.
        if is_ours(&trusted) || self.servers == digest {
            return Ok(());
        }
        let Ok(info) = servers.first_answer(deadline, |server| server.info().cloned()) else { return Ok(()) };
        let bundle = pki::certificates(&info.ca_bundle)?;
        if is_ours(&bundle) || certificate.is_issued_by(&bundle) {
            self.servers = digest;
            return Ok(());
        }
        Err(Failure::Usage(format!(
            "{} holds credentials from a CA that the cluster {} does not have, so they are another cluster's. To join \
             this one in its place, add --force",
            certificate.node,
            printable(&info.cluster_name)
        )))
    }
}

pub fn digest_of_servers(options: &Options) -> Result<String> {
    let urls: String = options.servers.iter().map(|url| format!("{url} ")).collect();
    Ok(sha256_hex((urls + &options.discovery.digest()?).as_bytes()))
}
