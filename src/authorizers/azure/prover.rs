//! Fetches the attested document, with a nonce that is made from the binding.

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use ureq::http::Method;

use super::proof::{Proof, is_guid, nonce_for};
use crate::authorizers::metadata::{Fault, Metadata};
use crate::authorizers::prover::{Attempt, Prover, ProverContext, ProverEntry};
use crate::outbound::retry::{AttemptError, Deadline, Failure};
use crate::wire::Secret;

pub const PROVER: ProverEntry =
    ProverEntry { fits: |context| context.has_dmi_sign(&DMI_SIGNS), flags: Vec::new, build };

/// Every Azure VM has this tag. The vendor's name would also fit any other Hyper-V guest.
const DMI_SIGNS: [(&str, &str); 1] = [("chassis_asset_tag", "7783-7084-3265-9085-8269-3286-77")];

/// kops sends a nonce of 32 characters with this version. One of Microsoft's pages allows only ten digits.
const API_VERSION: &str = "2025-04-07";

struct AttestedDocument(Metadata);

#[derive(Deserialize)]
struct AttestationReply {
    signature: String,
}

fn build(_: &ProverContext<'_>) -> Result<Box<dyn Prover>, Failure> {
    let service = Metadata::candidates("AZURE_METADATA_HOST", None)?.pop().context("there is no metadata service")?;
    Ok(Box::new(AttestedDocument(service)))
}

impl AttestedDocument {
    fn get(&self, path: &str, query: &str, deadline: &Deadline) -> Result<String, Fault> {
        let path = format!("/metadata/{path}?api-version={API_VERSION}&{query}");
        Ok(self.0.call(Method::GET, &path, ("Metadata", "true"), deadline)?.trim().to_owned())
    }
}

impl Prover for AttestedDocument {
    fn family(&self) -> &'static str {
        "azure"
    }

    fn machine_ids(&self, deadline: &Deadline) -> Option<Vec<String>> {
        let get = |field: &str| self.get(&format!("instance/compute/{field}"), "format=text", deadline).ok();
        let id = Some(get("vmId")?.to_ascii_lowercase()).filter(|id| is_guid(id))?;
        Some(vec![id, get("resourceId")?.rsplit('/').next()?.to_owned()])
    }

    fn prove(&self, attempt: &Attempt<'_>) -> Result<Option<Secret>, AttemptError> {
        let nonce = nonce_for(&(attempt.binding)()?);
        let reply = self.get("attested/document", &format!("nonce={nonce}"), attempt.deadline)?;
        let document = serde_json::from_str(&reply).map(|reply: AttestationReply| reply.signature).unwrap_or_default();
        // The service may give a document that it has cached for an earlier nonce, which the server would deny.
        if !String::from_utf8_lossy(&BASE64_STANDARD.decode(&document).unwrap_or_default()).contains(&nonce) {
            return Err(AttemptError::retry("metadata service: its attested document does not have our nonce"));
        }
        let resource_id = self.get("instance/compute/resourceId", "format=text", attempt.deadline)?;
        Ok(Some(serde_json::to_string(&Proof { document, resource_id }).context("cannot encode the proof")?.into()))
    }
}
