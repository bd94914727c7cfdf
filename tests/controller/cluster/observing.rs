//! `mode: observe`.

use crate::support::aws::Instance;
use crate::support::cluster::CSRS;
use crate::support::pki::node_csr;
use crate::support::*;

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn it_says_what_it_would_refuse_or_change_and_only_a_revocation_acts() {
    let mut world = World::in_own_cluster("127.0.0.1");
    let taints = "own=1:NoSchedule";
    world.rule(0, json!({"match": {"vpc": "vpc-0abc"}, "kubelet": {"labels": {"pool": "web"}, "taints": taints}}));
    world.configure(json!({"mode": "observe"}));
    let config = world.config_file(&world.config.to_string());
    let server = world.listening(world.spawn(&config, ""));
    server.shows("api_servers{layer=\"admission-webhooks\",state=\"enforced\"} 1");
    let cluster = world.cluster();
    cluster.allow_self_renewal("--group system:nodes");
    let [healthy, moved, dead] = [(); 3].map(|()| world.launch(|_| {}));
    let [pair, moved_pair, _] = [&healthy, &moved, &dead].map(|instance| server.pair_for(instance));
    let name = &healthy.dns_name;
    let wrong = cluster.ask_to_serve(&pair, name, "IP:10.9.9.9");

    let node = json!({"metadata": {"name": name, "labels": {"pool": "db"}}});
    let registered = cluster.call_as(&pair, "/api/v1/nodes").json(&node).send().ok();
    assert!(registered["spec"]["providerID"].is_null() && !registered["spec"].to_string().contains("own"));
    world.ec2.set(&Instance { vpc: "vpc-0def".into(), ..moved.clone() });
    cluster.rotate(&moved_pair, &moved.dns_name).unwrap();
    let token = cluster.add_kubeadm_token();
    cluster.use_token(token, &node_csr(name).pem).unwrap();

    // It issues nothing that it would refuse, and deletes no Node to make room.
    let stranger = world.launch(|it| it.vpc = "vpc-0def".into());
    server.join_as(&stranger).send().problem("403 no-rule-matched");
    cluster.register(&dead.dns_name, &dead.provider_id());
    world.ec2.set(&dead.terminated());
    let successor = world.launch(|it| it.dns_name = dead.dns_name.clone());
    assert_has!(server.join_as(&successor).send().body, "name-in-use");
    assert!(cluster.node(&dead.dns_name).is_some());

    for what in [
        "only observes",
        "would have what their kubelets write to their Nodes corrected",
        "would have the label pool changed",
        "would have a CSR denied with NameNotAllowed",
        "would be deleted",
    ] {
        until(what, || world.admin("status").stdout.contains(what));
    }
    assert!(
        server.audit().iter().any(|line| line["message"] == "observed" && line["detail"] == r#"from "db" to "web""#)
    );
    let wrong = format!("{CSRS}/{}", text(&wrong.ok()["metadata"]["name"]));
    assert_eq!(cluster.get(&wrong).unwrap()["status"], json!({}));
    assert_eq!(cluster.node(name).unwrap()["metadata"]["labels"]["pool"], "db");

    world.nodes(&format!("revoke {} --reason test", moved.dns_name)).ok();
    assert_eq!(cluster.file_as(&moved_pair, &node_csr(&moved.dns_name).pem, "client").status, 403);

    write(&config, with(&world.config, json!({"mode": null})).to_string());
    until("the label", || cluster.node(name).unwrap()["metadata"]["labels"]["pool"] == "web");
    until("the denial", || cluster.get(&wrong).unwrap()["status"]["conditions"][0]["type"] == "Denied");
}
