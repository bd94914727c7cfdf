//! Who signs certificates.

use std::sync::Arc;

use anyhow::{Context, Result};
use schemars::JsonSchema;
use serde::Deserialize;

use super::authority::Authority;
use super::kubernetes::ClusterSigner;
use crate::pki::Certificate;
use crate::settings::{ConfigPath, Folder};

/// The `signer` block of the config file.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct SignerSettings {
    local: Option<LocalSettings>,
    kubernetes: Option<KubernetesSettings>,
    #[cfg(feature = "aws")]
    aws_kms: Option<super::kms::Settings>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct LocalSettings {
    cert_file: ConfigPath,
    key_file: ConfigPath,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct KubernetesSettings {}

impl SignerSettings {
    pub fn cert_file(&self) -> Option<&ConfigPath> {
        #[cfg(feature = "aws")]
        if let Some(kms) = &self.aws_kms {
            return Some(&kms.cert_file);
        }
        self.local.as_ref().map(|local| &local.cert_file)
    }

    pub fn is_the_clusters(&self) -> bool {
        self.kubernetes.is_some()
    }
}

pub enum Signer {
    /// We make the certificate, and the key is in a file or in KMS.
    Own(Arc<Authority>),
    /// The controller manager makes it.
    Cluster(Box<ClusterSigner>),
}

impl Signer {
    pub async fn new(
        settings: &SignerSettings,
        client: Option<&kube::Client>,
        bundle: &[Certificate],
        folder: &Folder,
    ) -> Result<Self> {
        let mut given = Vec::new();
        if let Some(LocalSettings { cert_file, key_file }) = &settings.local {
            let authority = Authority::from_files(&cert_file.at(folder), &key_file.at(folder), bundle).await;
            given.push(Self::Own(authority.context("signer.local")?.into()));
        }
        if settings.kubernetes.is_some() {
            let client = client.context("signer.kubernetes: it needs a running cluster")?;
            given.push(Self::Cluster(ClusterSigner::new(client, bundle).into()));
        }
        #[cfg(feature = "aws")]
        if let Some(kms) = &settings.aws_kms {
            given.push(Self::Own(super::kms::authority(kms, bundle, folder).await.context("signer.awsKms")?.into()));
        }
        given.pop().filter(|_| given.is_empty()).context("signer: give one of `local`, `kubernetes: {}` and `awsKms`")
    }

    pub fn authority(&self) -> Option<&Arc<Authority>> {
        match self {
            Self::Own(authority) => Some(authority),
            Self::Cluster(_) => None,
        }
    }
}
