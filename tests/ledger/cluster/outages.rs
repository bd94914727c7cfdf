//! An API server that is down, or not set up, is a retry.

use crate::support::faulty_api::{Fault, FaultyApi};
use crate::support::world::named;
use crate::support::*;

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn waits_for_the_api_server_and_for_the_resource_definition() {
    let world = World::in_own_cluster("127.0.0.1");
    let cluster = world.cluster();
    let running = world.start();
    running.join(&named("a")).send().ok();

    cluster.stop_api_server();
    let started_during = world.start_from(&world.config.to_string());
    for server in [&running, &started_during] {
        for request in [named("a"), named("b"), with(&named("a"), json!({"joinSecret": OTHER_SECRET}))] {
            server.join(&request).send().problem("503 ledger-unavailable");
        }
        until("the server to be unready", || !server.is_ready());
        assert_eq!(server.call("/healthz").send().status, 200);
    }

    cluster.start_api_server();
    for server in [&running, &started_during] {
        until("the server to be ready", || server.is_ready());
        server.refuses(server.join(&with(&named("a"), json!({"joinSecret": OTHER_SECRET}))), "403 already-joined");
    }
    let token = running.token_for("b");
    cluster.use_token(&token, &pki::node_csr("b").pem).unwrap();

    cluster.kubectl().words("delete crd nodejoins.nodeauthorizer.dev").run().ok();
    until("the log to name the fix", || running.daemon.log().contains("kubectl apply -f charts/node-authorizer/crds/"));
    running.join(&named("c")).send().problem("503 ledger-unavailable");
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn is_not_ready_while_etcd_is_frozen() {
    let world = World::in_own_cluster("127.0.0.1");
    let server = world.start();
    world.cluster().signal_etcd("STOP");
    until("the log to name etcd", || server.daemon.log().contains("check etcd"));
    assert!(!server.is_ready());
    server.shows("ledger_ready 0");
    world.cluster().signal_etcd("CONT");
    until("the server to be ready", || server.is_ready());
    server.join(&named("a")).send().ok();
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn while_the_watch_is_behind_first_joins_write_one_record_at_a_time() {
    let mut world = World::in_shared_cluster();
    let api = FaultyApi::serve(&mut world);
    let server = world.start();
    let known = unique("known");
    server.join(&named(&known)).send().ok();
    api.fault.send_replace(Fault::HoldsRecords);
    server.join(&named(&unique("first"))).send().problem("503 ledger-unavailable");

    api.calls.lock().unwrap().clear();
    at_once(0..6, |_| server.join(&named(&unique("new"))).send().problem("503 ledger-unavailable"));
    let creates =
        api.calls.lock().unwrap().iter().filter(|it| it.starts_with("POST") && it.ends_with("nodejoins")).count();
    assert_eq!(creates, 1);
    server.join(&named(&known)).send().ok();

    api.fault.send_replace(Fault::None);
    let late = named(&unique("late"));
    until("a first join", || server.join(&late).send().status == 200);
    at_once(0..6, |_| server.join(&named(&unique("new"))).send().ok());
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_token_is_refused_after_a_revocation_that_the_watch_of_records_has_not_delivered() {
    let mut world = World::in_own_cluster("127.0.0.1");
    let api = FaultyApi::serve(&mut world);
    let server = world.configure(json!({"webhook": {"admission": false}})).start();
    let token = server.token_for("a");
    api.fault.send_replace(Fault::HoldsRecords);
    world.cluster().patch(
        &format!("{}/a", cluster::NODE_JOINS),
        &json!({"spec": {"revoked": {"at": minutes_ago(0), "by": "admin"}}}),
    );
    assert_eq!(world.cluster().use_token(&token, &pki::node_csr("a").pem).unwrap_err(), "TokenReplaced");
    assert!(api.calls.lock().unwrap().iter().any(|call| call.starts_with("PUT") && call.ends_with("nodejoins/a")));
}
