//! `nodes show`, and the description of a record that `nodes list` shares.

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::session::Session;
use crate::cli::output::warn;
use crate::ledger::{NodeJoin, StoreError};
use crate::wire::NodeName;

pub async fn show(session: &Session, name: &NodeName) -> Result<()> {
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
    session.print(serde_saphyr::to_string(&description)?.trim_end(), &description);
    Ok(())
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
