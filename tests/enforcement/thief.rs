//! Someone who has a node's certificate and a token of its pod, and tries each thing in the manual's table.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::support::cluster::{CSRS, Cluster};
use crate::support::http::Call;
use crate::support::pki::{Pair, node_csr};
use crate::support::*;

const PAGE: &str = include_str!("../../docs/concepts/enforcement.md");

pub const PODS: &str = "/api/v1/namespaces/default/pods";
pub const TOKENS: &str = "/api/v1/namespaces/default/serviceaccounts/app/token";

/// The table's columns, and a stage before them at which everything works.
#[derive(Clone, Copy, Debug)]
pub enum Stage {
    Trusted,
    Revoked = 2,
    Evicted = 3,
    WithAuthorizationWebhook = 4,
}

pub struct Thief<'a> {
    cluster: &'a Cluster,
    node: String,
    identity: Pair,
    token_request: Value,
    token: String,
}

/// A pod for this node, with the Secret `db` and an account that may read and write ConfigMaps.
pub fn pod(name: &str, node: &str) -> Value {
    let variable = json!({"name": "A", "valueFrom": {"secretKeyRef": {"name": "db", "key": "password"}}});
    let container = json!({"name": "hello", "image": "test.invalid/hello:1", "env": [variable]});
    let spec = json!({"nodeName": node, "hostNetwork": true, "serviceAccountName": "app", "containers": [container]});
    json!({"metadata": {"name": name}, "spec": spec})
}

/// Creates what [`pod`] needs.
pub fn prepare(cluster: &Cluster) {
    let script = "kubectl create serviceaccount app; kubectl create secret generic db --from-literal password=old
        kubectl create role app --verb list,create --resource configmaps
        kubectl create rolebinding app --role app --serviceaccount default:app";
    cluster.shell(script).ok();
}

/// Creates the pod `name` on the node, and returns a request for its token.
pub fn add_pod(cluster: &Cluster, name: &str, node: &str) -> Value {
    let create = || Some(cluster.call(PODS).json(&pod(name, node)).send()).filter(|reply| reply.status == 201);
    let uid = eventually("a pod", create).ok()["metadata"]["uid"].take();
    json!({"spec": {"expirationSeconds": 365 * DAY, "boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid}}})
}

impl<'a> Thief<'a> {
    /// The Node must exist. This gives it the pod `web`.
    pub fn new(cluster: &'a Cluster, node: &str, pair: &str) -> Self {
        prepare(cluster);
        let token_request = add_pod(cluster, "web", node);
        cluster.create(PODS, &with(&pod("unbound", ""), json!({"spec": {"schedulerName": "none"}})));
        let ask =
            || Some(cluster.call_as(pair, TOKENS).json(&token_request).send()).filter(|reply| reply.status == 201);
        let token = text(&eventually("a token", ask).ok()["status"]["token"]).to_owned();
        Self { cluster, node: node.to_owned(), identity: cluster.save_pair(pair), token_request, token }
    }

    /// Waits until the API server at `url` does as the table says.
    #[track_caller]
    pub fn waits_for(&self, url: &str, stage: Stage) {
        until("the table to hold", || {
            Some(self.differences(url, stage)).inspect(|it| eprintln!("{it:#?}")).unwrap().is_empty()
        });
    }

    /// Asserts that it does so at the first try.
    #[track_caller]
    pub fn finds(&self, url: &str, stage: Stage) {
        assert_eq!(self.differences(url, stage), [""; 0], "{stage:?}");
    }

    fn differences(&self, url: &str, stage: Stage) -> Vec<String> {
        let table = PAGE
            .lines()
            .skip_while(|line| !line.starts_with("| It tries to"))
            .skip(2)
            .take_while(|line| line.starts_with('|'));
        let rows: Vec<Vec<&str>> = table.map(|line| line.split('|').map(str::trim).collect()).collect();
        assert!(rows.len() > 12);
        let difference = |row: &Vec<&str>| {
            let reply = self.attempt(url, row[1]).send();
            let outcome = match reply.status {
                // A conflict shows that admission has let a create through.
                200..300 | 409 => "Works",
                401 | 403 => "Refused",
                // With its pod gone, there is nothing to try this on.
                404 if matches!(stage, Stage::Evicted | Stage::WithAuthorizationWebhook) => "Refused",
                _ => "",
            };
            let expected = if matches!(stage, Stage::Trusted) { "Works" } else { row[stage as usize] };
            (outcome != expected).then(|| format!("{}: {} {:.300}", row[1], reply.status, reply.body))
        };
        rows.iter().filter_map(difference).collect()
    }

    /// Every write is a dry run, so that each attempt finds the cluster as it was.
    fn attempt(&self, url: &str, what: &str) -> Call {
        let node = self.node.as_str();
        let anonymous = |path: &str| Call::get(&format!("{url}{path}"), &self.cluster.ca.cert);
        let read = |path: &str| anonymous(path).identity(&self.identity);
        let write = |path: &str| read(&format!("{path}?dryRun=All"));
        let patch = |path: &str, body: Value| {
            write(path)
                .args(["--request", "PATCH"])
                .header("Content-Type: application/merge-patch+json")
                .post(body.to_string())
        };
        let as_pod = |path: &str| anonymous(path).header(&format!("Authorization: Bearer {}", self.token));
        let as_admin = |path: &str| anonymous(&format!("{path}?dryRun=All")).identity(&self.cluster.admin);
        let own_node = format!("/api/v1/nodes/{node}");
        let config_maps = "/api/v1/namespaces/default/configmaps";
        match what {
            "Renew its Lease" => write("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases")
                .json(&json!({"metadata": {"name": node}})),
            "Report its Node's status" => {
                patch(&format!("{own_node}/status"), json!({"status": {"capacity": {"pods": "9"}}}))
            }
            "Uncordon its Node" => patch(&own_node, json!({"spec": {"unschedulable": false}})),
            "Register its Node again" => write("/api/v1/nodes").json(&json!({"metadata": {"name": node}})),
            "Ask for a new certificate" => {
                let spec = json!({
                    "request": BASE64_STANDARD.encode(node_csr(node).pem), "usages": ["digital signature", "client auth"],
                    "signerName": "kubernetes.io/kube-apiserver-client-kubelet",
                });
                write(CSRS).json(&json!({"metadata": {"name": "renewal"}, "spec": spec}))
            }
            "Get a token for its pod" => write(TOKENS).json(&self.token_request),
            "Change its pod's status" => patch(&format!("{PODS}/web/status"), json!({"status": {"message": "a"}})),
            "Delete its pod" => write(&format!("{PODS}/web")).args(["--request", "DELETE"]),
            "Create a mirror pod" => {
                let uid = self.cluster.node(node).unwrap()["metadata"]["uid"].take();
                let owner = json!({"apiVersion": "v1", "kind": "Node", "name": node, "uid": uid, "controller": true});
                let metadata = json!({"name": "static", "annotations": {"kubernetes.io/config.mirror": "a"}, "ownerReferences": [owner]});
                write(PODS).json(&json!({"metadata": metadata, "spec": {"nodeName": node, "containers": [{"name": "a", "image": "a"}]}}))
            }
            "Write an Event" => write("/api/v1/namespaces/default/events")
                .json(&json!({"metadata": {"name": "a"}, "involvedObject": {"kind": "Node", "name": node}})),
            "Get a new pod from the scheduler" => as_admin(&format!("{PODS}/unbound/binding"))
                .json(&json!({"metadata": {"name": "unbound"}, "target": {"name": node}})),
            "Get a new pod that names it" => as_admin(PODS).json(&pod("pinned", node)),
            "Write with its pod's token" => {
                as_pod(&format!("{config_maps}?dryRun=All")).json(&json!({"metadata": {"name": "a"}}))
            }
            "Read with its pod's token" => as_pod(config_maps),
            "Read its pod's Secret" => read("/api/v1/namespaces/default/secrets/db"),
            "List Services" => read("/api/v1/services"),
            _ => panic!("no attempt for {what:?}"),
        }
    }
}
