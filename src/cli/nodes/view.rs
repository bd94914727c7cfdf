//! `nodes show`, and the description of a record that `nodes list` shares.

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::picked::Picked;
use super::session::Session;
use crate::cli::output::warn;
use crate::ledger::{NodeJoin, StoreError};
use crate::wire::NodeName;

pub async fn show(session: &Session, picked: &Picked) -> Result<()> {
    let mut items = Vec::new();
    for name in picked.resolve(session).await? {
        // A selector also picks the Nodes that have no record.
        if picked.selector.is_none() || !matches!(session.ledger.last_seen(name.as_str()), Ok(None)) {
            items.push(one(session, &name).await?);
        }
    }
    ensure!(!items.is_empty(), "no node with those labels has a record");
    session.output.print_each(picked.names.len() == 1, "\n---\n", items);
    Ok(())
}

async fn one(session: &Session, name: &NodeName) -> Result<(String, Value)> {
    let record = match session.ledger.get(name.as_str()).await {
        Err(duplicate @ StoreError::Duplicate { .. }) => {
            warn(duplicate);
            session.ledger.last_seen(name.as_str())?
        }
        record => record?,
    };
    let record = record.with_context(|| format!("there is no record named {name}"))?;
    let heartbeat = session.ledger.lease_renewed_at(name.as_str()).await?;
    let description = describe(&record, heartbeat, session.ledger.now());
    Ok((serde_saphyr::to_string(&description)?.trim_end().to_owned(), description))
}

pub fn describe(record: &NodeJoin, heartbeat: Option<Timestamp>, now: Timestamp) -> Value {
    let state = record.state();
    json!({
        "name": record.name(),
        "state": state.summary(now),
        "heartbeat": heartbeat,
        "expiresAt": state.expires_at(),
        "record": record.stored_spec(),
    })
}
