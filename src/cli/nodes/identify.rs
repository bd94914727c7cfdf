//! Finds the node that the admin means, from its name or from its machine's instance ID or provider ID.

use std::str::FromStr;

use anyhow::{Result, bail, ensure};

use crate::cli::connection::Connection;
use crate::ledger::NameState;
use crate::text::{printable, quoted};
use crate::wire::{Fingerprint, NodeName};

/// What the admin typed. A name is in lower case.
#[derive(Clone)]
pub struct Identifier(String);

impl FromStr for Identifier {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match NodeName::in_any_case(text.trim().trim_start_matches("node/").trim_start_matches("nodes/")) {
            Ok(name) => Ok(Self(name.to_string())),
            Err(_) if text.contains([':', '=']) => Ok(Self(text.trim().to_owned())),
            Err(why) => Err(why),
        }
    }
}

impl Identifier {
    /// Finds the name in the records, the Nodes and the recent decisions. An ID that none of them has is an error, and
    /// any other name is returned as it is.
    pub async fn resolve(&self, connection: &Connection) -> Result<NodeName> {
        let ledger = &connection.ledger;
        let text = self.0.as_str();
        let name: Option<NodeName> = text.parse().ok();
        if let Some(name) = name.clone()
            && (!matches!(ledger.get(text).await, Ok(None)) || ledger.node(text).await?.is_some())
        {
            return Ok(name);
        }
        let records = ledger.select(|state| is_of_owner(text, state))?;
        let mut found: Vec<String> = records.iter().map(|record| record.name().to_owned()).collect();
        if let Some(nodes) = ledger.nodes().filter(|_| found.is_empty() && self.is_an_id()) {
            found.extend(
                nodes.provider_ids().await?.into_iter().filter(|(_, id)| is_id_of(text, id)).map(|(name, _)| name),
            );
        }
        if found.is_empty() && self.is_an_id() {
            let decisions = connection.logs().await?.into_iter().flat_map(|(_, log)| log.decisions);
            let about = decisions.filter(|it| !it.node.is_empty() && is_id_of(instance_of(text), &it.machine));
            found.extend(about.max_by_key(|it| it.at).map(|it| it.node));
        }
        ensure!(found.len() < 2, "{} could mean any of {}; give the name", quoted(text), found.join(", "));
        match (found.pop(), name) {
            (Some(name), _) => name.parse().map_err(anyhow::Error::msg),
            (None, Some(name)) if !self.is_an_id() => Ok(name),
            _ => bail!(
                "no record, Node or recent request is of the machine {}; `node-authorizer nodes list` shows the names",
                printable(text)
            ),
        }
    }

    /// Whether it means this name or this machine.
    pub fn means(&self, name: &str, machine: &str) -> bool {
        self.0 == name || is_id_of(instance_of(&self.0), machine)
    }

    /// The text as a name, even if it has the form of an ID.
    pub fn as_name(&self) -> Option<NodeName> {
        self.0.parse().ok()
    }

    /// Whether it has the form of an EC2 or Compute Engine ID, a provider ID or a machine's ID in the ledger.
    fn is_an_id(&self) -> bool {
        let is_ec2 = self.0.strip_prefix("i-").is_some_and(|hex| hex.bytes().all(|byte| byte.is_ascii_hexdigit()));
        is_ec2 || self.0.contains([':', '=']) || (self.0.len() > 9 && self.0.parse::<u64>().is_ok())
    }
}

/// Whether `text` identifies the record's owner.
pub fn is_of_owner(text: &str, state: &NameState) -> bool {
    state.owner().is_some_and(|owner| {
        is_id_of(text, owner.machine()) || owner.details().provider_id.as_deref().is_some_and(|id| is_id_of(text, id))
    })
}

/// Whether `text` is the whole ID, its last part, or the fingerprint of that part.
pub fn is_id_of(text: &str, id: &str) -> bool {
    let is_fingerprint = || text.parse::<Fingerprint>().is_ok_and(|fingerprint| id.parse() == Ok(fingerprint));
    !id.is_empty() && (id == text || id.rsplit([':', '/']).next() == Some(text) || is_fingerprint())
}

/// The last part of a provider ID. Any other text is returned as it is.
pub fn instance_of(text: &str) -> &str {
    text.split_once("://").and_then(|(_, path)| path.rsplit('/').next()).unwrap_or(text)
}
