//! Reads an attested document, and checks all of it but its certificate's chain.

use aws_lc_rs::signature::{RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use x509_parser::extensions::GeneralName;

use super::proof::is_guid;
use crate::pki::Certificate;
use crate::pki::cms::{Digest, UnverifiedMessage};
use crate::wire::Refusal;

/// Real documents are about 4 KiB in base64.
const LARGEST: usize = 16 << 10;

const ALLOWED_SKEW: SignedDuration = SignedDuration::from_mins(5);

/// A document that was signed by `signer`, a certificate for Azure's metadata service. Nothing has vouched for that
/// certificate yet.
pub struct SignedDocument {
    pub signer: Certificate,
    pub content: Content,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Content {
    pub nonce: String,
    pub vm_id: String,
    pub subscription_id: String,
    time_stamp: Times,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Times {
    created_on: String,
    expires_on: String,
}

/// `domain` is that of the cloud's metadata service, such as `metadata.azure.com`.
pub fn read(document: &str, domain: &str) -> Result<SignedDocument, Refusal> {
    let ber =
        Some(document).filter(|text| text.len() <= LARGEST).and_then(|text| BASE64_STANDARD.decode(text.trim()).ok());
    let ber = ber.ok_or_else(|| Refusal::invalid_proof("its document is not base64 of at most 16 KiB"))?;
    let message = UnverifiedMessage::parse(&ber, Digest::Sha256).map_err(Refusal::invalid_proof)?;
    let signer =
        message.signers_certificate().ok_or_else(|| Refusal::invalid_proof("it lacks its signer's certificate"))?;
    // The same CAs certify Microsoft's other services, and its customers' sites.
    let is_of_service = |name: &GeneralName<'_>| matches!(name, GeneralName::DNSName(name) if format!(".{name}").ends_with(&format!(".{domain}")));
    if !signer
        .subject_alternative_name()
        .ok()
        .flatten()
        .is_some_and(|it| it.value.general_names.iter().any(is_of_service))
    {
        return Err(Refusal::invalid_proof(format_args!("its certificate is not for {domain}")));
    }
    let key = UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, &signer.public_key().subject_public_key.data);
    let content =
        message.verify(|message, signature| key.verify(message, signature).is_ok()).map_err(Refusal::invalid_proof)?;
    let mut content: Content =
        serde_json::from_slice(content).map_err(|_| Refusal::invalid_proof("it is not an attested document"))?;
    content.vm_id.make_ascii_lowercase();
    content.subscription_id.make_ascii_lowercase();
    if !is_guid(&content.vm_id) || !is_guid(&content.subscription_id) {
        return Err(Refusal::invalid_proof("its vmId or subscriptionId is not a GUID"));
    }
    Ok(SignedDocument { signer: signer.as_raw().to_vec().into(), content })
}

impl Content {
    pub fn check_times(&self, now: Timestamp) -> Result<(), Refusal> {
        let parse = |text: &str| {
            Timestamp::strptime("%m/%d/%y %H:%M:%S %z", text)
                .map_err(|_| Refusal::invalid_proof("its timeStamp cannot be read"))
        };
        let created = parse(&self.time_stamp.created_on)?;
        let expires = parse(&self.time_stamp.expires_on)?;
        if created.duration_since(now) > ALLOWED_SKEW || now.duration_since(expires) > ALLOWED_SKEW {
            return Err(Refusal::clock_skew(format_args!("The document is valid from {created} to {expires}"), now));
        }
        Ok(())
    }
}
