//! What `init` can learn from the cluster of the current kubeconfig. It only reads.

use std::net::IpAddr;

use anyhow::Result;
use ipnet::IpNet;
use jiff::{SignedDuration, Timestamp};
use kube::Client;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::authorizers::setup::ControlPlane;
use crate::cli::cluster::Cluster;
use crate::cli::output::warn;
use crate::kube::{call, client};
use crate::pki::{self, Certificate};
use crate::wire::HttpsUrl;

/// A cloud controller manager counts as running if it has renewed its Lease within this time. One that has been removed
/// leaves its Lease behind.
const LIVE_LEASE: SignedDuration = SignedDuration::from_mins(10);

/// The cluster's settings. Each field is empty if it could not be read.
#[derive(Default)]
pub struct ClusterFacts {
    /// Why the API server could not be asked.
    pub failure: Option<String>,
    pub name: Option<String>,
    pub api_server: Option<HttpsUrl>,
    /// The port at which an API server listens on its own host.
    pub local_port: Option<u16>,
    pub ca: Vec<Certificate>,
    pub minor_version: Option<u32>,
    pub service_cidrs: Vec<IpNet>,
    pub dns_servers: Vec<String>,
    pub dns_domain: Option<String>,
    /// kubeadm's ClusterConfiguration.
    pub kubeadm: Option<Value>,
    pub has_cloud_controller: bool,
    pub control_plane: ControlPlane,
}

impl ClusterFacts {
    /// Whether kubeadm set the cluster up, or `None` if the cluster could not be asked.
    pub fn uses_kubeadm(&self) -> Option<bool> {
        self.failure.is_none().then_some(self.kubeadm.is_some())
    }
}

pub async fn read(cluster: &Cluster) -> ClusterFacts {
    let mut facts = ClusterFacts { name: cluster.name(), ..ClusterFacts::default() };
    facts.failure = facts.fill(cluster).await.err().map(|error| format!("{error:#}"));
    facts
}

impl ClusterFacts {
    async fn fill(&mut self, cluster: &Cluster) -> Result<()> {
        let connection = cluster.config().await?;
        self.api_server = connection.cluster_url.to_string().parse().ok();
        self.ca = connection.root_cert.iter().flatten().cloned().map(Certificate::from).collect();
        let api = Reader(client(connection)?);

        // Read this first, to test the credentials. Unlike the version, it is closed to callers whose credentials have
        // expired or who have no rights.
        let own_service = api.get("/api/v1/namespaces/default/services/kubernetes").await?.unwrap_or_default();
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

        // This ConfigMap's presence decides the defaults, so a failure to read it is an error and not an absence.
        let kubeadm = api.get("/api/v1/namespaces/kube-system/configmaps/kubeadm-config").await?.unwrap_or_default();
        let kubeadm = yaml_in(&kubeadm, "ClusterConfiguration");
        let ranges = api.optional("/apis/networking.k8s.io/v1/servicecidrs/kubernetes").await;
        let subnets = field::<String>(&kubeadm, "/networking/serviceSubnet").unwrap_or_default();
        self.service_cidrs = field(&ranges, "/spec/cidrs")
            .unwrap_or_else(|| subnets.split(',').filter_map(|range| range.trim().parse().ok()).collect());
        self.kubeadm = Some(kubeadm).filter(Value::is_object);

        let kubelet = api.yaml("kube-system", "kubelet-config", "kubelet").await;
        let dns = api.optional("/api/v1/namespaces/kube-system/services/kube-dns").await;
        self.dns_servers =
            field(&kubelet, "/clusterDNS").or_else(|| field(&dns, "/spec/clusterIPs")).unwrap_or_default();
        self.dns_domain = field(&kubelet, "/clusterDomain");

        let lease = api.optional("/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/cloud-controller-manager");
        let renewed_at: Option<Timestamp> = field(&lease.await, "/spec/renewTime");
        self.has_cloud_controller = renewed_at.is_some_and(|at| Timestamp::now().duration_since(at) < LIVE_LEASE);

        let nodes = api.optional("/api/v1/nodes?labelSelector=node-role.kubernetes.io/control-plane").await;
        for node in field::<Vec<Value>>(&nodes, "/items").unwrap_or_default() {
            let addresses: Vec<Value> = field(&node, "/status/addresses").unwrap_or_default();
            let internal = addresses.iter().filter(|it| it.get("type").is_some_and(|kind| kind == "InternalIP"));
            self.control_plane.addresses.extend(internal.filter_map(|it| field(it, "/address")).find(IpAddr::is_ipv4));
            self.control_plane.names.extend(field(&node, "/metadata/name"));
            self.control_plane.provider_ids.extend(field(&node, "/spec/providerID"));
        }
        Ok(())
    }
}

struct Reader(Client);

impl Reader {
    /// `None` if there is no such object.
    async fn get(&self, path: &str) -> Result<Option<Value>> {
        let request = axum::http::Request::get(path).body(Vec::new())?;
        match call("read the cluster", self.0.request(request)).await {
            Err(error) if error.is_not_found() => Ok(None),
            outcome => Ok(Some(outcome?)),
        }
    }

    /// Returns the object, or null if it does not exist. If it cannot be read, this warns and returns null too.
    async fn optional(&self, path: &str) -> Value {
        self.get(path).await.inspect_err(|error| warn(error)).ok().flatten().unwrap_or_default()
    }

    async fn yaml(&self, namespace: &str, name: &str, key: &str) -> Value {
        yaml_in(&self.optional(&format!("/api/v1/namespaces/{namespace}/configmaps/{name}")).await, key)
    }
}

/// The YAML document under one key of a ConfigMap.
fn yaml_in(config_map: &Value, key: &str) -> Value {
    let text: String = field(config_map, &format!("/data/{key}")).unwrap_or_default();
    serde_saphyr::from_str(&text).unwrap_or_default()
}

fn field<T: DeserializeOwned>(object: &Value, pointer: &str) -> Option<T> {
    T::deserialize(object.pointer(pointer)?).ok()
}
