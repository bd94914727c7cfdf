//! One rule, both as the admin writes it and in its checked form with the defaults filled in.

use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

use super::kubelet::KubeletSettings;
use super::matcher::{MatchSettings, Matcher};
use super::when::When;
use crate::duration;
use crate::machine::{Catalog, FactSchema};
use crate::settings::{GoDuration, List, given, or_default, with_commas};
use crate::text::quoted;
use crate::wire::{CredentialKind, Kubelet};

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "a rule, with a name and an authorizer")]
pub struct RuleSettings {
    pub name: String,
    authorizer: String,
    #[serde(default, rename = "match")]
    #[schemars(with = "serde_json::Map<String, serde_json::Value>")]
    conditions: MatchSettings,
    /// A CEL expression over `machine` and `request`, which must hold too.
    #[serde(default, deserialize_with = "given")]
    when: Option<String>,
    /// A shadow rule is evaluated and audited, and decides nothing.
    #[serde(default)]
    shadow: bool,
    #[serde(default, deserialize_with = "or_default")]
    kubelet: KubeletSettings,
    pub node_name: Option<String>,
    // These two narrow a rule, so a key left empty is an error rather than the wider default.
    #[serde(default, deserialize_with = "given_sources")]
    #[schemars(with = "List<String>")]
    source_address: Option<List<SourceAddress>>,
    #[serde(default, deserialize_with = "given")]
    credentials: Option<List<CredentialKind>>,
    #[schemars(with = "Option<String>")]
    join_window: Option<JoinWindow>,
    #[serde(default)]
    new_secret_after_restart: bool,
    serving_certificate: Option<bool>,
    certificate_ttl: Option<GoDuration>,
    token_ttl: Option<GoDuration>,
}

pub struct Rule {
    pub name: String,
    pub authorizers: Vec<&'static str>,
    pub schema: Arc<FactSchema>,
    pub is_shadow: bool,
    pub matcher: Matcher,
    pub when: Option<When>,
    pub kubelet: Kubelet,
    pub naming: &'static str,
    pub source_address: Vec<SourceAddress>,
    pub join_window: Option<Duration>,
    pub credentials: Vec<CredentialKind>,
    pub new_secret_after_restart: bool,
    pub serving_certificate: bool,
    pub certificate_ttl: Duration,
    pub token_ttl: Duration,
}

impl Rule {
    /// The `match` keys whose facts it reads.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.matcher.keys().chain(self.when.iter().flat_map(|when| when.keys.iter().map(String::as_str)))
    }

    pub fn new(
        settings: &RuleSettings,
        authorizers: &Catalog,
        offered: &[CredentialKind],
        kubelet: &Kubelet,
    ) -> Result<Self> {
        ensure!(!settings.name.trim().is_empty(), "name: it is empty");
        let covered = authorizers.covered_by(&settings.authorizer);
        let (_, schema) = covered.first().ok_or_else(|| {
            let on = authorizers.names().join(", ");
            anyhow!("authorizer: {} is not on; those under `authorizers` are: {on}", quoted(&settings.authorizer))
        })?;

        let mut credentials = settings.credentials.as_deref().unwrap_or(offered).to_vec();
        ensure!(!credentials.is_empty(), "credentials: the list is empty");
        credentials.retain(|kind| offered.contains(kind));
        ensure!(
            !credentials.is_empty(),
            "credentials: certificates need a `signer`, and a standalone server has no tokens"
        );

        let certificate_ttl = settings.certificate_ttl.map_or(Duration::from_hours(720), |ttl| ttl.0);
        ensure!(certificate_ttl >= Duration::from_mins(1), "certificateTtl: the least is 1m");
        let token_ttl = settings.token_ttl.map_or(Duration::from_mins(5), |ttl| ttl.0);
        ensure!(
            (Duration::from_secs(1)..=Duration::from_hours(24)).contains(&token_ttl),
            "tokenTtl: it must be 1s to 24h"
        );

        Ok(Self {
            name: settings.name.clone(),
            authorizers: covered.iter().map(|(name, _)| *name).collect(),
            matcher: Matcher::new(&settings.conditions, schema).context("match")?,
            schema: Arc::clone(schema),
            is_shadow: settings.shadow,
            when: settings.when.as_deref().map(|source| When::new(source, schema)).transpose().context("when")?,
            kubelet: settings.kubelet.over(kubelet).context("kubelet")?,
            naming: naming(settings, schema)?,
            source_address: source_address(settings, schema)?,
            join_window: join_window(settings, schema)?,
            credentials,
            new_secret_after_restart: settings.new_secret_after_restart,
            serving_certificate: settings.serving_certificate.unwrap_or(!schema.self_named),
            certificate_ttl,
            token_ttl,
        })
    }
}

fn naming(settings: &RuleSettings, schema: &FactSchema) -> Result<&'static str> {
    let wanted = settings.node_name.as_deref();
    let found = schema.namings.iter().copied().find(|naming| wanted.is_none_or(|wanted| wanted == *naming));
    found.ok_or_else(|| anyhow!("nodeName: with {}, it is {}", settings.authorizer, schema.namings.join(" or ")))
}

fn source_address(settings: &RuleSettings, schema: &FactSchema) -> Result<Vec<SourceAddress>> {
    let default = [if schema.has_cloud { SourceAddress::Instance } else { SourceAddress::Any }];
    let sources = settings.source_address.as_deref().unwrap_or(&default);
    ensure!(!sources.is_empty(), "sourceAddress: the list is empty");
    ensure!(
        schema.has_cloud || !sources.contains(&SourceAddress::Instance),
        "sourceAddress: with {}, no cloud gives the instance's addresses; use `any` or CIDRs",
        settings.authorizer
    );
    Ok(sources.to_vec())
}

fn join_window(settings: &RuleSettings, schema: &FactSchema) -> Result<Option<Duration>> {
    let default = schema.has_cloud.then_some(Duration::from_hours(1));
    let window = settings.join_window.as_ref().map_or(default, |window| window.0);
    ensure!(
        schema.has_cloud || window.is_none(),
        "joinWindow: with {}, no cloud says when the machine started",
        settings.authorizer
    );
    ensure!(
        window.is_some() || !settings.new_secret_after_restart,
        "newSecretAfterRestart: it needs a cloud and a joinWindow, which is how long after a start it applies"
    );
    Ok(window)
}

fn given_sources<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<List<SourceAddress>>, D::Error> {
    with_commas(deserializer).map(Some)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SourceAddress {
    Any,
    Instance,
    Network(IpNet),
}

impl FromStr for SourceAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "any" => Ok(Self::Any),
            "instance" => Ok(Self::Instance),
            other => (other.parse().or_else(|_| other.parse().map(|address: IpAddr| address.to_canonical().into())))
                .map(Self::Network)
                .map_err(|_| {
                    format!("sourceAddress: {} is not `instance`, `any`, an address or a CIDR", quoted(other))
                }),
        }
    }
}

#[derive(Debug, Deserialize)]
#[serde(try_from = "String")]
struct JoinWindow(Option<Duration>);

impl TryFrom<String> for JoinWindow {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let window = (text != "unlimited").then(|| duration::parse(&text)).transpose();
        window.map(Self).map_err(|why| format!("joinWindow: {why}, nor `unlimited`"))
    }
}
