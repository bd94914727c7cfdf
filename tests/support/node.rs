//! A contained machine that runs a real kubelet, on a link of its own to the control plane.

use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering};

use tempfile::TempDir;

use super::process::{Daemon, command, show_tail};
use super::{Run, Value, World, eventually, json, read, until, write};

pub struct Node {
    /// The control plane's end of the link.
    pub gateway: String,
    pub address: String,
    daemon: Daemon,
    folder: TempDir,
}

impl Node {
    pub fn boot() -> Self {
        static NEXT: AtomicU8 = AtomicU8::new(1);
        assert_eq!(command("ip").words("route show default").run().ok(), "", "there is a route out: use tests/run");
        super::turns::wait_for_turn();
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        let folder = tempfile::tempdir().unwrap();
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/node.sh");
        let daemon = Daemon::start(command(script).arg(folder.path()), folder.path());
        let node =
            Self { gateway: format!("10.201.{number}.1"), address: format!("10.201.{number}.2"), daemon, folder };
        until("the machine to boot", || node.path("booted").exists());

        let link = format!("link add node{number} up type veth peer name eth0 netns {}", node.pid());
        command("ip").words(&link).run().ok();
        command("ip").words(&format!("address add {}/24 dev node{number}", node.gateway)).run().ok();
        node.command("ip").words(&format!("address add {}/24 dev eth0", node.address)).run().ok();
        node.command("ip").words("link set eth0 up").run().ok();
        node
    }

    /// A path under the machine's `/etc` or `/var`, as the host sees it.
    pub fn path(&self, path: &str) -> PathBuf {
        self.folder.path().join(path.trim_start_matches('/'))
    }

    pub fn command(&self, program: &str) -> Command {
        let pid = self.pid();
        let mut enter = command("nsenter");
        enter.words(&format!("--target {pid} --mount --net --uts --pid=/proc/{pid}/ns/pid_for_children")).arg(program);
        enter
    }

    /// A program with the machine's network and host name, and the host's files. It ends when its process is killed.
    pub fn host_program(&self, program: &str) -> Command {
        let mut enter = command("nsenter");
        enter.words(&format!("--target {} --net --uts {program}", self.pid()));
        enter
    }

    /// systemd's socket activation.
    pub fn relay_command(&self) -> Command {
        self.host_program("systemd-socket-activate")
    }

    /// Gives the machine firmware tables with this one entry.
    pub fn set_dmi(&self, file: &str, text: &str) {
        let script =
            "mount -t tmpfs tmpfs /sys/class && mkdir -p /sys/class/dmi/id /sys/class/net && cat >/sys/class/dmi/id/$0";
        self.command("sh").args(["-c", script, file]).feed(text).ok();
    }

    pub fn start_kubelet(&self, flags: &str) {
        write(self.path("start-kubelet"), format!("--node-ip {} {flags}", self.address));
    }

    /// Starts the kubelet as kubeadm's unit would, since there is no systemd here. Returns kubeadm's flags.
    pub fn start_kubelet_for_kubeadm(&self, kubeadm: &mut Daemon) -> String {
        let flags = eventually("kubeadm's flags", || {
            assert!(!kubeadm.has_exited());
            std::fs::read_to_string(self.path("/var/lib/kubelet/kubeadm-flags.env"))
                .ok()
                .filter(|flags| !flags.is_empty())
        });
        let kubeconfigs =
            "--bootstrap-kubeconfig /etc/kubernetes/bootstrap-kubelet.conf --kubeconfig /etc/kubernetes/kubelet.conf";
        self.start_kubelet(&format!("{} {kubeconfigs}", flags.split('"').nth(1).unwrap()));
        flags
    }

    pub fn stop_kubelet(&self) {
        write(self.path("start-kubelet"), "");
        self.command("sh").args(["-c", &format!("kill -9 {}", read(self.path("kubelet-pid")))]).run().ok();
        until("the kubelet to stop", || !self.path("kubelet-pid").exists());
    }

    /// Gives containerd `test.invalid/hello:1`, which prints a line and waits. No image can be pulled.
    pub fn import_image(&self) {
        write(
            self.path("/var/lib/image/hello.c"),
            "#include <unistd.h>\nint main(void) { return write(1, \"hello\\n\", 6) < 0 || pause(); }\n",
        );
        self.import_layer("test.invalid/hello:1", "cc -static -o hello hello.c; tar -cf layer.tar hello");
    }

    /// Gives containerd an image whose one layer is the `layer.tar` that this script makes.
    pub fn import_layer(&self, tag: &str, script: &str) {
        let folder = self.path("/var/lib/image");
        let run = |line: &str| command("sh").current_dir(&folder).args(["-ec", line]).run().ok();
        let layer = run(&format!("{script}; sha256sum layer.tar"));
        let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
        let rootfs = json!({"type": "layers", "diff_ids": [format!("sha256:{}", &layer[..64])]});
        write(folder.join("config.json"), json!({"architecture": architecture, "os": "linux", "config": {"Entrypoint": ["/hello"]}, "rootfs": rootfs}).to_string());
        write(
            folder.join("manifest.json"),
            json!([{"Config": "config.json", "RepoTags": [tag], "Layers": ["layer.tar"]}]).to_string(),
        );
        run("tar -cf image.tar manifest.json config.json layer.tar");
        self.import("/var/lib/image/image.tar");
    }

    pub fn import(&self, archive: &str) {
        self.command("ctr").words("--namespace k8s.io images import --snapshotter native").arg(archive).run().ok();
    }

    /// Adds a route to the other test machines. There is still no default route.
    pub fn route(&self) {
        write("/proc/sys/net/ipv4/ip_forward", "1");
        self.command("ip").words(&format!("route add 10.201.0.0/16 via {}", self.gateway)).run().ok();
    }

    /// Waits for the kubelet to renew its Lease, which takes a certificate that works.
    pub fn beats(&self, world: &World, name: &str) {
        let path = format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{name}");
        let renewed_at = || world.cluster().get(&path).map(|mut lease| lease["spec"]["renewTime"].take());
        let before = renewed_at();
        until("a heartbeat", || renewed_at() != before);
    }

    /// The Node, once it is Ready.
    pub fn ready(&self, world: &World, name: &str) -> Value {
        eventually("the Node to be Ready", || world.cluster().ready_node(name))
    }

    fn pid(&self) -> String {
        read(self.path("pid")).trim().to_owned()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() {
            show_tail(&self.path("/var/log/containerd.log"));
            show_tail(&self.path("/var/log/kubelet.log"));
        }
        // Waiting closes the script's stdin, which makes it remove its cgroups and exit.
        let _ = self.daemon.child.wait();
    }
}
