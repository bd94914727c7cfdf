//! One rule, both as the admin writes it and in its checked form with the defaults filled in.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use ipnet::IpNet;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

use super::expression::Expression;
use super::kubelet::{self, KubeletSettings, KubeletTemplate};
use super::matcher::{MatchSettings, Matcher};
use super::variables::{RequestFacts, Variables};
use crate::machine::{Catalog, FactSchema, Machine, Provisioner};
use crate::settings::{AtKey, GoDuration, List, SettingProblem, cidrs, ensure_at, given, or_default, with_commas};
use crate::text::duration;
use crate::text::quoted;
use crate::wire::{CredentialKind, Kubelet, Reason, Refusal};

const DEFAULT_CERTIFICATE_TTL: Duration = Duration::from_hours(720);

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "a rule, with a name and an authorizer")]
pub struct RuleSettings {
    pub name: String,
    authorizer: String,
    // An empty key is an error, here and below, wherever its default would admit more.
    #[serde(default, deserialize_with = "given")]
    #[schemars(with = "Action")]
    action: Option<Action>,
    /// For a deny rule: how many nodes it may keep from renewing. The brake holds it for them if it matches more.
    #[serde(default, deserialize_with = "number_of_nodes")]
    max_nodes: Option<usize>,
    /// The provisioner whose own object must name the machine.
    #[serde(default, deserialize_with = "given")]
    #[schemars(with = "Provisioner")]
    vouched_by: Option<Provisioner>,
    #[serde(default, rename = "match")]
    #[schemars(with = "serde_json::Map<String, serde_json::Value>")]
    conditions: MatchSettings,
    /// A CEL expression over the facts, which must hold too.
    #[serde(default, deserialize_with = "given")]
    when: Option<String>,
    /// A shadow rule is evaluated and audited, and decides nothing.
    #[serde(default)]
    shadow: bool,
    #[serde(default, deserialize_with = "or_default")]
    kubelet: KubeletSettings,
    pub node_name: Option<String>,
    #[serde(default, deserialize_with = "given_sources")]
    #[schemars(with = "List<String>")]
    source_address: Option<List<SourceAddress>>,
    #[serde(default, deserialize_with = "given")]
    credentials: Option<List<CredentialKind>>,
    /// Puts a matching Node on record when it appears, however it joined.
    #[serde(default)]
    adopt: bool,
    /// With no cloud: the ranges of the addresses that a serving certificate may hold. Each address goes to one node.
    #[serde(default, deserialize_with = "cidrs")]
    #[schemars(with = "List<String>")]
    serving_addresses: List<IpNet>,
    #[schemars(with = "Option<String>")]
    join_window: Option<JoinWindow>,
    #[serde(default)]
    new_secret_after_restart: bool,
    /// With tpm: a machine that has lost its join secret may bind a new one.
    #[serde(default)]
    new_secret_after_reinstall: bool,
    serving_certificate: Option<bool>,
    certificate_ttl: Option<GoDuration>,
    token_ttl: Option<GoDuration>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    #[default]
    Allow,
    Deny,
}

/// What each expression of `labelsFrom` gave. `None` means that the node is not to have that label.
pub type ComputedLabels = BTreeMap<String, Option<String>>;

pub struct Rule {
    pub name: String,
    pub action: Action,
    pub max_nodes: Option<usize>,
    pub vouched_by: Option<Provisioner>,
    pub authorizers: Vec<&'static str>,
    pub schema: Arc<FactSchema>,
    pub is_shadow: bool,
    pub matcher: Matcher,
    pub when: Option<Expression>,
    pub kubelet: Kubelet,
    pub labels_from: BTreeMap<String, Expression>,
    /// The keys of the labels in its own `kubelet` block, as against the cluster's.
    pub own_labels: Vec<String>,
    pub naming: &'static str,
    pub source_address: Vec<SourceAddress>,
    pub join_window: Option<Duration>,
    /// It is empty for a rule that only adopts.
    pub credentials: Vec<CredentialKind>,
    pub adopts: bool,
    pub serving_addresses: Vec<IpNet>,
    pub new_secret_after_restart: bool,
    pub new_secret_after_reinstall: bool,
    /// Whether it admits only machines that the admin has approved.
    pub needs_approval: bool,
    pub serving_certificate: bool,
    /// Absent if the rule does not set it.
    pub certificate_ttl: Option<Duration>,
    pub token_ttl: Duration,
}

impl RuleSettings {
    pub fn admits_joins(&self) -> bool {
        self.action != Some(Action::Deny) && self.credentials.as_ref().is_none_or(|kinds| !kinds.is_empty())
    }
}

impl Rule {
    pub fn admits_joins(&self) -> bool {
        self.action == Action::Allow && !self.credentials.is_empty()
    }

    /// The `match` keys whose facts it reads.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.matcher.keys().chain(self.expressions().flat_map(|expression| expression.keys.iter().map(String::as_str)))
    }

    pub fn reads_provisioner(&self) -> bool {
        self.expressions().any(|expression| expression.reads_provisioner)
    }

    /// What one of its expressions reads. It is a retry if that includes a provisioner's object that is not there.
    pub fn variables<How>(
        &self,
        expression: &Expression,
        machine: &Machine<How>,
        request: &RequestFacts,
        now: Timestamp,
    ) -> Result<Variables, Refusal> {
        let voucher = self.vouched_by.filter(|_| expression.reads_provisioner).map(|by| machine.voucher(by));
        Ok(Variables::of(machine, voucher.transpose()?, request, now))
    }

    /// Evaluates its `labelsFrom`.
    pub fn labels_for<How>(
        &self,
        machine: &Machine<How>,
        request: &RequestFacts,
        now: Timestamp,
    ) -> Result<ComputedLabels, Refusal> {
        let fail =
            |error: anyhow::Error| Refusal::outage(Reason::PolicyError, error.context(format!("rule {}", self.name)));
        let mut labels = BTreeMap::new();
        for (key, expression) in &self.labels_from {
            let value = expression.label_value(&self.variables(expression, machine, request, now)?);
            let value = value.with_context(|| format!("labelsFrom: {key}")).map_err(fail)?;
            value.iter().try_for_each(|value| kubelet::check("labelsFrom", key, value)).map_err(fail)?;
            labels.insert(key.clone(), value);
        }
        Ok(labels)
    }

    /// Its settings for a node whose `labelsFrom` gave these values. A value whose key it no longer has is left out.
    pub fn kubelet_with(&self, computed: &ComputedLabels) -> Kubelet {
        let mut kubelet = self.kubelet.clone();
        kubelet
            .labels
            .extend(self.labels_from.keys().filter_map(|key| Some((key.clone(), computed.get(key)?.clone()?))));
        kubelet
    }

    pub fn lifetime(&self, credential: CredentialKind) -> Duration {
        match credential {
            CredentialKind::Certificate => self.certificate_ttl.unwrap_or(DEFAULT_CERTIFICATE_TTL),
            CredentialKind::Token => self.token_ttl,
        }
    }

    fn expressions(&self) -> impl Iterator<Item = &Expression> {
        self.when.iter().chain(self.labels_from.values())
    }

    pub fn new(
        settings: &RuleSettings,
        authorizers: &Catalog,
        offered: &[CredentialKind],
        kubelet: &KubeletTemplate,
    ) -> Result<Self> {
        ensure_at!(!settings.name.trim().is_empty(), "name", "it is empty");
        let covered = authorizers.covered_by(&settings.authorizer);
        let (_, schema) = covered.first().ok_or_else(|| {
            let on = authorizers.names().join(", ");
            let name = quoted(&settings.authorizer);
            SettingProblem::new("authorizer", format!("{name} is not on; those under `authorizers` are: {on}"))
        })?;

        let action = settings.action.unwrap_or_default();
        check_keys_fit_action(settings, action)?;
        ensure_at!(
            schema.has_cloud || settings.vouched_by.is_none(),
            "vouchedBy",
            "with {}, no cloud gives the provider ID by which a provisioner names a machine",
            settings.authorizer
        );
        let (matcher, template) = match action {
            Action::Allow => {
                // The cluster's `kubelet` block is for nodes that join, and must not label those that run already.
                let base = if settings.admits_joins() { kubelet } else { &KubeletTemplate::default() };
                (Matcher::for_admitting(&settings.conditions, schema), settings.kubelet.over(base))
            }
            Action::Deny => (Matcher::exactly(&settings.conditions, schema), Ok(KubeletTemplate::default())),
        };
        let matcher = matcher.at_key("match")?;
        let template = template.at_key("kubelet")?;

        let credentials = credentials(settings, offered)?;
        check_adoption(settings, schema)?;
        let certificate_ttl = settings.certificate_ttl.map(|ttl| ttl.0);
        ensure_at!(
            certificate_ttl.is_none_or(|ttl| ttl >= Duration::from_mins(1)),
            "certificateTtl",
            "the least is 1m"
        );
        let token_ttl = settings.token_ttl.map_or(Duration::from_mins(5), |ttl| ttl.0);
        ensure_at!(
            (Duration::from_secs(1)..=Duration::from_hours(24)).contains(&token_ttl),
            "tokenTtl",
            "it must be 1s to 24h"
        );

        let needs_approval =
            action == Action::Allow && schema.needs_approval(|key| matcher.keys().any(|own| own == key));
        ensure_at!(
            schema.outlives_disk || !settings.new_secret_after_reinstall,
            "newSecretAfterReinstall",
            "it is for tpm only, since any other proof could have been copied"
        );

        let when = settings.when.as_deref().map(|source| Expression::condition(source, schema));
        let rule = Self {
            name: settings.name.clone(),
            action,
            max_nodes: settings.max_nodes,
            vouched_by: settings.vouched_by,
            authorizers: covered.iter().map(|(name, _)| *name).collect(),
            matcher,
            schema: Arc::clone(schema),
            is_shadow: settings.shadow,
            when: when.transpose().at_key("when")?,
            labels_from: compile_labels(&template, schema).at_key("labelsFrom").at_key("kubelet")?,
            kubelet: template.fixed,
            own_labels: settings.kubelet.label_keys(),
            naming: naming(settings, schema)?,
            source_address: source_address(settings, schema, needs_approval)?,
            join_window: join_window(settings, schema)?,
            credentials,
            adopts: settings.adopt,
            serving_addresses: settings.serving_addresses.to_vec(),
            new_secret_after_restart: settings.new_secret_after_restart,
            new_secret_after_reinstall: settings.new_secret_after_reinstall,
            needs_approval,
            serving_certificate: (settings.serving_certificate)
                .unwrap_or(!schema.self_named || !settings.serving_addresses.is_empty()),
            certificate_ttl,
            token_ttl,
        };
        ensure_at!(
            rule.vouched_by.is_some() || !rule.reads_provisioner(),
            "vouchedBy",
            "only a rule that has it can read `provisioner`"
        );
        Ok(rule)
    }
}

/// Refuses a key that would do nothing, since the admin may think that it narrows the rule.
fn check_keys_fit_action(settings: &RuleSettings, action: Action) -> Result<()> {
    if action == Action::Allow {
        ensure_at!(settings.max_nodes.is_none(), "maxNodes", "it is for a rule with `action: deny`");
        return Ok(());
    }
    let for_admitting = [
        ("vouchedBy", settings.vouched_by.is_some()),
        ("kubelet", !settings.kubelet.is_empty()),
        ("nodeName", settings.node_name.is_some()),
        ("sourceAddress", settings.source_address.is_some()),
        ("credentials", settings.credentials.is_some()),
        ("adopt", settings.adopt),
        ("servingAddresses", !settings.serving_addresses.is_empty()),
        ("joinWindow", settings.join_window.is_some()),
        ("newSecretAfterRestart", settings.new_secret_after_restart),
        ("newSecretAfterReinstall", settings.new_secret_after_reinstall),
        ("servingCertificate", settings.serving_certificate.is_some()),
        ("certificateTtl", settings.certificate_ttl.is_some()),
        ("tokenTtl", settings.token_ttl.is_some()),
    ];
    for (key, is_given) in for_admitting {
        ensure_at!(!is_given, key, "a deny rule cannot have it, and picks its machines by `match` and `when` alone");
    }
    Ok(())
}

fn credentials(settings: &RuleSettings, offered: &[CredentialKind]) -> Result<Vec<CredentialKind>> {
    let mut credentials = settings.credentials.as_deref().unwrap_or(offered).to_vec();
    if credentials.is_empty() {
        ensure_at!(settings.adopt, "credentials", "the list is empty, which is for a rule with `adopt: true`");
        return Ok(credentials);
    }
    credentials.retain(|kind| offered.contains(kind));
    ensure_at!(
        !credentials.is_empty(),
        "credentials",
        "certificates need a `signer`, and a standalone server has no tokens"
    );
    Ok(credentials)
}

/// Checks `adopt` and `servingAddresses`.
fn check_adoption(settings: &RuleSettings, schema: &FactSchema) -> Result<()> {
    let authorizer = &settings.authorizer;
    ensure_at!(
        !settings.adopt || schema.has_cloud || schema.self_named,
        "adopt",
        "a Node does not show its {authorizer} identity; adopt by a rule for alwaysallow that has `credentials: []`"
    );
    // Leaving the key out would otherwise let anyone join, in a config that was only meant to adopt.
    ensure_at!(
        !(settings.adopt && schema.self_named && settings.credentials.is_none()),
        "adopt",
        "{authorizer} checks no identity, so add `credentials: []`, or name those with which anyone may join"
    );
    ensure_at!(
        !settings.adopt || settings.vouched_by.is_none(),
        "adopt",
        "no provisioner vouches for a Node that runs already; adopt by a rule of its own, with `credentials: []`"
    );
    ensure_at!(
        settings.admits_joins() || !settings.adopt || settings.source_address.is_none(),
        "sourceAddress",
        "this rule admits no join, and an adoption comes from no address"
    );
    if !settings.serving_addresses.is_empty() {
        ensure_at!(
            !schema.has_cloud,
            "servingAddresses",
            "with {authorizer}, the cloud gives each machine's addresses"
        );
        ensure_at!(
            settings.serving_certificate != Some(false),
            "servingAddresses",
            "it does nothing with `servingCertificate: false`"
        );
        ensure_at!(
            settings.serving_addresses.iter().all(|range| range.prefix_len() >= 8),
            "servingAddresses",
            "give the nodes' own ranges, or a node could get a certificate for any host"
        );
    }
    Ok(())
}

fn compile_labels(template: &KubeletTemplate, schema: &FactSchema) -> Result<BTreeMap<String, Expression>> {
    let compile = |(key, source): (&String, &String)| Ok((key.clone(), Expression::label(source, schema).at_key(key)?));
    template.labels_from.iter().map(compile).collect()
}

fn naming(settings: &RuleSettings, schema: &FactSchema) -> Result<&'static str> {
    let wanted = settings.node_name.as_deref();
    let found = schema.namings.iter().copied().find(|naming| wanted.is_none_or(|wanted| wanted == *naming));
    found
        .with_context(|| format!("with {}, it is {}", settings.authorizer, schema.namings.join(" or ")))
        .at_key("nodeName")
}

fn source_address(settings: &RuleSettings, schema: &FactSchema, needs_approval: bool) -> Result<Vec<SourceAddress>> {
    let default = [if schema.has_cloud { SourceAddress::Instance } else { SourceAddress::Any }];
    let sources = settings.source_address.as_deref().unwrap_or(&default);
    ensure_at!(!sources.is_empty(), "sourceAddress", "the list is empty");
    ensure_at!(
        schema.has_cloud || !sources.contains(&SourceAddress::Instance),
        "sourceAddress",
        "with {}, no cloud gives the instance's addresses; use `any` or CIDRs",
        settings.authorizer
    );
    let instead = schema.approval_unless.filter(|keys| !keys.is_empty());
    ensure_at!(
        !needs_approval || !sources.contains(&SourceAddress::Any),
        "sourceAddress",
        "this rule's machines wait for approval, so give the CIDRs from which they may ask{}",
        instead.map(|keys| format!(", or match on {}", keys.join(" or "))).unwrap_or_default()
    );
    Ok(sources.to_vec())
}

fn join_window(settings: &RuleSettings, schema: &FactSchema) -> Result<Option<Duration>> {
    let default = schema.has_cloud.then_some(Duration::from_hours(1));
    let window = settings.join_window.as_ref().map_or(default, |window| window.0);
    ensure_at!(
        schema.has_cloud || window.is_none(),
        "joinWindow",
        "with {}, no cloud says when the machine started",
        settings.authorizer
    );
    ensure_at!(
        window.is_some() || !settings.new_secret_after_restart,
        "newSecretAfterRestart",
        "it needs a cloud and a joinWindow, which is how long after a start it applies"
    );
    Ok(window)
}

fn number_of_nodes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<usize>, D::Error> {
    let advice = "maxNodes: give a whole number of nodes, such as 20";
    Option::deserialize(deserializer).map_err(|_| serde::de::Error::custom(advice))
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
