//! The Node and the record that a dead machine leaves.

use crate::support::aws::Instance;
use crate::support::cluster::NODE_JOINS;
use crate::support::gce::Google;
use crate::support::*;

/// A terminated instance that had joined, and a new one with its name.
fn succession(server: &Server) -> (Instance, Instance) {
    let old = server.world.launch(|_| {});
    server.join_as(&old).send().ok();
    server.world.ec2.set(&old.terminated());
    let new = server.world.launch(|it| it.dns_name = old.dns_name.clone());
    (old, new)
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_spot_vm_that_returns_under_its_name_deletes_the_node_that_is_still_ready_and_not_its_own() {
    let mut world = World::in_shared_cluster();
    let google = Google::serve(&mut world);
    let server = world.start();
    let old = google.create(json!({}));
    let cluster = world.cluster();
    let provider_id = old.join(&server).send().ok()["providerId"].take();
    cluster.register(old.name(), text(&provider_id));

    let new = google.create(json!({"name": old.name()}));
    new.join(&server).send().ok();
    assert_eq!(cluster.node(old.name()), None);
    let own = cluster.register(old.name(), text(&provider_id));
    new.join(&server).send().ok();
    assert_eq!(cluster.node(old.name()), Some(own));
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_setting_makes_the_newcomer_wait_for_the_node_to_go() {
    let mut world = World::in_shared_cluster();
    let server = world.configure(json!({"lifecycle": {"deleteStaleNodes": false}})).start();
    let (old, new) = succession(&server);
    let cluster = server.world.cluster();
    cluster.register(&old.dns_name, &old.provider_id());
    server.join_as(&new).send().problem("409 name-in-use");
    cluster.delete(&format!("/api/v1/nodes/{}", old.dns_name));
    server.join_as(&new).send().ok();
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_dead_workers_record_is_no_way_to_a_control_plane_node_that_has_its_name_now() {
    let world = World::in_shared_cluster();
    let server = world.start();
    let cluster = world.cluster();
    for is_labelled in [false, true] {
        let (old, new) = succession(&server);
        cluster
            .register(&old.dns_name, &if is_labelled { old.provider_id() } else { "aws:///eu-west-1a/i-0c9".into() });
        let labels = if is_labelled { json!({"node-role.kubernetes.io/control-plane": ""}) } else { json!({}) };
        let node = cluster.patch(&format!("/api/v1/nodes/{}", old.dns_name), &json!({"metadata": {"labels": labels}}));
        server.join_as(&new).send().problem("409 name-in-use");
        assert_eq!(cluster.node(&old.dns_name), Some(node));
    }
    // Nor is a release of a name that we never gave out.
    let name = unique("control-plane");
    world.nodes(&format!("release {name} --vacate")).ok();
    cluster.register(&name, "");
    server.join(&world::named(&name)).send().problem("409 name-in-use");
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn deleting_a_node_does_not_reopen_its_machine() {
    let mut world = World::in_shared_cluster();
    world.configure(json!({"lifecycle": {"checkInterval": "1h"}}));
    let instance = world.launch(|_| {});
    let cluster = world.cluster();
    world.start().join_as(&instance).send().ok();
    cluster.register(&instance.dns_name, &instance.provider_id());
    cluster.delete(&format!("/api/v1/nodes/{}", instance.dns_name));
    let server = world.start();
    server.refuses(server.join_with(&instance, json!({"joinSecret": OTHER_SECRET})), "403 already-joined");
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_record_goes_when_its_machine_is_gone_and_nothing_needs_it() {
    let mut world = World::in_own_cluster("127.0.0.1");
    world.configure(json!({"lifecycle": {"checkInterval": "200ms"}}));
    let server = world.start();
    let _other = world.start();
    let cluster = world.cluster();
    let [running, with_certificate, with_node, revoked, spent, also_spent] = [(); 6].map(|()| world.launch(|_| {}));
    let all = [&running, &with_certificate, &with_node, &revoked, &spent, &also_spent];
    let pairs = all.map(|instance| server.pair_for(instance));
    cluster.register(&with_node.dns_name, &with_node.provider_id());
    world.nodes(&format!("revoke {}", revoked.dns_name)).ok();
    for instance in [&running, &with_node, &revoked, &spent, &also_spent] {
        let expired = json!([{"usage": "client", "sha256": "aa", "expiresAt": minutes_ago(1)}]);
        cluster.patch(&format!("{NODE_JOINS}/{}", instance.dns_name), &json!({"spec": {"certificates": expired}}));
    }
    all[1..5].iter().for_each(|instance| world.ec2.set(&instance.terminated()));
    until("a collection", || cluster.record(&spent.dns_name).is_none());
    world.ec2.set(&also_spent.terminated());
    until("a later collection", || cluster.record(&also_spent.dns_name).is_none());

    assert_eq!(world.records().len(), 4);
    assert!(server.denies(&with_certificate.dns_name, &pairs[1]));
    cluster.delete(&format!("/api/v1/nodes/{}", with_node.dns_name));
    until("the record to follow its Node", || cluster.record(&with_node.dns_name).is_none());
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn replicas_with_different_rules_never_give_a_successor_two_names() {
    let world = World::in_shared_cluster();
    let by_id = world.start_from(
        &with(&world.config, json!({"rules": with(&world.config["rules"][0], json!({"nodeName": "instanceId"}))}))
            .to_string(),
    );
    let replicas = [world.start(), by_id];
    until("both replicas", || replicas[1].is_ready());
    for _ in 0..6 {
        let (old, new) = succession(&replicas[0]);
        // Already known to be gone, so that the takeover is as quick as its rival.
        world.cluster().patch(&format!("{NODE_JOINS}/{}", old.dns_name), &json!({"spec": {"goneAt": minutes_ago(0)}}));
        let names =
            at_once(replicas.each_ref().map(|server| server.join_as(&new)), |call| call.send().ok()["nodeName"].take());
        assert_eq!(names[0], names[1]);
        assert_eq!(world.records().iter().filter(|record| record["spec"]["machine"] == new.machine()).count(), 1);
    }
}
