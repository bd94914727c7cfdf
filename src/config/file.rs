//! [`Config`]: the top level of the file, and the checks that span several blocks.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use ipnet::IpNet;
use schemars::JsonSchema;
use serde::Deserialize;

use super::helm::{self, HelmConfig};
use super::source;
use super::yaml::{from_generated, from_yaml};
use crate::gates::{self, ClusterApiSettings, TokenSettings};
use crate::history::Retention;
use crate::judge::lifecycle;
use crate::machine::HostName;
use crate::net::{Limits, Listen, TlsSettings};
use crate::policy::{KubeletSettings, Policy, ReservedNames, RuleSettings};
use crate::protocols::{Protocol, ServerSetup, kops_legacy, kubeconfig, nodeup, v1};
use crate::settings::{AtKey, ConfigPath, Folder, List, SettingProblem, cidrs, ensure_at, or_default, with_commas};
use crate::wire::{CredentialKind, HttpsUrl};
use crate::{authorizers, pki, signers};

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Config {
    #[serde(rename = "apiVersion")]
    _api_version: ApiVersion,
    #[serde(rename = "kind")]
    _kind: Kind,
    pub cluster: Cluster,
    #[serde(default, deserialize_with = "or_default")]
    pub mode: Mode,
    #[serde(default = "default_listen")]
    #[schemars(with = "String")]
    pub listen: Listen,
    #[serde(default = "default_metrics_listen")]
    #[schemars(with = "String")]
    pub metrics_listen: Listen,
    /// It may be left out if no rule admits a join.
    #[serde(default, deserialize_with = "or_default")]
    pub tls: TlsSettings,
    #[serde(default, deserialize_with = "or_default")]
    pub limits: Limits,
    signer: Option<signers::Settings>,
    #[serde(default, deserialize_with = "or_default")]
    pub tokens: TokenSettings,
    #[serde(default, deserialize_with = "or_default")]
    pub lifecycle: lifecycle::Settings,
    #[serde(default, deserialize_with = "or_default")]
    pub webhook: Webhook,
    #[serde(default, deserialize_with = "or_default")]
    pub history: Retention,
    /// Turns on the route that the kops node-authorizer's client calls.
    pub kops: Option<kops_legacy::Settings>,
    /// Stands in front of kops-controller, for the nodeup of today's kops.
    pub nodeup: Option<nodeup::Settings>,
    pub cluster_api: Option<ClusterApiSettings>,
    pub kubernetes: Option<Kubernetes>,
    pub standalone: Option<Standalone>,
    pub authorizers: authorizers::Settings,
    /// The settings of every kubelet. A rule's own block overrides them.
    #[serde(default, deserialize_with = "or_default")]
    pub kubelet: KubeletSettings,
    pub rules: List<RuleSettings>,
    /// The text that it was read from.
    #[serde(skip)]
    pub text: String,
    /// Where relative paths start.
    #[serde(skip)]
    pub folder: Arc<Folder>,
    /// Whether it was made from flags. It then lacks what our own clients must be told, such as the API server's URL.
    #[serde(skip)]
    pub is_generated: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Enforce,
    /// Says what it would refuse or change of running nodes, and does neither.
    Observe,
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
    #[serde(default, deserialize_with = "cidrs")]
    #[schemars(with = "List<String>")]
    pub service_cidr: List<IpNet>,
    #[serde(default, deserialize_with = "with_commas")]
    pub reserved_names: List<String>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Webhook {
    #[serde(deserialize_with = "cidrs")]
    #[schemars(with = "List<String>")]
    pub allow_from: List<IpNet>,
    /// Whether the server sets up the admission webhooks, which hold each node to its record.
    pub admission: bool,
    /// Their port on 127.0.0.1. It must be the same for every replica.
    pub admission_port: NonZeroU16,
}

impl Default for Webhook {
    fn default() -> Self {
        Self {
            allow_from: List(["127.0.0.0/8", "::1/128"].iter().filter_map(|network| network.parse().ok()).collect()),
            admission: true,
            admission_port: NonZeroU16::MIN.saturating_add(10445),
        }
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

fn default_listen() -> Listen {
    Listen((Ipv6Addr::UNSPECIFIED, 10443).into())
}

fn default_metrics_listen() -> Listen {
    Listen((Ipv4Addr::LOCALHOST, 10444).into())
}

pub fn is_cluster_name(name: &str) -> bool {
    (1..=253).contains(&name.len()) && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
}

impl Config {
    /// For the admin's commands, which also take the chart's values or manifests. `path` is where `text` came from.
    pub fn from_any_form(text: &str, path: &Path) -> Result<Self> {
        let Some(helm) = HelmConfig::find_in(text)? else {
            return Ok(Self { folder: Folder::of(path), ..Self::parse(text)? });
        };
        Ok(Self { folder: Folder::in_pod(helm::POD_FOLDER, &helm.files)?, ..Self::parse_helm(&helm)? })
    }

    pub(super) fn parse_helm(helm: &HelmConfig) -> Result<Self> {
        let text = &helm.config;
        if helm.is_generated { from_generated::<Self>(text)?.checked(text) } else { Self::parse(text) }
    }

    /// Makes its relative paths start where those of `other` do.
    pub fn in_folder_of(self, other: &Self) -> Self {
        Self { folder: Arc::clone(&other.folder), ..self }
    }

    /// The protocols that the server speaks. `cas` are the cluster's, and are needed only to serve requests.
    pub fn protocols(&self, cas: &[pki::Certificate]) -> Result<Vec<Arc<dyn Protocol>>> {
        fn share(protocol: impl Protocol + 'static) -> Arc<dyn Protocol> {
            Arc::new(protocol)
        }

        let nodeup = self.nodeup.clone().map(|settings| settings.shadowed_if(self.mode == Mode::Observe));
        let all = [
            (!self.is_generated).then_some(v1::V1).map(share),
            (!self.is_generated).then_some(kubeconfig::Kubeconfig).map(share),
            self.kops.map(share),
            nodeup.as_ref().map(|settings| nodeup::Nodeup::new(settings, cas)).transpose()?.map(share),
        ];
        Ok(all.into_iter().flatten().collect())
    }

    pub fn signer(&self) -> Result<Option<signers::SelectedSigner<'_>>> {
        self.signer.as_ref().map(signers::Settings::selected).transpose()
    }

    pub fn admits_joins(&self) -> bool {
        self.rules.iter().any(RuleSettings::admits_joins)
    }

    /// Whether a rule gives nodes their instance's ID as their name.
    pub fn names_by_instance_id(&self) -> bool {
        self.rules.iter().any(|rule| rule.node_name.as_deref() == Some("instanceId"))
    }

    /// The path of a standalone server's ledger.
    pub fn ledger_file(&self) -> Option<PathBuf> {
        Some(self.standalone.as_ref()?.ledger_file.unwatched(&self.folder))
    }

    /// `own_names` are the SANs of the server's certificate.
    pub fn policy(&self, own_names: &[String]) -> Result<Policy> {
        let cluster = &self.cluster;
        let protocols = self.protocols(&[])?;
        let proxied: Vec<&str> = protocols.iter().filter_map(|it| Some(it.proxy_port()?.server_name)).collect();
        let hosts = own_names
            .iter()
            .chain(cluster.reserved_names.iter())
            .map(String::as_str)
            .chain([cluster.api_server.host()])
            .chain(proxied.iter().copied());
        let offered = [
            (self.signer.is_some() || !proxied.is_empty()).then_some(CredentialKind::Certificate),
            self.standalone.is_none().then_some(CredentialKind::Token),
        ];
        let offered: Vec<_> = offered.into_iter().flatten().collect();
        let kubelet = self.kubelet.over(&crate::policy::kubelet_defaults(&cluster.service_cidr)).at_key("kubelet")?;
        let policy = Policy::new(
            &self.rules,
            &self.authorizers.enabled().catalog(),
            &offered,
            ReservedNames::new(hosts, &cluster.service_cidr),
            &kubelet,
        )?;
        ensure_at!(self.standalone.is_none() || !policy.adopts(), "rules", "`adopt` needs a cluster, to see its Nodes");
        self.gates(&policy, None).check(self.standalone.is_some())?;
        Ok(policy)
    }

    /// The protocols' settings that the admin should not leave as they are.
    pub fn protocol_warnings(&self) -> Vec<SettingProblem> {
        let protocols = self.protocols(&[]).unwrap_or_default();
        let shadows = protocols.iter().filter_map(|protocol| protocol.proxy_port()).filter(|port| port.is_shadow);
        let message = match self.mode {
            Mode::Enforce => "it is on, so machines that we refuse can still join",
            Mode::Observe => "`mode: observe` turns it on, so machines that we refuse can still join",
        };
        shadows.map(|port| SettingProblem::new(&format!("{}.shadow", port.key), message)).collect()
    }

    /// What the gates are built from. `client` is for the server's own cluster.
    pub fn gates<'a>(&'a self, policy: &Policy, client: Option<&'a kube::Client>) -> gates::BuildContext<'a> {
        gates::BuildContext {
            client,
            tokens: policy.offers(CredentialKind::Token).then_some(&self.tokens),
            provisioners: policy.provisioners(),
            cluster_api: self.cluster_api.as_ref(),
            cluster_name: &self.cluster.name,
            folder: &self.folder,
        }
    }

    /// The SANs of the server's certificate, as far as they can be told from here. Its file may be elsewhere.
    pub fn own_names(&self) -> Vec<String> {
        let chain = self.tls.cert_file.as_ref().and_then(|file| pki::read_certificates(&file.at(&self.folder)).ok());
        let from_file = chain.and_then(|chain| pki::alternative_names(&pki::parse(chain.first()?).ok()?).ok());
        from_file.into_iter().flatten().chain(self.tls.names.iter().map(ToString::to_string)).collect()
    }

    pub fn parse(text: &str) -> Result<Self> {
        ensure!(!text.lines().any(|line| line.starts_with("-----BEGIN")), "it holds PEM, and is not a config file");
        from_yaml::<Self>(&source::our_document(text)?)?.checked(text)
    }

    fn checked(self, text: &str) -> Result<Self> {
        self.check()?;
        Ok(Self { text: text.to_owned(), ..self })
    }

    fn check(&self) -> Result<()> {
        ensure_at!(
            is_cluster_name(&self.cluster.name),
            "cluster.name",
            "use 1 to 253 letters, digits, dots, dashes and underscores"
        );
        for name in self.cluster.reserved_names.iter() {
            let host = name.strip_prefix("*.").unwrap_or(name).trim_end_matches('.').to_ascii_lowercase();
            ensure_at!(
                host.parse::<HostName>().is_ok(),
                "cluster.reservedNames",
                "{name:?} is not a DNS name or an address"
            );
        }
        ensure!(self.kubernetes.is_none() || self.standalone.is_none(), "give `kubernetes` or `standalone`, not both");
        ensure_at!(
            self.signer.is_some() || self.standalone.is_none(),
            "signer",
            "a standalone server needs one, as it has no tokens"
        );
        self.history.check().at_key("history")?;
        let authorizers = self.authorizers.enabled();
        let setup = ServerSetup {
            authorizers: &authorizers.catalog().names(),
            is_standalone: self.standalone.is_some(),
            has_mutual_tls: self.tls.client_ca_file.is_some(),
        };
        self.protocols(&[])?.iter().try_for_each(|protocol| protocol.check(&setup))?;
        let has_ca_key = self.signer()?.is_some_and(signers::SelectedSigner::has_key);
        self.tls.check(has_ca_key, self.admits_joins()).at_key("tls")?;
        ensure_at!(has_ca_key || self.standalone.is_none(), "signer.kubernetes", "it needs a running cluster");
        authorizers.check(self.standalone.is_none())
    }
}
