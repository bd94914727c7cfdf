//! Notices a cluster that would approve our tokens' requests itself, for any node's name.

use std::time::Duration;

use anyhow::bail;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec};
use kube::api::PostParams;
use kube::{Api, Client};
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::tokens::GROUP;
use crate::kube::call;
use crate::wire::{Reason, Refusal};

/// How long an answer is reused. RBAC can change at any time, so it is not asked just once.
const FRESH_FOR: Duration = Duration::from_secs(2);

pub struct Guard {
    reviews: Api<SubjectAccessReview>,
    accept_auto_approval: bool,
    latest: Mutex<Option<(Instant, Result<(), Refusal>)>>,
}

impl Guard {
    pub fn new(client: &Client, accept_auto_approval: bool) -> Self {
        Self { reviews: Api::all(client.clone()), accept_auto_approval, latest: Mutex::new(None) }
    }

    /// Whether a token may be issued now.
    pub async fn check(&self) -> Result<(), Refusal> {
        if self.accept_auto_approval {
            return Ok(());
        }
        let mut latest = self.latest.lock().await;
        if let Some((_, answer)) = latest.as_ref().filter(|(at, _)| at.elapsed() < FRESH_FOR) {
            return answer.clone();
        }
        let answer = match self.permission(Some("nodeclient")).await {
            Ok(None) => Ok(()),
            Ok(Some(binding)) => Err(Refusal::new(Reason::TokensUnsafe, unsafe_because(&binding))),
            Err(error) => Err(Refusal::outage(Reason::SignerUnavailable, error)),
        };
        *latest = Some((Instant::now(), answer.clone()));
        answer
    }

    /// Logs what is amiss, so that the admin hears of it before a node does.
    pub async fn report(&self) -> anyhow::Result<()> {
        match self.permission(Some("nodeclient")).await? {
            Some(binding) if self.accept_auto_approval => tracing::warn!(
                binding,
                "INSECURE: tokens.acceptAutoApproval is set, and each token can get any node's certificate"
            ),
            Some(binding) => tracing::error!("{}", unsafe_because(&binding)),
            None => {}
        }
        if self.permission(None).await?.is_none() {
            tracing::warn!(
                "tokens cannot file a CSR; bind the group {GROUP} to the ClusterRole system:node-bootstrapper"
            );
        }
        Ok(())
    }

    /// What lets one of our tokens create a CSR, or this subresource of one. The built-in approver asks the same.
    async fn permission(&self, subresource: Option<&str>) -> anyhow::Result<Option<String>> {
        let attributes = ResourceAttributes {
            group: Some("certificates.k8s.io".to_owned()),
            resource: Some("certificatesigningrequests".to_owned()),
            subresource: subresource.map(str::to_owned),
            verb: Some("create".to_owned()),
            ..ResourceAttributes::default()
        };
        let spec = SubjectAccessReviewSpec {
            user: Some("system:bootstrap:any".to_owned()),
            groups: Some(["system:bootstrappers", GROUP, "system:authenticated"].map(str::to_owned).into()),
            resource_attributes: Some(attributes),
            ..SubjectAccessReviewSpec::default()
        };
        let review = SubjectAccessReview { spec, ..SubjectAccessReview::default() };
        let review = call("create a SubjectAccessReview", self.reviews.create(&PostParams::default(), &review)).await?;
        let status = review.status.unwrap_or_default();
        if status.allowed {
            return Ok(Some(status.reason.unwrap_or_else(|| "an authorizer other than RBAC".to_owned())));
        }
        // A binding to a role that does not exist grants nothing. Any other failure could hide a grant.
        match status.evaluation_error.filter(|error| !error.trim_end_matches(']').ends_with("not found")) {
            Some(error) => bail!("the API server cannot tell what a token may do: {error}"),
            None => Ok(None),
        }
    }
}

fn unsafe_because(binding: &str) -> String {
    format!(
        "No token is issued, because the cluster would approve its request for any node's name ({binding}). The admin \
         narrows that binding, or sets tokens.acceptAutoApproval. Certificates are not affected."
    )
}
