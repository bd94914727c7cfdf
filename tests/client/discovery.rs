//! How `node-join` comes to trust the server.

use std::sync::{Arc, Mutex};

use crate::support::double::Double;
use crate::support::pki::{CA, Pair, spec};
use crate::support::process::{Finished, NODE_JOIN, command};
use crate::support::*;

fn join(world: &World, url: &str, flags: &str) -> Finished {
    let usual = format!("--server {url} --root node --authorizer alwaysallow --node-name a --force --timeout 1s");
    command(NODE_JOIN).current_dir(world.path("")).words(&usual).words(flags).run()
}

/// By the command in kubeadm's manual.
fn pin(ca: &Pair) -> String {
    let script =
        "openssl x509 -pubkey -noout | openssl pkey -pubin -outform der | openssl dgst -sha256 -hex | sed 's/^.* //'";
    format!("--ca-cert-hash sha256:{}", command("sh").args(["-c", script]).feed(ca.pem()).ok())
}

#[test]
fn by_the_hash_of_the_cas_key() {
    let world = World::standalone();
    let server = world.start();
    let other = Pair::root(&world.path(""), spec("/CN=other", CA));
    assert_has!(join(&world, &server.url, &pin(&other)).exits(4), "none of its CAs has the key");
    assert_eq!(server.audit().len(), 0);
    join(&world, &server.url, &format!("{} {}", pin(&other), pin(&world.ca))).exits(0);
}

#[test]
fn an_impostor_that_shows_the_pinned_ca_beside_its_own_gets_no_proof() {
    let world = World::standalone();
    let own = Pair::root(&world.path(""), spec("/CN=kubernetes", CA));
    let paths = Arc::new(Mutex::new(Vec::new()));
    let info =
        with(&world.start().call("/v1/info").send().ok(), json!({"caBundle": world.ca.pem() + &own.pem()})).to_string();
    let seen = paths.clone();
    let impostor = Double::start_tls(&own.issue(spec("/CN=server", "subjectAltName=IP:127.0.0.1")), move |head, _| {
        seen.lock().unwrap().push(head.uri.to_string());
        (200, info.clone())
    });
    assert_has!(join(&world, &impostor.url, &pin(&world.ca)).exits(4), "certificate");
    paths.lock().unwrap().dedup();
    assert_eq!(*paths.lock().unwrap(), ["/v1/info"]);
}

#[test]
fn by_a_discovery_file() {
    let world = World::standalone();
    let server = world.start();
    let data = pki::openssl("base64 -A", &world.ca.pem());
    write(world.path("pki/ca.crt"), world.ca.pem());
    for text in [
        format!("apiVersion: v1\nkind: Config\nclusters:\n- cluster:\n    certificate-authority-data: {data}\n  name: \"\"\ncontexts: null\n"),
        "current-context: b\ncontexts: [{name: b, context: {cluster: b}}]\nclusters: [{name: a}, {name: b, cluster: {certificate-authority: ca.crt}}]".into(),
    ] {
        for end in ["", "\n---\n"] {
            write(world.path("pki/discovery.conf"), format!("{text}{end}"));
            join(&world, &server.url, "--discovery-file pki/discovery.conf").exits(0);
        }
        write(world.path("pki/discovery.conf"), text.replace("cluster:", "cluster:\u{a0}"));
        assert_has!(join(&world, &server.url, "--discovery-file pki/discovery.conf").exits(1), "a no-break space");
    }
    write(world.path("pki/discovery.conf"), "clusters: [{cluster: {insecure-skip-tls-verify: true}}]");
    assert_has!(join(&world, &server.url, "--discovery-file pki/discovery.conf").exits(1), "no certificate-authority");
}

#[test]
fn needs_exactly_one_way() {
    let world = World::standalone();
    for (flags, cause) in [
        ("", "--ca-file"),
        ("--ca-file a --discovery-file b", "cannot be used with"),
        ("--ca-cert-hash abc", "64 hexadecimal"),
    ] {
        assert_has!(join(&world, "https://127.0.0.1:9", flags).exits(2), cause);
    }
}
