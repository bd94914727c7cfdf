//! The settings of `gce`, and its verifier.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use async_trait::async_trait;
use jiff::Timestamp;
use reqwest::Url;
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::api::Compute;
use super::keys::Keys;
use super::{nodeup, token};
use crate::authorizers::entry::{AuthorizerParts, AuthorizerSettings, BuildContext};
use crate::cloud::http;
use crate::limits::BadProofBudget;
use crate::machine::{Diagnosis, Evidence, Facts, NODEUP_FORMAT, RuleValues, Verifier};
use crate::settings::GoDuration;
use crate::wire::Refusal;

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Settings {
    jwks_url: Option<String>,
    /// The part before `/compute/v1`.
    compute_endpoint: Option<String>,
    /// How long Google's keys are used while they cannot be fetched again.
    max_key_age: Option<GoDuration>,
}

struct Gce {
    keys: Keys,
    compute: Arc<Compute>,
    /// For nodeup's tokens, which cost calls to the Compute API before they can be checked.
    budget: BadProofBudget,
}

impl AuthorizerSettings for Settings {
    /// A reload keeps Google's last good keys, which may be all that we have while Google cannot be reached.
    fn build(&self, context: &BuildContext<'_>) -> anyhow::Result<AuthorizerParts> {
        let gce = context.cache.get_or_build(self, || connect(self))?;
        Ok(AuthorizerParts { inventory: Some(Arc::<Compute>::clone(&gce.compute)), verifier: gce })
    }
}

fn connect(settings: &Settings) -> anyhow::Result<Gce> {
    let url = |given: &Option<String>, default: &str| -> anyhow::Result<Url> {
        let url = given.as_deref().unwrap_or(default).parse()?;
        ensure!(http::is_trustworthy(&url), "it must be https://, or on loopback");
        Ok(url)
    };
    let jwks = url(&settings.jwks_url, "https://www.googleapis.com/oauth2/v3/certs").context("jwksUrl")?;
    let endpoint = url(&settings.compute_endpoint, "https://compute.googleapis.com").context("computeEndpoint")?;
    let client = http::client().build()?;
    let max_age = settings.max_key_age.map_or(Duration::from_hours(24), |age| age.0);
    let keys = Keys::new(client.clone(), jwks, max_age);
    Ok(Gce { keys, compute: Compute::new(client, &endpoint)?.into(), budget: BadProofBudget::new() })
}

#[async_trait]
impl Verifier for Gce {
    async fn verify(&self, evidence: &Evidence) -> Result<Facts, Refusal> {
        let binding = evidence.binding.expose();
        if evidence.proof_format != Some(NODEUP_FORMAT) {
            return token::verify(evidence.proof()?, binding, &self.keys).await;
        }
        let token = nodeup::Token::read(evidence.proof()?, binding, Timestamp::now())?;
        self.budget.check(evidence.caller)?;
        token.verify(&self.compute).await.inspect_err(|_| self.penalize_source(evidence.caller))
    }

    fn penalize_source(&self, caller: IpAddr) {
        self.budget.penalize_source(caller, Instant::now());
    }

    async fn diagnose(&self, _: &[String], rule_values: RuleValues<'_>) -> Vec<Diagnosis> {
        let fix = "Open the way to jwksUrl, or set HTTPS_PROXY.";
        let mut found = vec![Diagnosis::of("Google's keys", self.keys.get("").await, fix)];
        let zone = rule_values("zone").pop().unwrap_or_else(|| "us-central1-a".to_owned());
        for project in rule_values("project") {
            let path = format!("projects/{project}/zones/{zone}/instances/node-authorizer-doctor");
            let mut reply = self.compute.get::<IgnoredAny>(&path, &[]).await;
            if reply.is_ok() && !rule_values("instanceGroup").is_empty() {
                reply = self.compute.get(&format!("{path}/referrers"), &[]).await;
            }
            let fix = "Check the project's name, and grant the permissions in docs/reference/gce.md.";
            found.push(Diagnosis::of(format!("the Compute API in {project}"), reply, fix));
        }
        found
    }

    fn binding_in(&self, proof: &str) -> Result<String, Refusal> {
        let claims = jsonwebtoken::dangerous::insecure_decode_claims::<serde_json::Value>(proof.trim()).ok();
        Ok(claims.and_then(|claims| Some(claims.get("aud")?.as_str()?.to_owned())).unwrap_or_default())
    }
}
