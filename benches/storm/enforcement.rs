//! What the admission policy and the webhooks cost the API server, for a heartbeat and for a new pod.

use std::time::Duration;

use axum::http::Request;
use futures::future::join_all;

use crate::measure::{self, Row};
use crate::support::double::RUNTIME;
use crate::support::storm::Target;
use crate::support::*;
use crate::{Lab, default_path, kubelet};

const WRITERS: usize = 8;
const WRITES_EACH: usize = 125;
const ROUNDS: usize = 9;
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
const OUR_OBJECTS: &str =
    "mutatingwebhookconfiguration/node-authorizer validatingadmissionpolicybinding/node-authorizer-revoked";

pub fn overhead(lab: &Lab) -> Vec<Row> {
    let cluster = lab.world.cluster();
    let server = default_path::start(lab);
    let (api, target) = (Target::new(&cluster.url, &cluster.ca), Target::new(&server.url, &lab.world.ca));
    let fleet = default_path::prove(lab, "certificate");
    let mut nodes = RUNTIME.block_on(join_all(fleet[..=WRITERS].iter().map(async |it| {
        let reply = target.join(&it.instance.address, &it.request).await.unwrap();
        (it, text(&reply["clientCertificate"]).to_owned())
    })));
    let revoked = &nodes.pop().unwrap().0.instance.dns_name;
    cluster.shell("kubectl create serviceaccount runner").ok();

    let heartbeats = || {
        RUNTIME.block_on(join_all(nodes.iter().map(async |(it, certificate)| {
            let name = &it.instance.dns_name;
            let mut connection = kubelet::connect(&api, it, certificate).await.unwrap();
            let mut lease =
                json!({"metadata": {"name": name}, "spec": {"holderIdentity": name, "leaseDurationSeconds": 40}});
            connection.open(LEASES, "", lease.to_string()).await.unwrap();
            let mut connection = kubelet::connect(&api, it, certificate).await.unwrap();
            lease = connection.post(&format!("{LEASES}/{name}"), "", &"").await.unwrap();
            for _ in 0..WRITES_EACH {
                lease["spec"]["renewTime"] = json!(format!("{:.6}", Timestamp::now()));
                let reply =
                    connection.send(Request::put(format!("{LEASES}/{name}")), "", lease.to_string()).await.unwrap();
                assert!(reply.status().is_success());
                lease = serde_json::from_slice(&axum::body::to_bytes(reply.into_body(), usize::MAX).await.unwrap())
                    .unwrap();
            }
        })));
    };
    let spec =
        json!({"serviceAccountName": "runner", "containers": [{"name": "app", "image": "registry.example/app"}]});
    let pod = |_| json!({"metadata": {"generateName": "pod-"}, "spec": spec});
    let pods = || _ = cluster.create_many("/api/v1/namespaces/default/pods", WRITERS * WRITES_EACH, pod);
    let cost = |work: &dyn Fn()| {
        let before = measure::cpu_by_program()["kube-apiserver"];
        work();
        (measure::cpu_by_program()["kube-apiserver"] - before) / (WRITERS * WRITES_EACH) as f64
    };
    // The API server takes up to a second to act on a change of the policy.
    let costs_after = |script: &str| {
        cluster.shell_in(&lab.world.path(""), script).run().ok();
        std::thread::sleep(Duration::from_secs(1));
        [cost(&heartbeats), cost(&pods)]
    };
    let compare = |name: &str| {
        // The server would put its webhooks back. No write here goes to one, which the API server finds out by itself.
        server.daemon.signal("STOP");
        let remove = format!("kubectl get {OUR_OBJECTS} --output yaml >ours.yaml; kubectl delete {OUR_OBJECTS}");
        let rounds: Vec<_> =
            (0..ROUNDS).map(|_| [costs_after(&remove), costs_after("kubectl create -f ours.yaml")]).collect();
        server.daemon.signal("CONT");
        let note = |(kind, what): (usize, &str)| {
            // A garbage collection, or a change in the machine's speed, spoils a round, so the median counts.
            let sorted = |of: &dyn Fn(f64, f64) -> f64| {
                let mut all: Vec<f64> = rounds.iter().map(|[without, with]| of(without[kind], with[kind])).collect();
                all.sort_by(f64::total_cmp);
                all
            };
            let cost = sorted(&|without, _| without)[ROUNDS / 2];
            let added = sorted(&|without, with| 100.0 * (with / without - 1.0));
            let [low, median, high] = [1, 2, 3].map(|quarters| added[ROUNDS * quarters / 4]);
            format!("{what} {cost:.2} ms without, and {median:+.0}% with (quartiles {low:+.0} and {high:+.0})")
        };
        let notes = ["a heartbeat", "a pod"].into_iter().enumerate().map(note).collect();
        Row { name: name.to_owned(), notes, is_detail: true, ..Row::default() }
    };
    let by_default = compare("Enforcement, no name revoked");
    // The command fails unless the API server then refuses the node, so this shows that the binding was put back.
    lab.world.admin(&format!("nodes revoke {revoked}")).ok();
    let with_a_name = compare("Enforcement, one name revoked");
    drop(server);
    cluster.shell("kubectl delete validatingadmissionpolicy node-authorizer-revoked").ok();
    lab.delete_from_etcd("pods");
    vec![by_default, with_a_name]
}
