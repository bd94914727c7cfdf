//! Settles every choice, from the flags, the cluster and the user's answers. The files are then made from this alone.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ipnet::IpNet;

use super::cluster::ClusterFacts;
use super::flag_values::{self, Download, Image};
use super::kops::Kops;
use super::options::{Options, Provisioner, authorizers_with};
use super::plugin::Plugin;
use super::questions::Questions;
use super::reader::field;
use super::rule;
use crate::authorizers::setup::{Additions, Choices, DeviceCaFlag, RuleDraft, Setup};
use crate::authorizers::{self, SETUPS};
use crate::cli::output::warn;
use crate::client::files::KUBEADM_CA;
use crate::client::kubelet_flags::{CloudProvider, KubeletArg, KubeletFlags};
use crate::machine::{FactSchema, HostName};
use crate::pki;
use crate::text::printable;
use crate::wire::HttpsUrl;

pub const SERVER_PORT: u16 = 10443;

pub struct Plan {
    pub out: PathBuf,
    pub force: bool,
    pub authorizer: &'static str,
    pub schema: Arc<FactSchema>,
    pub setup: &'static Setup,
    pub provisioner: Provisioner,
    /// Set if the server is to stand in front of kops-controller.
    pub kops: Option<Kops>,
    pub server_name: HostName,
    pub server_port: u16,
    pub observes: bool,
    pub rule: RuleDraft,
    pub cluster_name: String,
    pub api_server: HttpsUrl,
    /// The CA's certificates only, even if their file held a key too.
    pub ca_pem: String,
    pub device_ca_pem: Option<String>,
    pub plugin: Option<Plugin>,
    pub proof_command: Option<String>,
    pub service_cidrs: Vec<IpNet>,
    pub image: Option<Image>,
    pub node_image: Option<String>,
    pub root_device: String,
    pub kubelet: KubeletFlags,
    pub download: Download,
    pub cluster: ClusterFacts,
}

impl Plan {
    pub fn new(options: Options, cluster: ClusterFacts, questions: &mut Questions) -> Result<Self> {
        let given_ca = options.ca_file.as_deref().map(pki::read_certificates).transpose().context("--ca-file")?;
        let cluster = match &given_ca {
            Some(given) if !cluster.ca.is_empty() && !cluster.ca.iter().any(|ca| given.contains(ca)) => {
                let failure = Some("the kubeconfig's cluster has another CA than --ca-file".to_owned());
                ClusterFacts { failure, ..ClusterFacts::default() }
            }
            _ => cluster,
        };
        if let Some(failure) = &cluster.failure {
            warn(format_args!("the cluster's settings were not read: {}", printable(failure)));
        }

        let mut authorizer = choose_authorizer(options.authorizer.as_deref(), &cluster, questions)?;
        let setup = authorizer.as_ref().map(|(_, _, setup)| *setup);
        let cloud = setup.and_then(|setup| setup.cloud);
        let mut plugin = None;
        if let Some((name, schema, setup)) = &mut authorizer {
            let names = authorizers_with(|setup| setup.takes_plugin).join(" or ");
            ensure!(setup.takes_plugin == options.plugin.is_some(), "--authorizer {names} and --plugin go together");
            plugin = options.plugin.map(|path| Plugin::read(&path, name)).transpose().context("--plugin")?;
            *schema = plugin.as_ref().map_or(Arc::clone(schema), |plugin| Arc::clone(&plugin.schema));
        }
        let is_kops_proxy = options.provisioner == Some(Provisioner::Kops) && cloud.is_some();
        let mut server_name = options.server_name;
        let mut kops_state = None;
        if is_kops_proxy {
            ensure!(server_name.is_none(), "--server-name: nodeup always calls kops-controller.internal.CLUSTER");
            kops_state = Kops::state_store(options.kops_state.as_deref(), questions)?;
        } else {
            let question = "The name at which nodes will call the server, such as join.prod.internal";
            let ask = || questions.require("--server-name", question, None, flag_values::server_name);
            server_name = given_or(server_name, ask)?;
        }
        let suggested_value = |key: &str| cloud?.suggested_value(key, &cluster.control_plane);
        let rule = authorizer
            .as_ref()
            .map(|(_, schema, _)| rule::draft(options.conditions, schema, suggested_value, questions));
        let rule = rule.transpose()?;
        let device_ca = match (options.device_ca, setup.map(|setup| setup.device_ca)) {
            (Some(_), Some(DeviceCaFlag::Unused)) => {
                let names = authorizers_with(|setup| setup.device_ca != DeviceCaFlag::Unused).join(" or ");
                bail!("--device-ca is for --authorizer {names} only")
            }
            (Some(path), _) => Some(pki::read_certificates(&path).context("--device-ca")?),
            (None, Some(DeviceCaFlag::Required)) => {
                questions.require("--device-ca", "The file of the machines' CA", None, read_certificates)?
            }
            (None, _) => None,
        };

        let (cluster_name, api_server) = name_and_url(options.cluster_name, options.api_server, &cluster, questions)?;
        let ca = given_or(given_ca.or_else(|| Some(cluster.ca.clone()).filter(|ca| !ca.is_empty())), || {
            questions.require("--ca-file", "The file of the cluster's CA certificate", None, read_certificates)
        })?;
        let out =
            given_or(options.out, || questions.require("--out", "The folder to write to", Some("join"), str::parse))?;

        let missing = || anyhow!("there is no terminal to ask on, so give {}", questions.missing());
        let ((authorizer, schema, setup), mut rule) = authorizer.zip(rule).ok_or_else(missing)?;
        let ((cluster_name, api_server), ca) = cluster_name.zip(api_server).zip(ca).ok_or_else(missing)?;
        let kops = kops_state.map(|state| Kops { cluster_name: cluster_name.clone(), state });
        if let Some(kops) = &kops {
            server_name =
                Some(flag_values::server_name(&kops.server_name()).map_err(|why| anyhow!("--cluster-name: {why}"))?);
        }
        let (server_name, out) = server_name.zip(out).ok_or_else(missing)?;
        ensure!(questions.missing().is_empty(), missing());

        match cloud {
            Some(cloud) if kops.is_some() => cloud.narrow_for_kops(&mut rule, &cluster_name)?,
            Some(cloud) => rule::narrow(&mut rule, cloud, &schema, &cluster_name, questions)?,
            None => {}
        }
        let question = "The server's container image (empty if you have not pushed one yet)";
        let image = given_or(options.image, || questions.offer(question, str::parse))?;
        let usual = if cluster.uses_kubeadm() == Some(false) { Provisioner::Plain } else { Provisioner::Kubeadm };
        let mut kubelet = options.kubelet;
        kubelet.cloud_provider =
            kubelet.cloud_provider.or(cluster.has_cloud_controller.then_some(CloudProvider::External));
        let mut plan = Self {
            out,
            force: options.force,
            authorizer,
            schema,
            setup,
            provisioner: options.provisioner.unwrap_or(usual),
            kops,
            server_name,
            server_port: options.server_port.get(),
            observes: options.observe,
            node_image: options.node_image.or_else(|| rule.first("image").map(str::to_owned)),
            rule,
            cluster_name,
            api_server,
            ca_pem: pki::to_pem(&ca),
            device_ca_pem: device_ca.as_ref().map(pki::to_pem),
            plugin,
            proof_command: options.proof_command,
            service_cidrs: Some(options.service_cidrs)
                .filter(|ranges| !ranges.is_empty())
                .unwrap_or_else(|| cluster.service_cidrs.clone()),
            image,
            root_device: options.root_device,
            kubelet,
            download: options.download,
            cluster,
        };
        plan.use_own_client_cas();
        Ok(plan)
    }

    /// `kubeadm join` writes the CAs to its usual place, but gives the kubelet the cluster's config. With another
    /// `certificatesDir`, that names a file which a new node lacks.
    fn use_own_client_cas(&mut self) {
        let configured = field::<String>(&self.cluster.kubelet, "/authentication/x509/clientCAFile");
        let is_given = self.kubelet.kubelet_args.iter().any(|argument| argument.name == "client-ca-file");
        if self.uses_kubeadm() && !is_given && configured.is_some_and(|path| path != KUBEADM_CA) {
            self.kubelet.kubelet_args.push(KubeletArg::new("client-ca-file", KUBEADM_CA));
        }
    }

    /// Whether `main.tf` is written, which takes a Terraform module for the authorizer's cloud.
    pub fn has_module(&self) -> bool {
        self.kops.is_none() && self.setup.cloud.is_some()
    }

    /// Whether `main.tf` makes a node pool. Cluster API and Karpenter launch the machines themselves.
    pub fn has_pool(&self) -> bool {
        !matches!(self.provisioner, Provisioner::ClusterApi | Provisioner::Karpenter)
    }

    pub fn choices(&self) -> Choices<'_> {
        Choices {
            rule: &self.rule,
            cluster_name: &self.cluster_name,
            control_plane: &self.cluster.control_plane,
            out: &self.out,
            has_device_ca: self.device_ca_pem.is_some(),
            is_kops_proxy: self.kops.is_some(),
            has_pool: self.has_pool(),
            has_cloud_controller: self.kubelet.cloud_provider == Some(CloudProvider::External),
        }
    }

    pub fn additions(&self) -> Additions {
        (self.setup.additions)(&self.choices())
    }

    /// The name of the identity that the cloud gives nodes.
    pub fn identity(&self) -> Option<String> {
        Some(self.setup.cloud?.identity(&self.choices()).name)
    }

    /// Whether nodes run `kubeadm join`.
    pub fn uses_kubeadm(&self) -> bool {
        match self.provisioner {
            Provisioner::Kubeadm | Provisioner::ClusterApi => true,
            Provisioner::Karpenter => self.cluster.uses_kubeadm() == Some(true),
            Provisioner::Kops | Provisioner::Plain | Provisioner::None => false,
        }
    }

    /// Whether the cluster is older than 1.32. Its API server then does not say which certificate a request came with,
    /// which both revocation and the approval of serving certificates need.
    pub fn is_before_1_32(&self) -> bool {
        self.cluster.minor_version.is_some_and(|minor| minor < 32)
    }

    pub fn server_url(&self) -> String {
        match &self.server_name {
            HostName::Address(IpAddr::V6(address)) => format!("https://[{address}]:{}", self.server_port),
            host => format!("https://{host}:{}", self.server_port),
        }
    }
}

/// The cluster's name, and its API server as nodes call it.
pub fn name_and_url(
    name: Option<String>,
    url: Option<HttpsUrl>,
    cluster: &ClusterFacts,
    questions: &mut Questions,
) -> Result<(Option<String>, Option<HttpsUrl>)> {
    let known_name = cluster.name.clone().filter(|name| crate::config::is_cluster_name(name));
    let name =
        given_or(name.or(known_name), || questions.require("--cluster-name", "The cluster's name", None, str::parse))?;
    let url = given_or(url.or_else(|| cluster.api_server.clone()), || {
        questions.require("--api-server", "The API server's URL, as nodes call it", None, str::parse)
    })?;
    Ok((name, url))
}

/// The authorizer that is usual for the cloud of the control plane's provider IDs.
pub fn usual_authorizer(cluster: &ClusterFacts) -> Option<&'static str> {
    let scheme = cluster.control_plane.provider_ids.first().and_then(|id| id.split(':').next());
    authorizers_with(|setup| scheme.is_some() && setup.usual_for == scheme).pop()
}

pub fn choose_authorizer(
    given: Option<&str>,
    cluster: &ClusterFacts,
    questions: &mut Questions,
) -> Result<Option<(&'static str, Arc<FactSchema>, &'static Setup)>> {
    let catalog = authorizers::whole_catalog();
    let names = catalog.names().join(", ");
    let find = |wanted: &str| {
        let found = catalog.find(wanted).zip(SETUPS.iter().find(|(name, _)| *name == wanted));
        found.map(|((name, schema), (_, setup))| (name, schema, setup)).ok_or_else(|| format!("It is one of {names}."))
    };
    given_or(given.and_then(|name| find(name).ok()), || {
        let default = usual_authorizer(cluster);
        questions.require("--authorizer", &format!("How machines prove what they are ({names})"), default, find)
    })
}

pub fn given_or<T>(given: Option<T>, ask: impl FnOnce() -> Result<Option<T>>) -> Result<Option<T>> {
    given.map_or_else(ask, |value| Ok(Some(value)))
}

fn read_certificates(path: &str) -> Result<Vec<pki::Certificate>> {
    pki::read_certificates(Path::new(path))
}
