//! The instance identity document, as `/latest/dynamic/instance-identity/rsa2048` or `pkcs7` serves it.

use std::fmt::Display;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde::Deserialize;

use super::certificates::RegionKeys;
use super::instance::InstanceId;
use super::schema::is_region;
use crate::machine::Facts;
use crate::pki::cms::{self, UnverifiedMessage};
use crate::wire::{Reason, Refusal};

/// The largest proof that is accepted, in bytes. Real documents are under 2 KiB.
const LARGEST: usize = 16 << 10;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Document {
    account_id: String,
    region: String,
    instance_id: String,
    pending_time: Timestamp,
}

pub async fn verify(proof: &str, keys: &RegionKeys) -> Result<Facts, Refusal> {
    let invalid = |why: &dyn Display| {
        let path = format!("/latest/dynamic/instance-identity/{}", keys.form.served_as());
        Refusal::new(Reason::InvalidProof, format!("The proof is not valid: {why}. It must be {path} as served."))
    };
    let ber = decode(proof).map_err(|why| invalid(&why))?;
    let message = UnverifiedMessage::parse(&ber, keys.form.digest()).map_err(|why| match why {
        cms::Error::WrongDigest => invalid(&format_args!("{why} (send rsa2048, not pkcs7, except on the kops route)")),
        _ => invalid(&why),
    })?;
    let claimed = parse(message.claimed_content()).map_err(|why| invalid(&why))?;
    let key = keys.get(&claimed.region).await?;
    let content = message.verify(|message, signature| key.has_signed(message, signature));
    let content = content.map_err(|why| invalid(&format_args!("{why} under the region's certificate")))?;
    let document = parse(content).map_err(|why| invalid(&why))?;
    let id = InstanceId::new(&document.account_id, &document.region, &document.instance_id);
    let id = id.ok_or_else(|| invalid(&"its account or instance ID is not one"))?;
    Ok(Facts { started_at: Some(document.pending_time), ..id.facts() })
}

/// Takes base64 however it is wrapped, with or without PEM armour.
fn decode(proof: &str) -> Result<Vec<u8>, &'static str> {
    if proof.len() > LARGEST {
        return Err("it is far too long");
    }
    let mut text: String = proof.chars().filter(|c| !c.is_ascii_whitespace()).collect();
    if let ["", begin, body, end, ""] = text.split("-----").collect::<Vec<_>>().as_slice()
        && begin.starts_with("BEGIN")
        && end.starts_with("END")
    {
        text = (*body).to_owned();
    }
    BASE64_STANDARD.decode(text).map_err(|_| "it is not base64")
}

fn parse(content: &[u8]) -> Result<Document, &'static str> {
    let document = serde_json::from_slice(content).ok().filter(|document: &Document| is_region(&document.region));
    document.ok_or("what it holds is not an instance identity document")
}
