//! Removes token Secrets that have done their work, whether or not the cluster runs a token cleaner.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use kube::Client;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::controller::work_queue::Attempt;
use crate::issuer::TokenSecrets;
use crate::ledger::{Event, Ledger, NodeJoin, Nodes, RecordError, TokenEntry};

/// How often a record is looked at while it lists a token.
const PAUSE: Duration = Duration::from_secs(4);

/// The longest time between two reads of the Node of a token that has been used. The times double up to this, since
/// thousands of nodes may be slow to register at once.
const LONGEST_GAP: Duration = Duration::from_mins(1);

pub struct TokenCleaner {
    secrets: TokenSecrets,
    nodes: Nodes,
    /// There is an entry for each record that lists a token.
    progress: Mutex<HashMap<String, Progress>>,
}

#[derive(Default)]
struct Progress {
    /// The replaced tokens that this replica has already removed once.
    removed: HashSet<String>,
    /// The live token's ID, and when this replica first saw it.
    first_seen: Option<(String, Instant)>,
    /// Once that token is used: when its Node is read next, and the gap before that.
    next_read: Option<(Instant, Duration)>,
}

impl TokenCleaner {
    pub fn new(client: &Client) -> Self {
        Self { secrets: TokenSecrets::new(client), nodes: Nodes::new(client), progress: Mutex::default() }
    }

    pub async fn reconcile(&self, ledger: &Ledger, name: &str, record: Option<&NodeJoin>) -> Attempt {
        let mut progress = self.progress.lock().remove(name).unwrap_or_default();
        let Some(record) = record.filter(|record| record.state().has_tokens()) else { return Ok(None) };
        let outcome = self.remove_finished(ledger, record, &mut progress).await;
        self.progress.lock().insert(name.to_owned(), progress);
        outcome.map(|()| Some(PAUSE))
    }

    async fn remove_finished(&self, ledger: &Ledger, record: &NodeJoin, progress: &mut Progress) -> Result<()> {
        let state = record.state();
        let now = Timestamp::now();
        let mut finished = Vec::new();
        for token in state.ended_tokens() {
            // Remove it again at expiry, in case a slow join created the Secret after a faster one had replaced it.
            let has_expired = token.expires_at <= now;
            if has_expired || !progress.removed.contains(&token.id) {
                self.secrets.remove(&token.id).await?;
                progress.removed.insert(token.id.clone());
            }
            finished.extend(has_expired.then(|| token.id.clone()));
        }
        progress.removed.retain(|id| state.ended_tokens().iter().any(|token| token.id == *id));
        if let Some(token) = state.token() {
            if progress.first_seen.take_if(|(id, _)| *id != token.id).is_some() {
                progress.next_read = None;
            }
            let watched = progress.first_seen.get_or_insert_with(|| (token.id.clone(), Instant::now())).1.elapsed();
            // Our clock may be ahead of the issuer's, so we also wait out the token's lifetime on the monotonic clock.
            let lifetime = token.expires_at.duration_since(state.last_join_at().unwrap_or(token.expires_at));
            let has_expired = token.expires_at <= now && watched >= Duration::try_from(lifetime).unwrap_or_default();
            if has_expired || self.has_its_certificate(record.name(), token, progress).await? {
                self.secrets.remove(&token.id).await?;
                finished.push(token.id.clone());
            }
        }
        if !finished.is_empty()
            && let Err(RecordError::Store(error)) =
                ledger.record_after_last_seen(record.name(), &Event::ForgetTokens(finished)).await
        {
            return Err(error.into());
        }
        Ok(())
    }

    /// Whether the kubelet has its certificate, which a new heartbeat shows. Until then it needs the token to fetch the
    /// certificate. Heartbeats are compared with each other, never with our clock.
    async fn has_its_certificate(&self, node: &str, token: &TokenEntry, progress: &mut Progress) -> Result<bool> {
        if token.key_sha256.is_none() {
            return Ok(false);
        }
        let now = Instant::now();
        let (due, gap) = *progress.next_read.get_or_insert((now + PAUSE, PAUSE));
        if now < due {
            return Ok(false);
        }
        let gap = LONGEST_GAP.min(gap * 2);
        progress.next_read = Some((now + gap, gap));
        Ok(self.nodes.heartbeat(node).await?.is_some_and(|heartbeat| Some(heartbeat) != token.earlier_heartbeat))
    }
}
