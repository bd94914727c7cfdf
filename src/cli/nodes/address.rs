//! `nodes address`: shows, moves or frees an address of a rule's `servingAddresses`.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::identify::Identifier;
use super::session::Session;
use crate::cli::output::warn;
use crate::config::Config;
use crate::judge::terms_of;
use crate::ledger::{Action, Change, MOST_ADDRESSES, Usage};
use crate::wire::NodeName;

#[derive(clap::Args)]
pub struct Options {
    address: IpAddr,

    /// Pin it to this node, and take it from any other
    #[arg(long, value_name = "NAME", add = crate::cli::completion::node_names())]
    to: Option<Identifier>,

    /// Leave it to the next node that asks for it
    #[arg(long, conflicts_with = "to")]
    free: bool,

    /// A note of why, which is kept in the record
    #[arg(long, value_name = "TEXT", default_value = "")]
    reason: String,
}

impl Options {
    pub async fn run(&self, session: &Session) -> Result<()> {
        let (ledger, address) = (&session.ledger, self.address.to_canonical());
        let holders = ledger.names_at(address)?;
        let to = match &self.to {
            Some(to) => Some(to.resolve(session).await?),
            None if self.free => None,
            None => {
                let names = if holders.is_empty() { "no node".to_owned() } else { holders.join(" and ") };
                session.print(
                    format!("{address} is pinned to {names}."),
                    &json!({ "address": address, "nodes": holders }),
                );
                return Ok(());
            }
        };
        match &to {
            Some(name) => check_may_have(session, session.config().await?, name, address).await?,
            None => ensure!(!holders.is_empty(), "{address} is pinned to no node"),
        }
        let change = session.change(Action::Address, &self.reason).await?;
        let change = |what: &str| Change { detail: format!("{what} {address}"), ..change.clone() };
        for holder in holders.iter().filter(|holder| to.as_ref().is_none_or(|to| to.as_str() != *holder)) {
            ledger.unpin(holder, [address].into(), Some(change("freed"))).await?;
            let record = ledger.get(holder).await?;
            let serving =
                record.iter().flat_map(|it| it.state().certificates()).filter(|it| it.usage == Usage::Serving);
            let until = serving.map(|entry| format!(", at {}", entry.expires_at)).max().unwrap_or_default();
            warn(format_args!(
                "a serving certificate that {holder} has for {address} is valid until it expires{until}"
            ));
        }
        let mut text = format!("Freed {address}.");
        if let Some(name) = &to {
            ledger.pin(name.as_str(), &[address].into(), Some(change("pinned"))).await?;
            text = format!("Pinned {address} to {name}. Its kubelet's next request for it will be approved.");
        }
        session.print(text, &json!({ "address": address, "nodes": Vec::from_iter(to), "earlierNodes": holders }));
        Ok(())
    }
}

/// Checks this first, so that a mistake takes the address from no one.
async fn check_may_have(session: &Session, config: &Config, name: &NodeName, address: IpAddr) -> Result<()> {
    let record = session.ledger.get(name.as_str()).await?.with_context(|| format!("{name} has no record"))?;
    let owner = record.state().live_owner().with_context(|| format!("{name} has no live owner"))?;
    let policy = config.policy(&config.own_names())?;
    let ranges = terms_of(&policy, owner).map(|terms| terms.serving_addresses).unwrap_or_default();
    ensure!(
        ranges.iter().any(|range| range.contains(&address)),
        "{address} is not in the servingAddresses of the rule {}, which {name} is under",
        owner.details().rule
    );
    let is_reserved = policy.reserves(&address.to_string()) && !session.ledger.is_control_plane(name.as_str()).await?;
    ensure!(!is_reserved, "{address} belongs to the control plane, and no worker may have it");
    let others = record.state().addresses().iter().filter(|own| **own != address).count();
    ensure!(others < MOST_ADDRESSES, "{name} has {MOST_ADDRESSES} addresses, which is the limit; free one first");
    Ok(())
}
