//! Finds out which layers each API server has in force, by asking it about a node on record. No probe changes anything.

use anyhow::Result;
use kube::api::{ApiResource, DynamicObject, PostParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use super::admission_policy::{self, NO_NODE, PROBE_ANNOTATION};
use super::denials::denial;
use super::revoked_names::ListedNames;
use super::webhook_config::PROBE_LABEL;
use crate::kube::access::User;
use crate::kube::api_servers::ApiServer;
use crate::kube::{CallError, Right, call};
use crate::ledger::{Ledger, NodeJoin, REVOKED, StoreError};
use crate::telemetry::replica_status::{ApiServerStatus, Layers};

/// Where the admission webhook puts its answer to a probe.
pub const ANSWER_ANNOTATION: &str = "nodeauthorizer.dev/probe-answer";

/// A review whose user has this key in its `extra` is a probe of the authorization webhook.
pub const EXTRA_KEY: &str = PROBE_LABEL;

const ANSWER: &str = "this is a probe";

/// The node that a probe asks about.
#[derive(Clone)]
pub enum Subject {
    /// Each layer must say that it is revoked.
    Revoked(String),
    /// The webhooks must be able to look it up.
    Any(String),
}

impl Subject {
    /// `revoked` is the name that was revoked last. Without one, any name on record will do.
    pub fn pick(revoked: Option<String>, ledger: &Ledger) -> Self {
        let any = || {
            ledger.names().ok().and_then(|names| Some(names.last()?.to_string())).unwrap_or_else(|| NO_NODE.to_owned())
        };
        revoked.map_or_else(|| Self::Any(any()), Self::Revoked)
    }

    fn name(&self) -> &str {
        let (Self::Revoked(name) | Self::Any(name)) = self;
        name
    }

    fn is_answered_by(&self, answer: Option<&String>) -> bool {
        answer
            .is_some_and(|answer| answer.contains(ANSWER) && (answer.contains(REVOKED) || matches!(self, Self::Any(_))))
    }
}

/// What either webhook says to a probe. A replica whose copy of the records may be out of date gives no answer.
pub fn answer(ledger: &Ledger, listed: &ListedNames, node: &str) -> Result<String, StoreError> {
    ledger.readiness()?;
    Ok(format!("{ANSWER}; {}", denial(ledger, listed, node, None)?.unwrap_or("the node may go on")))
}

pub async fn api_server(server: &ApiServer, subject: &Subject) -> ApiServerStatus {
    let probe = async || -> Result<Layers> {
        let client = server.connect().await?;
        Ok(layers(&client, subject).await?)
    };
    let (layers, error) =
        probe().await.map_or_else(|error| (None, format!("{error:#}")), |layers| (Some(layers), String::new()));
    ApiServerStatus { address: server.address.clone(), layers, error }
}

async fn layers(client: &Client, subject: &Subject) -> Result<Layers, CallError> {
    let policy = async {
        let node = if let Subject::Revoked(name) = subject { name } else { NO_NODE };
        unless_refused(dry_run(client, node, json!({})).await).map(|answered| answered.is_none())
    };
    let admission_webhooks = async {
        let object = unless_refused(dry_run(client, subject.name(), json!({ PROBE_LABEL: "" })).await)?;
        Ok(object.is_some_and(|object| subject.is_answered_by(object.annotations().get(ANSWER_ANNOTATION))))
    };
    // The Node authorizer allows this request, so it is denied only if our webhook is asked first.
    let authorization_webhook = async {
        let (user, extra) = (format!("system:node:{}", subject.name()), [(EXTRA_KEY.to_owned(), vec![String::new()])]);
        let status =
            Right::new("list", "services").check_with_extra(client, User::node(&user), Some(extra.into())).await?;
        Ok(!status.allowed && subject.is_answered_by(status.reason.as_ref()))
    };
    let (policy, admission_webhooks, authorization_webhook) =
        tokio::try_join!(policy, admission_webhooks, authorization_webhook)?;
    Ok(Layers { policy, admission_webhooks, authorization_webhook })
}

async fn dry_run(client: &Client, node: &str, labels: Value) -> Result<DynamicObject, CallError> {
    let resource = ApiResource::erase::<NodeJoin>(&());
    let mut object = DynamicObject::new("node-authorizer-probe", &resource).data(json!({ "spec": {} }));
    object.metadata.labels = serde_json::from_value(labels).ok();
    object.annotations_mut().insert(PROBE_ANNOTATION.to_owned(), node.to_owned());
    let params = PostParams { dry_run: true, field_manager: None };
    call("make a dry run", Api::<DynamicObject>::all_with(client.clone(), &resource).create(&params, &object)).await
}

/// Turns a refusal by our policy into `None`.
fn unless_refused(outcome: Result<DynamicObject, CallError>) -> Result<Option<DynamicObject>, CallError> {
    match outcome {
        Err(error) if error.is_forbidden() && error.to_string().contains(admission_policy::NAME) => Ok(None),
        outcome => outcome.map(Some),
    }
}
