//! An incident from start to end: the chart's pods on two control-plane nodes, each with an API server, and a real kubelet.
//!
//! The cluster's first API server serves the controllers and the admin. It is on no node, has no Lease, and is not behind
//! the Service.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::enforcement::thief::{PODS, Stage, Thief, pod};
use crate::support::control_plane::{IMAGE, start_named_control_plane};
use crate::support::http::Poller;
use crate::support::node::Node;
use crate::support::process::NODE_JOIN;
use crate::support::*;

const RUNBOOK: &str = include_str!("../../../docs/tasks/revoke.md");

#[test]
#[ignore = "needs root, a kubelet, containerd, buildah and Helm: use tests/run"]
fn a_revoked_node_is_contained_on_each_api_server_after_helm_install_alone() {
    let hosts = [Node::boot(), Node::boot()];
    let worker = Node::boot();
    let world = World::in_own_cluster(&hosts[0].gateway);
    let cluster = world.cluster();
    cluster.change_flag(
        "--endpoint-reconciler-type",
        "--feature-gates APIServerIdentity=false --endpoint-reconciler-type",
    );
    cluster.shell("kubectl -n kube-system delete leases --all").ok();
    let _controllers = cluster.run_pods();
    cluster.remove_manual_rbac();
    worker.route();
    let mut api_servers = at_once(hosts.iter().zip(["cp-1", "cp-2"]), |(host, name)| {
        host.route();
        host.command("hostname").arg(name).run().ok();
        start_named_control_plane(host, &world, &host.address, name);
        Some(cluster.start_api_server_on(host, false))
    });
    let urls = hosts.each_ref().map(|host| format!("https://{}:6443", host.address));
    let admin = |script: &str| cluster.shell(script);
    let shows = |command: &str, part: &str| {
        until(part, || Some(admin(command)).inspect(|run| eprintln!("{run:?}")).unwrap().stdout.contains(part))
    };
    let rolled_out = || admin("kubectl -n kube-system rollout status daemonset/node-authorizer --timeout 3m").ok();

    let rule = json!({"name": "workers", "authorizer": "alwaysallow", "kubelet": {"labels": {"pool": "web"}}});
    let config = json!({
        "cluster": {"name": "prod", "apiServer": urls[0]}, "tls": {"names": [hosts[0].address, "join.test"]},
        "authorizers": {"alwaysallow": {}}, "rules": [rule],
    });
    write(world.path("values.json"), json!({"image": {"repository": IMAGE}, "config": config}).to_string());
    admin(&format!(
        "helm install node-authorizer charts/node-authorizer -n kube-system -f {}",
        world.path("values.json").display()
    ))
    .ok();
    until("the pods", || admin("kubectl -n kube-system get pods").ok().matches("1/1").count() == 2);
    let layers = |states: &str| hosts.iter().map(|host| format!("{}:6443 {states}", host.address)).collect::<Vec<_>>();
    let waits_for_layers =
        |rows: &[String]| rows.iter().for_each(|row| shows("node-authorizer status | tr -s ' '", row));
    waits_for_layers(&layers("enforced enforced off"));

    write(worker.path("/etc/node-authorizer/ca.crt"), world.ca.pem());
    let flags = format!(
        "--server https://{}:10443 --ca-file /etc/node-authorizer/ca.crt --authorizer alwaysallow --node-name stolen",
        hosts[0].address
    );
    worker.command(NODE_JOIN).words(&flags).run().exits(0);
    worker.import_image();
    worker.start_kubelet("--kubeconfig /var/lib/kubelet/kubeconfig");
    assert_eq!(worker.ready(&world, "stolen")["metadata"]["labels"]["pool"], "web");
    let pair = worker.command("cat").arg("/var/lib/kubelet/pki/kubelet-client-current.pem").run().ok();
    let thief = Thief::new(cluster, "stolen", &pair);
    let placement = json!({"nodeSelector": {"pool": "web"}, "tolerations": [{"operator": "Exists"}]});
    let template = with(&pod("", ""), json!({"metadata": {"labels": {"app": "agent"}}, "spec": placement}));
    let spec = json!({"selector": {"matchLabels": {"app": "agent"}}, "template": template});
    cluster
        .create("/apis/apps/v1/namespaces/default/daemonsets", &json!({"metadata": {"name": "agent"}, "spec": spec}));
    shows("kubectl get pods >&2; kubectl get pods | grep -c Running", "2\n");
    urls.iter().for_each(|url| thief.waits_for(url, Stage::Trusted));

    assert_has!(admin("node-authorizer nodes revoke stolen").ok(), "Every API server refuses its writes");
    urls.iter().for_each(|url| thief.finds(url, Stage::Revoked));
    until("the kubelet's log", || {
        read(worker.path("/var/log/kubelet.log")).contains("node-authorizer: the node is revoked")
    });

    // With our server down, and then just after an API server's restart.
    let affinity = |selector: &str| {
        format!(
            "kubectl -n kube-system patch daemonset node-authorizer --type merge -p '{{\"spec\": {{\"template\": {{\"spec\": {{\"nodeSelector\": {selector}}}}}}}}}'"
        )
    };
    admin(&affinity(r#"{"nowhere": ""}"#)).ok();
    until("the pods to go", || admin("kubectl -n kube-system get pods").ok().is_empty());
    waits_for_layers(&layers("enforced off off"));
    let mut restart = |index: usize, asks_webhook: bool| {
        api_servers[index] = None;
        api_servers[index] = Some(cluster.start_api_server_on(&hosts[index], asks_webhook));
    };
    restart(1, false);
    urls.iter().rev().for_each(|url| thief.finds(url, Stage::Revoked));

    admin(&block(RUNBOOK, "--evict").replace("NAME", "stolen")).ok();
    admin(&affinity("null")).ok();
    shows("kubectl get events", "no pod may be put on a node that is revoked");
    assert_eq!(cluster.get(&format!("{PODS}?fieldSelector=spec.nodeName=stolen")).unwrap()["items"], json!([]));
    urls.iter().for_each(|url| thief.waits_for(url, Stage::Evicted));

    // Each restart also turns the authorization webhook on.
    restart(0, true);
    let exposure = block(RUNBOOK, "nodes exposure").replace("NAME", "stolen");
    shows(&format!("{exposure} | grep -c restart || true").replace("\n |", " |"), "1\n");
    assert_has!(admin(&exposure).stdout, format!("restart the API server on {}:6443", hosts[1].address));
    waits_for_layers(&[layers("enforced enforced enforced").remove(0), layers("enforced enforced off").remove(1)]);
    assert_has!(
        admin("node-authorizer doctor").stdout,
        format!("the revocation webhook: not in force on {}:6443", hosts[1].address)
    );
    restart(1, true);
    shows(&exposure, "It is safe to rotate");
    waits_for_layers(&layers("enforced enforced enforced"));
    urls.iter().for_each(|url| thief.finds(url, Stage::WithAuthorizationWebhook));

    // Each request names another object, so that no answer comes from the API server's cache.
    rolled_out();
    let (is_over, identity) = (AtomicBool::new(false), cluster.save_pair(&pair));
    let statuses: Vec<u16> = std::thread::scope(|scope| {
        let reader = scope.spawn(|| {
            let poller = Poller::new(&cluster.ca.cert, Some(&identity));
            let urls = urls.iter().cycle().take_while(|_| !is_over.load(Ordering::Relaxed));
            let read = |url| poller.get(&format!("{url}/api/v1/namespaces/default/services/{}", unique("any"))).status;
            urls.map(read).inspect(|_| std::thread::sleep(std::time::Duration::from_millis(20))).collect()
        });
        let script = "old=$(kubectl -n kube-system get pods -o name); kubectl -n kube-system rollout restart daemonset/node-authorizer
            kubectl -n kube-system wait --for delete --timeout 3m $old";
        let rollout = admin(script);
        is_over.store(true, Ordering::Relaxed);
        rollout.ok();
        reader.join().unwrap()
    });
    assert!(statuses.len() > 20 && statuses.iter().all(|status| *status == 403), "{statuses:?}");

    admin("helm uninstall node-authorizer -n kube-system").ok();
    until("the webhooks to go", || admin("kubectl get mutatingwebhookconfigurations").ok().is_empty());
    worker.beats(&world, "stolen");
}
