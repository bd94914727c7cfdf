//! What the server's account must be allowed to do.

use std::time::Duration;

use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec};
use kube::api::PostParams;
use kube::{Api, Client};

use crate::config::Config;
use crate::issuer::{CLIENT_SIGNER, SERVING_SIGNER};
use crate::kube::{CallError, call};
use crate::policy::Policy;
use crate::wire::CredentialKind;

pub const CSRS: &str = "certificatesigningrequests.certificates.k8s.io";
pub const FIX: &str = "Upgrade the chart with this config, or run `kubectl apply -f docs/examples/rbac.yaml`.";

/// A verb, and `RESOURCE[.GROUP][/SUBRESOURCE][@NAMESPACE][ NAME]`.
pub type Right = (&'static str, String);

pub fn needed(config: &Config, policy: &Policy) -> Vec<Right> {
    let has_tokens = policy.offers(CredentialKind::Token);
    let files_requests = config.signer.as_ref().is_some_and(|signer| signer.is_the_clusters());
    let all = [
        (true, "get list watch create update delete", "nodejoins.nodeauthorizer.dev"),
        (true, "get list watch create patch", "decisionlogs.nodeauthorizer.dev"),
        (true, "get list", "nodes"),
        (policy.has_labels(), "watch patch", "nodes"),
        (config.lifecycle.delete_stale_nodes, "delete", "nodes"),
        (true, "get", "leases.coordination.k8s.io@kube-node-lease"),
        (true, "create", "events@default"),
        (true, "list watch", CSRS),
        (files_requests, "create get delete", CSRS),
        (true, "update", &format!("{CSRS}/approval")),
        (true, "approve", &format!("signers.certificates.k8s.io {CLIENT_SIGNER}")),
        (true, "approve", &format!("signers.certificates.k8s.io {SERVING_SIGNER}")),
        (has_tokens, "create delete", "secrets@kube-system"),
        (true, "create", "subjectaccessreviews.authorization.k8s.io"),
    ];
    let rights = all.into_iter().filter(|(is_needed, ..)| *is_needed);
    rights.flat_map(|(_, verbs, target)| verbs.split(' ').map(move |verb| (verb, target.to_owned()))).collect()
}

pub fn attributes(verb: &str, mut target: &str) -> ResourceAttributes {
    let [name, namespace, subresource, group] = [' ', '@', '/', '.'].map(|separator| {
        let (rest, part) = target.split_once(separator)?;
        target = rest;
        Some(part.to_owned())
    });
    let (resource, verb) = (Some(target.to_owned()), Some(verb.to_owned()));
    ResourceAttributes { name, namespace, subresource, group, resource, verb, ..ResourceAttributes::default() }
}

/// Names the rights that are missing, until none is.
pub(super) async fn report(client: &Client, needed: &[Right]) {
    loop {
        match missing(client, needed).await {
            Ok(missing) if missing.is_empty() => return,
            Ok(missing) => tracing::error!(missing = missing.join(", "), "the server's account lacks rights. {FIX}"),
            Err(error) => tracing::debug!(%error, "cannot check the server's rights yet"),
        }
        tokio::time::sleep(Duration::from_mins(1)).await;
    }
}

async fn missing(client: &Client, needed: &[Right]) -> Result<Vec<String>, CallError> {
    let (reviews, mut missing) = (Api::all(client.clone()), Vec::new());
    for (verb, target) in needed {
        let spec =
            SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes(verb, target)), ..Default::default() };
        let review = SelfSubjectAccessReview { spec, ..Default::default() };
        let review = call("review our own access", reviews.create(&PostParams::default(), &review)).await?;
        if !review.status.is_some_and(|status| status.allowed) {
            missing.push(format!("{verb} {target}"));
        }
    }
    Ok(missing)
}
