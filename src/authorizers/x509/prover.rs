//! The proof is the TLS client certificate, so there is nothing to fetch.

use crate::authorizers::prover::{Attempt, Prover, ProverContext, ProverEntry};
use crate::retry::{AttemptError, Failure};
use crate::wire::Secret;

pub const PROVER: ProverEntry = ProverEntry { fits: |context| context.has_tls_certificate, flags: Vec::new, build };

struct DeviceCertificate;

fn build(context: &ProverContext<'_>) -> Result<Box<dyn Prover>, Failure> {
    if !context.has_tls_certificate {
        return Err(Failure::Usage("x509 needs the machine's certificate: give --tls-cert and --tls-key".to_owned()));
    }
    Ok(Box::new(DeviceCertificate))
}

impl Prover for DeviceCertificate {
    fn prove(&self, _: &Attempt<'_>) -> Result<Option<Secret>, AttemptError> {
        Ok(None)
    }
}
