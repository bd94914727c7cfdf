//! The config file. Each step defines and checks its own block; `docs/configuration.md` describes them all.

pub mod helm;
pub mod schema;
mod source;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use ipnet::IpNet;
use schemars::JsonSchema;
use serde::Deserialize;

use self::helm::Deployed;
pub use self::source::{read, read_file};
use crate::issuer::{SignerSettings, TokenSettings};
use crate::policy::{KubeletSettings, Policy, Reserved, RuleSettings};
use crate::settings::{ConfigPath, Folder, GoDuration, List};
use crate::wire::HttpsUrl;
use crate::wire::{CredentialKind, kops};
use crate::{authorizers, lifecycle};

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Config {
    #[serde(rename = "apiVersion")]
    _api_version: ApiVersion,
    #[serde(rename = "kind")]
    _kind: Kind,
    pub cluster: Cluster,
    #[serde(default = "default_listen")]
    #[schemars(with = "String")]
    pub listen: Listen,
    #[serde(default = "default_metrics_listen")]
    #[schemars(with = "String")]
    pub metrics_listen: Listen,
    pub tls: Tls,
    #[serde(default)]
    pub limits: Limits,
    pub signer: Option<SignerSettings>,
    #[serde(default)]
    pub tokens: TokenSettings,
    #[serde(default)]
    pub lifecycle: lifecycle::Settings,
    #[serde(default)]
    pub webhook: Webhook,
    /// Turns on the route that the kops node-authorizer's client calls.
    pub kops: Option<Kops>,
    pub kubernetes: Option<Kubernetes>,
    pub standalone: Option<Standalone>,
    pub authorizers: authorizers::Settings,
    /// For every kubelet. A rule's own block goes on top.
    #[serde(default)]
    pub kubelet: KubeletSettings,
    pub rules: List<RuleSettings>,
    /// Where relative paths start.
    #[serde(skip)]
    pub folder: Arc<Folder>,
}

#[derive(Debug, Deserialize, JsonSchema)]
enum ApiVersion {
    #[serde(rename = "nodeauthorizer.dev/v1")]
    V1,
}

#[derive(Debug, Deserialize, JsonSchema)]
enum Kind {
    Config,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Cluster {
    pub name: String,
    #[schemars(with = "String")]
    pub api_server: HttpsUrl,
    pub ca_file: ConfigPath,
    #[serde(default)]
    #[schemars(with = "List<String>")]
    pub service_cidr: List<IpNet>,
    #[serde(default)]
    pub reserved_names: List<String>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Tls {
    pub cert_file: Option<ConfigPath>,
    pub key_file: Option<ConfigPath>,
    /// Instead of the files: the signer issues a certificate for these.
    #[serde(default)]
    #[schemars(with = "List<String>")]
    pub names: List<authorizers::HostName>,
    pub certificate_ttl: Option<GoDuration>,
    // Left empty, these would turn mutual TLS off without a word.
    #[serde(default, deserialize_with = "crate::settings::given")]
    pub client_ca_file: Option<ConfigPath>,
    #[serde(default, deserialize_with = "crate::settings::given")]
    pub client_common_name: Option<List<String>>,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Limits {
    pub max_connections: NonZeroU16,
    /// For each of the handshake, the headers and the body.
    pub read_timeout: GoDuration,
    /// For one join, from its last byte to its answer.
    pub join_timeout: GoDuration,
}

impl Default for Limits {
    fn default() -> Self {
        let [read_timeout, join_timeout] = [10, 20].map(|seconds| GoDuration(Duration::from_secs(seconds)));
        Self { max_connections: NonZeroU16::MIN.saturating_add(255), read_timeout, join_timeout }
    }
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Webhook {
    #[schemars(with = "List<String>")]
    pub allow_from: List<IpNet>,
}

impl Default for Webhook {
    fn default() -> Self {
        Self {
            allow_from: List(["127.0.0.0/8", "::1/128"].iter().filter_map(|network| network.parse().ok()).collect()),
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Kops {
    /// That client does not say which it uses.
    pub authorizer: kops::Authorizer,
}

/// Where a server's config comes from.
pub enum Origin {
    File(PathBuf),
    /// Made from the kops flags, with whole paths. These do not say what a node of our own would need to be told.
    KopsFlags(String),
}

impl Origin {
    pub fn folder(&self) -> Arc<Folder> {
        match self {
            Self::File(path) => Folder::of(path),
            Self::KopsFlags(_) => Arc::default(),
        }
    }

    /// `folder` notes every file that is read for this config, even if it turns out to be bad.
    pub fn load(&self, folder: &Arc<Folder>) -> Result<Config> {
        let config = match self {
            Self::File(path) => {
                let text = read_file(path)?;
                let config = Config::parse(&text).map_err(|error| match Deployed::find_in(&text) {
                    Ok(None) => error,
                    _ => anyhow!("it holds the chart's values or manifests, and this command needs a config file"),
                });
                config.with_context(|| path.display().to_string())
            }
            Self::KopsFlags(text) => Config::parse(text),
        };
        Ok(Config { folder: Arc::clone(folder), ..config? })
    }
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Kubernetes {
    pub kubeconfig: Option<ConfigPath>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Standalone {
    pub ledger_file: ConfigPath,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Listen(pub SocketAddr);

impl TryFrom<String> for Listen {
    type Error = String;

    /// `:10443` means every address, as it does in Go.
    fn try_from(text: String) -> Result<Self, String> {
        let address = if text.starts_with(':') { format!("[::]{text}").parse() } else { text.parse() };
        address
            .map(Self)
            .map_err(|_| format!("{} is not an address and port, such as \"[::]:10443\"", crate::text::quoted(&text)))
    }
}

fn default_listen() -> Listen {
    Listen((Ipv6Addr::UNSPECIFIED, 10443).into())
}

fn default_metrics_listen() -> Listen {
    Listen((Ipv4Addr::LOCALHOST, 10444).into())
}

pub fn is_cluster_name(name: &str) -> bool {
    (1..=253).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
}

/// Something amiss in a config file.
#[derive(serde::Serialize)]
pub struct Finding {
    /// `error` or `warning`.
    pub level: &'static str,
    pub line: Option<usize>,
    pub column: Option<usize>,
    pub message: String,
}

/// The first error in the text of a config file, of the chart's values or of its manifests; or else its warnings. No
/// other file is read.
pub fn review(text: &str) -> Vec<Finding> {
    let (config, document) = match Deployed::find_in(text) {
        Ok(None) => (Config::parse(text), source::our_document(text).unwrap_or_default()),
        Ok(Some(deployed)) if deployed.is_generated => (Config::parse_deployed(&deployed), text.to_owned()),
        Ok(Some(deployed)) => (Config::parse_deployed(&deployed), deployed.config),
        Err(error) => (Err(error), text.to_owned()),
    };
    let finding = |level: &'static str, message: String, place: Option<(usize, usize)>| {
        let (line, column) = place.or_else(|| source::place(&document, &message)).unzip();
        Finding { level, line, column, message }
    };
    match config.and_then(|config| Ok(config.policy(&[])?.warnings(config.tls.client_ca_file.is_some()))) {
        Ok(warnings) => warnings
            .into_iter()
            .map(|(rule, text)| finding("warning", format!("rule {rule:?}: {text}"), None))
            .collect(),
        Err(error) => {
            vec![finding("error", format!("{error:#}"), error.downcast_ref().and_then(|error: &YamlError| error.place))]
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct YamlError {
    message: String,
    place: Option<(usize, usize)>,
}

/// An account ID keeps its leading zeros, and `no` stays a word. No line is quoted, since the wrong file's could be secret.
fn yaml_options() -> serde_saphyr::Options {
    serde_saphyr::options! {
        leading_zero_numbers_as_strings: true,
        underscored_numbers_as_strings: true,
        strict_booleans: true,
        with_snippet: false,
    }
}

pub fn from_yaml<T: serde::de::DeserializeOwned>(text: &str) -> Result<T> {
    serde_saphyr::from_str_with_options(text, yaml_options()).map_err(|error| {
        let place =
            error.location().and_then(|at| usize::try_from(at.line()).ok().zip(usize::try_from(at.column()).ok()));
        anyhow!(YamlError { message: source::with_suggestion(&error.to_string()), place })
    })
}

impl Config {
    pub fn load(path: &Path) -> Result<Self> {
        Origin::File(path.to_owned()).load(&Folder::of(path))
    }

    /// For the admin's commands, which also take the chart's values or manifests. `path` is where `text` came from.
    pub fn from_any_form(text: &str, path: &Path) -> Result<Self> {
        let Some(deployed) = Deployed::find_in(text)? else {
            return Ok(Self { folder: Folder::of(path), ..Self::parse(text)? });
        };
        Ok(Self { folder: Folder::in_pod(helm::POD_FOLDER, &deployed.files)?, ..Self::parse_deployed(&deployed)? })
    }

    fn parse_deployed(deployed: &Deployed) -> Result<Self> {
        Self::parse(&deployed.config).map_err(|error| match error.downcast_ref::<YamlError>() {
            Some(YamlError { message, .. }) if deployed.is_generated => {
                anyhow!(source::with_keys_for_place(message, &deployed.config))
            }
            _ => error,
        })
    }

    /// `own_names` are the SANs of the server's certificate.
    pub fn policy(&self, own_names: &[String]) -> Result<Policy> {
        let cluster = &self.cluster;
        let hosts = own_names
            .iter()
            .chain(cluster.reserved_names.iter())
            .map(String::as_str)
            .chain([cluster.api_server.host()]);
        let offered = [
            self.signer.as_ref().map(|_| CredentialKind::Certificate),
            self.standalone.is_none().then_some(CredentialKind::Token),
        ];
        let offered: Vec<_> = offered.into_iter().flatten().collect();
        let kubelet = self.kubelet.over(&crate::policy::kubelet_defaults(&cluster.service_cidr)).context("kubelet")?;
        Policy::new(
            &self.rules,
            &self.authorizers.catalog(),
            &offered,
            Reserved::new(hosts, &cluster.service_cidr),
            &kubelet,
        )
    }

    /// The SANs of the server's certificate, as far as they can be told from here. Its file may be elsewhere.
    pub fn own_names(&self) -> Vec<String> {
        let chain =
            self.tls.cert_file.as_ref().and_then(|file| crate::pki::read_certificates(&file.at(&self.folder)).ok());
        let from_file =
            chain.and_then(|chain| crate::pki::alternative_names(&crate::pki::parse(chain.first()?).ok()?).ok());
        from_file.into_iter().flatten().chain(self.tls.names.iter().map(ToString::to_string)).collect()
    }

    fn parse(text: &str) -> Result<Self> {
        ensure!(!text.lines().any(|line| line.starts_with("-----BEGIN")), "it holds PEM, and is not a config file");
        let config: Self = from_yaml(&source::our_document(text)?)?;
        config.check()?;
        Ok(config)
    }

    fn check(&self) -> Result<()> {
        ensure!(
            is_cluster_name(&self.cluster.name),
            "cluster.name: use 1 to 253 letters, digits, dots, dashes and underscores"
        );
        for name in self.cluster.reserved_names.iter() {
            let host = name.strip_prefix("*.").unwrap_or(name).trim_end_matches('.').to_ascii_lowercase();
            ensure!(
                host.parse::<authorizers::HostName>().is_ok(),
                "cluster.reservedNames: {name:?} is not a DNS name or an address"
            );
        }
        ensure!(self.kubernetes.is_none() || self.standalone.is_none(), "give `kubernetes` or `standalone`, not both");
        ensure!(
            self.signer.is_some() || self.standalone.is_none(),
            "signer: a standalone server needs one, as it has no tokens"
        );
        if let Some(name) = self.kops.map(|kops| kops.authorizer.as_str()) {
            ensure!(self.authorizers.catalog().names().contains(&name), "kops.authorizer: {name} is not on");
            ensure!(self.standalone.is_none(), "kops: its client takes tokens, and a standalone server has none");
        }
        let tls = &self.tls;
        let by_files =
            tls.cert_file.is_some() && tls.key_file.is_some() && tls.names.is_empty() && tls.certificate_ttl.is_none();
        let by_signer = tls.cert_file.is_none() && tls.key_file.is_none() && !tls.names.is_empty();
        ensure!(
            by_files || by_signer,
            "tls: give certFile and keyFile, or else names (and, if you like, certificateTtl)"
        );
        let has_own_key = self.signer.as_ref().is_some_and(|signer| !signer.is_the_clusters());
        ensure!(
            by_files || has_own_key,
            "tls: names: this needs the signer `local` or `awsKms`; otherwise give certFile and keyFile"
        );
        ensure!(has_own_key || self.standalone.is_none(), "signer.kubernetes: it needs a running cluster");
        self.authorizers.check()?;
        let common_names = self.tls.client_common_name.as_deref();
        ensure!(
            common_names.is_none() || self.tls.client_ca_file.is_some(),
            "tls.clientCommonName needs tls.clientCaFile"
        );
        ensure!(common_names.is_none_or(|names| !names.is_empty()), "tls.clientCommonName: the list is empty");
        Ok(())
    }
}
