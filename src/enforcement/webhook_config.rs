//! The MutatingWebhookConfiguration that has each API server call the replica on its own host.
//!
//! The replicas write it, because it holds their certificates and a list of names. Each replica signs its own certificate,
//! since a webhook's URL has no override for the server's name, and the server may have no CA key.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
pub use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration as WebhookConfig;
use k8s_openapi::api::rbac::v1::ClusterRole;
use kube::api::{ObjectMeta, PartialObjectMeta};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use super::objects;
use crate::kube::call;
use crate::kube::csr::{CLIENT_SIGNER, TOKEN_GROUP};
use crate::pki::{self, Certificate};

pub const NAME: &str = "node-authorizer";
pub const PATH: &str = "/admit";

/// The ClusterRole that lets us write the configuration. It owns that, so that an uninstall removes both.
pub const OWNER: &str = "node-authorizer-webhooks";

/// A dry run of a NodeJoin with this label goes to the webhook.
pub const PROBE_LABEL: &str = "nodeauthorizer.dev/probe";

const TIMEOUT_SECONDS: u32 = 3;

/// A certificate's key ends with its process, so old ones do no harm. They are dropped only to bound the size.
const MOST_CERTIFICATES: usize = 32;

/// With a longer list of users than this, every node's requests for tokens go to the webhook.
const LONGEST_USER_LIST: usize = 60_000;

/// This many names never fit that list, however short they are.
pub const TOO_MANY_NAMES: usize = LONGEST_USER_LIST / "system:node:".len();

const IS_NODE: &str = "request.userInfo.username.startsWith('system:node:')";
const IS_LISTED: &str = "request.userInfo.username in ";
const TOKENS_WEBHOOK: &str = "tokens";

/// Where a replica listens, and the certificate that it shows there.
pub struct Endpoint {
    pub port: u16,
    pub certificate: Certificate,
}

/// Adds this replica's certificate, and the names for which pods' tokens must be checked. Other names are removed only
/// with `prune`, so that replicas which differ for a while do not fight.
pub async fn update(
    client: &Client,
    endpoint: &Endpoint,
    own_user: &str,
    token_names: &BTreeSet<String>,
    prune: bool,
) -> Result<()> {
    let roles = Api::<PartialObjectMeta<ClusterRole>>::all(client.clone());
    let owner = call("set up the admission webhooks", roles.get(OWNER)).await?;
    let owner = json!([{ "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "name": OWNER, "uid": owner.uid() }]);
    let owner_references = serde_json::from_value(owner)?;
    let metadata = ObjectMeta { name: Some(NAME.to_owned()), owner_references, ..ObjectMeta::default() };
    let empty = WebhookConfig { metadata, ..WebhookConfig::default() };
    let change = |current: &WebhookConfig| {
        let stored = json!(current.webhooks);
        let users = token_names.iter().map(|name| format!("system:node:{name}"));
        let kept = if prune { Some(BTreeSet::new()) } else { token_users(&stored) };
        let users = kept.map(|kept| kept.into_iter().chain(users).collect());
        let client_config = json!({
            "url": format!("https://127.0.0.1:{}{PATH}", endpoint.port),
            "caBundle": BASE64_STANDARD.encode(pki::to_pem(&bundle(&stored, &endpoint.certificate))),
        });
        let webhooks =
            serde_json::from_value(webhooks(&client_config, own_user, users)).context("a webhook is not valid")?;
        let metadata =
            ObjectMeta { owner_references: empty.metadata.owner_references.clone(), ..current.metadata.clone() };
        Ok(WebhookConfig { metadata, webhooks })
    };
    objects::update("set up the admission webhooks", client, &empty, change).await.map(drop)
}

/// The stored certificates and our own. Of this host's earlier ones, only the latest is kept, whose replica may still run.
fn bundle(stored: &Value, own: &Certificate) -> Vec<Certificate> {
    let pem = stored.pointer("/0/clientConfig/caBundle").and_then(|text| BASE64_STANDARD.decode(text.as_str()?).ok());
    let mut all = pem.and_then(|pem| pki::certificates(pem).ok()).unwrap_or_default();
    if !all.contains(own) {
        let host = |der: &Certificate| {
            pki::parse(der)
                .ok()
                .map(|it| it.subject().iter_organization().map(|it| it.as_slice().to_vec()).collect::<Vec<_>>())
        };
        let latest = all.iter().rfind(|other| host(other) == host(own)).cloned();
        all.retain(|other| host(other) != host(own) || Some(other) == latest.as_ref());
        all.push(own.clone());
        all.drain(..all.len().saturating_sub(MOST_CERTIFICATES));
    }
    all
}

/// The users whose requests for tokens go to the stored webhook. `None` means every node.
fn token_users(stored: &Value) -> Option<BTreeSet<String>> {
    let is_for_tokens = |webhook: &&Value| webhook.get("name").is_some_and(|name| *name == full_name(TOKENS_WEBHOOK));
    let webhook = stored.as_array().into_iter().flatten().find(is_for_tokens);
    match webhook.and_then(|webhook| webhook.pointer("/matchConditions/0/expression")?.as_str()) {
        Some(IS_NODE) => None,
        condition => {
            Some(condition.and_then(|it| serde_json::from_str(it.strip_prefix(IS_LISTED)?).ok()).unwrap_or_default())
        }
    }
}

fn full_name(name: &str) -> String {
    format!("{name}.nodeauthorizer.dev")
}

/// It spells out the API server's defaults, so that a stored configuration can be compared with it.
fn webhooks(client_config: &Value, own_user: &str, token_users: Option<BTreeSet<String>>) -> Value {
    let webhook = |name: &str, group: &str, resources: &[&str], operations: &[&str], condition: &str| {
        json!({
            "name": full_name(name), "clientConfig": client_config, "admissionReviewVersions": ["v1"],
            "rules": [{ "apiGroups": [group], "apiVersions": ["v1"], "resources": resources, "operations": operations, "scope": "*" }],
            "matchConditions": [{ "name": name, "expression": condition }],
            // Healthy nodes must go on while we are down.
            "failurePolicy": "Ignore", "timeoutSeconds": TIMEOUT_SECONDS,
            "matchPolicy": "Equivalent", "namespaceSelector": {}, "objectSelector": {}, "reinvocationPolicy": "Never", "sideEffects": "None",
        })
    };
    // A kubelet can change its labels through the status too. An ordinary report does not, and does not come to us.
    let edits_node = format!(
        "{IS_NODE} && (request.?subResource.orValue('') == '' || \
         object.metadata.?labels.orValue({{}}) != oldObject.metadata.?labels.orValue({{}}))"
    );
    let is_automatic = format!(
        "object.spec.signerName == '{CLIENT_SIGNER}' && \
         object.status.?conditions.orValue([]).exists(it, it.?reason.orValue('') == 'AutoApproved')"
    );
    let files_csr = format!("{IS_NODE} || '{TOKEN_GROUP}' in request.userInfo.?groups.orValue([])");
    let is_probe = format!("request.dryRun && object.metadata.?labels[?'{PROBE_LABEL}'].hasValue()");
    // Our own commands add to a record's history in each write, and do not come to us.
    let edits_record = format!(
        "request.userInfo.username != {} && !request.dryRun && (request.operation == 'DELETE' || \
         (object.?spec != oldObject.?spec && object.?spec.?history == oldObject.?spec.?history))",
        json!(own_user)
    );
    let mut all = vec![
        webhook("nodes", "", &["nodes", "nodes/status"], &["CREATE", "UPDATE"], &edits_node),
        webhook("csrs", "certificates.k8s.io", &["certificatesigningrequests"], &["CREATE"], &files_csr),
        webhook(
            "approvals",
            "certificates.k8s.io",
            &["certificatesigningrequests/approval"],
            &["UPDATE"],
            &is_automatic,
        ),
        webhook("probes", "nodeauthorizer.dev", &["nodejoins"], &["CREATE"], &is_probe),
        webhook("records", "nodeauthorizer.dev", &["nodejoins"], &["UPDATE", "DELETE"], &edits_record),
    ];
    if token_users.as_ref().is_none_or(|users| !users.is_empty()) {
        let listed = token_users.map(|users| format!("{IS_LISTED}{}", json!(users)));
        let condition = listed.as_deref().filter(|listed| listed.len() <= LONGEST_USER_LIST).unwrap_or(IS_NODE);
        all.push(webhook(TOKENS_WEBHOOK, "", &["serviceaccounts/token"], &["CREATE"], condition));
    }
    all.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_users_whose_tokens_are_checked_read_back_and_a_long_list_becomes_every_node() {
        let users = |count: usize| Some((0..count).map(|number| format!("system:node:i-{number:017}")).collect());
        for (given, expected) in [(users(0), users(0)), (users(1000), users(1000)), (users(2000), None), (None, None)] {
            assert_eq!(token_users(&webhooks(&Value::Null, "server", given)), expected);
        }
    }
}
