//! GET calls to the Compute API, as the service account of the server's own VM.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use reqwest::{Client, StatusCode, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::Instant;

use crate::cloud::http;
use crate::text::printable;
use crate::wire::{Reason, Refusal, Secret};

const CALLS_IN_FLIGHT: usize = 32;

/// The largest reply that is read. A VM's metadata alone can be 512 KiB.
const LARGEST_REPLY: usize = 2 << 20;

pub struct Compute {
    client: Client,
    base: String,
    /// A client that uses no proxy, because a proxy must never see the access token.
    metadata_client: Client,
    token_url: Url,
    /// The cached access token, and the time until which it is used.
    token: Mutex<Option<(Secret, Instant)>>,
    slots: Semaphore,
}

impl Compute {
    pub fn new(client: Client, endpoint: &Url) -> Result<Self> {
        let host = std::env::var("GCE_METADATA_HOST").ok().filter(|host| !host.is_empty());
        let host = host.as_deref().unwrap_or("169.254.169.254").trim_start_matches("http://").trim_end_matches('/');
        let token_url = format!("http://{host}/computeMetadata/v1/instance/service-accounts/default/token");
        Ok(Self {
            client,
            base: format!("{}/compute/v1", endpoint.as_str().trim_end_matches('/')),
            metadata_client: http::client().no_proxy().build()?,
            token_url: token_url.parse().context("GCE_METADATA_HOST is not a host")?,
            token: Mutex::default(),
            slots: Semaphore::new(CALLS_IN_FLIGHT),
        })
    }

    /// `None` means that the API answered, and has no such resource.
    pub async fn get<T: DeserializeOwned>(&self, path: &str, query: &[(&str, &str)]) -> Result<Option<T>, Refusal> {
        let outcome = self.try_get(path, query).await;
        outcome.map_err(|error| Refusal::outage(Reason::CloudUnavailable, printable(&format!("GET {path}: {error:#}"))))
    }

    async fn try_get<T: DeserializeOwned>(&self, path: &str, query: &[(&str, &str)]) -> Result<Option<T>> {
        let token = self.token().await.context("cannot get an access token from the metadata server")?;
        let _slot = self.slots.acquire().await?;
        let request = self.client.get(format!("{}/{path}", self.base)).query(query).bearer_auth(token.expose());
        let (status, body) = http::call("compute", request, LARGEST_REPLY).await?;
        if status == StatusCode::OK {
            // Drop the parser's error, because it could quote the VM's metadata.
            return serde_json::from_str(&body).ok().map(Some).context("the reply is not what the API documents");
        }
        if status == StatusCode::UNAUTHORIZED {
            self.token.lock().await.take();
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

    async fn token(&self) -> Result<Secret> {
        #[derive(Deserialize)]
        struct Grant {
            access_token: Secret,
            expires_in: u32,
        }

        let mut cached = self.token.lock().await;
        if let Some((token, _)) = cached.as_ref().filter(|(_, until)| Instant::now() < *until) {
            return Ok(token.clone());
        }
        let response =
            self.metadata_client.get(self.token_url.clone()).header("Metadata-Flavor", "Google").send().await?;
        ensure!(response.status().is_success(), "HTTP {}", response.status());
        let grant: Grant = serde_json::from_str(&http::text(response, LARGEST_REPLY).await?)
            .ok()
            .context("the reply is not a token")?;
        let until = Instant::now() + Duration::from_secs(grant.expires_in.saturating_sub(60).into());
        *cached = Some((grant.access_token.clone(), until));
        Ok(grant.access_token)
    }
}
