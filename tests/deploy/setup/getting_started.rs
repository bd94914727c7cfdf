//! `docs/start/aws.md`, from top to bottom, with moto for AWS. The nodes run `kubeadm join`.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::*;
use crate::support::control_plane::publish_kubeadms_config;
use crate::support::http::Reply;
use crate::support::moto::{Moto, element};
use crate::support::tofu::Tofu;

const PAGE: &str = include_str!("../../../docs/start/aws.md");

/// The output that the page shows after the block with this marker.
fn shown_after(marker: &str) -> &'static str {
    let (_, rest) = PAGE.split_once(&format!("```sh\n{}", block(PAGE, marker))).unwrap();
    rest.split_once("```text\n").unwrap().1.split_once("```").unwrap().0
}

/// The page leaves lines out where it has `…`, and its spacing may differ from a table's.
#[track_caller]
fn assert_shows(output: &str, shown: &str) {
    let squeeze = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    for part in shown.lines().flat_map(|line| line.split('…')) {
        assert_has!(squeeze(output), squeeze(part));
    }
}

struct Reader {
    scene: Scene,
    moto: Moto,
    tofu: Tofu,
    /// An AMI that moto has, in place of the page's.
    image: String,
}

impl Reader {
    /// Follows the page's three steps.
    fn set_up() -> Self {
        let scene = Scene::new(Some("10.0.1.10"));
        publish_kubeadms_config(&scene.world);
        let moto = Moto::start();
        let tofu = Tofu::against(&moto);
        let image = tofu.make_control_plane(&scene.world.path("control-plane"));
        let reader = Self { scene, moto, tofu, image };
        assert_eq!(reader.run("node-authorizer init"), shown_after("node-authorizer init"));
        reader.follow("tofu -chdir=prod apply");
        reader.follow("helm install");
        reader
    }

    fn run(&self, marker: &str) -> String {
        let script = block(PAGE, marker).replace("ami-0123456789abcdef0", &self.image);
        self.tofu.prepare(&mut self.scene.shell(&script)).run().ok()
    }

    /// Runs a block of the page, and compares its output with the page's.
    #[track_caller]
    fn follow(&self, marker: &str) {
        assert_shows(&self.run(marker).replace(&self.scene.instance.id, "i-0a1b2c3d4e5f67890"), shown_after(marker));
    }

    fn launch_templates(&self) -> Reply {
        self.moto.query("ec2", "Action=DescribeLaunchTemplates&Version=2016-11-15")
    }

    /// What the pool's machines boot with.
    fn user_data(&self) -> String {
        let id = element(&self.launch_templates(), "launchTemplateId");
        let query = format!("Action=DescribeLaunchTemplateVersions&Version=2016-11-15&LaunchTemplateId={id}");
        let template = self.moto.query("ec2", &query);
        assert_has!(template.body, "prod-nodes");
        String::from_utf8(BASE64_STANDARD.decode(element(&template, "userData")).unwrap()).unwrap()
    }
}

/// The page's commands, with no machine that boots. It needs the tiers that its modules name.
mod kubelet {
    mod image {
        mod terraform {
            mod moto {
                use crate::deploy::setup::getting_started::*;

                #[test]
                #[ignore = "needs root, a kubelet, buildah, Helm, OpenTofu and moto: use tests/run"]
                fn the_pages_commands_start_a_server_that_hands_out_the_client_and_are_undone() {
                    let reader = Reader::set_up();
                    let Scene { world, control_plane, .. } = &reader.scene;
                    assert_eq!(reader.user_data(), read(world.path("prod/user-data.yaml")));
                    let download = format!(
                        "curl --fail --cacert {} --resolve {SERVER_NAME}:10443:{} https://{SERVER_NAME}:10443/v1/node-join/$(uname -m) \
                         | cmp - {}/node-join",
                        world.ca.cert.display(),
                        control_plane.address,
                        std::env::var("STATIC_PROGRAMS").unwrap()
                    );
                    until("the pod to serve the client", || reader.scene.shell(&download).run().code == Some(0));
                    reader.follow("node-authorizer config check");
                    reader.run("helm uninstall");
                    assert!(!reader.launch_templates().body.contains("<launchTemplateId>"));
                }
            }
        }
    }
}

mod guest {
    use super::*;

    #[test]
    #[ignore = "needs root, QEMU, OpenTofu, moto and a control plane: use tests/boot"]
    fn the_pages_commands_give_a_node_that_joins_and_comes_back_after_a_reboot() {
        let reader = Reader::set_up();
        let scene = &reader.scene;
        let mut guest = scene.boot(&reader.user_data());
        scene.ready(&mut guest);
        assert_kubeadm_finishes(&mut guest);
        assert_eq!(scene.admitted_joins(), 1);
        reader.follow("kubectl get nodes");
        reader.follow("node-authorizer nodes list");
        scene.assert_runs_a_pod(&mut guest);
        scene.assert_survives_a_reboot(&mut guest);
        assert!(!scene.shell("kubectl get csr; kubectl get secrets --all-namespaces").run().ok().contains("bootstrap"));
        recover_a_lost_certificate(scene, &mut guest);
    }
}

fn assert_kubeadm_finishes(guest: &mut Guest) {
    let log = guest.eventually("node-join finish", |guest| {
        let log = guest.run("journalctl --unit node-join-finish.service");
        log.contains("has its certificate").then_some(log)
    });
    assert_has!(log, "This node has joined the cluster");
}

/// The timer's unit gets the kubelet a new certificate, with no second `kubeadm join`.
fn recover_a_lost_certificate(scene: &Scene, guest: &mut Guest) {
    let (cluster, name) = (scene.world.cluster(), &scene.instance.id);
    guest.run("rm /var/lib/kubelet/pki/kubelet-client-current.pem; systemctl start node-join-refresh.service");
    let lease = || cluster.get(&format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{name}"));
    let before = lease();
    guest.eventually("a heartbeat", |_| (lease() != before).then_some(()));
    assert_eq!(scene.admitted_joins(), 2);
}
