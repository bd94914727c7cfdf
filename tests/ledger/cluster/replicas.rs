//! Two servers, one ledger.

use crate::support::cluster::NODE_JOINS;
use crate::support::relay::Relay;
use crate::support::*;

fn start_with<'a>(world: &'a World, changes: Value, rule: Value) -> Server<'a> {
    let server = world.start_from(
        &with(&with(&world.config, changes), json!({"rules": with(&world.config["rules"][0], rule)})).to_string(),
    );
    until("the server to be ready", || server.is_ready());
    server
}

/// A replica whose watches deliver nothing until the relay thaws.
fn lagging<'a>(world: &'a World, rule: Value) -> (Server<'a>, Relay) {
    let relay = Relay::start(&world.cluster().url);
    let kubeconfig = read(world.cluster().server_kubeconfig()).replace(&world.cluster().url, &relay.url);
    write(world.path("relayed.conf"), kubeconfig);
    let server = start_with(world, json!({"kubernetes": {"kubeconfig": "relayed.conf"}}), rule);
    // Only a watch that is open can be frozen. It is open once a change has come through it.
    let probe = world.launch(|_| {});
    let reply = server.join_as(&probe).send().ok();
    let name = text(&reply["nodeName"]);
    world.nodes(&format!("release {name} --cut-off")).ok();
    until("the watch to be open", || server.denies(name, text(&reply["clientCertificate"])));
    relay.freeze(true);
    (server, relay)
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_lost_reply_is_made_good_by_the_other_replica() {
    let world = World::in_shared_cluster();
    let first = world.start();
    let second = world.start();
    for credential in ["certificate", "token"] {
        let instance = world.launch(|_| {});
        first.join_with(&instance, json!({"credential": credential})).send().ok();
        assert_eq!(
            second.join_with(&instance, json!({"credential": credential})).send().ok()["nodeName"],
            instance.dns_name
        );
    }
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn replicas_with_different_rules_never_give_one_machine_two_names() {
    let world = World::in_shared_cluster();
    let replicas = [world.start(), start_with(&world, json!({}), json!({"nodeName": "instanceId"}))];
    for _ in 0..10 {
        let instance = world.launch(|_| {});
        let names = at_once(replicas.each_ref().map(|server| server.join_as(&instance)), |call| {
            call.send().ok()["nodeName"].take()
        });
        assert_eq!(names[0], names[1]);
    }
    assert_eq!(world.records().len(), 10);
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_replica_that_has_not_seen_the_first_name_withdraws_its_second() {
    // In the shared cluster, another test's server could remove the duplicate first.
    let world = World::in_own_cluster("127.0.0.1");
    let (late, relay) = lagging(&world, json!({"nodeName": "instanceId"}));
    let instance = world.launch(|_| {});
    world.start().join_as(&instance).send().ok();

    let copied = late.join_with(&instance, json!({"joinSecret": OTHER_SECRET}));
    let reply = std::thread::spawn(|| copied.send());
    until("the second record", || world.cluster().record(&instance.id).is_some());
    relay.freeze(false);
    reply.join().unwrap().problem("403 already-joined");
    assert_eq!(world.cluster().record(&instance.id), None);
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_second_name_that_a_dead_replica_left_is_never_used() {
    let world = World::in_shared_cluster();
    let server = world.start();
    let instance = world.launch(|_| {});
    server.join_as(&instance).send().ok();
    let first = world.cluster().record(&instance.dns_name).unwrap();
    let orphan = unique("a-second-name");
    world
        .cluster()
        .create(NODE_JOINS, &with(&with(&first, json!({"metadata": null})), json!({"metadata": {"name": orphan}})));

    // This gives the first record the later resource version.
    world.cluster().patch(&format!("{NODE_JOINS}/{}", instance.dns_name), &json!({"metadata": {"labels": {"a": "b"}}}));

    until("the reconciler to withdraw it", || world.cluster().record(&orphan).is_none());
    assert_eq!(server.join_as(&instance).send().ok()["nodeName"], instance.dns_name);
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn reading_a_duplicate_record_changes_nothing() {
    // Any running server would remove the duplicate, so no other test may share this cluster.
    let world = World::in_own_cluster("127.0.0.1");
    let instance = world.launch(|_| {});
    world.start().join_as(&instance).send().ok();
    let copy = with(&world.cluster().record(&instance.dns_name).unwrap(), json!({"metadata": null}));
    world.cluster().create(NODE_JOINS, &with(&copy, json!({"metadata": {"name": "second"}})));
    let before = world.records();
    write(world.path("export.json"), world.nodes("export").ok());

    let cause = format!("its machine is already registered as {}", instance.dns_name);
    let shown = world.nodes("show second");
    assert_has!(shown.stdout, instance.machine());
    assert_has!(shown.exits(0), cause);
    assert_has!(world.admin("explain second --config admin.yaml").exits(1), cause);
    assert_has!(world.nodes("revoke second --dry-run").exits(1), cause);
    assert_has!(world.nodes("confirm-gone second --dry-run").exits(1), cause);
    world.nodes("import export.json --dry-run").exits(1);
    // A write would settle the duplicate, and so give its machine two names for good.
    assert_has!(world.nodes("release second").exits(1), cause);
    assert_eq!(world.records(), before);

    let _server = world.start();
    until("the server to remove it", || world.cluster().record("second").is_none());
    assert!(world.cluster().record(&instance.dns_name).is_some());
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_stale_cache_gives_no_denial() {
    let world = World::in_shared_cluster();
    let current = world.start();
    let instance = world.launch(|_| {});
    current.join_with(&instance, json!({"joinSecret": OTHER_SECRET})).send().ok();
    let (late, _relay) = lagging(&world, json!({}));

    // The admin clears a lost secret, and the machine joins with a new one. The lagging replica still has the old.
    world.cluster().delete(&format!("{NODE_JOINS}/{}", instance.dns_name));
    current.join_as(&instance).send().ok();
    current.join_as(&instance).send().ok();
    late.join_as(&instance).send().ok();
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_replica_whose_watch_is_stuck_leaves_no_record_and_closes_no_window() {
    let world = World::in_shared_cluster();
    let (late, _relay) = lagging(&world, json!({"nodeName": "instanceId"}));
    let newcomer = world.launch(|_| {});
    late.refuses(late.join_as(&newcomer), "503 ledger-unavailable");

    let current = world.start();
    let joined = world.launch(|_| {});
    current.join_as(&joined).send().ok();
    current.join_as(&joined).send().ok();
    let aged = aws::Instance { launched_at: minutes_ago(600), ..joined };
    world.ec2.set(&aged);
    assert_eq!(late.join_as(&aged).send().ok()["nodeName"], aged.dns_name);
}
