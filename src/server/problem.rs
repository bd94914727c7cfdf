//! Writes a refusal as an HTTP response, in the format of RFC 9457.

use axum::Json;
use axum::http::header::{CONTENT_TYPE, RETRY_AFTER};
use axum::http::{HeaderName, StatusCode};
use axum::response::{AppendHeaders, IntoResponse, Response};

use crate::wire::{Problem, Refusal};

pub const REQUEST_ID: HeaderName = HeaderName::from_static("request-id");

pub fn problem(refusal: &Refusal, request_id: String) -> Response {
    problem_with_status(refusal, refusal.reason.status(), request_id)
}

/// For a client to which the reason's usual status would mean something else.
pub fn problem_with_status(refusal: &Refusal, status: u16, request_id: String) -> Response {
    let status = StatusCode::from_u16(status).unwrap_or(StatusCode::SERVICE_UNAVAILABLE);
    let headers = [(CONTENT_TYPE, "application/problem+json".to_owned()), (REQUEST_ID, request_id.clone())];
    let retry_after = AppendHeaders(refusal.retry_after().map(|seconds| (RETRY_AFTER, seconds)));
    let problem = Problem {
        title: status.canonical_reason().unwrap_or_default().to_owned(),
        status: status.as_u16(),
        reason: refusal.reason.as_str().to_owned(),
        detail: refusal.detail.clone(),
        request_id,
        expected: refusal.expected.as_deref().cloned(),
        challenge: refusal.challenge.as_deref().cloned(),
    };
    (status, headers, retry_after, Json(problem)).into_response()
}
