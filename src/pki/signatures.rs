//! The one check of a certificate's signature outside a TLS chain. It knows the algorithms that rustls does, and no others.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::SignatureVerificationAlgorithm;
use x509_parser::asn1_rs::{Tag, ToDer};
use x509_parser::objects::{oid_registry, oid2sn};
use x509_parser::oid_registry::OID_KEY_TYPE_EC_PUBLIC_KEY;
use x509_parser::prelude::{AlgorithmIdentifier, X509Certificate};
use x509_parser::public_key::PublicKey;

use crate::text::printable;

/// The least that rustls accepts.
const SHORTEST_RSA_MODULUS: usize = 2048 / 8;

pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

/// Whether `child` names `parent` as its issuer, and is signed with `parent`'s key. Use this to grant something.
#[cfg(feature = "server")]
pub fn has_signed(parent: &X509Certificate<'_>, child: &X509Certificate<'_>) -> bool {
    check_signature(parent, child) == Some(true)
}

/// The same, but also true if the signature cannot be checked. Use this to refuse something.
#[cfg(feature = "server")]
pub fn may_have_signed(parent: &X509Certificate<'_>, child: &X509Certificate<'_>) -> bool {
    check_signature(parent, child) != Some(false)
}

/// `None` means that the signature's algorithm, or the parent's key, is not one that we accept.
#[cfg(feature = "server")]
fn check_signature(parent: &X509Certificate<'_>, child: &X509Certificate<'_>) -> Option<bool> {
    if parent.subject().as_raw() != child.issuer().as_raw() {
        return Some(false);
    }
    if key_problem(parent).is_some() || signature_problem(child).is_some() {
        return None;
    }
    let key = parent.public_key();
    let (key_id, signature_id) = (contents(&key.algorithm), contents(&child.signature_algorithm));
    let mut fitting =
        algorithms().filter(|it| *it.public_key_alg_id() == key_id && *it.signature_alg_id() == signature_id);
    let (message, signature) = (child.tbs_certificate.as_ref(), &child.signature_value.data);
    // If no algorithm fits both, the signature was made by another kind of key.
    Some(fitting.any(|it| it.verify_signature(&key.subject_public_key.data, message, signature).is_ok()))
}

/// Why nothing that this certificate's key has signed can be verified, as a sentence that names the certificate.
pub fn key_problem(certificate: &X509Certificate<'_>) -> Option<String> {
    let key = certificate.public_key();
    let id = contents(&key.algorithm);
    let has_named_parameters = key.algorithm.parameters.as_ref().is_some_and(|it| it.tag() == Tag::Oid);
    let why = match key.parsed() {
        Ok(PublicKey::RSA(rsa)) if rsa.modulus.len() < SHORTEST_RSA_MODULUS => "is RSA of fewer than 2048 bits",
        _ if algorithms().any(|it| *it.public_key_alg_id() == id) => return None,
        _ if key.algorithm.algorithm == OID_KEY_TYPE_EC_PUBLIC_KEY && !has_named_parameters => {
            "has explicit curve parameters; make the certificate again from the output of `openssl ec -param_enc named_curve`"
        }
        _ => "is not RSA, Ed25519, or ECDSA with P-256, P-384 or P-521",
    };
    Some(format!("the key of \"{}\" {why}", printable(&certificate.subject().to_string())))
}

/// Why this certificate's own signature cannot be verified, as a sentence that names the certificate.
pub fn signature_problem(certificate: &X509Certificate<'_>) -> Option<String> {
    let id = contents(&certificate.signature_algorithm);
    if algorithms().any(|it| *it.signature_alg_id() == id) {
        return None;
    }
    let oid = &certificate.signature_algorithm.algorithm;
    let name = oid2sn(oid, oid_registry()).map_or_else(|_| oid.to_id_string(), str::to_owned);
    let subject = printable(&certificate.subject().to_string());
    Some(format!("\"{subject}\" is signed with {name}; sign it with SHA-256, SHA-384 or SHA-512, and not with SHA-1"))
}

fn algorithms() -> impl Iterator<Item = &'static dyn SignatureVerificationAlgorithm> {
    provider().signature_verification_algorithms.all.iter().copied()
}

/// The DER inside the identifier's SEQUENCE, which is the form in which rustls has it.
fn contents(identifier: &AlgorithmIdentifier<'_>) -> Vec<u8> {
    let parameters = identifier.parameters.iter().map(ToDer::to_der_vec);
    [identifier.algorithm.to_der_vec()].into_iter().chain(parameters).flat_map(Result::unwrap_or_default).collect()
}
