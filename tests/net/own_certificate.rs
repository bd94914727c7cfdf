//! `tls.names`: the server issues and renews its own certificate.

use crate::support::clock::Clock;
use crate::support::process::command;
use crate::support::*;

fn served(server: &Server) -> String {
    pki::openssl(
        "x509",
        &command("openssl").words(&format!("s_client -connect 127.0.0.1:{}", server.port)).run().stdout,
    )
}

#[test]
fn renews_before_expiry_and_keeps_its_names_from_nodes() {
    let mut world = World::standalone();
    let tls =
        json!({"certFile": null, "keyFile": null, "names": ["join.example", "127.0.0.1"], "certificateTtl": "10s"});
    let server = world.configure(json!({"tls": tls})).start();
    let first = served(&server);
    assert_eq!(pki::alternative_names(&first), ["join.example", "127.0.0.1"]);
    assert_has!(pki::x509(&first, "-text"), "P-256");
    assert!(!pki::verifies(&first, &server.world.ca.cert, "sslclient"));
    server.refuses(server.join(&world::named("join.example")), "403 name-not-allowed");

    let second = eventually("a renewal", || Some(served(&server)).filter(|now| *now != first));
    assert_ne!(pki::x509(&first, "-pubkey"), pki::x509(&second, "-pubkey"));
    assert!(pki::validity(&second)[1] > pki::validity(&first)[1]);
    server.node_join("node", "--authorizer alwaysallow --node-name a").run().exits(0);
}

#[test]
fn is_replaced_when_a_clock_that_was_ahead_is_corrected() {
    let mut world = World::standalone();
    world.configure(json!({"tls": {"certFile": null, "keyFile": null, "names": "127.0.0.1"}}));
    let (server, clock) = Clock::start_server(&world, 3600);
    assert_has!(server.call("/readyz").send().body, "not yet valid");
    clock.set(0);
    until("a certificate that is valid now", || server.is_ready());
}
