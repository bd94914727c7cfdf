//! In front of kops-controller: what is passed on, and what is handed out.

use rcgen::ExtendedKeyUsagePurpose::ClientAuth;

use crate::support::kops_controller::{KopsController, NODE_CONFIG, SERVER_NAME, sign};
use crate::support::nodeup::*;
use crate::support::pki::{CA, Pair, sha256, spec, verifies};
use crate::support::*;

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_boot_gets_its_config_and_certificates_unchanged_and_the_certificates_are_on_record() {
    let mut world = World::in_shared_cluster();
    let kops = KopsOnAws::serve(&mut world);
    let server = world.start();
    let instance = world.launch(|_| {});

    let config = kops.call(&server, &instance, CONFIG_CALL).send();
    assert_eq!(config.body, format!("{{\"Certs\":{{}},\"nodeConfig\":{NODE_CONFIG}}}\n"));
    assert_has!(server.audit_of(&config)["detail"], "no credential");
    assert_eq!(world.records(), [] as [Value; 0]);

    let body = format!(" {}\n", certificate_call(0).replace(',', " ,"));
    let token = kops.token(&instance, &body);
    let certs = server.bootstrap(&token, &body).from(&instance.address).send().ok()["Certs"].take();
    assert_eq!(kops.controller.state().calls[1..], [(token.clone(), body)]);
    assert!(verifies(text(&certs["kubelet"]), &world.ca.cert, "sslclient"));
    let entries = world.records().remove(0)["spec"]["certificates"].take();
    for (index, (name, usage)) in
        [("kubelet", "client"), ("kubelet-server", "serving"), ("kube-proxy", "shared")].into_iter().enumerate()
    {
        assert_eq!([&entries[index]["usage"], &entries[index]["sha256"]], [usage, &sha256(text(&certs[name]))]);
    }
    until("why to show the join", || world.admin(&format!("why {}", instance.id)).stdout.contains("allow"));
    assert!(![&token[20..], "session+token", "c2VjcmV0"].iter().any(|secret| server.daemon.log().contains(secret)));
    assert_eq!(server.call("/bootstrap").post(CONFIG_CALL).send().status, 404);
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_machine_that_is_refused_never_reaches_kops_controller() {
    let mut world = World::in_shared_cluster();
    let kops = KopsOnAws::serve(&mut world);
    let deny = json!({"name": "banned", "authorizer": "aws", "action": "deny", "match": {"image": "ami-0bad"}});
    world.config["rules"].as_array_mut().unwrap().insert(0, deny);
    let server = world.start();
    let [late, revoked, taken] = [120, 1, 1].map(|age| world.launch(|it| it.launched_at = minutes_ago(age)));
    world.cluster().register(&revoked.id, &revoked.provider_id());
    world.nodes(&format!("revoke {}", revoked.id)).ok();
    world.cluster().register(&taken.id, "aws:///eu-west-1a/i-0ther");
    let cases = [
        (world.launch(|it| it.image = "ami-0bad".into()), "403 denied-by-rule"),
        (world.launch(|it| it.account = "999999999999".into()), "403 no-rule-matched"),
        (world.launch(|it| it.state = "pending".into()), "503 machine-not-ready"),
        (late, "403 join-window-closed"),
        (revoked, "403 revoked"),
        // Its usual status is 409, at which nodeup would stop for good.
        (taken, "503 name-in-use"),
    ];
    for body in [CONFIG_CALL, &certificate_call(0)] {
        at_once(&cases, |(instance, expected)| server.refuses(kops.call(&server, instance, body), expected));
        let elsewhere = server.bootstrap(&kops.token(&world.launch(|_| {}), body), body).from("127.8.8.8");
        server.refuses(elsewhere, "403 wrong-source-address");
    }
    assert_eq!(kops.forwarded(), 0);
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_body_that_go_could_read_differently_is_not_passed_on() {
    let mut world = World::in_shared_cluster();
    let kops = KopsOnAws::serve(&mut world);
    let server = world.start();
    let key = json!(KEYS[0].1);
    let certs = format!("{{\"kubelet\":{key}}}");
    let config_with = |more: &str| format!("{},{more}}}", CONFIG_CALL.trim_end_matches('}'));
    let with_certs = |certs: &str| CONFIG_CALL.replace("\"certs\":null", &format!("\"certs\":{certs}"));
    let bodies = [
        config_with(&format!("\"certs\":{certs}")),
        config_with(&format!("\"Certs\":{certs}")),
        config_with(&format!("\"cert\u{17f}\":{certs}")),
        config_with(&format!("\"\\u0063erts\":{certs}")),
        config_with("\"challenge\":{}"),
        with_certs(&format!("{{\"kubelet\":{key},\"kubelet\":{key}}}")),
        with_certs(&format!("{{\"kubelet\":{key},\"admin\":{key}}}")),
        with_certs(&format!("{{\"kube-proxy\":{key}}}")),
        with_certs("{\"kubelet\":null}"),
        with_certs("{\"kubelet\":\"no key\"}"),
        with_certs(&json!({"kubelet": format!("{}{}", KEYS[0].1, KEYS[1].1)}).to_string()),
        CONFIG_CALL.replace("\"keypairIDs\":null", "\"keypairIDs\":{\"a\":\"1\",\"a\":\"2\"}"),
        CONFIG_CALL.replace("v1alpha1", "v1alpha2"),
        format!("{CONFIG_CALL}{}", with_certs(&certs)),
        format!("\u{feff}{CONFIG_CALL}"),
        "[\"bootstrap.kops.k8s.io/v1alpha1\",null,null,true]".to_owned(),
        String::new(),
    ];
    let instance = world.launch(|_| {});
    at_once(&bodies, |body| server.refuses(kops.call(&server, &instance, body), "400 malformed-request"));
    assert_eq!(kops.forwarded(), 0);

    // A body that asks for both is a join like any other.
    let both = kops.call(&server, &instance, &with_certs(&certs)).send().ok();
    assert!(both["nodeConfig"].is_object());
    assert_eq!(world.records()[0]["spec"]["certificates"][0]["sha256"], sha256(text(&both["Certs"]["kubelet"])));
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_certificate_that_we_would_not_allow_is_neither_handed_out_nor_recorded() {
    let mut world = World::in_shared_cluster();
    let kops = KopsOnAws::serve(&mut world);
    let server = world.start();
    let instance = world.launch(|it| it.secondary_addresses = vec!["127.0.0.1".into()]);
    let body = certificate_call(0);
    let cause = |token: &str, body: &str| {
        let audit = server.refuses(server.bootstrap(token, body).from(&instance.address), "503 signer-unavailable");
        text(&audit["cause"]).to_owned()
    };

    let token = kops.token(&instance, &body);
    for (purpose, subject) in [
        ("kubelet", "/O=system:nodes/CN=system:node:other".to_owned()),
        ("kubelet", format!("/O=system:nodes/OU=other/CN=system:node:{}", instance.id)),
        ("kubelet-server", "/CN=other".to_owned()),
        ("kube-proxy", "/O=system:masters/CN=system:kube-proxy".to_owned()),
    ] {
        kops.controller.state().subjects = [(purpose, subject)].into();
        assert_has!(cause(&token, &body), "and not for");
    }
    kops.controller.state().subjects.clear();
    for host in ["kubernetes.default", "i-0ther", "127.0.0.1"] {
        kops.controller.state().identities.get_mut(&token).unwrap().alternative_names = vec![host.into()];
        assert_has!(cause(&token, &body), "which this machine may not have");
    }
    assert_has!(cause(&kops.vouch(token, &instance, &instance.dns_name), &body), "`nodeName: privateDnsName`");

    let body = json!({"apiVersion": "bootstrap.kops.k8s.io/v1alpha1", "certs": {"kubelet": KEYS[0].1}}).to_string();
    let reply = |ca: &Pair, key: usize| {
        let subject = format!("/O=system:nodes/CN=system:node:{}", instance.id);
        json!({"Certs": {"kubelet": sign(ca, &subject, ClientAuth, &[], &KEYS[key].1)}}).to_string()
    };
    for (body, reply, expected) in [
        (&*body, reply(&world.ca, 1), "for another key"),
        (&body, reply(&Pair::root(&world.path(""), spec("/CN=other", CA)), 0), "not valid under cluster.caFile"),
        (&body, "{\"Certs\":{}}".to_owned(), "other certificates"),
        (&body, "<html>".to_owned(), "not the JSON"),
        (CONFIG_CALL, reply(&world.ca, 0), "other certificates"),
    ] {
        kops.controller.state().failure = Some((200, reply));
        assert_has!(cause(&kops.token(&instance, body), body), expected);
    }
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn while_kops_controller_fails_or_hangs_the_answer_is_a_retry_and_nothing_is_claimed() {
    let mut world = World::in_shared_cluster();
    let kops = KopsOnAws::serve(&mut world);
    let server = world.start();
    let instance = world.launch(|_| {});
    let health = |server: &Server| call_at(server.nodeup_address(), "/healthz", &world.ca.cert).send();
    let cause = |server: &Server, expected: &str| {
        server.refuses(kops.call(server, &instance, &certificate_call(0)), expected)["cause"].to_string()
    };
    assert_eq!((health(&server).status, health(&server).body.as_str()), (200, "node-authorizer: ok\n"));

    kops.controller.state().failure = Some((400, "failed to issue: keypair ID".into()));
    assert_has!(cause(&server, "503 signer-unavailable"), "keypair ID");
    kops.controller.state().failure = Some((403, "failed to verify token: session+token".into()));
    assert_has!(cause(&server, "503 signer-unavailable"), "refuses a machine that the rules admit");
    kops.controller.state().failure = Some((409, String::new()));
    cause(&server, "503 name-in-use");
    kops.controller.state().failure = Some((500, String::new()));
    assert_eq!(health(&server).status, 503);
    kops.controller.state().failure = None;
    kops.controller.state().is_held = true;
    assert_has!(cause(&server, "503 signer-unavailable"), "timed out");
    kops.controller.state().is_held = false;

    let own = world.ca.issue(spec("/CN=kubelet", "subjectAltName=DNS:a-node"));
    let impostor = KopsController::listen_as(&world, "127.0.0.1:0", own);
    for upstream in ["https://127.0.0.1:1", &impostor.double.url] {
        let other = world.start_from(&with(&world.config, json!({"nodeup": {"upstream": upstream}})).to_string());
        until("the server to be ready", || other.is_ready());
        assert_has!(cause(&other, "503 signer-unavailable"), "does not answer");
        assert_eq!(health(&other).status, 503);
    }
    assert!(impostor.state().calls.is_empty() && !server.daemon.log().contains("session+token"));
    kops.certificate(&server, &instance, 0);
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn shadow_mode_passes_on_all_but_the_revoked_until_a_reload_ends_it() {
    let mut world = World::in_shared_cluster();
    let kops = KopsOnAws::serve(&mut world);
    world.configure(json!({"nodeup": {"shadow": true}}));
    let file = world.config_file(&world.config.to_string());
    let server = world.listening(world.spawn(&file, ""));
    until("the server to be ready", || server.is_ready());
    assert_has!(world.admin("config check admin.yaml").ok(), "nodeup.shadow");

    let late = world.launch(|it| it.launched_at = minutes_ago(120));
    let reply = kops.call(&server, &late, &certificate_call(0)).send();
    assert!(reply.ok()["Certs"]["kubelet"].is_string() && world.records().is_empty());
    let audit = server.audit_of(&reply);
    assert_eq!([&audit["outcome"], &audit["reason"]], ["deny", "join-window-closed"]);
    assert_has!(audit["cause"], "nodeup.shadow is on");
    let unknown = server.bootstrap("x-pki-tpm e30=", "{\"later\":1}").send();
    assert_eq!((unknown.status, unknown.body.as_str()), (403, "failed to verify token"));

    // A reply that we would withhold is asked for once, and handed out.
    let misnamed = world.launch(|_| {});
    let body = certificate_call(0);
    let token = kops.vouch(kops.token(&misnamed, &body), &misnamed, &misnamed.dns_name);
    server.bootstrap(&token, &body).from(&misnamed.address).send().ok();
    assert_eq!(kops.forwarded(), 3);

    let admitted = world.launch(|_| {});
    kops.certificate(&server, &admitted, 0);
    world.nodes(&format!("revoke {}", admitted.id)).ok();
    server.refuses(kops.call(&server, &admitted, CONFIG_CALL), "403 revoked");
    // The rules refuse this one before the ledger is asked.
    until("the revocation to be cached", || server.denies(&admitted.id, &world.ca.pem()));
    server.refuses(kops.call(&server, &admitted, CONFIG_CALL).from("127.66.0.1"), "403 wrong-source-address");

    write(&file, with(&world.config, json!({"nodeup": {"shadow": null}})).to_string());
    until("the reload", || server.daemon.log().contains("\"reloaded\""));
    server.refuses(kops.call(&server, &late, CONFIG_CALL), "403 join-window-closed");
    assert_eq!(kops.forwarded(), 4);
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn shadow_mode_asks_a_slow_kops_controller_once_and_keeps_revocations_while_the_api_server_is_down() {
    let mut world = World::in_own_cluster("127.0.0.1");
    let kops = KopsOnAws::serve(&mut world);
    world.configure(json!({"nodeup": {"shadow": true}, "limits": {"joinTimeout": "3s"}}));
    let server = world.start();
    let [slow, revoked, heir, other] = [(); 4].map(|()| world.launch(|_| {}));

    kops.controller.state().is_held = true;
    let reply = std::thread::scope(|scope| {
        let call = scope.spawn(|| kops.call(&server, &slow, &certificate_call(0)).send());
        until("the request to be passed on", || kops.forwarded() == 1);
        std::thread::sleep(std::time::Duration::from_secs(4));
        kops.controller.state().is_held = false;
        call.join().unwrap()
    });
    assert!(reply.ok()["Certs"]["kubelet"].is_string());
    assert_has!(server.audit_of(&reply)["cause"], "no decision in 3s");
    assert_eq!(kops.forwarded(), 1);

    kops.certificate(&server, &revoked, 0);
    world.cluster().register(&heir.id, "aws:///eu-west-1a/i-0ther");
    for name in [&revoked.id, &heir.id] {
        world.nodes(&format!("revoke {name}")).ok();
        until("the revocation to be cached", || server.denies(name, &world.ca.pem()));
    }
    // This machine has no record, but its name has.
    server.refuses(kops.call(&server, &heir, CONFIG_CALL).from("127.66.0.1"), "403 wrong-source-address");

    kops.controller.state().skips_node_check = true;
    world.cluster().stop_api_server();
    until("the watch to break", || !server.is_ready());
    kops.call(&server, &revoked, CONFIG_CALL).send().problem("503 ledger-unavailable");
    kops.call(&server, &other, CONFIG_CALL).send().ok();
    assert_eq!(kops.forwarded(), 3);
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn settings_that_could_not_work_stop_the_server_with_their_cause() {
    let mut world = World::in_shared_cluster();
    let _kops = KopsOnAws::serve(&mut world);
    for (changes, cause) in [
        (json!({"nodeup": {"upstream": "https://10.0.0.1:3988"}}), "must be on loopback"),
        (json!({"nodeup": {"upstream": null, "listen": "127.0.0.1:3988"}}), "kops-controller keeps its port"),
        (json!({"nodeup": {"serverName": "https://a"}}), "must be a DNS name"),
        (
            json!({"nodeup": {"serverName": "kops-controller.internal.other"}}),
            &format!("is for {SERVER_NAME}, and not"),
        ),
        (json!({"nodeup": {"tls": null}}), "add it to tls.names"),
        (json!({"nodeup": {"tls": {"keyFile": world.ca.key}}}), "nodeup.tls"),
        (json!({"authorizers": {"aws-sts": null}}), "needs the authorizer aws-sts or gce"),
        (json!({"tls": {"clientCaFile": world.ca.cert}}), "has no client certificate"),
    ] {
        assert_has!(world.start_error(changes), cause);
    }
}
