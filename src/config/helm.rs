//! The config as a Helm user has it: in a values file, or in the ConfigMaps that the chart renders.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::yaml::from_yaml;
use crate::settings::{AtKey, SettingProblem, ensure_at};
use crate::text::{odd_space, quoted, suggest};

/// The name of the chart's ConfigMap. Those with the AWS certificates append `-aws-` and their form to it.
pub const CONFIG_MAP: &str = "node-authorizer";
pub const AWS_FORMS: [&str; 2] = ["rsa2048", "dsa"];

/// Where the pod has the config file, and the other entries of its ConfigMap.
pub const POD_FOLDER: &str = "/config";
const POD_AWS_FOLDER: &str = "/aws-certificates";

pub(super) const VALUES_SCHEMA: &str = include_str!("../../charts/node-authorizer/values.schema.json");

/// What the chart puts in the pod.
pub struct HelmConfig {
    pub config: String,
    /// Whether `config` was generated, so that its line numbers mean nothing to the user.
    pub is_generated: bool,
    /// The contents of other files, by their path in the pod.
    pub files: BTreeMap<String, String>,
}

impl HelmConfig {
    /// Finds the config in Helm values or manifests. Returns `None` if the text is neither, and the config's own parser
    /// then says what is wrong with it.
    pub fn find_in(text: &str) -> Result<Option<Self>> {
        // Parse with the default options, which read `yes` as a boolean, as Helm does.
        let options = serde_saphyr::options! { budget: serde_saphyr::budget! { enforce_alias_anchor_ratio: false } };
        let Ok(documents) = serde_saphyr::from_multiple_with_options::<Value>(text, options) else {
            // Report broken values here. The config's parser would blame their first key, and not the broken line.
            let looks_like_values = text.lines().any(|line| line.starts_with("config:"));
            return if looks_like_values { from_yaml::<Value>(text).map(|_| None) } else { Ok(None) };
        };
        let is_config = |document: &Value| document.get("kind").is_some_and(|kind| kind == "Config");
        match documents.as_slice() {
            all if all.iter().any(is_config) => Ok(None),
            [Value::Object(values)] if values.contains_key("config") && !values.contains_key("apiVersion") => {
                Self::from_values(values.clone(), text).map(Some)
            }
            all => Ok(Self::from_objects(all)?.map(|helm| helm.placed_as_in(text))),
        }
    }

    /// `None` if the chart's ConfigMap is not among these objects or lists.
    fn from_objects(objects: &[Value]) -> Result<Option<Self>> {
        let items = objects.iter().filter_map(|object| object.get("items")?.as_array()).flatten();
        let config_maps = objects.iter().chain(items).filter(|it| it.get("kind").is_some_and(|it| it == "ConfigMap"));
        let data = |name: &str| {
            let mut named = config_maps.clone().filter(|it| it.pointer("/metadata/name").is_some_and(|it| it == name));
            named.next()?.get("data")
        };
        let Some(config) = data(CONFIG_MAP).and_then(|data| data.get("config.yaml")?.as_str()) else { return Ok(None) };
        let mut helm = Self { config: config.to_owned(), is_generated: false, files: BTreeMap::new() };
        helm.add_files(POD_FOLDER, data(CONFIG_MAP), "")?;
        for form in AWS_FORMS {
            helm.add_files(&format!("{POD_AWS_FOLDER}/{form}"), data(&format!("{CONFIG_MAP}-aws-{form}")), "")?;
        }
        Ok(Some(helm))
    }

    fn from_values(mut values: Map<String, Value>, text: &str) -> Result<Self> {
        let config = values.remove("config").unwrap_or_default();
        let values = Value::Object(values);
        refuse_leading_zeros(from_yaml::<Value>(text)?.get("config"), &config, "config")?;
        refuse_unknown_keys(&values, &serde_json::from_str(VALUES_SCHEMA)?)?;
        let config = with_defaults(config.as_object().cloned().unwrap_or_default(), &values);
        let config = match odd_space(text) {
            Some(odd) => config.map_err(|error| anyhow::anyhow!("{error:#}; {odd}")),
            None => config,
        }?;
        let mut helm = Self { config: format!("{config:#}"), is_generated: true, files: BTreeMap::new() };
        helm.add_files(POD_FOLDER, values.get("files"), "")?;
        for form in AWS_FORMS {
            let by_region = values.pointer(&format!("/awsCertificates/{form}"));
            helm.add_files(&format!("{POD_AWS_FOLDER}/{form}"), by_region, ".pem")?;
        }
        Ok(helm)
    }

    fn add_files(&mut self, folder: &str, entries: Option<&Value>, extension: &str) -> Result<()> {
        // The pod has the folder even if it is empty.
        self.files.insert(format!("{folder}/.empty"), String::new());
        for (name, contents) in entries.and_then(Value::as_object).into_iter().flatten() {
            ensure!(!name.contains('/') && !name.starts_with(".."), "{} is not a file's name", quoted(name));
            self.files.insert(format!("{folder}/{name}{extension}"), contents.as_str().unwrap_or_default().to_owned());
        }
        Ok(())
    }

    /// Pads the config to the line and column that it has in the manifests, so that an error points to the right place.
    fn placed_as_in(self, manifests: &str) -> Self {
        let mut lines =
            manifests.lines().enumerate().skip_while(|(_, line)| !line.trim().starts_with("config.yaml: |"));
        let Some((number, first)) = lines.nth(1) else { return self };
        let indent = " ".repeat(first.len() - first.trim_start().len());
        let body: String = self.config.lines().map(|line| format!("{indent}{line}\n")).collect();
        Self { config: "\n".repeat(number) + &body, ..self }
    }
}

/// Fills in the same defaults as the chart's template `node-authorizer.config`. A test compares the two.
fn with_defaults(mut config: Map<String, Value>, values: &Value) -> Result<Value> {
    let text = |pointer: &str| values.pointer(pointer).and_then(Value::as_str).filter(|text| !text.is_empty());
    for key in ["cluster", "authorizers", "rules"] {
        ensure!(config.get(key).is_some_and(|value| !value.is_null()), "config.{key} is required");
    }
    ensure!(
        config.get("standalone").is_none_or(Value::is_null),
        "config.standalone is for one server outside a cluster, and the chart runs several"
    );
    let local_signer = json!({ "local": { "certFile": "/ca/ca.crt", "keyFile": "/ca/ca.key" } });
    let is_kops_proxy = text("/ca/from") == Some("kops-controller");
    ensure!(!is_kops_proxy || config.contains_key("nodeup"), "ca.from is kops-controller, so set config.nodeup");
    let rules = config.get("rules").map(|rules| rules.as_array().map_or(std::slice::from_ref(rules), Vec::as_slice));
    let admits_joins = rules.into_iter().flatten().any(|rule| {
        rule.get("action").is_none_or(|action| action != "deny") && rule.get("credentials") != Some(&json!([]))
    });
    let is_signed_by_cluster = text("/ca/from") == Some("none");
    if !is_kops_proxy && (admits_joins || !is_signed_by_cluster) {
        config.entry("signer").or_insert(if is_signed_by_cluster { json!({ "kubernetes": {} }) } else { local_signer });
    }
    let is_scraped = values.pointer("/monitoring/podMonitor") == Some(&Value::Bool(true));
    for (key, default) in [
        ("apiVersion", json!("nodeauthorizer.dev/v1")),
        ("kind", json!("Config")),
        ("kubernetes", json!({ "kubeconfig": "kubeconfig" })),
        ("listen", json!("[::]:10443")),
        ("metricsListen", json!(if is_scraped { "[::]:10444" } else { "127.0.0.1:10444" })),
    ] {
        config.entry(key).or_insert(default);
    }

    let mut config = Value::Object(config);
    let has = |config: &Value, pointer: &str| config.pointer(pointer).is_some_and(|value| !value.is_null());
    let has_certificate = has(&config, "/tls/names") || has(&config, "/tls/certFile");
    match (has_certificate, text("/tls/secretName")) {
        (true, Some(_)) => bail!("give tls.secretName or config.tls.names, not both"),
        (true, None) => {}
        (false, secret) if secret.is_some() || is_kops_proxy => {
            let folder = if secret.is_some() { "/tls" } else { "/kops-controller" };
            fill_in(&mut config, &["tls", "certFile"], json!(format!("{folder}/tls.crt")));
            fill_in(&mut config, &["tls", "keyFile"], json!(format!("{folder}/tls.key")));
        }
        (false, _) if !admits_joins && text("/dns/zone").is_none() => fill_in(&mut config, &["tls"], json!({})),
        (false, _) => {
            let advice = "set dns.zone, config.tls.names or tls.secretName, for the server's certificate";
            let name = format!("node-authorizer-internal.{}", text("/dns/zone").context(advice)?);
            fill_in(&mut config, &["tls", "names"], json!([name]));
        }
    }
    fill_in(&mut config, &["cluster", "caFile"], json!("/var/run/secrets/kubernetes.io/serviceaccount/ca.crt"));
    if text("/managementCluster/secretName").is_some() {
        fill_in(&mut config, &["clusterApi", "kubeconfig"], json!("/management/kubeconfig"));
    }
    if config.pointer("/authorizers/aws").is_some() {
        fill_in(&mut config, &["authorizers", "aws", "certificates"], json!(POD_AWS_FOLDER));
    }
    if config.pointer("/authorizers/tpm").is_some() {
        fill_in(&mut config, &["authorizers", "tpm", "challengeKeyFile"], json!("/tpm/challenge.key"));
        let file = config.pointer("/authorizers/tpm/challengeKeyFile").and_then(Value::as_str).unwrap_or("/");
        ensure_at!(
            file.starts_with('/') || values.get("files").is_some_and(|files| files.get(file).is_some()),
            "authorizers.tpm.challengeKeyFile",
            "the pod has no such file; leave the key out, and the server makes one"
        );
    }
    if values.get("plugin").and_then(Value::as_object).is_some_and(|container| !container.is_empty()) {
        ensure!(has(&config, "/authorizers/external"), "plugin needs config.authorizers.external");
        fill_in(&mut config, &["authorizers", "external", "socket"], json!("/plugin/plugin.sock"));
    }
    Ok(config)
}

/// Sets the value at a path unless it is set. A parent that is not a map is left for the config's parser to refuse.
fn fill_in(value: &mut Value, path: &[&str], default: Value) {
    let Some((key, rest)) = path.split_first() else {
        if value.is_null() {
            *value = default;
        }
        return;
    };
    if value.is_null() {
        *value = json!({});
    }
    if let Some(fields) = value.as_object_mut() {
        fill_in(fields.entry(*key).or_insert(Value::Null), rest, default);
    }
}

/// Refuses keys that are not in the chart's schema, as Helm would.
fn refuse_unknown_keys(value: &Value, schema: &Value) -> Result<()> {
    let Some(known) = schema.get("properties").and_then(Value::as_object) else { return Ok(()) };
    for (key, inner) in value.as_object().into_iter().flatten() {
        let Some(inner_schema) = known.get(key) else {
            bail!(
                SettingProblem::from(format!("unknown key {}{}", quoted(key), suggest(key, known.keys()))).under(key)
            );
        };
        refuse_unknown_keys(inner, inner_schema).at_key(key)?;
    }
    Ok(())
}

/// Refuses an unquoted number with a leading zero. Helm reads `011122223333` as a number, and the server would get
/// another account's ID. `as_text` is the value as the server's own parser reads it.
fn refuse_leading_zeros(as_text: Option<&Value>, as_helm: &Value, key: &str) -> Result<()> {
    match (as_text, as_helm) {
        (Some(Value::String(digits)), Value::Number(_)) if digits.starts_with('0') => {
            bail!(SettingProblem::new(key, format!("Helm reads {digits} as a number and changes it; put it in quotes")))
        }
        (Some(fields), Value::Object(others)) => {
            others.iter().try_for_each(|(key, other)| refuse_leading_zeros(fields.get(key), other, key))
        }
        (Some(items), Value::Array(others)) => {
            others.iter().enumerate().try_for_each(|(index, other)| refuse_leading_zeros(items.get(index), other, key))
        }
        _ => Ok(()),
    }
}
