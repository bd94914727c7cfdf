//! The kinds of certificate that we issue, and a certificate that has been signed.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use rcgen::{CertificateParams, ExtendedKeyUsagePurpose, SanType};

use crate::ledger::{CertificateEntry, Usage};
use crate::machine::HostName;
use crate::pki::{self, Certificate};
use crate::wire::NodeName;

/// What a certificate is for. With the lifetime, this is all that varies between two of ours.
pub enum Profile<'a> {
    KubeletClient(&'a NodeName),
    KubeletServing(&'a NodeName, &'a BTreeSet<HostName>),
    /// This server's own.
    Server(&'a [HostName]),
}

pub struct SignedCertificate {
    /// The certificate, then any intermediates.
    pub chain: Vec<Certificate>,
    pub entry: CertificateEntry,
}

impl SignedCertificate {
    pub(super) fn new(chain: Vec<Certificate>, usage: Usage) -> Result<Self> {
        Ok(Self { entry: CertificateEntry::of(chain.first().context("there is no certificate")?, usage)?, chain })
    }
}

impl Profile<'_> {
    pub(super) fn usage(&self) -> Usage {
        if matches!(self, Self::KubeletClient(_)) { Usage::Client } else { Usage::Serving }
    }

    /// Sets the subject, the SANs and the extended key usage.
    pub(super) fn apply(&self, params: &mut CertificateParams) -> Result<()> {
        let (node, usage, hosts): (_, _, Vec<&HostName>) = match *self {
            Self::KubeletClient(name) => (Some(name), ExtendedKeyUsagePurpose::ClientAuth, Vec::new()),
            Self::KubeletServing(name, hosts) => {
                (Some(name), ExtendedKeyUsagePurpose::ServerAuth, hosts.iter().collect())
            }
            Self::Server(hosts) => (None, ExtendedKeyUsagePurpose::ServerAuth, hosts.iter().collect()),
        };
        params.distinguished_name = pki::subject_for(node.map(NodeName::as_str), "node-authorizer");
        params.extended_key_usages = vec![usage];
        for host in hosts {
            params.subject_alt_names.push(match host {
                HostName::Dns(name) => SanType::DnsName(name.as_str().try_into()?),
                HostName::Address(address) => SanType::IpAddress(*address),
            });
        }
        Ok(())
    }
}
