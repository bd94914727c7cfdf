//! Judges a kubelet's own requests: to renew its client certificate, and for a serving certificate.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;

use super::verdict::{Verdict, read_client_csr, read_csr};
use crate::admission::Admission;
use crate::decision::Purpose;
use crate::issuer::{ApprovedRequest, Csr};
use crate::judge::csr_lifetime;
use crate::kube::certificate_fingerprint;
use crate::kube::csr::{self, CLIENT_SIGNER, Request};
use crate::ledger::{Holder, Ledger, Lineage, PinError, Usage};
use crate::machine::HostName;
use crate::policy::Assessment;
use crate::wire::{NodeName, Outcome, Reason};

pub async fn judge(admission: &Admission, request: &Request) -> Result<Verdict> {
    let node = csr::user(request).strip_prefix("system:node:").and_then(|name| name.parse::<NodeName>().ok());
    // Without a fingerprint, as before Kubernetes 1.32, we cannot tell who asks.
    let (Some(node), Some(sha256)) = (node, certificate_fingerprint(request.spec.extra.as_ref())) else {
        return Ok(Verdict::NotOurs);
    };
    let usage = if request.spec.signer_name == CLIENT_SIGNER { Usage::Client } else { Usage::Serving };
    // Nobody else approves a serving request, and a new kubelet files one as soon as it has registered.
    let may_be_adopted = usage == Usage::Serving && admission.judge.policy.adopts();
    let unrecorded = if may_be_adopted { Verdict::AwaitsAdoption } else { Verdict::NotOurs };
    let Some(record) = admission.ledger.get(node.as_str()).await? else { return Ok(unrecorded) };
    let state = record.state();
    let now = Timestamp::now();
    let owner = match (state.holder(sha256, now), state.live_owner()) {
        _ if state.revocation().is_some() => return Ok(Verdict::deny("Revoked", "The node is revoked.")),
        (Holder::Former, _) => {
            return Ok(Verdict::deny("NotTheOwner", "The certificate that asks is an earlier machine's."));
        }
        // A node that did not join through us has taken over the name of a machine that is gone.
        (Holder::Other, _) => return Ok(unrecorded),
        (Holder::Unknown, None) if !state.is_contested(now) => return Ok(unrecorded),
        (Holder::Unknown, _) | (Holder::Owner, None) => {
            let message = "The certificate that asks is not on the node's record.";
            return Ok(Verdict::DenyLater("NotTheOwner", message.to_owned()));
        }
        (Holder::Owner, _) if state.is_full() => {
            return Ok(Verdict::deny("TooManyCertificates", "The node has too many live certificates."));
        }
        (Holder::Owner, _) if state.renews_too_often(&usage, now) => {
            return Ok(Verdict::deny("TooManyCertificates", "The node has renewed too often in the last hour."));
        }
        (Holder::Owner, Some(owner)) => owner,
    };
    let decision = admission.judge.decide_for_node(&admission.ledger, node.as_str(), owner, Purpose::Renew).await;
    let decision = match decision.and_then(|decision| decision.verdict.clone().map(|()| decision)) {
        Ok(decision) => decision,
        Err(refusal) if refusal.reason.outcome() == Outcome::Retry => return Err(refusal.into()),
        // The caller is running, so it may be the machine that has replaced the one on record.
        Err(refusal) if refusal.reason == Reason::MachineGone && owner.is_unmanaged() && may_be_adopted => {
            admission.lifecycle().check_presence(Arc::clone(&record)).await?;
            return Ok(unrecorded);
        }
        Err(refusal) => {
            tracing::warn!(node = node.as_str(), cause = %refusal, "a node would no longer be admitted");
            return Ok(Verdict::deny(
                "NoLongerAdmitted",
                format!("The machine would not be admitted now: {}.", refusal.reason.as_str()),
            ));
        }
    };
    let lifetime_as =
        |is_control_plane| csr_lifetime(&admission.judge.policy, owner, decision.rule.as_deref(), is_control_plane);
    // The Node need not be read for a renewal that asks for no more than a worker gets. Our webhook makes most do so.
    let is_short = csr::asked_lifetime(request).zip(lifetime_as(false)).is_some_and(|(asked, most)| asked <= most);
    let is_control_plane =
        !(usage == Usage::Client && is_short) && admission.ledger.is_control_plane(node.as_str()).await?;
    let lifetime = lifetime_as(is_control_plane);
    // An adopted node has had the cluster's own lifetime so far, and a server that only observes does not change that.
    let lifetime = lifetime.filter(|_| admission.observer.is_none() || owner.credential().is_some());
    let (checked, reason, message) = if usage == Usage::Client {
        (renewal(request, &node), "NodeAuthorizerRenewal", "The node's owner asks, and is still admitted.")
    } else {
        let assessment = decision.into_assessment()?;
        let checked = serving(request, &node, &assessment, &owner.details().enrolment.addresses, is_control_plane);
        (
            pin(&admission.ledger, &node, &assessment, &owner.details().enrolment.addresses, checked).await?,
            "NodeAuthorizerServing",
            "Every name in the request is the machine's.",
        )
    };
    Ok(match checked {
        Ok((csr, hosts)) => {
            let lineage = Lineage::Renewal(sha256.to_owned());
            let approved = ApprovedRequest { node, record, csr, hosts, lineage, lifetime };
            Verdict::Approve(reason, message.to_owned(), approved.into())
        }
        Err(verdict) => verdict,
    })
}

/// The request, and the SANs of a serving certificate; or else the verdict.
type Checked = Result<(Csr, Option<BTreeSet<HostName>>), Verdict>;

fn renewal(request: &Request, node: &NodeName) -> Checked {
    match read_client_csr(request)? {
        (csr, asked) if asked == *node => Ok((csr, None)),
        _ => Err(Verdict::deny("WrongNode", "A node may renew its own certificate only.")),
    }
}

/// Compares the SANs with the cloud's record of the machine, or with the rule's ranges. Neither DNS nor the Node's own
/// addresses prove anything.
fn serving(
    request: &Request,
    node: &NodeName,
    assessment: &Assessment,
    enrolled: &BTreeSet<IpAddr>,
    is_control_plane: bool,
) -> Checked {
    if !assessment.gives_serving_certificate() {
        return Err(Verdict::NotOurs);
    }
    let csr = read_csr(request, "server auth")?;
    let hosts = csr.kubelet_serving(node.as_str()).cloned().ok_or_else(|| {
        Verdict::deny(
            "NotAKubeletRequest",
            "The request must be for this node, with DNS names and addresses and nothing more.",
        )
    })?;
    let pinned =
        addresses(&hosts).filter(|it| enrolled.contains(it) || assessment.is_in_serving_addresses(it)).collect();
    let allowed = assessment.names_on_request(node, &pinned, is_control_plane).unwrap_or_default();
    match hosts.difference(&allowed).next() {
        Some(host) => {
            Err(Verdict::DenyLater("NameNotAllowed", format!("{host} is not this machine's, or is reserved.")))
        }
        None => Ok((csr, Some(hosts))),
    }
}

/// Pins to the node those addresses of a valid request that it has from its rule's `servingAddresses`.
async fn pin(
    ledger: &Ledger,
    node: &NodeName,
    assessment: &Assessment,
    enrolled: &BTreeSet<IpAddr>,
    checked: Checked,
) -> Result<Checked> {
    let asked = checked.iter().flat_map(|(_, hosts)| hosts).flat_map(addresses);
    let wanted: BTreeSet<IpAddr> =
        asked.filter(|it| assessment.is_in_serving_addresses(it) && !enrolled.contains(it)).collect();
    if wanted.is_empty() {
        return Ok(checked);
    }
    let advice = "The admin can move or free one with `node-authorizer nodes address`.";
    match ledger.pin(node.as_str(), &wanted, None).await {
        Ok(()) => Ok(checked),
        Err(PinError::Store(error)) => Err(error.into()),
        Err(error) => Ok(Err(Verdict::DenyLater("AddressInUse", format!("The request is refused: {error}. {advice}")))),
    }
}

fn addresses(hosts: &BTreeSet<HostName>) -> impl Iterator<Item = IpAddr> {
    hosts.iter().filter_map(|host| if let HostName::Address(address) = host { Some(*address) } else { None })
}
