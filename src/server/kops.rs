//! The routes of the node-authorizer that kops shipped until 1.19, as one more spelling of a join.

use std::sync::Arc;

use anyhow::Context;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::connections::Peer;
use super::routes::{Call, Dialect, join};
use super::{App, Live, metrics};
use crate::wire::kops::{self, Authorizer, Registration, Spec, Status};
use crate::wire::{CredentialKind, JoinReply, JoinRequest, Refusal, Secret};

pub fn add_routes(router: Router<Live>) -> Router<Live> {
    router
        .route("/authorize/{hostname}", post(authorize))
        .route("/health", get(async || "OK\n"))
        .route("/metrics", get(metrics::render))
}

async fn authorize(State(app): State<Arc<App>>, peer: Extension<Peer>, request: Request) -> Response {
    let response = join(State(Arc::clone(&app)), peer, request, Dialect { read, write, is_kops: true }).await;
    match response.status() {
        StatusCode::OK => app.fixed.metrics.count_kops("allowed"),
        StatusCode::FORBIDDEN => app.fixed.metrics.count_kops("denied"),
        _ => {}
    }
    response
}

fn read(call: &Call<'_>) -> Result<JoinRequest, Refusal> {
    let authorizer = call.app.fixed.kops.map_or(Authorizer::Aws, |kops| kops.authorizer);
    let malformed = || {
        Refusal::malformed("The body must be JSON, with the text of instance-identity/pkcs7 in base64 as `Document`.")
    };
    Ok(JoinRequest {
        authorizer: authorizer.as_str().to_owned(),
        proof: (authorizer == Authorizer::Aws).then(|| document(&call.body).ok_or_else(malformed)).transpose()?,
        // Only alwaysallow reads it. A kubelet lower-cases its host name too.
        node_name: call.head.uri.path().rsplit('/').next().map(str::to_ascii_lowercase),
        credential: CredentialKind::Token,
        client_csr: None,
        serving_csr: None,
        join_secret: None,
    })
}

pub(super) fn document(body: &str) -> Option<Secret> {
    let request: kops::Request = serde_json::from_str(body).ok()?;
    String::from_utf8(BASE64_STANDARD.decode(request.document.expose()).ok()?).ok().map(Secret::from)
}

fn write(reply: JoinReply, call: &Call<'_>) -> anyhow::Result<Response> {
    let request = Some(BASE64_STANDARD.encode(&call.body).into());
    let spec = Spec { node_name: reply.node_name.to_string(), remote_addr: call.caller.to_string(), request };
    let status = Status { allowed: true, token: reply.token.context("no token was issued")?, reason: String::new() };
    Ok(Json(Registration { spec, status }).into_response())
}
