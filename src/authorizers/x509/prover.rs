//! The proof is the TLS client certificate, so there is nothing to fetch.

use std::path::PathBuf;

use crate::authorizers::prover::{Attempt, Prover, ProverContext, ProverEntry};
use crate::outbound::retry::{AttemptError, Deadline, Failure};
use crate::pki;
use crate::wire::Secret;

pub const PROVER: ProverEntry =
    ProverEntry { fits: |context| context.tls_certificate.is_some(), flags: Vec::new, build };

struct DeviceCertificate(PathBuf);

fn build(context: &ProverContext<'_>) -> Result<Box<dyn Prover>, Failure> {
    let Some(file) = context.tls_certificate else {
        return Err(Failure::Usage("x509 needs the machine's certificate: give --tls-cert and --tls-key".to_owned()));
    };
    Ok(Box::new(DeviceCertificate(file.to_owned())))
}

impl Prover for DeviceCertificate {
    fn family(&self) -> &'static str {
        "x509"
    }

    fn has_permanent_ids(&self) -> bool {
        false
    }

    fn machine_ids(&self, _: &Deadline) -> Option<Vec<String>> {
        // The rest of the subject may change when a certificate is renewed.
        let chain = pki::read_certificates(&self.0).ok()?;
        Some(vec![pki::common_name(pki::parse(chain.first()?).ok()?.subject())?.to_lowercase()])
    }

    fn prove(&self, _: &Attempt<'_>) -> Result<Option<Secret>, AttemptError> {
        Ok(None)
    }
}
