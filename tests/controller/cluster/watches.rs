//! The watches, through an etcd restore and past an object that cannot be read.

use crate::support::cluster::NODE_JOINS;
use crate::support::world::named;
use crate::support::*;

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_running_server_approves_csrs_after_a_real_etcd_restore() {
    let world = World::in_own_cluster("127.0.0.1");
    let server = world.start();
    let cluster = world.cluster();
    cluster.snapshot_etcd();
    // So that the restored etcd stays behind the version that the watches had reached.
    cluster.create_many(
        "/api/v1/namespaces/default/configmaps",
        500,
        |at| json!({"metadata": {"name": format!("c{at}")}}),
    );
    cluster.use_token(&server.token_for("lost"), &pki::node_csr("lost").pem).unwrap();

    cluster.restore_etcd();
    assert_eq!(cluster.record("lost"), None);
    // The controller manager is restarted with the rest of the control plane.
    cluster.controller_manager().signal("KILL");
    let _manager = cluster.start_controller_manager("");
    until("the server to be ready", || server.is_ready());
    cluster.use_token(&server.token_for("later"), &pki::node_csr("later").pem).unwrap();
    server.shows("watch_broken{resource=\"client-csrs\"} 0");
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_record_that_cannot_be_read_blocks_its_own_name_and_no_other() {
    let world = World::in_own_cluster("127.0.0.1");
    let running = world.start();
    let cluster = world.cluster();
    let certificate = |name: &str| text(&running.join(&named(name)).send().ok()["clientCertificate"]).to_owned();
    let [bad, other] = ["bad", "other"].map(certificate);
    world.nodes("revoke bad").ok();
    let set_time = |time: Value| cluster.patch(&format!("{NODE_JOINS}/bad"), &json!({"spec": {"releasedUntil": time}}));
    set_time(json!("9999-12-31T23:59:59Z"));

    let restarted = world.start();
    for server in [&running, &restarted] {
        server.shows("records_unreadable 1");
        server.join(&named(&unique("node"))).send().ok();
        let refusal = server.refuses(server.join(&named("bad")), "503 ledger-unavailable");
        assert_has!(refusal["cause"], "kubectl edit nodejoin bad");
        assert!(server.denies("bad", &bad) && !server.denies("other", &other));
    }
    world.nodes("revoke other").ok();
    assert_has!(world.nodes("show bad").exits(1), "releasedUntil");
    for command in ["list", "export"] {
        let run = world.nodes(command);
        assert_has!(run.stdout, "other");
        assert_has!(run.exits(1), "left out: bad");
    }
    assert_has!(world.admin("doctor --config admin.yaml").stdout, "bad cannot be read");

    set_time(Value::Null);
    running.shows("records_unreadable 0");
    running.refuses(running.join(&named("bad")), "403 revoked");
}
