//! Everything around a server: its PKI, its config, its cloud and its cluster.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use tempfile::TempDir;

use super::aws::{ACCOUNT, Instance, REGION, REGION_KEY};
use super::cluster::{Cluster, NODE_JOINS, SHARED};
use super::double::Double;
use super::ec2::Ec2;
use super::http::{Call, Poller, Reply};
use super::pki::{ANY_CSR, CA, Pair, spec};
use super::process::{Daemon, Finished, NODE_AUTHORIZER, NODE_JOIN, command, free_port};
use super::turns::wait_for_turn;
use super::{Run, SECRET, Value, eventually, json, text, unique, until, with, write};

pub struct World {
    /// The server's config. It starts with one rule for aws, and then one for alwaysallow.
    pub config: Value,
    pub environment: Vec<(&'static str, String)>,
    /// The `node-authorizer` that is run.
    pub program: PathBuf,
    pub ca: Pair,
    pub ec2: Ec2,
    pub host: String,
    /// The prefix of this world's rule names, which identifies its records in a shared cluster.
    id: String,
    cluster: Option<Arc<Cluster>>,
    folder: TempDir,
}

impl World {
    pub fn standalone() -> Self {
        Self::standalone_at("127.0.0.1")
    }

    pub fn standalone_at(host: &str) -> Self {
        Self::new(None, host)
    }

    pub fn in_shared_cluster() -> Self {
        // A test that waited while it started the shared cluster would hold up those that have their turn.
        wait_for_turn();
        let mut world = Self::new(Some(SHARED.clone()), "127.0.0.1");
        // A cluster has one configuration of admission webhooks, which the tests' servers would fight over.
        world.configure(json!({"webhook": {"admission": false}}));
        world
    }

    pub fn in_own_cluster(host: &str) -> Self {
        Self::new(Some(Arc::new(Cluster::start(host))), host)
    }

    pub fn in_cluster(cluster: Cluster) -> Self {
        Self::new(Some(Arc::new(cluster)), "127.0.0.1")
    }

    fn new(cluster: Option<Arc<Cluster>>, host: &str) -> Self {
        wait_for_turn();
        let folder = tempfile::tempdir().unwrap();
        let id = unique("world");
        let ec2 = Ec2::start(host);
        let ca = cluster
            .as_ref()
            .map_or_else(|| Pair::root(folder.path(), spec("/CN=kubernetes", CA)), |cluster| cluster.ca.clone());
        let tls =
            ca.issue(spec("/CN=server", &format!("subjectAltName=IP:{host},IP:::1,DNS:join.test,DNS:*.join.test")));
        write(folder.path().join(format!("aws/rsa2048/{REGION}.pem")), &REGION_KEY.certificate);
        let config = json!({
            "apiVersion": "nodeauthorizer.dev/v1", "kind": "Config",
            "cluster": {"name": "prod", "apiServer": "https://api.test", "caFile": ca.cert},
            "listen": format!("{host}:0"), "metricsListen": "127.0.0.1:0",
            "tls": {"certFile": tls.cert, "keyFile": tls.key},
            "signer": {"local": {"certFile": ca.cert, "keyFile": ca.key}},
            "authorizers": {"aws": {"certificates": "aws"}, "alwaysallow": {}},
            "rules": [
                {"name": format!("{id}.aws"), "authorizer": "aws", "match": {"account": ACCOUNT}},
                {"name": format!("{id}.anyone"), "authorizer": "alwaysallow"},
            ],
        });
        let config = with(
            &config,
            match &cluster {
                Some(cluster) => {
                    json!({"cluster": {"apiServer": cluster.url}, "kubernetes": {"kubeconfig": cluster.server_kubeconfig()},
                        "webhook": {"admissionPort": free_port()}})
                }
                None => json!({"standalone": {"ledgerFile": "ledger.redb"}}),
            },
        );
        let environment = [
            ("AWS_ENDPOINT_URL_EC2", ec2.double.url.as_str()),
            ("AWS_ACCESS_KEY_ID", "SERVER"),
            ("AWS_SECRET_ACCESS_KEY", "test"),
        ];
        let environment = environment.map(|(name, value)| (name, value.to_owned())).into();
        Self { config, environment, program: NODE_AUTHORIZER.into(), ca, ec2, host: host.into(), id, cluster, folder }
    }

    pub fn cluster(&self) -> &Cluster {
        self.cluster.as_ref().unwrap()
    }

    /// The cluster, for a double that outlives the borrow.
    pub fn shared_cluster(&self) -> Arc<Cluster> {
        self.cluster.clone().unwrap()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn configure(&mut self, changes: Value) -> &mut Self {
        self.config = with(&self.config, changes);
        self
    }

    pub fn rule(&mut self, index: usize, changes: Value) -> &mut Self {
        self.config["rules"][index] = with(&self.config["rules"][index], changes);
        self
    }

    /// Turns an authorizer on, and replaces all rules with one for it that has these conditions.
    pub fn only(&mut self, authorizer: &str, settings: Value, conditions: Value) -> &mut Self {
        let rule = json!({"name": format!("{}.{authorizer}", self.id), "authorizer": authorizer, "match": conditions});
        self.configure(json!({"authorizers": {authorizer: settings}, "rules": [rule]}))
    }

    /// Makes an instance and adds it to the EC2 double.
    pub fn launch(&self, change: impl FnOnce(&mut Instance)) -> Instance {
        let mut instance = Instance::new();
        change(&mut instance);
        self.ec2.set(&instance);
        instance
    }

    /// Starts a server on this config file, without waiting for it to listen.
    pub fn spawn(&self, config: &Path, flags: &str) -> Daemon {
        Daemon::start(self.server_command(config).words(flags), self.folder.path())
    }

    pub fn server_command(&self, config: &Path) -> Command {
        let mut server = command(&self.program);
        server
            .current_dir(&self.folder)
            .envs(self.environment.clone())
            .words("server --log-level debug --config")
            .arg(config);
        server
    }

    pub fn config_file(&self, config: &str) -> PathBuf {
        let path = self.path(&format!("{}.yaml", unique("config")));
        write(&path, config);
        path
    }

    /// Starts a server and waits until it is ready.
    pub fn start(&self) -> Server<'_> {
        let server = self.start_from(&self.config.to_string());
        until("the server to be ready", || server.is_ready());
        server
    }

    /// The same, and waits until the API server has the policy and the admission webhooks in force.
    pub fn start_enforcing(&self) -> Server<'_> {
        let server = self.start();
        for layer in ["policy", "admission-webhooks"] {
            server.shows(&format!("api_servers{{layer=\"{layer}\",state=\"enforced\"}} 1"));
        }
        server
    }

    pub fn start_from(&self, config: &str) -> Server<'_> {
        self.listening(self.spawn(&self.config_file(config), ""))
    }

    pub fn listening(&self, mut daemon: Daemon) -> Server<'_> {
        let line = eventually("the server to listen", || {
            assert!(!daemon.has_exited(), "the server did not start");
            lines(&daemon.log()).into_iter().find(|line| line["message"] == "listening")
        });
        let port = text(&line["address"]).parse::<SocketAddr>().unwrap().port();
        let url = format!("https://{}:{port}", self.host);
        let metrics_url = format!("http://{}/metrics", text(&line["metrics"]));
        Server { world: self, daemon, url, port, metrics_url }
    }

    /// Asserts that the server refuses to start and writes nothing, and returns what it says.
    #[track_caller]
    pub fn start_error_from(&self, config: &str) -> String {
        let had_ledger = self.path("ledger.redb").exists();
        let mut daemon = self.spawn(&self.config_file(config), "");
        until("the server to start or stop", || daemon.has_exited() || daemon.log().contains("\"listening\""));
        assert!(daemon.has_exited(), "the server started with {config}");
        assert_eq!(daemon.wait().code(), Some(1));
        assert_eq!(self.path("ledger.redb").exists(), had_ledger);
        daemon.log()
    }

    #[track_caller]
    pub fn start_error(&self, changes: Value) -> String {
        self.start_error_from(&with(&self.config, changes).to_string())
    }

    /// `node-authorizer`, as the admin, in a folder that has the config as `admin.yaml`.
    pub fn admin(&self, arguments: &str) -> Finished {
        self.admin_command(arguments).run()
    }

    pub fn admin_command(&self, arguments: &str) -> Command {
        write(self.path("admin.yaml"), self.config.to_string());
        let mut admin = command(&self.program);
        admin
            .envs(self.environment.clone())
            .envs(self.cluster.iter().map(|cluster| ("KUBECONFIG", cluster.admin_kubeconfig())));
        admin.current_dir(&self.folder).words(arguments);
        admin
    }

    pub fn nodes(&self, arguments: &str) -> Finished {
        self.admin(&format!("nodes {arguments} --config admin.yaml"))
    }

    /// Runs a `nodes` command that must succeed, while the server runs.
    pub fn administer<'a>(&'a self, server: Server<'a>, arguments: &str) -> Server<'a> {
        self.nodes(arguments).ok();
        server
    }

    /// Has STS say that the server's credentials are for this account.
    pub fn identify_as(&mut self, account: &str) -> Double {
        let identity = super::sts::identity(&format!("arn:aws:sts::{account}:assumed-role/masters/i-0abc"));
        let sts = Double::start(&self.host, move |_, _| (200, identity.clone()));
        self.environment.push(("AWS_ENDPOINT_URL_STS", sts.url.clone()));
        sts
    }

    pub fn records(&self) -> Vec<Value> {
        let all = self.cluster().get(NODE_JOINS).unwrap()["items"].as_array().unwrap().clone();
        all.into_iter()
            .filter(|record| {
                record["spec"]["rule"].as_str().is_some_and(|rule| rule.starts_with(&format!("{}.", self.id)))
            })
            .collect()
    }

    /// A snapshot that changes if, and only if, this world's ledger is written.
    pub fn ledger_state(&self) -> Vec<u8> {
        match &self.cluster {
            Some(_) => json!(self.records()).to_string().into_bytes(),
            None => std::fs::read(self.path("ledger.redb")).unwrap(),
        }
    }
}

/// A valid alwaysallow request for a certificate.
pub fn named(name: &str) -> Value {
    json!({"authorizer": "alwaysallow", "nodeName": name, "joinSecret": SECRET, "clientCsr": ANY_CSR.pem})
}

pub struct Server<'a> {
    pub world: &'a World,
    pub daemon: Daemon,
    pub url: String,
    pub port: u16,
    pub metrics_url: String,
}

impl Server<'_> {
    pub fn call(&self, path: &str) -> Call {
        Call::get(&format!("{}{path}", self.url), &self.world.ca.cert)
    }

    pub fn is_ready(&self) -> bool {
        Poller::new(&self.world.ca.cert, None).get(&format!("{}/readyz", self.url)).status == 200
    }

    pub fn join(&self, request: &Value) -> Call {
        self.call("/v1/join").json(request)
    }

    /// The instance's valid request, from its own address.
    pub fn join_as(&self, instance: &Instance) -> Call {
        self.join_with(instance, json!({}))
    }

    pub fn join_with(&self, instance: &Instance, changes: Value) -> Call {
        self.join(&with(&instance.request(), changes)).from(&instance.address)
    }

    /// Joins, and returns the client certificate with its key.
    #[track_caller]
    pub fn pair_for(&self, instance: &Instance) -> String {
        format!("{}{}", text(&self.join_as(instance).send().ok()["clientCertificate"]), ANY_CSR.key)
    }

    /// Whether the webhook denies this node with this certificate.
    #[track_caller]
    pub fn denies(&self, node: &str, certificate: &str) -> bool {
        let id = format!("X509SHA256={}", super::pki::sha256(certificate));
        let spec = json!({"user": format!("system:node:{node}"), "extra": {"authentication.kubernetes.io/credential-id": [id]}});
        let status = self.call("/v1/webhook/authorize").json(&json!({"spec": spec})).send().ok()["status"].take();
        assert_eq!(status["allowed"], false);
        status["denied"] == true
    }

    pub fn metrics(&self) -> String {
        Poller::new(&self.world.ca.cert, None).get(&self.metrics_url).body
    }

    /// Waits for a line of the metrics, given without their common prefix.
    #[track_caller]
    pub fn shows(&self, metric: &str) {
        until(metric, || self.metrics().contains(&format!("node_authorizer_{metric}\n")));
    }

    /// The value of a metric that has no labels.
    pub fn gauge(&self, name: &str) -> i64 {
        let prefix = format!("node_authorizer_{name} ");
        self.metrics().lines().find_map(|line| line.strip_prefix(&prefix)?.parse().ok()).unwrap()
    }

    pub fn token_for(&self, name: &str) -> String {
        text(&self.join(&with(&named(name), json!({"credential": "token"}))).send().ok()["token"]).to_owned()
    }

    /// Asserts a refusal, such as `"403 invalid-proof"`, that is audited and writes nothing. Returns its audit line.
    #[track_caller]
    pub fn refuses(&self, call: Call, expected: &str) -> Value {
        let before = self.world.ledger_state();
        let reply = call.send();
        let problem = reply.problem(expected);
        let audit = self.audit_of(&reply);
        assert!(before == self.world.ledger_state(), "a refusal changed the ledger");
        assert_eq!((&audit["reason"], &audit["detail"]), (&problem["reason"], &problem["detail"]));
        audit
    }

    /// The audit lines about machines, without those about the admin's actions and the config.
    pub fn audit(&self) -> Vec<Value> {
        self.audit_where(|message| !["admin", "config"].contains(&message))
    }

    pub fn audit_where(&self, has_message: impl Fn(&str) -> bool) -> Vec<Value> {
        let is_wanted = |line: &Value| line["target"] == "audit" && has_message(text(&line["message"]));
        lines(&self.daemon.log()).into_iter().filter(is_wanted).collect()
    }

    #[track_caller]
    pub fn audit_of(&self, reply: &Reply) -> Value {
        let mut found: Vec<_> =
            self.audit().into_iter().filter(|line| line["requestId"].as_str() == reply.header("request-id")).collect();
        assert_eq!(found.len(), 1, "{reply:?}");
        found.remove(0)
    }

    /// `node-join` for this server, writing under the world's folder `root`.
    pub fn node_join(&self, root: &str, flags: &str) -> Command {
        node_join(self.world, &self.url, root, flags)
    }
}

pub fn node_join(world: &World, url: &str, root: &str, flags: &str) -> Command {
    let mut join = command(NODE_JOIN);
    join.args(["--server", url, "--ca-file"]).arg(&world.ca.cert).arg("--root").arg(world.path(root)).words(flags);
    join
}

fn lines(log: &str) -> Vec<Value> {
    log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}
