//! Explains a failed TLS handshake in the admin's terms.

use std::net::{TcpStream, ToSocketAddrs};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{AlertDescription, ClientConfig, ClientConnection, DigitallySignedStruct, Error, SignatureScheme};

use crate::pki::{self, Certificate};
use crate::text::{causes, printable, variant_in_words};
use crate::wire::HttpsUrl;

const TIMEOUT: Duration = Duration::from_secs(2);

/// `trust` says where the trusted CAs came from, such as `--ca-file ca.crt`.
pub fn explain(error: &ureq::Error, url: &HttpsUrl, roots: &[Certificate], trust: &str) -> String {
    let tls = match error {
        ureq::Error::Rustls(error) => Some(error),
        ureq::Error::Io(error) => error.get_ref().and_then(|inner| inner.downcast_ref()),
        _ => None,
    };
    match tls {
        Some(error @ Error::InvalidCertificate(_)) => {
            let why = pki::explain_chain_error(&certificates_of(url).unwrap_or_default(), roots, error);
            format!("its certificate {why} (the trusted CAs are from {trust})")
        }
        Some(Error::AlertReceived(AlertDescription::DecodeError)) => {
            "it could not read the start of our TLS handshake; a balancer in front of it may be adding a PROXY protocol \
             header, which must be turned off"
                .to_owned()
        }
        Some(Error::AlertReceived(AlertDescription::AccessDenied)) => {
            "it refused the TLS handshake, as it does while it has no certificate of its own; its log has the cause".to_owned()
        }
        Some(Error::AlertReceived(AlertDescription::CertificateRequired)) => {
            "it requires a client certificate; give --tls-cert and --tls-key".to_owned()
        }
        Some(Error::AlertReceived(alert)) => format!(
            "it refused the TLS handshake ({}); check that the URL is this server's, and that any balancer passes TCP \
             through",
            variant_in_words(&format!("{alert:?}"))
        ),
        Some(Error::InvalidMessage(_)) => "it does not speak TLS; check the port".to_owned(),
        _ => printable(causes(error).trim_start_matches("io: ")),
    }
}

/// Connects again to see the chain that the server shows, which the HTTP client does not pass on.
fn certificates_of(url: &HttpsUrl) -> Option<Vec<Certificate>> {
    let recorder = Arc::new(ChainRecorder::default());
    let config = ClientConfig::builder_with_provider(pki::provider()).with_safe_default_protocol_versions().ok()?;
    let config = config.dangerous().with_custom_certificate_verifier(Arc::clone(&recorder) as _).with_no_client_auth();
    let mut connection = ClientConnection::new(config.into(), url.host().to_owned().try_into().ok()?).ok()?;
    let mut addresses = (url.host(), url.port()).to_socket_addrs().ok()?;
    let mut socket = addresses.find_map(|address| TcpStream::connect_timeout(&address, TIMEOUT).ok())?;
    socket.set_read_timeout(Some(TIMEOUT)).ok()?;
    let _ = connection.complete_io(&mut socket);
    recorder.0.get().cloned()
}

/// Notes the server's chain, and then fails the handshake.
#[derive(Debug, Default)]
struct ChainRecorder(OnceLock<Vec<Certificate>>);

type SignatureCheck = Result<HandshakeSignatureValid, Error>;

impl ServerCertVerifier for ChainRecorder {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.0.get_or_init(|| [leaf].into_iter().chain(others).map(|der| der.clone().into_owned()).collect());
        Err(rustls::CertificateError::UnknownIssuer.into())
    }

    fn verify_tls12_signature(&self, _: &[u8], _: &CertificateDer<'_>, _: &DigitallySignedStruct) -> SignatureCheck {
        Err(Error::HandshakeNotComplete)
    }

    fn verify_tls13_signature(&self, _: &[u8], _: &CertificateDer<'_>, _: &DigitallySignedStruct) -> SignatureCheck {
        Err(Error::HandshakeNotComplete)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        pki::provider().signature_verification_algorithms.supported_schemes()
    }
}
