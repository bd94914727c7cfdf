//! The proof is the TLS client certificate, so there is nothing to fetch.

use super::{Binding, Prover};
use crate::client::retry::{AttemptError, Deadline};
use crate::client::{Failure, Options};
use crate::wire::Secret;

struct DeviceCertificate;

pub fn build(options: &Options) -> Result<Box<dyn Prover>, Failure> {
    if options.tls_cert.is_none() {
        return Err(Failure::Usage("x509 needs the machine's certificate: give --tls-cert and --tls-key".to_owned()));
    }
    Ok(Box::new(DeviceCertificate))
}

impl Prover for DeviceCertificate {
    fn prove(&self, _: Binding<'_>, _: &Deadline) -> Result<Option<Secret>, AttemptError> {
        Ok(None)
    }
}
