//! Thousands of nodes at once, against this server and its peers. `docs/concepts/performance.md` has the method.
#![allow(clippy::expect_used, clippy::indexing_slicing, clippy::panic, clippy::string_slice, clippy::unwrap_used)]

#[allow(dead_code, unused_macros, unused_imports)]
#[macro_use]
#[path = "../../tests/support/mod.rs"]
mod support;

mod adoption;
mod clients;
mod default_path;
mod enforcement;
mod identities;
mod kubelet;
mod measure;
mod memory;
mod ours;
mod peers;
mod racks;
mod report;
mod tpm;

use std::path::Path;

use self::measure::Row;
use self::peers::Storage;
use self::support::busy_ec2::{BusyEc2, Mood};
use self::support::fleet::{self, Member};
use self::support::*;

const NODES: usize = 5000;

type Part = fn(&mut Lab) -> Vec<Row>;

pub struct Lab {
    world: World,
    ec2: BusyEc2,
    fleet: Vec<Member>,
}

fn main() {
    let wanted: Vec<String> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    // The churn takes an hour, so it runs only when it is named.
    let wants = |part: &str| (wanted.is_empty() && part != "churn") || wanted.iter().any(|word| word == part);
    eprintln!("Preparing {NODES} nodes, and a cluster that has as many Node objects");
    let mut lab = Lab::new();
    let mut rows = Vec::new();
    let parts: &[(&str, Part)] = &[
        ("default", |lab| default_path::beside_the_stock_path(lab)),
        ("token", |lab| default_path::by_token(lab)),
        ("join", ours::beside_the_ceiling),
        ("vault", |lab| vec![peers::vault(lab, Storage::Memory, Mood::Instant, NODES)]),
        ("vault-durable", |lab| vec![peers::vault(lab, Storage::Raft, Mood::Instant, NODES)]),
        ("vault-throttled", |lab| vec![peers::vault(lab, Storage::Memory, Mood::Real, 1000)]),
        ("stock", |lab| vec![peers::stock(lab, peers::RAISED_QPS, 2000)]),
        ("downloads", |lab| vec![default_path::slow_downloads(lab)]),
        ("kms", |lab| vec![ours::with_kms(lab)]),
        ("lone", |lab| clients::lone_joins(lab)),
        ("slow", |lab| vec![clients::slow(lab, None), clients::slow(lab, Some("127.65.0.1"))]),
        ("flood", |lab| vec![clients::under_a_flood(lab)]),
        ("tpm", |lab| vec![identities::tpm(lab)]),
        ("azure", |lab| vec![identities::azure(lab)]),
        ("nodeup", |lab| vec![identities::nodeup(lab)]),
        ("kubernetes", |lab| vec![ours::with_the_clusters_signer(lab)]),
        ("adoption", |lab| vec![adoption::first_pass(lab)]),
        ("racks", |lab| racks::storms(lab)),
        ("enroll", |lab| racks::enrolment(lab)),
        ("history", |lab| racks::history(lab)),
        // etcd is busy for minutes after each of these two, so they follow the parts that measure a rate in the cluster.
        ("enforcement", |lab| enforcement::overhead(lab)),
        ("records", |lab| memory::many_records(lab)),
        ("churn", |lab| vec![memory::churn(lab)]),
        ("embedded", |_| vec![ours::embedded(NODES)]),
    ];
    let start = std::time::Instant::now();
    for (name, part) in parts.iter().filter(|(name, _)| wants(name)) {
        eprintln!("At {} s: {name}", start.elapsed().as_secs());
        rows.extend(part(&mut lab).into_iter().inspect(|row| eprintln!("{}", report::line(row))));
    }
    println!("{}", report::table(&rows));
    let chart = format!("{}/performance.svg", env!("CARGO_TARGET_TMPDIR"));
    write(&chart, report::chart(&rows));
    eprintln!("The chart is {chart}");
    assert!(rows.iter().all(|row| row.joined == row.nodes), "some nodes did not finish");
}

impl Lab {
    fn new() -> Self {
        let mut world = World::in_own_cluster("127.0.0.1");
        let fleet = fleet::launch(NODES);
        let ec2 = BusyEc2::serve(&mut world, &fleet);
        let conditions = json!({"account": aws::ACCOUNT, "vpc": "vpc-0abc", "instanceProfile": "nodes.prod"});
        world.only("aws", json!({"certificates": "aws"}), conditions).configure(json!({
            "authorizers": {"alwaysallow": null}, "webhook": {"allowFrom": "127.0.0.1/32"},
            // Give a label, so that the server also has to watch every Node.
            "kubelet": {"labels": {"node-role.kubernetes.io/worker": ""}},
        }));
        run_as_in_the_image(&mut world);
        // A whole run takes longer than the default window.
        world.rule(0, json!({"joinWindow": "2h"}));
        world.cluster().remove_manual_rbac();
        world.cluster().create_many("/api/v1/nodes", NODES, full_sized_node);
        // A part that needs a controller manager starts its own, so that it inherits no backlog.
        world.cluster().controller_manager().signal("STOP");
        Self { world, ec2, fleet }
    }

    /// Deletes the records, and whatever else the fleet has made.
    fn clear_ledger(&self) {
        let prefixes =
            ["nodeauthorizer.dev/node", "secrets/kube-system/bootstrap", "certificatesigningrequests", "minions/ip-"];
        prefixes.into_iter().for_each(|prefix| self.delete_from_etcd(prefix));
        measure::until_idle();
    }

    /// This is far quicker than through the API server.
    fn delete_from_etcd(&self, prefix: &str) {
        let cluster = self.world.cluster();
        cluster.shell(&format!("etcdctl --endpoints {} del --prefix /registry/{prefix}", cluster.etcd_url())).ok();
    }
}

/// Has the world run the program that `benches/run` has built, with the image's environment.
fn run_as_in_the_image(world: &mut World) {
    world.program = Path::new(&std::env::var("STATIC_PROGRAMS").expect("use benches/run")).join("node-authorizer");
    world.environment.push(("MALLOC_ARENA_MAX", "1".to_owned()));
}

/// A Node of about 12 KiB, which is its size once a kubelet has listed its images.
fn full_sized_node(index: usize) -> Value {
    let map = |count: usize| -> Value {
        (0..count).map(|n| (format!("example.com/key-{n}"), format!("value-{n}"))).collect()
    };
    let image = |n: usize| json!({"names": [format!("registry.example/team/image-{n}@sha256:{n:064}"), format!("registry.example/team/image-{n}:v1.2.3")], "sizeBytes": 123_456_789});
    let conditions = ["MemoryPressure", "DiskPressure", "PIDPressure", "Ready"]
        .map(|kind| json!({"type": kind, "status": "True", "reason": "Kubelet", "message": "kubelet is posting its status", "lastHeartbeatTime": minutes_ago(0)}));
    json!({
        "metadata": {"name": format!("running-{index}"), "labels": map(20), "annotations": map(8)},
        "status": {"images": (0..50).map(image).collect::<Vec<_>>(), "conditions": conditions, "capacity": {"cpu": "8", "memory": "32Gi", "pods": "58"}},
    })
}
