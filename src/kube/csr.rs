//! Kubernetes's CertificateSigningRequest objects: the names that they use, and how to sign, approve or deny one.

use std::time::Duration;

use k8s_openapi::ByteString;
pub use k8s_openapi::api::certificates::v1::CertificateSigningRequest as Request;
use k8s_openapi::api::certificates::v1::CertificateSigningRequestCondition as Condition;
use kube::api::PostParams;
use kube::{Api, ResourceExt};

use super::access::User;
use super::calls::{CallError, call};
pub use crate::wire::{CLIENT_SIGNER, SERVING_SIGNER};

pub const RESOURCE: &str = "certificatesigningrequests.certificates.k8s.io";
/// The controller manager approves a node's first CSR if its user may create this.
pub const FIRST_APPROVAL: &str = "certificatesigningrequests.certificates.k8s.io/nodeclient";
/// The controller manager approves a node's renewal if the node may create this.
pub const RENEWAL_APPROVAL: &str = "certificatesigningrequests.certificates.k8s.io/selfnodeclient";

/// The API server refuses a CSR that asks for less.
pub const SHORTEST_LIFETIME: Duration = Duration::from_mins(10);

/// An approved request that has no certificate by then is overdue.
pub const SIGNING_PATIENCE: Duration = Duration::from_secs(30);

/// The type of the condition by which a replica claims a request. It is removed with the next write.
const CLAIM: &str = "NodeAuthorizerSigning";

/// The group of our bootstrap tokens. Only our own approver should act on a CSR from it.
pub const TOKEN_GROUP: &str = "system:bootstrappers:node-authorizer";

/// Any one of our tokens, as the API server sees it.
pub const TOKEN_USER: User<'_> =
    User { name: "system:bootstrap:any", groups: &["system:bootstrappers", TOKEN_GROUP, "system:authenticated"] };

/// Adds the condition `Approved` or `Denied`. The write is conditional on the version that was judged, so the verdict
/// cannot land on another request of the same name.
pub async fn write_verdict(
    requests: &Api<Request>,
    request: &Request,
    kind: &str,
    reason: &str,
    message: &str,
) -> Result<(), CallError> {
    write(requests, "approval", "write a CSR's verdict", with_condition(request, kind, reason, message)).await.map(drop)
}

/// Claims the request for this replica, in place of any earlier claim. It is a conflict if another was first.
pub async fn claim(requests: &Api<Request>, request: &Request) -> Result<Request, CallError> {
    // A write that changed nothing would succeed for every replica.
    let message = format!("A replica is signing version {}.", request.resource_version().unwrap_or_default());
    write(requests, "status", "claim a CSR", with_condition(request, CLAIM, "Claimed", &message)).await
}

pub async fn write_certificate(requests: &Api<Request>, claimed: Request, chain: String) -> Result<Request, CallError> {
    let mut signed = without_claim(claimed);
    signed.status.get_or_insert_default().certificate = Some(ByteString(chain.into()));
    write(requests, "status", "write a CSR's certificate", signed).await
}

async fn write(requests: &Api<Request>, part: &str, action: &'static str, new: Request) -> Result<Request, CallError> {
    call(action, requests.replace_subresource(part, &new.name_any(), &PostParams::default(), &new)).await
}

fn without_claim(mut request: Request) -> Request {
    request.status.get_or_insert_default().conditions.get_or_insert_default().retain(|it| it.type_ != CLAIM);
    request
}

fn with_condition(request: &Request, kind: &str, reason: &str, message: &str) -> Request {
    let mut request = without_claim(request.clone());
    request.status.get_or_insert_default().conditions.get_or_insert_default().push(Condition {
        type_: kind.to_owned(),
        status: "True".to_owned(),
        reason: Some(reason.to_owned()),
        message: Some(message.to_owned()),
        ..Condition::default()
    });
    request
}

fn has_condition(request: &Request, kinds: &[&str]) -> bool {
    let conditions = request.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.into_iter().any(|condition| kinds.contains(&condition.type_.as_str()))
}

pub fn is_pending(request: &Request) -> bool {
    !has_condition(request, &["Approved", "Denied", "Failed"])
}

pub fn is_signed(request: &Request) -> bool {
    request.status.as_ref().is_some_and(|status| status.certificate.is_some())
}

/// Whether a replica has begun to sign it.
pub fn is_claimed(request: &Request) -> bool {
    has_condition(request, &[CLAIM]) || is_signed(request)
}

/// Whether it is approved, and still has no certificate.
pub fn awaits_signer(request: &Request) -> bool {
    has_condition(request, &["Approved"]) && !has_condition(request, &["Failed"]) && !is_signed(request)
}

/// The user who filed the request.
pub fn user(request: &Request) -> &str {
    request.spec.username.as_deref().unwrap_or_default()
}

/// The ID of the bootstrap token that this user stands for.
pub fn token_id(user: &str) -> Option<&str> {
    user.strip_prefix("system:bootstrap:")
}

/// The lifetime that the request asks for.
pub fn asked_lifetime(request: &Request) -> Option<Duration> {
    request.spec.expiration_seconds.map(|seconds| Duration::from_secs(seconds.unsigned_abs().into()))
}

/// Whether it was filed with a bootstrap token that is not ours, such as kubeadm's.
pub fn is_from_other_token(request: &Request) -> bool {
    token_id(user(request)).is_some() && !is_from_our_token(request)
}

/// Whether it was filed with a bootstrap token that we issued.
pub fn is_from_our_token(request: &Request) -> bool {
    request.spec.groups.iter().flatten().any(|group| group == TOKEN_GROUP)
}
