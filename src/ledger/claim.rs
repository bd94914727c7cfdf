//! A join's two steps in the ledger: find the machine's name, and then record its credentials under that name.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use super::object::NodeJoin;
use super::records::Ledger;
use super::state::{
    Details, Effect, Event, Issuance, Join, NameState, NodeSummary, Rejection, TokenEntry, Transition, apply,
};
use super::store::StoreError;
use crate::gates::Grant;
use crate::machine::{Evidence, Machine};
use crate::pki::CaUse;
use crate::policy::Assessment;
use crate::wire::{CredentialKind, NodeName, Reason, Refusal};

/// The name that a machine will have, if its record does not change before it is claimed.
pub struct Offer<'a> {
    grant: &'a Grant<'a>,
    name: NodeName,
    current: Option<Arc<NodeJoin>>,
    node: Option<NodeSummary>,
    /// What the join would do, as far as that is known before its credentials are made.
    trial: Option<Box<Transition>>,
}

/// Proof that a join is on record. Only [`Ledger::claim`] makes one.
pub struct Claim {
    name: NodeName,
    record: NodeJoin,
    ended_token: Option<String>,
}

impl Ledger {
    /// Works out the machine's name, and whether it may have it. This changes nothing.
    ///
    /// With `may_use_cache`, an offer can be based on the cache, since the write that follows is conditional. A refusal
    /// is always based on a fresh read.
    pub async fn offer<'a>(&self, grant: &'a Grant<'a>, may_use_cache: bool) -> Result<Offer<'a>, Refusal> {
        let facts = grant.machine().facts();
        let proposed = grant.assessment().proposed_name();
        let proposed_name = proposed.as_ref().ok().map(|name| name.as_str());
        let cached = self.find(&facts.id, proposed_name)?;
        if may_use_cache {
            match self.offer_from(grant, cached.clone()).await {
                // After a refusal, check again with fresh reads. The exception is an outage with no cached record to
                // blame, which more calls would only make worse.
                Err(refusal) if refusal.reason != Reason::LedgerUnavailable || cached.is_some() => {}
                outcome => return outcome,
            }
        }
        // Read the machine's other possible names too. The cache may lack a record that another replica has just made
        // under one of them.
        let names = cached.iter().map(|record| record.name()).chain(facts.names.values().map(String::as_str));
        let names: BTreeSet<&str> =
            names.filter(|name| Some(*name) != proposed_name && name.parse::<NodeName>().is_ok()).collect();
        for name in names {
            let record = match self.get(name).await {
                Err(StoreError::Duplicate { .. }) => continue,
                record => record?,
            };
            if let Some(own) = record.filter(|it| it.state().machine() == Some(&facts.id)) {
                return self.offer_from(grant, Some(own)).await;
            }
        }
        self.offer_from(grant, self.get(proposed?.as_str()).await?).await
    }

    /// Records the owner and its credentials in one write. `None` means that another write came first.
    pub async fn claim(&self, offer: Offer<'_>, issuance: Issuance, cas: CaUse) -> Result<Option<Claim>, Refusal> {
        let transition = self.apply_join(&offer, issuance, cas)?;
        let mut ended_token = None;
        for effect in transition.effects() {
            match effect {
                Effect::DeleteNode { uid } if !self.delete_stale_node(&offer, uid.clone()).await? => return Ok(None),
                Effect::DeleteTokenSecret(id) => ended_token = Some(id.clone()),
                Effect::DeleteNode { .. } | Effect::DeleteRecord => {}
            }
        }
        let Offer { grant, name, current, .. } = offer;
        let record = match self.write(name.as_str(), current.as_deref(), transition).await {
            Err(StoreError::Conflict) => return Ok(None),
            written => written?,
        };
        if let Some(proposed) = grant.assessment().proposed_name().ok().filter(|proposed| **proposed != name) {
            let machine = &grant.machine().facts().id;
            tracing::warn!(node = name.as_str(), %proposed, machine, "the machine keeps its name, though it would now get another");
        }
        Ok(Some(Claim { name, record, ended_token }))
    }

    /// Tries the join on this record, with credentials that are not made yet.
    async fn offer_from<'a>(&self, grant: &'a Grant<'a>, current: Option<Arc<NodeJoin>>) -> Result<Offer<'a>, Refusal> {
        let name = match &current {
            Some(record) => record.name().parse().map_err(StoreError::Unavailable)?,
            None => grant.assessment().proposed_name()?.clone(),
        };
        grant.assessment().check_name(&name)?;
        let request = &grant.machine().evidence().request;
        let placeholder = match request.credential {
            CredentialKind::Certificate => Issuance::Certificates(Vec::new()),
            CredentialKind::Token => Issuance::Token(TokenEntry::default()),
        };
        let is_owner = current.as_ref().is_some_and(|it| it.state().machine() == Some(&grant.machine().facts().id));
        if !is_owner {
            grant.assessment().check_new_name(&name)?;
        }
        let mut offer = Offer { grant, name, current, node: None, trial: None };
        offer.trial = Some(self.apply_join(&offer, placeholder.clone(), CaUse::default())?.into());
        // These checks cost API calls, so they come after all the others, and only where they matter.
        if !is_owner {
            self.check_not_revoked_elsewhere(grant).await?;
        }
        if !is_owner || (request.join_secret.is_none() && request.credential == CredentialKind::Certificate) {
            offer.node = self.node(offer.name.as_str()).await?;
            offer.trial = Some(self.apply_join(&offer, placeholder, CaUse::default())?.into());
        }
        Ok(offer)
    }

    fn apply_join(&self, offer: &Offer<'_>, issuance: Issuance, cas: CaUse) -> Result<Transition, Refusal> {
        let machine = offer.grant.machine();
        let assessment = offer.grant.assessment();
        let evidence = machine.evidence();
        let join = Join {
            machine: machine.facts().id.clone(),
            details: Details { cas, ..details_of(machine, assessment, Some(evidence)) },
            secret: evidence.request.join_secret.clone(),
            is_within_join_window: assessment.is_within_join_window(),
            allows_new_secret_after_restart: assessment.allows_new_secret_after_restart(),
            allows_new_secret_after_reinstall: assessment.allows_new_secret_after_reinstall(),
            issuance,
            lifetime: assessment.lifetime(evidence.request.credential),
            node: offer.node.clone(),
            may_delete_stale_node: self.deletes_stale_nodes,
        };
        let state = offer.current.as_deref().map(NodeJoin::state);
        apply(state, &Event::Join(join), self.now()).map_err(|rejection| rejection.into_refusal(&offer.name))
    }

    /// Refuses a machine whose Node was revoked under another name, with no owner on record.
    async fn check_not_revoked_elsewhere(&self, grant: &Grant<'_>) -> Result<(), Refusal> {
        let facts = grant.machine().facts();
        if facts.provider_id.as_str().is_empty() {
            return Ok(());
        }
        let short_names = facts.names.values().filter_map(|name| name.split('.').next());
        let aliases = short_names.chain([facts.provider_id.as_str()]);
        let names: Vec<String> = self.cache.read_last(|index| aliases.flat_map(|it| index.revoked_as(it)).collect())?;
        for name in names {
            if let Some(change) = self.get(&name).await?.as_ref().and_then(|it| it.state().revocation()) {
                let name = name.parse().map_err(StoreError::Unavailable)?;
                return Err(Rejection::Revoked { note: change.note.clone() }.into_refusal(&name));
            }
        }
        Ok(())
    }

    /// Deletes the Node that the earlier owner left. Returns false, and deletes nothing, if the record has changed.
    async fn delete_stale_node(&self, offer: &Offer<'_>, uid: Option<String>) -> Result<bool, Refusal> {
        let name = offer.name.as_str();
        let Some((nodes, earlier)) = self.nodes().zip(offer.current.as_ref()) else { return Ok(false) };
        // The record is read after the Node. If it has not changed, that Node cannot be a successor's.
        let latest = self.get(name).await?;
        if latest.is_none_or(|latest| latest.metadata.resource_version != earlier.metadata.resource_version) {
            return Ok(false);
        }
        nodes.delete(name, uid).await?;
        let machine = earlier.state().machine().unwrap_or_default();
        let successor = &offer.grant.machine().facts().id;
        tracing::info!(target: "audit", node = name, machine, successor, action = "delete-node", "lifecycle");
        if nodes.get(name).await?.is_some() {
            let why = "its earlier owner's Node is still being deleted".to_owned();
            return Err(Rejection::NameInUse { why }.into_refusal(&offer.name));
        }
        Ok(true)
    }
}

impl Offer<'_> {
    pub fn grant(&self) -> &Grant<'_> {
        self.grant
    }

    pub fn name(&self) -> &NodeName {
        &self.name
    }

    /// The addresses that its serving certificate may hold, besides those that its authorizer vouches for.
    pub fn addresses(&self) -> BTreeSet<IpAddr> {
        let is_allowed = |address: &IpAddr| self.grant.assessment().is_in_serving_addresses(address);
        self.trial.as_ref().map(|trial| trial.state().addresses_where(is_allowed)).unwrap_or_default()
    }

    /// Whether the claim will delete the Node that an earlier owner left.
    pub fn deletes_node(&self) -> bool {
        self.trial.iter().flat_map(|trial| trial.effects()).any(|effect| matches!(effect, Effect::DeleteNode { .. }))
    }

    /// The name's present state, if it has a record.
    pub fn state(&self) -> Option<&NameState> {
        self.current.as_deref().map(NodeJoin::state)
    }
}

impl Claim {
    pub fn name(&self) -> &NodeName {
        &self.name
    }

    pub fn record(&self) -> &NodeJoin {
        &self.record
    }

    /// The ID of the token that this join has replaced, whose Secret should now be deleted.
    pub fn ended_token(&self) -> Option<&str> {
        self.ended_token.as_deref()
    }

    /// Whether the record, as the store returned it, lists these credentials.
    pub fn covers(&self, issuance: &Issuance) -> bool {
        let state = self.record.state();
        match issuance {
            Issuance::Certificates(entries) => entries.iter().all(|entry| state.certificates().contains(entry)),
            Issuance::Token(entry) => state.token() == Some(entry),
        }
    }
}

/// What a record keeps about a machine. An adopted machine has shown no `evidence`.
pub fn details_of<How>(machine: &Machine<How>, assessment: &Assessment, evidence: Option<&Evidence>) -> Details {
    let facts = machine.facts();
    Details {
        authorizer: machine.authorizer().to_owned(),
        rule: assessment.rule().to_owned(),
        provider_id: Some(facts.provider_id.to_string()).filter(|id| !id.is_empty()),
        labels: assessment.computed_labels().cloned().unwrap_or_default(),
        source_address: evidence.map(|evidence| evidence.caller),
        mutual_tls: evidence.and_then(|evidence| evidence.mutual_tls.clone()),
        proven: machine.proven().clone(),
        started_at: facts.started_at,
        ..Details::default()
    }
}
