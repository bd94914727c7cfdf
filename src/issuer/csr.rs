//! A certificate signing request, from which we take a public key and nothing else.

use std::collections::BTreeSet;

use rcgen::SubjectPublicKeyInfo;
use x509_parser::certification_request::X509CertificationRequest;
use x509_parser::oid_registry::{
    OID_EC_P256, OID_NIST_EC_P384, OID_PKCS1_RSASSAPSS, OID_PKCS1_SHA256WITHRSA, OID_PKCS1_SHA384WITHRSA,
    OID_PKCS1_SHA512WITHRSA, OID_SIG_ECDSA_WITH_SHA256, OID_SIG_ECDSA_WITH_SHA384, OID_SIG_ED25519,
};
use x509_parser::prelude::{FromDer, ParsedCriAttribute, ParsedExtension};
use x509_parser::public_key::PublicKey;

use crate::machine::HostName;
use crate::pki::{self, sha256_hex};

const LARGEST: usize = 16 << 10;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum CsrError {
    #[error("it is longer than 16 KiB")]
    TooLong,
    #[error("it is not one PEM certificate request")]
    Malformed,
    #[error("its key must be ECDSA P-256 or P-384, Ed25519, or RSA of 2048 to 4096 bits")]
    Key,
    #[error("it must be signed with SHA-256 or SHA-384 (or, for RSA, SHA-512)")]
    Digest,
    #[error("its signature does not match its key")]
    Signature,
}

/// A request whose sender has shown that it holds the key.
pub struct Csr {
    key: SubjectPublicKeyInfo,
    key_sha256: String,
    node: Option<String>,
    /// The SANs that it asks for, or `None` if it asks for any other extension or kind of name.
    hosts: Option<BTreeSet<HostName>>,
    pem: String,
}

impl Csr {
    pub fn parse(text: &[u8]) -> Result<Self, CsrError> {
        if text.len() > LARGEST {
            return Err(CsrError::TooLong);
        }
        let blocks = pem::parse_many(text).map_err(|_| CsrError::Malformed)?;
        let der = match blocks.as_slice() {
            [block] if block.tag().ends_with("CERTIFICATE REQUEST") => block.contents(),
            _ => return Err(CsrError::Malformed),
        };
        let Ok(([], request)) = X509CertificationRequest::from_der(der) else { return Err(CsrError::Malformed) };
        let info = &request.certification_request_info;
        check_algorithms(&request)?;
        request.verify_signature().map_err(|_| CsrError::Signature)?;
        Ok(Self {
            key: SubjectPublicKeyInfo::from_der(info.subject_pki.raw).map_err(|_| CsrError::Key)?,
            key_sha256: sha256_hex(info.subject_pki.raw),
            node: pki::node_of(&info.subject).map(str::to_owned),
            hosts: hosts(&request),
            pem: pki::pem_block("CERTIFICATE REQUEST", der),
        })
    }

    pub fn key(&self) -> &SubjectPublicKeyInfo {
        &self.key
    }

    pub fn key_sha256(&self) -> &str {
        &self.key_sha256
    }

    /// The node whose client certificate this asks for, if it asks for that and nothing more.
    pub fn kubelet_client(&self) -> Option<&str> {
        self.node.as_deref().filter(|_| self.hosts.as_ref().is_some_and(BTreeSet::is_empty))
    }

    /// The SANs, if it asks for this node's serving certificate and nothing more.
    pub fn kubelet_serving(&self, node: &str) -> Option<&BTreeSet<HostName>> {
        self.hosts.as_ref().filter(|hosts| self.node.as_deref() == Some(node) && !hosts.is_empty())
    }

    /// The bytes that we checked, with nothing around them that another parser could read instead.
    pub fn pem(&self) -> &str {
        &self.pem
    }
}

fn hosts(request: &X509CertificationRequest<'_>) -> Option<BTreeSet<HostName>> {
    let extensions = match request.certification_request_info.attributes() {
        [] => return Some(BTreeSet::new()),
        [attribute] => attribute.parsed_attribute(),
        _ => return None,
    };
    let ParsedCriAttribute::ExtensionRequest(extensions) = extensions else { return None };
    let [extension] = extensions.extensions.as_slice() else { return None };
    let ParsedExtension::SubjectAlternativeName(names) = extension.parsed_extension() else { return None };
    names.general_names.iter().map(HostName::of).collect()
}

/// Checks against our own list, because x509-parser also accepts SHA-1 and RSA-1024. This runs before the signature
/// check, which costs more.
fn check_algorithms(request: &X509CertificationRequest<'_>) -> Result<(), CsrError> {
    let key = &request.certification_request_info.subject_pki;
    let curve = key.algorithm.parameters.as_ref().and_then(|parameters| parameters.as_oid().ok());
    let signatures = match key.parsed() {
        Ok(PublicKey::RSA(rsa)) if (2048..=4096).contains(&bits(rsa.modulus)) => {
            vec![OID_PKCS1_SHA256WITHRSA, OID_PKCS1_SHA384WITHRSA, OID_PKCS1_SHA512WITHRSA, OID_PKCS1_RSASSAPSS]
        }
        Ok(PublicKey::EC(_)) if curve.is_some_and(|curve| curve == OID_EC_P256 || curve == OID_NIST_EC_P384) => {
            vec![OID_SIG_ECDSA_WITH_SHA256, OID_SIG_ECDSA_WITH_SHA384]
        }
        _ if key.algorithm.algorithm == OID_SIG_ED25519 => vec![OID_SIG_ED25519],
        _ => return Err(CsrError::Key),
    };
    if signatures.contains(&request.signature_algorithm.algorithm) { Ok(()) } else { Err(CsrError::Digest) }
}

fn bits(integer: &[u8]) -> usize {
    let mut bytes = integer.iter().skip_while(|byte| **byte == 0);
    bytes.next().map_or(0, |first| 8 - first.leading_zeros() as usize + 8 * bytes.count())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed, TestRunner};

    use super::*;
    use crate::client::keys;

    #[test]
    fn no_damage_panics_or_yields_another_key() {
        let text = keys::csr(&pki::new_key().unwrap(), None, &["a.example".into()]).unwrap();
        let sound = Csr::parse(text.as_bytes()).unwrap();
        let der = pem::parse(&text).unwrap().into_contents();
        let damage = (prop::collection::vec((0..der.len(), any::<u8>()), 1..4), 0..4 * der.len());
        let config =
            Config { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
        let outcome = TestRunner::new(config).run(&damage, |(changes, length)| {
            let mut damaged = der.clone();
            changes.into_iter().for_each(|(at, byte)| damaged[at] = byte);
            damaged.truncate(length);
            if let Ok(csr) = Csr::parse(pki::pem_block("CERTIFICATE REQUEST", &damaged).as_bytes()) {
                prop_assert_eq!(csr.key_sha256(), sound.key_sha256());
            }
            Ok(())
        });
        outcome.unwrap();
    }
}
