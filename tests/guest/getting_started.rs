//! `docs/getting-started.md`, from top to bottom, with moto for AWS. The nodes run `kubeadm join`.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::*;
use crate::support::control_plane::publish_kubeadms_config;
use crate::support::moto::{Moto, element};
use crate::support::tofu::Tofu;

const PAGE: &str = include_str!("../../docs/getting-started.md");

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

#[test]
#[ignore = "needs root, QEMU, OpenTofu, moto and a control plane: use tests/run"]
fn the_pages_commands_give_a_node_that_joins_and_comes_back_after_a_reboot() {
    let scene = Scene::new(Some("10.0.1.10"));
    publish_kubeadms_config(&scene.world);
    let moto = Moto::start();
    let tofu = Tofu::against(&moto);
    let image = tofu.make_control_plane(&scene.world.path("control-plane"));
    let run = |marker: &str| {
        let script = block(PAGE, marker).replace("ami-0123456789abcdef0", &image);
        tofu.prepare(&mut scene.shell(&script)).run().ok()
    };
    let follow = |marker: &str| assert_shows(&run(marker), shown_after(marker));

    assert_eq!(run("node-authorizer init"), shown_after("node-authorizer init"));
    follow("tofu -chdir=prod apply");
    follow("helm install");

    // The guest boots on what the node pool's launch template holds.
    let id = element(&moto.query("ec2", "Action=DescribeLaunchTemplates&Version=2016-11-15"), "launchTemplateId");
    let template =
        moto.query("ec2", &format!("Action=DescribeLaunchTemplateVersions&Version=2016-11-15&LaunchTemplateId={id}"));
    let user_data = String::from_utf8(BASE64_STANDARD.decode(element(&template, "userData")).unwrap()).unwrap();
    assert_eq!(user_data, read(scene.world.path("prod/user-data.yaml")));
    assert_has!(template.body, "prod-nodes");
    let mut guest = scene.boot(&user_data);
    scene.ready(&mut guest);
    assert_kubeadm_finishes(&mut guest);
    assert_eq!(scene.admitted_joins(), 1);

    let as_on_the_page = |output: String| {
        let output = output.replace(&scene.instance.dns_name, "ip-10-0-1-23.eu-west-1.compute.internal");
        output.replace(&scene.instance.id, "i-0a1b2c3d4e5f67890")
    };
    for marker in ["kubectl get nodes", "node-authorizer nodes list", "node-authorizer config check"] {
        assert_shows(&as_on_the_page(run(marker)), shown_after(marker));
    }
    scene.assert_runs_a_pod(&mut guest);
    scene.assert_survives_a_reboot(&mut guest);
    recover_while_the_controller_manager_is_slow(&scene, &mut guest);

    run("helm uninstall");
    assert!(!moto.query("ec2", "Action=DescribeLaunchTemplates&Version=2016-11-15").body.contains(&id));
}

fn assert_kubeadm_finishes(guest: &mut Guest) {
    let log = guest.eventually("node-join finish", |guest| {
        let log = guest.run("journalctl --unit node-join-finish.service");
        log.contains("has its certificate").then_some(log)
    });
    assert_has!(log, "This node has joined the cluster");
}

/// The kubelet loses its certificate, and the token that replaces it lapses before anything signs.
fn recover_while_the_controller_manager_is_slow(scene: &Scene, guest: &mut Guest) {
    const CURRENT: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
    let cluster = scene.world.cluster();
    let token = || cluster.record(&scene.instance.dns_name).unwrap()["spec"]["token"].take();
    let first = token();
    cluster.controller_manager().signal("STOP");
    // The unit fails at `sync`, which needs a certificate.
    guest.run(&format!(
        "rm {CURRENT}; systemctl start node-join-refresh.service; test -f /var/lib/node-authorizer/token-due"
    ));
    let used =
        |other: &Value| Some(token()).filter(|token| token["id"] != other["id"] && token["keySha256"].is_string());
    let second = guest.eventually("the kubelet to use a token", |_| used(&first));

    // In place of a wait of five minutes.
    cluster.delete(&format!("/api/v1/namespaces/kube-system/secrets/bootstrap-token-{}", text(&second["id"])));
    guest.run("echo 2020-01-01T00:00:00Z >/var/lib/node-authorizer/token-due");
    guest.eventually("the kubelet to use the next token", |_| used(&second));
    cluster.controller_manager().signal("CONT");
    guest.eventually("a certificate", |guest| guest.try_run(&format!("test -s {CURRENT}")).ok());
}
