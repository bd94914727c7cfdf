//! Renewals in a cluster that keeps its stock self-renewal binding.

use crate::support::aws::Instance;
use crate::support::cluster::{CSRS, Cluster};
use crate::support::pki::{CLIENT, P256, csr, node_csr, spec};
use crate::support::*;

/// The reason on the approval of a renewal, which tells who gave it.
fn approver(cluster: &Cluster, pair: &str, node: &str) -> Result<String, String> {
    let filed = cluster.file_as(pair, &node_csr(node).pem, "client");
    cluster.verdict(&filed)?;
    let request = cluster.get(&format!("{CSRS}/{}", text(&filed.ok()["metadata"]["name"]))).unwrap();
    Ok(text(&request["status"]["conditions"][0]["reason"]).to_owned())
}

fn is_recorded(cluster: &Cluster, node: &str, pair: &str) -> bool {
    cluster.record(node).unwrap()["spec"]["certificates"].to_string().contains(&pki::sha256(pair))
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn the_webhook_leaves_nodes_on_record_to_us_and_all_others_to_the_stock_binding() {
    let mut world = World::in_own_cluster("127.0.0.1");
    world.rule(0, json!({"match": {"tags": {"KubernetesCluster": "prod"}}}));
    world.configure(json!({"lifecycle": {"checkInterval": "1s"}}));
    let server = world.start();
    let cluster = world.cluster();
    cluster.use_webhook(&server.url);
    until("the server to be ready", || server.is_ready());
    let [worker, retagged] = [(); 2].map(|()| world.launch(|_| {}));
    let [workers, retaggeds] = [&worker, &retagged].map(|instance| server.pair_for(instance));
    let control_plane = world.ca.issue(spec("/O=system:nodes/CN=system:node:cp", CLIENT));
    cluster.register("cp", "");
    cluster.register(&worker.dns_name, "");
    let doctor = || world.admin("doctor --config admin.yaml").stdout;
    assert_has!(doctor(), "every Node can renew: cp have no record");
    server.shows("nodes_without_renewal 1");

    cluster.allow_self_renewal("--group system:nodes");
    server.shows("nodes_without_renewal 0");
    assert_eq!(approver(cluster, &(control_plane.pem() + &read(&control_plane.key)), "cp").unwrap(), "AutoApproved");
    assert_has!(doctor(), "ok       every Node can renew");
    assert_has!(doctor(), "ok       no stock self-renewal");
    assert_eq!(approver(cluster, &workers, &worker.dns_name).unwrap(), "NodeAuthorizerRenewal");
    world.ec2.set(&Instance { tags: [("KubernetesCluster".into(), "porg".into())].into(), ..retagged.clone() });
    assert_eq!(approver(cluster, &retaggeds, &retagged.dns_name), Err("NoLongerAdmitted".into()));
    server.shows("csr_verdicts_total{outcome=\"deny\",reason=\"NoLongerAdmitted\"} 1");
    server.shows("csr_backlog 0");

    drop(server);
    until("the stock binding to serve everyone", || {
        let line = format!(
            "auth can-i create certificatesigningrequests --subresource selfnodeclient --as system:node:{} --as-group system:nodes",
            worker.dns_name
        );
        cluster.kubectl().words(&line).run().code == Some(0)
    });
    assert_eq!(approver(cluster, &workers, &worker.dns_name).unwrap(), "AutoApproved");
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn certificates_that_others_approve_are_recorded_as_the_api_server_reads_them() {
    let mut world = World::in_own_cluster("127.0.0.1");
    // The admission webhooks would keep the controller manager from approving these.
    world.configure(json!({"lifecycle": {"checkInterval": "200ms"}, "webhook": {"admission": false}}));
    let cluster = world.cluster();
    let instance = world.launch(|_| {});
    let name = &instance.dns_name;
    let pair = world.start().pair_for(&instance);
    cluster.allow_self_renewal("--group system:nodes");
    let with_unit = csr(P256, &format!("/O=system:nodes/OU=extra/CN=system:node:{name}"), "");
    let rotated = cluster.verdict(&cluster.file_as(&pair, &with_unit.pem, "client")).unwrap();
    let server = world.start();
    until("the rotation to be recorded", || is_recorded(cluster, name, &rotated));

    // kubeadm joins a control-plane node under the name, before the server has heard that the worker is dead.
    let token = cluster.add_kubeadm_token();
    let control_planes = cluster.use_token(token, &node_csr(name).pem).unwrap();
    until("its certificate to be recorded", || is_recorded(cluster, name, &control_planes));
    world.ec2.set(&instance.terminated());
    until("the worker to be cut off", || server.denies(name, &rotated));
    assert!(!server.denies(name, &control_planes));

    // After a theft it is cut off too, and stays so when another replica lists its CSR again.
    world.nodes(&format!("release {name} --cut-off")).ok();
    let another = world.start();
    another.token_for("later");
    another.shows("csr_backlog 0");
    assert!(another.denies(name, &control_planes));

    // A worker that kubeadm joined, and that is adopted while its CSR still exists, is the owner of that certificate.
    let worker = world.launch(|_| {});
    let workers = cluster.use_token(token, &node_csr(&worker.dns_name).pem).unwrap();
    cluster.register(&worker.dns_name, &worker.provider_id());
    let filed = Timestamp::now().as_second();
    until("the next second", || Timestamp::now().as_second() > filed);
    world.nodes(&format!("adopt {}", worker.dns_name)).ok();
    let restarted = world.start();
    cluster.use_token(&restarted.token_for("later"), &node_csr("later").pem).unwrap();
    world.ec2.set(&worker.terminated());
    until("the adopted worker to be cut off", || restarted.denies(&worker.dns_name, &workers));
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_running_node_that_has_not_renewed_in_time_is_counted_and_named() {
    let mut world = World::in_own_cluster("127.0.0.1");
    world.configure(json!({"lifecycle": {"checkInterval": "200ms"}}));
    let server = world.start();
    let cluster = world.cluster();
    let expiry = minutes_ago(-60);
    for (name, lease_age, minutes_of_life) in [("late", -60, 1300), ("stopped", 10, 1300), ("short-lived", -60, 1100)] {
        server.join(&world::named(name)).send().ok();
        cluster.register(name, "");
        cluster.renew_lease(name, minutes_ago(lease_age));
        let entry = json!({"usage": "client", "sha256": name, "validFrom": minutes_ago(minutes_of_life - 60), "expiresAt": expiry});
        cluster.patch(&format!("{}/{name}", cluster::NODE_JOINS), &json!({"spec": {"certificates": [entry]}}));
    }
    server.shows("nodes_renewal_overdue 1");
    server.shows(&format!("node_expiry_timestamp_seconds {}", expiry.as_second()));
    assert_has!(world.admin("doctor --config admin.yaml").stdout, "no renewal is overdue: late are running");
    world.nodes("revoke late").ok();
    server.shows("nodes_renewal_overdue 0");
}

mod upgrade {
    use super::*;

    #[test]
    #[ignore = "needs a control plane and OLDER_API_SERVER: use tests/run"]
    fn a_node_that_rotated_on_1_31_keeps_working_on_1_34() {
        let older = std::env::var("OLDER_API_SERVER").expect("OLDER_API_SERVER: use tests/run");
        let world = World::in_cluster(Cluster::start_with("127.0.0.1", older.into()));
        let server = world.start();
        let cluster = world.cluster();
        let earlier = world.launch(|_| {});
        assert_eq!(cluster.get("/version").unwrap()["minor"], "31");
        cluster.allow_self_renewal("--group system:nodes");
        let name = &earlier.dns_name;
        let earliers = server.pair_for(&earlier);
        world.ec2.set(&earlier.terminated());
        let first = server.pair_for(&world.launch(|it| it.dns_name = name.clone()));
        let rotated = cluster.rotate(&first, name).unwrap();
        write(world.path("rotated.pem"), &rotated);
        let as_node = pki::Pair { cert: world.path("rotated.pem"), key: world.path("rotated.pem") };
        until("sync to work", || server.call("/v1/kubelet").identity(&as_node).send().status == 200);

        cluster.change_api_server("kube-apiserver".into());
        cluster.use_webhook(&server.url);
        until("the server to be ready", || server.is_ready());
        assert_eq!(cluster.call_as(&rotated, "/api/v1/services").send().status, 200);
        assert_eq!(cluster.call_as(&earliers, "/api/v1/services").send().status, 403);
        assert_eq!(approver(cluster, &rotated, name).unwrap(), "NodeAuthorizerRenewal");
    }
}
