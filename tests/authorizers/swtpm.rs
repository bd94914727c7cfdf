//! `tpm`, against swtpm. Each half of the challenge is also checked against tpm2-tools.

use std::sync::{Arc, Mutex};

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::support::double::Double;
use crate::support::pki::{ANY_CSR, CA, Pair, spec};
use crate::support::swtpm::Swtpm;
use crate::support::*;

const PAGE: &str = include_str!("../../docs/reference/no-cloud.md");
const ENDORSEMENT_USAGE: &str = "extendedKeyUsage=2.23.133.8.1";

/// Leaves the high-range P-384 key as the only one with a certificate.
const REMOVE_RSA_CERTIFICATE: &str = "tpm2_nvundefine -C platform 0x01c00002";

fn join(server: &Server, root: &str, tpm: &Swtpm, flags: &str) -> process::Finished {
    server.node_join(root, &format!("{} {flags}", tpm.flag())).run()
}

fn hash_by_tools(tpm: &Swtpm, handle: &str) -> String {
    let script = format!("tpm2_readpublic -c {handle} -f der -o ek.der >/dev/null; sha256sum ek.der");
    tpm.shell(&script).run().ok()[..64].to_owned()
}

/// A first request, with the keys that the manual's commands make.
fn first_round(tpm: &Swtpm) -> Value {
    let proof = tpm.shell(block(PAGE, "tpm2_createek")).run().ok();
    json!({"authorizer": "tpm", "joinSecret": SECRET, "clientCsr": ANY_CSR.pem, "proof": proof})
}

fn with_proof(request: &Value, changes: Value) -> Value {
    with(request, json!({"proof": with(&serde_json::from_str(text(&request["proof"])).unwrap(), changes).to_string()}))
}

fn second_round(server: &Server, tpm: &Swtpm, first: &Value) -> Value {
    let challenge = server.join(first).send().problem("409 challenge")["challenge"].take();
    let mut shell = tpm.shell(block(PAGE, "tpm2_activatecredential"));
    let answer = shell.env("DATA", text(&challenge["data"])).env("BINDING", binding("prod", first)).run().ok();
    with(&with_proof(first, json!({"answer": answer})), json!({"challengeState": challenge["state"]}))
}

#[test]
#[ignore = "needs swtpm: use tests/run"]
fn joins_with_the_low_range_rsa_key_and_the_high_range_ecc_key_whether_or_not_they_are_persistent() {
    let tpm = Swtpm::manufactured();
    let mut world = World::standalone();
    world.only("tpm", json!({"caFile": tpm.path("ca/issuercert.pem")}), json!({"ca": "swtpm-localca"}));
    // swtpm's CA certifies as makers do, and is on no list of them.
    let server = world.start();
    assert_has!(join(&server, "node", &tpm, "").exits(3), "no-rule-matched");
    assert_has!(server.audit().last().unwrap()["cause"], "certificate is maker-profile");
    drop(server);
    let server = world.configure(json!({"authorizers": {"tpm": {"caUsesMakerProfile": true}}})).start();
    for (handle, then) in [("0x81010001", REMOVE_RSA_CERTIFICATE), ("0x81010016", "true")] {
        let hash = hash_by_tools(&tpm, handle);
        assert_eq!(tpm.hash(""), hash);
        assert_has!(join(&server, handle, &tpm, "").exits(0), format!("joined as tpm-{}", &hash[..12]));
        tpm.shell(&format!("tpm2_evictcontrol -c {handle}")).run().ok();
        assert_has!(join(&server, handle, &tpm, "--force").exits(0), format!("joined as tpm-{}", &hash[..12]));
        tpm.shell(then).run().ok();
    }
    assert_eq!(tpm.shell("tpm2_getcap handles-transient; tpm2_getcap handles-loaded-session").run().ok(), "");
}

#[test]
#[ignore = "needs swtpm: use tests/run"]
fn the_client_answers_a_challenge_that_tpm2_tools_made() {
    let tpm = Swtpm::manufactured();
    let world = World::standalone();
    let maker = Swtpm::blank();
    let verdicts = Arc::new(Mutex::new(Vec::new()));
    let seen = verdicts.clone();
    let identity = world.ca.issue(spec("/CN=server", "subjectAltName=IP:127.0.0.1"));
    let double = Double::start_tls(&identity, move |head, body| {
        if head.uri.path() == "/v1/info" {
            return (
                200,
                json!({"clusterName": "prod", "apiServer": "https://a", "caBundle": "", "authorizers": ["tpm"], "version": "1", "sourceAddress": ""}).to_string(),
            );
        }
        let request: Value = serde_json::from_str(&body).unwrap();
        let proof: Value = serde_json::from_str(text(&request["proof"])).unwrap();
        if let Some(answer) = proof["answer"].as_str() {
            let expected = pki::openssl("mac -digest SHA256 -macopt key:a-credential HMAC", &binding("prod", &request));
            seen.lock().unwrap().push(expected.trim().eq_ignore_ascii_case(answer));
            return (403, json!({"status": 403, "reason": "no-rule-matched"}).to_string());
        }
        for (file, field) in [("ek.pub", "endorsementKey"), ("ak.pub", "attestationKey")] {
            write(maker.path(file), BASE64_STANDARD.decode(text(&proof[field])).unwrap());
        }
        let script = "printf a-credential >secret
            tpm2_makecredential -u ek.pub -s secret -n 000b$(tail -c +3 ak.pub | sha256sum | cut -c-64) -o out >/dev/null
            base64 -w0 out";
        let challenge = json!({"data": maker.shell(script).run().ok(), "state": "any"});
        (409, json!({"status": 409, "reason": "challenge", "challenge": challenge}).to_string())
    });
    for before in ["true", REMOVE_RSA_CERTIFICATE] {
        tpm.shell(before).run().ok();
        world::node_join(&world, &double.url, "node", &format!("{} --timeout 60s", tpm.flag())).run().exits(3);
    }
    assert_eq!(*verdicts.lock().unwrap(), [true, true]);
}

#[test]
#[ignore = "needs swtpm: use tests/run"]
fn an_answer_by_tpm2_tools_is_good_only_for_its_own_keys_and_request() {
    let [tpm, other] = [(); 2].map(|()| Swtpm::blank());
    let mut world = World::standalone();
    let hash = tpm.hash("");
    world.only("tpm", json!({"names": {&hash: "rack1-u7"}}), json!({"endorsementKey": hash}));
    let server = world.start();
    let first = first_round(&tpm);
    let second = second_round(&server, &tpm, &first);
    let keys: Value = serde_json::from_str(text(&first["proof"])).unwrap();
    let others = second_round(&server, &other, &first_round(&other));
    let mut exportable = BASE64_STANDARD.decode(text(&keys["attestationKey"])).unwrap();
    exportable[9] &= !2;
    let ca = Pair::root(&world.path(""), spec("/CN=CA", CA));
    let certificate = BASE64_STANDARD.encode(pem::parse(ca.pem()).unwrap().contents());
    for (request, cause) in [
        (with(&second, json!({"joinSecret": OTHER_SECRET})), "its answer is wrong"),
        (
            with(&second, json!({"challengeState": format!("{}9", text(&second["challengeState"]))})),
            "its answer is wrong",
        ),
        (with_proof(&second, json!({"answer": ""})), "its answer is wrong"),
        (with_proof(&others, json!({"endorsementKey": keys["endorsementKey"]})), "its answer is wrong"),
        (with_proof(&second, json!({"certificates": [certificate]})), "not for its endorsement key"),
        (with_proof(&second, json!({"certificates": ["AAAA"]})), "not valid X.509"),
        (with_proof(&first, json!({"attestationKey": BASE64_STANDARD.encode(exportable)})), "fixed to a TPM"),
        (with_proof(&first, json!({"endorsementKey": keys["attestationKey"]})), "endorsementKey: its attributes"),
        (with_proof(&first, json!({"endorsementKey": "AAE="})), "it ends too soon"),
        (with(&first, json!({"proof": hash})), "must be JSON"),
    ] {
        assert_has!(server.refuses(server.join(&request), "403 invalid-proof")["detail"], cause);
    }
    server.refuses(server.join(&others), "403 no-rule-matched");
    server.join(&with(&second, json!({"challengeState": "another-key.1"}))).send().problem("409 challenge");
    assert_eq!(server.join(&second).send().ok()["nodeName"], "rack1-u7");
    // A second round is no refusal.
    assert!(!world.admin("why -o json --config admin.yaml").ok().contains(r#""reason": "challenge""#));
}

#[test]
#[ignore = "needs swtpm: use tests/run"]
fn a_makers_certificate_gets_a_machine_only_as_far_as_the_approval_list() {
    let [tpm, uncertified] = [(); 2].map(|()| Swtpm::blank());
    let mut world = World::standalone();
    let maker = Pair::root(&world.path(""), spec("/O=Infineon Technologies AG/CN=Root", CA));
    let flag = tpm.certify("rsa", &maker.issue(spec("/CN=Factory", CA)), ENDORSEMENT_USAGE, -1);
    world.only("tpm", json!({"makerCaFile": maker.cert}), json!({"maker": "Infineon Technologies AG"}));
    assert_has!(world.start_error(json!({})), "or match on endorsementKey or ca");
    world.rule(0, json!({"sourceAddress": "127.0.0.1"}));
    assert_has!(world.start_error(json!({"authorizers": {"tpm": {"caFile": maker.cert}}})), "is a maker's CA");
    let server = world.start();
    assert_has!(join(&server, "other", &uncertified, "").exits(3), "no-rule-matched");
    assert_has!(join(&server, "node", &tpm, &format!("{flag} --timeout 4s")).exits(4), "approval-pending");
    let hash = tpm.hash(&flag);
    assert_has!(world.nodes("pending").ok(), format!("{}-{}", &hash[..5], &hash[5..10]));
    world.nodes(&format!("approve {hash} --name metal-1")).ok();
    assert_has!(join(&server, "node", &tpm, &flag).exits(0), "joined as metal-1");
}

#[test]
#[ignore = "needs swtpm: use tests/run"]
fn the_operators_ca_admits_only_a_current_endorsement_certificate_and_only_while_it_is_trusted() {
    let [tpm, other] = [(); 2].map(|()| Swtpm::blank());
    let mut world = World::standalone();
    let [ca, lookalike] = [(); 2].map(|()| Pair::root(&world.path(""), spec("/CN=Acme TPM CA", CA)));
    let not_a_ca = ca.issue(spec("/CN=web", "basicConstraints=CA:FALSE"));
    world.only("tpm", json!({"caFile": ca.cert}), json!({"ca": "Acme TPM CA"}));
    let server = world.start();
    for (issuer, extensions, days) in [
        (&lookalike, ENDORSEMENT_USAGE, 1),
        (&not_a_ca, ENDORSEMENT_USAGE, 1),
        (&ca, pki::CLIENT, 1),
        (&ca, ENDORSEMENT_USAGE, -1),
    ] {
        assert_has!(
            join(&server, "node", &tpm, &tpm.certify("ecc", issuer, extensions, days)).exits(3),
            "no-rule-matched"
        );
    }
    let flag = tpm.certify("ecc", &ca, ENDORSEMENT_USAGE, 1);
    assert_has!(
        join(&server, "other", &other, &format!("{flag} --timeout 2s")).exits(4),
        "is not for any of this TPM's"
    );
    join(&server, "node", &tpm, &flag).exits(0);
    drop(server);
    world.admin("config diff admin.yaml").ok();
    world.configure(json!({"authorizers": {"tpm": {"caFile": lookalike.cert}}}));
    assert_has!(world.admin("config diff admin.yaml").stdout, "ca is missing");
    assert_has!(
        world.rule(0, json!({"match": {"ca": "Acme"}})).admin("doctor --config admin.yaml").stdout,
        "no CA in caFile has that common name"
    );
}

#[test]
#[ignore = "needs swtpm: use tests/run"]
fn a_ca_on_any_curve_that_tls_takes_is_verified() {
    for curve in ["P-256", "P-384", "P-521"] {
        let tpm = Swtpm::blank();
        let mut world = World::standalone();
        let key = &format!("ec -pkeyopt ec_paramgen_curve:{curve}");
        let ca = Pair::root(&world.path(""), pki::Spec { key, ..spec("/CN=Acme TPM CA", CA) });
        let flag = tpm.certify_with("ecc", &ca, ENDORSEMENT_USAGE, "-days 1 -sha512");
        let server = world.only("tpm", json!({"caFile": ca.cert}), json!({"ca": "Acme TPM CA"})).start();
        join(&server, "node", &tpm, &flag).exits(0);
    }
}

#[test]
#[ignore = "needs swtpm: use tests/run"]
fn an_index_that_cannot_be_read_or_a_template_that_cannot_be_used_stops_nothing() {
    let tpm = Swtpm::manufactured();
    let hash = tpm.hash("");
    let define = |index: &str, flags: &str, contents: &str| {
        format!("tpm2_nvdefine -C platform {index} {flags}; {contents} | tpm2_nvwrite -C platform -i - {index}\n")
    };
    // A chain that needs a password, a chain for the platform alone, and a template for RSA of 7 bits.
    let template = "0001000B000300B20000000600800043001000070000000000 00";
    let script = [
        define("0x01c00100", "-s 4 -p secret -a 'ppwrite|authread|no_da|platformcreate'", "printf abcd"),
        define("0x01c00101", "-s 4 -a 'ppwrite|ppread|platformcreate'", "printf abcd"),
        define(
            "0x01c00004",
            "-s 26 -a 'ppwrite|authread|platformcreate'",
            &format!("echo {template} | basenc -di --base16"),
        ),
        "tpm2_evictcontrol -c 0x81010001".to_owned(),
    ];
    tpm.shell(&script.concat()).run().ok();
    assert_eq!(tpm.hash(""), hash);
}

#[test]
#[ignore = "needs swtpm: use tests/run"]
fn a_reinstalled_machine_gets_back_in_only_if_its_rule_allows_and_it_is_not_revoked() {
    let tpm = Swtpm::blank();
    let mut world = World::standalone();
    let hash = tpm.hash("");
    let name = format!("tpm-{}", &hash[..12]);
    world.only("tpm", json!({}), json!({"endorsementKey": hash}));
    // A rule that needs an approval does not stand in the way of a later one.
    let listed = world.config["rules"][0].clone();
    let unknown = json!({"name": "unknown", "authorizer": "tpm", "sourceAddress": "127.0.0.1"});
    let server = world.start_from(&with(&world.config, json!({"rules": [unknown, listed]})).to_string());
    join(&server, "first", &tpm, "").exits(0);
    assert_has!(join(&server, "second", &tpm, "").exits(3), "already-joined");
    drop(server);

    let server = world.rule(0, json!({"newSecretAfterReinstall": true})).start();
    join(&server, "second", &tpm, "").exits(0);
    let denies = |root: &str| {
        server.denies(&name, &read(server.world.path(root).join("var/lib/kubelet/pki/kubelet-client-current.pem")))
    };
    assert!(denies("first") && !denies("second"));
    server.world.nodes(&format!("revoke {}", &hash[..25])).ok();
    assert_has!(join(&server, "third", &tpm, "").exits(3), "revoked");
    server.world.nodes(&format!("release {name} --keep-secret")).ok();
    drop(server);

    // Being on record is no approval: without its hash, the node does not fall through to a rule that needs one.
    write(world.path("hash"), format!("\u{feff}{hash}\r\n"));
    assert_has!(
        world.admin("explain --authorizer tpm --proof hash --config admin.yaml").ok(),
        format!("nodeName: {name}")
    );
    world.rule(0, json!({"match": {"endorsementKey": null}, "sourceAddress": "127.0.0.1"}));
    assert_has!(world.admin("config diff admin.yaml").stdout, "approval-pending");
    world.start().shows("nodes_reviewed{finding=\"refused\"} 1");
    assert_has!(join(&world.start(), "second", &tpm, "--force --timeout 4s").exits(4), "approval-pending");
}

#[test]
#[ignore = "needs swtpm: use tests/run"]
fn says_what_is_wrong_with_the_device_or_its_password_and_writes_to_no_file() {
    let tpm = Swtpm::blank();
    let mut world = World::standalone();
    world.only("tpm", json!({}), json!({"endorsementKey": tpm.hash("")}));
    let server = world.start();
    write(world.path("notes"), "mine");
    for (name, cause) in [("notes", "neither a character device nor a socket"), ("missing", "No such file")] {
        let flags = format!("--tpm {} --timeout 2s", world.path(name).display());
        assert_has!(server.node_join("node", &flags).run().exits(4), cause);
    }
    assert_eq!(read(world.path("notes")), "mine");
    tpm.shell("tpm2_changeauth -c endorsement 'open sesame'").run().ok();
    assert_has!(join(&server, "node", &tpm, "").exits(2), "give its password with --tpm-password-file");
    write(world.path("password"), "open sesame\r\n");
    join(&server, "node", &tpm, &format!("--tpm-password-file {}", world.path("password").display())).exits(0);
}

mod cluster {
    use super::*;

    #[test]
    #[ignore = "needs swtpm and a control plane: use tests/run"]
    fn any_replica_with_the_key_finishes_a_challenge_and_the_node_renews() {
        let tpm = Swtpm::blank();
        let mut world = World::in_own_cluster("127.0.0.1");
        world.only("tpm", json!({}), json!({"endorsementKey": tpm.hash("")}));
        assert_has!(world.start_error(json!({})), "replicas need the same key");
        world.configure(json!({"authorizers": {"tpm": {"challengeKeyFile": "key"}}}));
        write(world.path("key"), "short");
        assert_has!(world.start_error(json!({})), "fewer than 32 characters");
        write(world.path("key"), pki::openssl("rand -hex 32", ""));
        let [one, other] = [(); 2].map(|()| world.start());
        let second = second_round(&one, &tpm, &first_round(&tpm));
        let reply = other.join(&second).send().ok();
        let pair = format!("{}{}", text(&reply["clientCertificate"]), ANY_CSR.key);
        world.cluster().rotate(&pair, text(&reply["nodeName"])).unwrap();
        write(world.path("key"), pki::openssl("rand -hex 32", ""));
        until("the new key", || other.join(&second).send().status == 409);
    }
}
