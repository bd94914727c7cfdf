//! What the timer's `sync` does about a change of CA, and about a certificate that the server has missed.

use crate::support::pki::{CA, CLIENT, Pair, Spec, spec};
use crate::support::*;

const CURRENT: &str = "var/lib/kubelet/pki/kubelet-client-current.pem";

mod cluster {
    use super::*;

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn each_layout_learns_the_new_ca_and_keeps_its_certificate_until_a_new_one_works() {
        let mut world = World::in_own_cluster("127.0.0.1");
        world.rule(1, json!({"servingCertificate": true}));
        world.configure(json!({"tls": {"certFile": null, "keyFile": null, "names": ["127.0.0.1"]}}));
        let old = world.ca.clone();
        let new = Pair::root(&world.path(""), Spec { valid: (-60, 365 * DAY), ..spec("/CN=kubernetes", CA) });
        let layouts = ["plain", "kubeadm", "kubeadm-join"];
        let run = |server: &Server, action: &str, layout: &str| {
            let flags =
                format!("--authorizer alwaysallow --node-name {layout} --layout {layout} --credential certificate");
            let mut join = process::command(process::NODE_JOIN);
            join.args(["--server", &server.url, "--ca-file"])
                .arg(&old.cert)
                .arg("--root")
                .arg(server.world.path(layout));
            join.words(action).words(&flags).run()
        };
        let server = world.start();
        let cluster = world.shared_cluster();
        for layout in layouts {
            run(&server, "", layout).exits(0);
            cluster.renew_lease(layout, minutes_ago(-60));
        }
        // What `kubeadm join` leaves.
        let root = world.path("kubeadm-join");
        assert!(!root.join("etc/kubernetes/kubelet.conf").exists());
        write(
            root.join("etc/kubernetes/kubelet.conf"),
            read(root.join("var/lib/node-authorizer/kubeadm-discovery.conf")),
        );
        write(root.join("var/lib/kubelet/kubeadm-flags.env"), "");
        write(root.join("etc/kubernetes/pki/ca.crt"), old.pem());
        cluster.register("cp", "");
        cluster.label("cp", "node-role.kubernetes.io/control-plane", "");
        server.join(&world::named("off")).send().ok();
        cluster.register("stranger", "");
        cluster.renew_lease("stranger", minutes_ago(-60));
        drop(server);

        // The API server is left out of step 1, and the admin goes on to step 3 all the same.
        let both = world.path("both.crt");
        write(&both, old.pem() + &new.pem());
        world.configure(json!({"cluster": {"caFile": both}}));
        world.ca.cert = both.clone();
        let server = world.start();
        layouts.iter().for_each(|layout| drop(run(&server, "sync", layout).exits(0)));
        assert_eq!(read(root.join("etc/kubernetes/pki/ca.crt")), read(&both));
        let status = eventually("the API server's CAs", || {
            Some(world.admin("ca status"))
                .filter(|run| run.stdout.contains("): API server 127.0.0.1:") && run.stdout.contains("to step 3"))
        });
        assert_has!(status.stdout, "switched off, and would be left behind (1): off.");
        assert_has!(status.stdout, "Nodes that nothing is known of (1): stranger.");
        assert_has!(status.stdout, "nothing is known of (1): cp (switched off).");
        status.exits(1);
        drop(server);
        world.configure(json!({"signer": {"local": {"certFile": new.cert, "keyFile": new.key}}}));
        let server = world.start_enforcing();
        let pair = |layout: &str| read(world.path(layout).join(CURRENT));
        let before = pair("plain");
        let renewed = cluster.rotate(&before, "plain").unwrap();
        assert!(pki::verifies(&renewed, &old.cert, "sslclient"), "the controller manager should have signed");
        assert!(!run(&server, "sync", "plain").exits(0).contains("replaced"));
        // A CA of the same name misleads the server, but not the node's own trial.
        let namesake = Pair::root(&world.path(""), spec("/CN=kubernetes", CA));
        cluster.trust_clients_of(&(old.pem() + &namesake.pem()));
        until("the server to be ready", || server.is_ready());
        until("a trial", || run(&server, "sync", "plain").stderr.contains("the API server does not accept a new one"));
        assert_eq!(pair("plain"), before);

        cluster.trust_clients_of(&read(&both));
        until("the server to be ready", || server.is_ready());
        for layout in layouts {
            assert_has!(run(&server, "sync", layout).exits(0), "replaced the certificates of an earlier CA");
            let serving = read(world.path(layout).join("var/lib/kubelet/pki/kubelet.crt"));
            assert!(
                pki::verifies(&pair(layout), &new.cert, "sslclient") && pki::verifies(&serving, &new.cert, "sslserver")
            );
            assert_eq!(cluster.record(layout).unwrap()["spec"]["cas"]["issuers"].as_array().unwrap().len(), 1);
            assert!(!run(&server, "sync", layout).exits(0).contains("replaced"));
        }
    }
}

#[test]
fn sync_puts_a_missed_certificate_on_record_but_only_with_the_nodes_secret() {
    let world = World::standalone();
    let server = world.start();
    let run = |action: &str| server.node_join("a", &format!("{action} --authorizer alwaysallow --node-name a")).run();
    run("").exits(0);
    let renew_unseen = |age: i64| {
        let pair = world.ca.issue(Spec { valid: (-age, DAY), ..spec("/O=system:nodes/CN=system:node:a", CLIENT) });
        write(world.path("a").join(CURRENT), pair.pem() + &read(&pair.key));
        pair
    };
    let is_known = |pair: &Pair| server.call("/v1/kubelet").identity(pair).send().status == 200;
    renew_unseen(3600);
    assert_has!(run("sync").exits(3), "not-adopted");
    let missed = renew_unseen(0);
    assert!(!is_known(&missed));
    assert_has!(run("sync").exits(0), "now has it on record");
    assert!(is_known(&missed));

    let (stolen, secret) = (renew_unseen(0), world.path("a/var/lib/node-authorizer/join-secret"));
    let own = read(&secret);
    write(&secret, OTHER_SECRET);
    assert_has!(run("sync").exits(3), "not-adopted");
    write(&secret, own);
    for command in ["revoke a", "release a --cut-off"] {
        world.nodes(command).ok();
        run("sync").exits(3);
        assert!(!is_known(&stolen));
    }
}

#[test]
fn ca_status_does_not_guess_which_ca_is_new_and_waits_until_that_is_valid() {
    let mut world = World::standalone();
    world.start().join(&world::named("a")).send().ok();
    let mut status_with = |start: i64| {
        let added = Pair::root(&world.path(""), Spec { valid: (start, 999 * DAY), ..spec("/CN=added", CA) });
        write(world.path("both.crt"), world.ca.pem() + &added.pem());
        world.configure(json!({"cluster": {"caFile": "both.crt"}}));
        let _server = world.start();
        let run =
            || Some(world.admin("ca status --config admin.yaml")).filter(|run| !run.stderr.contains("no replica"));
        eventually("the server's report", run)
    };
    assert_has!(status_with(-9 * DAY).exits(1), "say which CA the cluster is moving to");
    assert_has!(status_with(9 * DAY).stdout, "The new CA is not valid until");
}

#[test]
fn kubeadms_config_has_the_flags_of_the_latest_run_that_gave_any() {
    let world = World::standalone();
    let server = world.start();
    let run = |flags: &str| {
        let own = "--authorizer alwaysallow --node-name a --layout kubeadm-join --credential certificate";
        server.node_join("a", &format!("{own} {flags}")).run().exits(0);
        read(world.path("a/var/lib/node-authorizer/kubeadm-join.yaml"))
    };
    assert_has!(run("--kubelet-arg max-pods=5"), "max-pods");
    let corrected = run("--cloud-provider external");
    assert!(corrected.contains("cloud-provider") && !corrected.contains("max-pods"), "{corrected}");
    assert_eq!(run("--force"), corrected);
}
