//! Finds a TPM's endorsement key and its certificate, as the TCG's EK Credential Profile lays them out.

use std::mem::discriminant;

use anyhow::{Context, Result, bail};
use x509_parser::prelude::{FromDer, X509Certificate};

use super::device::{CommandError, KeyHandle, Tpm};
use super::public::{ADMIN_WITH_POLICY, Curve, DECRYPT, Hash, Key, Public, TPM_ONLY, USER_WITH_AUTH};
use crate::pki::{self, Certificate};

const LOW_RANGE_POLICY: &str = "837197674484b3f81a90cc8d46a5d724fd52d76e06520b64f2a1da1b331469aa";
const HIGH_RANGE_SHA256_POLICY: &str = "ca3d0a99a2b93906f7a3342414efcfb3a385d44cd1fd459089d19b5071c0b7a0";
const HIGH_RANGE_SHA384_POLICY: &str =
    "b26e7d28d11a50bc53d882bcf5fd3a1a074148bb35d3b4e4cb1c0ad9bde419cacb47ba09699646150f9fc000f3f80e12";

const HIGH_RANGE: u32 = 0x01c0_0012;

/// Where a TPM may keep the CAs above its certificate, as Intel's do.
const CHAIN_INDEXES: std::ops::RangeInclusive<u32> = 0x01c0_0100..=0x01c0_0107;

/// The kinds of key, in the order in which they are preferred. A TPM has several, and must always show the same one.
const KINDS: [Kind; 7] = [
    Kind { index: 0x01c0_0002, algorithm: Algorithm::Rsa(2048), hash: Hash::Sha256 },
    Kind { index: 0x01c0_000a, algorithm: Algorithm::Ecc(Curve::P256), hash: Hash::Sha256 },
    Kind { index: 0x01c0_0012, algorithm: Algorithm::Rsa(2048), hash: Hash::Sha256 },
    Kind { index: 0x01c0_0014, algorithm: Algorithm::Ecc(Curve::P256), hash: Hash::Sha256 },
    Kind { index: 0x01c0_0016, algorithm: Algorithm::Ecc(Curve::P384), hash: Hash::Sha384 },
    Kind { index: 0x01c0_001c, algorithm: Algorithm::Rsa(3072), hash: Hash::Sha384 },
    Kind { index: 0x01c0_001e, algorithm: Algorithm::Rsa(4096), hash: Hash::Sha384 },
];

#[derive(Clone, Copy)]
struct Kind {
    /// The NV index of its certificate.
    index: u32,
    algorithm: Algorithm,
    hash: Hash,
}

#[derive(Clone, Copy)]
enum Algorithm {
    Rsa(u16),
    Ecc(Curve),
}

/// Where a key comes from, so that it can be loaded again.
#[derive(Clone)]
pub enum Source {
    Persistent(u32),
    Template(Public),
}

pub struct Endorsement {
    pub source: Source,
    pub public: Public,
    /// The key's certificate and any CAs above it. It is empty if there is none.
    pub certificates: Vec<Certificate>,
}

impl Endorsement {
    /// Finds the key that `given` certifies; or else the first that has a certificate in the TPM; or else RSA 2048.
    pub fn find(tpm: &mut Tpm, given: Option<Vec<Certificate>>) -> Result<Self> {
        if let Some(certificates) = given {
            let found = Self::certified_by(tpm, &KINDS, &certificates)?;
            return found.context("--tpm-certificate is not for any of this TPM's endorsement keys");
        }
        for kind in KINDS {
            let mut certificates = stored_certificates(&tpm.read_index(kind.index)?.unwrap_or_default());
            if certificates.is_empty() {
                continue;
            }
            let chain: Result<Vec<_>> = CHAIN_INDEXES.map(|index| tpm.read_index(index)).collect();
            certificates.extend(stored_certificates(&chain?.into_iter().flatten().flatten().collect::<Vec<u8>>()));
            // A certificate is left over, and fits no key, if the endorsement seed has been changed.
            if let Some(found) = Self::certified_by(tpm, &[kind], &certificates)? {
                return Ok(found);
            }
        }
        let [usual, ..] = KINDS;
        let Some((source, public)) = usual.first(tpm, |_| true)? else { bail!("the TPM has no endorsement key") };
        Ok(Self { source, public, certificates: Vec::new() })
    }

    fn certified_by(tpm: &mut Tpm, kinds: &[Kind], certificates: &[Certificate]) -> Result<Option<Self>> {
        let leaf = pki::parse(certificates.first().context("there is no certificate")?)?;
        let bits = leaf.public_key().parsed().map_or(0, |key| key.key_size());
        // Some makers encode a key so that its size cannot be told, and then every kind is tried.
        let is_size_known = KINDS.iter().any(|kind| kind.bits() == bits);
        for kind in kinds.iter().filter(|kind| kind.bits() == bits || !is_size_known) {
            if let Some((source, public)) =
                kind.first(tpm, |public| public.to_der().is_ok_and(|der| pki::is_for_key(&leaf, &der)))?
            {
                return Ok(Some(Self { source, public, certificates: certificates.to_vec() }));
            }
        }
        Ok(None)
    }
}

impl Source {
    pub fn load(&self, tpm: &mut Tpm) -> Result<Option<KeyHandle>> {
        match self {
            Self::Persistent(handle) => tpm.persistent(*handle),
            Self::Template(template) => tpm.derive(template).map(Some),
        }
    }
}

impl Kind {
    fn bits(self) -> usize {
        match self.algorithm {
            Algorithm::Rsa(bits) => bits.into(),
            Algorithm::Ecc(curve) => 8 * curve.width(),
        }
    }

    /// The first key of this kind that is `wanted`. A persistent one comes first, because deriving a key can be slow.
    fn first(self, tpm: &mut Tpm, wanted: impl Fn(&Public) -> bool) -> Result<Option<(Source, Public)>> {
        let standard = self.template(&[], true)?;
        let handles = [0x8101_0001, 0x8101_0002, 0x8101_0000 | (self.index & 0xff)];
        for source in
            handles.map(Source::Persistent).into_iter().chain(self.templates(tpm)?.into_iter().map(Source::Template))
        {
            let public = match source.load(tpm) {
                Err(error) if error.downcast_ref().is_some_and(CommandError::is_bad_parameter) => None,
                loaded => loaded?.map(|loaded| loaded.public),
            };
            tpm.flush();
            // Other software may have put a key of its own at one of these handles.
            let is_of_kind = |public: &Public| {
                matches!(source, Source::Template(_))
                    || (discriminant(&public.key) == discriminant(&standard.key)
                        && *public == Public { key: public.key.clone(), ..standard.clone() })
            };
            if let Some(public) = public.filter(|public| is_of_kind(public) && wanted(public)) {
                return Ok(Some((source, public)));
            }
        }
        Ok(None)
    }

    /// The template that the maker has stored, if any, and the standard ones. Tools disagree on whether a high-range
    /// template's `unique` is empty or zeros, so both are tried.
    fn templates(self, tpm: &mut Tpm) -> Result<Vec<Public>> {
        let is_high = self.index >= HIGH_RANGE;
        let stored = tpm.read_index(self.index + if is_high { 1 } else { 2 })?;
        let mut all = Vec::from_iter(stored.and_then(|bytes| Public::parse(&bytes).ok()));
        if is_high {
            all.extend([self.template(&[], false)?, self.template(&[], true)?]);
        } else {
            all.push(self.template(&tpm.read_index(self.index + 1)?.unwrap_or_default(), true)?);
        }
        Ok(all)
    }

    /// `nonce` starts the `unique` field, which is padded with zeros to the size of the key if `is_padded`.
    fn template(self, nonce: &[u8], is_padded: bool) -> Result<Public> {
        let unique = |start: &[u8]| {
            let mut unique = start.to_vec();
            unique.resize(if is_padded { self.bits() / 8 } else { 0 }, 0);
            unique
        };
        let (policy, aes_bits, user) = match (self.index >= HIGH_RANGE, self.hash) {
            (false, _) => (LOW_RANGE_POLICY, 128, 0),
            (true, Hash::Sha256) => (HIGH_RANGE_SHA256_POLICY, 128, USER_WITH_AUTH),
            (true, Hash::Sha384) => (HIGH_RANGE_SHA384_POLICY, 256, USER_WITH_AUTH),
        };
        Ok(Public {
            name_hash: self.hash,
            attributes: TPM_ONLY | ADMIN_WITH_POLICY | DECRYPT | user,
            policy: hex::decode(policy)?,
            aes_bits: Some(aes_bits),
            scheme: None,
            key: match self.algorithm {
                Algorithm::Rsa(bits) => Key::Rsa { bits, exponent: 0, modulus: unique(nonce) },
                Algorithm::Ecc(curve) => Key::Ecc { curve, x: unique(nonce), y: unique(&[]) },
            },
        })
    }
}

/// The certificates in an NV index. Makers pad them, and some put TPM 1.2's header of seven bytes before them.
pub fn stored_certificates(contents: &[u8]) -> Vec<Certificate> {
    let mut rest = contents.strip_prefix(&[0x10, 0x01]).and_then(|header| header.get(5..)).unwrap_or(contents);
    let mut certificates = Vec::new();
    while let Ok((after, certificate)) = X509Certificate::from_der(rest) {
        certificates.push(certificate.as_raw().to_vec().into());
        rest = after;
    }
    certificates
}

#[cfg(test)]
mod tests {
    mod recorded {
        use super::super::*;

        fn read(name: &str) -> Vec<u8> {
            std::fs::read(format!("{}/{name}", std::env::var("TPM_TEST_DATA").unwrap())).unwrap()
        }

        #[test]
        #[ignore = "needs TPM_TEST_DATA: use tests/run"]
        fn the_usual_template_is_that_of_tpm2_tools() {
            assert_eq!(KINDS[0].template(&[], true).unwrap().to_bytes(), read("ek-template-rsa2048.bin"));
        }

        #[test]
        #[ignore = "needs TPM_TEST_DATA: use tests/run"]
        fn padding_and_a_header_are_cut_off() {
            for (name, length) in [("tpm12-nuvoton-padded", 908), ("tpm12-stmicro-7-byte-header", 1122)] {
                let found = stored_certificates(&read(&format!("ek/{name}.der")));
                assert_eq!(found.iter().map(|der| der.len()).collect::<Vec<_>>(), [length], "{name}");
            }
        }
    }
}
