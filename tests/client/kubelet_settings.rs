//! The `kubelet` blocks, and `node-join sync` and `check`.

use crate::support::world::{named, node_join};
use crate::support::*;

const DROP_IN: &str = "node/var/lib/node-authorizer/kubelet.conf.d/50-node-authorizer.conf";

#[test]
fn a_rules_block_goes_on_top_of_the_clusters() {
    let mut world = World::standalone();
    assert_eq!(world.start().join(&named("a")).send().ok().get("kubelet"), None);
    let taint = |key: &str, value: &str| json!({"key": key, "value": value, "effect": "NoSchedule"});
    let block = |config: Value, labels: Value, taints: Value| json!({"kubelet": {"config": config, "labels": labels, "taints": taints}});
    world.configure(json!({"cluster": {"serviceCidr": ["fd00:1::/108", "10.96.0.0/12"]}}));
    world.configure(block(
        json!({"maxPods": 10, "evictionHard": {"a": "1", "b": "1"}}),
        json!({"x": "1", "y": "1"}),
        json!([taint("s", "1"), taint("t", "1")]),
    ));
    world.rule(1, block(json!({"evictionHard": {"b": "2"}}), json!({"y": "2"}), taint("t", "2")));
    let config = json!({"clusterDNS": ["fd00:1::a"], "maxPods": 10, "evictionHard": {"a": "1", "b": "2"}});
    let expected = block(config, json!({"x": "1", "y": "2"}), json!([taint("s", "1"), taint("t", "2")]));
    assert_eq!(world.start().join(&named("a")).send().ok()["kubelet"], expected["kubelet"]);
}

#[test]
fn refuses_what_kubernetes_would() {
    let world = World::standalone();
    for (kubelet, cause) in [
        (json!({"labels": {"a b": "c"}}), "kubelet: labels"),
        (json!({"taints": {"key": "a", "value": "b\r\nX: y", "effect": "NoSchedule"}}), "kubelet: taints"),
        (json!({"taints": {"key": "a", "effect": "Never"}}), "NoSchedule"),
        (json!({"config": {"kind": "Other"}}), "leave out kind"),
        (json!({"config": {"maxPods": "110"}}), "maxPods: a kubelet would not start with \"110\""),
        (json!({"config": {"failSwapOn": "false"}}), "true or false"),
        (json!({"config": {"syncFrequency": 60}}), "a duration"),
        (json!({"config": {"imageMaximumGCAge": "7d"}}), "a duration"),
        (json!({"config": {"kubeReserved": {"cpu": 1}}}), "put quotes around numbers"),
        (json!({"config": {"featureGates": {"A": "true"}}}), "a map of true or false"),
    ] {
        assert_has!(world.start_error(json!({"kubelet": kubelet})), cause);
    }
}

#[test]
fn one_text_becomes_a_list_and_an_unknown_field_is_a_warning() {
    let mut world = World::standalone();
    world.configure(json!({"kubelet": {"config": {"clusterDNS": "10.96.0.53", "maxPod": 5}}}));
    let config = world.start().join(&named("a")).send().ok()["kubelet"]["config"].take();
    assert_eq!(config, json!({"clusterDNS": ["10.96.0.53"], "maxPod": 5}));
    assert_has!(world.admin("config check admin.yaml").ok(), "no field \"maxPod\"; did you mean \"maxPods\"");
}

#[test]
fn sync_writes_and_restarts_only_when_something_differs_and_only_for_the_owner() {
    let mut world = World::standalone();
    let sync = |server: &Server| {
        server
            .node_join("node", "sync --timeout 5s")
            .current_dir(server.world.path(""))
            .args(["--restart-command", "echo >>restarts"])
            .run()
    };
    let server = world.start();
    assert_has!(sync(&server).exits(1), "join first");
    server.node_join("node", "--authorizer alwaysallow --node-name a").run().exits(0);
    assert_has!(sync(&server).exits(0), "up to date");
    server.call("/v1/kubelet").send().problem("403 untrusted-client");
    drop(server);

    world.configure(json!({"kubelet": {"config": {"maxPods": 58}}}));
    let server = world.start();
    assert_has!(sync(&server).exits(0), "have changed");
    assert_has!(read(world.path(DROP_IN)), "\"maxPods\": 58");
    assert_has!(sync(&server).exits(0), "up to date");
    assert_eq!(read(world.path("restarts")), "\n");
    assert_has!(sync(&world.administer(server, "release a --cut-off")).exits(3), "not-adopted");
}

#[test]
fn check_shows_the_source_address_and_each_server_that_cannot_be_used() {
    let world = World::standalone();
    let server = world.start();
    assert_has!(server.node_join("node", "check").run().exits(0), "it sees this machine as 127.0.0.1");
    let output =
        node_join(&world, "https://127.0.0.1:9", "node", &format!("check --server {}", server.url)).run().exits(1);
    assert!(output.contains("refused") && output.contains("cluster prod") && output.contains("1 of 2"), "{output}");
    assert!(!world.path("node").exists() && server.audit().is_empty());
}

mod cluster {
    use super::*;

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn the_curl_route_gives_the_taints_in_the_form_of_the_kubelets_flag() {
        let mut world = World::in_shared_cluster();
        let taints = json!([{"key": "a/b", "value": "c", "effect": "NoExecute"}, {"key": "d", "effect": "NoSchedule"}]);
        let server = world.configure(json!({"kubelet": {"taints": taints}})).start();
        let call = server
            .call(&format!("/v1/kubeconfig/alwaysallow?nodeName={}", unique("node")))
            .header(&format!("Join-Secret: {SECRET}"));
        assert_eq!(call.post("").send().header("node-taints"), Some("a/b=c:NoExecute,d=:NoSchedule"));
    }
}
