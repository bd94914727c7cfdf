//! The `kubernetes` signer: we file and approve a CSR, and the controller manager signs it. We hold no CA key.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use k8s_openapi::ByteString;
use k8s_openapi::api::certificates::v1::CertificateSigningRequestSpec;
use kube::api::{DeleteParams, ObjectMeta, PostParams};
use kube::{Api, Client, ResourceExt};
use schemars::JsonSchema;
use serde::Deserialize;

use super::signer::{CsrSigner, Signer, SignerSettings};
use crate::kube::csr::{self, CLIENT_SIGNER, Request, write_verdict};
use crate::kube::{Right, call};
use crate::pki::{self, Certificate};
use crate::settings::{ConfigPath, Folder};

const SIGNING_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "KubernetesSettings")]
pub struct Settings {}

struct ControllerManager(Api<Request>);

#[async_trait]
impl SignerSettings for Settings {
    async fn build(&self, _: &Folder, client: Option<&Client>) -> Result<Signer> {
        let client = client.context("it needs a running cluster")?;
        Ok(Signer::Csr(Box::new(ControllerManager(Api::all(client.clone())))))
    }

    fn cert_file(&self) -> Option<&ConfigPath> {
        None
    }

    fn rights(&self) -> Vec<Right> {
        Right::each("create get delete", csr::RESOURCE)
    }
}

#[async_trait]
impl CsrSigner for ControllerManager {
    async fn sign(&self, signer_name: &'static str, csr: &str, ttl: Duration) -> Result<Vec<Certificate>> {
        let usage = if signer_name == CLIENT_SIGNER { "client auth" } else { "server auth" };
        let request = Request {
            metadata: ObjectMeta { generate_name: Some("node-authorizer-".to_owned()), ..ObjectMeta::default() },
            spec: CertificateSigningRequestSpec {
                request: ByteString(csr.into()),
                signer_name: signer_name.to_owned(),
                usages: Some(vec!["digital signature".to_owned(), usage.to_owned()]),
                expiration_seconds: Some(i32::try_from(ttl.max(csr::SHORTEST_LIFETIME).as_secs())?),
                ..CertificateSigningRequestSpec::default()
            },
            status: None,
        };
        // This runs in a task of its own, so that a join that times out still removes its CSR.
        tokio::spawn(file_and_remove(self.0.clone(), request)).await?
    }
}

async fn file_and_remove(requests: Api<Request>, request: Request) -> Result<Vec<Certificate>> {
    let filed = call("create a CSR", requests.create(&PostParams::default(), &request)).await?;
    let signed = tokio::time::timeout(SIGNING_TIMEOUT, approve_and_collect(&requests, &filed)).await;
    // Delete it after a failure too. Otherwise a certificate that is on no record could be signed later.
    if let Err(error) = call("delete a CSR", requests.delete(&filed.name_any(), &DeleteParams::default())).await {
        tracing::warn!(csr = filed.name_any(), %error, "a finished CSR is left for the cluster's cleaner");
    }
    let signer = request.spec.signer_name;
    signed
        .with_context(|| format!("nothing signed for {signer} in {SIGNING_TIMEOUT:?}; check the controller manager"))?
}

async fn approve_and_collect(requests: &Api<Request>, filed: &Request) -> Result<Vec<Certificate>> {
    match write_verdict(requests, filed, "Approved", "NodeAuthorizerJoin", "The machine has proved its identity.").await
    {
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
            return pki::certificates(certificate.0);
        }
    }
}
