//! `node-join` at a hostile boot, and from a timer.

use std::net::TcpListener;

use crate::support::aws::Imds;
use crate::support::pki::{CLIENT, Spec, spec};
use crate::support::process::{Daemon, free_port};
use crate::support::world::node_join;
use crate::support::*;

const ANYONE: &str = "--authorizer alwaysallow --node-name a";
const PKI: &str = "node/var/lib/kubelet/pki";
const IMDS: &str = "AWS_EC2_METADATA_SERVICE_ENDPOINT";

fn serving_world() -> World {
    let mut world = World::standalone();
    world.rule(1, json!({"servingCertificate": true}));
    world
}

/// Puts a pair with this many of its 100 days left behind `kubelet-KIND-current.pem`.
fn age(world: &World, kind: &str, days_left: i64) {
    let pair = world.ca.issue(Spec {
        valid: ((days_left - 100) * DAY, days_left * DAY),
        ..spec("/O=system:nodes/CN=system:node:a", CLIENT)
    });
    write(world.path(&format!("{PKI}/kubelet-{kind}-current.pem")), pair.pem() + &read(&pair.key));
}

#[test]
fn a_healthy_node_makes_no_connection() {
    let world = World::standalone();
    world.start().node_join("node", ANYONE).run().exits(0);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    node_join(&world, &format!("https://{address}"), "node", "--authorizer aws")
        .env(IMDS, format!("http://{address}"))
        .run()
        .exits(0);
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
}

#[test]
fn renews_near_expiry_and_leaves_the_rest_to_the_kubelet() {
    let world = serving_world();
    let server = world.start();
    let run = || {
        server
            .node_join("node", ANYONE)
            .arg("--restart-command")
            .arg(format!("echo >>{}", world.path("restarts").display()))
            .run()
            .exits(0)
    };
    run();
    for kind in ["client", "server"] {
        age(&world, kind, 10);
        assert_has!(run(), "already holds");
        age(&world, kind, 5);
        assert_has!(run(), "joined as a");
    }
    assert_eq!(read(world.path("restarts")), "\n\n");
    assert_eq!(world.path(PKI).read_dir().unwrap().count(), 6, "earlier pairs are removed");

    // A serving certificate that the kubelet has rotated is the kubelet's business.
    let link = world.path(PKI).join("kubelet-server-current.pem");
    std::fs::remove_file(&link).unwrap();
    std::os::unix::fs::symlink("kubelet-server-2026-01-01-00-00-00.pem", link).unwrap();
    age(&world, "server", 5);
    assert_has!(run(), "already holds");
}

#[test]
fn a_restart_that_fails_is_tried_again() {
    let world = World::standalone();
    let server = world.start();
    let run = |flags: &str, command: &str| {
        server
            .node_join("node", ANYONE)
            .words(flags)
            .current_dir(world.path(""))
            .args(["--restart-command", command])
            .run()
    };
    run("", "false").exits(0);
    assert_has!(run("--force", "false").exits(1), "--restart-command ended");
    for _ in 0..2 {
        run("", "echo >>restarts").exits(0);
    }
    assert_eq!(read(world.path("restarts")), "\n");
}

#[test]
fn a_failed_renewal_does_not_hold_up_a_node_that_can_start() {
    let world = World::standalone();
    world.start().node_join("node", ANYONE).run().exits(0);
    age(&world, "client", 5);
    assert_has!(
        node_join(&world, "https://127.0.0.1:9", "node", ANYONE).words("--timeout 1s").run().exits(0),
        "due for renewal, which failed"
    );
}

#[test]
fn stops_asking_for_a_serving_certificate_that_the_rule_no_longer_gives() {
    let mut world = serving_world();
    world.start().node_join("node", ANYONE).run().exits(0);
    age(&world, "server", 5);
    let server = world.rule(1, json!({"servingCertificate": false})).start();
    assert_has!(server.node_join("node", ANYONE).run().exits(0), "joined as a");
    assert_has!(server.node_join("node", ANYONE).run().exits(0), "already holds");
}

#[test]
fn recovers_from_a_stop_before_any_one_write() {
    let world = serving_world();
    let server = world.start();
    let state = ["server-ca.crt", "node.env", "ca.crt"].map(|name| format!("node-authorizer/{name}"));
    let pki = ["kubelet-server-current.pem", "kubelet.key", "kubelet.crt", "kubelet-client-current.pem"]
        .map(|name| format!("kubelet/pki/{name}"));
    let files = [&state[..], &["kubelet/kubeconfig".to_owned()], &pki].concat();
    for file in &files {
        // A folder in a file's place stops the run at that write, as a kill would.
        let name = unique("node");
        let flags = "--authorizer alwaysallow --node-name";
        let path = |file: &str| world.path(&name).join("var/lib").join(file);
        std::fs::create_dir_all(path(file)).unwrap();
        assert_has!(server.node_join(&name, flags).arg(&name).run().exits(1), "cannot write");
        std::fs::remove_dir(path(file)).unwrap();
        assert_has!(server.node_join(&name, flags).arg(&name).run().exits(0), "joined as");
        assert!(files.iter().all(|file| !read(path(file)).is_empty()));
    }
}

#[test]
fn moves_on_from_a_server_that_hangs_to_one_on_ipv6() {
    let mut world = World::standalone();
    world.configure(json!({"listen": "[::]:0"}));
    let server = world.start();
    let hung = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut join = node_join(&world, &format!("https://{}", hung.local_addr().unwrap()), "node", ANYONE);
    // Less than a whole call may take, so only a limit on the handshake leaves time for the second.
    join.words(&format!("--timeout 20s --server https://[::1]:{}", server.port)).run().exits(0);
}

#[test]
fn waits_for_a_server_that_appears_later_with_growing_pauses() {
    let mut world = World::standalone();
    let port = free_port();
    world.configure(json!({"listen": format!("127.0.0.1:{port}")}));
    let mut join =
        Daemon::start(&mut node_join(&world, &format!("https://127.0.0.1:{port}"), "node", ANYONE), &world.path(""));
    let pauses = |log: String| -> Vec<f64> {
        log.lines().filter_map(|line| line.split("again in ").nth(1)?.split_once("s:")?.0.parse().ok()).collect()
    };
    let pauses = eventually("three attempts", || Some(pauses(join.log())).filter(|pauses| pauses.len() >= 3));
    assert!(pauses[0] <= 1.0 && pauses[2] >= 2.0, "{pauses:?}");
    let _server = world.start();
    assert_eq!(join.wait().code(), Some(0));
}

#[test]
fn honours_retry_after() {
    let world = World::standalone();
    let server = world.start();
    let owner = world.launch(|_| {});
    server.join_as(&owner).send().ok();
    let join = Daemon::start(
        &mut server.node_join("node", &format!("--authorizer alwaysallow --node-name {}", owner.dns_name)),
        &world.path(""),
    );
    until("a first attempt", || join.log().contains("name-in-use"));
    assert!(join.log().contains("again in 10.") || join.log().contains("again in 11.0"), "{}", join.log());
}

#[test]
fn outwaits_a_clock_that_is_behind_and_prints_both_times() {
    let mut world = World::standalone();
    let early = world.ca.issue(Spec { valid: (4, DAY), ..spec("/CN=server", "subjectAltName=IP:127.0.0.1") });
    world.configure(json!({"tls": {"certFile": early.cert, "keyFile": early.key}}));
    let server = world.start_from(&world.config.to_string());
    let output = server.node_join("node", ANYONE).run().exits(0);
    assert_has!(output, format!("valid from {}, but this machine's clock says 2", pki::validity(&early.pem())[0]));
}

#[test]
fn a_metadata_service_that_never_answers_gets_a_word_on_the_hop_limit() {
    let world = World::standalone();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut join = node_join(&world, "https://127.0.0.1:9", "node", "--authorizer aws --timeout 1s");
    assert_has!(join.env(IMDS, format!("http://{}", silent.local_addr().unwrap())).run().exits(4), "hop limit");
    let mut request = [0; 21];
    std::io::Read::read_exact(&mut silent.accept().unwrap().0, &mut request).unwrap();
    assert_eq!(&request, b"PUT /latest/api/token");
    silent.set_nonblocking(true).unwrap();
    assert!(silent.accept().is_err(), "it must not fall back to IMDSv1");
}

#[test]
fn an_instance_in_a_warm_pool_neither_joins_nor_waits() {
    let world = World::standalone();
    let server = world.start();
    let instance = world.launch(|it| it.address = "127.0.0.1".into());
    let imds = Imds::start("127.0.0.1", &instance);
    let join_in = |state: &str| {
        imds.files.lock().unwrap().insert("meta-data/autoscaling/target-lifecycle-state".into(), state.into());
        server.node_join("node", "--authorizer aws --timeout 1h").env(IMDS, &imds.double.url).run()
    };
    assert_has!(join_in("Warmed:Stopped").exits(4), "warm pool");
    assert_eq!(server.audit().len(), 0);
    join_in("InService").exits(0);
}

mod cluster {
    use super::*;

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn the_next_run_replaces_a_token_that_lapsed_unused() {
        let mut world = World::in_shared_cluster();
        let name = unique("node");
        let server = world.rule(1, json!({"tokenTtl": "3s"})).start();
        let token = || {
            server
                .node_join("node", &format!("--authorizer alwaysallow --node-name {name} --credential token"))
                .run()
                .exits(0);
            let kubeconfig: Value =
                serde_saphyr::from_str(&read(server.world.path("node/var/lib/kubelet/bootstrap-kubeconfig"))).unwrap();
            text(&kubeconfig["users"][0]["user"]["token"]).to_owned()
        };
        let first = token();
        until("the token to lapse", || server.world.cluster().token_secret(&first).is_none());
        assert_ne!(token(), first);

        // A kubelet would not use a token while it had a certificate, even one that has been cut off.
        let join = |flags: &str| {
            server.node_join("node", &format!("--authorizer alwaysallow --node-name {name} {flags}")).run().exits(0)
        };
        join("");
        join("--credential token --force");
        assert!(!server.world.path(PKI).join("kubelet-client-current.pem").exists());
    }
}
