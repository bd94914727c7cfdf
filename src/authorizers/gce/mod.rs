//! Compute Engine VMs, identified by the token that Google signs for each request.

mod api;
mod instance;
mod keys;
mod token;

use std::time::Duration;

use anyhow::{Context, ensure};
use async_trait::async_trait;
use reqwest::Url;
use schemars::JsonSchema;
use serde::Deserialize;

use self::api::Compute;
use self::keys::Keys;
use super::{Authorizer, BuildContext, Built, Diagnosis, Evidence, FactSchema, Facts, Key, Named, Presence};
use crate::cloud::http;
use crate::settings::GoDuration;
use crate::wire::{ProviderId, Refusal};

pub(super) const VOCABULARY: FactSchema = FactSchema {
    family: "gce",
    keys: &[
        Key::new("project", is_project, "acme, or the project's number"),
        Key::new("zone", |value| is_name(value) && value.matches('-').count() >= 2, "europe-west1-b"),
        Key::new("serviceAccount", |value| value.contains('@'), "nodes@acme.iam.gserviceaccount.com"),
        Key {
            is_list: true,
            spell: |path, _| instance::spellings(path).map(str::to_owned).into(),
            ..Key::new("instanceGroup", is_group, "workers, or zones/ZONE/instanceGroups/workers")
        },
        Key::new("machineType", is_name, "n2-standard-4"),
        Key {
            spell: |path, _| instance::spellings(path).map(str::to_owned).into(),
            ..Key::new("network", is_network, "default, or projects/PROJECT/global/networks/default")
        },
        Key { is_map: true, ..Key::new("labels", |_| true, "{cluster: prod}") },
    ],
    // Whoever may create a VM in the project picks its labels, zone and network.
    required: &[&["project"], &["serviceAccount", "instanceGroup"]],
    namings: &["instanceName"],
    has_cloud: true,
    self_named: false,
};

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
    compute: Compute,
}

/// A reload keeps Google's last good keys, which may be all that we have while Google cannot be reached.
pub(super) fn build(settings: &Settings, around: &BuildContext<'_>) -> Built {
    Ok(around.kept.get_or_build(settings, || connect(settings))?)
}

fn connect(settings: &Settings) -> anyhow::Result<Gce> {
    let url = |given: &Option<String>, default: &str| -> anyhow::Result<Url> {
        let url = given.as_deref().unwrap_or(default).parse()?;
        ensure!(http::is_trustworthy(&url), "it must be https://, or on loopback");
        Ok(url)
    };
    let jwks = url(&settings.jwks_url, "https://www.googleapis.com/oauth2/v3/certs").context("jwksUrl")?;
    let endpoint = url(&settings.compute_endpoint, "https://compute.googleapis.com").context("computeEndpoint")?;
    let (client, max_age) =
        (http::client().build()?, settings.max_key_age.map_or(Duration::from_hours(24), |age| age.0));
    Ok(Gce { keys: Keys::new(client.clone(), jwks, max_age), compute: Compute::new(client, &endpoint)? })
}

#[async_trait]
impl Authorizer for Gce {
    fn schema(&self) -> &'static FactSchema {
        &VOCABULARY
    }

    async fn verify(&self, evidence: &Evidence) -> Result<Facts, Refusal> {
        token::verify(evidence.proof()?, evidence.binding.expose(), &self.keys).await
    }

    async fn look_up(&self, proven: Facts, wanted: &[&str]) -> Result<Facts, Refusal> {
        instance::look_up(&self.compute, proven, wanted.contains(&"instanceGroup")).await
    }

    async fn presence(&self, proven: &Facts) -> Result<Presence, Refusal> {
        instance::presence(&self.compute, proven).await
    }

    async fn diagnose(&self, _: &[String], named: Named<'_>) -> Vec<Diagnosis> {
        let problem = self.keys.get("").await.err().map(|refusal| refusal.to_string());
        let mut found = vec![Diagnosis {
            check: "Google's keys".to_owned(),
            problem,
            fix: "Open the way to jwksUrl, or set HTTPS_PROXY.".to_owned(),
        }];
        let zone = named("zone").pop().unwrap_or_else(|| "us-central1-a".to_owned());
        for project in named("project") {
            let path = format!("projects/{project}/zones/{zone}/instances/node-authorizer-doctor");
            let mut problem = self.compute.get::<serde::de::IgnoredAny>(&path, &[]).await.err();
            if problem.is_none() && !named("instanceGroup").is_empty() {
                problem = self.compute.get::<serde::de::IgnoredAny>(&format!("{path}/referrers"), &[]).await.err();
            }
            let (problem, fix) =
                (problem.map(|refusal| refusal.to_string()), "Grant the permissions in docs/gce.md.".to_owned());
            found.push(Diagnosis { check: format!("the Compute API in {project}"), problem, fix });
        }
        found
    }

    fn binding_in(&self, proof: &str) -> Result<String, Refusal> {
        let claims = jsonwebtoken::dangerous::insecure_decode_claims::<serde_json::Value>(proof.trim()).ok();
        Ok(claims.and_then(|claims| Some(claims.get("aud")?.as_str()?.to_owned())).unwrap_or_default())
    }

    async fn locate(&self, provider_id: &ProviderId, _: Named<'_>) -> Result<Vec<Facts>, Refusal> {
        Ok(instance::locate(&self.compute, provider_id).await?.into_iter().collect())
    }
}

/// The name of a zone, VM, group or network. These become parts of a URL.
fn is_name(text: &str) -> bool {
    (1..=63).contains(&text.len()) && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
}

/// An old project's ID can start with a domain: `example.com:acme`.
fn is_project(text: &str) -> bool {
    text.split([':', '.']).all(is_name)
}

fn is_group(text: &str) -> bool {
    match text.split('/').collect::<Vec<_>>().as_slice() {
        ["zones" | "regions", place, "instanceGroups", name] => is_name(place) && is_name(name),
        _ => is_name(text),
    }
}

fn is_network(text: &str) -> bool {
    match text.split('/').collect::<Vec<_>>().as_slice() {
        ["projects", project, "global", "networks", name] => is_project(project) && is_name(name),
        _ => is_name(text),
    }
}
