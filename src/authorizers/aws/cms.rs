//! As much of CMS SignedData (RFC 5652) as an instance identity document uses.

use std::convert::Infallible;

use bcder::decode::{Constructed, Content, DecodeError, Source};
use bcder::{Mode, Oid, Tag};

use super::certificates::{Form, RegionKey};

const SIGNED_DATA: Oid<&[u8]> = Oid(&[42, 134, 72, 134, 247, 13, 1, 7, 2]);
const DATA: Oid<&[u8]> = Oid(&[42, 134, 72, 134, 247, 13, 1, 7, 1]);
const MESSAGE_DIGEST: Oid<&[u8]> = Oid(&[42, 134, 72, 134, 247, 13, 1, 9, 4]);
const SHA_1: Oid<&[u8]> = Oid(&[43, 14, 3, 2, 26]);
const SHA_256: Oid<&[u8]> = Oid(&[96, 134, 72, 1, 101, 3, 4, 2, 1]);

/// The tag under which signed attributes are signed (section 5.4).
const SET_OF: u8 = 0x31;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("it is not a CMS signed message with one signer")]
    Malformed,
    #[error("it has the wrong digest (send rsa2048, not pkcs7, except on the kops route)")]
    WrongDigest,
    #[error("its signature does not hold under the region's certificate")]
    BadSignature,
}

/// A message whose signature has not been checked.
pub struct Unverified {
    content: Vec<u8>,
    signer: Signer,
}

struct Signer {
    /// The form that the signer's digest algorithm belongs to, if we know that algorithm.
    form: Option<Form>,
    /// The signed attributes as they were encoded, including their `[0]` tag.
    attributes: Vec<u8>,
    signature: Vec<u8>,
}

impl Unverified {
    pub fn parse(ber: &[u8], form: Form) -> Result<Self, Error> {
        let message = Mode::Ber.decode(ber, |outer| {
            outer.take_sequence(|info| {
                SIGNED_DATA.skip_if(info)?;
                info.take_constructed_if(Tag::CTX_0, |explicit| explicit.take_sequence(signed_data))
            })
        });
        let message = message.map_err(|_: DecodeError<Infallible>| Error::Malformed)?;
        if message.signer.form == Some(form) { Ok(message) } else { Err(Error::WrongDigest) }
    }

    /// The unverified content. Use it only to choose the key to verify with.
    pub fn claimed_content(&self) -> &[u8] {
        &self.content
    }

    /// Returns the content if `key` signed it. The key fixes the signature algorithm, so the message cannot choose it.
    pub fn verify(self, key: &RegionKey) -> Result<Vec<u8>, Error> {
        let Signer { mut attributes, signature, .. } = self.signer;
        let Some(tag) = attributes.first_mut() else {
            return if key.has_signed(&self.content, &signature) { Ok(self.content) } else { Err(Error::BadSignature) };
        };
        *tag = SET_OF;
        if !key.has_signed(&attributes, &signature) {
            return Err(Error::BadSignature);
        }
        let digests = Mode::Ber.decode(attributes.as_slice(), message_digests).map_err(|_| Error::Malformed)?;
        if digests == [key.form.digest(&self.content).as_ref()] { Ok(self.content) } else { Err(Error::BadSignature) }
    }
}

type Decoded<T, S> = Result<T, DecodeError<<S as Source>::Error>>;

fn signed_data<S: Source>(fields: &mut Constructed<'_, S>) -> Decoded<Unverified, S> {
    let _version = fields.take_u8()?;
    let _digest_algorithms = fields.capture_one()?;
    let content = fields.take_sequence(|encapsulated| {
        DATA.skip_if(encapsulated)?;
        encapsulated.take_constructed_if(Tag::CTX_0, |explicit| explicit.take_value_if(Tag::OCTET_STRING, chunks))
    })?;
    // Skip any certificates and revocation lists. They come from the caller, so they prove nothing.
    for tag in [Tag::CTX_0, Tag::CTX_1] {
        fields.take_opt_constructed_if(tag, skip_rest)?;
    }
    let signer = fields.take_set(|signers| signers.take_sequence(signer_info))?;
    Ok(Unverified { content, signer })
}

fn signer_info<S: Source>(fields: &mut Constructed<'_, S>) -> Decoded<Signer, S> {
    let _version = fields.take_u8()?;
    let _signer_id = fields.capture_one()?;
    let form = fields.take_sequence(|algorithm| {
        let oid = Oid::take_from(algorithm)?;
        algorithm.take_opt_null()?;
        Ok([(SHA_256, Form::Rsa2048), (SHA_1, Form::Dsa)]
            .into_iter()
            .find(|(known, _)| oid == *known)
            .map(|(_, form)| form))
    })?;
    let attributes = fields.capture(|next| next.take_opt_constructed_if(Tag::CTX_0, skip_rest).map(drop))?;
    let _signature_algorithm = fields.capture_one()?;
    let signature = fields.take_value_if(Tag::OCTET_STRING, chunks)?;
    let _unsigned_attributes = fields.take_opt_constructed_if(Tag::CTX_1, skip_rest)?;
    Ok(Signer { form, attributes: attributes.as_slice().to_vec(), signature })
}

fn message_digests<S: Source>(outer: &mut Constructed<'_, S>) -> Decoded<Vec<Vec<u8>>, S> {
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
fn chunks<S: Source>(content: &mut Content<'_, S>) -> Decoded<Vec<u8>, S> {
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
fn skip_rest<S: Source>(values: &mut Constructed<'_, S>) -> Decoded<(), S> {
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

    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed, TestRunner};

    use super::*;

    const CONTENT: &[u8] = b"{\"instanceId\": \"i-0abc\"}";

    /// Messages that openssl signs with each set of flags, and the key that verifies them.
    fn signed<const N: usize>(flags: [&str; N]) -> ([Vec<u8>; N], RegionKey) {
        let folder = tempfile::tempdir().unwrap();
        let openssl = |arguments: &str| {
            let output = Command::new("openssl").args(arguments.split(' ')).current_dir(&folder).output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            output.stdout
        };
        std::fs::write(folder.path().join("content"), CONTENT).unwrap();
        openssl("req -x509 -newkey rsa:2048 -nodes -subj /O=test -keyout key -out cert");
        let sign = "cms -sign -binary -nodetach -in content -signer cert -inkey key -outform DER";
        let key = Form::Rsa2048.key_of(std::fs::read_to_string(folder.path().join("cert")).unwrap()).unwrap();
        (flags.map(|flags| openssl(&format!("{sign} {flags}"))), key)
    }

    #[test]
    fn verifies_each_encoding() {
        let (messages, key) = signed(["-nocerts -stream", "-nocerts", "-stream", "-nocerts -noattr", "-keyid"]);
        for message in messages {
            assert_eq!(Unverified::parse(&message, Form::Rsa2048).unwrap().verify(&key).unwrap(), CONTENT);
        }
    }

    #[test]
    fn refuses_another_key_even_with_its_certificate_inside() {
        let (messages, _) = signed(["-stream", "-noattr"]);
        let (_, pinned) = signed([]);
        for message in messages {
            assert_eq!(Unverified::parse(&message, Form::Rsa2048).unwrap().verify(&pinned), Err(Error::BadSignature));
        }
    }

    #[test]
    fn refuses_sha_1() {
        let ([message], _) = signed(["-md sha1"]);
        assert_eq!(Unverified::parse(&message, Form::Rsa2048).err(), Some(Error::WrongDigest));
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
            if let Ok(content) = Unverified::parse(&damaged, Form::Rsa2048).and_then(|message| message.verify(&key)) {
                prop_assert_eq!(content, CONTENT);
            }
            Ok(())
        });
        outcome.unwrap();
    }
}
