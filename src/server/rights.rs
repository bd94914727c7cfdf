//! What the server's account must be allowed to do.

use std::time::Duration;

use kube::Client;

use crate::config::Config;
use crate::enforcement::{admission_policy, webhook_config};
use crate::kube::csr::{self, CLIENT_SIGNER, SERVING_SIGNER};
use crate::kube::{CallError, Right};
use crate::policy::Policy;
use crate::wire::CredentialKind;

pub const FIX: &str = "Upgrade the chart with this config, or run `kubectl apply -f docs/examples/rbac.yaml`.";

const WRITE: &str = "get list watch create update patch";

pub fn needed(config: &Config, policy: &Policy) -> Vec<Right> {
    let has_webhooks = config.webhook.admission;
    let has_key = config.signer().ok().flatten().is_some_and(|signer| signer.has_key());
    let all = [
        (true, "get list watch create update delete", "nodejoins.nodeauthorizer.dev"),
        (true, "get list watch create patch delete", "decisionlogs.nodeauthorizer.dev"),
        (true, "get list create update delete", "nodehistories.nodeauthorizer.dev"),
        (policy.needs_approvals(), "get create update", "approvallists.nodeauthorizer.dev"),
        (true, "get list", "nodes"),
        (policy.gives_labels() || policy.adopts(), "watch", "nodes"),
        (policy.gives_labels(), "patch", "nodes"),
        (config.lifecycle.delete_stale_nodes && config.admits_joins(), "delete", "nodes"),
        (true, "get", "leases.coordination.k8s.io@kube-node-lease"),
        (true, "create", "events@default"),
        (true, "list watch", csr::RESOURCE),
        (true, "update", &format!("{}/approval", csr::RESOURCE)),
        (true, "approve", &format!("signers.certificates.k8s.io {CLIENT_SIGNER}")),
        (true, "approve", &format!("signers.certificates.k8s.io {SERVING_SIGNER}")),
        (has_key, "update", &format!("{}/status", csr::RESOURCE)),
        (has_key, "sign", &format!("signers.certificates.k8s.io {CLIENT_SIGNER}")),
        (has_key, "sign", &format!("signers.certificates.k8s.io {SERVING_SIGNER}")),
        (policy.offers(CredentialKind::Token), "create delete", "secrets@kube-system"),
        (true, "get", "endpointslices.discovery.k8s.io@default kubernetes"),
        (true, WRITE, &format!("validatingadmissionpolicies.admissionregistration.k8s.io {}", admission_policy::NAME)),
        (
            has_webhooks,
            WRITE,
            &format!("mutatingwebhookconfigurations.admissionregistration.k8s.io {}", webhook_config::NAME),
        ),
        (has_webhooks, "get", &format!("clusterroles.rbac.authorization.k8s.io {}", webhook_config::OWNER)),
        (true, "create", "subjectaccessreviews.authorization.k8s.io"),
    ];
    let own =
        all.into_iter().filter(|(is_needed, ..)| *is_needed).flat_map(|(_, verbs, target)| Right::each(verbs, target));
    let signers = config.signer().ok().flatten().into_iter().flat_map(|signer| signer.settings.rights());
    own.chain(signers).chain(config.gates(policy, None).rights()).collect()
}

/// Logs the rights that are missing once a minute, until none is.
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
    let mut missing = Vec::new();
    for right in needed {
        if !right.is_ours(client).await? {
            missing.push(right.to_string());
        }
    }
    Ok(missing)
}
