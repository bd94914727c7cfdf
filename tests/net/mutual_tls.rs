//! Mutual TLS gates joins, and nothing else.

use crate::support::pki::{CA, CLIENT, Pair, Spec, spec};
use crate::support::world::named;
use crate::support::*;

fn gated() -> (World, Pair) {
    let mut world = World::standalone();
    let ca = Pair::root(&world.path(""), spec("/CN=clients", CA));
    world.configure(json!({"tls": {"clientCaFile": ca.cert, "clientCommonName": "joiner"}}));
    (world, ca)
}

#[test]
fn admits_the_right_certificate_under_each_tls_version() {
    let (world, ca) = gated();
    let server = world.start();
    let client = ca.issue(spec("/CN=joiner", CLIENT));
    for version in ["1.2", "1.3"] {
        server.join(&named("a")).identity(&client).args(["--tls-max", version]).send().ok();
    }
}

#[test]
fn denies_any_other_certificate_or_none() {
    let (world, ca) = gated();
    let server = world.start();
    server.refuses(server.join(&named("a")), "403 untrusted-client");
    let by_curl =
        server.call("/v1/kubeconfig/alwaysallow?nodeName=a").header(&format!("Join-Secret: {SECRET}")).post("");
    server.refuses(by_curl, "403 untrusted-client");
    for client in [
        world.ca.issue(spec("/CN=joiner", CLIENT)),
        Pair::root(&world.path(""), spec("/CN=clients", CA)).issue(spec("/CN=joiner", CLIENT)),
        ca.issue(spec("/CN=other", CLIENT)),
        ca.issue(spec("/CN=joiner/CN=other", CLIENT)),
        ca.issue(spec("/CN=joiner", "extendedKeyUsage=serverAuth")),
        ca.issue(Spec { valid: (-9 * DAY, -DAY), ..spec("/CN=joiner", CLIENT) }),
    ] {
        server.refuses(server.join(&named("a")).identity(&client), "403 untrusted-client");
    }
}

#[test]
fn a_certificate_that_is_not_valid_yet_is_a_retry() {
    let (world, ca) = gated();
    let server = world.start();
    let early = ca.issue(Spec { valid: (DAY, 9 * DAY), ..spec("/CN=joiner", CLIENT) });
    server.refuses(server.join(&named("a")).identity(&early), "503 clock-skew");
}

#[test]
fn health_and_info_need_no_certificate() {
    let (world, _) = gated();
    let server = world.start();
    assert_eq!(server.call("/healthz").send().status, 200);
    let info = json!({
        "clusterName": "prod", "apiServer": "https://api.test", "caBundle": world.ca.pem(),
        "authorizers": ["alwaysallow", "aws"], "sourceAddress": "127.0.0.1", "version": env!("CARGO_PKG_VERSION"),
    });
    assert_eq!(server.call("/v1/info").send().ok(), info);
}

#[test]
fn node_join_presents_its_certificate() {
    let (world, ca) = gated();
    let server = world.start();
    let client = ca.issue(spec("/CN=joiner", CLIENT));
    let join = || server.node_join("node", "--authorizer alwaysallow --node-name a");
    assert_has!(join().run().exits(3), "untrusted-client");
    assert_has!(
        join().arg("--tls-cert").arg(&client.cert).arg("--tls-key").arg(&ca.key).run().exits(1),
        "is not a usable key for"
    );
    join().arg("--tls-cert").arg(&client.cert).arg("--tls-key").arg(&client.key).run().exits(0);
}
