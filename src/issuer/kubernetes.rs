//! The cluster's own signer: we file and approve CSRs, and the controller manager signs. We hold no CA key.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::certificates::v1::{
    CertificateSigningRequest as Request, CertificateSigningRequestCondition, CertificateSigningRequestSpec,
};
use kube::api::{DeleteParams, ObjectMeta, PostParams};
use kube::{Api, Client, ResourceExt};

use super::authority::{Profile, Signed};
use super::csr::Csr;
use crate::authorizers::HostName;
use crate::kube::{CallError, call};
use crate::pki::{self, Certificate, ClientTrust};
use crate::wire::{ExpectedCsr, NodeName, Refusal};

pub const CLIENT_SIGNER: &str = "kubernetes.io/kube-apiserver-client-kubelet";
pub const SERVING_SIGNER: &str = "kubernetes.io/kubelet-serving";

/// The API refuses to ask for less.
const SHORTEST_TTL: Duration = Duration::from_mins(10);

const SIGNING_TIMEOUT: Duration = Duration::from_secs(10);

pub struct ClusterSigner {
    requests: Api<Request>,
    bundle: Vec<Certificate>,
}

/// CSRs that say exactly what policy allows, and have not been filed.
pub struct Order<'a> {
    signer: &'a ClusterSigner,
    name: NodeName,
    client: &'a Csr,
    serving: Option<(&'a Csr, BTreeSet<HostName>)>,
    ttl: Duration,
}

impl ClusterSigner {
    pub fn new(client: &Client, bundle: &[Certificate]) -> Self {
        Self { requests: Api::all(client.clone()), bundle: bundle.to_vec() }
    }

    /// The controller manager copies subject and SANs from a CSR, so they must be the ones that we would choose.
    pub fn order<'a>(
        &'a self,
        name: &NodeName,
        client: &'a Csr,
        serving: Option<(&'a Csr, BTreeSet<HostName>)>,
        ttl: Duration,
    ) -> Result<Order<'a>, Refusal> {
        let serving_is_exact =
            serving.as_ref().is_none_or(|(csr, hosts)| csr.kubelet_serving(name.as_str()) == Some(hosts));
        if client.kubelet_client() == Some(name.as_str()) && serving_is_exact {
            return Ok(Order { signer: self, name: name.clone(), client, serving, ttl });
        }
        let serving_names = serving.iter().flat_map(|(_, hosts)| hosts).map(ToString::to_string).collect();
        Err(Refusal::csr_mismatch(ExpectedCsr { node_name: name.clone(), serving_names }))
    }

    async fn sign(&self, profile: Profile<'_>, csr: &Csr, ttl: Duration) -> Result<Signed> {
        let is_client = matches!(profile, Profile::KubeletClient(_));
        let (signer, usage) = if is_client { (CLIENT_SIGNER, "client auth") } else { (SERVING_SIGNER, "server auth") };
        let request = Request {
            metadata: ObjectMeta { generate_name: Some("node-authorizer-".to_owned()), ..ObjectMeta::default() },
            spec: CertificateSigningRequestSpec {
                request: ByteString(csr.pem().into()),
                signer_name: signer.to_owned(),
                usages: Some(vec!["digital signature".to_owned(), usage.to_owned()]),
                expiration_seconds: Some(i32::try_from(ttl.max(SHORTEST_TTL).as_secs())?),
                ..CertificateSigningRequestSpec::default()
            },
            status: None,
        };
        // In a task of its own, so that a join that times out still removes its CSR.
        let chain = tokio::spawn(file_and_remove(self.requests.clone(), request)).await??;
        let now = Timestamp::now();
        let chains = if is_client {
            ClientTrust::new(&self.bundle)?.verify(&chain, now).map_err(Into::into)
        } else {
            pki::verify_server(&chain, &self.bundle, now)
        };
        chains.with_context(|| {
            format!("the controller manager's certificate for {signer} does not chain to cluster.caFile")
        })?;
        Signed::new(chain, &profile)
    }
}

async fn file_and_remove(requests: Api<Request>, request: Request) -> Result<Vec<Certificate>> {
    let filed = call("create a CSR", requests.create(&PostParams::default(), &request)).await?;
    let signed = tokio::time::timeout(SIGNING_TIMEOUT, approve_and_collect(&requests, &filed)).await;
    // Also after a failure, or a certificate that is on no record could be signed later.
    if let Err(error) = call("delete a CSR", requests.delete(&filed.name_any(), &DeleteParams::default())).await {
        tracing::warn!(csr = filed.name_any(), %error, "a finished CSR is left for the cluster's cleaner");
    }
    let signer = request.spec.signer_name;
    signed
        .with_context(|| format!("nothing signed for {signer} in {SIGNING_TIMEOUT:?}; check the controller manager"))?
}

async fn approve_and_collect(requests: &Api<Request>, filed: &Request) -> Result<Vec<Certificate>> {
    match decide(requests, filed, "Approved", "NodeAuthorizerJoin", "The machine has proved its identity.").await {
        // Another approver was faster.
        Err(error) if error.is_conflict() => {}
        outcome => outcome?,
    }
    let mut pause = Duration::from_millis(10);
    loop {
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(Duration::from_secs(1));
        let status = call("get a CSR", requests.get(&filed.name_any())).await?.status.unwrap_or_default();
        if let Some(end) =
            status.conditions.iter().flatten().find(|condition| matches!(condition.type_.as_str(), "Denied" | "Failed"))
        {
            bail!("the CSR was {}: {}", end.type_.to_lowercase(), end.message.as_deref().unwrap_or_default());
        }
        if let Some(certificate) = status.certificate {
            return pki::certificates(&String::from_utf8_lossy(&certificate.0));
        }
    }
}

impl Order<'_> {
    /// The client's certificate, and then any serving certificate.
    pub async fn place(self) -> Result<Vec<Signed>> {
        let mut signings = vec![self.signer.sign(Profile::KubeletClient(&self.name), self.client, self.ttl)];
        if let Some((csr, hosts)) = &self.serving {
            signings.push(self.signer.sign(Profile::KubeletServing(&self.name, hosts), csr, self.ttl));
        }
        // Each runs to its end, so that each removes its CSR.
        futures::future::join_all(signings).await.into_iter().collect()
    }
}

/// Adds the condition `Approved` or `Denied`. The write is conditional on the version that was judged, so the verdict
/// cannot land on another request of the same name.
pub async fn decide(
    requests: &Api<Request>,
    request: &Request,
    kind: &str,
    reason: &str,
    message: &str,
) -> Result<(), CallError> {
    let mut decided = request.clone();
    decided.status.get_or_insert_default().conditions.get_or_insert_default().push(
        CertificateSigningRequestCondition {
            type_: kind.to_owned(),
            status: "True".to_owned(),
            reason: Some(reason.to_owned()),
            message: Some(message.to_owned()),
            ..CertificateSigningRequestCondition::default()
        },
    );
    let (name, params) = (request.name_any(), PostParams::default());
    call("write a CSR's verdict", requests.replace_subresource("approval", &name, &params, &decided)).await.map(drop)
}
