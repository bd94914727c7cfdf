//! Decides whether a machine may have a name.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::{Ledger, NodeJoin, Record, StoreError, nodes};
use crate::policy::Grant;
use crate::wire::{JoinSecret, NodeName, Reason, Refusal};

/// Two sources can give one start slightly different times, and that must not look like a restart.
const SAME_START: SignedDuration = SignedDuration::from_secs(30);

/// The name that a machine will have, if nothing changes before it is claimed.
pub struct Offer<'a> {
    pub(super) grant: &'a Grant,
    pub(super) name: NodeName,
    pub(super) secret: Option<&'a JoinSecret>,
    pub(super) current: Option<Arc<NodeJoin>>,
}

impl Offer<'_> {
    pub fn grant(&self) -> &Grant {
        self.grant
    }

    pub fn name(&self) -> &NodeName {
        &self.name
    }
}

impl Ledger {
    /// Works out the machine's name, and whether it may have it. A first try goes by the cache, since the write
    /// that follows is conditional. A refusal never does.
    pub async fn offer<'a>(
        &self,
        grant: &'a Grant,
        secret: Option<&'a JoinSecret>,
        first_try: bool,
    ) -> Result<Offer<'a>, Refusal> {
        let facts = grant.machine().facts();
        let proposed = grant.proposed_name().map_or("", NodeName::as_str);
        let recalled = self.store.recall(&facts.id, proposed).await?;
        if first_try {
            match self.judge(grant, secret, recalled.clone()).await {
                // With no record to be stale, this is an outage, which more calls would only make worse.
                Err(refusal) if refusal.reason != Reason::LedgerUnavailable || recalled.is_some() => {}
                outcome => return outcome,
            }
        }
        // The cache may lack a record that another replica has just made, under a name that another rule gives.
        let names = recalled.iter().map(|record| record.name()).chain(facts.names.values().map(String::as_str));
        let names: BTreeSet<&str> =
            names.filter(|name| *name != proposed && name.parse::<NodeName>().is_ok()).collect();
        for name in names {
            if let Some(own) = self.store.get(name).await?.filter(|record| record.spec.machine == facts.id) {
                return self.judge(grant, secret, Some(own)).await;
            }
        }
        self.judge(grant, secret, self.store.get(grant.proposed_name()?.as_str()).await?).await
    }

    async fn judge<'a>(
        &self,
        grant: &'a Grant,
        secret: Option<&'a JoinSecret>,
        current: Option<Arc<NodeJoin>>,
    ) -> Result<Offer<'a>, Refusal> {
        let name = match &current {
            Some(record) => record.name().parse().map_err(StoreError::Unavailable)?,
            None => grant.proposed_name()?.clone(),
        };
        grant.check_name(&name)?;
        let (none, now) = (Record::default(), Timestamp::now());
        let record = current.as_ref().map_or(&none, |current| &current.spec);
        record.check_not_revoked(&name)?;
        if secret.is_some_and(|secret| record.is_voided(&grant.machine().facts().id, secret)) {
            let detail = "The admin has voided this join secret. Make a new one: node-join does so by itself.";
            return Err(Refusal::new(Reason::SecretVoided, detail));
        }
        if record.machine == grant.machine().facts().id {
            let is_known =
                secret.is_some_and(|secret| record.has_secret(secret)) || (record.may_repeat && grant.may_be_first());
            if !(is_known || record.is_released(now) || has_restarted(grant, record)) {
                return Err(Refusal::already_joined(&name));
            }
        } else if !record.is_free(now) {
            return Err(name_in_use(&name, format!("it belongs to {}", record.machine)));
        } else if !(grant.may_be_first() || record.is_released(now)) {
            let detail = format!(
                "This machine started too long ago for a first join. Stop and start it, or have the admin run \
                 `node-authorizer nodes release {name}`."
            );
            return Err(Refusal::new(Reason::JoinWindowClosed, detail));
        } else {
            self.check_not_revoked_elsewhere(grant).await?;
            self.clear_the_way(grant, &name, current.as_deref()).await?;
        }
        Ok(Offer { grant, name, secret, current })
    }

    /// Refuses a machine whose Node was revoked under another name, with no owner on record.
    async fn check_not_revoked_elsewhere(&self, grant: &Grant) -> Result<(), Refusal> {
        let facts = grant.machine().facts();
        if facts.provider_id.as_str().is_empty() {
            return Ok(());
        }
        let short_names = facts.names.values().filter_map(|name| name.split('.').next());
        let names: Vec<String> =
            short_names.chain([facts.provider_id.as_str()]).flat_map(|alias| self.store.revoked_as(alias)).collect();
        for name in names {
            if let Some(record) = self.store.get(&name).await? {
                record.spec.check_not_revoked(&name.parse().map_err(StoreError::Unavailable)?)?;
            }
        }
        Ok(())
    }

    /// Refuses a name whose Node is someone else's, and deletes one that the earlier owner left.
    async fn clear_the_way(&self, grant: &Grant, name: &NodeName, earlier: Option<&NodeJoin>) -> Result<(), Refusal> {
        let Some(api) = &self.nodes else { return Ok(()) };
        let Some(node) = api.get(name.as_str()).await? else { return Ok(()) };
        let Some(objection) = nodes::objection(&node, &grant.machine().facts().provider_id) else { return Ok(()) };
        let earlier = earlier.filter(|earlier| nodes::is_left_by(&node, &earlier.spec));
        let earlier = earlier.ok_or_else(|| name_in_use(name, objection))?;
        if !self.deletes_stale_nodes {
            return Err(name_in_use(
                name,
                "its earlier owner's Node is still there, and lifecycle.deleteStaleNodes is off",
            ));
        }
        // The record is read after the Node. If it has not changed, that Node cannot be a successor's.
        let latest = self.store.get(name.as_str()).await?;
        if latest.is_none_or(|latest| latest.metadata.resource_version != earlier.metadata.resource_version) {
            return Err(StoreError::Conflict.into());
        }
        api.delete(&node).await?;
        let (machine, successor) = (&earlier.spec.machine, &grant.machine().facts().id);
        tracing::info!(target: "audit", node = name.as_str(), machine, successor, action = "delete-node", "lifecycle");
        match api.get(name.as_str()).await? {
            Some(_) => Err(name_in_use(name, "its earlier owner's Node is still being deleted")),
            None => Ok(()),
        }
    }
}

/// Whether the rule lets this machine pick a new secret, the cloud having confirmed a start since its latest join.
fn has_restarted(grant: &Grant, record: &Record) -> bool {
    let starts = grant.machine().facts().started_at.zip(record.started_at);
    grant.allows_new_secret_after_restart()
        && grant.may_be_first()
        && !record.secret_hash.is_empty()
        && starts.is_some_and(|(latest, recorded)| latest.duration_since(recorded) > SAME_START)
}

fn name_in_use(name: &NodeName, why: impl std::fmt::Display) -> Refusal {
    let detail = format!(
        "Another machine has the name {name}. Try again: it passes on once that one is gone. Where no cloud can say so, \
         the admin runs `node-authorizer nodes release {name}`."
    );
    Refusal::new(Reason::NameInUse, detail).because(why).after(Duration::from_secs(10))
}
