//! The checks of the cluster. The API server's flags cannot be read, so each check tests a flag's effect instead.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use k8s_openapi::api::core::v1::Secret;
use kube::api::{DeleteParams, ListParams, PostParams};
use kube::{Api, Client};
use serde_json::{Value, json};

use super::enforcement::stock_tokens;
use super::findings::Findings;
use crate::cli::enforcement::{Coverage, Enforcement};
use crate::config::Level;
use crate::controller::renewals;
use crate::kube::access::User;
use crate::kube::clocks::NOTICEABLE;
use crate::kube::csr::{self, TOKEN_USER};
use crate::kube::{CallError, Right, call, create};
use crate::ledger::{NodeJoin, Nodes};
use crate::pki::random;
use crate::server::rights;
use crate::telemetry::decision_log::{self, Log};
use crate::telemetry::replica_status::{NoticeKind, merged_notices};

const NODE: User<'_> = User::node("system:node:node-authorizer-doctor");

/// What a check found to be wrong, if anything.
type Problem = Result<Option<String>>;

pub struct Checks<'a> {
    pub client: Client,
    pub needed: Vec<Right>,
    pub has_tokens: bool,
    pub account: &'a str,
}

impl Checks<'_> {
    /// Returns the Nodes' provider IDs.
    pub async fn run(&self, enforcement: &Enforcement, findings: &mut Findings) -> Result<Vec<String>> {
        let provider_ids = Nodes::new(&self.client).provider_ids().await?.into_iter().map(|(_, id)| id).collect();
        let logs = decision_log::list(&self.client).await;
        let definitions = self.definitions(logs.as_ref().err()).await;
        findings.require("resource definitions", definitions, "kubectl apply -f charts/node-authorizer/crds/");
        match logs {
            Ok(logs) => check_replicas(logs, findings),
            Err(error) => findings.require("a running server", Err(error.into()), ""),
        }
        findings.require("the server's RBAC", self.rights().await, rights::FIX);
        self.check_api_server(findings).await;
        let blanket = self
            .granted(TOKEN_USER, "create", csr::FIRST_APPROVAL)
            .await
            .map(|by| by.map(|by| format!("any token gets any node's certificate ({by})")));
        findings.add(
            "no blanket CSR approval",
            if self.has_tokens { Level::Error } else { Level::Warning },
            blanket,
            "Delete that binding, or narrow it to a group of its own.",
        );
        findings.advise(
            "no stock bootstrap token",
            stock_tokens(&self.client).await,
            "Run `kubeadm token delete ID` once the nodes that need it have joined.",
        );
        let renewal = self.granted(NODE, "create", csr::RENEWAL_APPROVAL).await;
        if !renewals::has_fingerprints(&self.client).await? {
            let problem = renewal
                .map(|by| by.is_none().then(|| "before Kubernetes 1.32, the server approves no renewal".to_owned()));
            findings.require(
                "stock self-renewal",
                problem,
                "Bind system:nodes to selfnodeclient, as docs/tasks/install.md shows under \"Remove it\".",
            );
        } else {
            // Either kind of webhook keeps nodes that are on record from using the stock binding.
            let is_asked = enforcement.of_renewals() == Coverage::Everywhere;
            let problem =
                renewal.map(|by| by.filter(|_| !is_asked).map(|by| format!("any node renews itself unchecked ({by})")));
            findings.advise(
                "no stock self-renewal",
                problem,
                "Get the admission webhooks in force on every API server. Leave the binding in place.",
            );
        }
        if self.has_tokens {
            findings.require(
                "token authentication",
                self.token_authentication().await,
                "Give the API server --enable-bootstrap-token-auth.",
            );
            let may_file = self
                .granted(TOKEN_USER, "create", csr::RESOURCE)
                .await
                .map(|by| by.is_none().then(|| "our tokens may not file a CSR".to_owned()));
            findings.require("the tokens' RBAC", may_file, rights::FIX);
        }
        Ok(provider_ids)
    }

    /// The checks that need nothing of ours to be installed.
    pub async fn check_api_server(&self, findings: &mut Findings) {
        findings.require(
            "Node authorization",
            self.node_authorization().await,
            "Put Node before RBAC among the API server's authorizers, and bind no role to system:nodes.",
        );
        findings.require(
            "NodeRestriction",
            self.node_restriction().await,
            "Add NodeRestriction to the API server's --enable-admission-plugins.",
        );
    }

    async fn definitions(&self, logs_error: Option<&CallError>) -> Problem {
        let one = ListParams::default().limit(1);
        let joins = call("list NodeJoins", Api::<NodeJoin>::all(self.client.clone()).list(&one)).await.err();
        match joins.or(logs_error.cloned()) {
            Some(error) if !error.is_not_found() => Err(error.into()),
            error => Ok(error.map(|error| error.to_string())),
        }
    }

    async fn rights(&self) -> Problem {
        let user = format!("system:serviceaccount:{}", self.account);
        let server = User { name: &user, groups: &["system:serviceaccounts", "system:authenticated"] };
        let mut missing = Vec::new();
        for right in &self.needed {
            if !right.check_for(&self.client, server).await?.allowed {
                missing.push(right.to_string());
            }
        }
        Ok((!missing.is_empty()).then(|| format!("{user} may not {}", missing.join(", "))))
    }

    async fn node_authorization(&self) -> Problem {
        if let Some(by) = self.granted(NODE, "get", "secrets@kube-system unrelated").await? {
            return Ok(Some(format!("any node may read any Secret ({by})")));
        }
        Ok(self.granted(NODE, "list", "services").await?.is_none().then(|| "a node may do nothing".to_owned()))
    }

    /// Has one node try to create another's Node, as a dry run.
    async fn node_restriction(&self) -> Problem {
        let node =
            json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": "node-authorizer-doctor-other" } });
        let mut request = kube::core::Request::new("/api/v1/nodes")
            .create(&PostParams { dry_run: true, field_manager: None }, node.to_string().into())?;
        request.headers_mut().insert("impersonate-user", NODE.name.parse()?);
        request.headers_mut().insert("impersonate-group", "system:nodes".parse()?);
        match call("act as a node", self.client.request::<Value>(request)).await {
            Ok(_) => Ok(Some("a node may create and change other Nodes".to_owned())),
            Err(error) if error.to_string().contains("is not allowed to modify node") => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// Makes a token that never leaves this process, has the API server review it, and deletes it.
    async fn token_authentication(&self) -> Problem {
        let id = hex::encode(random::<3>()?);
        let secret = hex::encode(random::<8>()?);
        let secrets = Api::<Secret>::namespaced(self.client.clone(), "kube-system");
        let name = format!("bootstrap-token-{id}");
        let expiry = format!("{:.0}", Timestamp::now().checked_add(Duration::from_mins(1))?);
        let data = json!({ "token-id": id, "token-secret": secret, "expiration": expiry, "usage-bootstrap-authentication": "true" });
        let object = serde_json::from_value(
            json!({ "metadata": { "name": name }, "type": "bootstrap.kubernetes.io/token", "stringData": data }),
        )?;
        call("create a trial token", secrets.create(&PostParams::default(), &object)).await?;
        let review = TokenReview {
            spec: TokenReviewSpec { token: format!("{id}.{secret}").into(), ..TokenReviewSpec::default() },
            ..TokenReview::default()
        };
        // The API server learns of the token by a watch. If we asked too early, it would cache the refusal.
        tokio::time::sleep(Duration::from_secs(1)).await;
        let review = create("review a trial token", &self.client, review).await;
        call("delete a trial token", secrets.delete(&name, &DeleteParams::default())).await?;
        let is_accepted = review?.status.and_then(|status| status.authenticated) == Some(true);
        Ok((!is_accepted).then(|| "the API server does not accept bootstrap tokens".to_owned()))
    }

    /// Returns the API server's reason for allowing the request, or `None` if it is not allowed.
    async fn granted(&self, user: User<'_>, verb: &'static str, target: &str) -> Problem {
        let status = Right::new(verb, target).check_for(&self.client, user).await?;
        Ok(status.allowed.then(|| status.reason.unwrap_or_else(|| "not by RBAC".to_owned())))
    }
}

/// Adds whether a replica is running, and what those that are say of themselves and of the nodes.
fn check_replicas(mut logs: Vec<(String, Log)>, findings: &mut Findings) {
    let skewed: Vec<String> = logs.iter().filter_map(describe_skew).collect();
    logs.retain(|(_, log)| log.is_of_a_running_replica());
    let problem = logs.is_empty().then(|| "no replica has reported in the last three minutes".to_owned());
    findings.require("a running server", Ok(problem), "Start it, or read its log.");
    let problem = (!skewed.is_empty()).then(|| skewed.join("; "));
    findings.require("the replicas' clocks", Ok(problem), "Set the time right on that host, and keep NTP running.");
    for (name, log) in logs.iter().filter(|(_, log)| !log.replica.problems.is_empty()) {
        let problem = Ok(Some(log.replica.problems.join("; ")));
        findings.advise(&format!("the replica {name}"), problem, "Its log has the cause.");
    }
    for notice in merged_notices(logs.iter().map(|(_, log)| &log.replica)) {
        let level = if notice.kind == NoticeKind::Held { Level::Error } else { Level::Warning };
        findings.add("the rules and the nodes agree", level, Ok(Some(notice.to_string())), notice.kind.advice());
    }
}

fn describe_skew((name, log): &(String, Log)) -> Option<String> {
    let seconds = log.clock_skew_seconds;
    // Correct for the skew, because a wrong clock makes a running replica's log look old or from the future.
    let updated_at = log.updated_at.checked_sub(jiff::SignedDuration::from_secs(seconds)).ok()?;
    let is_running = log.is_of_a_running_replica() || Log { updated_at, ..log.clone() }.is_of_a_running_replica();
    let side = if seconds > 0 { "ahead of" } else { "behind" };
    (is_running && seconds.unsigned_abs() > NOTICEABLE.as_secs().unsigned_abs())
        .then(|| format!("{name} is {} seconds {side} another clock", seconds.unsigned_abs()))
}
