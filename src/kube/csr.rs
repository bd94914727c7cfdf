//! Kubernetes's CertificateSigningRequest objects: the names that they use, and how to approve or deny one.

pub use k8s_openapi::api::certificates::v1::CertificateSigningRequest as Request;
use k8s_openapi::api::certificates::v1::CertificateSigningRequestCondition as Condition;
use kube::api::PostParams;
use kube::{Api, ResourceExt};

use super::access::User;
use super::calls::{CallError, call};

pub const RESOURCE: &str = "certificatesigningrequests.certificates.k8s.io";
/// The controller manager approves a node's first CSR if its user may create this.
pub const FIRST_APPROVAL: &str = "certificatesigningrequests.certificates.k8s.io/nodeclient";
/// The controller manager approves a node's renewal if the node may create this.
pub const RENEWAL_APPROVAL: &str = "certificatesigningrequests.certificates.k8s.io/selfnodeclient";

pub const CLIENT_SIGNER: &str = "kubernetes.io/kube-apiserver-client-kubelet";
pub const SERVING_SIGNER: &str = "kubernetes.io/kubelet-serving";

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
    let mut decided = request.clone();
    decided.status.get_or_insert_default().conditions.get_or_insert_default().push(Condition {
        type_: kind.to_owned(),
        status: "True".to_owned(),
        reason: Some(reason.to_owned()),
        message: Some(message.to_owned()),
        ..Condition::default()
    });
    let name = request.name_any();
    let params = PostParams::default();
    call("write a CSR's verdict", requests.replace_subresource("approval", &name, &params, &decided)).await.map(drop)
}

pub fn is_pending(request: &Request) -> bool {
    let conditions = request.status.as_ref().and_then(|status| status.conditions.as_deref()).unwrap_or_default();
    !conditions.iter().any(|condition| matches!(condition.type_.as_str(), "Approved" | "Denied" | "Failed"))
}

/// The user who filed the request.
pub fn user(request: &Request) -> &str {
    request.spec.username.as_deref().unwrap_or_default()
}

/// Whether it was filed with a bootstrap token that is not ours, such as kubeadm's.
pub fn is_from_other_token(request: &Request) -> bool {
    user(request).starts_with("system:bootstrap:") && !is_from_our_token(request)
}

/// Whether it was filed with a bootstrap token that we issued.
pub fn is_from_our_token(request: &Request) -> bool {
    request.spec.groups.iter().flatten().any(|group| group == TOKEN_GROUP)
}
