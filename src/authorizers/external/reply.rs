//! A plug-in's replies, and the checks that keep them within what its config declares.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use serde::Deserialize;

use crate::machine::{FactSchema, Facts, HostName};
use crate::text::quoted;

pub const NAMING: &str = "name";

const LONGEST_ID: usize = 128;

/// A record keeps a machine's facts, so together they may have only this many bytes.
const LARGEST_FACTS: usize = 8 << 10;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum VerifyReply {
    Machine(MachineReport),
    Refusal { reason: RefusalReason, detail: String },
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RefusalReason {
    InvalidProof,
    WrongSourceAddress,
    MachineGone,
    MachineNotReady,
}

#[derive(Deserialize)]
#[serde(tag = "presence", rename_all = "camelCase")]
pub enum LookupReply {
    Present {
        machine: MachineReport,
    },
    /// There is no answer that makes a machine count as gone at once, or one bug in a plug-in could cut off a fleet.
    Absent,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MachineReport {
    pub id: String,
    name: Option<String>,
    provider_id: Option<String>,
    started_at: Option<Timestamp>,
    #[serde(default)]
    addresses: Vec<IpAddr>,
    #[serde(default)]
    facts: BTreeMap<String, Fact>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Fact {
    One(String),
    List(Vec<String>),
    Map(BTreeMap<String, String>),
}

/// What the config says of the plug-in.
pub struct Declaration {
    pub name: String,
    /// The scheme of its provider IDs, if it looks machines up.
    pub scheme: Option<String>,
    pub schema: FactSchema,
}

impl Declaration {
    /// Adds what the plug-in says to the facts that are `known`. The ID gets our prefix, so it is no other authorizer's.
    pub fn add(&self, machine: MachineReport, known: Facts) -> Result<Facts> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-/".contains(&byte);
        let is_id = (1..=LONGEST_ID).contains(&machine.id.len()) && machine.id.bytes().all(is_plain);
        ensure!(is_id, "its id must have 1 to {LONGEST_ID} letters, digits and ._-/");
        let mut facts = Facts { id: format!("external:{}:{}", self.name, machine.id), ..known };
        if let Some(id) = machine.provider_id {
            let scheme =
                self.scheme.as_ref().context("it gives a providerId, and the config has no providerIdScheme")?;
            ensure!(id.starts_with(&format!("{scheme}://")), "its providerId does not start with {scheme}://");
            facts.provider_id = id.parse().map_err(anyhow::Error::msg)?;
        }
        facts.names.extend(machine.name.map(|name| (NAMING.to_owned(), name)));
        facts.started_at = machine.started_at.filter(|_| self.scheme.is_some());
        if !machine.addresses.is_empty() {
            facts.addresses = machine.addresses.iter().map(IpAddr::to_canonical).collect();
            facts.serving_names = facts.addresses.iter().copied().map(HostName::Address).collect();
        }
        // A fact that is not declared is ignored, so that a plug-in can gain one before its config does.
        for (name, fact) in machine.facts {
            let Some(key) = self.schema.key(&name) else { continue };
            match fact {
                Fact::One(value) if !key.is_map => facts.set(&name, [value]),
                Fact::List(values) if key.is_list => facts.set(&name, values),
                Fact::Map(entries) if key.is_map => _ = facts.maps.insert(name, entries),
                _ => bail!("its fact {} is not of the kind that the config declares", quoted(&name)),
            }
        }
        let size = serde_json::to_string(&(&facts.values, &facts.names, &facts.addresses))?.len();
        ensure!(size <= LARGEST_FACTS, "its facts have more than {LARGEST_FACTS} bytes");
        Ok(facts)
    }
}
