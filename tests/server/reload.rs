//! A running server follows its files.

use std::os::unix::fs::symlink;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::support::aws::{OTHER_KEY, REGION};
use crate::support::pki::{CA, Pair, spec};
use crate::support::process::command;
use crate::support::world::named;
use crate::support::*;

/// As the kubelet updates a ConfigMap's volume: a new folder, and one link renamed over another.
fn project(world: &World, config: &str) {
    let version = unique("..version");
    write(world.path(&version).join("config.yaml"), config);
    symlink(version, world.path("..data_tmp")).unwrap();
    std::fs::rename(world.path("..data_tmp"), world.path("..data")).unwrap();
    let _ = symlink("..data/config.yaml", world.path("config.yaml"));
}

fn start(world: &World) -> Server<'_> {
    project(world, &world.config.to_string());
    world.listening(world.spawn(&world.path("config.yaml"), ""))
}

#[test]
fn takes_new_rules_through_a_symlink_swap_and_drops_no_request() {
    let world = World::standalone();
    let server = start(&world);
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let joins = scope.spawn(|| {
            let statuses = std::iter::repeat_with(|| server.join(&named(&unique("node"))).send().status);
            statuses.take(2000).take_while(|_| !is_done.load(Ordering::Relaxed)).collect::<Vec<_>>()
        });
        for name in ["second", "third"] {
            project(
                &world,
                &with(&world.config, json!({"rules": {"name": name, "authorizer": "alwaysallow"}})).to_string(),
            );
            until("the new rule", || server.audit_of(&server.join(&named(&unique("node"))).send())["rule"] == name);
        }
        is_done.store(true, Ordering::Relaxed);
        let statuses = joins.join().unwrap();
        assert!(statuses.len() > 2 && statuses.iter().all(|status| *status == 200), "{statuses:?}");
    });
}

#[test]
fn keeps_the_last_good_config_and_says_what_needs_a_restart() {
    let world = World::standalone();
    let server = start(&world);
    project(&world, &with(&world.config, json!({"rulez": []})).to_string());
    server.shows("reload_failed 1");
    assert_has!(server.daemon.log(), "unknown field `rulez`");
    server.join(&named("a")).send().ok();

    project(&world, &with(&world.config, json!({"listen": "127.0.0.1:1", "cluster": {"name": "renamed"}})).to_string());
    server.shows("reload_failed 0");
    server.shows("restart_needed 1");
    assert!(
        server.daemon.log().lines().any(|line| line.contains("only after a restart") && line.contains("\"listen\""))
    );
    until("the rest to apply", || server.call("/v1/info").send().ok()["clusterName"] == "renamed");
}

#[test]
fn waits_for_its_tls_files_and_keeps_the_last_good_pair_while_they_are_replaced() {
    let mut world = World::standalone();
    world.configure(json!({"tls": {"certFile": "tls.crt", "keyFile": "tls.key"}}));
    let [first, second] =
        ["/CN=first", "/CN=second"].map(|subject| world.ca.issue(spec(subject, "subjectAltName=IP:127.0.0.1")));
    let daemon = world.spawn(&world.config_file(&world.config.to_string()), "");
    until("the server to wait", || daemon.log().contains("waiting for the TLS files"));
    write(world.path("tls.crt"), first.pem());
    write(world.path("tls.key"), read(&first.key));
    let server = world.listening(daemon);
    let served = || command("openssl").words(&format!("s_client -connect 127.0.0.1:{}", server.port)).run().stdout;

    write(world.path("tls.crt"), second.pem());
    server.shows("reload_failed 1");
    assert_has!(served(), first.pem());
    write(world.path("tls.key"), read(&second.key));
    until("the new pair", || served().contains(&second.pem()));
}

#[test]
fn takes_a_new_ca_and_a_new_aws_certificate() {
    let mut world = World::standalone();
    let ca = Pair::root(&world.path(""), spec("/CN=first", CA));
    world.configure(
        json!({"cluster": {"caFile": ca.cert}, "signer": {"local": {"certFile": ca.cert, "keyFile": ca.key}}}),
    );
    let server = start(&world);
    let next = Pair::root(&world.path(""), spec("/CN=second", CA));
    write(&ca.key, read(&next.key));
    write(&ca.cert, next.pem());
    until("the new CA", || {
        pki::verifies(
            text(&server.join(&named(&unique("node"))).send().ok()["clientCertificate"]),
            &next.cert,
            "sslclient",
        )
    });

    let instance = world.launch(|_| {});
    write(world.path(&format!("aws/rsa2048/{REGION}.pem")), &OTHER_KEY.certificate);
    until("the new key", || {
        server.join_with(&instance, json!({"proof": OTHER_KEY.sign(&instance.document())})).send().status == 200
    });
    server.refuses(server.join_as(&instance), "403 invalid-proof");
}

#[test]
fn keeps_googles_last_good_keys_and_starts_no_round() {
    let mut world = World::standalone();
    let aws_rule = world.config["rules"][0].clone();
    let google = gce::Google::serve(&mut world);
    world.configure(json!({"rules": [aws_rule, world.config["rules"][0]]}));
    let instance = world.launch(|_| {});
    world.start().join_as(&instance).send().ok();
    // A reload reviews no revoked node, so only a round asks EC2 about it.
    world.nodes(&format!("revoke {}", instance.dns_name)).ok();
    let server = start(&world);
    until("the first round", || world.ec2.state().calls.len() == 2);
    google.create(json!({})).join(&server).send().ok();

    google.state().keys = None;
    project(&world, &with(&world.config, json!({"kubelet": {"labels": {"a": "b"}}})).to_string());
    server.shows("reloads_total{result=\"ok\"} 1");
    until("the new config", || google.create(json!({})).join(&server).send().ok()["kubelet"].is_object());
    assert_eq!(world.ec2.state().calls.len(), 2);

    project(&world, &with(&world.config, json!({"lifecycle": {"checkInterval": "200ms"}})).to_string());
    until("the new interval to apply", || world.ec2.state().calls.len() > 3);
}
