//! Checks that kops-controller's reply holds the certificates that we would allow, and no others.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};
use x509_parser::prelude::X509Certificate;

use super::request::{CertificateKind, Keys};
use super::strict::{UniqueKeys, only_block};
use crate::ledger::{CertificateEntry, Offer, Usage};
use crate::machine::HostName;
use crate::pki::{self, Certificate, ClientTrust};
use crate::text::quoted;

/// The rest of the reply is the node's config, which is passed on unread.
#[derive(Deserialize)]
struct Reply {
    #[serde(rename = "Certs")]
    certs: Option<UniqueKeys<CertificateKind>>,
}

/// Returns the reply's certificates, provided that they are for exactly the kinds that were asked for.
pub fn certificates(reply: &[u8], keys: &Keys) -> Result<BTreeMap<CertificateKind, String>> {
    // Drop the parser's error, because it could quote the node's secrets.
    let reply: Reply = serde_json::from_slice(reply).ok().context("it is not the JSON that nodeup expects")?;
    let certs = reply.certs.map(|certs| certs.0).unwrap_or_default();
    ensure!(certs.keys().eq(keys.keys()), "it has other certificates than those that were asked for");
    Ok(certs)
}

/// The reply for a node that has joined: its config if it asked for that, and never its secrets. It has those on its disk,
/// and any of its pods that can sign as the machine could ask too.
pub fn without_secrets(reply: &[u8], wants_config: bool) -> Result<Vec<u8>> {
    let reply: Value = serde_json::from_slice(reply).ok().context("it is not the JSON that nodeup expects")?;
    let config = reply.pointer("/nodeConfig/nodeupConfig").filter(|_| wants_config);
    Ok(json!({ "Certs": {}, "nodeConfig": config.map(|it| json!({ "nodeupConfig": it })) }).to_string().into_bytes())
}

/// Checks each certificate against the offer, and returns what the ledger is to record.
pub fn check(reply: &[u8], keys: &Keys, offer: &Offer<'_>, cas: &[Certificate]) -> Result<Vec<CertificateEntry>> {
    let check_one = |(kind, pem): (CertificateKind, String), key: &[u8]| {
        let der = Certificate::from(only_block(&pem, "CERTIFICATE").context("a certificate is not one PEM block")?);
        let certificate = pki::parse(&der)?;
        let subject = quoted(&certificate.subject().to_string());
        ensure!(pki::is_for_key(&certificate, key), "the certificate {subject} is for another key");
        ensure!(!certificate.is_ca(), "the certificate {subject} is a CA's");
        let usage = check_names(&certificate, kind, offer)?;
        if kind == CertificateKind::Kubelet {
            let verified = ClientTrust::new(cas)?.verify(std::slice::from_ref(&der), Timestamp::now());
            verified.context("the kubelet's certificate is not valid under cluster.caFile")?;
        }
        CertificateEntry::of(&der, usage)
    };
    certificates(reply, keys)?.into_iter().zip(keys.values()).map(|(cert, key)| check_one(cert, key)).collect()
}

fn check_names(certificate: &X509Certificate<'_>, kind: CertificateKind, offer: &Offer<'_>) -> Result<Usage> {
    let name = offer.name().as_str();
    let subject = certificate.subject();
    let only_name = pki::common_name(subject).filter(|_| subject.iter_attributes().count() == 1);
    let (found, expected, usage) = match kind {
        CertificateKind::Kubelet => (pki::node_of(subject), name, Usage::Client),
        CertificateKind::KubeletServer => (only_name, name, Usage::Serving),
        CertificateKind::KubeProxy => (only_name, "system:kube-proxy", Usage::Shared),
        CertificateKind::KubeRouter => (only_name, "system:kube-router", Usage::Shared),
        CertificateKind::EtcdClientCilium => (only_name, "cilium", Usage::Shared),
    };
    if found != Some(expected) {
        let names = &offer.grant().machine().facts().names;
        let naming = names.iter().find(|(_, own)| Some(own.as_str()) == found).map(|(naming, _)| naming);
        let advice = naming.map(|naming| format!("; give the rule `nodeName: {naming}`")).unwrap_or_default();
        bail!("a certificate is for {}, and not for {expected}{advice}", quoted(&subject.to_string()));
    }
    let allowed = if usage == Usage::Serving { own_hosts(offer) } else { BTreeSet::new() };
    for host in pki::alternative_names(certificate)? {
        let is_own = host.parse().is_ok_and(|host| allowed.contains(&host));
        ensure!(is_own, "a certificate has the SAN {}, which this machine may not have", quoted(&host));
    }
    Ok(usage)
}

/// The SANs that a kubelet could ask us for, and the machine's other names, since kops adds the instance's ID.
fn own_hosts(offer: &Offer<'_>) -> BTreeSet<HostName> {
    let assessment = offer.grant().assessment();
    let names = offer.grant().machine().facts().names.values().filter_map(|name| name.parse().ok());
    let names = names.filter(|name| assessment.check_name(name).is_ok()).map(HostName::Dns);
    assessment.names_on_request(offer.name(), &offer.addresses(), false).into_iter().flatten().chain(names).collect()
}
