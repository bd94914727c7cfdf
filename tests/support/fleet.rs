//! Thousands of instances, each with a document, CSRs and a join secret of its own, made without a process for each.

use std::sync::LazyLock;

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::signature::{RSA_PKCS1_SHA256, RsaKeyPair};
use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair, PKCS_ECDSA_P256_SHA256};

use super::aws::{Instance, REGION_KEY, wrap};
use super::{SECRET, Value, at_once, json};

/// The key of every CSR. The server does the same work for a shared key as for many.
pub static KEY: LazyLock<KeyPair> = LazyLock::new(|| KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).unwrap());

pub struct Member {
    pub instance: Instance,
    /// A request for both certificates, whose CSRs have the names that every signer accepts.
    pub request: Value,
}

pub fn launch(count: usize) -> Vec<Member> {
    prepare((0..count).map(|_| Instance::new()).collect())
}

pub fn prepare(instances: Vec<Instance>) -> Vec<Member> {
    let template = Template::new();
    let member = |instance: &Instance| {
        let name = &instance.dns_name;
        let request = json!({
            "authorizer": "aws", "proof": template.sign(&instance.document()), "joinSecret": format!("{SECRET}-{}", instance.id),
            "clientCsr": csr(name, &[]), "servingCsr": csr(name, &[name.clone(), instance.address.clone()]),
        });
        Member { instance: instance.clone(), request }
    };
    at_once(instances.chunks(instances.len().div_ceil(2)), |half| half.iter().map(member).collect::<Vec<_>>())
        .into_iter()
        .flatten()
        .collect()
}

fn csr(node: &str, hosts: &[String]) -> String {
    let mut params = CertificateParams::new(hosts).unwrap();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, "system:nodes");
    params.distinguished_name.push(DnType::CommonName, format!("system:node:{node}"));
    params.serialize_request(&*KEY).unwrap().pem().unwrap()
}

/// A message that openssl signed, in which the document, its digest and the signature are then replaced.
struct Template {
    ber: Vec<u8>,
    key: RsaKeyPair,
}

/// The length to which documents are padded, which is about that of a real one.
const LENGTH: usize = 480;

impl Template {
    fn new() -> Self {
        let text = REGION_KEY.sign_with(&"x".repeat(LENGTH), "-nocerts -nosmimecap");
        let key = RsaKeyPair::from_pkcs8(pem::parse(&REGION_KEY.key).unwrap().contents()).unwrap();
        Self { ber: BASE64_STANDARD.decode(text.replace('\n', "")).unwrap(), key }
    }

    fn sign(&self, document: &str) -> String {
        let find = |part: &[u8]| self.ber.windows(part.len()).position(|window| window == part).unwrap();
        let mut ber = self.ber.clone();
        let old = "x".repeat(LENGTH);
        let new = format!("{document:LENGTH$}");
        ber[find(old.as_bytes())..][..LENGTH].copy_from_slice(new.as_bytes());
        let digest_at = find(digest(&SHA256, old.as_bytes()).as_ref());
        ber[digest_at..][..32].copy_from_slice(digest(&SHA256, new.as_bytes()).as_ref());
        // The digest ends the signed attributes, which are signed as a SET. Three end marks follow the signature.
        let attributes = [&[0x31], &ber[find(&[0xa0, 0x69, 0x30, 0x18]) + 1..digest_at + 32]].concat();
        let end = ber.len() - 6;
        self.key
            .sign(&RSA_PKCS1_SHA256, &aws_lc_rs::rand::SystemRandom::new(), &attributes, &mut ber[end - 256..end])
            .unwrap();
        wrap(&ber)
    }
}
