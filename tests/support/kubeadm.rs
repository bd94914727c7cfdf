//! A cluster that `kubeadm init` makes, with static pods under containerd and an etcd on the host.

use super::node::Node;
use super::process::{Daemon, Finished, NODE_AUTHORIZER, command, free_port};
use super::{Run, json, read, write};

const VERSION: &str = "v1.34.0";

pub struct KubeadmCluster {
    pub node: Node,
    _etcd: Daemon,
}

impl KubeadmCluster {
    pub fn init(node: Node) -> Self {
        let (folder, address) = (node.path(""), &node.address);
        let [client, peer] = [node.gateway.as_str(), "127.0.0.1"].map(|host| format!("http://{host}:{}", free_port()));
        let flags = format!(
            "--listen-client-urls {client} --advertise-client-urls {client} --listen-peer-urls {peer}
             --initial-advertise-peer-urls {peer} --initial-cluster default={peer}"
        );
        let etcd = Daemon::start(command("etcd").current_dir(&folder).words(&flags), &folder);
        node.route();
        node.import_image();
        for program in ["kube-apiserver", "kube-controller-manager", "kube-scheduler"] {
            // These need the dynamic loader, though they link to no library.
            let copy = format!(
                "mkdir -p root/bin; cp \"$(command -v {program})\" root/bin; cp --parents /lib*/ld-linux* root
                 tar -C root -cf layer.tar .; rm -r root"
            );
            node.import_layer(&format!("test.invalid/{program}:{VERSION}"), &copy);
        }
        let arguments = |pairs: &[(&str, &str)]| json!({"extraArgs": Vec::from_iter(pairs.iter().map(|(name, value)| json!({"name": name, "value": value})))});
        let init = json!({
            "apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "InitConfiguration", "nodeRegistration": {"name": "cp"},
            "localAPIEndpoint": {"advertiseAddress": address}, "skipPhases": ["preflight", "addon"],
        });
        let cluster = json!({
            "apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "ClusterConfiguration", "kubernetesVersion": VERSION,
            "imageRepository": "test.invalid", "etcd": {"external": {"endpoints": [client]}},
            "apiServer": arguments(&[("kubelet-certificate-authority", "/etc/kubernetes/pki/ca.crt")]),
            "controllerManager": arguments(&[("leader-elect", "false"), ("flex-volume-plugin-dir", "/var/lib/flex")]),
            "scheduler": arguments(&[("leader-elect", "false")]),
        });
        let kubelet = read(node.path("/etc/kubelet.yaml"));
        write(node.path("/etc/kubeadm.yaml"), format!("{init}\n---\n{cluster}\n---\n{kubelet}"));
        write(node.path("/var/lib/node-authorizer/node.env"), "NODE_NAME=cp\nPROVIDER_ID=\n");
        Self::prepare(&node);
        let mut kubeadm = Daemon::start(node.command("kubeadm").words("init --config /etc/kubeadm.yaml"), &folder);
        node.start_kubelet_for_kubeadm(&mut kubeadm);
        assert_eq!(kubeadm.wait().code(), Some(0));
        Self { node, _etcd: etcd }
    }

    /// Has a machine's kubelet read kubeadm's config. Also adds `/var/lib/bin/systemctl`, which restarts that kubelet.
    pub fn prepare(node: &Node) {
        write(node.path("/var/lib/bin/systemctl"), "#!/bin/sh\npkill -KILL -x kubelet || true\n");
        let script = "chmod +x /var/lib/bin/systemctl; ln -sf /var/lib/kubelet/config.yaml /etc/kubelet.yaml";
        node.command("sh").args(["-ec", script]).run().ok();
    }

    /// A root shell on the control-plane node, in this repository, with the admin's kubeconfig and our programs.
    pub fn shell(&self, script: &str) -> Finished {
        let programs = std::path::Path::new(NODE_AUTHORIZER).parent().unwrap().display();
        let mut shell = self.node.command("sh");
        shell.env("PATH", format!("/var/lib/bin:{programs}:{}", std::env::var("PATH").unwrap()));
        shell.env("HOME", "/var/lib").env("KUBECONFIG", "/etc/kubernetes/admin.conf");
        shell.args(["-ec", &format!("cd {}\n{script}", env!("CARGO_MANIFEST_DIR"))]).run()
    }
}
