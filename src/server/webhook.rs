//! The API server's authorization webhook. It denies or has no opinion, and never allows.

use std::borrow::Cow;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use k8s_openapi::api::authorization::v1::SubjectAccessReviewSpec;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::app::App;
use super::problem::problem;
use crate::admission::Admission;
use crate::enforcement::{self, probe};
use crate::kube::certificate_fingerprint;
use crate::net::{Peer, read_body};
use crate::telemetry::audit::request_id;
use crate::telemetry::metrics::METRICS;
use crate::wire::{Reason, Refusal};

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
        let status = match denial(&app, &review.spec)? {
            None => json!({ "allowed": false }),
            Some(why) => json!({ "allowed": false, "denied": true, "reason": format!("node-authorizer: {why}") }),
        };
        Ok(json!({ "apiVersion": review.api_version, "kind": "SubjectAccessReview", "status": status }))
    };
    // A failure is an error and not "no opinion", so that the admin's failurePolicy decides.
    answer.await.map_or_else(|refusal| problem(&refusal, request_id()), |answer| Json(answer).into_response())
}

async fn read(app: &App, peer: &Peer, request: Request) -> Result<SubjectAccessReview, Refusal> {
    if !app.webhook_callers.iter().any(|network| network.contains(&peer.address)) {
        return Err(Refusal::new(Reason::WrongSourceAddress, format!("{} is not in webhook.allowFrom.", peer.address)));
    }
    let body = read_body(request.into_body(), app.process.limits.read_timeout.0).await?;
    serde_json::from_str(&body)
        .map_err(|_| Refusal::malformed("The body is not an authorization.k8s.io/v1 SubjectAccessReview."))
}

fn denial(app: &App, review: &SubjectAccessReviewSpec) -> Result<Option<Cow<'static, str>>, Refusal> {
    METRICS.webhook_calls.inc();
    let Some(node) = review.user.as_deref().and_then(|user| user.strip_prefix("system:node:")) else {
        return Ok(None);
    };
    let Admission { ledger, listed, observer, .. } = &*app.admission;
    if review.extra.as_ref().is_some_and(|extra| extra.contains_key(probe::EXTRA_KEY)) {
        return Ok(Some(probe::answer(ledger, listed, node)?.into()));
    }
    let sha256 = certificate_fingerprint(review.extra.as_ref());
    if let Some(why) = enforcement::denial(ledger, listed, node, sha256)?
        && enforcement::is_enforced(ledger, observer.as_ref(), node, why)
    {
        METRICS.webhook_denials.inc();
        let target = review.resource_attributes.iter().flat_map(|it| [it.verb.as_deref(), it.resource.as_deref()]);
        app.process.audit.record_denied_request(
            "authorization",
            node,
            &Vec::from_iter(target.flatten()).join(" "),
            why,
        );
        return Ok(Some(why.into()));
    }
    // Denying self-renewal leaves the CSR pending, so that our controller judges it. It cannot do that with no
    // fingerprint, or on a standalone server, so those renewals are left to the controller manager.
    let can_judge =
        app.process.client.is_some() && observer.is_none() && sha256.is_some() && is_about_self_renewal(review);
    let is_ours = can_judge && ledger.standing(node)?.is_some_and(|standing| standing.is_held_to_rule(sha256));
    Ok(is_ours.then_some("this server decides on the renewals of nodes that it has on record".into()))
}

/// The controller manager asks this before it approves a kubelet's renewal.
fn is_about_self_renewal(review: &SubjectAccessReviewSpec) -> bool {
    review.resource_attributes.as_ref().is_some_and(|target| {
        target.resource.as_deref() == Some("certificatesigningrequests")
            && target.subresource.as_deref() == Some("selfnodeclient")
    })
}
