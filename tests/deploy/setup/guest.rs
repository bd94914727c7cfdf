//! The plain layout, in which the kubelet gets certificates and kubeadm has no part.

use super::*;
use crate::support::control_plane::IMAGE;

#[test]
#[ignore = "needs root, QEMU and a control plane: use tests/boot"]
fn a_machine_that_boots_before_the_server_is_up_joins_and_comes_back_after_a_reboot() {
    let scene = Scene::new(None);
    let init = format!(
        "node-authorizer init --authorizer aws-sts --match account={} --server-name {SERVER_NAME} --out prod \
         --image {IMAGE}:0.2.0 --cloud-provider external --kubelet-arg '--eviction-hard=memory.available<42Mi'",
        moto::ACCOUNT
    );
    let steps = scene.shell(&init).run().ok();
    assert_has!(steps, "with the kubelet alone");

    let mut guest = scene.boot(&read(scene.world.path("prod/user-data.yaml")));
    guest
        .eventually("a failed download", |guest| guest.try_run("grep 'curl: (7)' /var/log/cloud-init-output.log").ok());
    scene.shell(steps.lines().find(|line| line.contains("helm install")).unwrap()).run().ok();
    let node = scene.ready(&mut guest);
    assert_has!(guest.console(), format!("node-join: joined as {}", scene.instance.id));
    guest.run("cloud-init schema --config-file /var/lib/cloud/instance/user-data.txt");
    assert_has!(node["spec"]["taints"], "node.cloudprovider.kubernetes.io/uninitialized");

    // As a cloud controller manager would, which is what gives such a Node its addresses.
    let path = format!("/api/v1/nodes/{}", scene.instance.id);
    let cluster = scene.world.cluster();
    let addresses = json!([{"type": "InternalIP", "address": scene.instance.address}]);
    cluster.patch(&format!("{path}/status"), &json!({"status": {"addresses": addresses}}));
    let settings = cluster.get(&format!("{path}/proxy/configz")).unwrap()["kubeletconfig"].take();
    assert_eq!(settings["evictionHard"]["memory.available"], "42Mi");
    assert_eq!(settings["cgroupDriver"], "systemd");
    assert_eq!(settings["clusterDNS"], json!(["10.96.0.10"]));
    scene.assert_runs_a_pod(&mut guest);
    scene.assert_survives_a_reboot(&mut guest);

    // The same user data again changes nothing, and nor does the timer's unit.
    let kubelet_pid = |guest: &mut Guest| guest.run("systemctl show --property MainPID --value kubelet.service");
    let first_pid = kubelet_pid(&mut guest);
    guest.run("sh -e /var/lib/cloud/instance/scripts/runcmd && systemctl start node-join-refresh.service");
    assert_eq!(kubelet_pid(&mut guest), first_pid);

    // A new flag restarts the kubelet, and a path with a space in it reaches the unit whole.
    guest.run(&format!(
        "cp /etc/node-authorizer/ca.crt '/etc/our ca.crt' && node-join install --ca-file '/etc/our ca.crt' \
         --server https://{SERVER_NAME}:10443 --authorizer aws-sts --kubelet-arg=--max-pods=7"
    ));
    guest.eventually("the new flag", |_| (cluster.get(&path)?["status"]["capacity"]["pods"] == "7").then_some(()));
    guest.run("systemctl start node-join-refresh.service");

    let last_pid = kubelet_pid(&mut guest);
    assert_has!(guest.run("node-join uninstall"), "its unit has lost its flags");
    assert_eq!(
        guest.run("systemctl list-units --all --no-legend 'node-join*'; find /etc /usr/local -name '*node-join*'"),
        ""
    );
    assert_eq!(kubelet_pid(&mut guest), last_pid);
}

#[test]
#[ignore = "needs root, QEMU, swtpm and a control plane: use tests/boot"]
fn a_machine_shows_its_tpms_fingerprint_is_approved_and_comes_back_after_it_loses_its_disk() {
    let scene = Scene::new(None);
    let init = format!(
        "node-authorizer init --authorizer tpm --match sourceAddress={}/24 --server-name {SERVER_NAME} --out lab \
         --image {IMAGE}:0.2.0",
        scene.link.address
    );
    let steps = scene.shell(&init).run().ok();
    let values = scene.world.path("lab/values.yaml");
    write(&values, read(&values) + "    newSecretAfterReinstall: true\n");
    scene.shell(steps.lines().find(|line| line.contains("helm install")).unwrap()).run().ok();

    let mut guest = scene.boot_with(&read(scene.world.path("lab/user-data.yaml")), true);
    let fingerprint = listed_fingerprint(&scene, &mut guest);
    assert!(guest.run("node-join fingerprint --tpm /dev/tpmrm0").starts_with(&fingerprint.replace('-', "")));
    scene.shell(&format!("node-authorizer nodes approve {fingerprint} --name metal-1")).run().ok();
    guest.eventually("the Node to be Ready", |_| scene.world.cluster().ready_node("metal-1"));

    guest.run(
        "systemctl stop kubelet && rm -r /var/lib/node-authorizer /var/lib/kubelet/pki /var/lib/kubelet/kubeconfig",
    );
    guest.run("systemctl start node-join.service");
    assert_eq!(scene.admitted_joins(), 2);
    assert_has!(guest.run("cat /var/lib/node-authorizer/node.env"), "NODE_NAME=metal-1");

    guest.run(block(include_str!("../../../docs/tasks/prepare-nodes.md"), "node-join --force").trim());
    assert_eq!(scene.admitted_joins(), 3);
}

#[test]
#[ignore = "needs root, QEMU and a control plane: use tests/boot"]
fn the_page_for_any_two_machines_gives_a_node_by_kubeadm() {
    let scene = Scene::new(None);
    crate::support::control_plane::publish_kubeadms_config(&scene.world);
    let install = block(include_str!("../../../docs/start/two-machines.md"), "node-authorizer init")
        .replace("192.168.1.0", &scene.link.address)
        .replace("192.168.1.10", &scene.control_plane.address);
    assert_has!(scene.shell(&install).env("IMAGE", IMAGE).run().ok(), "by `kubeadm join`, once you run");
    let mut guest = scene.boot(&read(scene.world.path("lab/user-data.yaml")));
    let fingerprint = listed_fingerprint(&scene, &mut guest);
    let approved = scene.shell(&format!("node-authorizer nodes approve {fingerprint} --name worker-1")).run().ok();
    assert_has!(approved, format!("It is waiting at {}, and joins when it next asks.", scene.link.address));
    guest.eventually("the Node to be Ready", |_| scene.world.cluster().ready_node("worker-1"));
}

/// The fingerprint on the guest's console, once `nodes pending` shows it too.
fn listed_fingerprint(scene: &Scene, guest: &mut Guest) -> String {
    guest.eventually("the fingerprint", |guest| {
        let fingerprint = guest.console().split_once("fingerprint is ")?.1.get(..29)?.to_owned();
        scene.shell("node-authorizer nodes pending").run().stdout.contains(&fingerprint).then_some(fingerprint)
    })
}
