//! The calls that a node makes with its kubelet certificate.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::Uri;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use jiff::Timestamp;

use super::app::App;
use super::problem::{REQUEST_ID, problem};
use crate::admission::Admission;
use crate::decision::Purpose;
use crate::judge::terms_of;
use crate::ledger::{CertificateEntry, Event, RecordError, Rejection, Usage};
use crate::net::{Peer, read_body};
use crate::pki::{self, sha256_hex};
use crate::protocols::v1;
use crate::telemetry::audit::request_id;
use crate::telemetry::metrics::METRICS;
use crate::wire::{BindReply, Kubelet, NodeName, Reason, Refusal};

/// `GET /v1/kubelet`: the settings that the node's rule gives now.
pub async fn kubelet(State(app): State<Arc<App>>, Extension(peer): Extension<Peer>, uri: Uri) -> Response {
    match peer.activity.during(settings(&app, &peer, &uri)).await {
        Ok(kubelet) => Json(kubelet).into_response(),
        Err(refusal) => problem(&refusal, request_id()),
    }
}

/// `POST /v1/bind`: a node that was adopted gives its record a join secret, or one that has a secret shows a
/// certificate that we missed.
pub async fn bind(State(app): State<Arc<App>>, Extension(peer): Extension<Peer>, request: Request) -> Response {
    let request_id = request_id();
    let identity = identify(&app, &peer);
    let node = identity.as_ref().ok().map(|(node, _)| node.clone());
    let answer = async { record_secret(&app, &peer, identity?, request).await }.await;
    app.process.audit.record_bind(&request_id, peer.address, node.as_ref(), answer.as_ref().err());
    match answer {
        Ok(bound) => ([(REQUEST_ID, request_id)], Json(bound)).into_response(),
        Err(refusal) => problem(&refusal, request_id),
    }
}

async fn settings(app: &App, peer: &Peer, uri: &Uri) -> Result<Kubelet, Refusal> {
    let (node, certificate) = identify(app, peer)?;
    let Admission { judge, ledger, .. } = &*app.admission;
    let record = ledger.get(node.as_str()).await?;
    let owner = (record.as_ref().ok_or(Rejection::NoRecord))
        .and_then(|record| record.state().authenticate(&certificate.sha256, Timestamp::now()))
        .map_err(|rejection| rejection.into_refusal(&node))?;
    let rule = &owner.details().rule;
    let kubelet = match terms_of(&judge.policy, owner) {
        Some(terms) => terms.kubelet,
        None => {
            let decision = judge.decide_for_node(ledger, node.as_str(), owner, Purpose::Renew).await?;
            owner.details().enrolment.over(decision.into_assessment()?.kubelet())
        }
    };
    // A node reports the settings that its kubelet died on. That matters only if they are still the present ones.
    if uri.query() == Some(&format!("rejected={}", sha256_hex(kubelet.drop_in().as_bytes()))) {
        METRICS.settings_rejected.inc();
        tracing::error!(node = node.as_str(), rule, "a kubelet does not run with its rule's settings");
    }
    Ok(kubelet)
}

async fn record_secret(
    app: &App,
    peer: &Peer,
    (node, certificate): (NodeName, CertificateEntry),
    request: Request,
) -> Result<BindReply, Refusal> {
    let secret = v1::secret_from_json(&read_body(request.into_body(), app.process.limits.read_timeout.0).await?)?;
    let event = Event::Bind { secret, certificate };
    match peer.activity.during(app.admission.ledger.record(node.as_str(), &event)).await {
        Ok(recorded) => {
            let provider_id =
                recorded.after.state().details().and_then(|details| details.provider_id.as_ref()?.parse().ok());
            Ok(BindReply { node_name: node, provider_id: provider_id.unwrap_or_default() })
        }
        Err(error) => Err(refusal_of(error, &node)),
    }
}

pub fn refusal_of(error: RecordError, node: &NodeName) -> Refusal {
    match error {
        RecordError::Rejected(rejection) => rejection.into_refusal(node),
        RecordError::Store(error) => error.into(),
    }
}

/// The node that the connection's client certificate is for, and that certificate.
pub fn identify(app: &App, peer: &Peer) -> Result<(NodeName, CertificateEntry), Refusal> {
    let identity = || {
        app.kubelets.verify(&peer.certificates, Timestamp::now()).ok()?;
        let leaf = peer.certificates.first()?;
        Some((
            pki::node_as_authenticated(pki::parse(leaf).ok()?.subject())?.parse().ok()?,
            CertificateEntry::of(leaf, Usage::Client).ok()?,
        ))
    };
    identity().ok_or_else(|| {
        Refusal::new(Reason::UntrustedClient, "This route needs the node's current kubelet certificate.")
    })
}
