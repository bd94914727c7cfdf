//! `adopt`, `release` and `import` do nothing to the control plane, a live owner or an existing label unasked.

use crate::support::world::named;
use crate::support::*;

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn each_needs_a_flag_before_it_does_harm() {
    let mut world = World::in_own_cluster("127.0.0.1");
    world.rule(0, json!({"kubelet": {"labels": {"pool": "general"}}}));
    let server = world.start();
    let cluster = world.cluster();
    let [control_plane, database, plain] = [(); 3].map(|()| {
        let instance = world.launch(|_| {});
        cluster.register(&instance.dns_name, &instance.provider_id());
        instance.dns_name
    });
    cluster.label(&control_plane, "node-role.kubernetes.io/control-plane", "");
    cluster.label(&database, "pool", "databases");

    let preview = world.nodes("adopt --all --dry-run").ok();
    assert_has!(preview, "add --control-plane");
    assert_has!(preview, "its label pool changes from \"databases\" to \"general\"; if you mean that, add --relabel");
    world.nodes("adopt --all").ok();
    assert_eq!([&control_plane, &database, &plain].map(|name| cluster.record(name).is_some()), [false, false, true]);
    assert_eq!(world.nodes("adopt --all --control-plane --relabel").ok().matches("adopted").count(), 2);

    let before = world.ledger_state();
    for flag in ["--cut-off", "--vacate"] {
        assert_has!(world.nodes(&format!("release {control_plane} {flag}")).exits(1), "add --control-plane");
    }
    assert!(world.ledger_state() == before);
    world.nodes(&format!("release {control_plane} --cut-off --control-plane")).ok();

    let owners = text(&server.join(&named("shared")).send().ok()["clientCertificate"]).to_owned();
    let other = World::standalone();
    for name in ["shared", "theirs"] {
        other.start().join(&with(&named(name), json!({"joinSecret": OTHER_SECRET}))).send().ok();
    }
    other.nodes("revoke shared").ok();
    write(world.path("other.json"), other.nodes("export").ok());
    assert_has!(world.nodes("import other.json").exits(1), "records of shared have nothing in common");
    assert_eq!(cluster.record("theirs"), None);
    assert!(!server.denies("shared", &owners));
    world.nodes("import other.json --live-owners").ok();
    until("the import to count", || server.denies("shared", &owners));
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn an_import_does_not_cut_off_a_node_that_has_no_record() {
    let world = World::in_own_cluster("127.0.0.1");
    world.cluster().register("cp", "");
    world.cluster().label("cp", "node-role.kubernetes.io/control-plane", "");
    let other = World::standalone();
    other.start().join(&named("cp")).send().ok();
    other.nodes("revoke cp").ok();
    write(world.path("other.json"), other.nodes("export").ok());
    assert_has!(world.nodes("import other.json").exits(1), "records of cp have nothing in common");
    assert_eq!(world.cluster().record("cp"), None);
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_revoked_node_that_was_never_adopted_cannot_join_under_another_name() {
    let mut world = World::in_own_cluster("127.0.0.1");
    let server = world.rule(0, json!({"nodeName": "instanceId"})).start();
    let world = server.world;
    let [with_id, without_id] = [(); 2].map(|()| world.launch(|_| {}));
    let short_name = without_id.dns_name.split('.').next().unwrap();
    for (instance, name, provider_id) in
        [(&with_id, "custom", with_id.provider_id()), (&without_id, short_name, String::new())]
    {
        world.cluster().register(name, &provider_id);
        world.nodes(&format!("revoke {name}")).ok();
        until("the revocation", || server.denies(name, &world.ca.pem()));
        assert_has!(server.refuses(server.join_as(instance), "403 revoked")["detail"], format!("release {name}"));
        server.join_as(&world.launch(|_| {})).send().ok();
        world.nodes(&format!("release {name}")).ok();
        server.join_as(instance).send().ok();
    }
}
