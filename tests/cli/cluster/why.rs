//! `node-authorizer why`, and Events.

use crate::support::*;

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn answers_from_every_replica_even_one_that_has_stopped() {
    let mut world = World::in_own_cluster("127.0.0.1");
    world.rule(0, json!({"match": {"vpc": "vpc-0abc"}}));
    let why =
        |subject: &str| serde_json::from_str::<Value>(&world.admin(&format!("why {subject} -o json")).ok()).unwrap();
    assert_has!(why("i-0abc")["answer"], "none may be running");
    let first = world.start();
    let mut second = world.start();
    let cluster = world.cluster();
    let refused = world.launch(|it| it.vpc = "vpc-0bad".into());
    let stuck = world.launch(|_| {});
    let replies = [&first, &first, &second].map(|server| server.join_as(&refused).send());
    let token = first.join_with(&stuck, json!({"credential": "token"})).send().ok()["token"].take();
    cluster.use_token(text(&token), &pki::node_csr("its-host-name").pem).unwrap_err();
    http::Call::get(&second.url, &pki::Pair::root(&world.path(""), pki::spec("/CN=other", pki::CA)).cert)
        .from("127.6.6.6")
        .send();
    until("both logs", || {
        why(&refused.id)["decisions"].as_array().unwrap().len() == 2 && why(&stuck.id)["decisions"] != json!([])
    });
    until("the failed handshake", || why("127.6.6.6")["answer"].to_string().contains("tls-handshake"));
    let events = || cluster.get("/api/v1/namespaces/default/events").unwrap()["items"].as_array().unwrap().clone();
    let count = |reason: &str| events().iter().filter(|event| event["reason"] == reason).count();
    until("the Events", || count("JoinAdmitted") == 1);
    assert_eq!(count("JoinRefused"), 2, "one from each replica, and none for a repeat");
    assert!(!json!(events()).to_string().contains("vpc-0abc"), "an Event shows no rule's values");
    drop(first);
    world.ec2.state().instances.clear();

    for subject in [refused.id.as_str(), &refused.address, replies[0].header("request-id").unwrap()] {
        let found = why(subject);
        assert_has!(found["answer"], "no-rule-matched");
        assert_has!(text(&found["decisions"][0]["cause"]), "vpc is \"vpc-0bad\"");
    }
    let shown = world.admin(&format!("why {}", stuck.id)).ok();
    for part in ["It was admitted as", "not used yet", "has not reported", "Denied", "--hostname-override"] {
        assert_has!(shown, part);
    }
    assert_has!(why("i-0never")["answer"], "It never reached us");
    let as_node = second.pair_for(&world.launch(|_| {}));
    assert_eq!(cluster.call_as(&as_node, "/apis/nodeauthorizer.dev/v1/decisionlogs").send().status, 403);
    assert_has!(why("0123456789abcdef")["answer"], "is not kept");

    // The last decisions before a stop are not lost.
    let last = world.launch(|it| it.vpc = "vpc-0bad".into());
    second.join_as(&last).send().problem("403 no-rule-matched");
    second.daemon.signal("TERM");
    second.daemon.wait();
    assert_has!(why(&last.id)["answer"], "no-rule-matched");
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_kubeconfig_works_as_in_kubectl_or_the_cause_is_named_once() {
    let world = World::in_shared_cluster();
    world.admin_command("why").env("HTTPS_PROXY", process::NOWHERE).run().ok();

    let csr = pki::csr(pki::P256, "/O=system:masters/CN=admin", "");
    let sign = format!("x509 -req -CA {} -CAkey {}", world.ca.cert.display(), world.ca.key.display());
    let certificate = pki::openssl(&sign, &csr.pem);
    write(world.path("old.pem"), format!("{certificate}{}", csr.key));
    let user = json!({"client-certificate": "old.pem", "client-key": "old.pem"});
    world.cluster().write_kubeconfig(&world.path("old.conf"), &world.cluster().url, user);
    let run = world.admin("why --kubeconfig old.conf");
    // OpenSSL makes version 3 from its release 3.2.
    if pki::x509(&certificate, "-text").contains("Version: 1") {
        assert_eq!(run.exits(1).matches("is not X.509 version 3").count(), 1);
    } else {
        run.ok();
    }

    let other = pki::Pair::root(&world.path(""), pki::spec("/CN=other", pki::CA));
    let ca = world.ca.cert.to_str().unwrap();
    world.cluster().write_kubeconfig(&world.path("other.conf"), &world.cluster().url, json!({"token": "a"}));
    write(world.path("other.conf"), read(world.path("other.conf")).replace(ca, other.cert.to_str().unwrap()));
    let error = world.admin("why --kubeconfig other.conf").exits(1);
    assert!(error.ends_with(": invalid peer certificate: unknown issuer\n") && !error.contains("Error"), "{error}");
}
