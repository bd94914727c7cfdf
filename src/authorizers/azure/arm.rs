//! GET calls to Azure Resource Manager, as the managed identity of the server's own VM.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use reqwest::{Client, StatusCode, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::time::{Instant, Interval, MissedTickBehavior};

use crate::cloud::host_token::HostToken;
use crate::cloud::http;
use crate::text::printable;
use crate::wire::{Reason, Refusal};

pub const COMPUTE_VERSION: &str = "2025-04-01";
pub const NETWORK_VERSION: &str = "2025-05-01";
/// The only version in which a uniform set's interfaces can be listed.
pub const SET_NETWORK_VERSION: &str = "2018-10-01";

/// ARM allows an identity 25 reads a second. Three replicas may share one, and the cloud controller with them.
const CALL_INTERVAL: Duration = Duration::from_millis(200);

/// A page can hold 1,000 VMs.
const LARGEST_REPLY: usize = 16 << 20;
const MOST_PAGES: usize = 200;
const TIMEOUT: Duration = Duration::from_secs(15);
const LONGEST_PAUSE: u64 = 300;

/// The errors that say that a resource does not exist. Any other 404, as for an unknown subscription, is a fault.
const NOT_FOUND: [&str; 4] = ["ResourceNotFound", "ResourceGroupNotFound", "ParentResourceNotFound", "NotFound"];

pub struct Arm {
    client: Client,
    endpoint: Url,
    token: HostToken,
    turns: tokio::sync::Mutex<Interval>,
    /// ARM has asked for no calls until then.
    paused_until: Mutex<Instant>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Page {
    value: Vec<Box<RawValue>>,
    next_link: Option<String>,
}

impl Arm {
    /// `audience` is the cloud's own address for ARM. `client_id` picks one of the VM's identities.
    pub fn new(endpoint: Url, audience: &str, client_id: Option<&str>) -> Result<Self> {
        let mut query = vec![("api-version", "2018-02-01"), ("resource", audience)];
        query.extend(client_id.map(|id| ("client_id", id)));
        let mut turns = tokio::time::interval(CALL_INTERVAL);
        turns.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Self {
            client: http::client().timeout(TIMEOUT).build()?,
            endpoint,
            token: HostToken::new(
                "AZURE_METADATA_HOST",
                "/metadata/identity/oauth2/token",
                &query,
                ("Metadata", "true"),
            )?,
            turns: turns.into(),
            paused_until: Instant::now().into(),
        })
    }

    /// `None` means that ARM answered, and has no such resource.
    pub async fn get<T: DeserializeOwned>(&self, path: &str, version: &str) -> Result<Option<T>, Refusal> {
        self.fetch(self.url(path, version)).await.map_err(|error| self.outage(path, &error))
    }

    /// Reads every page. `None` means that the group or the scale set does not exist.
    pub async fn list<T: DeserializeOwned>(&self, path: &str, version: &str) -> Result<Option<Vec<T>>, Refusal> {
        let list = async {
            let mut url = self.url(path, version);
            let mut all = Vec::new();
            for _ in 0..MOST_PAGES {
                let Some(page) = self.fetch::<Page>(url).await? else { return Ok(None) };
                // One resource that cannot be read must not hide the others.
                for entry in page.value {
                    match serde_json::from_str(entry.get()) {
                        Ok(resource) => all.push(resource),
                        Err(_) => {
                            tracing::warn!(path, "a resource in this list is not as ARM documents, and is left out")
                        }
                    }
                }
                let Some(next) = page.next_link.filter(|link| !link.is_empty()) else { return Ok(Some(all)) };
                url = next.parse()?;
                // Our token goes with the call.
                ensure!(url.origin() == self.endpoint.origin(), "its nextLink leads to another host");
            }
            bail!("the list does not end")
        };
        list.await.map_err(|error| self.outage(path, &error))
    }

    fn url(&self, path: &str, version: &str) -> Url {
        let mut url = self.endpoint.clone();
        url.set_path(path);
        url.query_pairs_mut().append_pair("api-version", version);
        url
    }

    async fn fetch<T: DeserializeOwned>(&self, url: Url) -> Result<Option<T>> {
        let token = self.token.get().await?;
        self.turns.lock().await.tick().await;
        ensure!(self.pause_left().is_zero(), "ARM is throttling us");
        let request = self.client.get(url).bearer_auth(token.expose());
        let (status, headers, body) = http::call_with_headers("arm", request, LARGEST_REPLY).await?;
        match status {
            // Drop the parser's error, because it could quote a VM's settings.
            StatusCode::OK => {
                return serde_json::from_str(&body).ok().map(Some).context("the reply is not what ARM documents");
            }
            StatusCode::UNAUTHORIZED => self.token.forget(),
            StatusCode::TOO_MANY_REQUESTS => {
                let seconds = headers.get("retry-after").and_then(|value| value.to_str().ok()?.parse().ok());
                *self.paused_until.lock() =
                    Instant::now() + Duration::from_secs(seconds.unwrap_or(5).min(LONGEST_PAUSE));
            }
            _ => {}
        }
        let error: Value = serde_json::from_str(&body).unwrap_or_default();
        let field = |pointer: &str| error.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        if status == StatusCode::NOT_FOUND && NOT_FOUND.contains(&field("/error/code")) {
            return Ok(None);
        }
        bail!("HTTP {status}: {} {}", field("/error/code"), field("/error/message"))
    }

    fn pause_left(&self) -> Duration {
        self.paused_until.lock().saturating_duration_since(Instant::now())
    }

    fn outage(&self, path: &str, error: &anyhow::Error) -> Refusal {
        let refusal = Refusal::outage(Reason::CloudUnavailable, printable(&format!("GET {path}: {error:#}")));
        refusal.after(self.pause_left().max(Duration::from_secs(2)))
    }
}
