//! Asks the cloud and the policy about machines that are already on record.

use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::admission::Admission;
use crate::authorizers::{Authorizers, Presence, Remembered};
use crate::ledger::{NodeJoin, NodeState, Record, StoreError, whole_second};
use crate::policy::{Ask, Grant, Policy};
use crate::settings::GoDuration;
use crate::wire::{CredentialKind, NodeName, Refusal};

/// The `lifecycle` block of the config file.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Settings {
    /// How often each replica asks the cloud about every machine on record.
    pub check_interval: GoDuration,
    /// How long a machine must stay absent from the cloud to count as gone.
    pub absence_grace: GoDuration,
    pub delete_stale_nodes: bool,
}

impl Default for Settings {
    fn default() -> Self {
        let minutes = |minutes: u64| GoDuration(Duration::from_mins(minutes));
        Self { check_interval: minutes(10), absence_grace: minutes(5), delete_stale_nodes: true }
    }
}

impl Admission {
    pub async fn review(&self, record: &Record) -> Result<Grant, Refusal> {
        review(&self.authorizers, &self.policy, record).await
    }

    /// Whether the name that a newcomer wants has just turned out to be a dead machine's.
    pub(crate) async fn frees(&self, grant: &Grant) -> Result<bool, Refusal> {
        let record = self.ledger.get(grant.proposed_name()?.as_str()).await?;
        let Some(record) = record.filter(|record| record.spec.has_live_owner() && record.spec.has_cloud()) else {
            return Ok(false);
        };
        let (record, presence) = self.check_presence(record).await?;
        if presence != Presence::Absent || !self.has_outlasted_grace(&record.spec) {
            return Ok(!record.spec.has_live_owner());
        }
        // Whether a node that still runs may be cut off depends on the rest of the fleet, which only a sweep sees.
        match self.ledger.node_state(record.name()).await {
            Ok(NodeState::Silent | NodeState::Deleted | NodeState::Unknown) => self.accept_absence(&record).await,
            Ok(NodeState::ControlPlane | NodeState::Running | NodeState::Unreadable) | Err(_) => Ok(false),
        }
    }

    /// Asks the cloud about the record's owner, and records any news. Absence alone makes no machine count as gone.
    pub async fn check_presence(&self, seen: Arc<NodeJoin>) -> Result<(Arc<NodeJoin>, Presence), Refusal> {
        let presence = self.authorizers.presence(&remembered(&seen.spec)).await?;
        Ok((self.update(seen, |record, now| record.observe(presence, now)).await?, presence))
    }

    pub fn has_outlasted_grace(&self, record: &Record) -> bool {
        let grace = SignedDuration::try_from(self.lifecycle.absence_grace.0).unwrap_or(SignedDuration::MAX);
        record.absent_since.is_some_and(|since| whole_second(Timestamp::now()).duration_since(since) > grace)
    }

    /// Takes an absent owner for gone, unless it has been seen again meanwhile. Returns whether it is gone.
    pub async fn accept_absence(&self, seen: &Arc<NodeJoin>) -> Result<bool, Refusal> {
        let accept = |record: &mut Record, now: Timestamp| {
            if record.absent_since == seen.spec.absent_since {
                record.mark_gone(now);
            }
        };
        Ok(!self.update(Arc::clone(seen), accept).await?.spec.has_live_owner())
    }

    /// Applies what the cloud said of `seen`, and returns the record as it is then.
    async fn update(
        &self,
        seen: Arc<NodeJoin>,
        change: impl Fn(&mut Record, Timestamp),
    ) -> Result<Arc<NodeJoin>, Refusal> {
        let now = whole_second(Timestamp::now());
        let apply = |record: &mut Record| {
            let was_gone = record.gone_at.is_some();
            // Ignore the answer if the machine has rejoined since we asked.
            if record.machine == seen.spec.machine && record.last_join_at == seen.spec.last_join_at {
                change(record, now);
            }
            (was_gone, record.clone())
        };
        if apply(&mut seen.spec.clone()).1 == seen.spec {
            return Ok(seen);
        }
        let name: NodeName = seen.name().parse().map_err(StoreError::Unavailable)?;
        let Some((was_gone, spec)) = self.ledger.amend(&name, apply).await? else { return Ok(seen) };
        if was_gone != spec.gone_at.is_some() {
            let action = if was_gone { "back" } else { "gone" };
            tracing::info!(target: "audit", node = seen.name(), machine = seen.spec.machine, action, "lifecycle");
        }
        let mut updated = NodeJoin::clone(&seen);
        updated.spec = spec;
        Ok(Arc::new(updated))
    }
}

/// What policy says of the record's owner now: it must still exist, and a rule must still match it.
pub async fn review(authorizers: &Authorizers, policy: &Policy, record: &Record) -> Result<Grant, Refusal> {
    let machine = policy.look_up(authorizers.recall(&remembered(record))?).await?;
    policy.review(machine, &latest_ask(record), Timestamp::now())
}

/// Stands in for the request where there is none.
pub fn latest_ask(record: &Record) -> Ask {
    let credential = if record.credential == "token" { CredentialKind::Token } else { CredentialKind::Certificate };
    Ask { source: record.source_address.parse().ok(), credential }
}

fn remembered(record: &Record) -> Remembered<'_> {
    Remembered {
        authorizer: &record.authorizer,
        id: &record.machine,
        provider_id: &record.provider_id,
        proven: &record.proven,
    }
}
