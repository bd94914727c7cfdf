//! A CA whose key stays in AWS KMS.

use std::cell::RefCell;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use aws_lc_rs::digest;
use aws_sdk_kms::Client;
use aws_sdk_kms::types::{MessageType, SigningAlgorithmSpec};
use rcgen::{CertificateParams, PublicKeyData, SignatureAlgorithm, SigningKey, SubjectPublicKeyInfo};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::Semaphore;

use super::authority::{Authority, CaKey, KeyOutage};
use crate::cloud::aws;
use crate::pki::{self, Certificate};
use crate::settings::{ConfigPath, Folder};

/// The whole account shares KMS's quota of signatures.
const CALLS_IN_FLIGHT: usize = 16;

/// KMS hashes a message itself up to this size.
const LARGEST_RAW_MESSAGE: usize = 4096;

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Settings {
    /// The key's certificate, and then any others up to the bundle.
    pub(super) cert_file: ConfigPath,
    key_id: String,
}

pub async fn authority(settings: &Settings, bundle: &[Certificate], folder: &Folder) -> Result<Authority> {
    let certificates = pki::read_certificates(&settings.cert_file.at(folder))?;
    let own = certificates.first().context("there is no certificate")?;
    let public = SubjectPublicKeyInfo::from_der(pki::parse(own)?.public_key().raw)?;
    let (algorithm, digest) = match public.algorithm() {
        rsa if *rsa == rcgen::PKCS_RSA_SHA256 => (SigningAlgorithmSpec::RsassaPkcs1V15Sha256, &digest::SHA256),
        p256 if *p256 == rcgen::PKCS_ECDSA_P256_SHA256 => (SigningAlgorithmSpec::EcdsaSha256, &digest::SHA256),
        p384 if *p384 == rcgen::PKCS_ECDSA_P384_SHA384 => (SigningAlgorithmSpec::EcdsaSha384, &digest::SHA384),
        _ => bail!("the CA's key must be RSA, or ECDSA P-256 or P-384"),
    };
    let config = aws::config("KMS", settings.key_id.strip_prefix("arn:").and_then(|arn| arn.split(':').nth(2))).await;
    ensure!(config.region().is_some(), "keyId: give the key's ARN, or set AWS_REGION");
    let config = aws_sdk_kms::config::Builder::from(&config).interceptor(aws::Meter("kms")).build();
    let (client, id, slots) = (Client::from_conf(config), settings.key_id.clone(), Semaphore::new(CALLS_IN_FLIGHT));
    let key = KmsKey { client, id, own: own.clone(), public, algorithm, digest, slots };
    Authority::new(own, &certificates, bundle, || Ok(key)).await
}

struct KmsKey {
    client: Client,
    id: String,
    own: Certificate,
    public: SubjectPublicKeyInfo,
    algorithm: SigningAlgorithmSpec,
    digest: &'static digest::Algorithm,
    slots: Semaphore,
}

#[async_trait]
impl CaKey for KmsKey {
    /// rcgen's signing is synchronous, so it runs twice: once to learn the bytes, and once with their signature.
    /// No thread waits for KMS in between.
    async fn sign(&self, params: &CertificateParams, key: &SubjectPublicKeyInfo) -> Result<Certificate> {
        let (_, message) = self.assemble(params, key, Vec::new())?;
        let (der, _) = self.assemble(params, key, self.call(message).await?)?;
        // An alias can be pointed at another key at any time.
        let holds = pki::parse(&der)?.verify_signature(Some(pki::parse(&self.own)?.public_key())).is_ok();
        ensure!(holds, "the key {} is not the key of the first certificate in certFile", self.id);
        Ok(der)
    }
}

impl KmsKey {
    /// The certificate with this signature, and the bytes that the signature must be for.
    fn assemble(
        &self,
        params: &CertificateParams,
        key: &SubjectPublicKeyInfo,
        signature: Vec<u8>,
    ) -> Result<(Certificate, Vec<u8>)> {
        let stand_in = StandIn { public: &self.public, signature, message: RefCell::default() };
        let certificate = params.signed_by(key, &rcgen::Issuer::from_ca_cert_der(&self.own, &stand_in)?)?;
        Ok((certificate.into(), stand_in.message.take()))
    }

    async fn call(&self, message: Vec<u8>) -> Result<Vec<u8>> {
        let (kind, message) = match message.len() {
            ..=LARGEST_RAW_MESSAGE => (MessageType::Raw, message),
            _ => (MessageType::Digest, digest::digest(self.digest, &message).as_ref().to_vec()),
        };
        let call = self.client.sign().key_id(&self.id).signing_algorithm(self.algorithm.clone());
        let _slot = self.slots.acquire().await?;
        let output = call.message_type(kind).message(message.into()).send().await;
        let output =
            output.map_err(|error| KeyOutage(format!("kms:Sign with {}: {}", self.id, aws::explain(&error))))?;
        Ok(output.signature.ok_or_else(|| KeyOutage("kms:Sign gave no signature".to_owned()))?.into_inner())
    }
}

/// Notes what rcgen wants signed, and answers with a signature that is at hand.
struct StandIn<'a> {
    public: &'a SubjectPublicKeyInfo,
    signature: Vec<u8>,
    message: RefCell<Vec<u8>>,
}

impl PublicKeyData for StandIn<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.public.der_bytes()
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        self.public.algorithm()
    }
}

impl SigningKey for StandIn<'_> {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        self.message.replace(message.to_vec());
        Ok(self.signature.clone())
    }
}
