//! The image, by the chart, on a real control-plane kubelet: from `helm install` to a reinstall.

mod existing;
mod rotation;

use super::*;
use crate::support::aws::{ACCOUNT, REGION_KEY};
use crate::support::control_plane::{IMAGE, publish_kubeadms_config, start_control_plane};
use crate::support::process::Daemon;

struct Worker {
    node: Node,
    instance: Instance,
    imds: Imds,
}

impl Worker {
    fn boot(world: &World, vpc: &str) -> Self {
        let node = Node::boot();
        let instance = world.launch(|it| (it.address, it.vpc) = (node.address.clone(), vpc.into()));
        node.route();
        node.set_dmi("sys_vendor", "Amazon EC2");
        write(node.path("/etc/node-authorizer/ca.crt"), world.ca.pem());
        Self { imds: Imds::start(&node.gateway, &instance), node, instance }
    }

    fn command(&self, line: &str) -> std::process::Command {
        let mut shell = self.node.command("sh");
        let path = format!("{}:{}", std::env::var("STATIC_PROGRAMS").unwrap(), std::env::var("PATH").unwrap());
        shell.env("AWS_EC2_METADATA_SERVICE_ENDPOINT", &self.imds.double.url).env("PATH", path).args(["-ec", line]);
        shell
    }

    fn run(&self, line: &str) -> process::Finished {
        self.command(line).run()
    }

    /// Runs the timer's unit with the flags of this join, and returns what it says. It finds a `systemctl` that works
    /// only if the test has put one in `/var/lib/bin`.
    fn run_timer(&self, join: &str) -> String {
        let unit = include_str!("../../../deploy/systemd/node-join-refresh.service");
        let lines = unit.lines().filter_map(|line| line.strip_prefix("ExecStart=/usr/local/bin/"));
        let lines = lines.map(|line| line.replace("$NODE_JOIN_FLAGS", join.trim_start_matches("node-join")));
        lines.map(|line| self.run(&format!("PATH=/var/lib/bin:$PATH {line}")).exits(0)).collect()
    }
}

/// The command that the chart's notes print, which starts with this.
fn noted<'a>(notes: &'a str, start: &str) -> &'a str {
    notes.lines().filter_map(|line| line.strip_prefix("  ")).find(|line| line.starts_with(start)).unwrap()
}

fn join_by_kubeadm(worker: &Worker, world: &World, notes: &str) {
    let node = &worker.node;
    let join = noted(notes, "node-join");
    worker.run(join).exits(0);
    // These are about the host's kernel and init system.
    let kubeadm =
        format!("{} --ignore-preflight-errors SystemVerification,Swap,Service-Kubelet", noted(notes, "kubeadm join"));
    let mut kubeadm = Daemon::start(node.command("sh").args(["-c", &kubeadm]), &world.path(""));
    let flags = node.start_kubelet_for_kubeadm(&mut kubeadm);
    assert_has!(flags, format!("--hostname-override={}", worker.instance.dns_name));
    assert_has!(flags, format!("--provider-id={}", worker.instance.provider_id()));
    assert_eq!(kubeadm.wait().code(), Some(0));
    node.ready(world, &worker.instance.dns_name);

    // The timer's unit, whose restart command would fail here if it ran.
    let state = || {
        worker.run("find /etc/kubernetes /var/lib/kubelet/pki /var/lib/node-authorizer ! -type d -printf '%p %T@\\n' | sort").ok()
    };
    let before = state();
    worker.run_timer(join);
    assert_eq!(state(), before);
}

fn rule(name: &str, vpc: &str, ttl: &str) -> Value {
    json!({"name": name, "authorizer": "aws", "match": {"account": ACCOUNT, "vpc": vpc}, "certificateTtl": ttl})
}

/// Starts the control-plane node, and returns the chart's values for it.
fn prepare(world: &World, control_plane: &Node) -> Value {
    let cluster = world.cluster();
    cluster.remove_manual_rbac();
    cluster.shell("kubectl delete -f charts/node-authorizer/crds").ok();
    control_plane.route();
    start_control_plane(control_plane, world, &control_plane.address);
    publish_kubeadms_config(world);

    let config = json!({
        "cluster": {"name": "prod", "apiServer": cluster.url}, "tls": {"names": [control_plane.address, "join.test"]},
        "webhook": {"allowFrom": format!("{}/32", control_plane.gateway)},
        "authorizers": {"aws": {}}, "rules": [rule("first", "vpc-0abc", "720h")],
    });
    let own =
        json!({"apiServer": {"url": cluster.url}, "log": {"hostPath": "/var/log/node-authorizer"}, "config": config});
    with(&values_for_doubles(world), own)
}

/// The chart's values for our image, for workers that run kubeadm, and for the doubles of AWS.
fn values_for_doubles(world: &World) -> Value {
    let nowhere = [("AWS_EC2_METADATA_SERVICE_ENDPOINT", process::NOWHERE.to_owned())];
    let environment = world.environment.iter().chain(&nowhere);
    json!({
        "image": {"repository": IMAGE}, "kubeadm": {"enabled": true},
        "awsCertificates": {"rsa2048": {"eu-west-1": REGION_KEY.certificate}},
        "extraEnv": environment.map(|(name, value)| json!({"name": name, "value": value})).collect::<Vec<_>>(),
    })
}

/// Installs or upgrades the chart, waits for its pod, and returns its notes.
fn install(world: &World, values: &Value) -> String {
    let cluster = world.cluster();
    write(world.path("values.json"), values.to_string());
    let helm = "helm upgrade --install node-authorizer charts/node-authorizer --namespace kube-system --values";
    let notes = cluster.shell(&format!("{helm} {}", world.path("values.json").display())).ok();
    let rolled_out = cluster.shell("kubectl -n kube-system rollout status daemonset/node-authorizer --timeout 2m");
    let why = || {
        cluster.shell(
            "kubectl -n kube-system describe pods | tail -30; kubectl -n kube-system logs daemonset/node-authorizer",
        )
    };
    assert_eq!(rolled_out.code, Some(0), "{:?}", why());
    until("a pod", || cluster.shell("kubectl -n kube-system get pods").ok().contains("1/1"));
    notes
}

#[test]
#[ignore = "needs root, a kubelet, containerd, buildah and Helm: use tests/run"]
fn installs_admits_upgrades_and_leaves_no_kubelet_stranded() {
    let control_plane = Node::boot();
    let mut world = World::in_own_cluster(&control_plane.gateway);
    let _sts = world.identify_as(ACCOUNT);
    let cluster = world.cluster();
    let _controllers = cluster.run_pods();
    // This API server is not on the pod's host, so it could not reach the admission webhooks.
    let values = with(&prepare(&world, &control_plane), json!({"config": {"webhook": {"admission": false}}}));
    let install = |values: &Value| install(&world, values);
    let notes = install(&values);
    assert_has!(cluster.shell("kubectl get node cp").ok(), "NotReady");

    let by_kubeadm = Worker::boot(&world, "vpc-0abc");
    join_by_kubeadm(&by_kubeadm, &world, &notes);
    assert_has!(
        read(control_plane.path("/var/log/node-authorizer/node-authorizer.log")),
        by_kubeadm.instance.machine()
    );

    cluster.use_webhook(&format!("https://{}:10443", control_plane.address));
    // The control-plane node has no record, so it needs the binding that the manual gives it.
    cluster.allow_self_renewal("--user system:node:cp");
    let doctor = eventually("a clean doctor", || {
        Some(cluster.shell(noted(&notes, "kubectl config view")))
            .inspect(|run| eprintln!("{run:?}"))
            .filter(|run| run.code == Some(0) && run.stdout.matches("Fix:").count() == 2)
    });
    assert_has!(doctor.stdout, "Remove webhook.admission");
    assert_has!(doctor.stdout, "Nodes that have no record (1): cp");
    assert_has!(doctor.stdout, "ok       the revocation webhook");

    // A new rule reaches the running pod.
    let worker = Worker::boot(&world, "vpc-0def");
    let pod = || cluster.shell("kubectl -n kube-system get pods -o name").ok();
    let join = noted(&notes, "node-join").replace("--layout kubeadm-join", "");
    let first_pod = pod();
    assert_has!(worker.run(&join).exits(3), "no-rule-matched");
    let rules = [rule("first", "vpc-0abc", "720h"), rule("second", "vpc-0def", "1m")];
    let values = with(&values, json!({"config": {"rules": rules}}));
    install(&values);
    until("the new rule", || worker.run(&join).code == Some(0));
    assert_eq!(pod(), first_pod);

    // That certificate is due for rotation soon, and its kubelet starts only once the server has gone.
    cluster.change_flag("--authorization-config authorization.yaml", "--authorization-mode Node,RBAC");
    worker.run(&format!("{join} --force")).exits(0);
    cluster.shell(block(include_str!("../../../docs/tasks/install.md"), "helm uninstall")).ok();
    until("the pod to go", || pod().is_empty());
    let first = read(worker.node.path(CURRENT));
    worker.node.start_kubelet("--kubeconfig /var/lib/kubelet/kubeconfig");
    worker.node.ready(&world, &worker.instance.dns_name);
    until("the kubelet to rotate", || {
        ![first.as_str(), ""].contains(&worker.node.command("cat").arg(CURRENT).run().stdout.as_str())
    });

    // This time it is not root, and has its CA from a Secret. It knows the machine's join secret.
    let [cert, key] = [&world.ca.cert, &world.ca.key].map(|path| path.display());
    cluster.shell(&format!("kubectl -n kube-system create secret tls ca --cert {cert} --key {key}")).ok();
    install(&with(&values, json!({"ca": {"from": "secret", "secretName": "ca"}, "log": null})));
    assert_eq!(
        control_plane.command("sh").args(["-c", "stat -c %u /proc/$(pidof node-authorizer)"]).run().ok(),
        "65532\n"
    );
    assert_has!(worker.run(&format!("{join} --root /var/lib/copy")).exits(3), "already-joined");
    worker.run(&format!("{join} --force")).exits(0);
}

#[test]
#[ignore = "needs root, a kubelet, containerd, buildah and Helm: use tests/run"]
fn the_runbook_brings_back_a_cluster_whose_certificates_have_all_expired() {
    let control_plane = Node::boot();
    let mut world = World::in_own_cluster(&control_plane.gateway);
    let _sts = world.identify_as(ACCOUNT);
    let cluster = world.cluster();
    let _controllers = cluster.run_pods();
    let notes = install(&world, &prepare(&world, &control_plane));
    let join = noted(&notes, "node-join").replace("--layout kubeadm-join", "");
    let [joined, unrecorded] = [(); 2].map(|()| Worker::boot(&world, "vpc-0abc"));
    joined.run(&join).exits(0);
    for worker in [&joined, &unrecorded] {
        cluster.register(&worker.instance.dns_name, &worker.instance.provider_id());
        world.ec2.set(&Instance { launched_at: minutes_ago(600), ..worker.instance.clone() });
    }

    // Everything is off for longer than the kubelets' certificates last.
    control_plane.stop_kubelet();
    control_plane.command("sh").args(["-c", "kill -9 $(pidof node-authorizer)"]).run().ok();
    expire_certificate(&world, &control_plane, "cp");
    expire_certificate(&world, &joined.node, &joined.instance.dns_name);
    joined.run(&format!("{join} --timeout 2s")).exits(4);

    let page = include_str!("../../../docs/tasks/recover.md");
    let issue = block(page, "node-authorizer issue")
        .replace("cp-1", "cp")
        .replace("https://10.0.0.11:6443", &cluster.url)
        .replace("10.0.0.11", &control_plane.address)
        .replace("--layout kubeadm", "")
        .replace("systemctl restart kubelet", "");
    control_plane.command("sh").args(["-ec", &issue.replace("node-authorizer", process::NODE_AUTHORIZER)]).run().ok();
    control_plane.start_kubelet("--kubeconfig /var/lib/kubelet/kubeconfig");
    assert_has!(joined.run(&format!("{join} --timeout 2m")).exits(0), "joined as");

    assert_has!(unrecorded.run(&format!("{join} --timeout 2s")).exits(4), "name-in-use");
    let mut admin = cluster.shell_in(&world.path(""), block(page, "grep no-secret"));
    assert_has!(admin.envs(world.environment.clone()).run().ok(), &unrecorded.instance.dns_name);
    cluster.shell(&block(page, "nodes release").replace("NAME", &unrecorded.instance.dns_name)).ok();
    unrecorded.run(&join).exits(0);
    for worker in [&joined, &unrecorded] {
        worker.node.start_kubelet("--kubeconfig /var/lib/kubelet/kubeconfig");
        worker.node.beats(&world, &worker.instance.dns_name);
    }
}
