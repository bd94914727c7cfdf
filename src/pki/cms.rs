//! As much of CMS SignedData (RFC 5652) as the identity documents of AWS and Azure use.

use std::convert::Infallible;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use bcder::decode::{Constructed, Content, DecodeError, Source};
use bcder::{Mode, Oid, Tag};
use x509_parser::prelude::{FromDer, X509Certificate};

const SIGNED_DATA: Oid<&[u8]> = Oid(&[42, 134, 72, 134, 247, 13, 1, 7, 2]);
const DATA: Oid<&[u8]> = Oid(&[42, 134, 72, 134, 247, 13, 1, 7, 1]);
const MESSAGE_DIGEST: Oid<&[u8]> = Oid(&[42, 134, 72, 134, 247, 13, 1, 9, 4]);
const SHA_1: Oid<&[u8]> = Oid(&[43, 14, 3, 2, 26]);
const SHA_256: Oid<&[u8]> = Oid(&[96, 134, 72, 1, 101, 3, 4, 2, 1]);
/// Azure gives this signature algorithm where the digest algorithm belongs.
const SHA_256_WITH_RSA: Oid<&[u8]> = Oid(&[42, 134, 72, 134, 247, 13, 1, 1, 11]);

/// The tag under which signed attributes are signed (section 5.4).
const SET_OF: u8 = 0x31;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("it is not a CMS signed message with one signer")]
    Malformed,
    #[error("it has the wrong digest")]
    WrongDigest,
    #[error("its signature does not hold")]
    BadSignature,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Digest {
    Sha1,
    Sha256,
}

/// A message whose signature has not been checked.
pub struct UnverifiedMessage {
    content: Vec<u8>,
    /// The certificates that came with it, one after another. They prove nothing by themselves.
    certificates: Vec<u8>,
    signer: Signer,
}

struct Signer {
    /// Its SignerIdentifier, as it was encoded.
    id: Vec<u8>,
    /// `None` for an algorithm that we do not know.
    digest: Option<Digest>,
    /// The signed attributes as they were encoded, including their `[0]` tag.
    attributes: Vec<u8>,
    signature: Vec<u8>,
}

impl UnverifiedMessage {
    pub fn parse(ber: &[u8], digest: Digest) -> Result<Self, Error> {
        let message = Mode::Ber.decode(ber, |outer| {
            outer.take_sequence(|info| {
                SIGNED_DATA.skip_if(info)?;
                info.take_constructed_if(Tag::CTX_0, |explicit| explicit.take_sequence(signed_data))
            })
        });
        let message = message.map_err(|_: DecodeError<Infallible>| Error::Malformed)?;
        if message.signer.digest == Some(digest) { Ok(message) } else { Err(Error::WrongDigest) }
    }

    /// The unverified content. Use it only to choose the key to verify with.
    #[cfg(feature = "aws")]
    pub fn claimed_content(&self) -> &[u8] {
        &self.content
    }

    /// The certificate that the signer names by its issuer and serial, if the message has it.
    pub fn signers_certificate(&self) -> Option<X509Certificate<'_>> {
        let named = Mode::Ber.decode(self.signer.id.as_slice(), |id| {
            id.take_sequence(|id| Ok((id.capture_one()?, id.take_primitive_if(Tag::INTEGER, |it| it.take_all())?)))
        });
        let (issuer, serial) = named.ok()?;
        let mut rest = self.certificates.as_slice();
        loop {
            let (after, certificate) = X509Certificate::from_der(rest).ok()?;
            if certificate.issuer().as_raw() == issuer.as_slice() && certificate.raw_serial() == serial {
                return Some(certificate);
            }
            rest = after;
        }
    }

    /// Returns the content if `has_signed` accepts the message's signature. The caller's key fixes the signature
    /// algorithm, so the message cannot choose it.
    pub fn verify(&self, has_signed: impl Fn(&[u8], &[u8]) -> bool) -> Result<&[u8], Error> {
        let Signer { attributes, signature, .. } = &self.signer;
        let Some((_, attributes)) = attributes.split_first() else {
            return if has_signed(&self.content, signature) { Ok(&self.content) } else { Err(Error::BadSignature) };
        };
        let attributes = [&[SET_OF], attributes].concat();
        if !has_signed(&attributes, signature) {
            return Err(Error::BadSignature);
        }
        let digests = Mode::Ber.decode(attributes.as_slice(), message_digests).map_err(|_| Error::Malformed)?;
        let algorithm = if self.signer.digest == Some(Digest::Sha1) { &SHA1_FOR_LEGACY_USE_ONLY } else { &SHA256 };
        if digests == [digest(algorithm, &self.content).as_ref()] {
            Ok(&self.content)
        } else {
            Err(Error::BadSignature)
        }
    }
}

type DecodeResult<T, S> = Result<T, DecodeError<<S as Source>::Error>>;

fn signed_data<S: Source>(fields: &mut Constructed<'_, S>) -> DecodeResult<UnverifiedMessage, S> {
    let _version = fields.take_u8()?;
    let _digest_algorithms = fields.capture_one()?;
    let content = fields.take_sequence(|encapsulated| {
        DATA.skip_if(encapsulated)?;
        encapsulated.take_constructed_if(Tag::CTX_0, |explicit| explicit.take_value_if(Tag::OCTET_STRING, chunks))
    })?;
    let certificates = fields.take_opt_constructed_if(Tag::CTX_0, |set| set.capture_all())?;
    let _revocation_lists = fields.take_opt_constructed_if(Tag::CTX_1, skip_rest)?;
    let signer = fields.take_set(|signers| signers.take_sequence(signer_info))?;
    Ok(UnverifiedMessage { content, certificates: certificates.map(|all| all.to_vec()).unwrap_or_default(), signer })
}

fn signer_info<S: Source>(fields: &mut Constructed<'_, S>) -> DecodeResult<Signer, S> {
    let _version = fields.take_u8()?;
    let id = fields.capture_one()?.to_vec();
    let digest = fields.take_sequence(|algorithm| {
        let oid = Oid::take_from(algorithm)?;
        algorithm.take_opt_null()?;
        let known = [(SHA_256, Digest::Sha256), (SHA_256_WITH_RSA, Digest::Sha256), (SHA_1, Digest::Sha1)];
        Ok(known.into_iter().find(|(known, _)| oid == *known).map(|(_, digest)| digest))
    })?;
    let attributes = fields.capture(|next| next.take_opt_constructed_if(Tag::CTX_0, skip_rest).map(drop))?;
    let _signature_algorithm = fields.capture_one()?;
    let signature = fields.take_value_if(Tag::OCTET_STRING, chunks)?;
    let _unsigned_attributes = fields.take_opt_constructed_if(Tag::CTX_1, skip_rest)?;
    Ok(Signer { id, digest, attributes: attributes.as_slice().to_vec(), signature })
}

fn message_digests<S: Source>(outer: &mut Constructed<'_, S>) -> DecodeResult<Vec<Vec<u8>>, S> {
    let mut digests = Vec::new();
    let mut attribute = |fields: &mut Constructed<'_, S>| {
        if Oid::take_from(fields)? != MESSAGE_DIGEST {
            return skip_rest(fields);
        }
        digests.push(fields.take_set(|values| values.take_value_if(Tag::OCTET_STRING, chunks))?);
        Ok(())
    };
    outer.take_set(|attributes| {
        while attributes.take_opt_sequence(&mut attribute)?.is_some() {}
        Ok(())
    })?;
    Ok(digests)
}

/// Reads an octet string, whether whole or in chunks. Nested chunks are refused, so input cannot cause recursion.
fn chunks<S: Source>(content: &mut Content<'_, S>) -> DecodeResult<Vec<u8>, S> {
    match content {
        Content::Primitive(whole) => Ok(whole.take_all()?.to_vec()),
        Content::Constructed(parts) => {
            let mut bytes = Vec::new();
            while let Some(chunk) = parts.take_opt_primitive_if(Tag::OCTET_STRING, |chunk| chunk.take_all())? {
                bytes.extend_from_slice(&chunk);
            }
            Ok(bytes)
        }
    }
}

/// Skips the remaining values. bcder's own `skip_all` fails inside a value of indefinite length.
fn skip_rest<S: Source>(values: &mut Constructed<'_, S>) -> DecodeResult<(), S> {
    let skip = |_: Tag, content: &mut Content<'_, S>| match content {
        Content::Primitive(value) => value.skip_all(),
        Content::Constructed(value) => value.skip_all(),
    };
    while values.take_opt_value(skip)?.is_some() {}
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use aws_lc_rs::signature::{RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey};
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed, TestRunner};

    use super::*;

    type Key = Box<dyn Fn(&[u8], &[u8]) -> bool>;

    const CONTENT: &[u8] = b"{\"instanceId\": \"i-0abc\"}";

    /// Messages that openssl signs with each set of flags, and the key that verifies them.
    fn signed<const N: usize>(flags: [&str; N]) -> ([Vec<u8>; N], Key) {
        let folder = tempfile::tempdir().unwrap();
        let openssl = |arguments: &str| {
            let output = Command::new("openssl").args(arguments.split(' ')).current_dir(&folder).output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            output.stdout
        };
        std::fs::write(folder.path().join("content"), CONTENT).unwrap();
        openssl("req -x509 -newkey rsa:2048 -nodes -subj /O=test -keyout key -out cert");
        let sign = "cms -sign -binary -nodetach -in content -signer cert -inkey key -outform DER";
        let key =
            UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, openssl("rsa -in key -RSAPublicKey_out -outform DER"));
        let key: Key = Box::new(move |message, signature| key.verify(message, signature).is_ok());
        (flags.map(|flags| openssl(&format!("{sign} {flags}"))), key)
    }

    #[test]
    fn verifies_each_encoding() {
        let (messages, key) = signed(["-nocerts -stream", "-nocerts", "-stream", "-nocerts -noattr", "-keyid"]);
        for message in messages {
            assert_eq!(UnverifiedMessage::parse(&message, Digest::Sha256).unwrap().verify(&key).unwrap(), CONTENT);
        }
    }

    #[test]
    fn refuses_another_key_even_with_its_certificate_inside() {
        let (messages, _) = signed(["-stream", "-noattr"]);
        let (_, pinned) = signed([]);
        for message in messages {
            assert_eq!(
                UnverifiedMessage::parse(&message, Digest::Sha256).unwrap().verify(&pinned),
                Err(Error::BadSignature)
            );
        }
    }

    #[test]
    fn refuses_sha_1() {
        let ([message], _) = signed(["-md sha1"]);
        assert_eq!(UnverifiedMessage::parse(&message, Digest::Sha256).err(), Some(Error::WrongDigest));
    }

    #[test]
    fn no_damage_panics_or_changes_the_content() {
        let ([message], key) = signed(["-nocerts -stream"]);
        let byte = prop_oneof![any::<u8>(), Just(0), Just(0x80), Just(0x84), Just(0x30), Just(0x24)];
        let damage = (prop::collection::vec((0..message.len(), byte), 1..4), 0..4 * message.len());
        let config =
            Config { cases: 5000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
        let outcome = TestRunner::new(config).run(&damage, |(changes, length)| {
            let mut damaged = message.clone();
            changes.into_iter().for_each(|(at, byte)| damaged[at] = byte);
            damaged.truncate(length);
            if let Ok(message) = UnverifiedMessage::parse(&damaged, Digest::Sha256)
                && let Ok(content) = message.verify(&key)
            {
                prop_assert_eq!(content, CONTENT);
            }
            Ok(())
        });
        outcome.unwrap();
    }
}
