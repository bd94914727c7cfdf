//! The benchmarks of memory: a large ledger, and a fleet whose machines keep being replaced.

use std::collections::VecDeque;
use std::process::Stdio;
use std::time::{Duration, Instant};

use aws_lc_rs::digest::{SHA256, digest};

use crate::measure::{self, Row, memory_mib};
use crate::ours::{p256, start, storm};
use crate::support::aws::Instance;
use crate::support::cluster::NODE_JOINS;
use crate::support::fleet::{self, Member};
use crate::support::storm::{Storm, Target};
use crate::support::*;
use crate::{Lab, NODES, full_sized_node};

const RECORDS: usize = 50_000;

/// In each round of the churn, this many machines join, and as many die.
const PER_ROUND: usize = 100;
const ROUND: Duration = Duration::from_secs(10);
const ROUNDS_OF_A_LIFE: usize = 10;

/// A fleet's records, and those of its dead machines. A new server lists them, and its watch is then broken.
pub fn many_records(lab: &Lab) -> Vec<Row> {
    let cluster = lab.world.cluster();
    let changes = p256(lab).1;
    storm(lab, &start(lab, changes.clone()), "The living", &lab.fleet);
    let model = &lab.fleet[0].instance;
    let record = cluster.record(&model.dns_name).unwrap();
    cluster.create_many(NODE_JOINS, RECORDS - NODES, |_| record_of_a_dead_machine(&record, model));

    let server = lab.world.start_from(&with(&lab.world.config, changes).to_string());
    let lists = || server.daemon.log().matches(&format!("\"records\":{RECORDS}")).count();
    let mut resident = Vec::new();
    for round in 0..2 {
        let before = if round == 0 { 0 } else { lists() };
        if round > 0 {
            cluster.stop_api_server();
            cluster.start_api_server();
        }
        within(Duration::from_mins(5), "a whole list", || (lists() > before).then_some(()));
        measure::until_idle();
        resident.push(format!("{:.0}", memory_mib(server.daemon.child.id(), "VmRSS").unwrap()));
    }
    let notes = vec![format!("MiB after each list: {}", resident.join(", "))];
    let peak_mib = memory_mib(server.daemon.child.id(), "VmHWM");
    let mut rows = vec![Row { notes, peak_mib, ..row("node-authorizer, 50,000 records and a broken watch") }];
    rows.extend(["nodes list", "nodes export"].map(|line| command(lab, line, RECORDS)));
    rows
}

fn row(name: &str) -> Row {
    Row { name: name.to_owned(), nodes: RECORDS, joined: RECORDS, is_detail: true, ..Row::default() }
}

/// A copy of the model's record, in which every ID and hash is new, so that it compresses no better than a real one.
fn record_of_a_dead_machine(record: &Value, model: &Instance) -> Value {
    let new = Instance::new();
    let random = |length: usize| hex::encode(digest(&SHA256, &serial().to_be_bytes()))[..length].to_owned();
    let spec = record["spec"].to_string().replace(&model.id, &format!("i-{}", random(17)));
    let mut spec: Value = serde_json::from_str(&spec).unwrap();
    for certificate in spec["certificates"].as_array_mut().unwrap() {
        *certificate = with(certificate, json!({"sha256": random(64), "serial": random(32)}));
    }
    let changes =
        json!({"secretHash": format!("sha256:{}", random(64)), "sourceAddress": new.address, "goneAt": minutes_ago(0)});
    json!({"apiVersion": record["apiVersion"], "kind": "NodeJoin", "metadata": {"name": new.dns_name}, "spec": with(&spec, changes)})
}

/// Runs an admin's command that handles this many items.
pub fn command(lab: &Lab, line: &str, items: usize) -> Row {
    let output = lab.world.path("output");
    let start = Instant::now();
    let mut admin = lab.world.admin_command(line);
    let mut child = admin.stdin(Stdio::null()).stdout(std::fs::File::create(&output).unwrap()).spawn().unwrap();
    let id = child.id();
    let (status, peaks) =
        measure::beside(|| child.wait().unwrap(), Duration::from_millis(2), || memory_mib(id, "VmHWM"));
    assert!(status.success());
    let notes = vec![format!("{} lines", read(&output).lines().count())];
    let peak_mib = peaks.into_iter().flatten().last();
    Row { seconds: start.elapsed().as_secs_f64(), nodes: items, joined: items, peak_mib, notes, ..row(line) }
}

/// Keeps a fleet of 1,000 for `MINUTES` (60 by default), in which ten machines a second join, register and later die.
pub fn churn(lab: &Lab) -> Row {
    let minutes: u64 = std::env::var("MINUTES").map_or(60, |minutes| minutes.parse().unwrap());
    let rule = with(&lab.world.config["rules"][0], json!({"certificateTtl": "2m"}));
    let server = start(lab, with(&p256(lab).1, json!({"rules": [rule], "lifecycle": {"checkInterval": "1m"}})));
    let target = Target::new(&server.url, &lab.world.ca);
    let cluster = lab.world.cluster();
    let start = Instant::now();
    let mut living: VecDeque<Vec<Member>> = VecDeque::new();
    let mut row = Row { name: "node-authorizer, churn".to_owned(), is_detail: true, ..Row::default() };
    let mut samples = Vec::new();
    for round in 1..=minutes * 60 / ROUND.as_secs() {
        let born = fleet::launch(PER_ROUND);
        lab.ec2.add(&born);
        let storm = Storm::new(usize::MAX, Duration::ZERO);
        let outcomes = storm.run(&born, async |it, _| target.join(&it.instance.address, &it.request).await);
        row.nodes += born.len();
        row.joined += outcomes.iter().filter(|(outcome, _)| outcome.is_ok()).count();
        row.retries += storm.retries.lock().unwrap().len();
        let node = |it: &Member| {
            let metadata = json!({"name": it.instance.dns_name});
            with(&full_sized_node(0), json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata}))
        };
        let nodes: String = born.iter().map(|it| node(it).to_string()).collect();
        cluster.kubectl().words("create --validate=false -f -").feed(nodes).ok();
        living.push_back(born);
        if living.len() > ROUNDS_OF_A_LIFE {
            let mut dead = living.pop_front().unwrap();
            dead.iter_mut().for_each(|it| it.instance.state = "terminated".to_owned());
            lab.ec2.add(&dead);
            let names = dead.iter().map(|it| &it.instance.dns_name);
            cluster.kubectl().words("delete nodes --wait=false").args(names).run().ok();
        }
        if round % 30 == 0 {
            let records = cluster.kubectl().words("get nodejoins -o name").run().ok().lines().count();
            // The program's own file is left out, because the kernel can take it back and so hide a leak.
            samples.push(format!("{:.1} ({records})", memory_mib(server.daemon.child.id(), "RssAnon").unwrap()));
            eprintln!("MiB of data (and records): {}", samples.join(", "));
        }
        std::thread::sleep((ROUND * round as u32).saturating_sub(start.elapsed()));
    }
    row.seconds = start.elapsed().as_secs_f64();
    row.peak_mib = memory_mib(server.daemon.child.id(), "VmHWM");
    row.notes.push(format!("MiB of data (and records) every five minutes: {}", samples.join(", ")));
    row
}
