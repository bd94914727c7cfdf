//! Nodes' labels, with replicas that disagree and a Node that cannot be written.

use crate::support::faulty_api::FaultyApi;
use crate::support::world::named;
use crate::support::*;

fn add_node(server: &Server, name: &str) {
    server.join(&named(name)).send().ok();
    server.world.cluster().register(name, "");
}

fn labels(world: &World, name: &str) -> Value {
    world.cluster().node(name).unwrap()["metadata"]["labels"].take()
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_replica_gives_way_to_one_with_a_newer_config_but_not_to_an_edit() {
    let mut world = World::in_own_cluster("127.0.0.1");
    let api = FaultyApi::serve(&mut world);
    world.rule(1, json!({"kubelet": {"labels": {"pool": "old"}}}));
    let old = world.start();
    let names: Vec<String> = (0..10).map(|at| format!("node-{at}")).collect();
    names.iter().for_each(|name| add_node(&old, name));
    let all_have = |pool: &str| names.iter().all(|name| labels(&world, name)["pool"] == pool);
    until("the labels", || all_have("old"));
    world.cluster().label("node-0", "pool", "edited");
    until("the edit to be undone", || all_have("old"));

    api.calls.lock().unwrap().clear();
    let mut config = world.config.clone();
    config["rules"][1]["kubelet"]["labels"]["pool"] = json!("new");
    let _new = world.start_from(&config.to_string());
    // By now the old replica has looked at every Node twice.
    old.shows("reconcile_failures 10");
    assert!(all_have("new"));
    let writes = api.calls.lock().unwrap().iter().filter(|call| call.starts_with("PATCH /api/v1/nodes/")).count();
    assert_eq!(writes, 10);
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_node_that_refuses_updates_is_named_and_holds_up_no_other() {
    let mut world = World::in_own_cluster("127.0.0.1");
    world.rule(1, json!({"kubelet": {"labels": {"pool": "a"}}}));
    let cluster = world.cluster();
    let path = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolic";
    let nodes = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["nodes"]});
    let refusal = json!({"expression": "object.metadata.name != 'a-stuck-one'", "message": "it is frozen"});
    let spec = json!({"matchConstraints": {"resourceRules": [nodes]}, "validations": [refusal]});
    cluster.create(&format!("{path}ies"), &json!({"metadata": {"name": "frozen"}, "spec": spec}));
    let spec = json!({"policyName": "frozen", "validationActions": ["Deny"]});
    cluster.create(&format!("{path}ybindings"), &json!({"metadata": {"name": "frozen"}, "spec": spec}));
    world.start().join(&named("a-stuck-one")).send().ok();
    cluster.register("a-stuck-one", "");
    until("the policy", || {
        cluster.kubectl().words("label node a-stuck-one a=b --dry-run=server").run().code == Some(1)
    });

    let server = world.start();
    server.shows("reconcile_failures 1");
    add_node(&server, "later");
    until("the other Node's labels", || labels(&world, "later")["pool"] == "a");
    until("doctor", || {
        let doctor = world.admin("doctor --config admin.yaml").stdout;
        doctor.contains("a-stuck-one: cannot label a Node") && doctor.contains("it is frozen")
    });
    cluster.delete(&format!("{path}ybindings/frozen"));
    until("the Node to be tried again", || labels(&world, "a-stuck-one")["pool"] == "a");
    server.shows("reconcile_failures 0");
}
