//! The `local` signer: a CA whose key is in a file.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use async_trait::async_trait;
use rcgen::{KeyPair, PublicKeyData, SigningKey};
use schemars::JsonSchema;
use serde::Deserialize;

use super::signer::{CaKey, OwnCa, Signer, SignerSettings};
use crate::pki::{self, Certificate};
use crate::settings::{ConfigPath, Folder};

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schemars(rename = "LocalSettings")]
pub struct Settings {
    cert_file: ConfigPath,
    key_file: ConfigPath,
}

#[async_trait]
impl SignerSettings for Settings {
    async fn build(&self, folder: &Folder, _: Option<&kube::Client>) -> Result<Signer> {
        read(&self.cert_file.at(folder), &self.key_file.at(folder)).map(Signer::Key)
    }

    fn check(&self, folder: &Folder) -> Result<Option<OwnCa>> {
        read(&self.cert_file.at(folder), &self.key_file.at(folder)).map(Some)
    }

    fn cert_file(&self) -> Option<&ConfigPath> {
        Some(&self.cert_file)
    }
}

/// `cert_file` holds the key's certificate, and may hold the CAs above it.
pub fn read(cert_file: &Path, key_file: &Path) -> Result<OwnCa> {
    let key = KeyPair::try_from(&pki::read_private_key(key_file)?).map_err(|_| {
        anyhow!("{}: the key must be RSA of at least 2048 bits, ECDSA P-256 or P-384, or Ed25519", key_file.display())
    })?;
    let others = pki::read_certificates(cert_file)?;
    let has_key = |der: &&Certificate| {
        pki::parse(der).is_ok_and(|ca| *ca.public_key().subject_public_key.data == *key.der_bytes())
    };
    let certificate = pki::last_to_expire(others.iter().filter(has_key))
        .with_context(|| format!("{}: no certificate in it is for the signing key", cert_file.display()))?;
    Ok(OwnCa { certificate: certificate.clone(), key: Box::new(key), others, file: cert_file.to_owned() })
}

#[async_trait]
impl CaKey for KeyPair {
    async fn sign(&self, message: Vec<u8>) -> Result<Vec<u8>> {
        SigningKey::sign(self, &message).context("cannot sign")
    }
}
