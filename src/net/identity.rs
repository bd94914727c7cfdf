//! The server's own certificate: from files, or issued and renewed by the signer.

use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::{SignedDuration, Timestamp};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio::sync::watch;

use super::settings::TlsSettings;
use crate::issuer::{Authority, Profile};
use crate::machine::HostName;
use crate::pki;
use crate::settings::Folder;

const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(5);

/// After a larger step back in the clock, the certificate may not be valid yet.
const LARGEST_STEP_BACK: SignedDuration = SignedDuration::from_mins(1);

pub struct Identity {
    /// The certificate and its expiry. It is absent only if the signer has been down since the start.
    current: watch::Sender<Option<(Arc<CertifiedKey>, Timestamp)>>,
    /// The certificate from before a reload, which is shown for as long as there is no other.
    earlier: OnceLock<Arc<CertifiedKey>>,
    names: Vec<String>,
    renewal: Option<Renewal>,
}

struct Renewal {
    authority: Arc<Authority>,
    hosts: Vec<HostName>,
    ttl: Duration,
}

impl Identity {
    pub async fn new(settings: &TlsSettings, authority: Option<&Arc<Authority>>, folder: &Folder) -> Result<Self> {
        if let Some((cert_file, key_file)) = settings.cert_file.as_ref().zip(settings.key_file.as_ref()) {
            return Self::from_files(&cert_file.at(folder), &key_file.at(folder));
        }
        if settings.is_self_signed() {
            return Ok(Self::for_loopback("node-authorizer")?.0);
        }
        let authority = authority.context("names: the signer cannot issue this certificate")?;
        let ttl = settings.certificate_ttl.map_or(Duration::from_hours(720), |ttl| ttl.0);
        let renewal = Renewal { authority: Arc::clone(authority), hosts: settings.names.to_vec(), ttl };
        let names = settings.names.iter().map(ToString::to_string).collect();
        Ok(Self {
            current: watch::Sender::new(renewal.issue().await),
            earlier: OnceLock::new(),
            names,
            renewal: Some(renewal),
        })
    }

    pub fn from_files(cert_file: &Path, key_file: &Path) -> Result<Self> {
        let pair = pki::read_identity(cert_file, key_file)?;
        let leaf = pki::parse(pair.end_entity_cert()?)?;
        if leaf.is_ca() {
            tracing::warn!(
                "tls.certFile is marked as a CA (CA:TRUE), so node-join will refuse it; issue it again with \
                     `-addext basicConstraints=CA:FALSE`"
            );
        }
        let names = pki::alternative_names(&leaf)?;
        let expiry = pki::validity(&leaf).1;
        Ok(Self {
            current: watch::Sender::new(Some((Arc::new(pair), expiry))),
            earlier: OnceLock::new(),
            names,
            renewal: None,
        })
    }

    /// A new key, and a certificate for 127.0.0.1 that it has signed itself. It never expires, since the key ends with the
    /// process. `replica` is the subject's organization.
    pub fn for_loopback(replica: &str) -> Result<(Self, pki::Certificate)> {
        let key = pki::new_key()?;
        let mut params = rcgen::CertificateParams::new(["127.0.0.1".to_owned()])?;
        params.distinguished_name = pki::subject_for(None, "node-authorizer");
        params.distinguished_name.push(rcgen::DnType::OrganizationName, replica);
        let certificate = params.self_signed(&key)?.der().clone();
        let pair = Arc::new(CertifiedKey::from_der(vec![certificate.clone()], key.into(), &pki::provider())?);
        let current = watch::Sender::new(Some((pair, Timestamp::MAX)));
        Ok((Self { current, earlier: OnceLock::new(), names: Vec::new(), renewal: None }, certificate))
    }

    /// The certificate's SANs.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// Shows the other's certificate until the signer has issued one, so that an outage of the signer ends no handshake.
    pub fn fall_back_on(&self, other: &Self) {
        other.pair().into_iter().for_each(|pair| _ = self.earlier.set(pair));
    }

    fn pair(&self) -> Option<Arc<CertifiedKey>> {
        self.current.borrow().as_ref().map(|(pair, _)| pair).or(self.earlier.get()).cloned()
    }

    pub fn chain(&self) -> Vec<pki::Certificate> {
        self.pair().map(|pair| pair.cert.clone()).unwrap_or_default()
    }

    pub fn expires_at(&self) -> Option<Timestamp> {
        self.current.borrow().as_ref().map(|(_, expiry)| *expiry).filter(|expiry| *expiry != Timestamp::MAX)
    }

    /// Renews when half of the remaining life has passed, and keeps the old certificate until that works.
    pub async fn keep_fresh(&self) {
        let Some(renewal) = &self.renewal else { return std::future::pending().await };
        loop {
            let since = Timestamp::now();
            let half = self.expires_at().unwrap_or_default().duration_since(since) / 2;
            // This follows the wall clock, so that the certificate is also replaced when the clock is stepped.
            loop {
                tokio::time::sleep(Duration::from_secs(1)).await;
                if !(-LARGEST_STEP_BACK..half).contains(&Timestamp::now().duration_since(since)) {
                    break;
                }
            }
            loop {
                if let Some(fresh) = renewal.issue().await {
                    self.current.send_replace(Some(fresh));
                    break;
                }
                tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            }
        }
    }
}

impl Renewal {
    /// The key is new each time, and is never written anywhere.
    async fn issue(&self) -> Option<(Arc<CertifiedKey>, Timestamp)> {
        let issue = async || -> Result<_> {
            let key = pki::new_key()?;
            #[expect(clippy::disallowed_methods, reason = "the server's own certificate is no node's credential")]
            let signed = self.authority.sign_without_claim(&Profile::Server(&self.hosts), &key, self.ttl).await?;
            tracing::info!(serial = signed.entry.serial, expiresAt = %signed.entry.expires_at, "issued the server's certificate");
            Ok((Arc::new(CertifiedKey::from_der(signed.chain, key.into(), &pki::provider())?), signed.entry.expires_at))
        };
        issue()
            .await
            .inspect_err(|error| tracing::warn!(cause = format!("{error:#}"), "cannot issue the server's certificate"))
            .ok()
    }
}

impl ResolvesServerCert for Identity {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.pair()
    }
}

impl std::fmt::Debug for Identity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Identity").field("names", &self.names).finish_non_exhaustive()
    }
}
