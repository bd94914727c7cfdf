//! The instance identity token, with the binding as its audience.

use ureq::http::Method;

use super::metadata::Metadata;
use super::{Binding, Prover};
use crate::client::retry::{AttemptError, Deadline};
use crate::client::{Failure, Options};
use crate::wire::Secret;

struct IdentityToken(Vec<Metadata>);

pub fn build(_: &Options) -> Result<Box<dyn Prover>, Failure> {
    Ok(Box::new(IdentityToken(Metadata::candidates("GCE_METADATA_HOST", "fd20:ce::254")?)))
}

impl Prover for IdentityToken {
    fn prove(&self, binding: Binding<'_>, deadline: &Deadline) -> Result<Option<Secret>, AttemptError> {
        let escape =
            |byte: u8| if byte.is_ascii_alphanumeric() { char::from(byte).to_string() } else { format!("%{byte:02X}") };
        let audience: String = binding()?.bytes().map(escape).collect();
        let path =
            format!("/computeMetadata/v1/instance/service-accounts/default/identity?audience={audience}&format=full");
        let mut faults = Vec::new();
        for service in &self.0 {
            match service.call(Method::GET, &path, ("Metadata-Flavor", "Google"), deadline) {
                Ok(token) => return Ok(Some(token.into())),
                Err(fault) => faults.push(fault.to_string()),
            }
        }
        Err(AttemptError::retry(format!(
            "metadata server: {} (a VM with no service account has no token)",
            faults.join("; ")
        )))
    }
}
