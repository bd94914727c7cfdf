//! A certificate that is complete but for its signature, so that any key can sign it, even a remote one.
//!
//! rcgen builds the fields. The issuer's name is then copied from the CA byte for byte, because rcgen cannot write a
//! name that repeats an attribute, as `DC=com, DC=example` does.

use anyhow::{Context, Result, bail};
use rcgen::{
    CertificateParams, Issuer, KeyIdMethod, PublicKeyData, SignatureAlgorithm, SigningKey, SubjectPublicKeyInfo,
};
use x509_parser::asn1_rs::{Any, FromDer};
use x509_parser::extensions::ParsedExtension;

use crate::pki::{self, Certificate};
use crate::signers::CaKey;

const SEQUENCE: u8 = 0x30;
const BIT_STRING: u8 = 0x03;

pub struct Draft {
    /// The TBSCertificate of RFC 5280.
    message: Vec<u8>,
    algorithm: Vec<u8>,
}

impl Draft {
    pub fn new(
        mut params: CertificateParams,
        key: &SubjectPublicKeyInfo,
        ca: &Certificate,
        ca_key: &dyn CaKey,
    ) -> Result<Self> {
        let ca = pki::parse(ca)?;
        let key_id = ca.iter_extensions().find_map(|extension| match extension.parsed_extension() {
            ParsedExtension::SubjectKeyIdentifier(id) => Some(id.0.to_vec()),
            _ => None,
        });
        params.use_authority_key_identifier_extension = key_id.is_some();
        let mut issuer = CertificateParams::default();
        issuer.key_identifier_method = KeyIdMethod::PreSpecified(key_id.unwrap_or_default());
        let unsigned = params.signed_by(key, &Issuer::new(issuer, NoSignature(ca_key)))?;

        let fields = elements(elements(unsigned.der())?.first().context("the certificate is empty")?)?;
        let [version, serial, algorithm, _issuer, rest @ ..] = fields.as_slice() else {
            bail!("the certificate is cut short")
        };
        let message = der(SEQUENCE, &[version, serial, algorithm, ca.subject().as_raw(), &rest.concat()]);
        Ok(Self { message, algorithm: algorithm.to_vec() })
    }

    /// The bytes that the CA must sign.
    pub fn message(&self) -> Vec<u8> {
        self.message.clone()
    }

    pub fn with_signature(self, signature: &[u8]) -> Certificate {
        // The zero is the number of unused bits.
        der(SEQUENCE, &[&self.message, &self.algorithm, &der(BIT_STRING, &[&[0], signature])]).into()
    }
}

/// Tells rcgen the CA's algorithm, and signs nothing.
struct NoSignature<'a>(&'a dyn CaKey);

impl PublicKeyData for NoSignature<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.0.der_bytes()
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        self.0.algorithm()
    }
}

impl SigningKey for NoSignature<'_> {
    fn sign(&self, _: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        Ok(Vec::new())
    }
}

/// The encoding of each element of a DER sequence.
fn elements(sequence: &[u8]) -> Result<Vec<&[u8]>> {
    let mut rest = Any::from_der(sequence)?.1.data;
    let mut all = Vec::new();
    while !rest.is_empty() {
        let (after, _) = Any::from_der(rest)?;
        all.extend(rest.get(..rest.len() - after.len()));
        rest = after;
    }
    Ok(all)
}

/// Encodes a DER value whose contents are these parts.
fn der(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let contents = parts.concat();
    let mut length: Vec<u8> = contents.len().to_be_bytes().into_iter().skip_while(|byte| *byte == 0).collect();
    if !(1..0x80).contains(&contents.len()) {
        // A length of 128 or more starts with the number of its bytes. No value here is empty.
        length.insert(0, 0x80 | length.len() as u8);
    }
    [vec![tag], length, contents].concat()
}
