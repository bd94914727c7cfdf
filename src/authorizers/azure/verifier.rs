//! The settings of `azure`, and its verifier.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use jiff::Timestamp;
use reqwest::Url;
use schemars::JsonSchema;
use serde::Deserialize;

use super::arm::Arm;
use super::document::{self, SignedDocument};
use super::inventory::{Resources, proven_facts};
use super::issuers::Issuers;
use super::proof::{Proof, nonce_for};
use super::resource::{Group, VmPath};
use crate::authorizers::entry::{AuthorizerParts, AuthorizerSettings, BuildContext};
use crate::cloud::http;
use crate::limits::BackEnd;
use crate::machine::{Diagnosis, Evidence, Facts, RuleValues, Verifier};
use crate::pki;
use crate::settings::ConfigPath;
use crate::wire::{Reason, Refusal};

/// A nonce is a hash, so `explain` cannot recover the binding. It passes the nonce itself after this prefix, which no
/// request's binding has.
const GIVEN_NONCE: &str = "nonce:";

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schemars(rename = "AzureSettings")]
pub struct Settings {
    #[serde(default)]
    cloud: Cloud,
    /// Which of the VM's managed identities calls ARM, if it has several.
    client_id: Option<String>,
    /// More CAs to trust for attested documents.
    ca_file: Option<ConfigPath>,
    /// A copy of the folder in which Microsoft publishes its CAs.
    issuers_url: Option<String>,
    arm_endpoint: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
enum Cloud {
    #[default]
    Public,
    UsGovernment,
    China,
}

struct Documents {
    domain: &'static str,
    issuers: Arc<Issuers>,
    resources: Arc<Resources>,
    /// Whether issuers may have to be fetched.
    has_no_ca_file: bool,
}

impl AuthorizerSettings for Settings {
    /// A new VM may have to wait for the next reading of three lists in turn.
    fn back_end(&self) -> BackEnd {
        BackEnd { longest_silence: Duration::from_secs(8), ..BackEnd::CLOUD }
    }

    /// A reload keeps the CAs that have been fetched, and the pace of the calls to ARM.
    fn build(&self, context: &BuildContext<'_>) -> Result<AuthorizerParts> {
        let (domain, arm) = match self.cloud {
            Cloud::Public => ("metadata.azure.com", "https://management.azure.com/"),
            Cloud::UsGovernment => ("metadata.azure.us", "https://management.usgovcloudapi.net/"),
            Cloud::China => ("metadata.azure.cn", "https://management.chinacloudapi.cn/"),
        };
        let extra = self.ca_file.as_ref().map(|file| pki::read_certificates(&file.at(context.folder)));
        let extra = extra.transpose().context("caFile")?.unwrap_or_default();
        let issuers = context
            .cache
            .get_or_build(&(&self.issuers_url, &extra), || Issuers::new(self.issuers_url.as_deref(), &extra))?;
        let resources = context.cache.get_or_build(self, || {
            let endpoint: Option<Url> = self.arm_endpoint.as_deref().unwrap_or(arm).parse().ok();
            let endpoint =
                endpoint.filter(http::is_trustworthy).context("armEndpoint: it must be https://, or on loopback")?;
            Ok(Resources::new(Arm::new(endpoint, arm, self.client_id.as_deref())?))
        })?;
        let documents =
            Documents { domain, issuers, resources: Arc::clone(&resources), has_no_ca_file: extra.is_empty() };
        Ok(AuthorizerParts { verifier: Arc::new(documents), inventory: Some(resources) })
    }
}

impl Documents {
    fn read(&self, proof: &str) -> Result<(SignedDocument, VmPath), Refusal> {
        let proof: Proof = serde_json::from_str(proof)
            .map_err(|_| Refusal::invalid_proof("it must be JSON with document and resourceId"))?;
        let path = VmPath::parse(proof.resource_id.trim());
        let path = path.ok_or_else(|| {
            Refusal::invalid_proof("its resourceId is not a VM's, with names of letters, digits and ._-")
        })?;
        Ok((document::read(&proof.document, self.domain)?, path))
    }
}

#[async_trait]
impl Verifier for Documents {
    async fn verify(&self, evidence: &Evidence) -> Result<Facts, Refusal> {
        let (SignedDocument { signer, content }, path) = self.read(evidence.proof()?)?;
        let binding = evidence.binding.expose();
        if content.nonce != binding.strip_prefix(GIVEN_NONCE).map_or_else(|| nonce_for(binding), str::to_owned) {
            return Err(Refusal::invalid_proof("its nonce is for another request or cluster"));
        }
        if content.subscription_id != path.group.subscription {
            return Err(Refusal::invalid_proof("its resourceId is in another subscription than its document"));
        }
        let now = Timestamp::now();
        content.check_times(now)?;
        // This is a retry, because a forged chain cannot be told from one that Microsoft has just begun to use.
        self.issuers.verify(&signer, evidence.caller, now).await.map_err(|error| {
            let detail =
                "The document's certificate leads to no CA that the server trusts. Try again; its log has the cause.";
            Refusal::new(Reason::CloudUnavailable, detail).because(error)
        })?;
        proven_facts(&path, &content.vm_id).ok_or_else(|| Refusal::invalid_proof("its resourceId is too long"))
    }

    fn binding_in(&self, proof: &str) -> Result<String, Refusal> {
        Ok(format!("{GIVEN_NONCE}{}", self.read(proof)?.0.content.nonce))
    }

    async fn diagnose(&self, _: &[String], rule_values: RuleValues<'_>) -> Vec<Diagnosis> {
        let mut found = Vec::new();
        if self.has_no_ca_file {
            let fix = "Open the way to www.microsoft.com, set HTTPS_PROXY, or give issuersUrl or caFile.";
            found.push(Diagnosis::of("Microsoft's CAs", self.issuers.probe().await, fix));
        }
        // The rules' groups and subscriptions are not paired here, so a group needs to be in only one of them.
        for name in rule_values("resourceGroup") {
            let mut problem = None;
            for subscription in rule_values("subscription") {
                match self.resources.probe(&Group { subscription, name: name.clone() }).await {
                    Ok(true) => {
                        problem = None;
                        break;
                    }
                    Ok(false) => _ = problem.get_or_insert_with(|| "there is no such group".to_owned()),
                    Err(refusal) => problem = Some(refusal.to_string()),
                }
            }
            let fix = "Check the group's name, and give the server's identity the role Reader on it.".to_owned();
            found.push(Diagnosis { check: format!("ARM in the group {name}"), problem, fix });
        }
        found
    }
}
