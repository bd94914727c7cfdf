//! Asks the plug-in about a proof or a machine. It gives facts, and every decision stays with the server.

use std::sync::Arc;

use anyhow::anyhow;
use async_trait::async_trait;
use serde::de::IgnoredAny;
use serde_json::json;

use super::plugin::{Plugin, fault};
use super::reply::{Declaration, LookupReply, RefusalReason, VerifyReply};
use crate::authorizers::entry::AuthorizerParts;
use crate::machine::{Diagnosis, Evidence, Facts, Inventory, Presence, RuleValues, Verifier};
use crate::text::printable;
use crate::wire::{ProviderId, Reason, Refusal};

struct External {
    plugin: Plugin,
    declaration: Declaration,
}

pub fn build(plugin: Plugin, declaration: Declaration) -> AuthorizerParts {
    let looks_up = declaration.scheme.is_some();
    let external = Arc::new(External { plugin, declaration });
    AuthorizerParts { inventory: looks_up.then(|| Arc::clone(&external) as _), verifier: external }
}

#[async_trait]
impl Verifier for External {
    async fn verify(&self, evidence: &Evidence) -> Result<Facts, Refusal> {
        let proof = evidence.proof()?;
        let request = json!({
            "proof": proof,
            "binding": evidence.binding,
            "caller": evidence.caller,
            "requestId": evidence.request_id,
        });
        match self.plugin.call("verify", &request).await? {
            VerifyReply::Machine(machine) => self.declaration.add(machine, Facts::default()).map_err(fault),
            VerifyReply::Refusal { reason, detail } => {
                let reason = match reason {
                    RefusalReason::InvalidProof => Reason::InvalidProof,
                    RefusalReason::WrongSourceAddress => Reason::WrongSourceAddress,
                    RefusalReason::MachineGone => Reason::MachineGone,
                    RefusalReason::MachineNotReady => Reason::MachineNotReady,
                };
                // The detail goes to the audit log, which must never have a proof that could be a secret.
                const SHORTEST_SECRET: usize = 16;
                let detail = if proof.len() < SHORTEST_SECRET { detail } else { detail.replace(proof, "(the proof)") };
                Err(Refusal::new(reason, format!("The plug-in says: {}", printable(&detail))))
            }
        }
    }

    fn check_still_trusted(&self, proven: &mut Facts) -> Result<(), Refusal> {
        self.own_id(proven).map(drop)
    }

    async fn diagnose(&self, _: &[String], _: RuleValues<'_>) -> Vec<Diagnosis> {
        let reply = self.plugin.call::<IgnoredAny>("check", &json!({})).await;
        let fix = "Read the plug-in's log, and check authorizers.external.socket or https.";
        vec![Diagnosis::of(format!("the plug-in {}", self.declaration.name), reply, fix)]
    }
}

#[async_trait]
impl Inventory for External {
    async fn look_up(&self, proven: Facts, _: &[&str]) -> Result<Facts, Refusal> {
        let facts = match self.find(&proven).await? {
            LookupReply::Present { machine } => self.declaration.add(machine, proven).map_err(fault)?,
            LookupReply::Absent => return Err(Refusal::not_ready("the plug-in does not list it")),
        };
        // Without these, there would be no join window, and nothing would notice when the machine is gone.
        if facts.started_at.is_none() || facts.provider_id.as_str().is_empty() {
            return Err(fault(anyhow!("lookup: its machine lacks startedAt or providerId")));
        }
        Ok(facts)
    }

    async fn presence(&self, proven: &Facts) -> Result<Presence, Refusal> {
        Ok(match self.find(proven).await? {
            LookupReply::Present { .. } => Presence::Present,
            LookupReply::Absent => Presence::Absent,
        })
    }

    async fn locate(&self, provider_id: &ProviderId, _: RuleValues<'_>) -> Result<Vec<Facts>, Refusal> {
        if provider_id.as_str().split_once("://").map(|(scheme, _)| scheme) != self.declaration.scheme.as_deref() {
            return Ok(Vec::new());
        }
        match self.plugin.call("lookup", &json!({ "providerId": provider_id })).await? {
            LookupReply::Present { machine } => {
                Ok(vec![self.declaration.add(machine, Facts::default()).map_err(fault)?])
            }
            LookupReply::Absent => Ok(Vec::new()),
        }
    }
}

impl External {
    /// The plug-in's own ID for a machine. Another plug-in's machine is an error and never an absence, since its ID may
    /// mean something else to this one.
    fn own_id<'a>(&self, facts: &'a Facts) -> Result<&'a str, Refusal> {
        let name = &self.declaration.name;
        let id = facts.id.strip_prefix(&format!("external:{name}:"));
        id.ok_or_else(|| fault(anyhow!("{} joined by a plug-in with another name than {name}", facts.id)))
    }

    async fn find(&self, proven: &Facts) -> Result<LookupReply, Refusal> {
        let id = self.own_id(proven)?;
        match self.plugin.call("lookup", &json!({ "id": id })).await? {
            LookupReply::Present { machine } if machine.id != id => {
                Err(fault(anyhow!("lookup: its reply is about another machine")))
            }
            found => Ok(found),
        }
    }
}
