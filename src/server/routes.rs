//! The table of routes, and the few that only report the server's state. `docs/reference/protocol.md` is their contract.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use jiff::Timestamp;

use super::app::{App, Live};
use super::problem::problem;
use super::{ca_reports, downloads, join, kubelet_failures, node_routes, webhook};
use crate::net::Peer;
use crate::telemetry::audit::request_id;
use crate::telemetry::metrics::{METRICS, set_count};
use crate::wire::{
    BIND_PATH, CAS_PATH, DOWNLOAD_PATH, INFO_PATH, Info, KUBELET_FAILURE_PATH, KUBELET_PATH, Reason, Refusal,
};

/// The routes of the main port. `has_own_routes` is false for a config that was generated from flags.
pub fn api(live: &Live, has_own_routes: bool) -> Router {
    let refuse =
        |reason: Reason, detail: &'static str| async move || problem(&Refusal::new(reason, detail), request_id());
    let mut router = Router::new()
        .route("/v1/webhook/authorize", post(webhook::authorize))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .fallback(refuse(Reason::NotFound, "With the kops flags, the server has the kops routes only. Use --config."));
    if has_own_routes {
        router = router
            .route(BIND_PATH, post(node_routes::bind))
            .route(CAS_PATH, post(ca_reports::report))
            .route(KUBELET_PATH, get(node_routes::kubelet))
            .route(KUBELET_FAILURE_PATH, post(kubelet_failures::report))
            .route(INFO_PATH, get(info))
            .route(&format!("{DOWNLOAD_PATH}/{{arch}}"), get(downloads::node_join))
            .fallback(refuse(Reason::NotFound, "There is no such route. Nodes join at POST /v1/join."));
    }
    for protocol in live.get().process.protocols.iter().filter(|it| it.proxy_port().is_none()).cloned() {
        let path = protocol.path();
        let others = protocol.other_routes(get(render_metrics).with_state(live.clone()));
        let handler = move |State(app), Extension(peer), request: Request| join::serve(app, peer, request, protocol);
        router = router.route(path, post(handler)).merge(others.with_state(()));
    }
    router
        .method_not_allowed_fallback(refuse(Reason::MethodNotAllowed, "This route takes another method."))
        .with_state(live.clone())
}

/// The routes of a protocol's own port: its `path`, and a health check for the balancer.
pub fn proxy(live: &Live, key: &'static str, path: &str) -> Router {
    let join = async move |State(app): State<Arc<App>>, Extension(peer): Extension<Peer>, request: Request| match app
        .proxy(key)
        .map(|proxy| Arc::clone(&proxy.protocol))
    {
        Some(protocol) => join::serve(app, peer, request, protocol).await,
        None => StatusCode::SERVICE_UNAVAILABLE.into_response(),
    };
    // The body names us, so that the admin can see that the port has been redirected.
    let health = async move |State(app): State<Arc<App>>, Extension(peer): Extension<Peer>| {
        let not_ready_reason = match app.proxy(key) {
            Some(proxy) => peer.activity.during(app.proxy_not_ready_reason(proxy)).await,
            None => Some("the protocol is off"),
        };
        match not_ready_reason {
            None => (StatusCode::OK, "node-authorizer: ok\n".to_owned()),
            Some(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("node-authorizer: not ready: {why}\n")),
        }
    };
    Router::new().route(path, post(join)).route("/healthz", get(health)).with_state(live.clone())
}

/// The routes of the metrics port.
pub fn metrics(live: &Live) -> Router {
    Router::new().route("/metrics", get(render_metrics)).with_state(live.clone())
}

async fn info(State(app): State<Arc<App>>, Extension(peer): Extension<Peer>) -> Json<Info> {
    Json(Info {
        cluster_name: app.cluster_name.clone(),
        api_server: app.api_server.clone(),
        ca_bundle: app.ca_bundle.clone(),
        authorizers: app.admission.judge.authorizers.names().into_iter().map(str::to_owned).collect(),
        source_address: peer.address.to_string(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
    })
}

/// Anyone may ask, so the cause stays in the log.
async fn ready(State(app): State<Arc<App>>) -> (StatusCode, String) {
    match app.not_ready_reason().await {
        None => (StatusCode::OK, "ok\n".to_owned()),
        Some(part) => (StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {part}\n")),
    }
}

async fn render_metrics(State(app): State<Arc<App>>) -> impl IntoResponse {
    let admission = &app.admission;
    let now = Timestamp::now();
    METRICS.ledger_ready.set(admission.ledger.readiness().is_ok().into());
    set_count(&METRICS.unreadable_records, admission.ledger.unreadable().len());
    METRICS.time.set(now.as_second());
    METRICS.clock_skew.set(admission.clocks.skews(now).largest().as_secs());
    for (certificate, expiry) in app.expiries() {
        METRICS.set_expiry(certificate, expiry);
    }
    ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], METRICS.to_text())
}
