//! A join's two steps in the issuer: prepare [`SealedCredentials`], and release them with the ledger's [`Claim`].

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;

use super::authority::Authority;
use super::csr::Csr;
use super::order::Order;
use super::profile::{Profile, SignedCertificate};
use super::relay::{Relay, RelayedReply};
use super::tokens::{NewToken, TokenSecrets};
use crate::kube::CallError;
use crate::ledger::{
    CertificateEntry, Claim, Enrolment, Event, Issuance, Ledger, Lineage, Offer, RecordError, StoreError,
};
use crate::pki::{self, CaUse, Certificate, sha256};
use crate::settings::Folder;
use crate::signers::{CsrSigner, SelectedSigner, Signer};
use crate::wire::{CredentialKind, JoinRequest, NodeName, Reason, Refusal, Secret};

/// What a request asks for, checked for form.
pub enum CredentialRequest<'a> {
    Certificates { client: Box<Csr>, serving: Option<Csr> },
    Token,
    Relayed(&'a dyn Relay),
}

impl CredentialRequest<'_> {
    pub fn of(request: &JoinRequest) -> Result<Self, Refusal> {
        if request.credential == CredentialKind::Token {
            return Ok(Self::Token);
        }
        let parse = |field: &str, text: &Option<String>| {
            let csr = text.as_ref().map(|text| Csr::parse(text.as_bytes())).transpose();
            csr.map_err(|why| Refusal::malformed(format!("`{field}`: {why}.")))
        };
        let client = parse("clientCsr", &request.client_csr)?;
        let client = client.ok_or_else(|| Refusal::malformed("`clientCsr` is required for a certificate."))?;
        Ok(Self::Certificates { client: client.into(), serving: parse("servingCsr", &request.serving_csr)? })
    }
}

/// Credentials that must not leave memory until the ledger has them. Only [`Issuer::release`] can read them.
pub struct SealedCredentials<'a>(Contents<'a>);

enum Contents<'a> {
    /// The client certificate, and then any serving certificate.
    Certificates(Vec<SignedCertificate>),
    /// Others can read what the cluster's signer makes, so it is asked only after the claim.
    Order(Order<'a>),
    Token(NewToken),
    Relayed(RelayedReply),
}

impl SealedCredentials<'_> {
    /// What the ledger must record.
    pub fn issuance(&self) -> Issuance {
        match &self.0 {
            Contents::Certificates(signed) => {
                Issuance::Certificates(signed.iter().map(|it| it.entry.clone()).collect())
            }
            Contents::Relayed(relayed) => Issuance::Certificates(relayed.entries.clone()),
            Contents::Order(_) => Issuance::Certificates(Vec::new()),
            Contents::Token(token) => Issuance::Token(token.entry().clone()),
        }
    }
}

/// Credentials that are on record.
pub struct IssuedCredentials {
    pub name: NodeName,
    pub enrolment: Enrolment,
    pub expires_at: Timestamp,
    pub client_certificate: Option<String>,
    pub serving_certificate: Option<String>,
    pub token: Option<Secret>,
    /// For a relayed join: the reply of the server that signed, in place of the three fields above.
    pub relayed_reply: Option<Vec<u8>>,
    /// The certificates' serials, or the token's ID.
    pub identifiers: Vec<String>,
}

impl IssuedCredentials {
    /// Describes these certificates, and holds no credential yet.
    fn listing<'a>(claim: &Claim, entries: impl Iterator<Item = &'a CertificateEntry> + Clone) -> Self {
        Self {
            name: claim.name().clone(),
            enrolment: claim.record().state().enrolment().cloned().unwrap_or_default(),
            expires_at: entries.clone().map(|entry| entry.expires_at).min().unwrap_or_default(),
            identifiers: entries.map(|entry| entry.serial.clone()).collect(),
            client_certificate: None,
            serving_certificate: None,
            token: None,
            relayed_reply: None,
        }
    }
}

pub struct Issuer {
    /// Absent if the config has no signer.
    certificates: Option<CertificateSource>,
    /// Absent when standalone.
    tokens: Option<TokenSecrets>,
    bundle: Vec<Certificate>,
    ca_use: CaUse,
}

enum CertificateSource {
    Authority(Arc<Authority>),
    Csr(Box<dyn CsrSigner>),
}

impl Issuer {
    /// `bundle` is what nodes trust.
    pub async fn new(
        signer: Option<SelectedSigner<'_>>,
        client: Option<&kube::Client>,
        bundle: &[Certificate],
        folder: &Folder,
    ) -> anyhow::Result<Self> {
        let mut certificates = None;
        if let Some(signer) = signer {
            certificates = Some(match signer.build(folder, client).await? {
                Signer::Key(ca) => {
                    CertificateSource::Authority(Authority::new(ca, bundle).await.context(signer.key())?.into())
                }
                Signer::Csr(signer) => CertificateSource::Csr(signer),
            });
        }
        let ca_use = CaUse { trusts: pki::ca_ids(bundle), ..CaUse::default() };
        let mut issuer = Self { certificates, tokens: client.map(TokenSecrets::new), bundle: bundle.to_vec(), ca_use };
        issuer.ca_use.issuers = issuer.authority().and_then(|it| it.ca_id()).into_iter().collect();
        Ok(issuer)
    }

    pub fn bundle(&self) -> &[Certificate] {
        &self.bundle
    }

    /// The bundle, and the CA that we sign with, if we have a key.
    pub fn ca_use(&self) -> &CaUse {
        &self.ca_use
    }

    /// The CAs that a node uses once it has these credentials. We do not know those of a relayed join.
    pub fn cas_given(&self, sealed: &SealedCredentials<'_>) -> CaUse {
        if matches!(sealed.0, Contents::Relayed(_)) { CaUse::default() } else { self.ca_use.clone() }
    }

    /// The CA, if this process can sign with it.
    pub fn authority(&self) -> Option<&Arc<Authority>> {
        match self.certificates.as_ref()? {
            CertificateSource::Authority(authority) => Some(authority),
            CertificateSource::Csr(_) => None,
        }
    }

    /// Makes the credentials, and hands none out. For a relayed join, this is when the other server is asked to sign.
    pub async fn prepare<'a>(
        &'a self,
        offer: &Offer<'_>,
        wanted: &'a CredentialRequest<'_>,
    ) -> Result<SealedCredentials<'a>, Refusal> {
        let assessment = offer.grant().assessment();
        let name = offer.name();
        let (client, serving) = match wanted {
            CredentialRequest::Certificates { client, serving } => (client, serving),
            CredentialRequest::Token => {
                let token = NewToken::generate(assessment.lifetime(CredentialKind::Token)).map_err(unavailable)?;
                return Ok(SealedCredentials(Contents::Token(token)));
            }
            CredentialRequest::Relayed(relay) => {
                return Ok(SealedCredentials(Contents::Relayed(relay.fetch(offer).await?)));
            }
        };
        let ttl = spread(assessment.lifetime(CredentialKind::Certificate), name);
        let serving = serving.as_ref().zip(assessment.serving_names(name, &offer.addresses()));
        Ok(SealedCredentials(match self.certificates.as_ref().ok_or_else(|| unavailable("there is no signer"))? {
            CertificateSource::Csr(signer) => Contents::Order(Order::new(signer.as_ref(), name, client, serving, ttl)?),
            CertificateSource::Authority(authority) => {
                let mut wanted = vec![(Profile::KubeletClient(name), &**client)];
                wanted.extend(serving.as_ref().map(|(csr, hosts)| (Profile::KubeletServing(name, hosts), *csr)));
                let signings: Vec<_> =
                    wanted.iter().map(|(profile, csr)| authority.sign(profile, csr.key(), ttl)).collect();
                Contents::Certificates(futures::future::try_join_all(signings).await.map_err(unavailable)?)
            }
        }))
    }

    /// Hands out credentials that the claim covers. A token's Secret is made only now, since others can read it.
    pub async fn release(
        &self,
        sealed: SealedCredentials<'_>,
        claim: Claim,
        ledger: &Ledger,
    ) -> Result<IssuedCredentials, Refusal> {
        if !claim.covers(&sealed.issuance()) {
            let cause =
                "the stored record lacks these credentials; check the NodeJoin definition and admission webhooks";
            return Err(Refusal::outage(Reason::LedgerUnavailable, cause));
        }
        if let Some((id, secrets)) = claim.ended_token().zip(self.tokens.as_ref())
            && let Err(error) = secrets.remove(id).await
        {
            tracing::warn!(%error, "a replaced token's Secret is left for the reconciler; its requests are denied already");
        }
        let signed = match sealed.0 {
            Contents::Certificates(signed) => signed,
            Contents::Order(order) => self.place(order, &claim, ledger).await?,
            Contents::Token(token) => return self.publish(&token, &claim, ledger).await,
            Contents::Relayed(RelayedReply { reply, entries }) => {
                return Ok(IssuedCredentials {
                    relayed_reply: Some(reply),
                    ..IssuedCredentials::listing(&claim, entries.iter())
                });
            }
        };
        let mut chains = signed.iter().map(|signed| pki::to_pem(&signed.chain));
        Ok(IssuedCredentials {
            client_certificate: chains.next(),
            serving_certificate: chains.next(),
            ..IssuedCredentials::listing(&claim, signed.iter().map(|signed| &signed.entry))
        })
    }

    /// Has the certificates signed, and records them.
    async fn place(&self, order: Order<'_>, claim: &Claim, ledger: &Ledger) -> Result<Vec<SignedCertificate>, Refusal> {
        let owner = claim.record().state().owner().ok_or_else(|| unavailable("the stored record has no owner"))?;
        let signed = order.place(&self.bundle).await.map_err(unavailable)?;
        let entries = signed.iter().map(|signed| signed.entry.clone()).collect();
        let issuer = signed.first().and_then(|signed| pki::issuer_id(&signed.chain, &self.bundle));
        let event = Event::AddCertificates { entries, lineage: Lineage::Join(owner.version()), issuer };
        let record = ledger.record(claim.name().as_str(), &event).await.map_err(not_recorded)?.after;
        // If the owner has changed meanwhile, the certificates have been recorded as cut off.
        let is_owners = signed.iter().all(|signed| record.state().certificates().contains(&signed.entry));
        if is_owners { Ok(signed) } else { Err(StoreError::Conflict.into()) }
    }

    async fn publish(&self, token: &NewToken, claim: &Claim, ledger: &Ledger) -> Result<IssuedCredentials, Refusal> {
        let secrets = self.tokens.as_ref().ok_or_else(|| unavailable("a standalone server has no tokens"))?;
        let identifiers = vec![token.entry().id.clone()];
        let created = secrets.create(token, claim).await;
        if created.as_ref().is_err_and(CallError::is_conflict) {
            // Someone else's token has this ID. If it stayed on record, the reconciler would delete their Secret.
            ledger
                .record(claim.name().as_str(), &Event::ForgetTokens(identifiers.clone()))
                .await
                .map_err(not_recorded)?;
        }
        Ok(IssuedCredentials {
            expires_at: token.entry().expires_at,
            identifiers,
            token: Some(created.map_err(unavailable)?),
            ..IssuedCredentials::listing(claim, std::iter::empty())
        })
    }
}

/// Shortens the lifetime by up to a tenth, depending on the name, so that nodes that joined together do not all expire together.
pub(super) fn spread(ttl: Duration, name: &NodeName) -> Duration {
    let digest = sha256(name.as_str().as_bytes());
    let share = digest.as_ref().first_chunk().map_or(0, |bytes| u16::from_be_bytes(*bytes));
    ttl.mul_f64(1.0 - f64::from(share) / f64::from(u16::MAX) / 10.0)
}

fn unavailable(cause: impl std::fmt::Display) -> Refusal {
    Refusal::outage(Reason::SignerUnavailable, cause)
}

fn not_recorded(error: RecordError) -> Refusal {
    Refusal::outage(Reason::LedgerUnavailable, error)
}
