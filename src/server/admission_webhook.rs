//! The port of the admission webhooks, on the host's loopback. `enforcement/admission_review.rs` has their answers.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::TryStreamExt;
use serde::Deserialize;
use serde_json::{Value, json};

use super::app::{App, Live};
use super::port::{PortKind, service};
use crate::admission::Admission;
use crate::enforcement::admission_review::{Answer, Request, Reviewer};
use crate::enforcement::webhook_config::{Endpoint, PATH};
use crate::net::{self, AcceptRuntime, Identity, tls_acceptor};
use crate::telemetry::metrics::METRICS;

/// A review holds an object twice. An ordinary Node takes a tenth of this.
const LARGEST_REVIEW: usize = 1 << 20;

/// With the size of a review, this bounds memory.
const CONNECTIONS: u16 = 32;

#[derive(Deserialize)]
struct AdmissionReview {
    request: Request,
}

/// Starts to serve the port. If it is taken, this waits until it is free, since joins do not depend on it.
pub async fn listen(
    live: &Live,
    acceptor: &AcceptRuntime,
    port: u16,
    is_shared: bool,
    replica: &str,
) -> Result<Endpoint> {
    let mut has_said = false;
    let listener = loop {
        match net::bind((Ipv4Addr::LOCALHOST, port).into(), is_shared) {
            Ok(listener) => break listener,
            Err(error) if !std::mem::replace(&mut has_said, true) => {
                tracing::error!(cause = format!("{error:#}"), "the admission webhooks wait for webhook.admissionPort");
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(200)).await,
        }
    };
    let (identity, certificate) = Identity::for_loopback(replica)?;
    let router = Router::new().route(PATH, post(admit)).with_state(live.clone());
    acceptor.serve(
        listener,
        service(live, router, PortKind::Admission(tls_acceptor(Arc::new(identity))?)),
        CONNECTIONS,
    )?;
    Ok(Endpoint { port, certificate })
}

async fn admit(State(app): State<Arc<App>>, body: Body) -> Response {
    let answer = async {
        let body = tokio::time::timeout(app.process.limits.read_timeout.0, read_start(body)).await??;
        // Parsing a large object must not hold up the authorization webhook, which shares this thread.
        app.process.runtime.spawn(respond(Arc::clone(&app), body)).await?
    };
    match answer.await {
        Ok(response) => {
            Json(json!({ "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response }))
                .into_response()
        }
        Err(error) => {
            METRICS.count_admission_review("error");
            (StatusCode::SERVICE_UNAVAILABLE, format!("node-authorizer: {error:#}\n")).into_response()
        }
    }
}

/// Reads the whole body, so that the API server gets our answer, but keeps little more than the largest review.
async fn read_start(body: Body) -> Result<Vec<u8>, axum::Error> {
    let keep = async |mut kept: Vec<u8>, piece: axum::body::Bytes| {
        if kept.len() <= LARGEST_REVIEW {
            kept.extend_from_slice(&piece);
        }
        Ok(kept)
    };
    body.into_data_stream().try_fold(Vec::new(), keep).await
}

async fn respond(app: Arc<App>, body: Vec<u8>) -> Result<Value> {
    let refusal = |uid: &str, why: &str| json!({ "uid": uid, "allowed": false, "status": { "code": 403, "message": format!("node-authorizer: {why}") } });
    // An error would let the request through, so a node could get past us by padding it. The review's ID comes first.
    if body.len() > LARGEST_REVIEW {
        let start = String::from_utf8_lossy(body.get(..256).unwrap_or_default()).into_owned();
        let is_record = start.contains(r#""kind":"NodeJoin""#);
        ensure!(app.admission.observer.is_none() && !is_record, "the object is too large to check");
        let uid = start.split_once(r#""uid":""#).and_then(|(_, rest)| rest.split('"').next());
        METRICS.count_admission_review("refused");
        return Ok(refusal(uid.context("the review has no ID")?, "the object is too large to check"));
    }
    let AdmissionReview { request } = serde_json::from_slice(&body)?;
    drop(body);
    let Admission { ledger, judge, listed, observer, .. } = &*app.admission;
    let reviewer = Reviewer {
        ledger,
        history: &app.admission.history,
        policy: &judge.policy,
        authorizers: &judge.authorizers,
        listed,
        observer: observer.as_ref(),
        second_looks: &app.process.second_looks,
        refuses_nodes: !app.has_shadow_mode || observer.is_some(),
    };
    let uid = &request.uid;
    let (result, response) = match reviewer.review(&request).await? {
        Answer::Allow => ("allowed", json!({ "uid": uid, "allowed": true })),
        Answer::Patch(patch) => {
            let patch = BASE64_STANDARD.encode(json!(patch).to_string());
            let result = if request.resource.resource == "nodejoins" && request.operation == "CREATE" {
                "probe"
            } else {
                "corrected"
            };
            (result, json!({ "uid": uid, "allowed": true, "patchType": "JSONPatch", "patch": patch }))
        }
        Answer::Hold => ("held", refusal(uid, "this server decides on the request")),
        Answer::Refuse { node, why } => {
            let what = format!("{} {}", request.operation.to_lowercase(), request.resource.resource);
            app.process.audit.record_denied_request("admission", &node, &what, why);
            ("refused", refusal(uid, why))
        }
    };
    METRICS.count_admission_review(result);
    Ok(response)
}
