//! Makes a key that every replica shares. If the chart made it, it would differ in each rendering, and land in Git.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::PostParams;
use kube::{Api, Client};

use crate::kube::call;
use crate::pki::random;

/// A Secret that the chart leaves empty, and the file at which the pod has its one entry.
#[derive(Clone)]
pub struct SharedKey {
    namespace: String,
    name: String,
    file: PathBuf,
}

impl FromStr for SharedKey {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.split_once('=').and_then(|(secret, file)| Some((secret.split_once('/')?, file)));
        let ((namespace, name), file) = parts.ok_or("it must be NAMESPACE/NAME=FILE")?;
        Ok(Self { namespace: namespace.to_owned(), name: name.to_owned(), file: file.into() })
    }
}

impl SharedKey {
    /// Returns once the file has the key. That needs the API server only at the first start.
    pub async fn provide(&self, client: &Client) {
        let mut last_failure = None;
        while !self.file.metadata().is_ok_and(|file| file.len() > 0) {
            let cause = match self.fill(client).await {
                Ok(()) => "the kubelet has not mounted it yet, which can take a minute".to_owned(),
                Err(error) => format!("{error:#}"),
            };
            if last_failure.as_ref() != Some(&cause) {
                tracing::warn!(secret = self.name, cause, "waiting for the replicas' shared key");
            }
            last_failure = Some(cause);
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// The write is conditional, so one replica's key wins.
    async fn fill(&self, client: &Client) -> Result<()> {
        let secrets = Api::<Secret>::namespaced(client.clone(), &self.namespace);
        let mut secret = call("get a Secret", secrets.get(&self.name)).await?;
        let entry = self.file.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let key = secret.data.get_or_insert_default().entry(entry).or_default();
        if key.0.is_empty() {
            *key = ByteString(hex::encode(random::<32>()?).into_bytes());
            call("update a Secret", secrets.replace(&self.name, &PostParams::default(), &secret)).await?;
        }
        Ok(())
    }
}
