//! Removes token Secrets that have done their work, whether or not the cluster runs a token cleaner.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use futures::StreamExt;
use jiff::Timestamp;
use kube::Client;
use tokio::time::Instant;

use crate::issuer::TokenSecrets;
use crate::ledger::{Event, Ledger, NodeJoin, Nodes, RecordError, TokenEntry};

const CONCURRENCY: usize = 16;
const PAUSE: Duration = Duration::from_secs(2);

pub async fn run(client: &Client, ledger: &Ledger) {
    let sweeper = Sweeper { secrets: TokenSecrets::new(client), nodes: Nodes::new(client), ledger };
    // Replaced tokens that this replica has already removed once.
    let mut removed = HashSet::new();
    // When this replica first saw each live token.
    let mut first_seen: HashMap<String, Instant> = HashMap::new();
    loop {
        // Each record is unpacked only for its own sweep, since a storm leaves thousands that have tokens.
        let sweeps = futures::stream::iter(ledger.names_with_tokens()).map(|name| {
            let (sweeper, removed, first_seen) = (&sweeper, &removed, &first_seen);
            async move {
                let record = ledger.last_seen(&name).await.ok().flatten()?;
                let seen_at = |token: &TokenEntry| first_seen.get(&token.id).copied().unwrap_or_else(Instant::now);
                let live = record.state().token().map(|token| (token.id.clone(), seen_at(token)));
                let replaced = sweeper.sweep(&record, removed, first_seen).await.unwrap_or_else(|error| {
                    tracing::warn!(node = name, cause = format!("{error:#}"), "cannot clean up a token yet");
                    Vec::new()
                });
                Some((live, replaced))
            }
        });
        let (live, replaced): (Vec<_>, Vec<_>) =
            sweeps.buffer_unordered(CONCURRENCY).flat_map(futures::stream::iter).unzip().await;
        first_seen = live.into_iter().flatten().collect();
        removed = replaced.into_iter().flatten().collect();
        if let Err(error) = ledger.withdraw_second_names().await {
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
    /// Removes the Secrets of the record's finished tokens. Returns the IDs of its replaced tokens, which are all
    /// removed.
    async fn sweep(
        &self,
        record: &NodeJoin,
        removed: &HashSet<String>,
        first_seen: &HashMap<String, Instant>,
    ) -> anyhow::Result<Vec<String>> {
        let now = Timestamp::now();
        let mut finished = Vec::new();
        for token in record.state().ended_tokens() {
            // Remove it again at expiry, in case a slow join created the Secret after a faster one had replaced it.
            let has_expired = token.expires_at <= now;
            if has_expired || !removed.contains(&token.id) {
                self.secrets.remove(&token.id).await?;
            }
            finished.extend(has_expired.then(|| token.id.clone()));
        }
        // Our clock may be ahead of the issuer's, so we also wait out the token's lifetime on the monotonic clock.
        let has_expired = |token: &TokenEntry| {
            let lifetime = token.expires_at.duration_since(record.state().last_join_at().unwrap_or(token.expires_at));
            let watched = first_seen.get(&token.id).map(Instant::elapsed).unwrap_or_default();
            token.expires_at <= now && watched >= Duration::try_from(lifetime).unwrap_or_default()
        };
        if let Some(token) = record.state().token()
            && (has_expired(token) || self.is_finished_with(record.name(), token).await?)
        {
            self.secrets.remove(&token.id).await?;
            finished.push(token.id.clone());
        }
        if !finished.is_empty()
            && let Err(RecordError::Store(error)) =
                self.ledger.record(record.name(), &Event::ForgetTokens(finished)).await
        {
            return Err(error.into());
        }
        Ok(record.state().ended_tokens().iter().map(|token| token.id.clone()).collect())
    }

    /// Whether the kubelet has its certificate, which a new heartbeat shows. Until then it needs the token to fetch the
    /// certificate. Heartbeats are compared with each other, never with our clock.
    async fn is_finished_with(&self, node: &str, token: &TokenEntry) -> anyhow::Result<bool> {
        if token.key_sha256.is_none() {
            return Ok(false);
        }
        Ok(self.nodes.heartbeat(node).await?.is_some_and(|heartbeat| Some(heartbeat) != token.earlier_heartbeat))
    }
}
