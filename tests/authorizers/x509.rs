//! A machine's own certificate, from a device CA.

use crate::support::http::Call;
use crate::support::pki::{ANY_CSR, CA, CLIENT, Pair, Spec, spec};
use crate::support::*;

const SUBJECT: &str = "/O=Acme, Inc./OU=workers/CN=metal-1+serialNumber=7";

fn world_with(conditions: Value) -> (World, Pair) {
    let mut world = World::standalone();
    let ca = Pair::root(&world.path(""), spec("/O=Acme/CN=Devices", CA));
    world.only("x509", json!({"caFile": ca.cert}), conditions);
    (world, ca)
}

fn join(server: &Server, device: &Pair, secret: &str) -> Call {
    let request = json!({"authorizer": "x509", "nodeName": "ignored", "joinSecret": secret, "clientCsr": ANY_CSR.pem, "servingCsr": ANY_CSR.pem});
    server.join(&request).identity(device)
}

#[test]
fn takes_the_name_and_sans_from_the_certificate() {
    let (mut world, ca) = world_with(json!({}));
    let sans = "subjectAltName=DNS:metal-1.dc.example,DNS:*.dc.example,DNS:kubernetes,IP:10.0.0.5";
    let reply = join(&world.start(), &ca.issue(spec(SUBJECT, sans)), SECRET).send().ok();
    assert_eq!(reply["nodeName"], "metal-1");
    assert_eq!(
        pki::alternative_names(text(&reply["servingCertificate"])),
        ["metal-1", "metal-1.dc.example", "10.0.0.5"]
    );

    let server = world.rule(0, json!({"nodeName": "dnsName"})).start();
    assert_eq!(
        join(&server, &ca.issue(spec("/CN=Serial 1", sans)), SECRET).send().ok()["nodeName"],
        "metal-1.dc.example"
    );
    server.refuses(join(&server, &ca.issue(spec("/CN=metal-2", CLIENT)), SECRET), "403 name-not-allowed");
    let bad_first = ca.issue(spec("/CN=metal-3", "subjectAltName=DNS:metal_3.dc.example,DNS:ingress.dc.example"));
    server.refuses(join(&server, &bad_first, SECRET), "403 name-not-allowed");
}

#[test]
fn sans_are_lower_cased_and_a_common_name_only_if_the_rule_says_so() {
    let (mut world, ca) = world_with(json!({}));
    let device = ca.issue(spec("/CN=RACK4-NODE07", "subjectAltName=DNS:metal-3.Corp.Example.com"));
    let server = world.start();
    let detail = server.refuses(join(&server, &device, SECRET), "403 name-not-allowed")["detail"].take();
    drop(server);
    let naming = text(&detail).split('`').nth(1).unwrap().strip_prefix("nodeName: ").unwrap();
    let server = world.rule(0, json!({"nodeName": naming})).start();
    let reply = join(&server, &device, SECRET).send().ok();
    assert_eq!(
        pki::alternative_names(text(&reply["servingCertificate"])),
        ["metal-3.corp.example.com", "rack4-node07"]
    );
    server.refuses(join(&server, &ca.issue(spec("/CN=rack4-node07", CLIENT)), SECRET), "409 name-in-use");
}

#[test]
fn a_refusal_says_what_is_wrong_with_the_certificate() {
    let (world, ca) = world_with(json!({}));
    let server = world.start();
    let namesake = Pair::root(&world.path(""), spec("/O=Acme/CN=Devices", CA));
    for (device, cause) in [
        (ca.issue(spec("/CN=a", "basicConstraints=critical,CA:TRUE")), "marked as a CA"),
        (ca.issue(spec("/CN=a", "extendedKeyUsage=serverAuth")), "extended key usage"),
        (ca.issue(Spec { valid: (-9 * DAY, -DAY), ..spec("/CN=a", CLIENT) }), "is valid until"),
        (ca.issue(spec("/CN=Rack 1", CA)).issue(spec("/CN=a", CLIENT)), "issued by \"CN=Rack 1\""),
        (namesake.issue(spec("/CN=a", CLIENT)), "another CA than the trusted one"),
        (ca.issue(spec("/", "subjectAltName=critical,DNS:a")), "its subject is empty"),
    ] {
        assert_has!(text(&server.refuses(join(&server, &device, SECRET), "403 invalid-proof")["detail"]), cause);
    }
}

#[test]
fn a_ca_whose_key_cannot_be_used_is_named_by_the_check_and_in_each_refusal() {
    let explicit = &format!("{} -pkeyopt ec_param_enc:explicit", pki::P256);
    for (key, cause) in [(explicit.as_str(), "explicit curve parameters"), ("rsa:1024", "fewer than 2048 bits")] {
        let mut world = World::standalone();
        let ca = Pair::root(&world.path(""), Spec { key, ..spec("/CN=Devices", CA) });
        world.only("x509", json!({"caFile": ca.cert}), json!({"commonName": "a"}));
        assert_has!(world.admin("config check admin.yaml").ok(), cause);
        let server = world.start();
        let device = ca.issue(spec("/CN=a", CLIENT));
        assert_has!(server.refuses(join(&server, &device, SECRET), "403 invalid-proof")["detail"], cause);
    }
}

#[test]
fn characters_that_control_a_terminal_are_escaped_wherever_a_subject_is_shown() {
    let (world, ca) = world_with(json!({}));
    let device = ca.issue(spec("/O=a\u{202e}b\u{9b}c/CN=metal-1", CLIENT));
    let server = world.start();
    join(&server, &device, SECRET).send().ok();
    assert_has!(text(&server.audit()[0]["machine"]), "a\u{202e}b\u{9b}c");
    let log = server.daemon.log();
    drop(server);
    for shown in
        ["list", "show metal-1", "list -o json", "export"].map(|line| world.nodes(line).ok()).iter().chain([&log])
    {
        assert!(shown.to_lowercase().contains("\\u202e") && !shown.contains(['\u{202e}', '\u{9b}']), "{shown}");
    }
}

#[test]
fn a_machine_is_its_ca_and_subject() {
    let (world, ca) = world_with(json!({}));
    let second = Pair::root(&world.path(""), spec("/CN=Other devices", CA));
    let intermediate = ca.issue(spec("/CN=Rack 1", CA));
    let first_pem = ca.pem();
    let device = ca.issue(spec(SUBJECT, CLIENT));
    let renewed = intermediate.issue(spec(SUBJECT, CLIENT));
    let namesakes = [second.issue(spec(SUBJECT, CLIENT)), ca.issue(spec("/O=Other/CN=metal-1", CLIENT))];
    write(&renewed.cert, renewed.pem() + &intermediate.pem());
    write(&ca.cert, first_pem + &second.pem());

    let server = world.start();
    join(&server, &device, SECRET).send().ok();
    join(&server, &renewed, SECRET).send().ok();
    server.refuses(join(&server, &renewed, OTHER_SECRET), "403 already-joined");
    for namesake in namesakes {
        server.refuses(join(&server, &namesake, SECRET), "409 name-in-use");
    }
}

#[test]
fn rules_match_issuer_and_subject_as_openssl_prints_them() {
    let (mut world, ca) = world_with(json!({}));
    let device = ca.issue(spec(SUBJECT, CLIENT));
    let [issuer, subject] = ["issuer", "subject"]
        .map(|part| pki::x509(&device.pem(), &format!("-{part}")).split_once('=').unwrap().1.to_owned());
    let right = json!({"issuer": issuer, "subject": subject, "commonName": "metal-1", "organization": "Acme, Inc.", "organizationalUnit": "workers"});
    for key in right.as_object().unwrap().keys() {
        let server = world.rule(0, json!({"match": with(&right, json!({key: "CN=other"}))})).start();
        assert_has!(
            server.refuses(join(&server, &device, SECRET), "403 no-rule-matched")["cause"],
            format!("{key} is")
        );
    }
    let server = world.rule(0, json!({"match": right})).start();
    join(&server, &device, SECRET).send().ok();
}

#[test]
fn denies_any_other_certificate_or_none() {
    let (world, ca) = world_with(json!({}));
    let server = world.start();
    server.refuses(server.join(&with(&world::named("a"), json!({"authorizer": "x509"}))), "403 invalid-proof");
    for device in [
        world.ca.issue(spec(SUBJECT, CLIENT)),
        Pair::root(&world.path(""), spec("/O=Acme/CN=Devices", CA)).issue(spec(SUBJECT, CLIENT)),
        ca.issue(spec(SUBJECT, "extendedKeyUsage=serverAuth")),
        ca.issue(Spec { valid: (-9 * DAY, -DAY), ..spec(SUBJECT, CLIENT) }),
    ] {
        server.refuses(join(&server, &device, SECRET), "403 invalid-proof");
    }
    server.refuses(join(&server, &ca.issue(spec("/CN=Metal-1", CLIENT)), SECRET), "403 name-not-allowed");
    server.refuses(
        join(&server, &ca.issue(Spec { valid: (DAY, 9 * DAY), ..spec(SUBJECT, CLIENT) }), SECRET),
        "503 clock-skew",
    );
}

#[test]
fn the_device_ca_replaces_mutual_tls_for_x509_alone() {
    let (mut world, ca) = world_with(json!({}));
    let gate = Pair::root(&world.path(""), spec("/CN=clients", CA));
    let rules = [world.config["rules"][0].clone(), json!({"name": "anyone", "authorizer": "alwaysallow"})];
    let server = world.configure(json!({"tls": {"clientCaFile": gate.cert}, "rules": rules})).start();
    let device = ca.issue(spec(SUBJECT, CLIENT));
    let client = gate.issue(spec(SUBJECT, CLIENT));
    server.refuses(join(&server, &client, SECRET), "403 invalid-proof");
    server.refuses(server.join(&world::named("a")).identity(&device), "403 untrusted-client");
    join(&server, &device, SECRET).send().ok();
    server.join(&world::named("a")).identity(&client).send().ok();
}

#[test]
fn refuses_a_device_ca_that_also_vouches_for_others() {
    let (world, ca) = world_with(json!({}));
    for change in [
        json!({"tls": {"clientCaFile": ca.cert}}),
        json!({"tls": {"clientCaFile": ca.issue(spec("/CN=clients", CA)).cert}}),
        json!({"authorizers": {"x509": {"caFile": world.ca.cert}}}),
        json!({"authorizers": {"x509": {"caFile": world.ca.issue(spec("/CN=Devices", CA)).cert}}}),
    ] {
        assert_has!(world.start_error(change), "for devices alone");
    }
    // The first can be verified, and the others cannot.
    for key in ["ec -pkeyopt ec_paramgen_curve:P-521", "ec -pkeyopt ec_paramgen_curve:secp256k1", "rsa:1024"] {
        let above = Pair::root(&world.path(""), Spec { key, ..spec("/CN=Above", CA) });
        let below = above.issue(spec("/CN=Devices", CA));
        let change = json!({"tls": {"clientCaFile": above.cert}, "authorizers": {"x509": {"caFile": below.cert}}});
        assert_has!(world.start_error(change.clone()), "for devices alone");
        let file = world.config_file(&with(&world.config, change).to_string());
        assert_has!(world.admin(&format!("config check {}", file.display())).stdout, "for devices alone");
    }
}

#[test]
fn denies_a_mutual_tls_client_that_chains_to_the_device_ca_by_an_unlisted_intermediate() {
    let (mut world, ca) = world_with(json!({}));
    let middle = ca.issue(spec("/CN=middle", CA));
    let gate = middle.issue(spec("/CN=clients", CA));
    let client = gate.issue(spec(SUBJECT, CLIENT));
    write(&client.cert, [client.pem(), gate.pem(), middle.pem()].concat());
    let server = world.configure(json!({"tls": {"clientCaFile": gate.cert}})).start();
    server.refuses(join(&server, &client, SECRET), "403 invalid-proof");
}

#[test]
fn an_expired_device_ca_vouches_for_no_one() {
    let (mut world, _) = world_with(json!({}));
    let ca = Pair::root(&world.path(""), Spec { valid: (-9 * DAY, -DAY), ..spec("/CN=Devices", CA) });
    let server = world.configure(json!({"authorizers": {"x509": {"caFile": ca.cert}}})).start();
    assert_has!(
        server.refuses(join(&server, &ca.issue(spec(SUBJECT, CLIENT)), SECRET), "403 invalid-proof")["cause"],
        "the CA expired"
    );
}

#[test]
fn refuses_a_ca_file_or_a_rule_that_could_not_work_as_meant() {
    let (world, ca) = world_with(json!({"subject": "emailAddress=a@example.com,CN=metal-1"}));
    assert_has!(world.start_error(json!({})), "could never match");
    write(&ca.cert, ca.pem() + &ca.issue(spec("/CN=Rack 1", CA)).pem());
    assert_has!(world.start_error(json!({})), "also the CA above it");
}

#[test]
fn with_no_cloud_to_ask_the_admin_decides_who_follows() {
    let (world, ca) = world_with(json!({}));
    let server = world.start();
    let [old, new] = ["Old", "New"].map(|maker| ca.issue(spec(&format!("/O={maker}/CN=metal-1"), CLIENT)));
    let certificate = join(&server, &old, SECRET).send().ok()["clientCertificate"].take();
    assert_has!(
        server.refuses(join(&server, &new, OTHER_SECRET), "409 name-in-use")["detail"],
        "nodes release metal-1"
    );
    let server = world.administer(server, "release metal-1");
    join(&server, &new, OTHER_SECRET).send().ok();
    assert!(server.denies("metal-1", text(&certificate)));
    server.refuses(join(&server, &old, SECRET), "409 name-in-use");
}

mod cluster {
    use super::*;

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn machines_stop_renewing_once_their_ca_leaves_the_file() {
        let mut world = World::in_own_cluster("127.0.0.1");
        // The second CA has the name of the first, as in a rotation.
        let cas = ["/CN=Devices", "/CN=Devices", "/CN=Others"].map(|name| Pair::root(&world.path(""), spec(name, CA)));
        let file = world.path("devices.crt");
        write(&file, cas.each_ref().map(Pair::pem).concat());
        world.only("x509", json!({"caFile": file}), json!({}));
        let server = world.start();
        let pairs = [0, 1, 2].map(|at| {
            let device = cas[at].issue(spec(&format!("/CN=metal-{at}"), CLIENT));
            text(&join(&server, &device, SECRET).send().ok()["clientCertificate"]).to_owned() + &ANY_CSR.key
        });
        assert_has!(world.admin("config diff admin.yaml").ok(), "All 3 nodes");

        write(&file, cas[1].pem());
        let diff = world.admin("config diff admin.yaml");
        assert_eq!(diff.stdout.matches("no longer in authorizers.x509.caFile").count(), 2, "{diff:?}");
        server.shows("reloads_total{result=\"ok\"} 1");
        let verdicts = [0, 1, 2].map(|at| world.cluster().rotate(&pairs[at], &format!("metal-{at}")).err());
        assert_eq!(verdicts, [Some("NoLongerAdmitted".into()), None, Some("NoLongerAdmitted".into())]);
    }
}
