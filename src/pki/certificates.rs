//! Reading and checking certificates and keys.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::Timestamp;
use rustls::RootCertStore;
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use x509_parser::prelude::{FromDer, X509Certificate, X509Name, X509Version};

use crate::files;

pub type Certificate = CertificateDer<'static>;

pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

/// Generates a P-256 key, as a kubelet does. rcgen's default is P-384, which costs several times as much.
pub fn new_key() -> Result<rcgen::KeyPair> {
    rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).context("cannot make a key")
}

/// Every certificate in a PEM text: at least one, and all well formed.
pub fn certificates(text: &str) -> Result<Vec<Certificate>> {
    let found: Vec<Certificate> = CertificateDer::pem_slice_iter(without_bom(text))
        .collect::<Result<_, _>>()
        .map_err(|_| anyhow!("the PEM is cut short or damaged"))?;
    ensure!(!found.is_empty(), "there is no PEM certificate in it");
    for certificate in &found {
        parse(certificate)?;
    }
    Ok(found)
}

pub fn read_certificates(path: &Path) -> Result<Vec<Certificate>> {
    certificates(&files::read_text(path)?).with_context(|| path.display().to_string())
}

/// The first private key in a PEM text: PKCS#1, SEC1 or PKCS#8.
pub fn private_key(text: &str) -> Result<PrivateKeyDer<'static>> {
    if text.contains("ENCRYPTED") {
        bail!("the key is encrypted; decrypt it with `openssl pkey`");
    }
    // Drop the parser's error, because it can quote a line of the key.
    PrivateKeyDer::from_pem_slice(without_bom(text)).map_err(|_| anyhow!("there is no PEM private key in it"))
}

pub fn read_private_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    private_key(&files::read_text(path)?).with_context(|| path.display().to_string())
}

/// A certificate chain and its key, checked to belong together.
pub fn read_identity(cert_file: &Path, key_file: &Path) -> Result<rustls::sign::CertifiedKey> {
    let chain = read_certificates(cert_file)?;
    let is_v3 = |leaf: &Certificate| parse(leaf).is_ok_and(|leaf| leaf.version() == X509Version::V3);
    ensure!(
        chain.first().is_some_and(is_v3),
        "{}: it is not X.509 version 3; issue it with an extension",
        cert_file.display()
    );
    rustls::sign::CertifiedKey::from_der(chain, read_private_key(key_file)?, &provider())
        .with_context(|| format!("{} is not a usable key for {}", key_file.display(), cert_file.display()))
}

pub fn parse(der: &[u8]) -> Result<X509Certificate<'_>> {
    match X509Certificate::from_der(der) {
        Ok(([], certificate)) => Ok(certificate),
        _ => bail!("a certificate is not valid X.509"),
    }
}

pub fn to_pem<'a>(certificates: impl IntoIterator<Item = &'a Certificate>) -> String {
    certificates.into_iter().map(|der| pem_block("CERTIFICATE", der)).collect()
}

pub fn pem_block(label: &str, der: &[u8]) -> String {
    pem::encode_config(&pem::Pem::new(label, der), pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF))
}

/// The certificate that expires last. A CA that was renewed can appear twice, with one key.
#[cfg(feature = "server")]
pub fn last_to_expire<'a>(certificates: impl Iterator<Item = &'a Certificate>) -> Option<&'a Certificate> {
    certificates.max_by_key(|der| parse(der).ok().map(|certificate| validity(&certificate).1))
}

/// The first and last moments at which a certificate is valid.
pub fn validity(certificate: &X509Certificate<'_>) -> (Timestamp, Timestamp) {
    // Only the "never expires" date of RFC 5280, 9999-12-31, lies outside jiff's range.
    let convert = |seconds: i64| Timestamp::from_second(seconds).unwrap_or(Timestamp::MAX);
    (convert(certificate.validity().not_before.timestamp()), convert(certificate.validity().not_after.timestamp()))
}

/// Returns the NAME of a subject that is exactly `O=system:nodes, CN=system:node:NAME`. No other attribute is allowed,
/// so Kubernetes cannot read the subject differently than we do.
pub fn node_of<'a>(subject: &'a X509Name<'_>) -> Option<&'a str> {
    let organization = subject.iter_organization().next()?.as_str().ok()?;
    let exact = subject.iter_attributes().count() == 2 && organization == "system:nodes";
    common_name(subject)?.strip_prefix("system:node:").filter(|_| exact)
}

/// The node that the API server takes a subject for: it reads the last CN and every O, and ignores the rest.
pub fn node_as_authenticated<'a>(subject: &'a X509Name<'_>) -> Option<&'a str> {
    let is_node = subject.iter_organization().any(|group| group.as_str().is_ok_and(|group| group == "system:nodes"));
    subject.iter_common_name().last()?.as_str().ok()?.strip_prefix("system:node:").filter(|_| is_node)
}

/// Builds the subject for `node`. If there is no node, the subject has only the common name `otherwise`.
pub fn subject_for(node: Option<&str>, otherwise: &str) -> rcgen::DistinguishedName {
    let mut subject = rcgen::DistinguishedName::new();
    if node.is_some() {
        subject.push(rcgen::DnType::OrganizationName, "system:nodes");
    }
    subject.push(
        rcgen::DnType::CommonName,
        node.map_or_else(|| otherwise.to_owned(), |node| format!("system:node:{node}")),
    );
    subject
}

/// The common name, if there is just one.
pub fn common_name<'a>(subject: &'a X509Name<'_>) -> Option<&'a str> {
    let mut names = subject.iter_common_name();
    names.next()?.as_str().ok().filter(|_| names.next().is_none())
}

/// The DNS names and addresses among a certificate's SANs.
#[cfg(feature = "server")]
pub fn alternative_names(certificate: &X509Certificate<'_>) -> Result<Vec<String>> {
    let extension = certificate.subject_alternative_name()?;
    Ok(extension.iter().flat_map(|extension| &extension.value.general_names).filter_map(host_of).collect())
}

#[cfg(feature = "server")]
pub fn host_of(name: &x509_parser::extensions::GeneralName<'_>) -> Option<String> {
    use std::net::IpAddr;

    use x509_parser::extensions::GeneralName;
    match *name {
        GeneralName::DNSName(name) => Some(name.to_owned()),
        GeneralName::IPAddress(bytes) => {
            let address =
                <[u8; 4]>::try_from(bytes).map(IpAddr::from).or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from));
            address.ok().map(|address| address.to_string())
        }
        _ => None,
    }
}

fn roots(certificates: &[Certificate]) -> Result<Arc<RootCertStore>> {
    let mut store = RootCertStore::empty();
    for certificate in certificates {
        store.add(certificate.clone()).context("a certificate cannot serve as a CA")?;
    }
    Ok(Arc::new(store))
}

/// A set of CAs that vouch for TLS clients.
pub struct ClientTrust(Arc<dyn ClientCertVerifier>);

impl ClientTrust {
    pub fn new(authorities: &[Certificate]) -> Result<Self> {
        Ok(Self(WebPkiClientVerifier::builder_with_provider(roots(authorities)?, provider()).build()?))
    }

    /// Checks that `chain`, leaf first, leads to one of the CAs and is good for client authentication.
    pub fn verify(&self, chain: &[Certificate], at: Timestamp) -> Result<(), rustls::Error> {
        let (leaf, intermediates) = chain.split_first().ok_or(rustls::Error::NoCertificatesPresented)?;
        self.0.verify_client_cert(leaf, intermediates, unix_time(at)).map(drop)
    }
}

/// Checks that `chain`, leaf first, leads to one of `authorities` and is good for a TLS server.
pub fn verify_server(chain: &[Certificate], authorities: &[Certificate], at: Timestamp) -> Result<()> {
    let (leaf, intermediates) = chain.split_first().context("there is no certificate")?;
    let leaf = ParsedCertificate::try_from(leaf)?;
    let algorithms = provider().signature_verification_algorithms.all;
    Ok(verify_server_cert_signed_by_trust_anchor(
        &leaf,
        &*roots(authorities)?,
        intermediates,
        unix_time(at),
        algorithms,
    )?)
}

#[cfg(feature = "server")]
pub fn is_not_valid_yet(error: &rustls::Error) -> bool {
    use rustls::CertificateError::{NotValidYet, NotValidYetContext};
    matches!(error, rustls::Error::InvalidCertificate(NotValidYet | NotValidYetContext { .. }))
}

/// Whether `child` names `parent` as its issuer, and is signed with `parent`'s key.
#[cfg(feature = "server")]
pub fn has_signed(parent: &X509Certificate<'_>, child: &X509Certificate<'_>) -> bool {
    parent.subject().as_raw() == child.issuer().as_raw() && child.verify_signature(Some(parent.public_key())).is_ok()
}

fn unix_time(at: Timestamp) -> UnixTime {
    UnixTime::since_unix_epoch(Duration::from_secs(u64::try_from(at.as_second()).unwrap_or(0)))
}

fn without_bom(text: &str) -> &[u8] {
    text.trim_start_matches('\u{feff}').as_bytes()
}
