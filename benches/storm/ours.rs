//! The benchmarks of this server, one for each way in which it issues credentials.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::SigningKey;

use crate::measure::{self, Row};
use crate::support::busy_ec2::BusyEc2;
use crate::support::cluster::{Cluster, NODE_JOINS};
use crate::support::double::{Double, RUNTIME};
use crate::support::fleet::{self, Member};
use crate::support::pki::{CA, Pair, spec};
use crate::support::storm::{AttemptError, Target};
use crate::support::*;
use crate::{Lab, NODES, peers, run_as_in_the_image};

/// Starts a server on an empty ledger, under the rights that the chart gives for this config.
pub fn start<'a>(lab: &'a Lab, changes: Value) -> Server<'a> {
    let config = with(&lab.world.config, changes);
    grant_rights(lab, &config);
    start_with_present_rights(lab, &config)
}

pub fn grant_rights(lab: &Lab, config: &Value) {
    let world = &lab.world;
    write(
        world.path("values.json"),
        json!({"config": with(config, json!({"listen": null, "metricsListen": null}))}).to_string(),
    );
    let helm = "helm upgrade --install node-authorizer charts/node-authorizer --namespace kube-system --values";
    world.cluster().shell(&format!("{helm} {}", world.path("values.json").display())).ok();
    world.cluster().sign_in_as_server();
}

pub fn start_with_present_rights<'a>(lab: &'a Lab, config: &Value) -> Server<'a> {
    lab.clear_ledger();
    let server = lab.world.start_from(&config.to_string());
    until("the Nodes to be counted", || server.gauge("nodes_without_record") >= NODES as i64);
    for layer in ["policy", "admission-webhooks"] {
        server.shows(&format!("api_servers{{layer=\"{layer}\",state=\"enforced\"}} 1"));
    }
    measure::until_idle();
    server
}

/// A storm in which every node sends its request as `node-join` does.
pub fn storm(lab: &Lab, server: &Server, name: &str, fleet: &[Member]) -> Row {
    let target = Target::new(&server.url, &lab.world.ca);
    storm_of(lab, server, name, fleet, async |it, _| target.join(&it.instance.address, &it.request).await)
}

/// A storm in which every node makes this attempt. The row's notes have what it cost the webhook and the other services.
pub fn storm_of(
    lab: &Lab,
    server: &Server,
    name: &str,
    fleet: &[Member],
    attempt: impl AsyncFn(&Member, usize) -> Result<Value, AttemptError>,
) -> Row {
    let target = Target::new(&server.url, &lab.world.ca);
    let cluster = lab.world.cluster();
    let ec2_calls = lab.ec2.state().calls;
    let api_calls = measure::api_calls(cluster);
    let (mut row, webhook) = measure::with_webhook(&target, &fleet[0].instance.dns_name, || {
        measure::storm(name, fleet, usize::MAX, Some(&server.daemon), attempt)
    });
    row.notes.extend([webhook, format!("{} EC2 calls", lab.ec2.state().calls - ec2_calls)]);
    row.notes.extend(calls_since(cluster, &api_calls));
    row
}

fn calls_since(cluster: &Cluster, before: &BTreeMap<String, i64>) -> Vec<String> {
    let new =
        measure::api_calls(cluster).into_iter().map(|(call, count)| (count - before.get(&call).unwrap_or(&0), call));
    new.filter(|(count, _)| *count > 0).map(|(count, call)| format!("{count} {call}")).collect()
}

/// A P-256 CA, and the settings that make it the signer.
pub fn p256(lab: &Lab) -> (Pair, Value) {
    let ca = Pair::root(&lab.world.path(""), spec("/CN=nodes", CA));
    let changes =
        json!({"cluster": {"caFile": ca.cert}, "signer": {"local": {"certFile": ca.cert, "keyFile": ca.key}}});
    (ca, changes)
}

/// Alternates a storm of joins with only its calls to the API server, three times by default, and returns both medians.
pub fn beside_the_ceiling(lab: &mut Lab) -> Vec<Row> {
    let mut ours = Vec::new();
    let mut ceilings = Vec::new();
    let cluster = lab.world.cluster();
    for _ in 0..std::env::var("ROUNDS").map_or(3, |rounds| rounds.parse().unwrap()) {
        ours.push(storm(lab, &start(lab, p256(lab).1), "node-authorizer, the join alone", &lab.fleet));
        let record = cluster.record(&lab.fleet[0].instance.dns_name).unwrap();
        let record = with(&record, json!({"metadata": null}));
        lab.clear_ledger();
        let before = measure::cpu_by_program();
        let took = read_and_write(cluster, &record);
        let name = "The ceiling: one read and one write".to_owned();
        let notes = vec![measure::cpu_since(&before, NODES)];
        ceilings.push(Row { name, notes, nodes: NODES, joined: NODES, seconds: took.as_secs_f64(), ..Row::default() });
    }
    let median = |mut rows: Vec<Row>| {
        rows.sort_by(|a, b| a.rate().total_cmp(&b.rate()));
        let all: Vec<_> = rows.iter().map(|row| format!("{:.0}", row.rate())).collect();
        let mut row = rows.swap_remove(rows.len() / 2);
        row.notes.insert(0, format!("runs of {} a second", all.join(", ")));
        row
    };
    vec![median(ceilings), median(ours)]
}

/// Makes each join's two calls as the server's account, over as many connections as the server has.
fn read_and_write(cluster: &Cluster, record: &Value) -> Duration {
    let kubeconfig: Value = serde_json::from_str(&read(cluster.server_kubeconfig())).unwrap();
    let token = text(&kubeconfig["users"][0]["user"]["token"]);
    let target = Target::new(&cluster.url, &cluster.ca);
    let start = Instant::now();
    RUNTIME.block_on(futures::future::join_all((0..32).map(async |writer| {
        let mut connection = target.connect("127.0.0.1").await.unwrap();
        for name in (writer..NODES).step_by(32).map(|index| format!("bare-{index}")) {
            let read = connection.post(&format!("/api/v1/nodes/{name}"), token, &"").await;
            assert!(matches!(read, Err(AttemptError::Final(why)) if why == "NotFound"));
            connection.post(NODE_JOINS, token, &with(record, json!({"metadata": {"name": name}}))).await.unwrap();
        }
    })));
    start.elapsed()
}

pub fn with_kms(lab: &mut Lab) -> Row {
    let (ca, changes) = p256(lab);
    let key = rcgen::KeyPair::from_pem(&read(&ca.key)).unwrap();
    let kms = Double::start("127.0.0.1", move |_, body| {
        let request: Value = serde_json::from_str(&body).unwrap();
        std::thread::sleep(Duration::from_millis(10));
        let signature = key.sign(&BASE64_STANDARD.decode(text(&request["Message"])).unwrap()).unwrap();
        (200, json!({"Signature": BASE64_STANDARD.encode(signature)}).to_string())
    });
    lab.world.environment.push(("AWS_ENDPOINT_URL_KMS", kms.url.clone()));
    let signer =
        json!({"awsKms": {"certFile": ca.cert, "keyId": "arn:aws:kms:eu-west-1:011122223333:key/1"}, "local": null});
    let server = start(lab, json!({"cluster": changes["cluster"], "signer": signer}));
    Row { is_detail: true, ..storm(lab, &server, "node-authorizer, KMS at 10 ms", &lab.fleet) }
}

pub fn with_the_clusters_signer(lab: &Lab) -> Row {
    let _manager = peers::controller_manager(lab, peers::RAISED_QPS);
    let server = start(lab, json!({"signer": {"local": null, "kubernetes": {}}}));
    Row { is_detail: true, ..storm(lab, &server, "node-authorizer, signer kubernetes, raised QPS", &lab.fleet[..1000]) }
}

pub fn embedded(nodes: usize) -> Row {
    let mut world = World::standalone();
    let fleet = fleet::launch(nodes);
    let _ec2 = BusyEc2::serve(&mut world, &fleet);
    world.configure(json!({"webhook": {"allowFrom": "127.0.0.1/32"}}));
    run_as_in_the_image(&mut world);
    let server = world.start();
    let target = Target::new(&server.url, &world.ca);
    measure::until_idle();
    let row = measure::storm("node-authorizer, embedded ledger", &fleet, 2000, Some(&server.daemon), async |it, _| {
        target.join(&it.instance.address, &it.request).await
    });
    let size = std::fs::metadata(world.path("ledger.redb")).unwrap().len() >> 20;
    Row { is_detail: true, notes: vec![format!("a file of {size} MiB")], ..row }
}
