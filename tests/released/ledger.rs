//! The records that a release stored: in a ledger file, in a cluster, and in an export.
//!
//! A server removes tokens and records once they expire, so fields are compared only while no server is running.

use super::*;
use crate::support::aws::Instance;
use crate::support::cluster::NODE_JOINS;
use crate::support::pki::{CLIENT, spec};
use crate::support::process::{command, free_port};
use crate::support::world::named;

/// The first secret of `cut-off.internal`, which the admin then declared stolen.
pub const VOIDED_SECRET: &str = "a-join-secret-that-was-stolen";
pub const DECISION_LOGS: &str = "/apis/nodeauthorizer.dev/v1/decisionlogs";

#[test]
fn the_file_keeps_every_field_through_a_read_and_a_write() {
    for release in releases() {
        check_fields(&world_with_file(&release), &release.join("export.json"));
    }
}

#[test]
fn the_file_admits_owners_and_nobody_else() {
    for release in releases() {
        check_access(&world_with_file(&release), &release.join("export.json"));
    }
}

#[test]
fn an_export_imports_whole() {
    for fixture in releases().iter().flat_map(|release| ["export.json", "nodejoins.json"].map(|it| release.join(it))) {
        let world = World::standalone();
        write(world.path("saved.json"), read(&fixture));
        world.nodes("import saved.json").ok();
        // These belong to the cluster that the record came from, so an import leaves them behind.
        let local = json!({"spec": {"token": null, "replacedTokens": null, "ownedSinceGeneration": null}});
        let expected: Vec<_> = saved_items(&fixture).iter().map(|record| with(record, local.clone())).collect();
        assert_kept(&fixture, &record_facts(&expected), &record_facts(&export(&world)));
    }
}

pub fn world_with_file(release: &Path) -> World {
    let world = World::standalone();
    std::fs::copy(release.join("ledger.redb.gz"), world.path("ledger.redb.gz")).unwrap();
    command("gzip").arg("-d").arg(world.path("ledger.redb.gz")).run().ok();
    world
}

pub fn world_with_objects(release: &Path) -> World {
    let world = World::in_own_cluster("127.0.0.1");
    for record in saved_items(&release.join("nodejoins.json")) {
        world.cluster().create(NODE_JOINS, &with(&record, json!({"metadata": {"resourceVersion": null}})));
    }
    world
}

pub fn saved_items(fixture: &Path) -> Vec<Value> {
    items(&read_json(fixture)["items"]).to_vec()
}

fn export(world: &World) -> Vec<Value> {
    items(&serde_json::from_str::<Value>(&world.nodes("export").ok()).unwrap()["items"]).to_vec()
}

fn name_of(record: &Value) -> &str {
    text(&record["metadata"]["name"])
}

/// Metadata is the store's own, and changes with each write.
fn record_facts(records: &[Value]) -> Facts {
    let facts = |record| fields(name_of(record), &with(record, json!({"metadata": null})), Lists::MayGrow);
    records.iter().flat_map(facts).collect()
}

fn check_fields(world: &World, fixture: &Path) {
    let mut records = saved_items(fixture);
    assert_kept(fixture, &record_facts(&records), &record_facts(&export(world)));

    // Importing one more voided secret rewrites each record, and replaces none of its fields.
    for record in &mut records {
        let voided = [items(&record["spec"]["voidedSecrets"]), &[json!(format!("sha256:{:064}", 0))]].concat();
        record["spec"]["voidedSecrets"] = voided.into();
    }
    write(world.path("changed.json"), json!({"apiVersion": "v1", "kind": "List", "items": records}).to_string());
    world.nodes("import changed.json").ok();
    assert_kept(fixture, &record_facts(&records), &record_facts(&export(world)));
}

/// Tries each record in the way that its name calls for. `tests/record.rs` gives the names.
fn check_access(world: &World, fixture: &Path) {
    let records = saved_items(fixture);
    let owners: Vec<_> = records.iter().filter_map(|record| Some((record, launch_owner(world, record)?))).collect();
    let server = world.start();
    for (record, owner) in owners {
        let name = name_of(record);
        let join = |secret: &str| server.join_with(&owner, json!({"joinSecret": secret})).send();
        let newcomer = || server.join_as(&world.launch(|it| it.dns_name = name.to_owned())).send();
        eprintln!("Trying {name}, from {}.", fixture.display());
        for certificate in items(&record["spec"]["cutOff"]) {
            assert!(is_denied(&server, name, certificate));
        }
        match name {
            "revoked.internal" => {
                assert!(is_denied(&server, name, &record["spec"]["certificates"][0]));
                join(SECRET).problem("403 revoked");
                newcomer().problem("403 revoked");
                continue;
            }
            "gone.internal" => {
                assert_eq!(newcomer().ok()["nodeName"], name);
                continue;
            }
            "released.internal" => {
                let until: Timestamp = text(&record["spec"]["releasedUntil"]).parse().unwrap();
                join(if minutes_ago(-10) < until { OTHER_SECRET } else { SECRET }).ok();
                continue;
            }
            "cut-off.internal" => {
                join(VOIDED_SECRET).problem("403 secret-voided");
            }
            "adopted.internal" => {
                join(SECRET).problem("403 already-joined");
                let pair = world.ca.issue(spec(&format!("/O=system:nodes/CN=system:node:{name}"), CLIENT));
                server.call("/v1/bind").json(&json!({"joinSecret": SECRET})).identity(&pair).send().ok();
            }
            // The first has a secret of its own, and nodeup has none. Other tests let these owners in.
            _ if name == "node-join.internal" || record["spec"]["rule"] == nodeup::KOPS_RULE => {
                join(SECRET).problem("403 already-joined");
                newcomer().problem("409 name-in-use");
                continue;
            }
            _ => {}
        }
        join(OTHER_SECRET).problem("403 already-joined");
        newcomer().problem("409 name-in-use");
        assert_eq!(join(SECRET).ok()["nodeName"], name);
    }
    let request = named("no-cloud");
    server.join(&with(&request, json!({"joinSecret": OTHER_SECRET}))).send().problem("403 already-joined");
    server.join(&request).send().ok();
}

/// Tells EC2 about the record's owner, if that is an instance.
pub fn launch_owner(world: &World, record: &Value) -> Option<Instance> {
    let spec = &record["spec"];
    let (_, id) = text(&spec["machine"]).strip_prefix("aws:")?.rsplit_once(':')?;
    Some(world.launch(|it| {
        it.id = id.to_owned();
        it.dns_name = name_of(record).to_owned();
        it.launched_at = text(&spec["startedAt"]).parse().unwrap();
        if spec["goneAt"].is_string() {
            *it = it.terminated();
        }
    }))
}

/// Whether the webhook denies a certificate that is known only by its entry in a record.
fn is_denied(server: &Server, node: &str, entry: &Value) -> bool {
    let extra =
        json!({"authentication.kubernetes.io/credential-id": [format!("X509SHA256={}", text(&entry["sha256"]))]});
    let review = json!({"spec": {"user": format!("system:node:{node}"), "extra": extra}});
    server.call("/v1/webhook/authorize").json(&review).send().ok()["status"]["denied"] == true
}

mod cluster {
    use super::*;

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn the_objects_keep_every_field_and_admit_owners_and_nobody_else() {
        for release in releases() {
            let world = world_with_objects(&release);
            check_fields(&world, &release.join("nodejoins.json"));
            check_access(&world, &release.join("nodejoins.json"));
        }
    }

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn why_reads_a_decision_log_and_its_replica_carries_it_on_whole() {
        for fixture in releases().iter().map(|release| release.join("decisionlog.json")) {
            let saved = read_json(&fixture)["spec"].take();
            let mut world = World::in_own_cluster("127.0.0.1");
            // A log is named after its replica's host and port, so a first run shows which name to use.
            world.configure(json!({"listen": format!("127.0.0.1:{}", free_port())}));
            let cluster = world.cluster();
            let log = || items(&cluster.get(DECISION_LOGS)?["items"]).first().cloned();
            let server = world.start();
            let path = format!("{DECISION_LOGS}/{}", name_of(&eventually("a log", log)));
            drop(server);
            cluster.patch(&path, &json!({"spec": saved}));

            let refusal = items(&saved["decisions"]).iter().find(|it| it["reason"] == "no-rule-matched").unwrap();
            let answer = world.admin(&format!("why {}", text(&refusal["requestIds"][0]))).ok();
            assert_has!(answer, "no-rule-matched");
            assert_has!(answer, text(&refusal["caller"]));

            let _server = world.start();
            let written = eventually("a write", || log().filter(|log| log["spec"]["updatedAt"] != saved["updatedAt"]));
            let decisions = |spec: &Value| fields("decisions", &spec["decisions"], Lists::MayGrow);
            assert_kept(&fixture, &decisions(&saved), &decisions(&written["spec"]));
            let keys = |spec: &Value| spec.as_object().unwrap().keys().cloned().collect();
            assert_kept(&fixture, &keys(&saved), &keys(&written["spec"]));
        }
    }
}
