//! `nodes revoke`: denies a node's requests and joins until it is released.

use anyhow::{Result, ensure};
use serde_json::json;

use super::session::{Session, check_not_control_plane};
use crate::ledger::{Action, Change, Event};
use crate::wire::NodeName;

pub async fn run(session: &Session, name: &NodeName, reason: &str, control_plane: bool) -> Result<()> {
    let node = session.ledger.node(name.as_str()).await?;
    // A mistyped name must not look like success.
    ensure!(
        node.is_some() || session.ledger.get(name.as_str()).await?.is_some(),
        "there is no record and no Node named {name}"
    );
    check_not_control_plane(name, node.as_ref(), control_plane)?;
    let provider_id = node.and_then(|node| node.provider_id);
    let change = session.change(Action::Revoke, reason).await;
    session.ledger.record(name.as_str(), &Event::Revoke(Change { provider_id, ..change.clone() })).await?;
    let text = format!(
        "Revoked {name}. It cannot join or renew, and where the API server has the webhook, its requests are denied."
    );
    session.print(text, &json!({ "name": name, "change": change }));
    Ok(())
}
