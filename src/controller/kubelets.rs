//! A kubelet's own requests: to renew its client certificate, and for a serving certificate.

use anyhow::{Result, anyhow};
use jiff::Timestamp;

use super::requests::{Request, Verdict, is_from_other_token, read_client_csr, read_csr};
use crate::admission::Admission;
use crate::issuer::CLIENT_SIGNER;
use crate::kube::certificate_fingerprint;
use crate::ledger::{CertificateEntry, Holder, Record};
use crate::pki;
use crate::pki::sha256_hex;
use crate::policy::Grant;
use crate::wire::{NodeName, Outcome};

pub async fn judge(admission: &Admission, request: &Request) -> Result<Verdict> {
    let node =
        request.spec.username.as_deref().and_then(|user| user.strip_prefix("system:node:")?.parse::<NodeName>().ok());
    // Without a fingerprint, as before Kubernetes 1.32, we cannot tell who asks.
    let (Some(node), Some(sha256)) = (node, certificate_fingerprint(request.spec.extra.as_ref())) else {
        return Ok(Verdict::NotOurs);
    };
    let Some(record) = admission.ledger.get(node.as_str()).await? else { return Ok(Verdict::NotOurs) };
    let record = &record.spec;
    match record.holder(sha256) {
        _ if record.revoked.is_some() => return Ok(Verdict::deny("Revoked", "The node is revoked.")),
        Holder::Former => {
            return Ok(Verdict::deny("NotTheOwner", "The certificate that asks is an earlier machine's."));
        }
        // A node that did not join through us has come to have a dead machine's name.
        Holder::Other => return Ok(Verdict::NotOurs),
        Holder::Unknown if !record.has_live_owner() && !record.is_contested(Timestamp::now()) => {
            return Ok(Verdict::NotOurs);
        }
        Holder::Unknown => {
            return Ok(Verdict::Doubt(
                "NotTheOwner",
                "The certificate that asks is not on the node's record.".to_owned(),
            ));
        }
        Holder::Owner if record.is_full() => return Ok(Verdict::too_many()),
        Holder::Owner => {}
    }
    let grant = match admission.review(record).await.and_then(|grant| grant.check_name(&node).map(|()| grant)) {
        Ok(grant) => grant,
        Err(refusal) if refusal.reason.outcome() == Outcome::Retry => return Err(anyhow!("{refusal}")),
        Err(refusal) => {
            tracing::warn!(node = node.as_str(), cause = %refusal, "a node would no longer be admitted");
            return Ok(Verdict::deny(
                "NoLongerAdmitted",
                format!("The machine would not be admitted now: {}.", refusal.reason.as_str()),
            ));
        }
    };
    let verdict = if request.spec.signer_name == CLIENT_SIGNER {
        renewal(request, &node)
    } else {
        serving(request, &node, &grant)
    };
    Ok(verdict.unwrap_or_else(|denial| denial))
}

fn renewal(request: &Request, node: &NodeName) -> Result<Verdict, Verdict> {
    if read_client_csr(request)?.1 != *node {
        return Err(Verdict::deny("WrongNode", "A node may renew its own certificate only."));
    }
    Ok(Verdict::Approve("NodeAuthorizerRenewal", "The node's owner asks, and is still admitted.".to_owned()))
}

/// Goes by the cloud's record of the machine. Neither DNS nor the Node's own addresses prove anything.
fn serving(request: &Request, node: &NodeName, grant: &Grant) -> Result<Verdict, Verdict> {
    let allowed = grant.names_on_request(node).ok_or(Verdict::NotOurs)?;
    let csr = read_csr(request, "server auth")?;
    let hosts = csr.kubelet_serving(node.as_str()).ok_or_else(|| {
        Verdict::deny(
            "NotAKubeletRequest",
            "The request must be for this node, with DNS names and addresses and nothing more.",
        )
    })?;
    Ok(match hosts.difference(&allowed).next() {
        Some(host) => Verdict::Doubt("NameNotAllowed", format!("{host} is not this machine's, or is reserved.")),
        None => Verdict::Approve("NodeAuthorizerServing", "Every name in the request is the machine's.".to_owned()),
    })
}

/// Records a client certificate that the controller manager has signed, whoever approved it, so that it can be cut off.
/// Returns false if the certificate that asked for it is not on record, which may only be a matter of order.
pub async fn record_certificate(admission: &Admission, request: &Request) -> Result<bool> {
    let ledger = &admission.ledger;
    let text = request
        .status
        .as_ref()
        .and_then(|status| status.certificate.as_ref())
        .map(|pem| String::from_utf8_lossy(&pem.0));
    let chain = text.and_then(|text| pki::certificates(&text).ok()).unwrap_or_default();
    let Some(der) = chain.first() else { return Ok(true) };
    let leaf = pki::parse(der)?;
    let Some(node) = pki::node_as_authenticated(leaf.subject()).and_then(|node| node.parse::<NodeName>().ok()) else {
        return Ok(true);
    };
    let (entry, key) = (CertificateEntry::of(der, "client")?, sha256_hex(leaf.public_key().raw));
    if is_from_other_token(request) {
        let filed_at = request.metadata.creation_timestamp.as_ref().map(|time| time.0).unwrap_or_default();
        ledger.amend(&node, |record: &mut Record| record.add_foreign(&entry, filed_at)).await?;
        // The new node may be waiting for us to notice that the name's owner has gone. If this fails, a sweep notices.
        if let Some(record) = ledger.get(node.as_str()).await?.filter(|record| record.spec.has_cloud()) {
            let _ = admission.check_presence(record).await;
        }
        return Ok(true);
    }
    // An admin's certificate has a fingerprint too, but is no ancestor.
    let is_renewal =
        request.spec.username.as_deref().and_then(|user| user.strip_prefix("system:node:")) == Some(node.as_str());
    let asked_by = certificate_fingerprint(request.spec.extra.as_ref()).filter(|_| is_renewal);
    if is_renewal && asked_by.is_none() {
        return Ok(ledger
            .amend(&node, |record: &mut Record| record.add_anonymous_renewal(&entry))
            .await
            .map(|_| true)?);
    }
    Ok(ledger.amend(&node, |record: &mut Record| record.add_descendant(&entry, asked_by, &key)).await?.unwrap_or(true))
}
