//! TLS for the server. The handshake only collects a client certificate; each route judges it.

use std::sync::Arc;

use anyhow::{Context, Result};
use jiff::Timestamp;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::NoServerSessionStorage;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CipherSuite, DigitallySignedStruct, DistinguishedName, ServerConfig, SignatureScheme};
use tokio_rustls::TlsAcceptor;

use super::identity::Identity;
use super::settings::TlsSettings;
use crate::pki::{self, Certificate, ClientTrust};
use crate::wire::{Reason, Refusal};

pub struct Tls {
    config: Arc<ServerConfig>,
    /// For mutual TLS: the CAs, and the allowed common names if the config has any.
    mutual: Option<(ClientTrust, Option<Vec<String>>)>,
}

impl Tls {
    /// `client_cas` turn on mutual TLS.
    pub fn new(settings: &TlsSettings, identity: Arc<Identity>, client_cas: &[Certificate]) -> Result<Self> {
        let trust =
            (!client_cas.is_empty()).then(|| ClientTrust::new(client_cas)).transpose().context("clientCaFile")?;
        let mutual = trust.map(|trust| (trust, settings.client_common_name.as_deref().map(<[String]>::to_vec)));

        let mut provider = Arc::unwrap_or_clone(pki::provider());
        // Processors do SHA-256 in hardware, and the handshake is most of what a connection costs.
        provider.cipher_suites.sort_by_key(|suite| suite.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
        let verifier = AnyClientCertificate { algorithms: provider.signature_verification_algorithms };
        let mut config = ServerConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(Arc::new(verifier))
            .with_cert_resolver(identity);
        config.ignore_client_order = true;
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        // A node calls once, so resumption saves nothing, and without it every connection proves its key afresh.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Self { config: Arc::new(config), mutual })
    }

    pub fn acceptor(&self) -> TlsAcceptor {
        Arc::clone(&self.config).into()
    }

    /// Checks the client's certificate, if mutual TLS is on.
    pub fn check_client(&self, chain: &[Certificate]) -> Result<(), Refusal> {
        let Some((trust, common_names)) = &self.mutual else { return Ok(()) };
        let untrusted = |why: &str| {
            let detail = format!("This server requires mutual TLS, and {why}. Check --tls-cert and --tls-key.");
            Refusal::new(Reason::UntrustedClient, detail)
        };
        let leaf = chain.first().ok_or_else(|| untrusted("no client certificate was sent"))?;
        let now = Timestamp::now();
        trust.verify(chain, now).map_err(|error| {
            if error.is_not_valid_yet {
                return Refusal::clock_skew("The client certificate is not valid yet", now);
            }
            untrusted(&format!("the client certificate {}", error.why))
        })?;
        let leaf =
            pki::parse(leaf).map_err(|error| untrusted("the client certificate cannot be read").because(error))?;
        let common_name = pki::common_name(leaf.subject());
        match common_names {
            Some(allowed) if !common_name.is_some_and(|name| allowed.iter().any(|allowed| allowed == name)) => {
                Err(untrusted("the client certificate has another common name").because(leaf.subject()))
            }
            _ => Ok(()),
        }
    }
}

/// Takes any certificate whose key the client holds, or none. Each route judges it.
#[derive(Debug)]
struct AnyClientCertificate {
    algorithms: WebPkiSupportedAlgorithms,
}

impl ClientCertVerifier for AnyClientCertificate {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
