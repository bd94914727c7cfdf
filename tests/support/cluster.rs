//! A real etcd, API server and controller manager, with Node authorization and NodeRestriction, and no token cleaner.
//!
//! Most of an API server's first start goes into writing its built-in objects. So that is done once, and each cluster
//! starts from a snapshot of that etcd. Clusters share nothing while they run.

use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use tempfile::TempDir;

use super::double::RUNTIME;
use super::http::{Call, Poller, Reply};
use super::node::Node;
use super::pki::{CA, CLIENT, Pair, RSA, Spec, openssl, spec};
use super::process::{Daemon, Finished, NODE_AUTHORIZER, command, free_port};
use super::storm::Target;
use super::{Run, Value, eventually, json, read, text, unique, until, write};

pub const NODE_JOINS: &str = "/apis/nodeauthorizer.dev/v1/nodejoins";
pub const CSRS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";

const PLAIN_AUTHORIZATION: &str = "--authorization-mode Node,RBAC";
const WITH_WEBHOOK: &str = "--authorization-config authorization.yaml";

pub struct Cluster {
    pub url: String,
    pub ca: Pair,
    pub admin: Pair,
    poller: Poller,
    _ca_loan: CaLoan,
    api_server_flags: Mutex<String>,
    api_server: Mutex<Option<Daemon>>,
    api_server_program: Mutex<PathBuf>,
    etcd: Mutex<Daemon>,
    /// The flags that a restore needs too.
    etcd_member: String,
    etcd_flags: String,
    daemons: Vec<Daemon>,
    folder: TempDir,
}

/// A cluster that is shared by the tests that leave its settings alone.
pub static SHARED: LazyLock<Arc<Cluster>> = LazyLock::new(|| {
    let cluster = Cluster::start("127.0.0.1");
    // A static is never dropped, so a shell waits for this process to end and cleans up.
    let api_server = cluster.api_server.lock().unwrap().as_ref().unwrap().child.id();
    let pids: String = cluster.daemons.iter().map(|daemon| format!(" {}", daemon.child.id())).collect();
    let etcd = cluster.etcd.lock().unwrap().child.id();
    let mut reaper = command("sh");
    reaper
        .args(["-c", &format!("trap '' INT; read _; kill -9 {api_server} {etcd}{pids}; rm -rf \"$0\"")])
        .arg(cluster.folder.path());
    std::mem::forget(reaper.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    Arc::new(cluster)
});

/// The etcd of a new cluster that has our resource definitions and rights.
static SNAPSHOT: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let cluster = Cluster::start_storage_and_api("127.0.0.1", "kube-apiserver".into(), None);
    // It has this cluster's CA, which a later API server would add its own to.
    cluster.stop_api_server();
    let key = "/registry/configmaps/kube-system/extension-apiserver-authentication";
    command("etcdctl").args(["--endpoints", &cluster.etcd_url(), "del", key]).run().ok();
    cluster.snapshot_etcd();
    std::fs::read(cluster.folder.path().join("snapshot.db")).unwrap()
});

/// The certificate and key of a CA that no other running cluster has. An RSA key is slow to make, so it is used again.
struct CaLoan([String; 2]);

static SPARE_CAS: Mutex<Vec<[String; 2]>> = Mutex::new(Vec::new());

impl CaLoan {
    fn take(folder: &Path) -> (Self, Pair) {
        let spare = SPARE_CAS.lock().unwrap().pop();
        let [cert, key] = spare.unwrap_or_else(|| {
            let new = Pair::root(folder, Spec { key: RSA, ..spec("/CN=kubernetes", CA) });
            [new.cert, new.key].map(read)
        });
        let pair = Pair { cert: folder.join("ca/cert.pem"), key: folder.join("ca/key.pem") };
        write(&pair.cert, &cert);
        write(&pair.key, &key);
        std::fs::set_permissions(&pair.key, std::fs::Permissions::from_mode(0o600)).unwrap();
        (Self([cert, key]), pair)
    }
}

impl Drop for CaLoan {
    fn drop(&mut self) {
        SPARE_CAS.lock().unwrap().push(self.0.clone());
    }
}

impl Cluster {
    pub fn start(host: &str) -> Self {
        super::turns::wait_for_turn();
        Self::start_storage_and_api(host, "kube-apiserver".into(), Some(&SNAPSHOT)).with_controllers()
    }

    /// Starts on an empty etcd, since the snapshot is of another version.
    pub fn start_with(host: &str, api_server_program: PathBuf) -> Self {
        super::turns::wait_for_turn();
        Self::start_storage_and_api(host, api_server_program, None).with_controllers()
    }

    fn start_storage_and_api(host: &str, api_server_program: PathBuf, snapshot: Option<&[u8]>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (ca_loan, ca) = CaLoan::take(folder.path());
        let serving =
            ca.issue(spec("/CN=kube-apiserver", &format!("subjectAltName=IP:{host},DNS:kubernetes.default.svc")));
        let admin = ca.issue(spec("/O=system:masters/CN=admin", CLIENT));
        let [client, peer, port] = [(); 3].map(|()| free_port());
        let etcd_port = client;
        let client = format!("http://127.0.0.1:{client}");
        let peer = format!("http://127.0.0.1:{peer}");
        let etcd_member =
            format!("--data-dir etcd --initial-advertise-peer-urls {peer} --initial-cluster default={peer}");
        // An API server on a test machine reaches etcd at `host`.
        let listen = if host == "127.0.0.1" { client.clone() } else { format!("{client},http://{host}:{etcd_port}") };
        let etcd_flags = format!(
            "{etcd_member} --listen-client-urls {listen} --advertise-client-urls {client} --listen-peer-urls {peer}"
        );
        if let Some(snapshot) = snapshot {
            write(folder.path().join("snapshot.db"), snapshot);
            unpack_snapshot(folder.path(), &etcd_member);
        }
        let etcd = Daemon::start(command("etcd").current_dir(&folder).words(&etcd_flags), folder.path());
        write(folder.path().join("client-ca.crt"), ca.pem());
        write(folder.path().join("sa.key"), openssl("ecparam -name prime256v1 -genkey -noout", ""));
        let [ca_cert, cert, key, admin_cert, admin_key] =
            [&ca.cert, &serving.cert, &serving.key, &admin.cert, &admin.key].map(|path| path.display().to_string());
        let api_server_flags = format!(
            "--etcd-servers {client} --bind-address {host} --secure-port {port} --advertise-address 192.0.2.1
             --endpoint-reconciler-type none --service-cluster-ip-range 10.96.0.0/12 --client-ca-file client-ca.crt
             --tls-cert-file {cert} --tls-private-key-file {key} --authorization-mode Node,RBAC
             --kubelet-certificate-authority {ca_cert} --kubelet-preferred-address-types InternalIP
             --kubelet-client-certificate {admin_cert} --kubelet-client-key {admin_key}
             --enable-admission-plugins NodeRestriction --enable-bootstrap-token-auth
             --service-account-key-file sa.key --service-account-signing-key-file sa.key --service-account-issuer https://issuer.invalid"
        );
        let url = format!("https://{host}:{port}");
        let cluster = Self {
            url,
            poller: Poller::new(&ca.cert, Some(&admin)),
            _ca_loan: ca_loan,
            ca,
            admin,
            api_server_flags: api_server_flags.into(),
            api_server: Mutex::new(None),
            api_server_program: Mutex::new(api_server_program),
            etcd: Mutex::new(etcd),
            etcd_member,
            etcd_flags,
            daemons: Vec::new(),
            folder,
        };
        // An API server that finds no etcd waits a second before it tries again.
        until("etcd", || TcpStream::connect(("127.0.0.1", etcd_port)).is_ok());
        cluster.start_api_server();

        let admin = json!({"client-certificate": cluster.admin.cert, "client-key": cluster.admin.key});
        cluster.write_kubeconfig(&cluster.admin_kubeconfig(), &cluster.url, admin);
        if snapshot.is_none() {
            let apply = "apply --validate=false -f charts/node-authorizer/crds -f docs/examples/rbac.yaml";
            cluster.kubectl().current_dir(env!("CARGO_MANIFEST_DIR")).words(apply).run().ok();
        } else {
            // The snapshot has the port of the API server that made it.
            let https = json!({"name": "https", "port": 443, "targetPort": port});
            cluster.patch("/api/v1/namespaces/default/services/kubernetes", &json!({"spec": {"ports": [https]}}));
        }
        for resource in ["nodejoins", "decisionlogs", "approvallists", "nodehistories"] {
            until(resource, || cluster.poll(&format!("/apis/nodeauthorizer.dev/v1/{resource}")).status == 200);
        }
        cluster
    }

    fn with_controllers(mut self) -> Self {
        let manager = self.start_controller_manager("");
        self.daemons.push(manager);
        self.sign_in_as_server();
        self
    }

    pub fn start_controller_manager(&self, flags: &str) -> Daemon {
        let [cert, key] = [&self.ca.cert, &self.ca.key].map(|path| path.display());
        let flags = format!(
            "--kubeconfig admin.conf --secure-port 0 --leader-elect=false --controllers csrsigning,csrapproving,garbagecollector
             --cluster-signing-cert-file {cert} --cluster-signing-key-file {key} {flags}"
        );
        Daemon::start(command("kube-controller-manager").current_dir(&self.folder).words(&flags), self.folder.path())
    }

    /// Starts what a DaemonSet needs, which runs until the result is dropped.
    pub fn run_pods(&self) -> [Daemon; 2] {
        let controllers = "--controllers serviceaccount,root-ca-cert-publisher,daemonset --root-ca-file client-ca.crt";
        [("kube-controller-manager", controllers), ("kube-scheduler", "")].map(|(program, flags)| {
            let mut start = command(program);
            start.current_dir(&self.folder).words("--kubeconfig admin.conf --secure-port 0 --leader-elect=false");
            Daemon::start(start.words(flags), self.folder.path())
        })
    }

    /// Takes out the account and the rights of `docs/examples/rbac.yaml`, to make room for the chart's.
    pub fn remove_manual_rbac(&self) {
        self.kubectl().current_dir(env!("CARGO_MANIFEST_DIR")).words("delete -f docs/examples/rbac.yaml").run().ok();
    }

    /// A shell for the admin, at the root of the repository.
    pub fn shell(&self, script: &str) -> Finished {
        self.shell_in(Path::new(env!("CARGO_MANIFEST_DIR")), script).run()
    }

    /// Builds a command for the admin's shell in `folder`, with our programs on its PATH.
    pub fn shell_in(&self, folder: &Path, script: &str) -> Command {
        let programs = Path::new(NODE_AUTHORIZER).parent().unwrap().display();
        let mut shell = command("sh");
        shell.env("HOME", self.folder.path()).env("KUBECONFIG", self.admin_kubeconfig());
        shell.env("PATH", format!("{programs}:{}", std::env::var("PATH").unwrap()));
        shell.current_dir(folder).args(["-ec", script]);
        shell
    }

    /// Gives `server_kubeconfig` a token of the account `kube-system/node-authorizer` as it is now.
    pub fn sign_in_as_server(&self) {
        let path = "/api/v1/namespaces/kube-system/serviceaccounts/node-authorizer/token";
        let reply = self.create(path, &json!({"spec": {"expirationSeconds": 3 * 3600}}));
        self.write_kubeconfig(&self.server_kubeconfig(), &self.url, json!({"token": reply["status"]["token"]}));
    }

    pub fn start_api_server(&self) {
        let mut start = command(&*self.api_server_program.lock().unwrap());
        *self.api_server.lock().unwrap() = Some(Daemon::start(
            start.current_dir(&self.folder).words(&self.api_server_flags.lock().unwrap()),
            self.folder.path(),
        ));
        until("the API server", || self.poll("/readyz").status == 200);
    }

    /// Starts one more API server, at port 6443 of a machine and under its host name. Unlike the first, it is listed in
    /// the Service `kubernetes`. With `asks_webhook`, it has the manual's authorization config.
    pub fn start_api_server_on(&self, node: &Node, asks_webhook: bool) -> Daemon {
        let address = &node.address;
        let names = format!("subjectAltName=IP:{address},IP:127.0.0.1,DNS:kubernetes.default.svc");
        let serving = self.ca.issue(spec("/CN=kube-apiserver", &names));
        let host = self.url.trim_start_matches("https://").split(':').next().unwrap();
        let mut flags = self.api_server_flags.lock().unwrap().replace("http://127.0.0.1", &format!("http://{host}"));
        if asks_webhook {
            self.write_authorization_config("https://127.0.0.1:10443");
            flags = flags.replace(PLAIN_AUTHORIZATION, WITH_WEBHOOK);
        }
        // Of a flag that is given twice, the last counts.
        let own = format!(
            "--bind-address 0.0.0.0 --secure-port 6443 --advertise-address {address} --endpoint-reconciler-type lease
             --feature-gates APIServerIdentity=true
             --tls-cert-file {} --tls-private-key-file {}",
            serving.cert.display(),
            serving.key.display()
        );
        let mut start = node.host_program("kube-apiserver");
        let daemon = Daemon::start(start.current_dir(&self.folder).words(&flags).words(&own), self.folder.path());
        until("an API server", || self.poller.get(&format!("https://{address}:6443/readyz")).status == 200);
        daemon
    }

    pub fn etcd_url(&self) -> String {
        self.api_server_flags.lock().unwrap().split_whitespace().nth(1).unwrap().to_owned()
    }

    pub fn signal_etcd(&self, signal: &str) {
        self.etcd.lock().unwrap().signal(signal);
    }

    pub fn snapshot_etcd(&self) {
        let save = format!("--endpoints {} snapshot save snapshot.db", self.etcd_url());
        command("etcdctl").current_dir(&self.folder).words(&save).run().ok();
    }

    /// Takes etcd back to the snapshot, with no bump of its revision, and restarts the API server.
    pub fn restore_etcd(&self) {
        self.stop_api_server();
        let mut etcd = self.etcd.lock().unwrap();
        etcd.signal("KILL");
        etcd.wait();
        std::fs::remove_dir_all(self.folder.path().join("etcd")).unwrap();
        unpack_snapshot(self.folder.path(), &self.etcd_member);
        *etcd = Daemon::start(command("etcd").current_dir(&self.folder).words(&self.etcd_flags), self.folder.path());
        self.start_api_server();
    }

    /// Restarts the API server as this program, on the same etcd.
    pub fn change_api_server(&self, program: PathBuf) {
        *self.api_server_program.lock().unwrap() = program;
        self.stop_api_server();
        self.start_api_server();
    }

    /// Creates a node's Lease, as last renewed at this time.
    pub fn renew_lease(&self, node: &str, at: super::Timestamp) {
        let leases = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
        self.create(leases, &json!({"metadata": {"name": node}, "spec": {"renewTime": format!("{at:.6}")}}));
    }

    pub fn label(&self, node: &str, key: &str, value: &str) {
        self.patch(&format!("/api/v1/nodes/{node}"), &json!({"metadata": {"labels": {key: value}}}));
    }

    pub fn stop_api_server(&self) {
        self.api_server.lock().unwrap().take();
    }

    pub fn trust_clients_of(&self, bundle: &str) {
        self.stop_api_server();
        write(self.folder.path().join("client-ca.crt"), bundle);
        self.start_api_server();
    }

    /// Restarts the API server with the manual's authorization config, for a server at `url`.
    pub fn use_webhook(&self, url: &str) {
        self.write_authorization_config(url);
        self.change_flag(PLAIN_AUTHORIZATION, WITH_WEBHOOK);
    }

    fn write_authorization_config(&self, url: &str) {
        let folder = self.folder.path();
        let connection = include_str!("../../docs/examples/webhook.conf")
            .replace("https://127.0.0.1:10443", url)
            .replace("join.example", "join.test");
        write(
            folder.join("webhook.conf"),
            connection.replace("/etc/kubernetes/pki/ca.crt", self.ca.cert.to_str().unwrap()),
        );
        let config = include_str!("../../docs/examples/authorization-config.yaml");
        write(
            folder.join("authorization.yaml"),
            config.replace("/etc/kubernetes/node-authorizer", folder.to_str().unwrap()),
        );
    }

    /// Restarts the API server with one part of its command line replaced.
    pub fn change_flag(&self, from: &str, to: &str) {
        let flags = self.api_server_flags.lock().unwrap().replace(from, to);
        *self.api_server_flags.lock().unwrap() = flags;
        self.stop_api_server();
        self.start_api_server();
    }

    /// Lets every node, or the one user, have its renewals approved by the controller manager.
    pub fn allow_self_renewal(&self, subject: &str) {
        let role = "system:certificates.k8s.io:certificatesigningrequests:selfnodeclient";
        self.kubectl()
            .words(&format!("create clusterrolebinding {} --clusterrole {role} {subject}", unique("renewal")))
            .run()
            .ok();
    }

    /// A call with a certificate and its key, in one text.
    pub fn call_as(&self, pair: &str, path: &str) -> Call {
        self.anonymous(path).identity(&self.save_pair(pair))
    }

    pub fn save_pair(&self, pair: &str) -> Pair {
        let file = self.folder.path().join(unique("identity"));
        write(&file, pair);
        Pair { cert: file.clone(), key: file }
    }

    /// Makes a bootstrap token whose CSRs the controller manager approves, as `kubeadm init` leaves it, and returns it.
    pub fn add_kubeadm_token(&self) -> &'static str {
        let kubeadm = "group=system:bootstrappers:kubeadm:default-node-token
            kubectl create clusterrolebinding kubeadm-files --clusterrole system:node-bootstrapper --group $group
            kubectl create clusterrolebinding kubeadm-approves --group $group \
              --clusterrole system:certificates.k8s.io:certificatesigningrequests:nodeclient
            kubeadm token create abcdef.0123456789abcdef --groups $group --usages authentication --kubeconfig $KUBECONFIG";
        self.shell(kubeadm).ok();
        "abcdef.0123456789abcdef"
    }

    /// Files a CSR as the kubelet that holds `pair`: for `client`, or for `server`.
    pub fn file_as(&self, pair: &str, csr: &str, usage: &str) -> Reply {
        let signer = if usage == "client" {
            "kubernetes.io/kube-apiserver-client-kubelet"
        } else {
            "kubernetes.io/kubelet-serving"
        };
        let spec = json!({"request": BASE64_STANDARD.encode(csr), "signerName": signer, "usages": ["digital signature", format!("{usage} auth")]});
        self.call_as(pair, CSRS).json(&json!({"metadata": {"name": unique("csr")}, "spec": spec})).send()
    }

    /// A node's certificate and key, from the cluster's CA and not from us.
    pub fn foreign_pair(&self, node: &str) -> String {
        let pair = self.ca.issue(spec(&format!("/O=system:nodes/CN=system:node:{node}"), CLIENT));
        pair.pem() + &read(&pair.key)
    }

    /// Asks for a serving certificate with these SANs, as the kubelet that holds `pair`.
    pub fn ask_to_serve(&self, pair: &str, node: &str, sans: &str) -> Reply {
        let subject = format!("/O=system:nodes/CN=system:node:{node}");
        let csr = super::pki::csr(super::pki::P256, &subject, &format!("-addext subjectAltName={sans}"));
        self.file_as(pair, &csr.pem, "server")
    }

    /// Gets a new pair for the node, in the way that a kubelet rotates its certificate.
    pub fn rotate(&self, pair: &str, node: &str) -> Result<String, String> {
        let csr = super::pki::node_csr(node);
        self.verdict(&self.file_as(pair, &csr.pem, "client")).map(|certificate| certificate + &csr.key)
    }

    /// Creates a Node whose kubelet has reported.
    pub fn register(&self, name: &str, provider_id: &str) -> Value {
        let status =
            json!({"conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": super::minutes_ago(0)}]});
        self.create(
            "/api/v1/nodes",
            &json!({"metadata": {"name": name}, "spec": {"providerID": provider_id}, "status": status}),
        )
    }

    pub fn node(&self, name: &str) -> Option<Value> {
        self.get(&format!("/api/v1/nodes/{name}"))
    }

    pub fn ready_node(&self, name: &str) -> Option<Value> {
        let is_ready = |condition: &Value| condition["type"] == "Ready" && condition["status"] == "True";
        self.node(name)
            .filter(|node| node["status"]["conditions"].as_array().is_some_and(|all| all.iter().any(is_ready)))
    }

    pub fn controller_manager(&self) -> &Daemon {
        &self.daemons[0]
    }

    pub fn admin_kubeconfig(&self) -> PathBuf {
        self.folder.path().join("admin.conf")
    }

    /// The server's kubeconfig, which has the permissions of `docs/examples/rbac.yaml` and no more.
    pub fn server_kubeconfig(&self) -> PathBuf {
        self.folder.path().join("server.conf")
    }

    pub fn write_kubeconfig(&self, path: &Path, url: &str, user: Value) {
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": self.ca.cert}}],
            "users": [{"name": "test", "user": user}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        });
        write(path, config.to_string());
    }

    /// Renames the cluster in the admin's kubeconfig.
    pub fn name_in_kubeconfig(&self, name: &str) {
        let renamed = read(self.admin_kubeconfig()).replace("\"test\"", &json!(name).to_string());
        write(self.admin_kubeconfig(), renamed);
    }

    pub fn kubectl(&self) -> Command {
        self.kubectl_with(&self.admin_kubeconfig())
    }

    pub fn kubectl_with(&self, kubeconfig: &Path) -> Command {
        let mut kubectl = command("kubectl");
        kubectl.env("HOME", self.folder.path()).env("KUBECONFIG", kubeconfig);
        kubectl
    }

    /// A call as the admin.
    pub fn call(&self, path: &str) -> Call {
        self.anonymous(path).identity(&self.admin)
    }

    fn poll(&self, path: &str) -> Reply {
        self.poller.get(&format!("{}{path}", self.url))
    }

    pub fn anonymous(&self, path: &str) -> Call {
        Call::get(&format!("{}{path}", self.url), &self.ca.cert)
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Option<Value> {
        let reply = self.poll(path);
        (reply.status != 404).then(|| reply.ok())
    }

    #[track_caller]
    pub fn create(&self, path: &str, object: &Value) -> Value {
        self.call(path).json(object).send().ok()
    }

    /// The token of a new cluster admin.
    fn admin_token(&self) -> String {
        let account = unique("writer");
        let script = format!(
            "kubectl create serviceaccount {account} >&2
             kubectl create clusterrolebinding {account} --clusterrole cluster-admin --serviceaccount default:{account} >&2
             until kubectl auth can-i '*' '*' --as system:serviceaccount:default:{account} >&2; do sleep 0.1; done
             kubectl create token {account}"
        );
        self.shell(&script).ok()
    }

    /// Creates `count` objects as a cluster admin, over 32 persistent connections. Returns the time that it took.
    pub fn create_many(&self, path: &str, count: usize, object: impl Fn(usize) -> Value) -> Duration {
        let token = self.admin_token();
        let target = Target::new(&self.url, &self.ca);
        let start = Instant::now();
        RUNTIME.block_on(futures::future::join_all((0..32).map(async |writer| {
            let mut connection = target.connect("127.0.0.1").await.unwrap();
            for index in (writer..count).step_by(32) {
                connection.post(path, token.trim(), &object(index)).await.unwrap();
            }
        })));
        start.elapsed()
    }

    #[track_caller]
    pub fn patch(&self, path: &str, patch: &Value) -> Value {
        let call = self.call(path).args(["--request", "PATCH"]).header("Content-Type: application/merge-patch+json");
        call.post(patch.to_string()).send().ok()
    }

    #[track_caller]
    pub fn delete(&self, path: &str) {
        self.call(path).args(["--request", "DELETE"]).send().ok();
    }

    pub fn record(&self, name: &str) -> Option<Value> {
        self.get(&format!("{NODE_JOINS}/{name}"))
    }

    pub fn token_secret(&self, token: &str) -> Option<Value> {
        self.get(&format!("/api/v1/namespaces/kube-system/secrets/bootstrap-token-{}", &token[..6]))
    }

    /// Who the API server takes a certificate's holder for.
    pub fn whoami(&self, chain: &str, key: &str) -> Value {
        let call = self.call_as(&format!("{chain}{key}"), "/apis/authentication.k8s.io/v1/selfsubjectreviews");
        call.json(&json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"})).send().ok()["status"]
            ["userInfo"]
            .take()
    }

    /// Files a CSR as a kubelet would, with `changes` to its spec.
    pub fn try_csr(&self, token: &str, csr: &str, changes: Value) -> Reply {
        let spec = json!({
            "request": BASE64_STANDARD.encode(csr), "signerName": "kubernetes.io/kube-apiserver-client-kubelet",
            "usages": ["digital signature", "client auth"],
        });
        let request = json!({"metadata": {"name": unique("csr")}, "spec": super::with(&spec, changes)});
        self.anonymous(CSRS).header(&format!("Authorization: Bearer {token}")).json(&request).send()
    }

    /// Like [`Self::try_csr`], but waits until the API server has learnt of the token.
    pub fn file_csr(&self, token: &str, csr: &str, changes: Value) -> Reply {
        eventually("the token to be known", || {
            Some(self.try_csr(token, csr, changes.clone())).filter(|reply| reply.status != 401)
        })
    }

    /// The certificate that a filed CSR gets, or the reason for which it is denied.
    pub fn verdict(&self, filed: &Reply) -> Result<String, String> {
        let path = format!("{CSRS}/{}", text(&filed.ok()["metadata"]["name"]));
        eventually("a CSR's verdict", || {
            let status = self.get(&path).unwrap()["status"].take();
            if status["conditions"][0]["type"] == "Denied" {
                assert!(status["certificate"].is_null());
                return Some(Err(text(&status["conditions"][0]["reason"]).to_owned()));
            }
            // Our certificate is written before the approval, and a kubelet waits for both.
            status["conditions"].as_array()?.iter().find(|condition| condition["type"] == "Approved")?;
            Some(Ok(String::from_utf8(BASE64_STANDARD.decode(status["certificate"].as_str()?).unwrap()).unwrap()))
        })
    }

    pub fn use_token(&self, token: &str, csr: &str) -> Result<String, String> {
        self.verdict(&self.file_csr(token, csr, json!({})))
    }
}

/// Makes etcd's data folder from `snapshot.db`.
fn unpack_snapshot(folder: &Path, member_flags: &str) {
    command("etcdctl").current_dir(folder).words("snapshot restore snapshot.db").words(member_flags).run().ok();
}
