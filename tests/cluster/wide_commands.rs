//! `adopt`, `release` and `import` do nothing to the control plane, a live owner or an existing label unasked.

use crate::support::world::named;
use crate::support::*;

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn each_needs_a_flag_before_it_does_harm() {
    let mut world = World::in_own_cluster("127.0.0.1");
    world.rule(0, json!({"kubelet": {"labels": {"pool": "general"}}}));
    let (server, cluster) = (world.start(), world.cluster());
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
