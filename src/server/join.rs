//! Serves one join: the protocol reads it, admission decides it, and the audit log records it.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::Request;
use axum::http::header::CACHE_CONTROL;
use axum::response::{IntoResponse, Response};

use super::app::App;
use super::problem::{REQUEST_ID, problem, problem_with_status};
use crate::net::{Peer, read_body};
use crate::protocols::{Call, Pipeline, Protocol};
use crate::telemetry::audit::{AuditFields, request_id};
use crate::telemetry::join_trace::JoinTrace;
use crate::telemetry::metrics::timed;
use crate::wire::{Reason, Refusal};

/// The join runs in a task of its own, so that a caller who hangs up cannot leave a write without its audit line.
pub async fn serve(app: Arc<App>, peer: Peer, request: Request, protocol: Arc<dyn Protocol>) -> Response {
    let process = Arc::clone(&app.process);
    let work = async move {
        let mut audit = AuditFields::begin(peer.address);
        let mut trace = JoinTrace::default();
        let answer = timed("whole", decide(&app, &peer, request, protocol.as_ref(), &mut audit, &mut trace)).await;
        app.process.audit.record_join(&audit, &trace, answer.as_ref().err());
        let (response, delay) = match answer {
            Ok(response) => {
                let headers = [(CACHE_CONTROL, "no-store"), (REQUEST_ID, &audit.request_id)];
                ((headers, response).into_response(), Duration::ZERO)
            }
            Err(refusal) => {
                let (status, delay) = protocol.status_and_delay(refusal.reason);
                (problem_with_status(&refusal, status, audit.request_id), delay)
            }
        };
        protocol.count(response.status());
        (response, delay)
    };
    let (response, delay) = match process.tasks.spawn_on(work, &process.runtime).await {
        Ok(done) => done,
        Err(error) => return problem(&Refusal::outage(Reason::ServerError, error), request_id()),
    };
    // The connection keeps its slot during the delay, which counts as time spent waiting for the client.
    if !delay.is_zero() {
        tokio::time::sleep(delay).await;
    }
    response
}

async fn decide(
    app: &App,
    peer: &Peer,
    request: Request,
    protocol: &dyn Protocol,
    audit: &mut AuditFields,
    trace: &mut JoinTrace,
) -> Result<Response, Refusal> {
    let limits = app.process.limits;
    let (head, body) = request.into_parts();
    let call = Call { caller: peer.address, head, body: read_body(body, limits.read_timeout.0).await? };
    let mut pipeline = Pipeline {
        admission: &app.admission,
        cluster_name: &app.cluster_name,
        api_server: &app.api_server,
        ca_bundle: &app.ca_bundle,
        mutual_tls: app.mutual_tls.as_ref(),
        proof_format: protocol.proof_format(),
        timeout: limits.join_timeout.0,
        peer,
        audit,
        trace,
    };
    protocol.serve(call, &mut pipeline).await
}
