//! Records whether the machines on record still exist, so that the names of those that are gone can pass on.

use std::sync::Arc;
use std::time::Duration;

use jiff::SignedDuration;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::authorizers::Authorizers;
use crate::gates::Grant;
use crate::ledger::{Event, Ledger, NameState, NodeJoin, Offer, Owner, RecordError, Rejection, apply};
use crate::machine::NodeState;
use crate::machine::Presence;
use crate::settings::GoDuration;
use crate::system::time::now_to_the_second;
use crate::telemetry::join_trace::JoinTrace;
use crate::telemetry::metrics::timed;
use crate::wire::{NodeName, Reason, Refusal};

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

pub struct Lifecycle<'a> {
    pub authorizers: &'a Authorizers,
    pub ledger: &'a Ledger,
    pub settings: Settings,
}

impl Lifecycle<'_> {
    /// Asks the ledger for the machine's name. If another machine has it, the cloud is asked whether that one is gone.
    pub async fn find_name<'g>(
        &self,
        grant: &'g Grant<'g>,
        may_use_cache: bool,
        trace: &mut JoinTrace,
    ) -> Result<Offer<'g>, Refusal> {
        let mut offer = timed("name", self.ledger.offer(grant, may_use_cache)).await;
        if offer.as_ref().is_err_and(|refusal| refusal.reason == Reason::NameInUse)
            && self.try_to_free(grant.assessment().proposed_name()?).await?
        {
            offer = timed("name", self.ledger.offer(grant, false)).await;
        }
        offer.inspect(|offer| trace.node = Some(offer.name().to_string()))
    }

    /// Asks the cloud about the owner of a name that a newcomer wants. Returns whether that owner is gone.
    async fn try_to_free(&self, name: &NodeName) -> Result<bool, Refusal> {
        let record = self.ledger.get(name.as_str()).await?;
        let Some(record) = record.filter(|record| record.state().owner().is_some_and(Owner::has_cloud)) else {
            return Ok(false);
        };
        // The reconciler may have seen the owner go since the newcomer was refused.
        if record.state().live_owner().is_none() {
            return Ok(true);
        }
        let (record, presence) = self.check_presence(record).await?;
        if presence != Presence::Absent || !self.has_outlasted_grace(record.state()) {
            return Ok(record.state().live_owner().is_none());
        }
        // Whether a node that still runs may be cut off depends on the rest of the fleet, which only a round sees.
        match self.ledger.node_state(record.name()).await {
            Ok(NodeState::Silent | NodeState::Deleted | NodeState::Unknown) => self.accept_absence(&record).await,
            Ok(NodeState::ControlPlane | NodeState::Running | NodeState::Unreadable) | Err(_) => Ok(false),
        }
    }

    /// Asks the cloud about the record's owner, and records any change. Absence alone makes no machine count as gone.
    pub async fn check_presence(&self, seen: Arc<NodeJoin>) -> Result<(Arc<NodeJoin>, Presence), Refusal> {
        let Some(owner) = seen.state().owner() else { return Ok((seen, Presence::Gone)) };
        let presence = self.authorizers.presence(&owner.stored_machine()).await?;
        Ok((self.record_presence(seen, presence).await?, presence))
    }

    pub async fn record_presence(&self, seen: Arc<NodeJoin>, presence: Presence) -> Result<Arc<NodeJoin>, Refusal> {
        let Some(owner) = seen.state().owner() else { return Ok(seen) };
        let event = Event::Observe { owner: owner.version(), presence };
        self.record(seen, &event).await
    }

    /// A kops node may ask again until its kubelet first reports. Records that it has, so that the node cannot, even
    /// after its Node is deleted.
    pub async fn check_kubelet(&self, seen: Arc<NodeJoin>) -> Result<Arc<NodeJoin>, Refusal> {
        let Some(owner) = seen.state().live_owner().filter(|owner| owner.awaits_kubelet()) else { return Ok(seen) };
        let Some(node) = self.ledger.node(seen.name()).await? else { return Ok(seen) };
        let event = Event::SeeNode { owner: owner.version(), node };
        self.record(seen, &event).await
    }

    pub fn has_outlasted_grace(&self, state: &NameState) -> bool {
        let grace = SignedDuration::try_from(self.settings.absence_grace.0).unwrap_or(SignedDuration::MAX);
        let absent_since = state.owner().and_then(Owner::absent_since);
        absent_since.is_some_and(|since| now_to_the_second().duration_since(since) > grace)
    }

    /// Counts an absent owner as gone, unless it has been seen again meanwhile. Returns whether it is gone.
    pub async fn accept_absence(&self, seen: &Arc<NodeJoin>) -> Result<bool, Refusal> {
        let Some(owner) = seen.state().owner() else { return Ok(true) };
        let Some(since) = owner.absent_since() else { return Ok(false) };
        let event = Event::AcceptAbsence { owner: owner.version(), since };
        Ok(self.record(Arc::clone(seen), &event).await?.state().live_owner().is_none())
    }

    /// Records an event about the owner, and returns the record as it is then.
    async fn record(&self, seen: Arc<NodeJoin>, event: &Event) -> Result<Arc<NodeJoin>, Refusal> {
        // Most answers change nothing, and those cost no call to the API server.
        if apply(Some(seen.state()), event, now_to_the_second()).is_ok_and(|next| next.state() == seen.state()) {
            return Ok(seen);
        }
        let recorded = match self.ledger.record(seen.name(), event).await {
            Err(RecordError::Rejected(Rejection::NoRecord)) => return Ok(seen),
            recorded => recorded.map_err(|error| Refusal::outage(Reason::LedgerUnavailable, error))?,
        };
        let is_gone = recorded.after.state().live_owner().is_none();
        if recorded.before.is_some_and(|before| before.state().live_owner().is_none() != is_gone) {
            let action = if is_gone { "gone" } else { "back" };
            tracing::info!(target: "audit", node = seen.name(), machine = seen.state().machine(), action, "lifecycle");
        }
        Ok(recorded.after)
    }
}
