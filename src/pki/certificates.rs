//! Looks into certificates, and checks their chains.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use jiff::Timestamp;
use rustls::RootCertStore;
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use x509_parser::prelude::{FromDer, SubjectPublicKeyInfo, X509Certificate, X509Name, X509Version};

use super::signatures::{key_problem, provider, signature_problem};
use crate::text::{printable, without_type_names};

pub type Certificate = CertificateDer<'static>;

/// Generates a P-256 key, as a kubelet does. rcgen's default is P-384, which costs several times as much.
pub fn new_key() -> Result<rcgen::KeyPair> {
    rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).context("cannot make a key")
}

pub fn parse(der: &[u8]) -> Result<X509Certificate<'_>> {
    match X509Certificate::from_der(der) {
        Ok(([], certificate)) => Ok(certificate),
        _ => bail!("a certificate is not valid X.509"),
    }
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

/// Whether the certificate is for this SubjectPublicKeyInfo. Only the keys' own bits are compared, since TPM makers have
/// several identifiers for RSA.
pub fn is_for_key(certificate: &X509Certificate<'_>, key: &[u8]) -> bool {
    SubjectPublicKeyInfo::from_der(key)
        .is_ok_and(|(_, key)| key.subject_public_key == certificate.public_key().subject_public_key)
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
pub fn alternative_names(certificate: &X509Certificate<'_>) -> Result<Vec<String>> {
    let extension = certificate.subject_alternative_name()?;
    Ok(extension.iter().flat_map(|extension| &extension.value.general_names).filter_map(host_of).collect())
}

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
pub struct ClientTrust {
    verifier: Arc<dyn ClientCertVerifier>,
    authorities: Vec<Certificate>,
}

impl ClientTrust {
    pub fn new(authorities: &[Certificate]) -> Result<Self> {
        let verifier = WebPkiClientVerifier::builder_with_provider(roots(authorities)?, provider()).build()?;
        Ok(Self { verifier, authorities: authorities.to_vec() })
    }

    /// Checks that `chain`, leaf first, leads to one of the CAs and is good for client authentication.
    pub fn verify(&self, chain: &[Certificate], at: Timestamp) -> Result<(), ChainError> {
        use rustls::CertificateError::{BadSignature, NotValidYet, NotValidYetContext, UnknownIssuer};
        let verified = (chain.split_first().ok_or(rustls::Error::NoCertificatesPresented))
            .and_then(|(leaf, intermediates)| self.verifier.verify_client_cert(leaf, intermediates, unix_time(at)));
        verified.map(drop).map_err(|error| ChainError {
            why: explain_chain_error(chain, &self.authorities, &error),
            is_from_another_ca: matches!(error, rustls::Error::InvalidCertificate(UnknownIssuer | BadSignature)),
            is_not_valid_yet: matches!(
                error,
                rustls::Error::InvalidCertificate(NotValidYet | NotValidYetContext { .. })
            ),
        })
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the certificate {why}")]
pub struct ChainError {
    /// The end of a sentence about the certificate.
    pub why: String,
    #[cfg_attr(not(feature = "server"), allow(dead_code))]
    pub is_not_valid_yet: bool,
    #[cfg_attr(not(feature = "server"), allow(dead_code))]
    pub is_from_another_ca: bool,
}

/// Checks that `chain`, leaf first, leads to one of `authorities` and is good for a TLS server.
pub fn verify_server(chain: &[Certificate], authorities: &[Certificate], at: Timestamp) -> Result<()> {
    let (leaf, intermediates) = chain.split_first().context("there is no certificate")?;
    let algorithms = provider().signature_verification_algorithms.all;
    let roots = roots(authorities)?;
    ParsedCertificate::try_from(leaf)
        .and_then(|leaf| {
            verify_server_cert_signed_by_trust_anchor(&leaf, &roots, intermediates, unix_time(at), algorithms)
        })
        .map_err(|error| anyhow!("the certificate {}", explain_chain_error(chain, authorities, &error)))
}

/// Says why a chain was not trusted, as the end of a sentence about its first certificate.
pub fn explain_chain_error(chain: &[Certificate], authorities: &[Certificate], error: &rustls::Error) -> String {
    use rustls::CertificateError as Error;
    let leaf = chain.first().and_then(|leaf| parse(leaf).ok());
    let (Some(leaf), rustls::Error::InvalidCertificate(error)) = (leaf, error) else {
        return "is not trusted".to_owned();
    };
    let (from, until) = validity(&leaf);
    let now = Timestamp::now();
    let issuer = printable(&leaf.issuer().to_string());
    match error {
        _ if now < from => format!("is valid from {from}, but this machine's clock says {now:.0}"),
        _ if until < now => format!("is valid until {until}, but this machine's clock says {now:.0}"),
        _ if leaf.is_ca() => {
            "is marked as a CA (CA:TRUE), which is what `openssl req -x509` does by default; issue it \
                              again with `-addext basicConstraints=CA:FALSE`, and put it before any CA in its file"
                .to_owned()
        }
        _ if leaf.version() != X509Version::V3 => "is not X.509 version 3; issue it with an extension".to_owned(),
        Error::UnknownIssuer => format!("was issued by \"{issuer}\", which is not trusted or was not sent with it"),
        Error::BadSignature
        | Error::UnsupportedSignatureAlgorithmContext { .. }
        | Error::UnsupportedSignatureAlgorithmForPublicKeyContext { .. } => match algorithm_problem(chain, authorities)
        {
            Some(problem) => format!("cannot be verified, because {problem}"),
            None => format!("was issued by another CA than the trusted one, although both are \"{issuer}\""),
        },
        Error::InvalidPurpose | Error::InvalidPurposeContext { .. } => {
            "has an extended key usage that does not allow this use (clientAuth or serverAuth)".to_owned()
        }
        Error::NotValidForName | Error::NotValidForNameContext { .. } => {
            match alternative_names(&leaf).unwrap_or_default() {
                names if names.is_empty() => "has no subjectAltName, and a common name alone does not count".to_owned(),
                names => format!("is not for that name, but for {}", printable(&names.join(", "))),
            }
        }
        Error::Expired | Error::ExpiredContext { .. } | Error::NotValidYet | Error::NotValidYetContext { .. } => {
            format!("has a CA in its chain that is not valid now, when this machine's clock says {now:.0}")
        }
        other => {
            let rule = without_type_names(&rustls::Error::from(other.clone()).to_string());
            format!("breaks a rule of X.509 ({rule}); `openssl verify -x509_strict` can say more")
        }
    }
}

/// The first signature in the chain, or key of one of its issuers, that is of a kind which is not accepted.
fn algorithm_problem(chain: &[Certificate], authorities: &[Certificate]) -> Option<String> {
    let all: Vec<_> = chain.iter().chain(authorities).filter_map(|der| parse(der).ok()).collect();
    // A root's signature on itself is never checked.
    let mut signed = all.iter().take(chain.len()).filter(|it| it.subject() != it.issuer() || !it.is_ca());
    signed.find_map(|child| {
        let mut issuers = all.iter().filter(|ca| ca.subject() == child.issuer());
        signature_problem(child).or_else(|| issuers.find_map(key_problem))
    })
}

fn unix_time(at: Timestamp) -> UnixTime {
    UnixTime::since_unix_epoch(Duration::from_secs(u64::try_from(at.as_second()).unwrap_or(0)))
}
