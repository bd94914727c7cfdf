//! What the admission policy and the webhooks cost the API server, for a heartbeat and for a new pod.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use axum::http::Request;
use futures::future::join_all;

use crate::measure::{self, Row};
use crate::support::double::RUNTIME;
use crate::support::storm::Target;
use crate::support::*;
use crate::{Lab, default_path, kubelet};

const WRITERS: usize = 8;
const WRITES_EACH: usize = 150;
const WRITES_IN_A_SAMPLE: usize = 200;
const ROUNDS: usize = 5;
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
const OUR_OBJECTS: &str =
    "mutatingwebhookconfiguration/node-authorizer validatingadmissionpolicybinding/node-authorizer-revoked";

/// Notes the API server's processor time at regular counts of writes.
#[derive(Default)]
struct Meter {
    writes: Cell<usize>,
    readings: RefCell<Vec<f64>>,
}

impl Meter {
    fn count(&self) {
        self.writes.update(|writes| writes + 1);
        if self.writes.get().is_multiple_of(WRITES_IN_A_SAMPLE) {
            self.readings.borrow_mut().push(measure::cpu_by_program()["kube-apiserver"]);
        }
    }

    /// The milliseconds for a write, in each sample of this work.
    fn samples(work: &dyn Fn(&Self)) -> Vec<f64> {
        let meter = Self::default();
        work(&meter);
        meter.readings.take().windows(2).map(|pair| (pair[1] - pair[0]) / WRITES_IN_A_SAMPLE as f64).collect()
    }
}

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

    let heartbeats = |meter: &Meter| {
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
                meter.count();
                lease = serde_json::from_slice(&axum::body::to_bytes(reply.into_body(), usize::MAX).await.unwrap())
                    .unwrap();
            }
        })));
    };
    let spec =
        json!({"serviceAccountName": "runner", "containers": [{"name": "app", "image": "registry.example/app"}]});
    let pods = |meter: &Meter| {
        cluster.create_many("/api/v1/namespaces/default/pods", WRITERS * WRITES_EACH, |_| {
            meter.count();
            json!({"metadata": {"generateName": "pod-"}, "spec": spec})
        });
    };
    // The API server takes up to a second to act on a change of the policy.
    let costs_after = |script: &str| {
        cluster.shell_in(&lab.world.path(""), script).run().ok();
        std::thread::sleep(Duration::from_secs(1));
        [Meter::samples(&heartbeats), Meter::samples(&pods)]
    };
    let compare = |name: &str| {
        // The server would put its webhooks back. No write here goes to one, which the API server finds out by itself.
        server.daemon.signal("STOP");
        let remove = format!("kubectl get {OUR_OBJECTS} --output yaml >ours.yaml; kubectl delete {OUR_OBJECTS}");
        let rounds: Vec<_> =
            (0..ROUNDS).map(|_| [costs_after(&remove), costs_after("kubectl create -f ours.yaml")]).collect();
        server.daemon.signal("CONT");
        let note = |(kind, what): (usize, &str)| {
            // A garbage collection doubles the samples that it falls in, so only the cheaper half count.
            let [without, with] = [0, 1].map(|side| {
                let mut samples: Vec<f64> = rounds.iter().flat_map(|round| round[side][kind].clone()).collect();
                samples.sort_by(f64::total_cmp);
                samples.truncate(samples.len() / 2);
                samples.iter().sum::<f64>() / samples.len() as f64
            });
            format!("{what} {without:.2} ms without and {with:.2} with, {:+.0}%", 100.0 * (with / without - 1.0))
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
