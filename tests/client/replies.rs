//! `node-join` checks a reply before it installs it. A relay passes on the real server's, with one thing changed.

use crate::support::double::Double;
use crate::support::http::Call;
use crate::support::pki::{CA, Pair, spec};
use crate::support::world::{named, node_join};
use crate::support::*;

fn relay(server: &Server, answer: impl Fn(Value) -> (u16, String) + Send + Sync + 'static) -> Double {
    let url = format!("{}/v1/join", server.url);
    let ca = server.world.ca.clone();
    let identity = ca.issue(spec("/CN=relay", "subjectAltName=IP:127.0.0.1"));
    Double::start_tls(&identity, move |_, body| answer(Call::get(&url, &ca.cert).post(body).send().value()))
}

#[test]
fn installs_nothing_from_a_reply_that_is_wrong_in_any_one_way() {
    let mut world = World::standalone();
    let server = world.rule(1, json!({"servingCertificate": true})).start();
    let world = server.world;
    let strangers = server.join(&with(&named("b"), json!({"servingCsr": pki::ANY_CSR.pem}))).send().ok();
    let other_ca = Pair::root(&world.path(""), spec("/CN=kubernetes", CA));
    let join = |credential: &str, change: Value| {
        let relay = relay(&server, move |reply| (200, with(&reply, change.clone()).to_string()));
        let flags = format!("--authorizer alwaysallow --node-name a --timeout 1s --credential {credential}");
        node_join(world, &relay.url, "node", &flags).run()
    };
    for (change, cause) in [
        (json!({"clientCertificate": null}), "clientCertificate"),
        (json!({"clientCertificate": strangers["clientCertificate"]}), "for another key"),
        (
            json!({"servingCertificate": strangers["servingCertificate"]}),
            "servingCertificate: the certificate is for another key",
        ),
        (json!({"nodeName": "b"}), "not for the node b"),
        (json!({"caBundle": other_ca.pem()}), "clientCertificate does not chain"),
        (json!({"caBundle": "none"}), "caBundle"),
        (json!({"nodeName": "a\nLD_PRELOAD=x"}), "not a valid reply"),
        (json!({"providerId": "$(reboot)"}), "not a valid reply"),
        (json!({"apiServer": "http://api.test"}), "not a valid reply"),
    ] {
        // What is no join reply at all may have come from something else, and is retried.
        assert_has!(join("certificate", change).exits(if cause == "not a valid reply" { 4 } else { 1 }), cause);
    }
    assert_has!(join("token", with(&strangers, json!({"token": "a.b\nc"}))).exits(1), "not a bootstrap token");
    assert!(
        world.path("node/var/lib/kubelet/pki").read_dir().unwrap().next().is_none()
            && !world.path("node/var/lib/node-authorizer/node.env").exists()
    );
    join("certificate", json!({"fromALaterVersion": true})).exits(0);
}

#[test]
fn only_the_servers_own_problem_is_final() {
    let world = World::standalone();
    let server = world.start();
    let problem = |status: u16| {
        json!({"status": status, "reason": "from-a-later-version", "detail": "\u{1b}[2J\nforged"}).to_string()
    };
    for (status, body, exit) in [
        (403, "<h1>Forbidden".into(), 4),
        (200, "maintenance".into(), 4),
        (403, problem(403), 3),
        (400, problem(400), 1),
        (409, problem(409), 4),
    ] {
        let relay = relay(&server, move |_| (status, body.clone()));
        let output = node_join(&world, &relay.url, "node", "--authorizer alwaysallow --node-name a --timeout 2s")
            .run()
            .exits(exit);
        assert!(output.lines().all(|line| line.starts_with("node-join: ")) && !output.contains('\u{1b}'), "{output}");
    }
}
