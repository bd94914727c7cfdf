//! Fetches the instance identity token, with the binding as its audience.

use ureq::http::Method;

use crate::authorizers::metadata::Metadata;
use crate::authorizers::prover::{Attempt, Prover, ProverContext, ProverEntry};
use crate::outbound::retry::{AttemptError, Deadline, Failure};
use crate::wire::Secret;

pub const PROVER: ProverEntry =
    ProverEntry { fits: |context| context.has_dmi_sign(&DMI_SIGNS), flags: Vec::new, build };

const DMI_SIGNS: [(&str, &str); 2] =
    [("product_name", "google compute engine"), ("board_name", "google compute engine")];

struct IdentityToken(Vec<Metadata>);

fn build(_: &ProverContext<'_>) -> Result<Box<dyn Prover>, Failure> {
    Ok(Box::new(IdentityToken(Metadata::candidates("GCE_METADATA_HOST", Some("fd20:ce::254"))?)))
}

impl Prover for IdentityToken {
    fn family(&self) -> &'static str {
        "gce"
    }

    fn machine_ids(&self, deadline: &Deadline) -> Option<Vec<String>> {
        let ask = |service: &Metadata| {
            let get = |field: &str| {
                let path = format!("/computeMetadata/v1/instance/{field}");
                Some(service.call(Method::GET, &path, ("Metadata-Flavor", "Google"), deadline).ok()?.trim().to_owned())
            };
            // A VM that is made again keeps its name, and gets a new ID.
            Some(vec![get("id").filter(|id| id.parse::<u64>().is_ok())?, get("name")?])
        };
        self.0.iter().find_map(ask)
    }

    fn prove(&self, attempt: &Attempt<'_>) -> Result<Option<Secret>, AttemptError> {
        let escape =
            |byte: u8| if byte.is_ascii_alphanumeric() { char::from(byte).to_string() } else { format!("%{byte:02X}") };
        let audience: String = (attempt.binding)()?.bytes().map(escape).collect();
        let path =
            format!("/computeMetadata/v1/instance/service-accounts/default/identity?audience={audience}&format=full");
        let mut faults = Vec::new();
        for service in &self.0 {
            match service.call(Method::GET, &path, ("Metadata-Flavor", "Google"), attempt.deadline) {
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
