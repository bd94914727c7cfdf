//! From `init` to a machine that boots and joins: the chart's pod on a real kubelet, and a guest under QEMU.

mod getting_started;
mod guest;

use std::process::Command;

use crate::support::aws::{Imds, Instance};
use crate::support::control_plane::start_control_plane;
use crate::support::guest::{Guest, Link, Platform};
use crate::support::node::Node;
use crate::support::process::Daemon;
use crate::support::sts::Sts;
use crate::support::*;

const SERVER_NAME: &str = "join.prod.internal";

/// A running cluster with no node-authorizer yet, and an EC2 instance that is about to boot.
struct Scene {
    instance: Instance,
    imds: Imds,
    link: Link,
    _helpers: Vec<Daemon>,
    _sts: Sts,
    world: World,
    control_plane: Node,
}

impl Scene {
    /// `own_address` is one more for the control-plane node, and the one that its Node shows.
    fn new(own_address: Option<&str>) -> Self {
        let control_plane = Node::boot();
        let mut world = World::in_own_cluster(&control_plane.gateway);
        let sts = Sts::serve(&mut world);
        let cluster = world.cluster();
        cluster.remove_manual_rbac();
        cluster.shell("kubectl delete -f charts/node-authorizer/crds").ok();
        cluster.name_in_kubeconfig("prod");
        let mut helpers = Vec::from(cluster.run_pods());
        control_plane.route();
        if let Some(address) = own_address {
            control_plane.command("ip").words(&format!("address add {address}/32 dev eth0")).run().ok();
            cluster.shell(&format!("ip route add {address} via {}", control_plane.address)).ok();
        }
        start_control_plane(&control_plane, &world, own_address.unwrap_or(&control_plane.address));

        // The pod finds its API server on its host's loopback, and here the doubles of AWS too.
        for url in [&cluster.url, &sts.double.url, &world.ec2.double.url] {
            let port = url.rsplit(':').next().unwrap();
            let relay = format!("--listen 127.0.0.1:{port} /lib/systemd/systemd-socket-proxyd {}:{port}", world.host);
            helpers.push(Daemon::start(control_plane.relay_command().words(&relay), &world.path("")));
        }
        let metadata = [("AWS_EC2_METADATA_SERVICE_ENDPOINT", process::NOWHERE.to_owned())];
        let on_loopback =
            |(name, value): &(&str, String)| json!({"name": name, "value": value.replace(&world.host, "127.0.0.1")});
        let environment: Vec<Value> = world.environment.iter().chain(&metadata).map(on_loopback).collect();
        write(world.path("doubles.json"), json!({"extraEnv": environment}).to_string());

        let link = Link::new();
        let instance = world.launch(|it| {
            it.account = moto::ACCOUNT.into();
            it.address = link.address.clone();
            it.profile = format!("arn:aws:iam::{}:instance-profile/prod-nodes", moto::ACCOUNT);
        });
        let imds = Imds::start(&link.gateway, &instance);
        imds.grant(None, &sts.session_of(&instance, "aws:ec2-instance"));
        Self { instance, imds, link, _helpers: helpers, _sts: sts, world, control_plane }
    }

    /// The admin's shell. Helm gets one more file of values there, which only points the pod at the doubles.
    fn shell(&self, script: &str) -> Command {
        let helm =
            r#"helm() { if [ "$1" = install ]; then set -- "$@" --values doubles.json; fi; command helm "$@"; }"#;
        self.world.cluster().shell_in(&self.world.path(""), &format!("{helm}\n{script}"))
    }

    fn boot(&self, user_data: &str) -> Guest {
        self.boot_with(user_data, false)
    }

    fn boot_with(&self, user_data: &str, has_tpm: bool) -> Guest {
        let hosts = format!("{} {SERVER_NAME}", self.control_plane.address);
        let images = &self.control_plane.path("/var/lib/image/image.tar");
        Guest::boot(
            &Platform { link: &self.link, hosts, metadata_url: &self.imds.double.url, images, has_tpm },
            user_data,
        )
    }

    /// The Node, once the kubelet of the guest's present boot has reported it Ready.
    fn ready(&self, guest: &mut Guest) -> Value {
        let boot_id = guest.run("cat /proc/sys/kernel/random/boot_id");
        let node = guest.eventually("the Node to be Ready", |_| {
            let node = self.world.cluster().ready_node(&self.instance.id)?;
            (node["status"]["nodeInfo"]["bootID"] == boot_id.trim()).then_some(node)
        });
        assert_eq!(node["spec"]["providerID"], self.instance.provider_id());
        node
    }

    /// A pod runs only if the kubelet has containerd's cgroup driver. Its log needs the serving certificate.
    fn assert_runs_a_pod(&self, guest: &mut Guest) {
        guest.import_images();
        let spec = json!({
            "nodeName": self.instance.id, "hostNetwork": true, "tolerations": [{"operator": "Exists"}],
            "containers": [{"name": "hello", "image": "test.invalid/hello:1"}],
        });
        self.world
            .cluster()
            .create("/api/v1/namespaces/default/pods", &json!({"metadata": {"name": "hello"}, "spec": spec}));
        guest.eventually("the pod's log", |_| {
            (self.shell("kubectl logs hello").run().stdout == "hello\n").then_some(())
        });
    }

    fn admitted_joins(&self) -> usize {
        let log = self.shell("kubectl --namespace kube-system logs daemonset/node-authorizer").run().ok();
        log.lines().filter(|line| line.contains(r#""message":"join""#) && line.contains(r#""outcome":"allow""#)).count()
    }

    /// It comes back on the certificate that it has, with no failed unit of ours.
    fn assert_survives_a_reboot(&self, guest: &mut Guest) {
        let joins = self.admitted_joins();
        guest.reboot();
        self.ready(guest);
        assert_eq!(self.admitted_joins(), joins);
        assert_has!(guest.run("journalctl --boot --unit node-join.service"), "already holds a certificate");
        assert_eq!(guest.run("systemctl list-units --failed --no-legend 'node-join*'"), "");
        guest.run("systemctl is-active node-join-refresh.timer");
    }
}
