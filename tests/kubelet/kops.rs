//! docs/start/kops.md from start to end: `init`'s files, the chart and the hook on a control-plane node, and a kubelet that
//! runs on kops-controller's certificate.

use std::net::SocketAddr;

use super::*;
use crate::support::aws::ACCOUNT;
use crate::support::control_plane::{IMAGE, start_control_plane};
use crate::support::kops_controller::{KopsController, SERVER_NAME};
use crate::support::nodeup::{CONFIG_CALL, KEYS, KopsOnAws, ROLE, call_at, certificate_call};
use crate::support::process::{Daemon, command};
use crate::support::sts::Sts;

const PAGE: &str = include_str!("../../docs/start/kops.md");

fn spec_of(world: &World, file: &str) -> Value {
    serde_saphyr::from_str::<Value>(&read(world.path("prod").join(file))).unwrap()["spec"].take()
}

/// Runs the hook's unit as systemd would, since there is none here.
fn run_hook(world: &World, node: &Node) {
    let spec = spec_of(world, "kops-spec.yaml");
    let values =
        |key: &'static str| text(&spec["hooks"][0]["manifest"]).lines().filter_map(move |it| it.strip_prefix(key));
    for line in values("ExecStart=") {
        let variables = values("Environment=").map(|it| it.trim_matches('"').split_once('=').unwrap());
        node.command("sh").envs(variables).args(["-c", line]).run().ok();
    }
}

/// Gives both ends of the node's link an IPv6 address, and returns the host's and the node's.
fn add_ipv6(node: &Node) -> [String; 2] {
    let number = node.address.split('.').nth(2).unwrap();
    let [host, own] = [1, 2].map(|end| format!("fd00:{number}::{end}"));
    command("ip").words(&format!("address add {host}/64 dev node{number} nodad")).run().ok();
    node.command("ip").words(&format!("address add {own}/64 dev eth0 nodad")).run().ok();
    [host, own]
}

/// Puts the doubles where the pod expects them on its host, and kops-controller's certificate where kops does.
fn start_neighbours(world: &World, node: &Node, kops: &KopsOnAws) -> Vec<Daemon> {
    let folder = "/etc/kubernetes/kops-controller";
    for (from, kind) in [(&kops.controller.tls.cert, "crt"), (&kops.controller.tls.key, "key")] {
        write(node.path(&format!("{folder}/kops-controller.{kind}")), read(from));
    }
    node.command("sh").args(["-ec", &format!("cd {folder}; chown 10011 *; chmod 600 *.key")]).run().ok();
    let port = |url: &str| url.rsplit(':').next().unwrap().to_owned();
    let on_loopback = [&world.cluster().url, &kops.sts.double.url, &world.ec2.double.url]
        .map(|url| (format!("127.0.0.1:{}", port(url)), port(url)));
    let relays = on_loopback.into_iter().chain([("3988".to_owned(), port(&kops.controller.double.url))]);
    let start = |(listen, port)| {
        let relay = format!("--listen {listen} /lib/systemd/systemd-socket-proxyd {}:{port}", world.host);
        Daemon::start(node.relay_command().words(&relay), &world.path(""))
    };
    relays.map(start).collect()
}

fn admin(world: &World, script: &str) -> String {
    // The admin's commands never call STS, whose double has an address that they would refuse.
    let environment = world.environment.iter().filter(|(name, _)| *name != "AWS_ENDPOINT_URL_STS").cloned();
    world.cluster().shell_in(&world.path(""), script).envs(environment).run().ok()
}

/// The pod also needs to be told where the doubles are.
fn install(world: &World) {
    let metadata = [("AWS_EC2_METADATA_SERVICE_ENDPOINT", process::NOWHERE.to_owned())];
    let on_loopback =
        |(name, value): &(&str, String)| json!({"name": name, "value": value.replace(&world.host, "127.0.0.1")});
    let environment: Vec<Value> = world.environment.iter().chain(&metadata).map(on_loopback).collect();
    let webhook = json!({"allowFrom": format!("{}/32", world.host)});
    write(world.path("doubles.json"), json!({"extraEnv": environment, "config": {"webhook": webhook}}).to_string());
    admin(world, &block(PAGE, "helm template").replace("--include-crds", "--include-crds --values doubles.json"));
}

/// Restarts the API server with the flags that kops makes from the spec. It runs outside the control-plane node here.
fn use_webhook(world: &World, control_plane: &Node) {
    let spec = spec_of(world, "kops-webhook.yaml");
    let flags = &spec["kubeAPIServer"];
    assert_eq!(flags["authorizationWebhookConfigFile"], spec["fileAssets"][0]["path"]);
    let connection = text(&spec["fileAssets"][0]["content"]).replace("127.0.0.1", &control_plane.address);
    write(world.path("webhook.conf"), connection.replace("/srv/kubernetes/ca.crt", world.ca.cert.to_str().unwrap()));
    let flags = format!(
        "--authorization-mode {} --authorization-webhook-cache-unauthorized-ttl {} --authorization-webhook-config-file {}",
        text(&flags["authorizationMode"]),
        text(&flags["authorizationWebhookCacheUnauthorizedTtl"]),
        world.path("webhook.conf").display()
    );
    world.cluster().change_flag("--authorization-mode Node,RBAC", &flags);
}

/// Does what nodeup does with the reply, and returns kube-proxy's certificate with its key.
fn boot(world: &World, kops: &KopsOnAws, worker: &Node, instance: &Instance, control_plane: &Node) -> String {
    let [_, certificates] = [CONFIG_CALL.to_owned(), certificate_call(0)].map(|body| {
        let mut curl = worker.command("curl");
        curl.words("--silent --show-error --fail-with-body --data-binary @- --cacert").arg(&world.ca.cert);
        curl.words(&format!(
            "--resolve {SERVER_NAME}:3988:{} https://{SERVER_NAME}:3988/bootstrap",
            control_plane.address
        ));
        curl.args(["--header", &format!("Authorization: {}", kops.token(instance, &body))]);
        serde_json::from_str::<Value>(&curl.feed(&body).ok()).unwrap()["Certs"].take()
    });
    let pair = |name: &str| format!("{}{}", text(&certificates[name]), KEYS[0].0);
    write(worker.path("/var/lib/kubelet/pair.pem"), pair("kubelet"));
    let user = json!({"client-certificate": "/var/lib/kubelet/pair.pem", "client-key": "/var/lib/kubelet/pair.pem"});
    world.cluster().write_kubeconfig(&worker.path("/var/lib/kubelet/kubeconfig"), &world.cluster().url, user);
    let names = format!("NODE_NAME={}\nPROVIDER_ID={}\n", instance.id, instance.provider_id());
    write(worker.path("/var/lib/node-authorizer/node.env"), names);
    worker.start_kubelet("--kubeconfig /var/lib/kubelet/kubeconfig --rotate-certificates=false");
    pair("kube-proxy")
}

#[test]
#[ignore = "needs root, a kubelet, containerd, buildah, iptables and Helm: use tests/run"]
fn the_manual_puts_us_in_front_of_kops_controller_and_takes_us_out_again() {
    let control_plane = Node::boot();
    let mut world = World::in_own_cluster(&control_plane.gateway);
    let controller = KopsController::listen(&world, &format!("{}:0", world.host));
    let kops = KopsOnAws { sts: Sts::serve(&mut world), controller };
    let world = &world;
    let cluster = world.cluster();
    let _controllers = cluster.run_pods();
    cluster.remove_manual_rbac();
    cluster.shell("kubectl delete -f charts/node-authorizer/crds").ok();
    control_plane.route();
    start_control_plane(&control_plane, world, &control_plane.address);
    let _neighbours = start_neighbours(world, &control_plane, &kops);
    let [host_ipv6, own_ipv6] = add_ipv6(&control_plane);
    let ports: [SocketAddr; 2] =
        [&control_plane.address, &format!("[{own_ipv6}]")].map(|host| format!("{host}:3988").parse().unwrap());
    let health = || ports.map(|port| call_at(port, "/healthz", &world.ca.cert).send());
    let launch = |address: &str, profile: &str| {
        world.launch(|it| {
            (it.address, it.ipv6_addresses) = (address.to_owned(), vec![host_ipv6.clone()]);
            it.profile = format!("arn:aws:iam::{ACCOUNT}:instance-profile/{profile}");
        })
    };
    let ask = |port: SocketAddr, instance: &Instance| {
        let authorization = format!("Authorization: {}", kops.token(instance, CONFIG_CALL));
        call_at(port, "/bootstrap", &world.ca.cert).header(&authorization).post(CONFIG_CALL).send().status
    };
    let [member, stranger] = [ROLE, "other"].map(|profile| launch(&world.host, profile));

    // With the hook and no server, the port is closed.
    let init = block(PAGE, "node-authorizer init").replace("111122223333", ACCOUNT);
    assert_has!(init, IMAGE);
    admin(world, &init.replace("--out", "--cluster-name prod --out"));
    until("kops-controller", || health().iter().all(|reply| reply.body == "ok"));
    run_hook(world, &control_plane);
    let rules = || control_plane.command("sh").args(["-c", "(iptables-save; ip6tables-save) | grep 3988"]).run().stdout;
    let once = rules();
    run_hook(world, &control_plane);
    assert_eq!((once.lines().count(), rules()), (4, once));
    assert_eq!((ports.map(|port| ask(port, &member)), kops.forwarded()), ([0, 0], 0));

    install(world);
    until("the server", || health().iter().all(|reply| reply.body == "node-authorizer: ok\n"));
    assert_eq!(ports.map(|port| ask(port, &stranger)), [200, 200]);
    until("why to list the stranger", || admin(world, "node-authorizer why").contains("nodeup.shadow is on"));
    assert_eq!(
        control_plane.command("sh").args(["-c", "stat -c %u /proc/$(pidof node-authorizer)"]).run().ok(),
        "10011\n"
    );

    // As kops applies its addons.
    admin(world, "kubectl apply --server-side --force-conflicts --field-manager kops --filename prod/addon.yaml");
    admin(world, "sed -i '/shadow: true/d' prod/values.yaml");
    install(world);
    until("the rules to be enforced", || ask(ports[0], &stranger) != 200);
    let before = kops.forwarded();
    assert!(ask(ports[1], &stranger) != 200 && kops.forwarded() == before);
    assert_eq!(ports.map(|port| ask(port, &member)), [200, 200]);

    // If the redirect is lost, the port is still closed.
    control_plane
        .command("sh")
        .args(["-ec", "iptables -t nat -F PREROUTING; ip6tables -t nat -F PREROUTING"])
        .run()
        .ok();
    assert_eq!(ports.map(|port| ask(port, &member)), [0, 0]);
    run_hook(world, &control_plane);

    use_webhook(world, &control_plane);
    until("the server", || health()[0].status == 200);
    let worker = Node::boot();
    worker.route();
    let instance = launch(&worker.address, ROLE);
    let kube_proxy = boot(world, &kops, &worker, &instance, &control_plane);
    worker.ready(world, &instance.id);
    assert_has!(admin(world, "node-authorizer nodes list"), &instance.id);
    admin(world, block(PAGE, "nodes adopt"));

    admin(world, &format!("node-authorizer nodes revoke {}", instance.id));
    until("the kubelet to be refused", || {
        read(worker.path("/var/log/kubelet.log")).contains("node-authorizer: the node is revoked")
    });
    assert_eq!(cluster.call_as(&kube_proxy, "/api/v1/services").send().status, 200);
    control_plane.beats(world, "cp");

    // The control plane goes on without the server, and kops-controller answers once the hook's rules are removed.
    admin(world, "kubectl --namespace kube-system delete daemonset node-authorizer --cascade=foreground");
    until("the port to close", || health().iter().all(|reply| reply.status == 0));
    control_plane.beats(world, "cp");
    control_plane.command("sh").args(["-ec", block(PAGE, "-D INPUT")]).run().ok();
    assert_eq!((rules(), ports.map(|port| ask(port, &stranger))), (String::new(), [200, 200]));
}
