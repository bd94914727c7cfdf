//! Removes token Secrets that have done their work, whether or not the cluster runs a token cleaner.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use futures::StreamExt;
use jiff::Timestamp;
use kube::Client;
use tokio::time::Instant;

use crate::issuer::TokenSecrets;
use crate::ledger::{Ledger, NodeJoin, Nodes, TokenEntry};

const CONCURRENCY: usize = 16;
const PAUSE: Duration = Duration::from_secs(2);

pub async fn run(client: &Client, ledger: &Ledger) {
    let sweeper = Sweeper { secrets: TokenSecrets::new(client), nodes: Nodes::new(client), ledger };
    // Replaced tokens that this replica has already removed once.
    let mut removed = HashSet::new();
    // When this replica first saw each live token.
    let mut first_seen: HashMap<String, Instant> = HashMap::new();
    loop {
        let mut records = Vec::new();
        for name in ledger.names_with_tokens() {
            records.extend(ledger.last_seen(&name).await.ok().flatten());
        }
        let tokens = records.iter().filter_map(|record| record.spec.token.as_ref());
        first_seen = tokens
            .map(|token| (token.id.clone(), first_seen.get(&token.id).copied().unwrap_or_else(Instant::now)))
            .collect();
        let sweeps = futures::stream::iter(records).map(|record| {
            let (sweeper, removed, first_seen) = (&sweeper, &removed, &first_seen);
            async move {
                sweeper.sweep(&record, removed, first_seen).await.unwrap_or_else(|error| {
                    tracing::warn!(node = record.name(), cause = format!("{error:#}"), "cannot clean up a token yet");
                    Vec::new()
                })
            }
        });
        removed = sweeps.buffer_unordered(CONCURRENCY).flat_map(futures::stream::iter).collect().await;
        if let Err(error) = ledger.settle_contests().await {
            tracing::warn!(%error, "cannot withdraw a machine's second name yet");
        }
        tokio::time::sleep(PAUSE).await;
    }
}

struct Sweeper<'a> {
    secrets: TokenSecrets,
    nodes: Nodes,
    ledger: &'a Ledger,
}

impl Sweeper<'_> {
    /// Returns the IDs of the record's replaced tokens, all removed by now.
    async fn sweep(
        &self,
        record: &NodeJoin,
        removed: &HashSet<String>,
        first_seen: &HashMap<String, Instant>,
    ) -> anyhow::Result<Vec<String>> {
        let now = Timestamp::now();
        let mut finished = Vec::new();
        for token in &record.spec.replaced_tokens {
            // Again at expiry, in case a slow join created the Secret after a faster one had replaced it.
            let has_expired = token.expires_at <= now;
            if has_expired || !removed.contains(&token.id) {
                self.secrets.remove(&token.id).await?;
            }
            finished.extend(has_expired.then_some(&token.id));
        }
        // Our clock may be ahead of the issuer's, so we also wait out the token's lifetime on the monotonic clock.
        let has_expired = |token: &TokenEntry| {
            let lifetime = token.expires_at.duration_since(record.spec.last_join_at.unwrap_or(token.expires_at));
            let watched = first_seen.get(&token.id).map(Instant::elapsed).unwrap_or_default();
            token.expires_at <= now && watched >= Duration::try_from(lifetime).unwrap_or_default()
        };
        if let Some(token) = &record.spec.token
            && (has_expired(token) || self.has_served(record.name(), token).await?)
        {
            self.secrets.remove(&token.id).await?;
            finished.push(&token.id);
        }
        if !finished.is_empty() {
            self.ledger
                .amend(&record.name().parse().map_err(anyhow::Error::msg)?, |record| {
                    finished.iter().for_each(|id| record.forget_token(id))
                })
                .await?;
        }
        Ok(record.spec.replaced_tokens.iter().map(|token| token.id.clone()).collect())
    }

    /// The kubelet needs its token to collect the certificate, and the certificate to report. Heartbeats are compared
    /// with each other, never with our clock.
    async fn has_served(&self, node: &str, token: &TokenEntry) -> anyhow::Result<bool> {
        if token.key_sha256.is_none() {
            return Ok(false);
        }
        Ok(self.nodes.heartbeat(node).await?.is_some_and(|heartbeat| Some(heartbeat) != token.earlier_heartbeat))
    }
}
