//! The regional keys that the admin has pinned.

use std::collections::HashMap;
use std::fmt::Display;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use aws_lc_rs::signature::{
    RSA_PKCS1_2048_8192_SHA1_FOR_LEGACY_USE_ONLY, RSA_PKCS1_2048_8192_SHA256, RsaParameters, UnparsedPublicKey,
};
use dsa::VerifyingKey;
use dsa::pkcs8::DecodePublicKey;
use dsa::signature::hazmat::PrehashVerifier;
use tokio::sync::RwLock;
use x509_parser::public_key::PublicKey;

use crate::pki;
use crate::pki::cms::Digest;
use crate::wire::{Reason, Refusal};

/// The two forms in which AWS signs a document. The protocol says which it is, and each has its own keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Rsa2048,
    /// DSA-1024 with SHA-1. It is weak, so it is accepted only from a protocol that can send nothing else.
    Dsa,
}

pub enum RegionKey {
    Rsa(UnparsedPublicKey<Vec<u8>>),
    Dsa(VerifyingKey),
}

impl Form {
    fn folder(self) -> &'static str {
        if self == Self::Dsa { "dsa" } else { "rsa2048" }
    }

    /// The form's name on AWS's certificate page.
    pub fn title(self) -> &'static str {
        if self == Self::Dsa { "DSA" } else { "RSA-2048" }
    }

    /// The last part of the path at which the metadata service serves this form.
    pub fn served_as(self) -> &'static str {
        if self == Self::Dsa { "pkcs7" } else { "rsa2048" }
    }

    pub fn digest(self) -> Digest {
        if self == Self::Dsa { Digest::Sha1 } else { Digest::Sha256 }
    }

    pub fn path(self, folder: &Path, region: &str) -> PathBuf {
        folder.join(self.folder()).join(format!("{region}.pem"))
    }

    pub fn command(self, region: &str, folder: impl Display) -> String {
        let flag = if self == Self::Dsa { " --dsa" } else { "" };
        format!("node-authorizer trust aws --region {region} --into {folder}{flag}")
    }

    /// Takes the public key alone: some of AWS's certificates are X.509 v1, and none chains to anything.
    pub fn key_of(self, text: impl AsRef<[u8]>) -> Result<RegionKey> {
        let certificates = pki::certificates(text)?;
        let [certificate] = certificates.as_slice() else { bail!("it holds more than one certificate") };
        let certificate = pki::parse(certificate)?;
        let key = certificate.public_key();
        let is_rsa = matches!(key.parsed(), Ok(PublicKey::RSA(rsa)) if rsa.key_size() >= 2048);
        let rsa = |algorithm: &'static RsaParameters| {
            RegionKey::Rsa(UnparsedPublicKey::new(algorithm, key.subject_public_key.data.to_vec()))
        };
        Ok(match self {
            Self::Rsa2048 if is_rsa => rsa(&RSA_PKCS1_2048_8192_SHA256),
            Self::Rsa2048 => bail!(
                "it is not an RSA-2048 certificate (AWS also publishes \"DSA\" and \"RSA\" ones, which will not do)"
            ),
            // For its regions in China, AWS lists an RSA key under "DSA".
            Self::Dsa if is_rsa => rsa(&RSA_PKCS1_2048_8192_SHA1_FOR_LEGACY_USE_ONLY),
            Self::Dsa => {
                RegionKey::Dsa(VerifyingKey::from_public_key_der(key.raw).ok().context("it is not a DSA certificate")?)
            }
        })
    }
}

impl RegionKey {
    pub fn has_signed(&self, message: &[u8], signature: &[u8]) -> bool {
        match self {
            Self::Rsa(key) => key.verify(message, signature).is_ok(),
            Self::Dsa(key) => dsa::Signature::try_from(signature).is_ok_and(|signature| {
                key.verify_prehash(digest(&SHA1_FOR_LEGACY_USE_ONLY, message).as_ref(), &signature).is_ok()
            }),
        }
    }
}

pub struct RegionKeys {
    pub form: Form,
    folder: PathBuf,
    known: RwLock<HashMap<String, Arc<RegionKey>>>,
}

impl RegionKeys {
    /// Reads every key now, so that a bad file stops the start rather than a join.
    pub fn open(form: Form, folder: &Path) -> Result<Self> {
        let entries = match std::fs::read_dir(folder.join(form.folder())) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            other => other.and_then(Iterator::collect).with_context(|| format!("cannot read {}", folder.display()))?,
        };
        let mut known = HashMap::new();
        for entry in entries {
            if let Some(region) = entry.file_name().to_str().and_then(|name| name.strip_suffix(".pem")) {
                let key = form.key_of(&crate::system::files::read_text(&entry.path())?);
                known.insert(region.to_owned(), Arc::new(key.with_context(|| entry.path().display().to_string())?));
            }
        }
        Ok(Self { form, folder: folder.to_owned(), known: RwLock::new(known) })
    }

    pub fn is_empty(&mut self) -> bool {
        self.known.get_mut().is_empty()
    }

    /// A region that was missing at the start is looked for again, so a waiting node gets in once it is added.
    pub async fn get(&self, region: &str) -> Result<Arc<RegionKey>, Refusal> {
        if let Some(key) = self.known.read().await.get(region) {
            return Ok(Arc::clone(key));
        }
        let path = self.form.path(&self.folder, region);
        let text = tokio::fs::read(&path).await.map_err(anyhow::Error::from);
        let key = Arc::new(text.and_then(|text| self.form.key_of(&text)).map_err(|error| {
            let detail = format!(
                "The server has no AWS certificate for the region {region}. Its admin adds one with `{}`, where DIR is \
                 authorizers.aws.certificates.",
                self.form.command(region, "DIR")
            );
            Refusal::new(Reason::MissingRegionCertificate, detail).because(error.context(path.display().to_string()))
        })?);
        self.known.write().await.insert(region.to_owned(), Arc::clone(&key));
        Ok(key)
    }
}
