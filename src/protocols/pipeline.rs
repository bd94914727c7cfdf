//! Takes a request that a protocol has read through admission, within the time limit.

use std::time::Duration;

use futures::TryFutureExt;

use crate::admission::Admission;
use crate::issuer::{CredentialRequest, Relay};
use crate::machine::Evidence;
use crate::net::{Activity, MutualTls, Peer};
use crate::telemetry::audit::AuditFields;
use crate::telemetry::join_trace::JoinTrace;
use crate::wire::{HttpsUrl, JoinReply, JoinRequest, Kubelet, Reason, Refusal, Secret};

/// What the server gives a protocol for one request.
pub struct Pipeline<'a> {
    pub admission: &'a Admission,
    pub cluster_name: &'a str,
    pub api_server: &'a HttpsUrl,
    pub ca_bundle: &'a str,
    pub mutual_tls: Option<&'a MutualTls>,
    pub proof_format: Option<&'static str>,
    pub timeout: Duration,
    pub peer: &'a Peer,
    pub audit: &'a mut AuditFields,
    pub trace: &'a mut JoinTrace,
}

impl Pipeline<'_> {
    /// Decides a join whose credentials we issue.
    pub async fn join(&mut self, request: JoinRequest) -> Result<JoinReply, Refusal> {
        self.audit.credential = Some(request.credential);
        let evidence = self.evidence(request.binding(self.cluster_name).into(), request)?;
        let wanted = CredentialRequest::of(&evidence.request)?;
        let admit = self.admission.admit(&evidence, &wanted, self.trace);
        let (issued, grant) = within(self.timeout, &self.peer.activity, admit).await?;
        self.audit.issued = issued.identifiers;
        Ok(JoinReply {
            node_name: issued.name,
            provider_id: grant.machine().facts().provider_id.clone(),
            api_server: self.api_server.clone(),
            ca_bundle: self.ca_bundle.to_owned(),
            expires_at: issued.expires_at,
            client_certificate: issued.client_certificate,
            serving_certificate: issued.serving_certificate,
            token: issued.token,
            kubelet: Some(issued.enrolment.over(grant.assessment().kubelet()))
                .filter(|kubelet| *kubelet != Kubelet::default()),
        })
    }

    /// Decides a join whose certificates another server signs. Returns that server's reply, once it is on record.
    pub async fn relay(&mut self, evidence: &Evidence, relay: &dyn Relay) -> Result<Vec<u8>, Refusal> {
        self.audit.credential = Some(evidence.request.credential);
        let wanted = CredentialRequest::Relayed(relay);
        let admit = self.admission.admit(evidence, &wanted, self.trace);
        let (issued, _) = within(self.timeout, &self.peer.activity, admit).await?;
        self.audit.issued = issued.identifiers;
        Ok(issued.relayed_reply.unwrap_or_default())
    }

    /// Runs `work` if the machine could join now. It gets no credential and claims no name. See [`Admission::check`] for
    /// `excused`, and for what `work` is given.
    pub async fn check_then<T, Work: Future<Output = Result<T, Refusal>>>(
        &mut self,
        evidence: &Evidence,
        excused: &[Reason],
        work: impl FnOnce(Option<Refusal>) -> Work,
    ) -> Result<T, Refusal> {
        within(self.timeout, &self.peer.activity, async {
            work(self.admission.check(evidence, excused, self.trace).await?).await
        })
        .await
    }

    /// Puts the request together with what the connection shows. `binding` is what its proof must carry.
    pub fn evidence(&mut self, binding: Secret, request: JoinRequest) -> Result<Evidence, Refusal> {
        let authorizer = self.admission.judge.authorizers.get(&request.authorizer);
        self.audit.authorizer = authorizer.map(|authorizer| authorizer.name);
        let is_own_proof = authorizer.is_some_and(|authorizer| authorizer.verifier.reads_client_certificate());
        let mutual_tls = self.mutual_tls.filter(|_| !is_own_proof);
        Ok(Evidence {
            mutual_tls: mutual_tls.map(|mutual| mutual.check(&self.peer.certificates)).transpose()?,
            binding,
            request,
            request_id: self.audit.request_id.clone(),
            caller: self.peer.address,
            certificates: self.peer.certificates.clone(),
            proof_format: self.proof_format,
        })
    }
}

/// The work is boxed, because each future that wraps it would otherwise hold a copy.
fn within<T>(
    timeout: Duration,
    activity: &Activity,
    work: impl Future<Output = Result<T, Refusal>>,
) -> impl Future<Output = Result<T, Refusal>> {
    let too_late = move |_| Err(Refusal::outage(Reason::ServerError, format!("no decision in {timeout:?}")));
    activity.during(tokio::time::timeout(timeout, Box::pin(work))).unwrap_or_else(too_late)
}

/// For a reply that cannot be written from what was issued.
pub(super) fn unwritable(cause: impl std::fmt::Display) -> Refusal {
    Refusal::outage(Reason::ServerError, cause)
}
