//! What happens to a kubelet after it has joined.

use std::time::{Duration, Instant};

use super::*;
use crate::support::http::Call;

const KUBECONFIG: &str = "--kubeconfig /var/lib/kubelet/kubeconfig";

#[test]
#[ignore = "needs root, a kubelet and containerd: use tests/run"]
fn gets_its_serving_certificate_so_that_kubectl_logs_works() {
    let scene = Scene::new();
    let server = scene.world.start();
    let _other = scene.world.start();
    let cluster = scene.world.cluster();
    scene.node_join(&server, "--credential token");
    scene.node.import_image();
    scene.node.start_kubelet(&format!(
        "{KUBECONFIG} --bootstrap-kubeconfig /var/lib/kubelet/bootstrap-kubeconfig --rotate-server-certificates \
         --client-ca-file /var/lib/node-authorizer/ca.crt"
    ));
    scene.assert_ready();

    cluster.kubectl().words("create serviceaccount default").run().ok();
    let container = json!({"name": "hello", "image": "test.invalid/hello:1", "imagePullPolicy": "Never"});
    let spec = json!({"nodeName": scene.instance.dns_name, "hostNetwork": true, "automountServiceAccountToken": false, "containers": [container]});
    cluster.create("/api/v1/namespaces/default/pods", &json!({"metadata": {"name": "hello"}, "spec": spec}));
    // The API server verifies the kubelet's certificate against the cluster's CA.
    until("the pod's log", || cluster.kubectl().words("logs hello").run().stdout == "hello\n");
}

#[test]
#[ignore = "needs root, a kubelet and containerd: use tests/run"]
fn outlasts_three_short_certificates_and_an_outage_in_which_one_is_missed() {
    let mut scene = Scene::new();
    scene.world.rule(0, json!({"certificateTtl": "1m"}));
    let (cluster, node, name) = (scene.world.cluster(), &scene.node, &scene.instance.dns_name);
    cluster.allow_self_renewal("--group system:nodes");
    // With its five minutes of backdating, such a certificate is renewed after one or two minutes.
    cluster.controller_manager().signal("KILL");
    let _manager = cluster.start_controller_manager("--cluster-signing-duration 190s");
    let server = scene.world.start_enforcing();
    scene.node_join(&server, "--credential token");
    node.start_kubelet(&format!(
        "{KUBECONFIG} --bootstrap-kubeconfig /var/lib/kubelet/bootstrap-kubeconfig --rotate-server-certificates"
    ));
    scene.assert_ready();
    let current = || node.command("cat").arg(CURRENT).run().stdout;
    // Waits for a renewal, which must come before the expiry, and returns the seconds that the new certificate has left.
    let renewal = || {
        let earlier = current();
        let changed = || Some(current()).filter(|pair| !pair.is_empty() && *pair != earlier);
        let later = within(Duration::from_secs(200), "a renewal", changed);
        assert!(Timestamp::now() < pki::validity(&earlier)[1]);
        node.beats(&scene.world, name);
        pki::validity(&later)[1].as_second() - Timestamp::now().as_second()
    };
    assert!(renewal() <= 60);

    drop(server);
    assert!(renewal() > 60);
    cluster
        .shell("kubectl delete csr --field-selector spec.signerName=kubernetes.io/kube-apiserver-client-kubelet")
        .ok();
    let server = scene.world.start_enforcing();
    assert_has!(scene.node_join(&server, "sync"), "now has it on record");

    assert!(renewal() <= 60);
    let serving = Call::get(&format!("https://{}:10250/healthz", node.address), &scene.world.ca.cert).send();
    assert_eq!(serving.status, 401, "{serving:?}");
}

/// Has the machine be off until its certificate has expired, and returns once its kubelet is back.
fn outlast_the_certificate(scene: &Scene, flags: &str) {
    let node = &scene.node;
    let name = &scene.instance.dns_name;
    node.start_kubelet(flags);
    scene.assert_ready();
    node.stop_kubelet();
    expire_certificate(&scene.world, node, name);
    scene.world.ec2.set(&Instance { launched_at: minutes_ago(100_000), ..scene.instance.clone() });
    node.start_kubelet(flags);
    node.beats(&scene.world, name);
}

#[test]
#[ignore = "needs root, a kubelet and containerd: use tests/run"]
fn comes_back_by_itself_after_its_certificate_has_expired() {
    let scene = Scene::new();
    let server = scene.world.start();
    let other = scene.world.start();
    let flags = format!("--server {} --server {} --ca-file /etc/node-authorizer/ca.crt", server.url, other.url);
    write(
        scene.node.path("before-kubelet"),
        format!("AWS_EC2_METADATA_SERVICE_ENDPOINT={} {NODE_JOIN} {flags}", scene.imds.double.url),
    );
    outlast_the_certificate(&scene, KUBECONFIG);
}

#[test]
#[ignore = "needs root, a kubelet and containerd: use tests/run"]
fn a_curl_only_node_replaces_a_dead_one_and_survives_expiry() {
    let scene = Scene::new();
    let server = scene.world.start();
    let dead = scene.world.launch(|it| it.dns_name = scene.instance.dns_name.clone());
    server.join(&dead.request()).from(&dead.address).send().ok();
    scene.world.cluster().register(&dead.dns_name, &dead.provider_id());
    scene.world.ec2.set(&dead.terminated());

    write(scene.node.path("before-kubelet"), recipe(&server, &scene.imds.double.url));
    let flags = format!("{KUBECONFIG} --bootstrap-kubeconfig /var/lib/kubelet/bootstrap-kubeconfig");
    scene.node.start_kubelet(&flags);
    scene.node.beats(&scene.world, &dead.dns_name);
    outlast_the_certificate(&scene, &flags);
}

#[test]
#[ignore = "needs root, a kubelet and containerd: use tests/run"]
fn a_revoked_kubelet_is_forbidden_while_others_carry_on_with_or_without_the_webhook() {
    let mut scene = Scene::new();
    scene.world.configure(json!({"listen": "0.0.0.0:0"}));
    let world = &scene.world;
    let cluster = scene.world.cluster();
    let name = &scene.instance.dns_name;
    let server = world.start();
    let other = world.start();
    cluster.use_webhook(&format!("https://127.0.0.1:{}", server.port));
    until("both replicas", || server.is_ready() && other.is_ready());
    scene.node_join(&other, "");
    scene.node.start_kubelet(KUBECONFIG);
    scene.assert_ready();
    let bystander = world.launch(|_| {});
    let own = read(scene.node.path(CURRENT));
    let bystanders = other.pair_for(&bystander);
    let status = |pair: &str| cluster.call_as(pair, "/api/v1/services").send().status;
    assert_eq!((status(&own), status(&bystanders)), (200, 200));

    world.nodes(&format!("revoke {name}")).ok();
    let revoked_at = Instant::now();
    until("the revocation", || status(&own) == 403);
    assert!(revoked_at.elapsed() < Duration::from_secs(5), "the manual promises five seconds");
    until("the kubelet to be refused", || {
        read(scene.node.path("/var/log/kubelet.log")).contains("node-authorizer: the node is revoked")
    });
    assert_eq!(status(&bystanders), 200);

    world.nodes(&format!("release {name}")).ok();
    scene.node.beats(world, name);
    drop(server);
    for _ in 0..3 {
        scene.node.beats(world, name);
        assert_eq!(status(&bystanders), 200);
    }
}

#[test]
#[ignore = "needs root, a kubelet and containerd: use tests/run"]
fn node_join_outwaits_dns_that_is_missing_and_then_stale() {
    let scene = Scene::new();
    let server = scene.world.start();
    let hosts = |address: &str| write(scene.node.path("/etc/hosts"), format!("{address} join.test\n"));
    let mut join = scene.node.command(NODE_JOIN);
    join.words(&format!("--server https://join.test:{} --ca-file /etc/node-authorizer/ca.crt", server.port));
    let mut join = process::Daemon::start(
        join.env("AWS_EC2_METADATA_SERVICE_ENDPOINT", &scene.imds.double.url),
        &scene.world.path(""),
    );
    until("a failed look-up", || join.log().contains("lookup"));
    hosts("127.0.0.9");
    until("a refused connection", || join.log().contains("refused"));
    hosts(&scene.node.gateway);
    assert_eq!(join.wait().code(), Some(0));
}

#[test]
#[ignore = "needs root, a kubelet and containerd: use tests/run"]
fn central_settings_reach_a_running_kubelet_and_so_do_changes() {
    let mut scene = Scene::new();
    let kubelet = json!({"config": {"maxPods": 58}, "labels": {"node-role.kubernetes.io/worker": ""}, "taints": {"key": "new", "effect": "NoSchedule"}});
    scene.world.configure(json!({"cluster": {"serviceCidr": "10.67.97.0/24"}, "kubelet": kubelet}));
    let world = &scene.world;
    let name = &scene.instance.dns_name;
    let path = scene.world.config_file(&scene.world.config.to_string());
    let server = world.listening(world.spawn(&path, ""));
    scene.node_join(&server, "");
    let flags = "--config-dir /var/lib/node-authorizer/kubelet.conf.d --client-ca-file /var/lib/node-authorizer/ca.crt";
    scene.node.start_kubelet(&format!("{KUBECONFIG} {flags}"));
    scene.assert_ready();
    let configz = || {
        Some(world.cluster().call(&format!("/api/v1/nodes/{name}/proxy/configz")).send())
            .filter(|reply| reply.status == 200)
    };
    let live = eventually("/configz", configz).value()["kubeletconfig"].take();
    assert_eq!([&live["maxPods"], &live["clusterDNS"]], [&json!(58), &json!(["10.67.97.10"])]);
    // Each field that a real kubelet shows is known here, with its type.
    let every_field = with(&live, json!({"registerWithTaints": null}));
    write(world.path("every-field.yaml"), with(&world.config, json!({"kubelet": {"config": every_field}})).to_string());
    assert!(!world.admin("config check every-field.yaml").ok().contains("kubelet.config"));
    let node = || world.cluster().node(name).unwrap();
    assert!(node()["spec"]["taints"].as_array().unwrap().contains(&json!({"key": "new", "effect": "NoSchedule"})));
    until("the role label", || node()["metadata"]["labels"]["node-role.kubernetes.io/worker"] == "");

    let change = json!({"kubelet": {"config": {"maxPods": 77}, "labels": {"node-role.kubernetes.io/worker": null, "pool": "b"}}});
    write(&path, with(&world.config, change).to_string());
    until("the new labels", || node()["metadata"]["labels"]["pool"] == "b");
    assert_eq!(node()["metadata"]["labels"].get("node-role.kubernetes.io/worker"), None);
    write(scene.node.path("restart"), format!("kill $(cat {})", scene.node.path("kubelet-pid").display()));
    let sync = format!("sync --restart-command sh<{}", scene.node.path("restart").display());
    assert_has!(scene.node_join(&server, &sync), "have changed");
    until("the new setting", || configz().is_some_and(|reply| reply.value()["kubeletconfig"]["maxPods"] == 77));
    assert_has!(scene.node_join(&server, &sync), "up to date");

    // The type is right, so only the kubelet can tell that it will not start.
    write(&path, with(&world.config, json!({"kubelet": {"config": {"maxPods": -1}}})).to_string());
    server.shows("reloads_total{result=\"ok\"} 2");
    write(
        scene.node.path("restart"),
        format!("kill $(cat {}); echo restarted", scene.node.path("kubelet-pid").display()),
    );
    let try_sync = || {
        let flags = format!("{sync} --timeout 30s --server {} --ca-file /etc/node-authorizer/ca.crt", server.url);
        scene.node.command(NODE_JOIN).words(&flags).run()
    };
    assert_has!(try_sync().exits(1), "keeps its last good ones");
    until("the earlier setting", || configz().is_some_and(|reply| reply.value()["kubeletconfig"]["maxPods"] == 77));
    server.shows("settings_rejected_total 1");
    assert!(server.daemon.log().lines().any(|line| line.contains("does not run with") && line.contains(name)));

    // Neither the timer nor a new join tries them again.
    let again = try_sync();
    assert_eq!((again.code, again.stdout.as_str()), (Some(1), ""));
    scene.node_join(&server, "--force");
    assert_has!(read(scene.node.path("/var/lib/node-authorizer/kubelet.conf.d/50-node-authorizer.conf")), "77");
}
