//! The terms in which any authorizer describes a machine, so that no later step knows about any cloud.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use x509_parser::extensions::GeneralName;

use crate::pki;
use crate::text::quoted;
use crate::wire::{NodeName, ProviderId};

#[derive(Clone, Debug, Default)]
pub struct Facts {
    /// The machine's identity in the ledger, which no other machine can have. Its form never changes.
    pub id: String,
    pub provider_id: ProviderId,
    /// What `match` compares, by key. A fact can have several spellings, such as a name and an ARN.
    pub values: BTreeMap<&'static str, Vec<String>>,
    /// What `match` compares under keys such as `tags`.
    pub maps: BTreeMap<&'static str, BTreeMap<String, String>>,
    /// Names for the node, by the rule's `nodeName`. One that the cloud has not assigned yet is absent.
    pub names: BTreeMap<&'static str, String>,
    /// The addresses that the machine may call from.
    pub addresses: Vec<IpAddr>,
    /// What its serving certificate may carry, besides the node's name.
    pub serving_names: Vec<HostName>,
    /// Names that it has for now. They are in a certificate only if its kubelet asks.
    pub lent_names: Vec<HostName>,
    /// Its latest start, where a cloud records one.
    pub started_at: Option<Timestamp>,
    /// The hash of the CA key that vouched for it, where the admin can stop trusting that key.
    pub trust_anchor: Option<String>,
}

impl Facts {
    pub(super) fn set(&mut self, key: &'static str, values: impl IntoIterator<Item = impl Into<String>>) {
        self.values.insert(key, values.into_iter().map(Into::into).collect());
    }
}

/// What a proof showed, kept in the ledger so that the machine can be judged again without one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Proven {
    values: BTreeMap<String, Vec<String>>,
    names: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    serving_names: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    trust_anchor: Option<String>,
    #[serde(flatten)]
    unknown: serde_json::Map<String, serde_json::Value>,
}

impl Proven {
    pub(super) fn of(facts: &Facts) -> Self {
        Self {
            values: facts.values.iter().map(|(key, values)| ((*key).to_owned(), values.clone())).collect(),
            names: facts.names.iter().map(|(naming, name)| ((*naming).to_owned(), name.clone())).collect(),
            serving_names: facts.serving_names.iter().map(ToString::to_string).collect(),
            trust_anchor: facts.trust_anchor.clone(),
            ..Self::default()
        }
    }
}

/// A machine as the ledger has it.
pub struct Remembered<'a> {
    pub authorizer: &'a str,
    pub id: &'a str,
    pub provider_id: &'a str,
    pub proven: &'a Proven,
}

impl Remembered<'_> {
    pub(super) fn facts(&self, schema: &FactSchema) -> Facts {
        let values = schema.keys.iter().filter_map(|key| Some((key.name, self.proven.values.get(key.name)?.clone())));
        Facts {
            id: self.id.to_owned(),
            provider_id: self.provider_id.parse().unwrap_or_default(),
            values: values.collect(),
            names: schema
                .namings
                .iter()
                .filter_map(|naming| Some((*naming, self.proven.names.get(*naming)?.clone())))
                .collect(),
            serving_names: self.proven.serving_names.iter().filter_map(|host| host.parse().ok()).collect(),
            trust_anchor: self.proven.trust_anchor.clone(),
            ..Facts::default()
        }
    }
}

/// One of `doctor`'s checks of a cloud.
pub struct Diagnosis {
    pub check: String,
    pub problem: Option<String>,
    pub fix: String,
}

/// What a cloud says of a machine that it once vouched for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// Running or stopped.
    Present,
    /// Not listed in its own account and location. That can be a lag, so it must last before it counts.
    Absent,
    Gone,
}

/// A subject alternative name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub enum HostName {
    Dns(NodeName),
    Address(IpAddr),
}

impl HostName {
    /// A DNS name that is spelled like an address is not that address.
    pub fn of(name: &GeneralName<'_>) -> Option<Self> {
        match name {
            GeneralName::DNSName(name) => name.parse().ok().map(Self::Dns),
            other => pki::host_of(other)?.parse().ok(),
        }
    }
}

impl std::str::FromStr for HostName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let address = text.parse().map(|address: IpAddr| Self::Address(address.to_canonical()));
        let host = address.or_else(|_| text.parse().map(Self::Dns));
        host.map_err(|_| format!("{} is not a lower-case DNS name or an address", quoted(text)))
    }
}

impl TryFrom<String> for HostName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for HostName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dns(name) => name.fmt(f),
            Self::Address(address) => address.fmt(f),
        }
    }
}

/// What a rule for an authorizer may say.
pub struct FactSchema {
    /// A rule for this name applies to every authorizer that has this schema.
    pub family: &'static str,
    pub keys: &'static [Key],
    /// A rule must match on at least one key of each of these groups.
    pub required: &'static [&'static [&'static str]],
    /// The values of `nodeName`, the default first.
    pub namings: &'static [&'static str],
    /// Whether a cloud gives the machine's addresses and start time.
    pub has_cloud: bool,
    /// Whether the caller picks its own name.
    pub self_named: bool,
}

/// A key of `match`.
pub struct Key {
    pub name: &'static str,
    /// Whether it holds a map, as `tags` does.
    pub is_map: bool,
    /// Whether a machine can have several.
    pub is_list: bool,
    /// The spellings that a real record has for a value that the admin gives, and in the same order.
    pub spell: fn(&str, &Facts) -> Vec<String>,
    /// Whether it says only whose or where a machine is, and nothing of what it is for.
    pub is_broad: bool,
    /// Whether the cloud may fill it in some time after boot.
    pub arrives_late: bool,
    /// A value in a rule that can never match is a typo, and would lock nodes out.
    pub accepts: fn(&str) -> bool,
    pub example: &'static str,
    /// What a rule that leaves the key out requires.
    pub default: Option<&'static str>,
}

impl Key {
    pub(super) const fn new(name: &'static str, accepts: fn(&str) -> bool, example: &'static str) -> Self {
        Self {
            name,
            is_map: false,
            is_list: false,
            spell: |value, _| vec![value.to_owned()],
            is_broad: false,
            arrives_late: false,
            accepts,
            example,
            default: None,
        }
    }
}
