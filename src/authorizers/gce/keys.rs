//! Fetches and caches Google's signing keys. Google's cache headers are ignored, because they have said both a week
//! (across a rotation) and zero.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jsonwebtoken::DecodingKey;
use reqwest::{Client, Url};
use serde::Deserialize;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use crate::cloud::cache::Cache;
use crate::cloud::http;
use crate::wire::{Reason, Refusal};

/// The age at which the keys are fetched again, and so how soon a key that Google has withdrawn stops working.
const REFRESH_AFTER: Duration = Duration::from_mins(15);

/// The least time between two fetches, however many unknown key IDs callers make up.
const PAUSE: Duration = Duration::from_secs(2);

/// How many callers with an unknown key may wait for the next fetch. Each holds a connection meanwhile.
const MOST_WAITING: usize = 32;

const LARGEST_REPLY: usize = 256 << 10;

type KeySet = HashMap<String, Arc<DecodingKey>>;

pub struct Keys {
    client: Client,
    url: Url,
    max_age: Duration,
    cache: Cache<Fetch>,
    waiting: Semaphore,
}

/// What is known after a fetch.
#[derive(Clone)]
struct Fetch {
    began_at: Instant,
    failure: Option<String>,
    /// The last good set, and when its fetch began.
    keys: Option<(Instant, Arc<KeySet>)>,
}

impl Fetch {
    fn key(&self, id: &str) -> Option<Arc<DecodingKey>> {
        self.keys.as_ref()?.1.get(id).cloned()
    }

    fn has_keys_newer_than(&self, age: Duration) -> bool {
        self.keys.as_ref().is_some_and(|(at, _)| at.elapsed() < age)
    }
}

impl Keys {
    pub fn new(client: Client, url: Url, max_age: Duration) -> Self {
        Self { client, url, max_age, cache: Cache::new(PAUSE), waiting: Semaphore::new(MOST_WAITING) }
    }

    /// Returns the key with this ID. `None` means that a fetch which began after this call did not find it.
    pub async fn get(&self, id: &str) -> Result<Option<Arc<DecodingKey>>, Refusal> {
        let asked_at = Instant::now();
        let usable = self.cache.latest().filter(|latest| latest.has_keys_newer_than(self.max_age));
        if let Some(latest) = usable.as_ref().filter(|latest| latest.key(id).is_some()) {
            // One caller refreshes an ageing set, and the others do not wait for it.
            let is_due = !latest.has_keys_newer_than(REFRESH_AFTER.min(self.max_age / 2));
            let must_fetch = is_due && self.cache.has_been_idle_for(PAUSE);
            return Ok(if must_fetch { self.fetch_since(asked_at).await.key(id) } else { latest.key(id) });
        }

        // Limit the number of waiters only while we have usable keys. Until then, legitimate callers must wait too.
        let place = self.waiting.try_acquire();
        if place.is_err() && usable.is_some() {
            let detail = "Too many tokens name keys that are not known yet. Try again.";
            return Err(Refusal::new(Reason::RateLimited, detail));
        }
        let mut fetch = self.fetch_since(asked_at).await;
        if fetch.began_at < asked_at && fetch.failure.is_none() && fetch.key(id).is_none() {
            fetch = self.fetch_since(asked_at).await;
        }
        match &fetch.failure {
            Some(cause) => Err(Refusal::outage(Reason::CloudUnavailable, cause)),
            None => Ok(fetch.key(id)),
        }
    }

    /// Returns a fetch that began since `time`, or else the one that is under way.
    async fn fetch_since(&self, time: Instant) -> Fetch {
        let (client, url) = (self.client.clone(), self.url.clone());
        let known = self.cache.latest().and_then(|latest| latest.keys);
        let fetch = async move {
            let began_at = Instant::now();
            match fetch_keys(&client, &url).await {
                Ok(keys) => Fetch { began_at, failure: None, keys: Some((began_at, Arc::new(keys))) },
                Err(error) => {
                    let cause = format!("cannot fetch Google's keys from {url}: {error:#}");
                    tracing::warn!("{cause}");
                    Fetch { began_at, failure: Some(cause), keys: known }
                }
            }
        };
        self.cache.get(|latest, _| latest.began_at >= time, || fetch).await
    }
}

async fn fetch_keys(client: &Client, url: &Url) -> Result<KeySet> {
    #[derive(Deserialize)]
    struct Set {
        keys: Vec<Jwk>,
    }

    /// Every field is optional, so that a key of some new kind does not make the whole set unreadable.
    #[derive(Deserialize)]
    struct Jwk {
        kid: Option<String>,
        n: Option<String>,
        e: Option<String>,
    }

    let (status, body) = http::call("google-keys", client.get(url.clone()), LARGEST_REPLY).await?;
    ensure!(status.is_success(), "HTTP {status}");
    let set: Set = serde_json::from_str(&body).context("it is not a key set")?;
    let usable = |key: Jwk| Some((key.kid?, Arc::new(DecodingKey::from_rsa_components(&key.n?, &key.e?).ok()?)));
    let keys: HashMap<_, _> = set.keys.into_iter().filter_map(usable).collect();
    ensure!(!keys.is_empty(), "it has no RSA key");
    Ok(keys)
}
