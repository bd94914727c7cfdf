//! The part of a TPM that a join uses, in software, so that thousands can run in one process.

use aws_lc_rs::cipher::{AES_128, DecryptingKey, DecryptionContext, UnboundCipherKey};
use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::encoding::{AsDer, PublicKeyX509Der};
use aws_lc_rs::{agreement, hmac};
use base64::prelude::{BASE64_STANDARD, Engine};

use crate::support::storm::{AttemptError, Target};
use crate::support::*;

/// The starts of two public areas on P-256, up to the point: a restricted key that decrypts, and one that signs.
const ENDORSEMENT: &str = "0023000b000300b20000000600800043001000030010";
const ATTESTATION: &str = "0023000b00050472000000100018000b00030010";

pub struct Tpm {
    key: agreement::PrivateKey,
    point: Vec<u8>,
    /// What `node-join fingerprint` would print.
    pub hash: String,
}

impl Tpm {
    pub fn new() -> Self {
        let key = agreement::PrivateKey::generate(&agreement::ECDH_P256).unwrap();
        let public = key.compute_public_key().unwrap();
        let der: PublicKeyX509Der = public.as_der().unwrap();
        Self { point: public.as_ref()[1..].to_vec(), hash: hex::encode(digest(&SHA256, der.as_ref())), key }
    }

    /// Makes three calls on two connections, as `node-join` does.
    pub async fn join(&self, target: &Target, address: &str) -> Result<Value, AttemptError> {
        let request = &rack::request("tpm");
        let mut connection = target.connect(address).await?;
        connection.post("/v1/info", "", &"").await?;
        let first = connection.post("/v1/join", "", &with(request, json!({"proof": self.proof(None)}))).await?;
        drop(connection);
        let proof = self.proof(Some(self.answer(text(&first["challenge"]["data"]), &rack::BINDING)));
        let second = with(request, json!({"proof": proof, "challengeState": first["challenge"]["state"]}));
        let reply = target.join(address, &second).await?;
        assert!(reply["clientCertificate"].is_string(), "{reply}");
        Ok(reply)
    }

    fn proof(&self, answer: Option<String>) -> String {
        let [endorsement, attestation] =
            [ENDORSEMENT, ATTESTATION].map(|start| BASE64_STANDARD.encode(sized(&self.public_area(start))));
        json!({"endorsementKey": endorsement, "attestationKey": attestation, "answer": answer}).to_string()
    }

    /// Decrypts a challenge as TPM2_ActivateCredential does, and answers it.
    fn answer(&self, challenge: &str, binding: &str) -> String {
        let file = BASE64_STANDARD.decode(challenge).unwrap();
        // The file has a header, a MAC, the credential with its length, and the server's point.
        let mut credential = file[44..78].to_vec();
        let [x, y] = [&file[82..114], &file[116..148]];
        let theirs = agreement::UnparsedPublicKey::new(&agreement::ECDH_P256, [&[4], x, y].concat());
        let one = 1u32.to_be_bytes();
        let derive = |shared: &[u8]| Ok(digest(&SHA256, &[&one, shared, b"IDENTITY\0", x, &self.point[..32]].concat()));
        let seed = agreement::agree(&self.key, theirs, (), derive).unwrap();
        let name = [&[0, 0x0b], digest(&SHA256, &self.public_area(ATTESTATION)).as_ref()].concat();
        let key = mac(seed.as_ref(), &[&one[..], b"STORAGE\0", &name, &128u32.to_be_bytes()].concat());
        let key = DecryptingKey::cfb128(UnboundCipherKey::new(&AES_128, &key.as_ref()[..16]).unwrap()).unwrap();
        let credential = key.decrypt(&mut credential, DecryptionContext::Iv128([0; 16].into())).unwrap();
        hex::encode(mac(&credential[2..], binding.as_bytes()))
    }

    fn public_area(&self, start: &str) -> Vec<u8> {
        [hex::decode(start).unwrap(), sized(&self.point[..32]), sized(&self.point[32..])].concat()
    }
}

fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
}

fn mac(key: &[u8], message: &[u8]) -> hmac::Tag {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), message)
}
