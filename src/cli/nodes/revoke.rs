//! `nodes revoke`: denies a node's requests and joins until it is released.

use anyhow::{Result, ensure};
use serde_json::json;

use super::session::{Session, check_not_control_plane};
use crate::ledger::{Action, Change, Event};
use crate::server::is_webhook_asked;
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
    let is_enforced = match &session.client {
        Some(client) => is_webhook_asked(client).await.ok(),
        None => None,
    };
    let effect = match is_enforced {
        Some(true) => "The API server denies its requests.",
        Some(false) => {
            "But its certificate still works until it expires, because the API server does not ask the webhook. \
             docs/revocation.md shows how to set that up."
        }
        None => "Its certificate still works at any API server that does not ask the webhook, which was not checked.",
    };
    let text = format!("Revoked {name}. It cannot join again. {effect}");
    session.print(text, &json!({ "name": name, "change": change, "webhookAsked": is_enforced }));
    Ok(())
}
