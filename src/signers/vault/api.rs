//! Calls to Vault's HTTP API.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use reqwest::{Client, StatusCode, Url};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::Semaphore;

use crate::cloud::http;
use crate::text::{checked_text, quoted};
use crate::wire::Secret;

const CALLS_IN_FLIGHT: usize = 16;
const LARGEST_REPLY: usize = 64 << 10;

/// A mount, namespace or key's name, which becomes part of a URL.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct VaultPath(String);

pub struct Api {
    client: Client,
    address: String,
    namespace: Option<VaultPath>,
    slots: Semaphore,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}: the token has expired, or its policy does not allow `update` there")]
pub struct TokenRefusal(String);

#[derive(Debug, thiserror::Error)]
#[error("Vault refuses the role's ID or secret ID, or has locked the role out ({0})")]
pub struct LoginRefusal(String);

checked_text!(VaultPath);

impl std::str::FromStr for VaultPath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // Vault's own commands show a mount with a slash at its end.
        let path = text.trim_matches('/');
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        if path.split('/').all(|part| !part.is_empty() && !part.starts_with('.') && part.chars().all(is_plain)) {
            return Ok(Self(path.to_owned()));
        }
        Err(format!("{} is not a path in Vault, which has letters, digits and ._-/", quoted(text)))
    }
}

impl Api {
    pub fn new(address: &str, ca_file: Option<&Path>, namespace: Option<VaultPath>) -> Result<Self> {
        let url: Option<Url> = address.parse().ok();
        ensure!(url.as_ref().is_some_and(http::is_trustworthy), "address: it must be an https:// URL, or on loopback");
        // A proxy is for the way out to a cloud, and must not see a token that is sent to loopback in the clear.
        let client = http::trusting(http::client().no_proxy(), ca_file).context("caFile")?.build()?;
        let address = address.trim_end_matches('/').to_owned();
        Ok(Self { client, address, namespace, slots: Semaphore::new(CALLS_IN_FLIGHT) })
    }

    pub async fn post(&self, path: &str, token: Option<&Secret>, body: &Value) -> Result<Value> {
        let mut request = self.client.post(format!("{}/v1/{path}", self.address)).json(body);
        if let Some(token) = token {
            request = request.bearer_auth(token.expose());
        }
        if let Some(namespace) = &self.namespace {
            request = request.header("X-Vault-Namespace", namespace.as_str());
        }
        let _slot = self.slots.acquire().await?;
        let (status, text) = http::call("vault", request, LARGEST_REPLY).await?;
        let reply: Value = serde_json::from_str(&text).unwrap_or_default();
        let message = reply.pointer("/errors/0").and_then(Value::as_str).unwrap_or("no message");
        match status {
            StatusCode::OK => Ok(reply),
            StatusCode::FORBIDDEN if token.is_some() => bail!(TokenRefusal(path.to_owned())),
            StatusCode::FORBIDDEN | StatusCode::BAD_REQUEST if token.is_none() => {
                bail!(LoginRefusal(message.trim().to_owned()))
            }
            _ => bail!("{path}: HTTP {status}: {}", message.trim()),
        }
    }
}
