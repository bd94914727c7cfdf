//! The admission webhooks' answers. `webhook_config.rs` says which requests come here.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use jiff::Timestamp;
use k8s_openapi::api::authentication::v1::UserInfo;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::admission_policy::PROBE_ANNOTATION;
use super::denials::{denial, is_enforced, requested_node};
use super::node_patch::{Expected, Node, corrections};
use super::probe;
use super::record_edits::{Record, entry_for};
use super::revoked_names::ListedNames;
use crate::authorizers::Authorizers;
use crate::history::Recorder;
use crate::judge::{csr_lifetime, terms_of};
use crate::kube::{certificate_fingerprint, csr};
use crate::ledger::{Ledger, NameState, NodeJoin, Owner, Standing};
use crate::limits::RateLimiter;
use crate::machine::{Presence, marks_control_plane};
use crate::policy::Policy;
use crate::telemetry::observations::Observer;
use crate::wire::NodeName;

/// How long a read from the API server or the cloud may take. A review seldom makes more than two, and is skipped if it takes three seconds.
const READ_TIMEOUT: Duration = Duration::from_secs(1);

/// The `request` of an AdmissionReview.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    pub uid: String,
    pub operation: String,
    pub resource: Resource,
    user_info: UserInfo,
    object: Option<Box<RawValue>>,
    old_object: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
pub struct Resource {
    pub resource: String,
}

pub enum Answer {
    Allow,
    /// The operations of a JSON patch.
    Patch(Vec<Value>),
    /// Refuses the controller manager's approval, so that the CSR waits for our verdict.
    Hold,
    Refuse {
        node: String,
        why: &'static str,
    },
}

pub struct Reviewer<'a> {
    pub ledger: &'a Ledger,
    pub history: &'a Recorder,
    pub policy: &'a Policy,
    pub authorizers: &'a Authorizers,
    pub listed: &'a ListedNames,
    pub observer: Option<&'a Observer>,
    /// Limits the reads that refusals cause, so that a revoked node cannot use up our calls to the API server.
    pub second_looks: &'a RateLimiter,
    /// It is false while healthy nodes may have certificates that are on no record. The policy still refuses revoked ones.
    pub refuses_nodes: bool,
}

/// The parts of a CSR that we read. The rest could be nested too deeply to parse, and an error would let it through.
#[derive(Deserialize)]
struct Csr {
    spec: k8s_openapi::api::certificates::v1::CertificateSigningRequestSpec,
}

impl Reviewer<'_> {
    /// After an error, the API server goes on as if we were down.
    pub async fn review(&self, request: &Request) -> Result<Answer> {
        match (request.resource.resource.as_str(), request.operation.as_str()) {
            ("nodejoins", "CREATE") => return self.answer_probe(&parse(request.object.as_deref())?),
            ("nodejoins", _) => return self.note_edit(request),
            ("certificatesigningrequests", "UPDATE") => {
                let Csr { spec } = parse(request.object.as_deref())?;
                let is_held = self.holds_approval(&csr::Request { spec, ..Default::default() }).await?;
                return Ok(if is_held { Answer::Hold } else { Answer::Allow });
            }
            ("certificatesigningrequests", _)
                if request.user_info.groups.iter().flatten().any(|it| it == csr::TOKEN_GROUP) =>
            {
                return self.limit_lifetime(None, request).await;
            }
            _ => {}
        }
        let Some(node) = node_of(request.user_info.username.as_deref()) else { return Ok(Answer::Allow) };
        let sha256 = certificate_fingerprint(request.user_info.extra.as_ref());
        if let Some(why) = self.refusal(node.as_str(), sha256).await? {
            return Ok(Answer::Refuse { node: node.to_string(), why });
        }
        match request.resource.resource.as_str() {
            "nodes" => self.correct(node.as_str(), sha256, request).await,
            "certificatesigningrequests" => self.limit_lifetime(sha256, request).await,
            _ => Ok(Answer::Allow),
        }
    }

    /// Has a new CSR ask for its rule's lifetime, in case the controller manager signs it. That cannot be changed later.
    async fn limit_lifetime(&self, sha256: Option<&str>, request: &Request) -> Result<Answer> {
        let Csr { spec } = parse(request.object.as_deref())?;
        let filed = csr::Request { spec, ..Default::default() };
        let Some(node) = requested_node(&filed).filter(|node| node.parse::<NodeName>().is_ok()) else {
            return Ok(Answer::Allow);
        };
        let record = match self.ledger.last_seen(&node)? {
            None if sha256.is_none() => self.latest_record(&node).await?,
            seen => seen,
        };
        let state = record.as_deref().map(NodeJoin::state).filter(|state| Standing::of(state).is_held_to_rule(sha256));
        // If the rule gives no serving certificate, such a request is for another approver.
        let is_ours = |owner: &&Owner| match filed.spec.signer_name.as_str() {
            csr::SERVING_SIGNER => terms_of(self.policy, owner).is_some_and(|terms| terms.has_serving_certificate),
            signer => signer == csr::CLIENT_SIGNER,
        };
        let Some(owner) = state.and_then(NameState::live_owner).filter(is_ours) else { return Ok(Answer::Allow) };
        let lifetime = |is_control_plane: bool| csr_lifetime(self.policy, owner, None, is_control_plane);
        let token = request.user_info.username.as_deref().and_then(csr::token_id);
        // The Node is read only if that matters. If it cannot be, the longer lifetime is the safe one.
        let is_worker = state.zip(token).is_some_and(|(state, id)| state.is_first_token(id))
            || (lifetime(true) != lifetime(false) && in_time(self.ledger.is_control_plane(&node)).await == Some(false));
        let Some(lifetime) = lifetime(!is_worker) else { return Ok(Answer::Allow) };
        let seconds = i32::try_from(lifetime.max(csr::SHORTEST_LIFETIME).as_secs()).unwrap_or(i32::MAX);
        let seconds = seconds.min(filed.spec.expiration_seconds.unwrap_or(i32::MAX));
        let patch = vec![json!({ "op": "add", "path": "/spec/expirationSeconds", "value": seconds })];
        Ok(self.change(&node, "would have the lifetime in their CSRs set to their rule's", patch))
    }

    /// `what` describes the patch, for a server that only observes.
    fn change(&self, node: &str, what: &str, patch: Vec<Value>) -> Answer {
        match self.observer {
            _ if patch.is_empty() => Answer::Allow,
            Some(observer) => {
                observer.note(node, what, &Value::from(patch).to_string());
                Answer::Allow
            }
            None => Answer::Patch(patch),
        }
    }

    async fn refusal(&self, node: &str, sha256: Option<&str>) -> Result<Option<&'static str>> {
        let why = self.checked_denial(node, sha256).await?;
        Ok(why.filter(|why| is_enforced(self.ledger, self.observer, node, why)))
    }

    /// A refusal is checked against the API server where that can be done in time, since our copy of the record may lag.
    async fn checked_denial(&self, node: &str, sha256: Option<&str>) -> Result<Option<&'static str>> {
        if !self.refuses_nodes {
            return Ok(None);
        }
        let remembered = denial(self.ledger, self.listed, node, sha256);
        // A bulk revocation must not use up the second looks, and the policy refuses a listed name anyway.
        let is_listed = self.listed.revokes(node, self.ledger.standing(node).ok().flatten().as_deref());
        if matches!(remembered, Ok(None)) || is_listed || !self.second_looks.take(Instant::now()) {
            return Ok(remembered?);
        }
        let (record, is_control_plane) = tokio::join!(in_time(self.ledger.get(node)), self.is_control_plane(node));
        Ok(match record {
            // If the admin has revoked it with --control-plane, the policy lists it.
            _ if is_control_plane => None,
            Some(record) => record.and_then(|record| Standing::of(record.state()).denial(sha256, Timestamp::now())),
            None => remembered?,
        })
    }

    async fn correct(&self, node: &str, sha256: Option<&str>, request: &Request) -> Result<Answer> {
        let new: Node = parse(request.object.as_deref())?;
        let old: Option<Node> = request.old_object.as_deref().map(|old| parse(Some(old))).transpose()?;
        if old.as_ref().is_some_and(|old| marks_control_plane(&old.metadata.labels)) {
            return Ok(Answer::Allow);
        }
        // A registration is the only chance to set taints, so it must not miss a record that another replica has just made.
        // A record that lists the caller's certificate is no older than its join.
        let has_caller = |state: &NameState| sha256.is_some_and(|sha256| state.has_certificate(sha256));
        let is_in_step = self.ledger.readiness().is_ok() && !self.ledger.is_duplicate(node);
        let record = match self.ledger.last_seen(node) {
            Ok(Some(seen)) if is_in_step && has_caller(seen.state()) => Some(seen),
            _ if old.is_none() => self.latest_record(node).await?,
            seen => seen?,
        };
        let state = record.as_deref().map(NodeJoin::state).filter(|state| Standing::of(state).is_held_to_rule(sha256));
        let Some((state, owner)) = state.and_then(|state| Some((state, state.live_owner()?))) else {
            return Ok(Answer::Allow);
        };
        // The cluster's own tools register such a node, and adoption takes it as they make it.
        if old.is_none() && owner.is_unmanaged() {
            return Ok(Answer::Allow);
        }
        // A certificate that we cannot trace to the owner may be another machine's, which has the name of one that we have not
        // yet seen go. A Node with the dead machine's provider ID would be deleted by the cloud's controller.
        let is_traced = state.token().is_some() || has_caller(state);
        let presence = match old {
            None if !is_traced => in_time(self.authorizers.presence(&owner.stored_machine())).await,
            _ => Some(Presence::Present),
        };
        if matches!(presence, Some(Presence::Absent | Presence::Gone)) {
            return Ok(Answer::Allow);
        }
        let expected = Expected {
            provider_id: presence.and(owner.details().provider_id.as_deref()),
            terms: terms_of(self.policy, owner),
            is_handed_out: &|key, value| !owner.is_unmanaged() && self.policy.hands_out(key, value),
        };
        let patch = corrections(&expected, old.as_ref(), &new);
        Ok(self.change(node, "would have what their kubelets write to their Nodes corrected", patch))
    }

    /// Whether the CSR is one that `controller/csr/` gives a verdict on.
    async fn holds_approval(&self, request: &csr::Request) -> Result<bool> {
        if csr::is_from_other_token(request) {
            let Some(node) = requested_node(request) else { return Ok(self.observer.is_none()) };
            let Ok(node) = node.parse::<NodeName>() else { return Ok(false) };
            let record = self.latest_record(node.as_str()).await?;
            let state = record.as_deref().map(NodeJoin::state);
            let is_kept = |it: &NameState| {
                it.revocation().is_some() || (self.observer.is_none() && it.is_kept_from_other_tokens())
            };
            return Ok(self.listed.check_join(&node, state).is_err() || state.is_some_and(is_kept));
        }
        let Some(node) = node_of(Some(csr::user(request))) else { return Ok(csr::is_from_our_token(request)) };
        let (node, sha256) = (node.as_str(), certificate_fingerprint(request.spec.extra.as_ref()));
        // With no fingerprint, as before Kubernetes 1.32, we judge no renewal.
        let is_ours = sha256.is_some()
            && self.observer.is_none()
            && self.ledger.standing(node)?.is_some_and(|it| it.is_held_to_rule(sha256));
        Ok(self.refusal(node, sha256).await?.is_some() || (is_ours && !self.is_control_plane(node).await))
    }

    fn note_edit(&self, request: &Request) -> Result<Answer> {
        let old: Record = parse(request.old_object.as_deref())?;
        let user = request.user_info.username.as_deref().unwrap_or_default();
        if request.operation == "DELETE" {
            self.history.note_deleter(&old.metadata.uid, user);
            return Ok(Answer::Allow);
        }
        let patch = entry_for(&old, &parse(request.object.as_deref())?, user, self.ledger.now());
        Ok(if patch.is_empty() { Answer::Allow } else { Answer::Patch(patch) })
    }

    fn answer_probe(&self, object: &Node) -> Result<Answer> {
        let node = object.metadata.annotations.get(PROBE_ANNOTATION).context("the probe names no node")?;
        // The answer replaces the node's name, so the policy does not then refuse the probe.
        let annotations = json!({ probe::ANSWER_ANNOTATION: probe::answer(self.ledger, self.listed, node)? });
        Ok(Answer::Patch(vec![json!({ "op": "add", "path": "/metadata/annotations", "value": annotations })]))
    }

    async fn latest_record(&self, node: &str) -> Result<Option<Arc<NodeJoin>>> {
        Ok(in_time(self.ledger.get(node)).await.map_or_else(|| self.ledger.last_seen(node), Ok)?)
    }

    async fn is_control_plane(&self, node: &str) -> bool {
        in_time(self.ledger.is_control_plane(node)).await == Some(true)
    }
}

/// Gives `None` if the read fails or is too slow. It skips the queue of calls, where it would time out in a storm. The
/// port's limit on connections bounds how many such reads run at once.
async fn in_time<T, E>(read: impl Future<Output = Result<T, E>>) -> Option<T> {
    tokio::time::timeout(READ_TIMEOUT, crate::kube::ahead_of_queue(read)).await.ok()?.ok()
}

fn node_of(user: Option<&str>) -> Option<NodeName> {
    user?.strip_prefix("system:node:")?.parse().ok()
}

fn parse<T: DeserializeOwned>(object: Option<&RawValue>) -> Result<T> {
    Ok(serde_json::from_str(object.context("the review has no object")?.get())?)
}
