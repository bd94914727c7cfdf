//! The traits that a signer implements. It either signs bytes with a key, or has someone else sign a CSR.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use rcgen::PublicKeyData;

use crate::kube::Right;
use crate::pki::{self, Certificate};
use crate::settings::{ConfigPath, Folder, SettingProblem};

/// Implemented by the type of a signer's block in the config file.
#[async_trait]
pub trait SignerSettings: Sync {
    /// `client` is absent when standalone. Nothing may be sent yet, so that an outage cannot stop the server.
    async fn build(&self, folder: &Folder, client: Option<&kube::Client>) -> Result<Signer>;

    /// Finds errors without asking any service. Returns the CA if its key is in a file.
    fn check(&self, folder: &Folder) -> Result<Option<OwnCa>> {
        self.cert_file().map(|file| pki::read_certificates(&file.at(folder))).transpose().map(|_| None)
    }

    /// The file with the CA's certificate. It is absent for a signer that makes the certificates itself.
    fn cert_file(&self) -> Option<&ConfigPath>;

    /// What the server's account must be allowed to do for it.
    fn rights(&self) -> Vec<Right> {
        Vec::new()
    }
}

pub enum Signer {
    /// We make each certificate, and the key signs its bytes.
    Key(OwnCa),
    /// Someone else makes each certificate, from the machine's own CSR.
    Csr(Box<dyn CsrSigner>),
}

pub struct OwnCa {
    pub key: Box<dyn CaKey>,
    pub certificate: Certificate,
    /// Every certificate in its file. They may include the CAs above it.
    pub others: Vec<Certificate>,
    /// Where the certificates came from, for messages.
    pub file: PathBuf,
}

/// A CA's private key, wherever it is kept. It knows nothing of certificates.
#[async_trait]
pub trait CaKey: PublicKeyData + Send + Sync {
    async fn sign(&self, message: Vec<u8>) -> Result<Vec<u8>>;
}

#[async_trait]
pub trait CsrSigner: Send + Sync {
    /// Returns the chain for a CSR in PEM. `signer_name` is the name that Kubernetes has for that kind of certificate.
    async fn sign(&self, signer_name: &'static str, csr: &str, ttl: Duration) -> Result<Vec<Certificate>>;
}

/// A key that is kept elsewhere could not be used. This says nothing about the CA, and may pass.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct KeyOutage(pub String);

/// The one signer that a config names.
#[derive(Clone, Copy)]
pub struct SelectedSigner<'a> {
    pub name: &'static str,
    pub settings: &'a dyn SignerSettings,
}

impl<'a> SelectedSigner<'a> {
    pub(super) fn among(all: &[(&'static str, Option<&'a dyn SignerSettings>)]) -> Result<Self> {
        let mut given = all.iter().filter_map(|&(name, settings)| Some(Self { name, settings: settings? }));
        match (given.next(), given.next()) {
            (Some(chosen), None) => Ok(chosen),
            _ => {
                let names: Vec<String> = all.iter().map(|(name, _)| format!("`{name}`")).collect();
                let advice =
                    format!("give one of {}; one that has no settings is written `NAME: {{}}`", names.join(", "));
                bail!(SettingProblem::new("signer", advice))
            }
        }
    }

    /// Whether the server can make certificates of its own choosing with it, such as the one for its own TLS.
    pub fn has_key(self) -> bool {
        self.settings.cert_file().is_some()
    }

    pub async fn build(self, folder: &Folder, client: Option<&kube::Client>) -> Result<Signer> {
        self.settings.build(folder, client).await.with_context(|| self.key())
    }

    /// Its place in the config file, for messages.
    pub fn key(self) -> String {
        format!("signer.{}", self.name)
    }
}
