//! Which CAs can sign, and which are refused at start-up.

use crate::support::pki::{CA, P256, P384, Pair, RSA, Spec, openssl, spec, validity, verifies};
use crate::support::world::named;
use crate::support::*;

fn signer(ca: &Pair, bundle: &Pair) -> Value {
    json!({"signer": {"local": {"certFile": ca.cert, "keyFile": ca.key}}, "cluster": {"caFile": bundle.cert}})
}

fn certificate(world: &mut World, ca: &Pair, bundle: &Pair) -> String {
    text(&world.configure(signer(ca, bundle)).start().join(&named("a")).send().ok()["clientCertificate"]).to_owned()
}

#[test]
fn takes_each_kind_and_format_of_key() {
    let mut world = World::standalone();
    for (key, flag, label) in [
        (RSA, "-traditional", "RSA PRIVATE KEY"),
        (RSA, "", "BEGIN PRIVATE KEY"),
        (P256, "-traditional", "EC PRIVATE KEY"),
        (P256, "", "BEGIN PRIVATE KEY"),
        (P384, "-traditional", "EC PRIVATE KEY"),
    ] {
        let ca = Pair::root(&world.path(""), Spec { key, ..spec("/C=DE/O=Acme/CN=kubernetes", CA) });
        write(&ca.key, openssl(&format!("pkey {flag}"), &read(&ca.key)));
        assert_has!(read(&ca.key), label);
        assert!(verifies(&certificate(&mut world, &ca, &ca), &ca.cert, "sslclient"), "{key} {label}");
    }
}

#[test]
fn signs_with_a_ca_whose_name_repeats_or_combines_attributes() {
    let mut world = World::standalone();
    for subject in ["/DC=com/DC=example/CN=ca", "/O=a+CN=ca", "/OU=a/OU=b/emailAddress=ca@example.com"] {
        let ca = Pair::root(&world.path(""), spec(subject, CA));
        assert!(verifies(&certificate(&mut world, &ca, &ca), &ca.cert, "sslclient"), "{subject}");
    }
}

#[test]
fn an_intermediate_is_sent_with_the_certificate() {
    let mut world = World::standalone();
    let root = world.ca.clone();
    let upper = root.issue(spec("/CN=upper", CA));
    let lower = upper.issue(spec("/CN=lower", CA));
    write(&lower.cert, [root.pem(), lower.pem(), upper.pem()].concat());
    let chain = certificate(&mut world, &lower, &root);
    assert_eq!(chain.matches("BEGIN CERTIFICATE").count(), 3);
    assert!(verifies(&chain, &root.cert, "sslclient"));
}

#[test]
fn an_intermediate_can_be_the_whole_bundle() {
    let mut world = World::standalone();
    let ca = world.ca.issue(spec("/CN=cluster", CA));
    assert!(verifies(&certificate(&mut world, &ca, &ca), &world.ca.cert, "sslclient"));
}

#[test]
fn no_certificate_outlives_any_ca_above_it() {
    let mut world = World::standalone();
    let root = Pair::root(&world.path(""), Spec { valid: (-DAY, 3 * DAY), ..spec("/CN=root", CA) });
    let ca = root.issue(spec("/CN=intermediate", CA));
    for signing in [&root, &ca] {
        assert_eq!(validity(&certificate(&mut world, signing, &root))[1], validity(&root.pem())[1]);
    }
}

#[test]
fn refuses_a_ca_that_cannot_issue() {
    let world = World::standalone();
    for (spec, cause) in [
        (spec("/CN=leaf", "basicConstraints=CA:FALSE"), "it is not a CA"),
        (spec("/CN=ca", "basicConstraints=CA:TRUE keyUsage=digitalSignature"), "keyCertSign"),
        (spec("/CN=ca", "basicConstraints=CA:TRUE extendedKeyUsage=serverAuth"), "extended key usage"),
        (Spec { valid: (-9 * DAY, -2 * DAY), ..spec("/CN=ca", CA) }, "it expired at"),
        (Spec { valid: (2 * DAY, 9 * DAY), ..spec("/CN=ca", CA) }, "it is not valid until"),
        (Spec { key: "rsa:1024", ..spec("/CN=ca", CA) }, "at least 2048 bits"),
    ] {
        let ca = Pair::root(&world.path(""), spec);
        assert_has!(world.start_error(signer(&ca, &ca)), cause);
    }
}

#[test]
fn refuses_a_ca_that_nodes_would_not_trust() {
    let world = World::standalone();
    let namesake = Pair::root(&world.path(""), spec("/CN=kubernetes", CA));
    assert_has!(world.start_error(signer(&namesake, &world.ca)), "does not chain to cluster.caFile");
    let orphan = world.ca.issue(spec("/CN=upper", CA)).issue(spec("/CN=lower", CA));
    assert_has!(world.start_error(signer(&orphan, &world.ca)), "does not chain to cluster.caFile");
}

#[test]
fn refuses_a_key_that_is_wrong_or_encrypted() {
    let world = World::standalone();
    let other = Pair::root(&world.path(""), spec("/CN=other", CA));
    let error = || world.start_error(json!({"signer": {"local": {"keyFile": other.key}}}));
    assert_has!(error(), "no certificate in it is for the signing key");
    write(&other.key, openssl("pkey -aes256 -passout pass:secret", &read(&world.ca.key)));
    assert_has!(error(), "the key is encrypted");
}

#[test]
fn refuses_an_intermediate_that_its_root_does_not_allow() {
    let world = World::standalone();
    let root = Pair::root(&world.path(""), spec("/CN=root", "basicConstraints=CA:TRUE,pathlen:0"));
    assert_has!(world.start_error(signer(&root.issue(spec("/CN=intermediate", CA)), &root)), "path length");
}

#[test]
fn issues_nothing_that_name_constraints_forbid() {
    let mut world = World::standalone();
    let ca = Pair::root(
        &world.path(""),
        spec("/CN=root", "basicConstraints=CA:TRUE nameConstraints=permitted;DNS:internal"),
    );
    world.configure(signer(&ca, &ca));
    let server = world.start();
    server.join_as(&world.launch(|_| {})).send().ok();
    let outside = world.launch(|it| it.dns_name = "node.example".into());
    assert_has!(server.refuses(server.join_as(&outside), "503 signer-unavailable")["cause"], "name constraints");
}

#[test]
fn a_ca_that_expires_under_a_running_server_makes_it_unready() {
    let mut world = World::standalone();
    let ca = Pair::root(&world.path(""), Spec { valid: (-DAY, 5), ..spec("/CN=root", CA) });
    world.configure(signer(&ca, &ca));
    let server = world.start_from(&world.config.to_string());
    until("the CA to expire", || server.call("/readyz").send().body.contains("the CA has expired"));
    server.refuses(server.join(&named("a")), "503 signer-unavailable");
}
