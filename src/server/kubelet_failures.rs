//! `POST /v1/kubelet-failure`: a machine that has joined says why its kubelet does not run, so that `why` can.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};

use super::app::App;
use super::problem::problem;
use crate::net::{Peer, read_body};
use crate::telemetry::audit::request_id;
use crate::wire::{JoinSecret, KubeletFailure, NodeName, Reason, Refusal};

pub async fn report(State(app): State<Arc<App>>, Extension(peer): Extension<Peer>, request: Request) -> Response {
    match record(&app, &peer, request).await {
        Ok(()) => Json(serde_json::json!({})).into_response(),
        Err(refusal) => problem(&refusal, request_id()),
    }
}

/// The join secret is the proof, since a kubelet that never ran on its token has no certificate. Only the cache is read,
/// so that a stranger cannot cause a call to the API server.
async fn record(app: &App, peer: &Peer, request: Request) -> Result<(), Refusal> {
    let body = read_body(request.into_body(), app.process.limits.read_timeout.0).await?;
    let malformed = || Refusal::malformed("The body must have the node's `nodeName` and `joinSecret`, and a `cause`.");
    let report: KubeletFailure = serde_json::from_str(&body).map_err(|_| malformed())?;
    let node: NodeName = report.node_name.parse().map_err(|_| malformed())?;
    let secret: JoinSecret = report.join_secret.expose().parse().map_err(|_| malformed())?;
    let record = app.admission.ledger.last_seen(node.as_str()).ok().flatten();
    let owner = record.as_ref().and_then(|it| it.state().active_owner()).filter(|owner| owner.has_secret(&secret));
    let owner =
        owner.ok_or_else(|| Refusal::new(Reason::UntrustedClient, "This route needs the node's join secret."))?;
    app.process.audit.record_kubelet_failure(peer.address, &node, owner.machine(), &report.cause);
    Ok(())
}
