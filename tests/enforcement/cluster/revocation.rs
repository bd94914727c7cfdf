//! The admission policy, and the commands of an incident.

use crate::enforcement::thief::{self, PODS, Stage, Thief};
use crate::support::cluster::{Cluster, NODE_JOINS};
use crate::support::process::{Daemon, command};
use crate::support::world::named;
use crate::support::*;

const POLICY: &str = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies/node-authorizer-revoked";

fn is_listed(cluster: &Cluster, name: &str) -> bool {
    cluster
        .get(POLICY)
        .is_some_and(|policy| policy["spec"]["variables"].to_string().contains(&format!("\\\"{name}\\\"")))
}

fn can_write(cluster: &Cluster, pair: &str, name: &str) -> bool {
    let leases = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases?dryRun=All";
    cluster.call_as(pair, leases).json(&json!({"metadata": {"name": name}})).send().status == 201
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn with_the_server_down_a_node_is_revoked_and_evicted_and_its_open_watch_keeps_rotation_unsafe() {
    let world = World::in_own_cluster("127.0.0.1");
    let cluster = world.cluster();
    let [stolen, healthy] = [(); 2].map(|()| world.launch(|_| {}));
    let name = &stolen.dns_name;
    let server = world.start();
    let [pair, healthys] = [&stolen, &healthy].map(|instance| server.pair_for(instance));
    drop(server);
    cluster.register(name, &stolen.provider_id());
    let thief = Thief::new(cluster, name, &pair);
    let volume = json!({
        "capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"],
        "csi": {"driver": "a", "volumeHandle": "a", "nodeStageSecretRef": {"namespace": "storage", "name": "disk-key"}},
    });
    cluster.create("/api/v1/persistentvolumes", &json!({"metadata": {"name": "disk"}, "spec": volume}));
    let claim =
        json!({"volumeName": "disk", "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    cluster.create(
        "/api/v1/namespaces/default/persistentvolumeclaims",
        &json!({"metadata": {"name": "data"}, "spec": claim}),
    );
    let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]);
    let held = json!({"metadata": {"finalizers": ["example.com/hold"]}, "spec": {"volumes": volumes}});
    cluster.create(PODS, &with(&thief::pod("db-0", name), held));
    thief.waits_for(&cluster.url, Stage::Trusted);
    let identity = cluster.save_pair(&pair).cert;
    let mut watch = command("curl");
    watch.words("--silent --no-buffer --cacert").arg(&cluster.ca.cert).arg("--cert").arg(identity);
    watch.arg(format!(
        "{}/api/v1/namespaces/default/secrets?watch=1&resourceVersion=0&fieldSelector=metadata.name=db&timeoutSeconds=31536000",
        cluster.url
    ));
    let mut watch = Daemon::start(&mut watch, &world.path(""));
    until("the watch", || watch.log().contains("ADDED"));

    let exposure = || world.nodes(&format!("exposure {name}"));
    assert_has!(exposure().stdout, "Revoke the node");
    let printed = world.nodes(&format!("revoke {name} --cordon --reason stolen")).ok();
    assert_has!(printed, "Every API server refuses its writes.\nIt can still read 2 Secrets of its 2 pods");
    thief.finds(&cluster.url, Stage::Revoked);
    assert!(can_write(cluster, &healthys, &healthy.dns_name));

    let evict = printed.lines().last().unwrap().trim().strip_prefix("node-authorizer nodes ").unwrap();
    assert_has!(world.nodes(evict).exits(1), "confirm with --yes");
    assert_has!(
        world.nodes(&format!("{evict} --yes")).exits(1),
        "still there, so it can read their Secrets: default/db-0"
    );
    assert_has!(exposure().stdout, "Remove its pods");
    cluster.patch(&format!("{PODS}/db-0"), &json!({"metadata": {"finalizers": null}}));
    world.nodes(&format!("{evict} --yes")).ok();
    assert_eq!(cluster.record(name).unwrap()["spec"]["revoked"]["note"], "stolen");

    cluster.patch("/api/v1/namespaces/default/secrets/db", &json!({"stringData": {"password": "new"}}));
    until("the thief to be sent the new value", || watch.log().contains("MODIFIED"));
    let unsafe_yet = exposure();
    assert_has!(
        unsafe_yet.stdout,
        "Pods:\n  default/db-0\n  default/web\nSecrets:\n  default/db\n  storage/disk-key\nService accounts:\n  default/app"
    );
    assert_has!(unsafe_yet.stdout, "restart the API server on");
    unsafe_yet.exits(1);

    // A process reports its start up to a second early.
    let second = Timestamp::now().as_second();
    until("a later second", || Timestamp::now().as_second() > second + 1);
    cluster.stop_api_server();
    cluster.start_api_server();
    thief.finds(&cluster.url, Stage::Evicted);
    watch.wait();
    exposure().ok();
    world.nodes(&format!("{evict} --yes")).ok();
    assert_has!(exposure().ok(), "storage/disk-key");

    // A second API server that cannot be reached from here. Only the kubelets can say when each was started.
    let lease = json!({
        "metadata": {"name": "other", "labels": {"apiserver.kubernetes.io/identity": "kube-apiserver"}},
        "spec": {"renewTime": format!("{:.6}", minutes_ago(-10))},
    });
    cluster.create("/apis/coordination.k8s.io/v1/namespaces/kube-system/leases", &lease);
    report_api_server(cluster, "cp-1", true, minutes_ago(-1));
    report_api_server(cluster, "worker", false, minutes_ago(-1));
    assert_has!(exposure().stdout, "Some cannot be seen from here");
    report_api_server(cluster, "cp-2", true, minutes_ago(60));
    assert_has!(exposure().stdout, "them:\n  End any watch that it has left open: restart the API server on cp-2\n");

    world.nodes(&format!("release {name} --keep-secret")).ok();
    until("the release", || can_write(cluster, &pair, name));
}

/// Makes a Node, and the mirror pod of an API server on it.
fn report_api_server(cluster: &Cluster, node: &str, is_control_plane: bool, started_at: Timestamp) {
    let labels = is_control_plane.then(|| json!({"node-role.kubernetes.io/control-plane": ""}));
    cluster.create("/api/v1/nodes", &json!({"metadata": {"name": node, "labels": labels}}));
    let pods = "/api/v1/namespaces/kube-system/pods";
    let pod = json!({
        "metadata": {"name": node, "annotations": {"kubernetes.io/config.mirror": "a"}},
        "spec": {"nodeName": node, "containers": [{"name": "kube-apiserver", "image": "a"}]},
    });
    cluster.create(pods, &pod);
    let status = json!({"name": "kube-apiserver", "state": {"running": {"startedAt": format!("{started_at:.0}")}}});
    cluster.patch(&format!("{pods}/{node}/status"), &json!({"status": {"containerStatuses": [status]}}));
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_name_stays_in_the_policy_when_the_records_are_lost_and_the_policy_is_mended() {
    let world = World::in_own_cluster("127.0.0.1");
    let cluster = world.cluster();
    let server = world.start_enforcing();
    let instance = world.launch(|_| {});
    let (name, pair) = (&instance.dns_name, server.pair_for(&instance));
    world.nodes(&format!("revoke {name}")).ok();
    cluster.delete(POLICY);
    until("the policy to be back", || is_listed(cluster, name));
    cluster.patch(POLICY, &json!({"spec": {"validations": [{"expression": "true"}]}}));
    until("the policy to be mended", || cluster.get(POLICY).unwrap()["spec"]["validations"][1].is_object());

    cluster.shell("kubectl delete crd nodejoins.nodeauthorizer.dev; kubectl apply -f charts/node-authorizer/crds").ok();
    server.shows("revocations_without_record 1");
    until("the server to be ready", || server.is_ready());
    // The API server reloads policies once a second, so it may still have the edited one.
    until("the mended policy to be in force", || !can_write(cluster, &pair, name));
    assert!(is_listed(cluster, name) && server.denies(name, &pair));
    server.refuses(server.join_as(&instance), "403 revoked");
    assert_has!(world.admin("status").ok(), format!("their records have been lost: {name}"));
    assert_has!(world.admin("doctor --config admin.yaml").stdout, "error    no revocation has lost its record");

    world.nodes(&format!("release {name}")).ok();
    server.shows("revocations_without_record 0");
    server.join_as(&instance).send().ok();
    until("the release", || can_write(cluster, &pair, name));
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_revocation_holds_whether_or_not_the_names_fit_the_policys_condition() {
    let world = World::in_own_cluster("127.0.0.1");
    let cluster = world.cluster();
    let server = world.start_enforcing();
    let [healthy, first, second] = [(); 3].map(|()| {
        let instance = world.launch(|_| {});
        (server.pair_for(&instance), instance.dns_name)
    });
    for ((pair, name), others, has_condition) in [(first, 1700, true), (second, 2000, false)] {
        let names: Value = (0..others).map(|number| (format!("node{number:04}"), minutes_ago(0).to_string())).collect();
        let variables = json!([{"name": "revoked0", "expression": names.to_string()}]);
        cluster.patch(POLICY, &json!({"spec": {"variables": variables, "validations": [{"expression": "true"}]}}));
        world.nodes(&format!("revoke {name}")).ok();
        assert!(is_listed(cluster, "node1699"));
        assert_eq!(cluster.get(POLICY).unwrap()["spec"]["matchConditions"].is_array(), has_condition);
        assert!(!can_write(cluster, &pair, &name) && can_write(cluster, &healthy.0, &healthy.1));
    }
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn an_upgrade_lists_the_revoked_nodes_but_a_bad_record_does_not_stop_the_control_plane() {
    let world = World::in_own_cluster("127.0.0.1");
    let cluster = world.cluster();
    let saved: Value = serde_json::from_str(include_str!("../../released/aaef5d9/nodejoins.json")).unwrap();
    let saved =
        saved["items"].as_array().unwrap().iter().find(|it| it["metadata"]["name"] == "revoked.internal").unwrap();
    for name in ["cp", "worker"] {
        cluster.register(name, "");
        let spec =
            with(&saved["spec"], json!({"machine": format!("alwaysallow:{name}"), "revoked": {"at": minutes_ago(60)}}));
        cluster.create(
            NODE_JOINS,
            &json!({"apiVersion": saved["apiVersion"], "kind": "NodeJoin", "metadata": {"name": name}, "spec": spec}),
        );
    }
    cluster.label("cp", "node-role.kubernetes.io/control-plane", "");
    let _server = world.start();
    until("the worker to be listed", || is_listed(cluster, "worker"));
    until("doctor", || {
        world.admin("doctor --config admin.yaml").stdout.contains("revoke it again with --control-plane")
    });
    assert!(!is_listed(cluster, "cp"));
    assert_has!(world.admin("status").ok(), "revocation   off");
    world.nodes("revoke cp --control-plane").ok();
    assert!(is_listed(cluster, "cp"));
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_second_run_finishes_an_interrupted_one_and_no_command_claims_what_is_not_in_force() {
    let world = World::in_own_cluster("127.0.0.1");
    let cluster = world.cluster();
    let server = world.start_enforcing();
    for name in ["a", "b", "c"] {
        server.join(&named(name)).send().ok();
        cluster.register(name, "");
    }
    assert_has!(world.nodes("revoke a typo").exits(1), "no record and no Node named typo");
    assert!(cluster.record("a").unwrap()["spec"]["revoked"].is_null());
    world.nodes("revoke a b").ok();
    let rule = text(&world.config["rules"][1]["name"]);
    assert_eq!(
        world.nodes(&format!("revoke --rule {rule} --cordon --yes")).ok().matches("revoked and cordoned").count(),
        3
    );
    assert!(["a", "b", "c"].iter().all(|name| cluster.node(name).unwrap()["spec"]["unschedulable"] == true));

    cluster.shell("kubectl delete validatingadmissionpolicybinding node-authorizer-revoked").ok();
    until("status", || world.admin("status").ok().contains("the admission policy is not in force on any API server"));
    assert_has!(world.admin("doctor --config admin.yaml").stdout, "error    the admission policy");
    assert_has!(world.nodes("revoke a").exits(1), "is on record, but is not in force");
    server.shows("api_servers{layer=\"policy\",state=\"off\"} 1");
}
