//! The admission webhooks, which hold a node to its record.

use crate::enforcement::thief::{self, TOKENS};
use crate::support::aws::Instance;
use crate::support::cluster::Cluster;
use crate::support::http::Reply;
use crate::support::pki::{CLIENT, P256, csr, node_csr, spec};
use crate::support::*;

fn register(cluster: &Cluster, pair: &str, name: &str, node: Value) -> Reply {
    cluster.call_as(pair, "/api/v1/nodes").json(&with(&node, json!({"metadata": {"name": name}}))).send()
}

fn edit(cluster: &Cluster, pair: &str, path: &str, patch: Value) -> Reply {
    let call = cluster.call_as(pair, &format!("/api/v1/nodes/{path}")).args(["--request", "PATCH"]);
    call.header("Content-Type: application/merge-patch+json").post(patch.to_string()).send()
}

fn pair_from_the_ca(world: &World, node: &str) -> String {
    let pair = world.ca.issue(spec(&format!("/O=system:nodes/CN=system:node:{node}"), CLIENT));
    pair.pem() + &read(&pair.key)
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_node_is_as_its_record_says_whatever_its_kubelet_sends() {
    let mut world = World::in_own_cluster("127.0.0.1");
    let role = "node-role.kubernetes.io/web";
    world.rule(0, json!({"kubelet": {"labels": {"pool": "web", role: ""}, "taints": "own=1:NoSchedule"}}));
    world.rule(1, json!({"kubelet": {"labels": {"tier": "gold"}}}));
    let cluster = world.shared_cluster();
    let server = world.start_enforcing();
    let instance = world.launch(|_| {});
    let (name, pair) = (&instance.dns_name, server.pair_for(&instance));

    // Cluster API gives the kubelet a taint of its own, in place of the rule's.
    let cluster_api = json!({"key": "node.cluster.x-k8s.io/uninitialized", "effect": "NoSchedule"});
    let far_off = json!({"key": "late", "effect": "NoExecute", "timeAdded": "9999-12-31T23:59:59Z"});
    let sent = json!({
        "metadata": {"labels": {"pool": "db", "tier": "gold", "rack": "7"}},
        "spec": {"providerID": world.launch(|_| {}).provider_id(), "taints": [cluster_api, far_off]},
    });
    let node = register(&cluster, &pair, name, sent).ok();
    assert_eq!(node["metadata"]["labels"], json!({"pool": "web", "rack": "7"}));
    assert_eq!(node["spec"]["providerID"], instance.provider_id());
    let taints = node["spec"]["taints"].as_array().unwrap();
    assert!(
        taints.contains(&cluster_api) && taints.contains(&json!({"key": "own", "value": "1", "effect": "NoSchedule"}))
    );
    until("the role", || cluster.node(name).unwrap()["metadata"]["labels"][role] == "");

    for path in [name.clone(), format!("{name}/status")] {
        let node = edit(&cluster, &pair, &path, json!({"metadata": {"labels": {"pool": null, "tier": "gold"}}})).ok();
        assert_eq!(node["metadata"]["labels"], json!({"pool": "web", "rack": "7", role: ""}));
    }
    // An error would skip the webhook, so padding must not cause one.
    let padded =
        json!({"metadata": {"labels": {"tier": "gold"}}, "status": {"images": [{"names": ["<".repeat(300_000)]}]}});
    assert_has!(edit(&cluster, &pair, &format!("{name}/status"), padded).body, "too large to check");
    let reviews = || {
        server.metrics().lines().filter(|it| it.contains("reviews_total") && !it.contains("probe")).collect::<String>()
    };
    let before = reviews();
    edit(&cluster, &pair, &format!("{name}/status"), json!({"status": {"capacity": {"pods": "9"}}})).ok();
    assert_eq!(reviews(), before, "an ordinary report came to the webhook");

    let unrecorded = register(
        &cluster,
        &pair_from_the_ca(&world, "other"),
        "other",
        json!({"metadata": {"labels": {"tier": "gold"}}}),
    );
    assert_eq!(unrecorded.ok()["metadata"]["labels"], json!({"tier": "gold"}));

    // Another machine has the name of one whose death we have not noticed.
    let dead = world.launch(|_| {});
    server.pair_for(&dead);
    world.ec2.set(&dead.terminated());
    let heir = register(&cluster, &pair_from_the_ca(&world, &dead.dns_name), &dead.dns_name, json!({})).ok();
    assert!(heir["spec"]["providerID"].is_null());

    assert_has!(world.nodes(&format!("revoke {name} --cordon")).ok(), "Revoked and cordoned");

    // A label that the webhook added is removed with its rule's, like any other.
    let second = world.launch(|_| {});
    register(&cluster, &server.pair_for(&second), &second.dns_name, json!({"metadata": {"labels": {"rack": "7"}}}))
        .ok();
    until("the role", || cluster.node(&second.dns_name).unwrap()["metadata"]["labels"][role] == "");
    drop(server);
    let _server = world.rule(0, json!({"kubelet": {"labels": {"pool": null}}})).start();
    until("the label to go", || {
        cluster.node(&second.dns_name).unwrap()["metadata"]["labels"] == json!({"rack": "7", role: ""})
    });
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn our_rules_judge_each_renewal_and_a_cut_off_certificate_gets_nothing() {
    let mut world = World::in_own_cluster("127.0.0.1");
    let deny = json!({"name": "no", "authorizer": "aws", "action": "deny", "match": {"tags": {"banned": "yes"}}});
    world.config["rules"].as_array_mut().unwrap().insert(0, deny);
    world.configure(json!({"lifecycle": {"checkInterval": "1s"}}));
    let cluster = world.cluster();
    cluster.allow_self_renewal("--group system:nodes");
    let server = world.start_enforcing();
    let [dead, banned, control_plane] = [(); 3].map(|()| world.launch(|_| {}));
    let [old, banneds, control_planes] = [&dead, &banned, &control_plane].map(|instance| server.pair_for(instance));
    cluster.register(&control_plane.dns_name, "");
    cluster.label(&control_plane.dns_name, "node-role.kubernetes.io/control-plane", "");

    world.ec2.set(&Instance { tags: [("banned".into(), "yes".into())].into(), ..banned.clone() });
    for _ in 0..3 {
        assert_eq!(cluster.rotate(&banneds, &banned.dns_name), Err("NoLongerAdmitted".into()));
    }

    let name = &dead.dns_name;
    [&dead, &control_plane].iter().for_each(|instance| world.ec2.set(&instance.terminated()));
    until("the machines to be gone", || {
        server.denies(name, &old) && server.denies(&control_plane.dns_name, &control_planes)
    });
    assert_has!(register(cluster, &old, name, json!({})).body, "no longer has the node's name");
    assert_eq!(cluster.file_as(&old, &node_csr(name).pem, "client").status, 403);
    assert_eq!(cluster.file_as(&control_planes, &node_csr(&control_plane.dns_name).pem, "client").status, 201);

    let heir = server.pair_for(&world.launch(|it| it.dns_name = name.clone()));
    register(cluster, &heir, name, json!({})).ok();
    thief::prepare(cluster);
    let request = thief::add_pod(cluster, "web", name);
    let token = |pair: &str| cluster.call_as(pair, TOKENS).json(&request).send();
    until("the heir's token", || token(&heir).status == 201);
    until("the old certificate to get none", || token(&old).body.contains("node-authorizer"));
    assert_has!(token(&pair_from_the_ca(&world, name)).body, "not on its record");
    assert_has!(world.admin("status").ok(), format!("can still read the Secrets of these nodes' pods: {name}"));
    until("why", || {
        world.admin(&format!("why {name}")).ok().contains("the admission webhook, on create serviceaccounts")
    });
    assert!(server.audit().iter().any(|line| line["message"] == "request" && line["request"] == "create nodes"));

    // A node cannot grow its record quickly.
    let outcomes = std::iter::repeat_with(|| cluster.rotate(&heir, name).map(drop)).take(25);
    assert_eq!(outcomes.filter_map(Result::err).next().unwrap(), "TooManyCertificates");

    drop(server);
    cluster.rotate(&banneds, &banned.dns_name).unwrap();
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_stock_token_gets_no_name_whose_live_owner_joined_through_us() {
    let world = World::in_own_cluster("127.0.0.1");
    let cluster = world.cluster();
    let token = cluster.add_kubeadm_token();
    let server = world.start_enforcing();
    let [live, dead, adopted, revoked] = [(); 4].map(|()| world.launch(|_| {}));
    [&live, &dead, &revoked].iter().for_each(|instance| drop(server.pair_for(instance)));
    cluster.register(&adopted.dns_name, &adopted.provider_id());
    world.nodes(&format!("adopt {}", adopted.dns_name)).ok();
    world.nodes(&format!("revoke {}", revoked.dns_name)).ok();
    world.ec2.set(&dead.terminated());

    // The controller manager approves subjects and keys that we would not.
    let subject = format!("/O=system:nodes/OU=extra/CN=system:node:{}", live.dns_name);
    let disguised = format!("-----BEGIN CERTIFICATE REQUEST-----\n!\n{}", node_csr(&live.dns_name).pem);
    let refused = [
        (node_csr(&live.dns_name).pem, "NameInUse"),
        (csr(P256, &subject, "").pem, "NameInUse"),
        (disguised, "NotAKubeletRequest"),
        (node_csr(&revoked.dns_name).pem, "Revoked"),
    ];
    let filed = refused.map(|(csr, reason)| (cluster.file_csr(token, &csr, json!({})), reason));
    for name in [&adopted.dns_name, "stranger"] {
        cluster.use_token(token, &node_csr(name).pem).unwrap();
    }
    let request = node_csr(&dead.dns_name);
    let control_plane = cluster.use_token(token, &request.pem).unwrap() + &request.key;
    let node = eventually("its registration", || {
        Some(register(cluster, &control_plane, &dead.dns_name, json!({}))).filter(|reply| reply.status == 201)
    });
    assert!(node.ok()["spec"]["providerID"].is_null());
    for (request, reason) in filed {
        assert_eq!(cluster.verdict(&request), Err(reason.into()));
    }
    assert_has!(world.admin("doctor --config admin.yaml").stdout, "any name that is not on record: abcdef");
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn the_names_in_the_api_servers_certificate_are_reserved_unasked() {
    let world = World::in_own_cluster("127.0.0.1");
    let cluster = world.cluster();
    let balancer = world.launch(|_| {});
    let neighbour = world.launch(|_| {});
    let names = format!(
        "subjectAltName=IP:127.0.0.1,DNS:{},IP:{},DNS:*.eu-west-1.compute.internal",
        balancer.dns_name, neighbour.address
    );
    let serving = cluster.ca.issue(spec("/CN=kube-apiserver", &names));
    let [cert, key] = [&serving.cert, &serving.key].map(|path| path.display());
    cluster.change_flag(
        "--authorization-mode",
        &format!("--tls-cert-file {cert} --tls-private-key-file {key} --authorization-mode"),
    );
    let server = world.start();
    assert_has!(server.refuses(server.join_as(&balancer), "403 name-not-allowed")["cause"], "API server's certificate");
    let reply = server.join_with(&neighbour, json!({"servingCsr": pki::ANY_CSR.pem})).send().ok();
    let names = pki::openssl("x509 -noout -ext subjectAltName", text(&reply["servingCertificate"]));
    assert!(names.contains(&neighbour.dns_name) && !names.contains("IP Address"), "{names}");
}
