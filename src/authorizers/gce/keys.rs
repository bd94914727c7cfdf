//! Fetches and caches Google's signing keys. Google's cache headers are ignored, because they have said both a week
//! (across a rotation) and zero.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jsonwebtoken::DecodingKey;
use reqwest::{Client, Url};
use serde::Deserialize;
use tokio::sync::{Mutex, RwLock, Semaphore};
use tokio::time::Instant;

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
    /// The last good set, and when it was fetched.
    known: RwLock<Option<(Instant, KeySet)>>,
    /// When the latest fetch began, and how it ended. Held while one runs.
    latest: Mutex<Option<(Instant, Result<(), String>)>>,
    waiting: Semaphore,
}

impl Keys {
    pub fn new(client: Client, url: Url, max_age: Duration) -> Self {
        Self {
            client,
            url,
            max_age,
            known: RwLock::default(),
            latest: Mutex::default(),
            waiting: Semaphore::new(MOST_WAITING),
        }
    }

    /// Returns the key with this ID. `None` means that a fetch which began after this call did not find it.
    pub async fn get(&self, id: &str) -> Result<Option<Arc<DecodingKey>>, Refusal> {
        let asked_at = Instant::now();
        let refresh_after = REFRESH_AFTER.min(self.max_age / 2);
        if let Some((age, key)) = self.cached(id).await.filter(|(age, _)| *age < self.max_age) {
            // One caller refreshes an ageing set, and the others do not wait for it.
            if age >= refresh_after
                && let Ok(mut latest) = self.latest.try_lock()
                && latest.as_ref().is_none_or(|(began, _)| began.elapsed() >= PAUSE)
            {
                *latest = Some(self.refresh().await);
                return Ok(self.cached(id).await.map(|(_, key)| key));
            }
            return Ok(Some(key));
        }

        // Limit the number of waiters only while we have usable keys. Until then, legitimate callers must wait too.
        let place = self.waiting.try_acquire();
        if place.is_err() && self.known.read().await.as_ref().is_some_and(|(at, _)| at.elapsed() < self.max_age) {
            return Err(Refusal::new(
                Reason::RateLimited,
                "Too many tokens name keys that are not known yet. Try again.",
            ));
        }
        let mut latest = self.latest.lock().await;
        if latest.as_ref().is_none_or(|(began, _)| *began < asked_at) {
            // A fetch that was already under way may have brought the key.
            if let Some((_, key)) = self.cached(id).await.filter(|(age, _)| *age < self.max_age) {
                return Ok(Some(key));
            }
            tokio::time::sleep_until(latest.as_ref().map_or(asked_at, |(began, _)| *began + PAUSE)).await;
            *latest = Some(self.refresh().await);
        }
        match latest.as_ref() {
            Some((_, Err(cause))) => Err(Refusal::outage(Reason::CloudUnavailable, cause)),
            _ => Ok(self.cached(id).await.map(|(_, key)| key)),
        }
    }

    async fn cached(&self, id: &str) -> Option<(Duration, Arc<DecodingKey>)> {
        let known = self.known.read().await;
        let (fetched_at, keys) = known.as_ref()?;
        Some((fetched_at.elapsed(), Arc::clone(keys.get(id)?)))
    }

    async fn refresh(&self) -> (Instant, Result<(), String>) {
        let began = Instant::now();
        match self.fetch().await {
            Ok(keys) => {
                *self.known.write().await = Some((began, keys));
                (began, Ok(()))
            }
            Err(error) => {
                let cause = format!("cannot fetch Google's keys from {}: {error:#}", self.url);
                tracing::warn!("{cause}");
                (began, Err(cause))
            }
        }
    }

    async fn fetch(&self) -> Result<KeySet> {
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

        let (status, body) = http::call("google-keys", self.client.get(self.url.clone()), LARGEST_REPLY).await?;
        ensure!(status.is_success(), "HTTP {status}");
        let set: Set = serde_json::from_str(&body).context("it is not a key set")?;
        let usable = |key: Jwk| Some((key.kid?, Arc::new(DecodingKey::from_rsa_components(&key.n?, &key.e?).ok()?)));
        let keys: HashMap<_, _> = set.keys.into_iter().filter_map(usable).collect();
        ensure!(!keys.is_empty(), "it has no RSA key");
        Ok(keys)
    }
}
