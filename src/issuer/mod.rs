//! Step four: credentials. They are made into a [`Unreleased`] value, which only a ledger [`Claim`] opens.

mod authority;
mod csr;
mod guard;
#[cfg(feature = "aws")]
mod kms;
mod kubernetes;
mod signer;
mod tokens;

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Deserialize;

use self::authority::Signed;
pub use self::authority::{Authority, Profile};
pub use self::csr::Csr;
use self::guard::Guard;
use self::kubernetes::Order;
pub use self::kubernetes::{CLIENT_SIGNER, SERVING_SIGNER, decide};
pub use self::signer::{Signer, SignerSettings};
use self::tokens::NewToken;
pub use self::tokens::{GROUP as TOKEN_GROUP, TokenSecrets};
use crate::kube::CallError;
use crate::ledger::{CertificateEntry, Claim, Issuance, Ledger, Offer};
use crate::pki::sha256;
use crate::pki::{self, Certificate};
use crate::settings::Folder;
use crate::wire::{CredentialKind, JoinRequest, NodeName, Reason, Refusal, Secret};

/// The `tokens` block of the config file.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct TokenSettings {
    accept_auto_approval: bool,
}

/// What a request asks for, checked for form.
pub enum Wanted {
    Certificates { client: Box<Csr>, serving: Option<Csr> },
    Token,
}

impl Wanted {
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

/// Credentials that must not leave memory until the ledger has them.
pub struct Unreleased<'a>(Contents<'a>);

enum Contents<'a> {
    /// The client's, and then any serving certificate.
    Certificates(Vec<Signed>),
    /// Others can read what the cluster's signer makes, so it is asked only after the claim.
    Order(Order<'a>),
    Token(NewToken),
}

impl Unreleased<'_> {
    pub fn issuance(&self) -> Issuance {
        match &self.0 {
            Contents::Certificates(signed) => Issuance::Certificates(entries(signed)),
            Contents::Order(_) => Issuance::Certificates(Vec::new()),
            Contents::Token(token) => Issuance::Token(token.entry().clone()),
        }
    }
}

fn entries(signed: &[Signed]) -> Vec<CertificateEntry> {
    signed.iter().map(|signed| signed.entry.clone()).collect()
}

/// Credentials that are on record. Only [`Issuer::release`] makes them.
pub struct Credentials(Released);

pub struct Released {
    pub name: NodeName,
    pub expires_at: Timestamp,
    pub client_certificate: Option<String>,
    pub serving_certificate: Option<String>,
    pub token: Option<Secret>,
    /// The serials, or the token's ID.
    pub identifiers: Vec<String>,
}

impl Credentials {
    pub fn into_parts(self) -> Released {
        self.0
    }
}

pub struct Issuer {
    signer: Option<Signer>,
    tokens: Option<(TokenSecrets, Guard)>,
}

impl Issuer {
    /// Certificates need a signer, and tokens need a cluster.
    pub async fn new(
        settings: Option<&SignerSettings>,
        tokens: &TokenSettings,
        client: Option<&kube::Client>,
        bundle: &[Certificate],
        folder: &Folder,
    ) -> anyhow::Result<Self> {
        let signer = match settings {
            Some(settings) => Some(Signer::new(settings, client, bundle, folder).await?),
            None => None,
        };
        let tokens = client.map(|client| (TokenSecrets::new(client), Guard::new(client, tokens.accept_auto_approval)));
        Ok(Self { signer, tokens })
    }

    /// The CA, if this process can sign with it.
    pub fn authority(&self) -> Option<&Arc<Authority>> {
        self.signer.as_ref()?.authority()
    }

    /// Logs what would keep tokens from being safe or from working.
    pub async fn report_on_tokens(&self) -> anyhow::Result<()> {
        match &self.tokens {
            Some((_, guard)) => guard.report().await,
            None => Ok(()),
        }
    }

    /// Makes the credentials, with no effect that anyone else can see.
    pub async fn seal<'a>(&'a self, offer: &Offer<'_>, wanted: &'a Wanted) -> Result<Unreleased<'a>, Refusal> {
        let (grant, name) = (offer.grant(), offer.name());
        let Wanted::Certificates { client, serving } = wanted else {
            self.tokens()?.1.check().await?;
            return Ok(Unreleased(Contents::Token(
                NewToken::generate(grant.token_ttl(), Timestamp::now()).map_err(unavailable)?,
            )));
        };
        let (ttl, serving) = (spread(grant.certificate_ttl(), name), serving.as_ref().zip(grant.serving_names(name)));
        Ok(Unreleased(match self.signer.as_ref().ok_or_else(|| unavailable("there is no signer"))? {
            Signer::Cluster(signer) => Contents::Order(signer.order(name, client, serving, ttl)?),
            Signer::Own(authority) => {
                let mut wanted = vec![(Profile::KubeletClient(name), &**client)];
                wanted.extend(serving.as_ref().map(|(csr, hosts)| (Profile::KubeletServing(name, hosts), *csr)));
                let signings: Vec<_> =
                    wanted.iter().map(|(profile, csr)| authority.sign(profile, csr.key(), ttl)).collect();
                Contents::Certificates(futures::future::try_join_all(signings).await.map_err(unavailable)?)
            }
        }))
    }

    /// Opens the seal. A token's Secret is made only now, since others can read it.
    pub async fn release(&self, sealed: Unreleased<'_>, claim: Claim, ledger: &Ledger) -> Result<Credentials, Refusal> {
        if !claim.covers(&sealed.issuance()) {
            let cause =
                "the stored record lacks these credentials; check the NodeJoin definition and admission webhooks";
            return Err(Refusal::outage(Reason::LedgerUnavailable, cause));
        }
        if let (Some(id), Some((secrets, _))) = (claim.replaced_token(), &self.tokens)
            && let Err(error) = secrets.remove(id).await
        {
            tracing::warn!(%error, "a replaced token's Secret is left for the sweep; its requests are denied already");
        }
        let name = claim.name().clone();
        let signed = match sealed.0 {
            Contents::Certificates(signed) => signed,
            Contents::Order(order) => {
                let signed = order.place().await.map_err(unavailable)?;
                ledger.add_certificates(&claim, &entries(&signed)).await?;
                signed
            }
            Contents::Token(token) => {
                return Ok(Credentials(Released {
                    name,
                    expires_at: token.entry().expires_at,
                    identifiers: vec![token.entry().id.clone()],
                    client_certificate: None,
                    serving_certificate: None,
                    token: Some(self.publish(&token, &claim, ledger).await?),
                }));
            }
        };
        let mut chains = signed.iter().map(|signed| pki::to_pem(&signed.chain));
        Ok(Credentials(Released {
            name,
            expires_at: signed.iter().map(|signed| signed.entry.expires_at).min().unwrap_or_default(),
            identifiers: signed.iter().map(|signed| signed.entry.serial.clone()).collect(),
            client_certificate: chains.next(),
            serving_certificate: chains.next(),
            token: None,
        }))
    }

    async fn publish(&self, token: &NewToken, claim: &Claim, ledger: &Ledger) -> Result<Secret, Refusal> {
        let created = self.tokens()?.0.create(token, claim).await;
        if created.as_ref().is_err_and(CallError::is_conflict) {
            // The ID is someone else's. Left on record, it would have the sweep delete their Secret.
            ledger.amend(claim.name(), |record| record.forget_token(&token.entry().id)).await?;
        }
        created.map_err(unavailable)
    }

    fn tokens(&self) -> Result<&(TokenSecrets, Guard), Refusal> {
        self.tokens.as_ref().ok_or_else(|| unavailable("a standalone server has no tokens"))
    }
}

/// Takes up to a tenth off, by name, so that nodes that joined together do not all expire together.
fn spread(ttl: Duration, name: &NodeName) -> Duration {
    let digest = sha256(name.as_str().as_bytes());
    let share = digest.as_ref().first_chunk().map_or(0, |bytes| u16::from_be_bytes(*bytes));
    ttl.mul_f64(1.0 - f64::from(share) / f64::from(u16::MAX) / 10.0)
}

fn unavailable(cause: impl std::fmt::Display) -> Refusal {
    Refusal::outage(Reason::SignerUnavailable, cause)
}
