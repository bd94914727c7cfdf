//! The access token of the server's own VM, from its cloud's metadata service.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::TryFutureExt;
use reqwest::{Client, RequestBuilder, Url};
use serde::Deserialize;
use serde_json::Value;

use super::cache::Cache;
use super::http;
use crate::wire::Secret;

const LARGEST_REPLY: usize = 64 << 10;

/// A token is replaced this many seconds before it expires.
const MARGIN: u64 = 60;

pub struct HostToken {
    /// It uses no proxy, because a proxy must never see the token.
    client: Client,
    url: Url,
    header: (&'static str, &'static str),
    /// The token, and how long it is used.
    cache: Cache<Result<(Secret, Duration), String>>,
}

#[derive(Deserialize)]
struct TokenReply {
    access_token: Secret,
    /// Google gives a number, and Azure the same as text.
    expires_in: Value,
}

impl HostToken {
    /// `variable` is the environment variable that can name another host than the usual one.
    pub fn new(
        variable: &str,
        path: &str,
        query: &[(&str, &str)],
        header: (&'static str, &'static str),
    ) -> Result<Self> {
        let host = std::env::var(variable).ok().filter(|host| !host.is_empty());
        let host = host.as_deref().unwrap_or("169.254.169.254").trim_start_matches("http://").trim_end_matches('/');
        let mut url: Url =
            format!("http://{host}{path}").parse().with_context(|| format!("{variable} is not a host"))?;
        for (name, value) in query {
            url.query_pairs_mut().append_pair(name, value);
        }
        Ok(Self { client: http::client().no_proxy().build()?, url, header, cache: Cache::new(Duration::ZERO) })
    }

    pub async fn get(&self) -> Result<Secret> {
        let is_usable = |token: &Result<_, _>, age| token.as_ref().is_ok_and(|(_, lifetime)| age < *lifetime);
        let start = || {
            fetch(self.client.get(self.url.clone()).header(self.header.0, self.header.1))
                .map_err(|error| format!("cannot get an access token from the metadata server: {error:#}"))
        };
        Ok(self.cache.get(is_usable, start).await.map_err(anyhow::Error::msg)?.0)
    }

    /// Drops a token that the cloud has refused.
    pub fn forget(&self) {
        self.cache.clear();
    }
}

async fn fetch(request: RequestBuilder) -> Result<(Secret, Duration)> {
    let response = request.send().await?;
    ensure!(response.status().is_success(), "HTTP {}", response.status());
    let reply = serde_json::from_str(&http::text(response, LARGEST_REPLY).await?).ok();
    let TokenReply { access_token, expires_in } = reply.context("the reply is not a token")?;
    let seconds: u32 = expires_in.to_string().trim_matches('"').parse().context("the token has no lifetime")?;
    Ok((access_token, Duration::from_secs(u64::from(seconds).saturating_sub(MARGIN))))
}
