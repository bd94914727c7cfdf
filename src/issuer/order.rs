//! Certificates from a signer that copies the subject and the SANs from the machine's own CSRs.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;

use super::csr::Csr;
use super::profile::SignedCertificate;
use crate::kube::csr::{CLIENT_SIGNER, SERVING_SIGNER};
use crate::ledger::Usage;
use crate::machine::HostName;
use crate::pki::{self, Certificate, ClientTrust};
use crate::signers::CsrSigner;
use crate::wire::{ExpectedCsr, NodeName, Refusal};

/// CSRs that say exactly what policy allows, and that the signer has not seen yet.
pub struct Order<'a> {
    signer: &'a dyn CsrSigner,
    client: &'a Csr,
    serving: Option<&'a Csr>,
    ttl: Duration,
}

impl<'a> Order<'a> {
    /// Refuses CSRs whose subject or SANs differ from those that we would choose.
    pub fn new(
        signer: &'a dyn CsrSigner,
        name: &NodeName,
        client: &'a Csr,
        serving: Option<(&'a Csr, BTreeSet<HostName>)>,
        ttl: Duration,
    ) -> Result<Self, Refusal> {
        let serving_is_exact =
            serving.as_ref().is_none_or(|(csr, hosts)| csr.kubelet_serving(name.as_str()) == Some(hosts));
        if client.kubelet_client() == Some(name.as_str()) && serving_is_exact {
            return Ok(Self { signer, client, serving: serving.map(|(csr, _)| csr), ttl });
        }
        let serving_names = serving.iter().flat_map(|(_, hosts)| hosts).map(ToString::to_string).collect();
        Err(Refusal::csr_mismatch(ExpectedCsr { node_name: name.clone(), serving_names }))
    }

    /// Returns the client certificate, and then any serving certificate. Each must chain to `bundle`.
    pub async fn place(self, bundle: &[Certificate]) -> Result<Vec<SignedCertificate>> {
        let mut signings = vec![self.sign(self.client, Usage::Client, bundle)];
        signings.extend(self.serving.map(|csr| self.sign(csr, Usage::Serving, bundle)));
        // Each runs to its end even if the other fails, so that each removes its CSR.
        futures::future::join_all(signings).await.into_iter().collect()
    }

    async fn sign(&self, csr: &Csr, usage: Usage, bundle: &[Certificate]) -> Result<SignedCertificate> {
        let signer_name = if usage == Usage::Client { CLIENT_SIGNER } else { SERVING_SIGNER };
        #[expect(clippy::disallowed_methods, reason = "an order is placed only by `Issuer::release`, with a claim")]
        let chain = self.signer.sign(signer_name, csr.pem(), self.ttl).await?;
        let now = Timestamp::now();
        let verified = match usage {
            Usage::Client => ClientTrust::new(bundle)?.verify(&chain, now).map_err(Into::into),
            _ => pki::verify_server(&chain, bundle, now),
        };
        verified.with_context(|| {
            format!("the controller manager's certificate for {signer_name} does not chain to cluster.caFile")
        })?;
        SignedCertificate::new(chain, usage)
    }
}
