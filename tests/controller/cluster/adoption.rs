//! Rules with `adopt`, and `servingAddresses`.

use crate::support::aws::{ACCOUNT, Instance};
use crate::support::pki::node_csr;
use crate::support::*;

const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";

fn machine_of(world: &World, name: &str) -> Value {
    world.cluster().record(name).unwrap_or_default()["spec"]["machine"].take()
}

fn shows(world: &World, part: &str) {
    until(part, || world.admin("status").stdout.contains(part));
}

fn without_cloud() -> World {
    let mut world = World::in_own_cluster("127.0.0.1");
    let rule = json!({
        "name": "existing", "authorizer": "alwaysallow", "adopt": true, "credentials": [], "servingAddresses": "10.20.0.0/16",
    });
    world.configure(json!({"rules": [rule], "cluster": {"reservedNames": "10.20.0.100"}, "signer": null}));
    world
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_rule_adopts_what_the_cloud_bears_out_and_changes_no_node() {
    let mut world = World::in_own_cluster("127.0.0.1");
    let _sts = world.identify_as(ACCOUNT);
    let [control_plane, worker, strange, late, relabelled, joining] = [(); 6].map(|()| world.launch(|_| {}));
    let elsewhere = world.launch(|it| it.vpc = "vpc-0def".into());
    let matching = json!({"account": ACCOUNT, "vpc": "vpc-0abc"});
    let rules = json!([
        {"name": "existing", "authorizer": "aws", "match": matching, "adopt": true, "credentials": [],
            "kubelet": {"labels": {"tier": "old"}}},
        {"name": "new", "authorizer": "aws", "match": matching},
    ]);
    let cluster = json!({"reservedNames": control_plane.dns_name});
    world.configure(json!({"rules": rules, "cluster": cluster, "kubelet": {"labels": {"pool": "new"}}}));
    let cluster = world.cluster();
    for instance in [&control_plane, &worker, &elsewhere, &relabelled] {
        cluster.register(&instance.dns_name, &instance.provider_id());
    }
    cluster.register("impostor", &strange.provider_id());
    cluster.label(&control_plane.dns_name, CONTROL_PLANE, "");
    cluster.label(&relabelled.dns_name, "tier", "gold");
    let untouched = cluster.node(&control_plane.dns_name);

    let preview = world.admin("doctor --pre --config admin.yaml").ok();
    assert_has!(preview, "the rule existing: it would adopt 2 Nodes");
    assert_has!(preview, "the cloud gives their machines other names (1): impostor");
    assert_has!(world.admin("doctor --pre").ok(), "Nodes that have no record (5)");
    assert_eq!(machine_of(&world, &worker.dns_name), Value::Null);

    let server = world.start_enforcing();
    for instance in [&control_plane, &worker] {
        until("a record", || machine_of(&world, &instance.dns_name) == instance.machine());
    }
    shows(&world, "Nodes that have no record (3): impostor, ");
    shows(&world, &format!("not adopted, because they get no-rule-matched: {}", elsewhere.dns_name));
    shows(&world, &format!("their rule would change one of their labels: {}", relabelled.dns_name));
    assert_has!(world.admin("doctor --config admin.yaml").stdout, "Nodes that have no record (3): impostor");
    let labels = || cluster.node(&worker.dns_name).unwrap()["metadata"]["labels"].take();
    until("its own rule's label, and not the cluster's", || labels() == json!({"tier": "old"}));

    // A kubelet asks before the cloud controller has given its Node a provider ID.
    cluster.register(&late.dns_name, "");
    let sans = format!("DNS:{},IP:{}", late.dns_name, late.address);
    let asked = cluster.ask_to_serve(&cluster.foreign_pair(&late.dns_name), &late.dns_name, &sans);
    shows(&world, &format!("they have no provider ID: {}", late.dns_name));
    cluster.patch(&format!("/api/v1/nodes/{}", late.dns_name), &json!({"spec": {"providerID": late.provider_id()}}));
    cluster.verdict(&asked).unwrap();

    // The rule that only adopts comes first, and does not keep a machine from joining by the other.
    server.join_as(&joining).send().ok();
    assert_eq!(cluster.record(&joining.dns_name).unwrap()["spec"]["rule"], "new");
    cluster.rotate(&cluster.foreign_pair(&control_plane.dns_name), &control_plane.dns_name).unwrap();
    assert_eq!(cluster.node(&control_plane.dns_name), untouched);
    assert!(!world.admin("status").ok().contains("drifted"));
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn it_follows_a_machine_that_the_clusters_own_tools_replace() {
    let mut world = World::in_own_cluster("127.0.0.1");
    world.rule(0, json!({"adopt": true, "credentials": []}));
    world.configure(json!({"lifecycle": {"checkInterval": "3s"}}));
    let _server = world.start_enforcing();
    let cluster = world.cluster();
    let old = world.launch(|_| {});
    let name = &old.dns_name;
    cluster.register(name, &old.provider_id());
    until("a record", || machine_of(&world, name) == old.machine());
    cluster.rotate(&cluster.foreign_pair(name), name).unwrap();

    // As with kops, the new machine's certificate comes by no CSR.
    world.ec2.set(&old.terminated());
    cluster.delete(&format!("/api/v1/nodes/{name}"));
    let new = world.launch(|it| it.dns_name = name.clone());
    let pair = cluster.foreign_pair(name);
    let node = json!({"metadata": {"name": name}, "spec": {"providerID": new.provider_id()},
        "status": {"nodeInfo": {"kubeletVersion": "v1.34.0"}}});
    let registered = cluster.call_as(&pair, "/api/v1/nodes").json(&node).send().ok();
    assert_eq!(registered["spec"]["providerID"], new.provider_id());
    cluster.verdict(&cluster.ask_to_serve(&pair, name, &format!("IP:{}", new.address))).unwrap();
    assert_eq!(machine_of(&world, name), new.machine());

    // An autoscaled fleet leaves no records behind.
    world.ec2.set(&Instance::terminated(&new));
    cluster.delete(&format!("/api/v1/nodes/{name}"));
    until("the record to go", || cluster.record(name).is_none());
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn each_address_goes_to_one_node_until_the_admin_moves_it() {
    let mut world = without_cloud();
    world.configure(json!({"webhook": {"admission": false}}));
    let servers = [world.start(), world.start()];
    let cluster = world.cluster();
    let names = ["a", "b", "c", "d", "e", "f"];
    names.iter().for_each(|name| _ = cluster.register(name, ""));
    let pairs = names.map(|name| cluster.foreign_pair(name));
    let ask = |node: usize, sans: &str| cluster.ask_to_serve(&pairs[node], names[node], sans);
    cluster.verdict(&ask(0, "DNS:a,IP:10.20.0.1")).unwrap();

    let many: Vec<String> = (1..=9).map(|host| format!("IP:10.20.9.{host}")).collect();
    let wrong = [
        (ask(1, "IP:10.20.0.1"), "AddressInUse"),
        (ask(1, &many.join(",")), "AddressInUse"),
        (ask(1, "IP:10.21.0.1"), "NameNotAllowed"),
        (ask(1, "IP:10.20.0.100"), "NameNotAllowed"),
        (ask(1, "DNS:a"), "NameNotAllowed"),
    ];
    let raced = at_once(2..6, |node| cluster.verdict(&ask(node, "IP:10.20.0.2")).is_ok());
    assert_eq!(raced.iter().filter(|has_won| **has_won).count(), 1);
    for (filed, reason) in wrong {
        assert_eq!(cluster.verdict(&filed), Err(reason.into()));
    }

    assert_has!(world.nodes("address 10.20.0.1 --to nobody").exits(1), "nobody has no record");
    assert_has!(world.nodes("address 10.20.0.100 --to b").exits(1), "belongs to the control plane");
    assert_eq!(world.nodes("address 10.20.0.1").ok(), "10.20.0.1 is pinned to a.\n");
    assert_has!(world.nodes("address 10.20.0.1 --to b").exits(0), "that a has for 10.20.0.1 is valid until");
    cluster.verdict(&ask(1, "IP:10.20.0.1")).unwrap();
    // A Node that is deleted frees its addresses.
    cluster.delete("/api/v1/nodes/b");
    cluster.verdict(&ask(0, "IP:10.20.0.1")).unwrap();

    servers[0].join(&world::named("stranger")).send().problem("403 no-rule-matched");
    assert!(!servers[0].daemon.log().contains("INSECURE"));
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_stolen_node_stays_out_until_it_is_released_and_kubeadm_has_reinstalled_it() {
    let world = without_cloud();
    let _server = world.start_enforcing();
    let cluster = world.cluster();
    let token = cluster.add_kubeadm_token();
    cluster.register("a", "");
    until("a record", || machine_of(&world, "a") == "alwaysallow:a");
    let stolen = cluster.foreign_pair("a");
    world.nodes("revoke a --reason stolen").ok();
    let csr = node_csr("a");
    assert_eq!(cluster.use_token(token, &csr.pem), Err("Revoked".into()));

    world.nodes("release a --cut-off").ok();
    let reinstalled = cluster.use_token(token, &csr.pem).unwrap() + &csr.key;
    let asked = eventually("its certificate to be known", || {
        Some(cluster.ask_to_serve(&reinstalled, "a", "IP:10.20.0.1")).filter(|reply| reply.status == 201)
    });
    cluster.verdict(&asked).unwrap();
    assert_eq!(cluster.ask_to_serve(&stolen, "a", "IP:10.20.0.1").status, 403);
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_running_node_keeps_its_address_its_labels_and_its_certificate() {
    let mut world = without_cloud();
    let cluster = world.shared_cluster();
    ["a", "b"].iter().for_each(|name| _ = cluster.register(name, ""));
    let addresses =
        json!([{"type": "InternalIP", "address": "10.20.0.1"}, {"type": "ExternalIP", "address": "192.0.2.9"}]);
    cluster.patch("/api/v1/nodes/a/status", &json!({"status": {"addresses": addresses}}));
    cluster.label("a", "pool", "db");
    let server = world.start();
    until("its address", || world.nodes("address 10.20.0.1").ok() == "10.20.0.1 is pinned to a.\n");
    until("the other's record", || machine_of(&world, "b") == "alwaysallow:b");
    assert_has!(world.admin("why 192.0.2.9").ok(), "a was adopted under the rule existing");
    drop(server);

    let _server = world.rule(0, json!({"kubelet": {"labels": {"pool": "web", "tier": "old"}}})).start_enforcing();
    let labels = |name: &str| cluster.node(name).unwrap()["metadata"]["labels"].take();
    until("the labels", || labels("a")["tier"] == "old" && labels("b")["pool"] == "web");
    assert_eq!(labels("a")["pool"], "db");

    // It was reinstalled once and has renewed, and now its Node is deleted.
    let csr = node_csr("a");
    let reinstalled = cluster.use_token(cluster.add_kubeadm_token(), &csr.pem).unwrap() + &csr.key;
    let renewed = [reinstalled, cluster.foreign_pair("a")].map(|pair| cluster.rotate(&pair, "a").unwrap());
    cluster.delete("/api/v1/nodes/a");
    until("it to count as gone", || !world.nodes("list a --state no-secret -o name").stdout.contains('a'));
    for pair in renewed {
        cluster.call_as(&pair, "/api/v1/nodes?dryRun=All").json(&json!({"metadata": {"name": "a"}})).send().ok();
    }
}
