//! The API server's authorization webhook. It denies or has no opinion, and never allows.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use jiff::Timestamp;
use k8s_openapi::api::authorization::v1::SubjectAccessReviewSpec;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::app::App;
use super::problem::problem;
use crate::kube::access::User;
use crate::kube::{CallError, Right, certificate_fingerprint};
use crate::ledger::{Holder, StoreError};
use crate::net::{Peer, read_body};
use crate::telemetry::audit::request_id;
use crate::telemetry::metrics::METRICS;
use crate::wire::{Reason, Refusal};

/// A node that cannot exist. It is always denied, so that [`is_asked`] can see whether the API server asks us.
const PROBE: &str = "webhook_probe";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SubjectAccessReview {
    #[serde(default)]
    api_version: Version,
    #[serde(default, rename = "kind")]
    _kind: Kind,
    #[serde(default)]
    spec: SubjectAccessReviewSpec,
    /// Without this, serde would also take a JSON array for a review.
    #[serde(flatten)]
    _rest: IgnoredAny,
}

/// The fields that we read are the same in both versions. kops can set up a webhook only for the older one.
#[derive(Default, Serialize, Deserialize)]
enum Version {
    #[default]
    #[serde(rename = "authorization.k8s.io/v1")]
    V1,
    #[serde(rename = "authorization.k8s.io/v1beta1")]
    V1Beta1,
}

#[derive(Default, Deserialize)]
enum Kind {
    #[default]
    SubjectAccessReview,
}

pub async fn authorize(State(app): State<Arc<App>>, Extension(peer): Extension<Peer>, request: Request) -> Response {
    let answer = async {
        let review = read(&app, &peer, request).await?;
        let status = match denial(&app, &review.spec).await? {
            None => json!({ "allowed": false }),
            Some(why) => json!({ "allowed": false, "denied": true, "reason": format!("node-authorizer: {why}") }),
        };
        Ok(json!({ "apiVersion": review.api_version, "kind": "SubjectAccessReview", "status": status }))
    };
    // A failure is an error and not "no opinion", so that the admin's failurePolicy decides.
    answer.await.map_or_else(|refusal| problem(&refusal, request_id()), |answer| Json(answer).into_response())
}

/// Whether the API server that `client` calls asks the webhook about nodes, before it asks anything else.
pub async fn is_asked(client: &kube::Client) -> Result<bool, CallError> {
    let status = Right::new("list", "services").check_for(client, User::node(&format!("system:node:{PROBE}"))).await?;
    Ok(!status.allowed && status.reason.is_some_and(|reason| reason.contains("node-authorizer")))
}

async fn read(app: &App, peer: &Peer, request: Request) -> Result<SubjectAccessReview, Refusal> {
    if !app.webhook_callers.iter().any(|network| network.contains(&peer.address)) {
        return Err(Refusal::new(Reason::WrongSourceAddress, format!("{} is not in webhook.allowFrom.", peer.address)));
    }
    let body = read_body(request.into_body(), app.process.limits.read_timeout.0).await?;
    serde_json::from_str(&body)
        .map_err(|_| Refusal::malformed("The body is not an authorization.k8s.io/v1 SubjectAccessReview."))
}

async fn denial(app: &App, review: &SubjectAccessReviewSpec) -> Result<Option<&'static str>, Refusal> {
    METRICS.webhook_calls.inc();
    let Some(node) = review.user.as_deref().and_then(|user| user.strip_prefix("system:node:")) else {
        return Ok(None);
    };
    if node == PROBE {
        return Ok(Some("this is the probe"));
    }
    let sha256 = certificate_fingerprint(review.extra.as_ref());
    let record = match app.admission.ledger.last_seen(node) {
        Err(StoreError::Unreadable { is_revoked: true, .. }) => return Ok(Some("the node is revoked")),
        Err(StoreError::Unreadable { cut_off, .. }) if cut_off.iter().any(|old| Some(old.as_str()) == sha256) => {
            return Ok(Some("this certificate has been cut off"));
        }
        record => record?,
    };
    let Some(record) = record else { return Ok(None) };
    let now = Timestamp::now();
    let state = record.state();
    let denial = state.denial(sha256, now);
    // Denying self-renewal leaves the CSR pending, so that our controller judges it. It cannot do that with no
    // fingerprint, or on a standalone server, so those renewals are left to the controller manager.
    let is_ours = |sha256: &str| state.live_owner().is_some() && state.holder(sha256, now) != Holder::Other;
    if app.process.client.is_some() && denial.is_none() && is_about_self_renewal(review) && sha256.is_some_and(is_ours)
    {
        return Ok(Some("this server decides on the renewals of nodes that it has on record"));
    }
    if let Some(why) = denial {
        METRICS.webhook_denials.inc();
        tracing::debug!(node, sha256, why, "denied a node's request");
    }
    Ok(denial)
}

/// The controller manager asks this before it approves a kubelet's renewal.
fn is_about_self_renewal(review: &SubjectAccessReviewSpec) -> bool {
    review.resource_attributes.as_ref().is_some_and(|target| {
        target.resource.as_deref() == Some("certificatesigningrequests")
            && target.subresource.as_deref() == Some("selfnodeclient")
    })
}
