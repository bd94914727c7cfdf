//! A node's own calls, on the strength of its kubelet certificate.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::Uri;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use jiff::Timestamp;

use super::connections::Peer;
use super::routes::{REQUEST_ID, problem};
use super::{App, audit, request};
use crate::ledger::{CertificateEntry, Holder, Record};
use crate::pki;
use crate::pki::sha256_hex;
use crate::wire::{Bound, NodeName, Reason, Refusal};

/// `GET /v1/kubelet`: the settings that the node's rule gives now.
pub async fn kubelet(State(app): State<Arc<App>>, Extension(peer): Extension<Peer>, uri: Uri) -> Response {
    let settings = async {
        let (node, entry) = identify(&app, &peer)?;
        let record = app.admission.ledger.get(node.as_str()).await?.ok_or_else(|| not_recorded(&node))?;
        check_owner(&record.spec, &node, &entry)?;
        let kubelet = match app.admission.policy.kubelet_of(&record.spec.rule) {
            Some(kubelet) => kubelet.clone(),
            None => app.admission.review(&record.spec).await?.kubelet().clone(),
        };
        // A node names the settings that its kubelet died on. Earlier ones no longer matter.
        if uri.query() == Some(&format!("rejected={}", sha256_hex(kubelet.drop_in().as_bytes()))) {
            app.fixed.metrics.settings_rejected.inc();
            tracing::error!(
                node = node.as_str(),
                rule = record.spec.rule,
                "a kubelet does not run with its rule's settings"
            );
        }
        Ok(kubelet)
    };
    peer.activity
        .during(settings)
        .await
        .map_or_else(|refusal: Refusal| problem(&refusal, audit::request_id()), |kubelet| Json(kubelet).into_response())
}

/// `POST /v1/bind`: a node that was adopted gives its record a join secret.
pub async fn bind(State(app): State<Arc<App>>, Extension(peer): Extension<Peer>, request: Request) -> Response {
    let (request_id, identity) = (audit::request_id(), identify(&app, &peer));
    let node = identity.as_ref().ok().map(|(node, _)| node.to_string());
    let answer = async { record_secret(&app, &peer, identity?, request).await }.await;
    let (outcome, reason) =
        (audit::outcome(answer.as_ref().err()), answer.as_ref().err().map(|refusal| refusal.reason.as_str()));
    let detail = answer.as_ref().err().map(|refusal| &refusal.detail);
    if let Some(unlogged) = app.fixed.strangers_lines.admit(node.is_none()) {
        let (caller, unlogged) = (peer.address, (unlogged > 0).then_some(unlogged));
        tracing::info!(target: "audit", requestId = request_id, %caller, node, outcome, reason, detail, unlogged, "bind");
    }
    match answer {
        Ok(bound) => ([(REQUEST_ID, request_id)], Json(bound)).into_response(),
        Err(refusal) => problem(&refusal, request_id),
    }
}

fn identify(app: &App, peer: &Peer) -> Result<(NodeName, CertificateEntry), Refusal> {
    let identity = || {
        app.kubelets.verify(&peer.certificates, Timestamp::now()).ok()?;
        let leaf = peer.certificates.first()?;
        Some((
            pki::node_as_authenticated(pki::parse(leaf).ok()?.subject())?.parse().ok()?,
            CertificateEntry::of(leaf, "client").ok()?,
        ))
    };
    identity().ok_or_else(|| {
        Refusal::new(Reason::UntrustedClient, "This route needs the node's current kubelet certificate.")
    })
}

async fn record_secret(
    app: &App,
    peer: &Peer,
    (node, entry): (NodeName, CertificateEntry),
    request: Request,
) -> Result<Bound, Refusal> {
    let secret =
        request::secret_from_json(&request::body(request.into_body(), app.fixed.limits.read_timeout.0).await?)?;
    let bind = |record: &mut Record| {
        check_owner(record, &node, &entry)?;
        // A stolen certificate must not be able to replace the secret too.
        if !record.bind(&secret) {
            return Err(Refusal::already_joined(&node));
        }
        let _is_recorded = record.add_descendant(&entry, Some(&entry.sha256), "");
        Ok(Bound { node_name: node.clone(), provider_id: record.provider_id.parse().unwrap_or_default() })
    };
    peer.activity.during(app.admission.ledger.amend(&node, bind)).await?.unwrap_or_else(|| Err(not_recorded(&node)))
}

fn check_owner(record: &Record, node: &NodeName, entry: &CertificateEntry) -> Result<(), Refusal> {
    record.check_not_revoked(node)?;
    if record.holder(&entry.sha256) == Holder::Owner { Ok(()) } else { Err(not_recorded(node)) }
}

fn not_recorded(node: &NodeName) -> Refusal {
    let detail =
        format!("This certificate is not on record for {node}. The admin runs `node-authorizer nodes adopt {node}`.");
    Refusal::new(Reason::NotAdopted, detail)
}
