//! The `awsKms` signer: a CA whose key stays in AWS KMS.

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use aws_lc_rs::digest;
use aws_lc_rs::signature::{self, UnparsedPublicKey, VerificationAlgorithm};
use aws_sdk_kms::Client;
use aws_sdk_kms::types::{MessageType, SigningAlgorithmSpec};
use rcgen::{PublicKeyData, SignatureAlgorithm, SubjectPublicKeyInfo};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::Semaphore;

use super::signer::{CaKey, KeyOutage, OwnCa, Signer, SignerSettings};
use crate::cloud::aws;
use crate::pki;
use crate::settings::{ConfigPath, Folder};

/// This is low because the whole account shares KMS's quota of signatures.
const CALLS_IN_FLIGHT: usize = 16;

/// KMS hashes a message itself up to this size.
const LARGEST_RAW_MESSAGE: usize = 4096;

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schemars(rename = "AwsKmsSettings")]
pub struct Settings {
    /// The key's certificate, and then any others up to the bundle.
    cert_file: ConfigPath,
    key_id: String,
}

struct KmsKey {
    client: Client,
    id: String,
    public: SubjectPublicKeyInfo,
    scheme: Scheme,
    slots: Semaphore,
}

/// One signature algorithm, as KMS and as aws-lc name it.
struct Scheme(SigningAlgorithmSpec, &'static digest::Algorithm, &'static dyn VerificationAlgorithm);

#[async_trait]
impl SignerSettings for Settings {
    async fn build(&self, folder: &Folder, _: Option<&kube::Client>) -> Result<Signer> {
        let file = self.cert_file.at(folder);
        let others = pki::read_certificates(&file)?;
        let certificate = others.first().context("there is no certificate")?.clone();
        let public = SubjectPublicKeyInfo::from_der(pki::parse(&certificate)?.public_key().raw)?;
        let scheme = Scheme::of(public.algorithm())?;
        let region = self.key_id.strip_prefix("arn:").and_then(|arn| arn.split(':').nth(2));
        let config = aws::config("KMS", region).await;
        ensure!(config.region().is_some(), "keyId: give the key's ARN, or set AWS_REGION");
        let client =
            Client::from_conf(aws_sdk_kms::config::Builder::from(&config).interceptor(aws::Meter("kms")).build());
        let key = KmsKey { client, id: self.key_id.clone(), public, scheme, slots: Semaphore::new(CALLS_IN_FLIGHT) };
        Ok(Signer::Key(OwnCa { key: Box::new(key), certificate, others, file }))
    }

    fn cert_file(&self) -> Option<&ConfigPath> {
        Some(&self.cert_file)
    }
}

impl Scheme {
    fn of(algorithm: &SignatureAlgorithm) -> Result<Self> {
        use SigningAlgorithmSpec::{EcdsaSha256, EcdsaSha384, RsassaPkcs1V15Sha256};
        Ok(if *algorithm == rcgen::PKCS_RSA_SHA256 {
            Self(RsassaPkcs1V15Sha256, &digest::SHA256, &signature::RSA_PKCS1_2048_8192_SHA256)
        } else if *algorithm == rcgen::PKCS_ECDSA_P256_SHA256 {
            Self(EcdsaSha256, &digest::SHA256, &signature::ECDSA_P256_SHA256_ASN1)
        } else if *algorithm == rcgen::PKCS_ECDSA_P384_SHA384 {
            Self(EcdsaSha384, &digest::SHA384, &signature::ECDSA_P384_SHA384_ASN1)
        } else {
            bail!("the CA's key must be RSA, or ECDSA P-256 or P-384")
        })
    }
}

#[async_trait]
impl CaKey for KmsKey {
    async fn sign(&self, message: Vec<u8>) -> Result<Vec<u8>> {
        let Scheme(algorithm, hash, verifier) = &self.scheme;
        let call = self.client.sign().key_id(&self.id).signing_algorithm(algorithm.clone());
        let call = match message.len() {
            ..=LARGEST_RAW_MESSAGE => call.message_type(MessageType::Raw).message(message.clone().into()),
            _ => call.message_type(MessageType::Digest).message(digest::digest(hash, &message).as_ref().into()),
        };
        let _slot = self.slots.acquire().await?;
        let output = call.send().await;
        let output =
            output.map_err(|error| KeyOutage(format!("kms:Sign with {}: {}", self.id, aws::explain(&error))))?;
        let signature =
            output.signature.ok_or_else(|| KeyOutage("kms:Sign gave no signature".to_owned()))?.into_inner();
        // Every signature is checked, because an alias can be pointed at another key at any time.
        let is_valid = UnparsedPublicKey::new(*verifier, self.der_bytes()).verify(&message, &signature).is_ok();
        ensure!(is_valid, "the key {} is not the key of the first certificate in certFile", self.id);
        Ok(signature)
    }
}

impl PublicKeyData for KmsKey {
    fn der_bytes(&self) -> &[u8] {
        self.public.der_bytes()
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        self.public.algorithm()
    }
}
