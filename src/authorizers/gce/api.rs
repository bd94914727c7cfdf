//! GET calls to the Compute API, as the service account of the server's own VM.

use anyhow::{Context, Result, bail};
use reqwest::{Client, StatusCode, Url};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::Semaphore;

use crate::cloud::host_token::HostToken;
use crate::cloud::http;
use crate::text::printable;
use crate::wire::{Reason, Refusal};

const CALLS_IN_FLIGHT: usize = 32;

/// The largest reply that is read. A VM's metadata alone can be 512 KiB.
const LARGEST_REPLY: usize = 2 << 20;

pub struct Compute {
    client: Client,
    base: String,
    token: HostToken,
    slots: Semaphore,
}

impl Compute {
    pub fn new(client: Client, endpoint: &Url) -> Result<Self> {
        let path = "/computeMetadata/v1/instance/service-accounts/default/token";
        Ok(Self {
            client,
            base: format!("{}/compute/v1", endpoint.as_str().trim_end_matches('/')),
            token: HostToken::new("GCE_METADATA_HOST", path, &[], ("Metadata-Flavor", "Google"))?,
            slots: Semaphore::new(CALLS_IN_FLIGHT),
        })
    }

    /// `None` means that the API answered, and has no such resource.
    pub async fn get<T: DeserializeOwned>(&self, path: &str, query: &[(&str, &str)]) -> Result<Option<T>, Refusal> {
        let outcome = self.try_get(path, query).await;
        outcome.map_err(|error| Refusal::outage(Reason::CloudUnavailable, printable(&format!("GET {path}: {error:#}"))))
    }

    async fn try_get<T: DeserializeOwned>(&self, path: &str, query: &[(&str, &str)]) -> Result<Option<T>> {
        let token = self.token.get().await?;
        let _slot = self.slots.acquire().await?;
        let request = self.client.get(format!("{}/{path}", self.base)).query(query).bearer_auth(token.expose());
        let (status, body) = http::call("compute", request, LARGEST_REPLY).await?;
        if status == StatusCode::OK {
            // Drop the parser's error, because it could quote the VM's metadata.
            return serde_json::from_str(&body).ok().map(Some).context("the reply is not what the API documents");
        }
        if status == StatusCode::UNAUTHORIZED {
            self.token.forget();
        }
        // A 404 from a proxy or a wrong endpoint says nothing about the resource.
        let error: Value = serde_json::from_str(&body).unwrap_or_default();
        let message = error.pointer("/error/message").and_then(Value::as_str).unwrap_or("no message");
        if status == StatusCode::NOT_FOUND && error.pointer("/error/code").and_then(Value::as_u64) == Some(404) {
            // If the whole project is unknown, the name or the credentials are wrong. That says nothing about a VM.
            let project = path.split('/').nth(1).unwrap_or_default();
            if !message.contains(&format!("'projects/{project}'")) {
                return Ok(None);
            }
        }
        bail!("HTTP {status}: {message}")
    }
}
