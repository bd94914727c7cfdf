//! The checks of the layers that contain a revoked node, and of the tokens that could go around this server.

use std::collections::HashMap;

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::api::ListParams;
use kube::{Api, Client};

use super::findings::Findings;
use crate::cli::enforcement::{Comparison, Coverage, Enforcement};
use crate::cli::output::some_of;
use crate::config::Level;
use crate::kube::access::User;
use crate::kube::{Right, csr, list_matching};
use crate::server::rights;
use crate::telemetry::replica_status::Layer;

/// `has_webhooks` says whether the config turns the admission webhooks on.
pub fn check_layers(found: &Enforcement, has_webhooks: bool, findings: &mut Findings) {
    let webhooks_fix = if has_webhooks {
        "Run a replica on that API server's host. If there is one, its log has the cause."
    } else {
        "Remove webhook.admission from the config."
    };
    for (check, layer, is_required, effect, fix) in [
        ("the admission policy", Layer::Policy, true, "a revoked node can go on writing", rights::FIX),
        (
            "the admission webhooks",
            Layer::AdmissionWebhooks,
            has_webhooks,
            "nothing holds a node to its record",
            webhooks_fix,
        ),
        (
            "the revocation webhook",
            Layer::AuthorizationWebhook,
            false,
            "a revoked node can read until you evict its pods",
            "It is optional. docs/tasks/authorization-webhook.md shows how to set it up on every API server.",
        ),
    ] {
        let coverage = found.of(&[layer]);
        let level = if is_required && coverage.has_gap() { Level::Error } else { Level::Warning };
        let problem = match &coverage {
            Coverage::Everywhere => None,
            Coverage::UnknownOn(_) => {
                let cause = found.api_servers.iter().find(|it| it.layers.is_none()).map_or("", |it| &it.error);
                Some(format!("{} ({cause})", coverage.describe()))
            }
            Coverage::Nowhere | Coverage::MissingOn(_) => Some(format!("{}, so {effect}", coverage.describe())),
        };
        findings.add(check, level, Ok(problem), fix);
    }
}

pub fn check_list(comparison: Result<Comparison>, findings: &mut Findings) {
    let check = "the policy lists the revoked nodes";
    let Comparison { unlisted, without_record, .. } = match comparison {
        Ok(comparison) => comparison,
        Err(error) => return findings.require(check, Err(error), ""),
    };
    findings.require(
        check,
        Ok(some_of(&unlisted).map(|names| format!("it lacks {names}"))),
        "Run `node-authorizer nodes revoke NAME` again. The server's log says why it has not listed them.",
    );
    findings.require(
        "no revocation has lost its record",
        Ok(some_of(&without_record).map(|names| format!("the policy refuses {names}, and no record says so"))),
        "Import an export of the ledger. Or, for each name, run `node-authorizer nodes revoke` or `nodes release`.",
    );
}

/// Names the live bootstrap tokens whose CSRs the controller manager approves by itself.
pub async fn stock_tokens(client: &Client) -> Result<Option<String>> {
    let live = |secret: Secret| {
        let field = |key: &str| String::from_utf8(secret.data.as_ref()?.get(key)?.0.clone()).ok();
        let has_expired =
            field("expiration").is_some_and(|at| at.parse().is_ok_and(|at: Timestamp| at < Timestamp::now()));
        let is_live = field("usage-bootstrap-authentication")? == "true" && !has_expired;
        Some((field("token-id").filter(|_| is_live)?, field("auth-extra-groups").unwrap_or_default()))
    };
    let secrets = Api::<Secret>::namespaced(client.clone(), "kube-system");
    let params = ListParams::default().fields("type=bootstrap.kubernetes.io/token");
    let mut by_groups: HashMap<String, Vec<String>> = HashMap::new();
    for (id, groups) in list_matching("list bootstrap tokens", &secrets, params, live).await? {
        by_groups.entry(groups).or_default().push(id);
    }
    let mut approved = Vec::new();
    for (groups, ids) in by_groups.into_iter().filter(|(groups, _)| groups != csr::TOKEN_GROUP) {
        let groups: Vec<&str> =
            groups.split(',').map(str::trim).chain(["system:bootstrappers", "system:authenticated"]).collect();
        let user = User { name: csr::TOKEN_USER.name, groups: &groups };
        if Right::new("create", csr::FIRST_APPROVAL).check_for(client, user).await?.allowed {
            approved.extend(ids);
        }
    }
    Ok(some_of(&approved)
        .map(|ids| format!("whoever has one of these gets a certificate for any name that is not on record: {ids}")))
}
