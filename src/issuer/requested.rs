//! The certificate for a CSR that we have approved. The steps are a join's: sign, record, and only then release.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::authority::Authority;
use super::credentials::spread;
use super::csr::Csr;
use super::profile::Profile;
use crate::ledger::{Event, Ledger, Lineage, NodeJoin, RecordError, StoreError};
use crate::machine::HostName;
use crate::pki;
use crate::wire::NodeName;

/// What the controller manager gives by default.
const CLUSTERS_LIFETIME: Duration = Duration::from_hours(8760);

pub struct ApprovedRequest {
    pub node: NodeName,
    /// The record by which it was judged.
    pub record: Arc<NodeJoin>,
    pub csr: Csr,
    /// The SANs, for a serving certificate.
    pub hosts: Option<BTreeSet<HostName>>,
    pub lineage: Lineage,
    /// `None` means the cluster's own.
    pub lifetime: Option<Duration>,
}

pub enum SigningError {
    Signer(anyhow::Error),
    Ledger(RecordError),
}

impl Authority {
    /// Returns the chain in PEM, once the record lists it as the owner's. `asked` is the lifetime in the request.
    pub async fn sign_request(
        &self,
        request: &ApprovedRequest,
        asked: Option<Duration>,
        ledger: &Ledger,
    ) -> Result<String, SigningError> {
        let ApprovedRequest { node, record, csr, hosts, lineage, lifetime } = request;
        let profile = hosts.as_ref().map_or(Profile::KubeletClient(node), |hosts| Profile::KubeletServing(node, hosts));
        let ttl = spread(lifetime.unwrap_or(CLUSTERS_LIFETIME), node).min(asked.unwrap_or(Duration::MAX));
        let signed = self.sign(&profile, csr.key(), ttl).await.map_err(SigningError::Signer)?;
        let event = Event::AddCertificates {
            entries: vec![signed.entry.clone()],
            lineage: lineage.clone(),
            issuer: self.ca_id(),
        };
        let record = ledger.record_after(Arc::clone(record), &event).await.map_err(SigningError::Ledger)?.after;
        // The name may have been revoked or released since the request was judged.
        if record.state().active_owner().is_none() || !record.state().certificates().contains(&signed.entry) {
            return Err(SigningError::Ledger(StoreError::Conflict.into()));
        }
        Ok(pki::to_pem(&signed.chain))
    }
}
