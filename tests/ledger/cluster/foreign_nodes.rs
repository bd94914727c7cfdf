//! A Node that did not join through us keeps its name.

use crate::support::world::named;
use crate::support::*;

fn create_node(world: &World, name: &str, rest: Value) {
    world.cluster().create("/api/v1/nodes", &with(&json!({"metadata": {"name": name}}), rest));
}

fn ready(status: &str, reason: &str) -> Value {
    json!({"conditions": [{"type": "Ready", "status": status, "reason": reason, "lastHeartbeatTime": minutes_ago(9000)}]})
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn refuses_the_name_of_a_node_that_has_had_a_kubelet_ready_or_not() {
    let world = World::in_shared_cluster();
    let server = world.start();
    for status in [
        ready("True", "KubeletReady"),
        ready("Unknown", "NodeStatusUnknown"),
        json!({"nodeInfo": {"kubeletVersion": "v1.34.0"}}),
    ] {
        // Even with the newcomer's provider ID, which a kubelet can write for itself.
        let instance = world.launch(|_| {});
        create_node(
            &world,
            &instance.dns_name,
            json!({"spec": {"providerID": format!("aws:///eu-west-1a/{}", instance.id)}, "status": status}),
        );
        for credential in ["certificate", "token"] {
            let audit =
                server.refuses(server.join_with(&instance, json!({"credential": credential})), "409 name-in-use");
            assert_has!(audit["cause"], "has had a kubelet");
        }
        server.refuses(server.join(&named(&instance.dns_name)), "409 name-in-use");
    }
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_node_that_was_made_in_advance_goes_only_to_the_worker_that_it_names() {
    let world = World::in_shared_cluster();
    let server = world.start();
    let instance = world.launch(|_| {});
    let made_for = json!({"spec": {"providerID": format!("aws:///eu-west-1a/{}", instance.id)}, "status": ready("Unknown", "NodeStatusNeverUpdated")});
    for change in [
        json!({"spec": null}),
        json!({"spec": {"providerID": "aws:///eu-west-1a/i-0other"}}),
        json!({"metadata": {"labels": {"node-role.kubernetes.io/control-plane": ""}}}),
    ] {
        create_node(&world, &instance.dns_name, with(&made_for, change));
        server.refuses(server.join_as(&instance), "409 name-in-use");
        server.refuses(server.join(&named(&instance.dns_name)), "409 name-in-use");
        world.cluster().delete(&format!("/api/v1/nodes/{}", instance.dns_name));
    }
    create_node(&world, &instance.dns_name, made_for);
    server.join_as(&instance).send().ok();
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn the_owner_of_a_record_rejoins_past_its_own_node() {
    let world = World::in_shared_cluster();
    let server = world.start();
    let instance = world.launch(|_| {});
    server.join_as(&instance).send().ok();
    create_node(&world, &instance.dns_name, json!({"status": ready("True", "KubeletReady")}));
    server.join_as(&instance).send().ok();
}
