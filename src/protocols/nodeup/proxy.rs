//! Decides on each of nodeup's requests, and passes those that are admitted on to kops-controller.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use axum::http::StatusCode;
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, TryFutureExt};
use jiff::Timestamp;

use super::reply;
use super::request::{self, CertificateKind, Keys};
use super::settings::Settings;
use super::upstream::{self, Answer, Upstream, unavailable};
use crate::authorizers::nodeup_token::SCHEMES;
use crate::issuer::{Relay, RelayedReply};
use crate::ledger::{NodeJoin, Offer, StoreError};
use crate::machine::NODEUP_FORMAT;
use crate::pki::{Certificate, sha256};
use crate::protocols::pipeline::Pipeline;
use crate::protocols::protocol::{Call, Protocol, ProxyPort, ServerSetup};
use crate::wire::{JoinRequest, Reason, Refusal, Secret};

/// nodeup gives up an attempt after 15 seconds.
const DEADLINE: Duration = Duration::from_secs(14);

/// nodeup ignores `Retry-After`, and can ask again with no pause at all.
const REFUSAL_DELAY: Duration = Duration::from_secs(1);

pub struct Nodeup {
    settings: Settings,
    upstream: Upstream,
    cas: Vec<Certificate>,
}

/// One request from nodeup.
struct Exchange<'a> {
    nodeup: &'a Nodeup,
    authorization: &'a Secret,
    body: &'a str,
    /// The call to kops-controller, which starts when it is first awaited. It is shared, so that it is made only once
    /// even if the join starts again or times out.
    call: Shared<BoxFuture<'a, Result<Arc<Answer>, Refusal>>>,
}

struct CertificateCall<'a, 'e> {
    exchange: &'a Exchange<'e>,
    keys: &'a Keys,
}

impl Nodeup {
    /// `cas` are the cluster's.
    pub fn new(settings: &Settings, cas: &[Certificate]) -> anyhow::Result<Self> {
        let upstream = Upstream::new(settings.upstream()?, &settings.server_name, cas)?;
        Ok(Self { settings: settings.clone(), upstream, cas: cas.to_vec() })
    }
}

#[async_trait]
impl Protocol for Nodeup {
    fn path(&self) -> &'static str {
        "/bootstrap"
    }

    async fn serve(&self, call: Call, pipeline: &mut Pipeline<'_>) -> Result<Response, Refusal> {
        let header = call.head.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
        let authorization: Secret = header.unwrap_or_default().to_owned().into();
        drop(call.head);
        let body = call.body;
        let call = self.upstream.bootstrap(&authorization, &body).map_ok(Arc::new).boxed().shared();
        let exchange = Exchange { nodeup: self, authorization: &authorization, body: &body, call };

        // In shadow mode, there must be time left to pass the request on if we cannot decide.
        let reserved = if self.settings.shadow { upstream::TIMEOUT } else { Duration::ZERO };
        pipeline.timeout = pipeline.timeout.min(DEADLINE - reserved);
        match exchange.admit(pipeline).await {
            Ok(reply) => Ok(([(CONTENT_TYPE, "application/json")], reply).into_response()),
            Err(refusal) if self.settings.shadow && may_waive(&refusal, pipeline).await => {
                let cause = refusal.cause.as_ref().map(|cause| format!("{cause}; ")).unwrap_or_default();
                let refusal = refusal.because(format_args!("{cause}nodeup.shadow is on, so kops-controller decides"));
                let answer = pipeline.peer.activity.during(exchange.answer()).await?;
                pipeline.audit.waived = Some(refusal);
                Ok((answer.status, answer.body.clone()).into_response())
            }
            Err(refusal) => Err(refusal),
        }
    }

    fn check(&self, setup: &ServerSetup<'_>) -> anyhow::Result<()> {
        self.settings.check(setup)
    }

    fn proof_format(&self) -> Option<&'static str> {
        Some(NODEUP_FORMAT)
    }

    /// nodeup takes a 409 to mean that its node is set up, and exits. It retries every other status.
    fn status_and_delay(&self, reason: Reason) -> (u16, Duration) {
        match (reason, reason.status()) {
            (Reason::AlreadyRegistered, _) => (409, Duration::ZERO),
            (_, 409) => (503, REFUSAL_DELAY),
            (_, status) => (status, REFUSAL_DELAY),
        }
    }

    fn proxy_port(&self) -> Option<ProxyPort<'_>> {
        let Settings { listen, tls, server_name, shadow, .. } = &self.settings;
        Some(ProxyPort { key: "nodeup", listen: *listen, tls: tls.as_ref(), server_name, is_shadow: *shadow })
    }

    async fn check_upstream(&self) -> anyhow::Result<()> {
        self.upstream.check().await
    }
}

impl Exchange<'_> {
    /// Returns the body of the reply.
    async fn admit(&self, pipeline: &mut Pipeline<'_>) -> Result<Vec<u8>, Refusal> {
        let (keys, wants_config) = request::read(self.body)?;
        let scheme = self.authorization.expose().split(' ').next();
        let known = SCHEMES.iter().find(|(known, _)| Some(*known) == scheme);
        let known = known.filter(|(_, authorizer)| pipeline.admission.judge.authorizers.get(authorizer).is_some());
        let (_, authorizer) = known.ok_or_else(|| {
            Refusal::invalid_proof("the header Authorization must have a token of kops for an authorizer that is on")
        })?;
        let request = JoinRequest {
            authorizer: (*authorizer).to_owned(),
            proof: Some(self.authorization.clone()),
            ..JoinRequest::default()
        };
        let evidence =
            pipeline.evidence(BASE64_STANDARD_NO_PAD.encode(sha256(self.body.as_bytes())).into(), request)?;
        if !keys.is_empty() {
            return pipeline.relay(&evidence, &CertificateCall { exchange: self, keys: &keys }).await;
        }
        // After a reboot, nodeup mounts the node's volumes between its two calls, so a node that has joined gets its config.
        // A node with the role APIServer signs its own certificates, asks for nothing, and may have its Node already.
        let (note, excused): (_, &[Reason]) = if wants_config {
            ("It got its config from kops-controller, and no credential.", &[Reason::AlreadyRegistered])
        } else {
            let excused = &[Reason::AlreadyRegistered, Reason::NameInUse, Reason::JoinWindowClosed];
            ("It asked for nothing, as a node that signs its own certificates does.", excused)
        };
        pipeline.audit.note = Some(note);
        let keys = &keys;
        let pass_on = move |objection: Option<Refusal>| async move {
            let is_new = objection.is_none() && wants_config;
            let answer = self.answer().await?;
            if !is_new && answer.status == StatusCode::CONFLICT {
                return Err(Refusal::new(
                    Reason::AlreadyRegistered,
                    "This machine's Node is Ready, so it needs nothing.",
                ));
            }
            let reply = answer.granted()?;
            reply::certificates(reply, keys).map_err(withheld)?;
            if is_new { Ok(reply.to_vec()) } else { reply::without_secrets(reply, wants_config).map_err(withheld) }
        };
        pipeline.check_then(&evidence, excused, pass_on).await
    }

    async fn answer(&self) -> Result<Arc<Answer>, Refusal> {
        self.call.clone().await
    }
}

#[async_trait]
impl Relay for CertificateCall<'_, '_> {
    async fn fetch(&self, offer: &Offer<'_>) -> Result<RelayedReply, Refusal> {
        let assessment = offer.grant().assessment();
        if self.keys.contains_key(&CertificateKind::KubeletServer) && !assessment.gives_serving_certificate() {
            let refusal = Refusal::new(Reason::CredentialNotAllowed, "This machine cannot have a serving certificate.");
            return Err(refusal.because(format_args!("rule {} has servingCertificate: false", assessment.rule())));
        }
        let answer = self.exchange.answer().await?;
        let reply = answer.granted()?;
        let entries = reply::check(reply, self.keys, offer, &self.exchange.nodeup.cas).map_err(withheld)?;
        Ok(RelayedReply { reply: reply.to_vec(), entries })
    }
}

/// Whether shadow mode passes a refused request on. What kops-controller then issues is on no record, so the request is
/// not passed on if the name is revoked or has cut-off certificates: the webhook would deny the new certificate.
async fn may_waive(refusal: &Refusal, pipeline: &Pipeline<'_>) -> bool {
    let Pipeline { admission, trace, .. } = pipeline;
    let forbids = |record: Result<Option<Arc<NodeJoin>>, StoreError>| match record {
        Ok(record) => record.is_some_and(|record| record.state().denies_unknown_certificates(Timestamp::now())),
        Err(error) => matches!(error, StoreError::Unreadable { is_revoked: true, .. }),
    };
    if let Some(machine) = &trace.machine
        && forbids(admission.ledger.record_of(machine))
    {
        return false;
    }
    // This finds an earlier owner's record too, and works while the API server is down.
    for name in trace.node.iter().chain(&trace.names) {
        if forbids(admission.ledger.last_seen(name)) {
            return false;
        }
    }
    refusal.reason != Reason::Revoked
}

fn withheld(why: anyhow::Error) -> Refusal {
    unavailable(why.context("its reply is not handed out"))
}
