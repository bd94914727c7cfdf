//! What `init` can learn from the cluster of the current kubeconfig. It only reads.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::Result;
use ipnet::IpNet;
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::components::Component;
use super::reader::{Reader, field, items, yaml_in};
use crate::authorizers::setup::ControlPlane;
use crate::cli::cluster::Cluster;
use crate::kube::{api_servers, client};
use crate::ledger::Nodes;
use crate::machine::CONTROL_PLANE_LABELS;
use crate::pki::{self, Certificate};
use crate::text::causes;
use crate::wire::HttpsUrl;

/// A cloud controller manager counts as running if it has renewed its Lease within this time. One that has been removed
/// leaves its Lease behind.
const LIVE_LEASE: SignedDuration = SignedDuration::from_mins(10);

/// What the name of a cloud controller manager's image has in it. Hetzner's and DigitalOcean's take no Lease.
const CLOUD_CONTROLLER_IMAGES: [&str; 2] = ["cloud-controller-manager", "cloud-provider-vsphere"];

/// The cluster's settings. Each field is empty if it could not be read.
#[derive(Default)]
pub struct ClusterFacts {
    /// Why the API server could not be asked.
    pub failure: Option<String>,
    /// Whether an API server answered at all, even with a refusal.
    pub is_running: bool,
    pub name: Option<String>,
    pub api_server: Option<HttpsUrl>,
    /// The port at which an API server listens on its own host.
    pub local_port: Option<u16>,
    /// The SANs of the API server's certificate, unless something else answered for it.
    pub api_server_names: BTreeSet<String>,
    pub ca: Vec<Certificate>,
    pub minor_version: Option<u32>,
    pub service_cidrs: Vec<IpNet>,
    pub dns_servers: Vec<String>,
    pub dns_domain: Option<String>,
    /// kubeadm's ClusterConfiguration.
    pub kubeadm: Option<Value>,
    /// The KubeletConfiguration that `kubeadm join` gives each node.
    pub kubelet: Value,
    /// The API server that kube-proxy calls.
    pub kube_proxy_server: Option<HttpsUrl>,
    pub api_servers: Component,
    pub controller_managers: Component,
    /// The ports that pods take on the control plane's hosts, each with one such pod.
    pub host_ports: BTreeMap<u16, String>,
    /// The images of the Deployments, and of the control plane's pods.
    pub images: BTreeSet<String>,
    pub has_cloud_controller: bool,
    /// Every Node's name, unless they cannot be listed.
    pub node_names: Option<Vec<String>>,
    pub control_plane: ControlPlane,
}

pub async fn read(cluster: &Cluster) -> ClusterFacts {
    let mut facts = ClusterFacts { name: cluster.name(), ..ClusterFacts::default() };
    facts.failure = facts.fill(cluster).await.err().map(|error| causes(error.as_ref()));
    facts
}

impl ClusterFacts {
    /// Whether kubeadm set the cluster up, or `None` if the cluster could not be asked.
    pub fn uses_kubeadm(&self) -> Option<bool> {
        self.failure.is_none().then_some(self.kubeadm.is_some())
    }

    async fn fill(&mut self, cluster: &Cluster) -> Result<()> {
        let connection = cluster.config().await?;
        self.api_server = connection.cluster_url.to_string().parse().ok();
        self.ca = connection.root_cert.iter().flatten().cloned().map(Certificate::from).collect();
        let api = Reader(client(connection.clone())?);

        let handshake = api_servers::handshake(&connection).await.ok();
        self.is_running = handshake.is_some();

        // Read this first, to test the credentials. Unlike the version, it is closed to callers whose credentials have
        // expired or who have no rights.
        let own_service = api.get("/api/v1/namespaces/default/services/kubernetes").await?.unwrap_or_default();
        self.is_running = true;
        self.local_port = field(&own_service, "/spec/ports/0/targetPort");
        let version = api.optional("/version").await;
        self.minor_version = field::<String>(&version, "/minor").and_then(|it| it.trim_end_matches('+').parse().ok());

        // Prefer the address and CA that the cluster publishes. The admin's kubeconfig may lead through a tunnel or a
        // proxy that nodes cannot use.
        let public = api.yaml("kube-public", "cluster-info", "kubeconfig").await;
        self.api_server = field(&public, "/clusters/0/cluster/server").or(self.api_server.take());
        let roots = api.optional("/api/v1/namespaces/kube-system/configmaps/kube-root-ca.crt").await;
        if let Some(ca) = field::<String>(&roots, "/data/ca.crt").and_then(|pem| pki::certificates(&pem).ok()) {
            self.ca = ca;
        }
        let own = handshake.filter(|handshake| !handshake.ca_use(&self.ca).issuers.is_empty());
        self.api_server_names = own.map(|handshake| handshake.names).unwrap_or_default();

        // This ConfigMap's presence decides the defaults, so a failure to read it is an error and not an absence.
        let kubeadm = api.get("/api/v1/namespaces/kube-system/configmaps/kubeadm-config").await?.unwrap_or_default();
        self.kubeadm = Some(yaml_in(&kubeadm, "ClusterConfiguration")).filter(Value::is_object);
        self.kubelet = api.yaml("kube-system", "kubelet-config", "kubelet").await;
        let kube_proxy = api.yaml("kube-system", "kube-proxy", "kubeconfig.conf").await;
        self.kube_proxy_server = field(&kube_proxy, "/clusters/0/cluster/server");

        let pods = self.read_nodes(&api).await;
        self.read_components(&pods);
        self.read_network(&api).await;
        self.read_images(&api, &pods).await;
        self.has_cloud_controller = self.finds_cloud_controller(&api).await;
        self.node_names = Nodes::new(&api.0).names().await.ok();
        Ok(())
    }

    /// Returns the control-plane nodes' pods.
    async fn read_nodes(&mut self, api: &Reader) -> Vec<Value> {
        let mut pods = Vec::new();
        for label in CONTROL_PLANE_LABELS {
            for node in api.list(&format!("/api/v1/nodes?labelSelector={label}")).await {
                let name = field::<String>(&node, "/metadata/name");
                let Some(name) = name.filter(|name| !self.control_plane.names.contains(name)) else { continue };
                pods.extend(api.list(&format!("/api/v1/pods?fieldSelector=spec.nodeName={name}")).await);
                self.control_plane.names.push(name);
                self.control_plane.addresses.extend(private_address(&node));
                self.control_plane.provider_ids.extend(field(&node, "/spec/providerID"));
            }
        }
        let others = CONTROL_PLANE_LABELS.map(|label| format!("!{label}")).join(",");
        let workers = api.list(&format!("/api/v1/nodes?labelSelector={others}&limit=100")).await;
        self.control_plane.worker_addresses = workers.iter().filter_map(private_address).collect();
        pods
    }

    fn read_components(&mut self, pods: &[Value]) {
        let component = |program: &str, section: &str, files: &[(&str, &str)]| {
            let by_kubeadm = || self.kubeadm.as_ref().map(|config| Component::of_kubeadm(config, section, files));
            Component::of_pods(pods, program).or_else(by_kubeadm).unwrap_or_default()
        };
        let signing = [("cluster-signing-cert-file", "ca.crt"), ("cluster-signing-key-file", "ca.key")];
        self.api_servers = component("kube-apiserver", "apiServer", &[("client-ca-file", "ca.crt")]);
        self.controller_managers = component("kube-controller-manager", "controllerManager", &signing);
        for pod in pods {
            let name: String = field(pod, "/metadata/name").unwrap_or_default();
            let ports = items(pod, "/spec/containers").flat_map(|container| items(container, "/ports"));
            let ports = ports.filter(|port| port.get("protocol").is_none_or(|protocol| protocol == "TCP"));
            let ports =
                ports.filter_map(|port| field(port, "/hostPort")).filter(|_| !name.starts_with("node-authorizer"));
            self.host_ports.extend(ports.map(|port: u16| (port, name.clone())));
        }
    }

    async fn read_network(&mut self, api: &Reader) {
        let kubeadm = self.kubeadm.clone().unwrap_or_default();
        let ranges = api.optional("/apis/networking.k8s.io/v1/servicecidrs/kubernetes").await;
        let flag = self.api_servers.values("service-cluster-ip-range").next().map(str::to_owned);
        let subnets = flag.or_else(|| field(&kubeadm, "/networking/serviceSubnet")).unwrap_or_default();
        self.service_cidrs = field(&ranges, "/spec/cidrs")
            .unwrap_or_else(|| subnets.split(',').filter_map(|range| range.trim().parse().ok()).collect());

        // Kubespray calls the Service coredns, and gives it this label too.
        let services = api.list("/api/v1/namespaces/kube-system/services").await;
        let named = |name: &str| services.iter().find(|it| it.pointer("/metadata/name").is_some_and(|it| it == name));
        let labelled =
            || services.iter().find(|it| it.pointer("/metadata/labels/k8s-app").is_some_and(|it| it == "kube-dns"));
        let dns = named("kube-dns").or_else(|| named("coredns")).or_else(labelled);
        self.dns_servers =
            field(&self.kubelet, "/clusterDNS").or_else(|| field(dns?, "/spec/clusterIPs")).unwrap_or_default();
        self.dns_domain = field(&self.kubelet, "/clusterDomain").or_else(|| field(&kubeadm, "/networking/dnsDomain"));
    }

    async fn finds_cloud_controller(&self, api: &Reader) -> bool {
        let lease = api.optional("/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/cloud-controller-manager");
        let renewed_at: Option<Timestamp> = field(&lease.await, "/spec/renewTime");
        renewed_at.is_some_and(|at| Timestamp::now().duration_since(at) < LIVE_LEASE)
            || self.controller_managers.values("cloud-provider").any(|provider| provider == "external")
            || self.images.iter().any(|image| CLOUD_CONTROLLER_IMAGES.iter().any(|name| image.contains(name)))
    }

    async fn read_images(&mut self, api: &Reader, pods: &[Value]) {
        let mut deployments = api.list("/apis/apps/v1/namespaces/kube-system/deployments").await;
        // Only kube-system is read whole, since a cluster can have many thousands of Deployments.
        let approvers = "app.kubernetes.io/name+in+(kubelet-csr-approver,kubelet-serving-cert-approver)";
        let elsewhere = api.get(&format!("/apis/apps/v1/deployments?labelSelector={approvers}")).await;
        deployments.extend(elsewhere.ok().flatten().iter().flat_map(|list| items(list, "/items")).cloned());
        let wanted = deployments.iter().filter(|it| field::<u32>(it, "/spec/replicas") != Some(0));
        let all = wanted.filter_map(|it| it.pointer("/spec/template")).chain(pods);
        self.images = all.flat_map(|pod| items(pod, "/spec/containers")).filter_map(|it| field(it, "/image")).collect();
    }
}

fn private_address(node: &Value) -> Option<IpAddr> {
    let internal =
        items(node, "/status/addresses").filter(|it| it.get("type").is_some_and(|kind| kind == "InternalIP"));
    internal.filter_map(|it| field(it, "/address")).find(IpAddr::is_ipv4)
}
