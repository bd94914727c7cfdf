//! Records each client certificate that the controller manager signs, whoever approved it, so that it can be cut off.

use anyhow::Result;
use kube::ResourceExt;

use super::tokens;
use crate::admission::Admission;
use crate::kube::certificate_fingerprint;
use crate::kube::csr::{self, Request};
use crate::ledger::{CertificateEntry, Event, Lineage, Owner, RecordError, Rejection, Usage};
use crate::pki::{self, sha256_hex};
use crate::wire::NodeName;

/// Records the request's certificate. Returns false if it renews one that is not on record, so that the caller tries
/// again once that one's own CSR has been seen.
pub async fn record(admission: &Admission, request: &Request) -> Result<bool> {
    let pem = request.status.as_ref().and_then(|status| status.certificate.as_ref());
    let chain = pem.and_then(|pem| pki::certificates(&pem.0).ok()).unwrap_or_default();
    let Some(der) = chain.first() else { return Ok(true) };
    let leaf = pki::parse(der)?;
    let Some(node) = pki::node_as_authenticated(leaf.subject()).and_then(|node| node.parse::<NodeName>().ok()) else {
        return Ok(true);
    };
    let lineage = lineage(request, &node, sha256_hex(leaf.public_key().raw));
    let is_newcomer = matches!(lineage, Lineage::OtherToken { .. });
    let entry = CertificateEntry::of(der, Usage::Client)?;
    // One that a replica has signed was recorded first.
    let seen = admission.ledger.last_seen(node.as_str()).ok().flatten();
    if !is_newcomer && seen.is_some_and(|record| record.state().has_certificate(&entry.sha256)) {
        return Ok(true);
    }
    tokens::pin_if_unused(&admission.ledger, request).await?;
    let issuer = pki::issuer_id(&chain, admission.issuer.bundle());
    let event = Event::AddCertificates { entries: vec![entry], lineage, issuer };
    let record = match admission.ledger.record(node.as_str(), &event).await {
        Err(RecordError::Rejected(rejection)) => return Ok(rejection == Rejection::NoRecord),
        recorded => recorded?.after,
    };
    // The new node may be waiting for us to notice that the name's owner has gone. If this fails, the next round notices.
    if is_newcomer && record.state().owner().is_some_and(Owner::has_cloud) {
        let _ = admission.lifecycle().check_presence(record).await;
    }
    Ok(true)
}

fn lineage(request: &Request, node: &NodeName, key_sha256: String) -> Lineage {
    let user = csr::user(request);
    if csr::is_from_other_token(request) {
        return Lineage::OtherToken { filed_at: request.creation_timestamp().map(|time| time.0).unwrap_or_default() };
    }
    // An admin's request has a fingerprint too, but is not a renewal.
    if user.strip_prefix("system:node:") != Some(node.as_str()) {
        return Lineage::Key(key_sha256);
    }
    match certificate_fingerprint(request.spec.extra.as_ref()) {
        Some(sha256) => Lineage::Renewal(sha256.to_owned()),
        None => Lineage::AnonymousRenewal,
    }
}
