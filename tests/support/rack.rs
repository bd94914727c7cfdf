//! Many machines that join by approval, each with a key of its own, made without a process for each.

use std::sync::LazyLock;

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{KeyPair, PKCS_ECDSA_P256_SHA256, PublicKeyData, SigningKey};

use super::aws::Instance;
use super::fleet::Member;
use super::pki::ANY_CSR;
use super::{SECRET, Value, binding, json, with};

/// The binding of every [`request`].
pub static BINDING: LazyLock<String> = LazyLock::new(|| binding("prod", &request("any")));

/// A request that lacks only its proof.
pub fn request(authorizer: &str) -> Value {
    json!({"authorizer": authorizer, "joinSecret": SECRET, "clientCsr": ANY_CSR.pem})
}

/// A machine's request, and the hash of its key. Its name is meant to be the instance's ID.
pub fn machine() -> (Member, String) {
    let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).unwrap();
    let request = request("approval");
    let (public, signature) = (key.subject_public_key_info(), key.sign(BINDING.as_bytes()).unwrap());
    let proof = json!({"publicKey": BASE64_STANDARD.encode(&public), "signature": BASE64_STANDARD.encode(signature)});
    let request = with(&request, json!({"proof": proof.to_string()}));
    (Member { instance: Instance::new(), request }, hex::encode(digest(&SHA256, &public)))
}

/// Machines, and the file that enrolls them.
pub fn launch(count: usize) -> (Vec<Member>, String) {
    let (members, hashes): (Vec<Member>, Vec<String>) = (0..count).map(|_| machine()).unzip();
    let file = file(members.iter().map(|it| it.instance.id.as_str()).zip(hashes.iter().map(String::as_str)));
    (members, file)
}

/// A file of names and hashes, in racks of 40.
pub fn file<'a>(machines: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let row = |(index, (name, hash)): (usize, (&str, &str))| {
        format!("{name},{hash},10.20.{0}.{1},rack=r{0},S{index:08}\n", index / 40, index % 40 + 1)
    };
    let rows: String = machines.enumerate().map(row).collect();
    format!("name,fingerprint,addresses,labels,serial\n{rows}")
}
