//! The HTTP API. `docs/protocol.md` is its contract.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER};
use axum::http::request::Parts;
use axum::http::{HeaderName, StatusCode};
use axum::response::{AppendHeaders, IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};

use super::audit::{self, Audit};
use super::connections::Peer;
use super::{App, Live, downloads, kops, metrics, node_routes, request, webhook};
use crate::authorizers::Evidence;
use crate::telemetry::metrics::timed;
use crate::wire::{
    BIND_PATH, DOWNLOAD_PATH, INFO_PATH, Info, JOIN_PATH, JoinReply, JoinRequest, KUBELET_PATH, Kubelet, Problem,
    Reason, Refusal, kubeconfig,
};

pub const REQUEST_ID: HeaderName = HeaderName::from_static("request-id");

/// `has_own_routes` is false with the kops flags.
pub fn api(live: &Live, has_own_routes: bool) -> Router {
    let unknown = |reason: Reason, detail: &'static str| {
        async move || problem(&Refusal::new(reason, detail), audit::request_id())
    };
    let mut router = Router::new()
        .route("/v1/webhook/authorize", post(webhook::authorize))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .fallback(unknown(Reason::NotFound, "With the kops flags, the server has the kops routes only. Use --config."));
    if has_own_routes {
        router = router
            .route(JOIN_PATH, post(|app, peer, request| join(app, peer, request, JSON)))
            .route("/v1/kubeconfig/{authorizer}", post(|app, peer, request| join(app, peer, request, KUBECONFIG)))
            .route(BIND_PATH, post(node_routes::bind))
            .route(KUBELET_PATH, get(node_routes::kubelet))
            .route(INFO_PATH, get(info))
            .route(&format!("{DOWNLOAD_PATH}/{{arch}}"), get(downloads::node_join))
            .fallback(unknown(Reason::NotFound, "There is no such route. Nodes join at POST /v1/join."));
    }
    if live.get().fixed.kops.is_some() {
        router = kops::add_routes(router);
    }
    router
        .method_not_allowed_fallback(unknown(Reason::MethodNotAllowed, "This route takes another method."))
        .with_state(live.clone())
}

pub fn metrics(live: &Live) -> Router {
    Router::new().route("/metrics", get(metrics::render)).with_state(live.clone())
}

/// How a route spells a join. Everything between the two halves is the same for all.
#[derive(Clone, Copy)]
pub struct Dialect {
    pub read: fn(&Call<'_>) -> Result<JoinRequest, Refusal>,
    pub write: fn(JoinReply, &Call<'_>) -> anyhow::Result<Response>,
    pub is_kops: bool,
}

pub struct Call<'a> {
    pub app: &'a App,
    pub caller: IpAddr,
    /// Only for `read`.
    pub head: Parts,
    pub body: String,
}

const JSON: Dialect = Dialect {
    read: |call| request::from_json(&call.body),
    write: |reply, _| Ok(Json(reply).into_response()),
    is_kops: false,
};

const KUBECONFIG: Dialect = Dialect {
    read: |call| request::from_parts(&call.head, &call.body),
    write: |reply, _| as_kubeconfig(reply),
    is_kops: false,
};

fn as_kubeconfig(reply: JoinReply) -> anyhow::Result<Response> {
    let token = reply.token.as_ref().ok_or_else(|| anyhow::anyhow!("no token was issued"))?;
    let taints = reply.kubelet.iter().flat_map(|kubelet| &kubelet.taints);
    let taints: Vec<_> = taints.map(|taint| format!("{}={}:{}", taint.key, taint.value, taint.effect)).collect();
    let headers = [
        ("content-type", "application/yaml"),
        ("node-name", reply.node_name.as_str()),
        ("provider-id", reply.provider_id.as_str()),
        ("node-taints", &taints.join(",")),
    ];
    Ok((headers, kubeconfig::with_token(&reply.api_server, &reply.ca_bundle, token)?).into_response())
}

/// Runs in a task of its own, so that a caller who hangs up cannot leave a write without its audit line.
pub async fn join(
    State(app): State<Arc<App>>,
    Extension(peer): Extension<Peer>,
    request: Request,
    dialect: Dialect,
) -> Response {
    let (tasks, runtime) = (app.fixed.tasks.clone(), app.fixed.runtime.clone());
    let work = async move {
        let mut audit = Audit::begin(peer.address);
        let answer = timed("whole", decide(&app, peer, request, dialect, &mut audit)).await;
        audit.finish(answer.as_ref().err(), &app.fixed);
        match answer {
            Ok(response) => ([(CACHE_CONTROL, "no-store"), (REQUEST_ID, &audit.request_id)], response).into_response(),
            Err(refusal) => problem(&refusal, audit.request_id),
        }
    };
    tasks
        .spawn_on(work, &runtime)
        .await
        .unwrap_or_else(|error| problem(&Refusal::outage(Reason::ServerError, error), audit::request_id()))
}

async fn decide(
    app: &App,
    peer: Peer,
    request: Request,
    dialect: Dialect,
    audit: &mut Audit,
) -> Result<Response, Refusal> {
    let (head, body) = request.into_parts();
    let body = request::body(body, app.fixed.limits.read_timeout.0).await?;
    let mut call = Call { app, caller: peer.address, head, body };
    let request = (dialect.read)(&call)?;
    // They point into a read buffer, and would keep all of it.
    (call.head.uri, call.head.headers) = Default::default();
    audit.authorizer = app.admission.authorizers.known(&request.authorizer);
    audit.credential = Some(request.credential);
    if !app.admission.authorizers.judges_client_certificate(&request.authorizer) {
        app.tls.gate_join(&peer.certificates)?;
    }

    let binding = request.binding(&app.cluster_name).into();
    let evidence = Evidence {
        request,
        caller: peer.address,
        certificates: peer.certificates,
        binding,
        is_from_kops: dialect.is_kops,
    };
    let patience = app.fixed.limits.join_timeout.0;
    // Boxed, so that a client which is slow with its body does not hold the space for this.
    let admit = Box::pin(app.admission.admit(&evidence, &mut audit.fields));
    let admitted = peer.activity.during(tokio::time::timeout(patience, admit)).await;
    let (credentials, grant) =
        admitted.map_err(|_| Refusal::outage(Reason::ServerError, format!("no decision in {patience:?}")))??;
    let issued = credentials.into_parts();
    audit.issued = issued.identifiers;
    let reply = JoinReply {
        node_name: issued.name,
        provider_id: grant.machine().facts().provider_id.clone(),
        api_server: app.api_server.clone(),
        ca_bundle: app.ca_bundle.clone(),
        expires_at: issued.expires_at,
        client_certificate: issued.client_certificate,
        serving_certificate: issued.serving_certificate,
        token: issued.token,
        kubelet: Some(grant.kubelet().clone()).filter(|kubelet| *kubelet != Kubelet::default()),
    };
    (dialect.write)(reply, &call).map_err(|error| Refusal::outage(Reason::ServerError, error))
}

async fn info(State(app): State<Arc<App>>, Extension(peer): Extension<Peer>) -> Json<Info> {
    Json(Info {
        cluster_name: app.cluster_name.clone(),
        ca_bundle: app.ca_bundle.clone(),
        authorizers: app.admission.authorizers.names().into_iter().map(str::to_owned).collect(),
        source_address: peer.address.to_string(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
    })
}

/// Anyone may ask, so the cause stays in the log.
async fn ready(State(app): State<Arc<App>>) -> (StatusCode, String) {
    match app.admission.unready_part().await {
        None => (StatusCode::OK, "ok\n".to_owned()),
        Some(part) => (StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {part}\n")),
    }
}

pub fn problem(refusal: &Refusal, request_id: String) -> Response {
    let status = StatusCode::from_u16(refusal.reason.status()).unwrap_or(StatusCode::SERVICE_UNAVAILABLE);
    let headers = [(CONTENT_TYPE, "application/problem+json".to_owned()), (REQUEST_ID, request_id.clone())];
    let retry_after = AppendHeaders(refusal.retry_after().map(|seconds| (RETRY_AFTER, seconds)));
    let problem = Problem {
        title: status.canonical_reason().unwrap_or_default().to_owned(),
        status: status.as_u16(),
        reason: refusal.reason.as_str().to_owned(),
        detail: refusal.detail.clone(),
        request_id,
        expected: refusal.expected.as_deref().cloned(),
    };
    (status, headers, retry_after, Json(problem)).into_response()
}
