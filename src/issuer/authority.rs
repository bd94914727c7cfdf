//! A CA whose key we can sign with. This builds the certificates, and checks that the CA is fit to sign them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use rcgen::{CertificateParams, IsCa, KeyPair, KeyUsagePurpose, PublicKeyData, SerialNumber, SubjectPublicKeyInfo};
use time::OffsetDateTime;
use tokio::sync::OnceCell;
use x509_parser::prelude::X509Certificate;

use super::draft::Draft;
use super::profile::{Profile, SignedCertificate};
use crate::pki::{self, CaUse, Certificate, ClientTrust, last_to_expire, random};
use crate::signers::{CaKey, KeyOutage, OwnCa};

/// Makes a certificate valid at once on a machine whose clock is a little behind. It is cut to a quarter of a short
/// lifetime, because a kubelet renews at 70% of the whole span, and would otherwise do so without a pause.
const BACKDATE: Duration = Duration::from_mins(5);

/// The longest path from the signing CA to a root.
const LONGEST_CHAIN: usize = 6;

pub struct Authority {
    key: Box<dyn CaKey>,
    own: Certificate,
    intermediates: Vec<Certificate>,
    /// The earliest expiry on the way to the root.
    expires_at: Timestamp,
    has_name_constraints: bool,
    bundle: Vec<Certificate>,
    ca_id: Option<String>,
    /// Every CA on the way to the root.
    path_ids: BTreeSet<String>,
    /// Set once a trial certificate has chained.
    self_tested: OnceCell<()>,
}

impl Authority {
    /// `bundle` is what nodes trust. The CA must be in it, or chain to it.
    pub async fn new(ca: OwnCa, bundle: &[Certificate]) -> Result<Self> {
        let file = ca.file.display().to_string();
        Self::check_and_try(ca, bundle).await.context(file)
    }

    async fn check_and_try(OwnCa { key, certificate: own, others, .. }: OwnCa, bundle: &[Certificate]) -> Result<Self> {
        let mut expires_at = Timestamp::MAX;
        let mut intermediates = Vec::new();
        let mut has_name_constraints = false;
        let mut path_ids = BTreeSet::new();
        for (below, der) in (0..).zip(path_to_root(&own, &others, bundle)?) {
            let ca = pki::parse(der)?;
            check_ca(&ca, below).with_context(|| format!("the CA \"{}\"", ca.subject()))?;
            path_ids.extend(pki::ca_id(der));
            expires_at = expires_at.min(pki::validity(&ca).1);
            has_name_constraints |= ca.name_constraints()?.is_some();
            if !is_root(&ca) {
                intermediates.push(der.clone());
            }
        }
        let ca_id = pki::ca_id(&own).filter(|id| pki::ca_ids(bundle).contains(id));
        let ca_id = ca_id.or_else(|| pki::issuer_id(&intermediates, bundle));
        let bundle = bundle.to_vec();
        let authority = Self {
            key,
            own,
            intermediates,
            expires_at,
            has_name_constraints,
            bundle,
            ca_id,
            path_ids,
            self_tested: OnceCell::new(),
        };
        match authority.self_test().await {
            Err(error) if error.is::<KeyOutage>() => {
                tracing::warn!(%error, "the CA's key cannot be used yet, so joins are told to retry")
            }
            outcome => outcome?,
        }
        Ok(authority)
    }

    /// Why nothing can be issued, if that is so. A key that has worked once counts as ready, because its outage would
    /// otherwise make every replica unready at once.
    pub async fn not_ready_reason(&self) -> Option<&'static str> {
        if self.check_expiry(Timestamp::now()).is_err() {
            return Some("the CA has expired");
        }
        self.self_test().await.err().map(|_| "the CA's key has not worked yet")
    }

    pub fn expires_at(&self) -> Timestamp {
        self.expires_at
    }

    /// The CA in the bundle that its certificates depend on.
    pub fn ca_id(&self) -> Option<String> {
        self.ca_id.clone()
    }

    /// Fails if one of these API servers is known to refuse what this CA signs. The keys are their addresses.
    pub fn check_accepted_by(&self, api_servers: &BTreeMap<String, CaUse>) -> Result<()> {
        for (address, cas) in api_servers {
            let accepts = cas.is_unknown() || !cas.trusts.is_disjoint(&self.path_ids);
            ensure!(accepts, "the API server at {address} does not have the signer's CA in its --client-ca-file");
        }
        Ok(())
    }

    fn check_expiry(&self, now: Timestamp) -> Result<()> {
        ensure!(now < self.expires_at, "the CA expired at {}", self.expires_at);
        Ok(())
    }

    pub(super) async fn sign(
        &self,
        profile: &Profile<'_>,
        key: &SubjectPublicKeyInfo,
        ttl: Duration,
    ) -> Result<SignedCertificate> {
        self.self_test().await?;
        let signed = self.sign_without_self_test(profile, key, ttl).await?;
        // No trial can show this in advance, since it depends on the SANs.
        if self.has_name_constraints && !matches!(profile, Profile::KubeletClient(_)) {
            pki::verify_server(&signed.chain, &self.bundle, Timestamp::now())
                .context("the CA's name constraints forbid a SAN")?;
        }
        Ok(signed)
    }

    /// Signs a certificate that is on no record, for a key that was made in this process.
    ///
    /// This is the only way around the ledger. `clippy.toml` bans it, so that each use must state its reason.
    pub async fn sign_without_claim(
        &self,
        profile: &Profile<'_>,
        key: &KeyPair,
        ttl: Duration,
    ) -> Result<SignedCertificate> {
        self.sign(profile, &public_half(key)?, ttl).await
    }

    async fn sign_without_self_test(
        &self,
        profile: &Profile<'_>,
        key: &SubjectPublicKeyInfo,
        ttl: Duration,
    ) -> Result<SignedCertificate> {
        let now = Timestamp::now();
        self.check_expiry(now)?;
        // The serial is random, positive and of full length. rcgen's default would repeat for the same key.
        let mut serial = random::<16>()?;
        serial[0] = serial[0] & 0x3f | 0x40;

        let mut params = CertificateParams::default();
        params.serial_number = Some(SerialNumber::from_slice(&serial));
        params.not_before = OffsetDateTime::from_unix_timestamp(now.checked_sub(BACKDATE.min(ttl / 4))?.as_second())?;
        params.not_after = OffsetDateTime::from_unix_timestamp(now.checked_add(ttl)?.min(self.expires_at).as_second())?;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        profile.apply(&mut params)?;
        let draft = Draft::new(params, key, &self.own, self.key.as_ref())?;
        #[expect(clippy::disallowed_methods, reason = "this is the one place that uses a CA's key")]
        let signature = self.key.sign(draft.message()).await?;
        let certificate = draft.with_signature(&signature);
        SignedCertificate::new([&[certificate], self.intermediates.as_slice()].concat(), profile.usage())
    }

    /// Proves that what we issue chains, before any node depends on it.
    async fn self_test(&self) -> Result<()> {
        let trial = async || {
            let name = "trial".parse().map_err(anyhow::Error::msg)?;
            let key = public_half(&pki::new_key()?)?;
            let trial =
                self.sign_without_self_test(&Profile::KubeletClient(&name), &key, Duration::from_mins(1)).await?;
            let chains = ClientTrust::new(&self.bundle)?.verify(&trial.chain, Timestamp::now());
            chains.context("a trial certificate does not chain to cluster.caFile; add the signer's CA to that file")
        };
        self.self_tested.get_or_try_init(trial).await.copied()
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
    while path.len() < LONGEST_CHAIN && !is_root(&child) {
        let signed_it = |der: &&Certificate| pki::parse(der).is_ok_and(|parent| pki::may_have_signed(&parent, &child));
        let Some(parent) =
            last_to_expire(bundle.iter().filter(signed_it)).or_else(|| last_to_expire(others.iter().filter(signed_it)))
        else {
            break;
        };
        path.push(parent);
        child = pki::parse(parent)?;
    }
    Ok(path)
}

/// It compares signatures and not only names, because kubeadm calls every CA "kubernetes", and one of them can sign the
/// next. An old root's own signature may be SHA-1, which nothing checks. The trial certificate shows whether the path works.
fn is_root(ca: &X509Certificate<'_>) -> bool {
    pki::may_have_signed(ca, ca)
}

/// Checks what the API server checks of a root and webpki does not. `below` counts the CAs under this one.
fn check_ca(ca: &X509Certificate<'_>, below: u32) -> Result<()> {
    ensure!(ca.is_ca(), "it is not a CA: it lacks basicConstraints CA:TRUE");
    let longest = ca.basic_constraints()?.and_then(|constraints| constraints.value.path_len_constraint);
    ensure!(longest.is_none_or(|longest| below <= longest), "its path length does not allow {below} CA below it");
    ensure!(ca.key_usage()?.is_none_or(|usage| usage.value.key_cert_sign()), "its key usage lacks keyCertSign");
    let allows_both = ca
        .extended_key_usage()?
        .is_none_or(|usage| usage.value.any || (usage.value.client_auth && usage.value.server_auth));
    ensure!(allows_both, "its extended key usage does not allow both clientAuth and serverAuth");
    let (from, until) = pki::validity(ca);
    let now = Timestamp::now();
    ensure!(now < until, "it expired at {until}");
    ensure!(from <= now, "it is not valid until {from}, and this machine's clock says {now:.0}");
    Ok(())
}
