//! A control-plane node with a real kubelet and the server's image, on which the chart can be installed.

use super::aws::REGION;
use super::node::Node;
use super::process::{NODE_AUTHORIZER, command};
use super::{Run, Value, World, json, until, write};

pub const IMAGE: &str = "registry.example/node-authorizer";

/// Builds the Dockerfile's last stage from the static programs that `tests/run` left.
pub fn build_image(node: &Node) {
    let programs = std::env::var("STATIC_PROGRAMS").expect("STATIC_PROGRAMS: use tests/run");
    let folder = node.path("buildah");
    let archive = node.path("/var/lib/node-authorizer.tar");
    let buildah = |line: &str| {
        let mut buildah = command("buildah");
        buildah.current_dir(env!("CARGO_MANIFEST_DIR")).words("--storage-driver vfs --root").arg(folder.join("root"));
        buildah.arg("--runroot").arg(folder.join("run")).words(line).run().ok()
    };
    buildah(&format!("bud --isolation chroot --pull-never --build-context programs={programs} --tag {IMAGE}:0.2.0 ."));
    buildah(&format!("push --disable-compression {IMAGE}:0.2.0 docker-archive:{}:{IMAGE}:0.2.0", archive.display()));
    let image: Value = serde_json::from_str(&buildah(&format!("inspect --type image {IMAGE}:0.2.0"))).unwrap();
    assert_eq!(image["OCIv1"]["config"]["User"], Value::Null);
    let root = buildah(&format!("mount {}", buildah(&format!("from --pull-never {IMAGE}:0.2.0"))));
    let files = command("sh").current_dir(root.trim()).args(["-c", "find . ! -type d | sort"]).run().ok();
    assert_eq!(
        files,
        "./etc/ssl/certs/ca-certificates.crt\n./usr/local/bin/node-authorizer\n./usr/local/bin/node-join\n"
    );
    node.import("/var/lib/node-authorizer.tar");
}

/// A control-plane node with the CA where kubeadm puts it, no CNI, and no default route.
pub fn start_control_plane(node: &Node, world: &World, address: &str) {
    start_named_control_plane(node, world, address, "cp");
}

pub fn start_named_control_plane(node: &Node, world: &World, address: &str, name: &str) {
    std::fs::remove_file(node.path("/etc/cni/net.d/lo.conflist")).unwrap();
    write(node.path("/etc/kubernetes/pki/ca.crt"), world.ca.pem());
    std::fs::copy(&world.ca.key, node.path("/etc/kubernetes/pki/ca.key")).unwrap();
    let issue = format!(
        "issue --node {name} --san {address} --provider-id aws:///{REGION}a/i-0c0 --api-server {}
         --ca-cert /etc/kubernetes/pki/ca.crt --ca-key /etc/kubernetes/pki/ca.key",
        world.cluster().url
    );
    node.command(NODE_AUTHORIZER).words(&issue).run().ok();
    node.import_image();
    build_image(node);
    let flags = "--kubeconfig /var/lib/kubelet/kubeconfig --client-ca-file /etc/kubernetes/pki/ca.crt";
    node.start_kubelet(&format!("{flags} --node-ip {address}"));
    until("the Node", || world.cluster().node(name).is_some());
    let role = "node-role.kubernetes.io/control-plane";
    world
        .cluster()
        .shell(&format!("kubectl label node {name} {role}=; kubectl taint node {name} {role}=:NoSchedule"))
        .ok();
}

/// Creates the ConfigMaps that `kubeadm init` leaves, and of its RBAC only what it gives to nodes. No controller signs `cluster-info`.
pub fn publish_kubeadms_config(world: &World) {
    let cluster = world.cluster();
    let info = world.path("cluster-info");
    cluster.write_kubeconfig(&info, &cluster.url, json!({}));
    let script = format!(
        "kubectl -n kube-public create configmap cluster-info --from-literal kubeconfig=\"$(kubectl --kubeconfig {} config view --flatten)\"
         kubectl -n kube-system create configmap kubeadm-config --from-literal ClusterConfiguration=\"$(printf \
           'apiVersion: kubeadm.k8s.io/v1beta4\\nkind: ClusterConfiguration\\nkubernetesVersion: v1.34.0')\"
         kubectl -n kube-system create configmap kubelet-config --from-literal kubelet=\"$(printf \
           'apiVersion: kubelet.config.k8s.io/v1beta1\\nkind: KubeletConfiguration')\"
         kubectl -n kube-system create role kubeadm --verb get --resource configmaps \
           --resource-name kubeadm-config --resource-name kubelet-config
         kubectl -n kube-system create rolebinding kubeadm --role kubeadm --group system:nodes",
        info.display()
    );
    cluster.shell(&script).ok();
}
