//! The first getting-started page, on a cluster that `kubeadm init` made, and whose workers join by kubeadm's own token.

use std::time::Duration;

use super::*;
use crate::support::control_plane::build_image;
use crate::support::kubeadm::KubeadmCluster;

const PAGE: &str = include_str!("../../../docs/start/existing.md");

fn join_by_token(cluster: &KubeadmCluster, name: &str) -> Node {
    let node = Node::boot();
    node.route();
    node.import_image();
    KubeadmCluster::prepare(&node);
    write(node.path("/var/lib/node-authorizer/node.env"), format!("NODE_NAME={name}\nPROVIDER_ID=\n"));
    let join = cluster.shell("kubeadm token create --print-join-command").ok();
    let flags = format!("--node-name {name} --ignore-preflight-errors all");
    let mut kubeadm = Daemon::start(node.command("env").words(&join).words(&flags), &node.path(""));
    node.start_kubelet_for_kubeadm(&mut kubeadm);
    assert_eq!(kubeadm.wait().code(), Some(0));
    node
}

#[test]
#[ignore = "needs root, a kubelet, containerd, buildah and Helm: use tests/run"]
fn every_node_gets_a_record_and_a_serving_certificate_and_can_be_revoked() {
    let cluster = KubeadmCluster::init(Node::boot());
    build_image(&cluster.node);
    let before = join_by_token(&cluster, "before");
    let follow = |marker: &str| cluster.shell(&format!("cd /var/lib\n{}", block(PAGE, marker)));
    let shows = |command: &str, part: &str| {
        let run = || Some(cluster.shell(command)).inspect(|run| eprintln!("{run:?}"));
        within(Duration::from_secs(150), part, || run().filter(|run| run.stdout.contains(part))).stdout
    };
    // Each test machine has a network of its own, so the one that joins later is in no range that `init` could see.
    let init = block(PAGE, "--provisioner none").replace("--out", "--serving-addresses 10.201.0.0/16 --out");
    let suggested = cluster.shell("node-authorizer init --provisioner none --out /var/lib/suggested").ok();
    assert_has!(suggested, "The cluster has 2 Nodes");
    assert_has!(suggested, "servingAddresses: ");
    cluster.shell(&format!("cd /var/lib\n{init}")).ok();
    assert_has!(follow("doctor --pre").ok(), "it would adopt 2 Nodes");
    follow("helm install").ok();
    shows("node-authorizer status", "existing   2");

    follow("configmap kubelet-config").ok();
    for node in [&cluster.node, &before] {
        node.command("sh")
            .args(["-ec", &format!("PATH=/var/lib/bin:$PATH\n{}", block(PAGE, "systemctl restart"))])
            .run()
            .ok();
    }
    let _after = join_by_token(&cluster, "after");
    for name in ["cp", "before", "after"] {
        let pod = json!({"spec": {"nodeName": name, "hostNetwork": true}});
        cluster.shell(&format!("kubectl run {name} --image test.invalid/hello:1 --overrides '{pod}'")).ok();
    }
    for name in ["cp", "before", "after"] {
        shows(&format!("kubectl logs {name}"), "hello\n");
    }
    assert!(!shows("node-authorizer status", "existing   3").contains("have no record"));
    cluster.shell("node-authorizer doctor").ok();
    let pod = cluster.shell("kubectl -n kube-system get daemonset node-authorizer -o yaml").ok();
    assert!(!pod.contains("hostPath") && pod.contains("runAsNonRoot: true"), "{pod}");

    let annotate =
        "HOME=/var/lib kubectl --kubeconfig /etc/kubernetes/kubelet.conf annotate node before --overwrite a=$$";
    before.command("sh").args(["-c", annotate]).run().ok();
    cluster.shell("node-authorizer nodes revoke before --reason test").ok();
    assert_has!(before.command("sh").args(["-c", annotate]).run().exits(1), "revoked");
}
