//! Puts a join on record.

use std::time::Duration;

use jiff::Timestamp;

use super::{CertificateEntry, Ledger, NodeJoin, Offer, Record, StoreError, TokenEntry, whole_second};
use crate::policy::Grant;
use crate::wire::{NodeName, Reason, Refusal};

/// A record keeps every live credential. Past this many, a machine gets no more than [`SLOW_JOINS_PER_TTL`] in one
/// lifetime, which keeps the record far below etcd's size limit and never locks the machine out.
const FREE_CREDENTIALS: usize = 128;
const SLOW_JOINS_PER_TTL: u32 = 512;

/// What a join is about to hand out, as the ledger will record it.
pub enum Issuance {
    /// Empty if another signer is about to be asked. [`Ledger::add_certificates`] then follows the claim.
    Certificates(Vec<CertificateEntry>),
    Token(TokenEntry),
}

/// Proof that a join is on record. Only [`Ledger::claim`] makes one.
pub struct Claim {
    name: NodeName,
    record: NodeJoin,
    replaced_token: Option<String>,
}

impl Claim {
    pub fn name(&self) -> &NodeName {
        &self.name
    }

    pub fn record(&self) -> &NodeJoin {
        &self.record
    }

    /// The ID of the token that this join put an end to.
    pub fn replaced_token(&self) -> Option<&str> {
        self.replaced_token.as_deref()
    }

    pub fn covers(&self, issuance: &Issuance) -> bool {
        let record = &self.record.spec;
        match issuance {
            Issuance::Certificates(entries) => entries.iter().all(|entry| record.certificates.contains(entry)),
            Issuance::Token(entry) => record.token.as_ref() == Some(entry),
        }
    }
}

impl Ledger {
    /// Records the owner and the credentials in one write. `None` means that another write came first.
    pub async fn claim(&self, offer: Offer<'_>, issuance: &Issuance) -> Result<Option<Claim>, Refusal> {
        let now = whole_second(Timestamp::now());
        let Offer { grant, name, secret, current } = offer;
        let mut spec = current.as_ref().map(|current| current.spec.clone()).unwrap_or_default();
        let replaced_token = spec.token.as_ref().map(|token| token.id.clone());
        let machine = &grant.machine().facts().id;
        if spec.machine != *machine || !secret.is_some_and(|secret| spec.has_secret(secret)) {
            spec.hand_to(machine, secret, now);
        }
        enter(&mut spec, grant, issuance, now)?;
        let record = match self.write(&name, current.as_deref(), spec).await {
            Err(StoreError::Conflict) => return Ok(None),
            written => written?,
        };
        if let Some(proposed) = grant.proposed_name().ok().filter(|proposed| **proposed != name) {
            tracing::warn!(node = name.as_str(), %proposed, machine, "the machine keeps its name, though it would now get another");
        }
        Ok(Some(Claim { name, record, replaced_token }))
    }

    /// Records certificates that were signed after their claim, if the claim still holds.
    pub async fn add_certificates(&self, claim: &Claim, entries: &[CertificateEntry]) -> Result<(), StoreError> {
        let owner = &claim.record.spec;
        let add = |record: &mut Record| {
            let holds = record.machine == owner.machine && record.secret_hash == owner.secret_hash;
            if holds { &mut record.certificates } else { &mut record.cut_off }.extend_from_slice(entries);
            holds
        };
        self.amend(&claim.name, add).await?.filter(|holds| *holds).map(drop).ok_or(StoreError::Conflict)
    }
}

/// Adds a join to a record.
fn enter(record: &mut Record, grant: &Grant, issuance: &Issuance, now: Timestamp) -> Result<(), Refusal> {
    record.drop_expired(now);
    let (live, ttl) = match issuance {
        Issuance::Certificates(_) => (record.certificates.len(), grant.certificate_ttl()),
        Issuance::Token(_) => (record.replaced_tokens.len(), grant.token_ttl()),
    };
    let since_last =
        Duration::try_from(now.duration_since(record.last_join_at.unwrap_or_default())).unwrap_or_default();
    let wait = (ttl / SLOW_JOINS_PER_TTL).saturating_sub(since_last);
    if live >= FREE_CREDENTIALS && !wait.is_zero() {
        let detail =
            format!("This machine already has {live} live credentials. Find out why it keeps asking for more.");
        return Err(Refusal::new(Reason::RateLimited, detail).after(wait));
    }

    record.end_token();
    record.credential = match issuance {
        Issuance::Certificates(entries) => {
            record.certificates.extend_from_slice(entries);
            "certificate".to_owned()
        }
        Issuance::Token(entry) => {
            record.token = Some(entry.clone());
            "token".to_owned()
        }
    };
    record.describe(grant);
    (record.last_join_at, record.released_until) = (Some(now), None);
    Ok(())
}
