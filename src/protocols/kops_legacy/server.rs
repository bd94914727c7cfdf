//! The routes that the old client and the old manifests expect.

use std::sync::LazyLock;

use async_trait::async_trait;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get};
use axum::{Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use schemars::JsonSchema;
use serde::Deserialize;

use super::messages::{Authorizer, Registration, Request, Spec, Status};
use crate::protocols::pipeline::{Pipeline, unwritable};
use crate::protocols::protocol::{Call, Protocol, ServerSetup};
use crate::settings::ensure_at;
use crate::telemetry::metrics::{Labels, METRICS};
use crate::wire::{CredentialKind, JoinRequest, Refusal, Secret};

/// This is a gauge because a counter's name would gain `_total`, which the kops server's did not have.
static REQUESTS: LazyLock<Family<Labels<1>, Gauge>> = LazyLock::new(|| {
    let requests = Family::default();
    METRICS.register("counter", "Requests on the kops route that were allowed or denied", requests.clone());
    requests
});

/// The `kops` block of the config file.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Kops")]
pub struct Settings {
    /// The authorizer for every request, since that client does not say which it uses.
    authorizer: Authorizer,
}

impl Settings {
    pub fn read(&self, call: &Call) -> Result<JoinRequest, Refusal> {
        let malformed = || {
            Refusal::malformed(
                "The body must be JSON, with the text of instance-identity/pkcs7 in base64 as `Document`.",
            )
        };
        Ok(JoinRequest {
            authorizer: self.authorizer.as_str().to_owned(),
            proof: (self.authorizer == Authorizer::Aws)
                .then(|| document(&call.body).ok_or_else(malformed))
                .transpose()?,
            // Only alwaysallow reads it. A kubelet lower-cases its host name too.
            node_name: call.head.uri.path().rsplit('/').next().map(str::to_ascii_lowercase),
            credential: CredentialKind::Token,
            ..JoinRequest::default()
        })
    }
}

#[async_trait]
impl Protocol for Settings {
    fn path(&self) -> &'static str {
        "/authorize/{hostname}"
    }

    async fn serve(&self, call: Call, pipeline: &mut Pipeline<'_>) -> Result<Response, Refusal> {
        let request = self.read(&call)?;
        drop(call.head);
        let reply = pipeline.join(request).await?;
        let request = Some(BASE64_STANDARD.encode(&call.body).into());
        let spec = Spec { node_name: reply.node_name.to_string(), remote_addr: call.caller.to_string(), request };
        let token = reply.token.ok_or_else(|| unwritable("no token was issued"))?;
        Ok(Json(Registration { spec, status: Status { allowed: true, token, reason: String::new() } }).into_response())
    }

    fn check(&self, setup: &ServerSetup<'_>) -> anyhow::Result<()> {
        let name = self.authorizer.as_str();
        ensure_at!(setup.authorizers.contains(&name), "kops.authorizer", "{name} is not on");
        ensure_at!(!setup.is_standalone, "kops", "its client takes tokens, and a standalone server has none");
        Ok(())
    }

    fn proof_format(&self) -> Option<&'static str> {
        Some("pkcs7")
    }

    fn other_routes(&self, metrics: MethodRouter) -> Router {
        for action in ["allowed", "denied"] {
            REQUESTS.get_or_create(&[("action", action)]).inc_by(0);
        }
        Router::new().route("/health", get(async || "OK\n")).route("/metrics", metrics)
    }

    fn count(&self, status: StatusCode) {
        let action = match status {
            StatusCode::OK => "allowed",
            StatusCode::FORBIDDEN => "denied",
            _ => return,
        };
        REQUESTS.get_or_create(&[("action", action)]).inc();
    }
}

fn document(body: &str) -> Option<Secret> {
    let request: Request = serde_json::from_str(body).ok()?;
    String::from_utf8(BASE64_STANDARD.decode(request.document.expose()).ok()?).ok().map(Secret::from)
}
