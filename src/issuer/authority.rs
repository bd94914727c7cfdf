//! A CA whose key we can sign with.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use async_trait::async_trait;
use jiff::Timestamp;
use rcgen::{
    CertificateParams, ExtendedKeyUsagePurpose, IsCa, KeyPair, KeyUsagePurpose, PublicKeyData, SanType, SerialNumber,
    SubjectPublicKeyInfo,
};
use time::OffsetDateTime;
use tokio::sync::OnceCell;
use x509_parser::prelude::X509Certificate;

use crate::authorizers::HostName;
use crate::ledger::CertificateEntry;
use crate::pki::random;
use crate::pki::{self, Certificate, ClientTrust};
use crate::wire::NodeName;

/// So that a certificate is valid at once on a machine whose clock is a little behind.
const BACKDATE: Duration = Duration::from_mins(5);

/// The longest path from the signing CA to a root.
const LONGEST_CHAIN: usize = 6;

/// What a certificate is for. With the lifetime, this is all that varies between two of ours.
pub enum Profile<'a> {
    KubeletClient(&'a NodeName),
    KubeletServing(&'a NodeName, &'a BTreeSet<HostName>),
    /// This server's own.
    Server(&'a [HostName]),
}

pub struct Signed {
    /// The certificate, then any intermediates.
    pub chain: Vec<Certificate>,
    pub entry: CertificateEntry,
}

impl Signed {
    pub fn new(chain: Vec<Certificate>, profile: &Profile<'_>) -> Result<Self> {
        let usage = if matches!(profile, Profile::KubeletClient(_)) { "client" } else { "serving" };
        Ok(Self { entry: CertificateEntry::of(chain.first().context("there is no certificate")?, usage)?, chain })
    }
}

/// A CA's private key, wherever it is kept.
#[async_trait]
pub trait CaKey: Send + Sync {
    async fn sign(&self, params: &CertificateParams, key: &SubjectPublicKeyInfo) -> Result<Certificate>;
}

#[async_trait]
impl CaKey for rcgen::Issuer<'static, KeyPair> {
    async fn sign(&self, params: &CertificateParams, key: &SubjectPublicKeyInfo) -> Result<Certificate> {
        Ok(params.signed_by(key, self).context("cannot sign")?.into())
    }
}

/// A key that is kept elsewhere could not be used. This says nothing about the CA, and may pass.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
#[cfg_attr(not(feature = "aws"), allow(dead_code))]
pub struct KeyOutage(pub String);

pub struct Authority {
    key: Box<dyn CaKey>,
    own: Certificate,
    intermediates: Vec<Certificate>,
    /// The earliest expiry on the way to the root.
    expires_at: Timestamp,
    has_name_constraints: bool,
    bundle: Vec<Certificate>,
    /// Set once a trial certificate has chained.
    proven: OnceCell<()>,
}

impl Authority {
    /// `bundle` is what nodes trust. `cert_file` holds the key's certificate, and any others up to one of the bundle.
    pub async fn from_files(cert_file: &Path, key_file: &Path, bundle: &[Certificate]) -> Result<Self> {
        let key = KeyPair::try_from(&pki::read_private_key(key_file)?).map_err(|_| {
            anyhow!(
                "{}: the key must be RSA of at least 2048 bits, ECDSA P-256 or P-384, or Ed25519",
                key_file.display()
            )
        })?;
        let (certificates, name) = (pki::read_certificates(cert_file)?, cert_file.display());
        let has_key = |der: &&Certificate| {
            pki::parse(der).is_ok_and(|ca| *ca.public_key().subject_public_key.data == *key.der_bytes())
        };
        let own = latest(certificates.iter().filter(has_key));
        let own = own.with_context(|| format!("{name}: no certificate in it is for the signing key"))?;
        let issuer = || Ok(rcgen::Issuer::from_ca_cert_der(own, key)?);
        Self::new(own, &certificates, bundle, issuer).await.with_context(|| name.to_string())
    }

    /// `key` is called only once `own` is known to be sound.
    pub async fn new<K: CaKey + 'static>(
        own: &Certificate,
        others: &[Certificate],
        bundle: &[Certificate],
        key: impl FnOnce() -> Result<K>,
    ) -> Result<Self> {
        let (mut expires_at, mut intermediates, mut has_name_constraints) = (Timestamp::MAX, Vec::new(), false);
        for (below, der) in (0..).zip(path_to_root(own, others, bundle)?) {
            let ca = pki::parse(der)?;
            check_ca(&ca, below).with_context(|| format!("the CA \"{}\"", ca.subject()))?;
            expires_at = expires_at.min(pki::validity(&ca).1);
            has_name_constraints |= ca.name_constraints()?.is_some();
            // Not by name alone: kubeadm calls every CA "kubernetes", and one of them can sign the next.
            if !pki::has_signed(&ca, &ca) {
                intermediates.push(der.clone());
            }
        }
        let (key, own, bundle) = (Box::new(key()?), own.clone(), bundle.to_vec());
        let authority =
            Self { key, own, intermediates, expires_at, has_name_constraints, bundle, proven: OnceCell::new() };
        match authority.prove().await {
            Err(error) if error.is::<KeyOutage>() => {
                tracing::warn!(%error, "the CA's key cannot be used yet, so joins are told to retry")
            }
            outcome => outcome?,
        }
        Ok(authority)
    }

    /// Why nothing can be issued. A key that has worked once counts, or its outage would take every replica out.
    pub async fn unreadiness(&self) -> Option<&'static str> {
        if self.check_expiry(Timestamp::now()).is_err() {
            return Some("the CA has expired");
        }
        self.prove().await.err().map(|_| "the CA's key has not worked yet")
    }

    pub fn expires_at(&self) -> Timestamp {
        self.expires_at
    }

    fn check_expiry(&self, now: Timestamp) -> Result<()> {
        ensure!(now < self.expires_at, "the CA expired at {}", self.expires_at);
        Ok(())
    }

    pub async fn sign(&self, profile: &Profile<'_>, key: &SubjectPublicKeyInfo, ttl: Duration) -> Result<Signed> {
        self.prove().await?;
        let signed = self.sign_unproven(profile, key, ttl).await?;
        // No trial can show this in advance, since it depends on the SANs.
        if self.has_name_constraints && !matches!(profile, Profile::KubeletClient(_)) {
            pki::verify_server(&signed.chain, &self.bundle, Timestamp::now())
                .context("the CA's name constraints forbid a SAN")?;
        }
        Ok(signed)
    }

    /// For a key that was made in this process.
    pub async fn sign_pair(&self, profile: &Profile<'_>, key: &KeyPair, ttl: Duration) -> Result<Signed> {
        self.sign(profile, &public_half(key)?, ttl).await
    }

    async fn sign_unproven(&self, profile: &Profile<'_>, key: &SubjectPublicKeyInfo, ttl: Duration) -> Result<Signed> {
        let now = Timestamp::now();
        self.check_expiry(now)?;
        // Positive and of full length; rcgen's own would repeat for a key.
        let mut serial = random::<16>()?;
        serial[0] = serial[0] & 0x3f | 0x40;

        let mut params = CertificateParams::default();
        params.serial_number = Some(SerialNumber::from_slice(&serial));
        params.not_before = OffsetDateTime::from_unix_timestamp(now.checked_sub(BACKDATE)?.as_second())?;
        params.not_after = OffsetDateTime::from_unix_timestamp(now.checked_add(ttl)?.min(self.expires_at).as_second())?;
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        profile.apply(&mut params)?;
        Signed::new([&[self.key.sign(&params, key).await?], self.intermediates.as_slice()].concat(), profile)
    }

    /// Proves that what we issue chains, before any node depends on it.
    async fn prove(&self) -> Result<()> {
        let trial = async || {
            let (name, key) = ("trial".parse().map_err(anyhow::Error::msg)?, public_half(&pki::new_key()?)?);
            let trial = self.sign_unproven(&Profile::KubeletClient(&name), &key, Duration::from_mins(1)).await?;
            let leaf = pki::parse(trial.chain.first().context("nothing was signed")?)?;
            ensure!(
                leaf.issuer().as_raw() == pki::parse(&self.own)?.subject().as_raw(),
                "its subject repeats an attribute (such as DC or OU), which cannot be reproduced as an issuer; \
                 sign with an intermediate CA that has a plain subject"
            );
            let chains = ClientTrust::new(&self.bundle)?.verify(&trial.chain, Timestamp::now());
            chains.context("a trial certificate does not chain to cluster.caFile")
        };
        self.proven.get_or_try_init(trial).await.copied()
    }
}

impl Profile<'_> {
    /// Sets subject, SANs and extended usage.
    fn apply(&self, params: &mut CertificateParams) -> Result<()> {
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

fn public_half(key: &KeyPair) -> Result<SubjectPublicKeyInfo> {
    Ok(SubjectPublicKeyInfo::from_der(&key.subject_public_key_info())?)
}

/// `own` and the CAs above it, as far as they are known. One of them is in the bundle.
fn path_to_root<'a>(
    own: &'a Certificate,
    others: &'a [Certificate],
    bundle: &'a [Certificate],
) -> Result<Vec<&'a Certificate>> {
    let mut path = vec![own];
    let mut child = pki::parse(own)?;
    while path.len() < LONGEST_CHAIN && !pki::has_signed(&child, &child) {
        let signed_it = |der: &&Certificate| pki::parse(der).is_ok_and(|parent| pki::has_signed(&parent, &child));
        let Some(parent) = latest(bundle.iter().filter(signed_it)).or_else(|| latest(others.iter().filter(signed_it)))
        else {
            break;
        };
        path.push(parent);
        child = pki::parse(parent)?;
    }
    Ok(path)
}

/// A CA that was renewed can appear twice, with one key.
fn latest<'a>(certificates: impl Iterator<Item = &'a Certificate>) -> Option<&'a Certificate> {
    certificates.max_by_key(|der| pki::parse(der).ok().map(|certificate| pki::validity(&certificate).1))
}

/// What the API server checks of a root, and webpki does not. `below` counts the CAs under this one.
fn check_ca(ca: &X509Certificate<'_>, below: u32) -> Result<()> {
    // rcgen panics on an empty part.
    ensure!(ca.subject().iter().all(|part| part.iter().count() == 1), "its subject has an empty or multi-valued part");
    ensure!(ca.is_ca(), "it is not a CA: it lacks basicConstraints CA:TRUE");
    let longest = ca.basic_constraints()?.and_then(|constraints| constraints.value.path_len_constraint);
    ensure!(longest.is_none_or(|longest| below <= longest), "its path length does not allow {below} CA below it");
    ensure!(ca.key_usage()?.is_none_or(|usage| usage.value.key_cert_sign()), "its key usage lacks keyCertSign");
    let allows_both = ca
        .extended_key_usage()?
        .is_none_or(|usage| usage.value.any || (usage.value.client_auth && usage.value.server_auth));
    ensure!(allows_both, "its extended key usage does not allow both clientAuth and serverAuth");
    let ((from, until), now) = (pki::validity(ca), Timestamp::now());
    ensure!(now < until, "it expired at {until}");
    ensure!(from <= now, "it is not valid until {from}, and this machine's clock says {now:.0}");
    Ok(())
}
