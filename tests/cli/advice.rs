//! A refusal that advises a command is cured by running that command as it is printed.

use crate::support::http::Call;
use crate::support::world::named;
use crate::support::*;

/// The first command in backticks in the detail of the refusal that `call` gets.
#[track_caller]
fn advice(call: Call, expected: &str) -> String {
    text(&call.send().problem(expected)["detail"]).split('`').nth(1).unwrap().to_owned()
}

fn follow<'a>(server: Server<'a>, advice: &str) -> Server<'a> {
    server.world.administer(server, advice.strip_prefix("node-authorizer nodes ").unwrap())
}

on_both_ledgers! {
    fn for_a_lost_secret_a_closed_window_and_a_revocation(world) {
        let late = world.launch(|it| it.launched_at = minutes_ago(600));
        let with_new_secret = |server: &Server| server.join_with(&late, json!({"joinSecret": OTHER_SECRET}));
        let server = world.start();
        let release = advice(server.join_as(&late), "403 join-window-closed");
        let server = follow(server, &release);
        server.join_as(&late).send().ok();

        let release = advice(with_new_secret(&server), "403 already-joined");
        let server = follow(server, &release);
        with_new_secret(&server).send().ok();

        let server = world.administer(server, &format!("revoke {}", late.dns_name));
        let release = advice(with_new_secret(&server), "403 revoked");
        with_new_secret(&follow(server, &release)).send().ok();
    }

    fn for_a_name_whose_owner_has_no_cloud(world) {
        let newcomer = world.launch(|_| {});
        let server = world.start();
        server.join(&named(&newcomer.dns_name)).send().ok();
        let release = advice(server.join_as(&newcomer), "409 name-in-use");
        follow(server, &release).join_as(&newcomer).send().ok();
    }
}

mod cluster {
    use super::*;
    use crate::support::pki::{CLIENT, spec};

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn for_a_stale_node_with_no_record() {
        let world = World::in_shared_cluster();
        let server = world.start();
        let instance = world.launch(|_| {});
        let name = &instance.dns_name;
        world.cluster().register(name, "aws:///eu-west-1a/i-0dead");
        assert_has!(world.nodes(&format!("release {name}")).exits(1), format!("`kubectl delete node {name}`"));
        assert_eq!(world.cluster().record(name), None);
        world.cluster().shell(&advice(server.join_as(&instance), "409 name-in-use")).ok();
        server.join_as(&instance).send().ok();
    }

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn for_a_running_node_with_no_record() {
        let world = World::in_shared_cluster();
        let server = world.start();
        let instance = world.launch(|_| {});
        world.cluster().register(&instance.dns_name, &instance.provider_id());
        let pair = world.ca.issue(spec(&format!("/O=system:nodes/CN=system:node:{}", instance.dns_name), CLIENT));
        let bind = |server: &Server| server.call("/v1/bind").identity(&pair).json(&json!({"joinSecret": SECRET}));
        let adopt = advice(bind(&server), "403 not-adopted");
        bind(&follow(server, &adopt)).send().ok();
    }
}
