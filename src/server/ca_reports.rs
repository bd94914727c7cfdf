//! Which CAs the nodes and this replica use, for `ca status`, and which certificates a node should replace.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use jiff::{SignedDuration, Timestamp};

use super::app::App;
use super::node_routes::{identify, refusal_of};
use super::problem::problem;
use crate::ledger::{Event, Usage};
use crate::net::{Peer, read_body};
use crate::pki::{self, CaUse, Certificate};
use crate::telemetry::audit::request_id;
use crate::telemetry::replica_status::ReplicaCas;
use crate::wire::{CaReply, CaReport, Refusal};

/// A node whose new certificates do not work asks again at every run. This keeps it from filling its record.
const MOST_CERTIFICATES_A_DAY: usize = 5;

/// `POST /v1/cas`.
pub async fn report(State(app): State<Arc<App>>, Extension(peer): Extension<Peer>, request: Request) -> Response {
    match record(&app, &peer, request).await {
        Ok(reply) => Json(reply).into_response(),
        Err(refusal) => problem(&refusal, request_id()),
    }
}

async fn record(app: &App, peer: &Peer, request: Request) -> Result<CaReply, Refusal> {
    let (node, certificate) = identify(app, peer)?;
    let body = read_body(request.into_body(), app.process.limits.read_timeout.0).await?;
    let report: CaReport = serde_json::from_str(&body).map_err(|_| {
        Refusal::malformed("The body must have `trusts`, a list of the IDs of CAs. Any `servingCertificate` is text.")
    })?;
    let bundle = app.admission.issuer.bundle();
    let serving_chain = report.serving_certificate.map_or(Ok(Vec::new()), pki::certificates);
    let serving_chain =
        serving_chain.map_err(|_| Refusal::malformed("`servingCertificate` is not a certificate in PEM."))?;
    let [client, serving] = [&peer.certificates[..], &serving_chain].map(|chain| pki::issuer_id(chain, bundle));
    // A node's own text is never stored. It can only pick among our CAs.
    let trusts = app.admission.issuer.ca_use().trusts.intersection(&report.trusts).cloned().collect();
    let cas = CaUse { trusts, issuers: client.iter().chain(&serving).cloned().collect() };
    let event = Event::ReportCas { sha256: certificate.sha256, cas: cas.clone() };
    let recorded = peer.activity.during(app.admission.ledger.record(node.as_str(), &event)).await;
    let record = recorded.map_err(|error| refusal_of(error, &node))?.after;

    // A standalone server answers no CSR.
    let authority = app.admission.issuer.authority().filter(|_| app.process.client.is_some());
    let signer = authority
        .filter(|it| it.check_accepted_by(&app.process.api_server_cas.lock()).is_ok())
        .and_then(|it| it.ca_id());
    let Some(signer) = signer.filter(|signer| cas.issuers.iter().any(|issuer| issuer != signer)) else {
        return Ok(CaReply::default());
    };
    // The admin renews a control-plane node's certificates with the rest of its files.
    if app.admission.ledger.is_control_plane(node.as_str()).await? {
        return Ok(CaReply::default());
    }
    let is_due = |issuer: Option<String>, usage: Usage| {
        let lately = record.state().count_issued(&usage, SignedDuration::from_hours(24), Timestamp::now());
        issuer.is_some_and(|issuer| issuer != signer)
            && cas.trusts.contains(&signer)
            && lately < MOST_CERTIFICATES_A_DAY
    };
    Ok(CaReply { replace_client: is_due(client, Usage::Client), replace_serving: is_due(serving, Usage::Serving) })
}

pub fn of_replica(app: &App) -> ReplicaCas {
    let issuer = &app.admission.issuer;
    let bundle = issuer.bundle();
    let mut own = issuer.ca_use().clone();
    own.issuers.extend(pki::issuer_id(&app.identity.chain(), bundle));
    // The CAs by which it verifies the API server are read only at its start.
    let roots = app.process.connection.iter().flat_map(|it| it.root_cert.iter().flatten());
    let roots = pki::ca_ids(&roots.cloned().map(Certificate::from).collect::<Vec<_>>());
    if !own.trusts.is_disjoint(&roots) {
        own.trusts.retain(|id| roots.contains(id));
    }
    let start = |ca: &Certificate| Some((pki::ca_id(ca)?, pki::validity(&pki::parse(ca).ok()?).0));
    // A CA that was renewed appears twice. Its first certificate says when it was made.
    let mut starts: Vec<_> = bundle.iter().filter_map(start).collect();
    starts.sort_by_key(|(_, at)| std::cmp::Reverse(*at));
    ReplicaCas {
        bundle: starts.into_iter().collect(),
        signer: issuer.ca_use().issuers.first().cloned().unwrap_or_default(),
        own,
        api_servers: app.process.api_server_cas.lock().clone(),
    }
}
