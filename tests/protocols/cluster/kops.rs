//! In place of the node-authorizer that kops shipped until 1.19, with the arguments of its manifests.

use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::support::aws::{DSA_KEY, Imds, Instance, REGION, RegionKey, altered};
use crate::support::http::Call;
use crate::support::pki::{CLIENT, Pair, node_csr, spec};
use crate::support::process::{Daemon, NODE_AUTHORIZER, command};
use crate::support::*;

const ARGUMENTS: &str = "server --authorization-timeout=20s --cluster-name=prod --tls-cert=config/tls.pem
    --tls-client-ca=config/ca.pem --tls-private-key=config/tls-key.pem --token-ttl=5m0s";
pub const AWS: &str = "--authorizer=aws --feature=verify-registration --feature=verify-ip";

pub struct Kops<'a> {
    world: &'a World,
    own: Imds,
    client: Pair,
}

impl<'a> Kops<'a> {
    pub fn new(world: &'a World) -> Self {
        let instance = world.launch(|_| {});
        let own = Imds::start("127.0.0.1", &instance);
        own.files.lock().unwrap().insert("dynamic/instance-identity/document".into(), instance.document());
        write(world.path("config/tls.pem"), read(text(&world.config["tls"]["certFile"])));
        write(world.path("config/tls-key.pem"), read(text(&world.config["tls"]["keyFile"])));
        write(world.path("config/ca.pem"), world.ca.pem());
        write(world.path(&format!("config/aws-certificates/dsa/{REGION}.pem")), &DSA_KEY.certificate);
        Self { world, own, client: world.ca.issue(spec("/CN=node-authorizer-client", CLIENT)) }
    }

    fn command(&self) -> Command {
        let mut server = command(NODE_AUTHORIZER);
        server.current_dir(self.world.path("")).envs(self.world.environment.clone());
        server.env("AWS_EC2_METADATA_SERVICE_ENDPOINT", &self.own.double.url);
        server
            .env("KUBECONFIG", self.world.cluster().server_kubeconfig())
            .env("LISTEN", format!("{}:0", self.world.host));
        server
    }

    fn spawn(&self, flags: &str) -> Daemon {
        Daemon::start(self.command().words(ARGUMENTS).words(flags), &self.world.path(""))
    }

    pub fn start(&self, flags: &str) -> Server<'a> {
        let server = self.world.listening(self.spawn(flags));
        until("the server to be ready", || server.is_ready());
        server
    }

    fn ask_with(&self, server: &Server, instance: &Instance, proof: &str) -> Call {
        let body = json!({"Document": BASE64_STANDARD.encode(proof)});
        server.call("/authorize/Some-Host").identity(&self.client).json(&body).from(&instance.address)
    }

    fn ask(&self, server: &Server, instance: &Instance) -> Call {
        self.ask_with(server, instance, &instance.pkcs7())
    }

    /// As nodeup's unit has them.
    pub fn client_flags(&self, server: &Server, kubeconfig: &str) -> String {
        let [ca, cert, key] = [&self.world.ca.cert, &self.client.cert, &self.client.key].map(|path| path.display());
        format!(
            "client --interval=100ms --kubeapi-url={} --kubeconfig={kubeconfig} --node-url={} --tls-client-ca={ca}
             --tls-cert={cert} --tls-private-key={key}",
            self.world.cluster().url,
            server.url
        )
    }
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_caller_may_repeat_until_its_token_is_used_and_gets_the_clouds_name() {
    let world = World::in_own_cluster("127.0.0.1");
    let kops = Kops::new(&world);
    let cluster = world.cluster();
    let instance = world.launch(|_| {});
    let server = kops.start(AWS);
    let proof = instance.pkcs7();
    assert_eq!(server.call("/health").send().body, "OK\n");
    let [lost, reply] = [(); 2].map(|()| kops.ask_with(&server, &instance, &proof).send().ok());
    let token = text(&reply["Status"]["Token"]);
    let body = json!({"Document": BASE64_STANDARD.encode(&proof)});
    let spec = json!({"NodeName": instance.dns_name, "RemoteAddr": instance.address, "Request": BASE64_STANDARD.encode(body.to_string())});
    assert_eq!(reply, json!({"Spec": spec, "Status": {"Allowed": true, "Token": token, "Reason": ""}}));
    assert!(cluster.token_secret(text(&lost["Status"]["Token"])).is_none());

    assert_eq!(cluster.use_token(token, &node_csr("some-host").pem), Err("WrongNode".into()));
    cluster.use_token(token, &node_csr(&instance.dns_name).pem).unwrap();
    kops.ask(&server, &instance).send().problem("403 already-joined");
    let metrics = server.call("/metrics").send().body;
    assert_has!(metrics, "node_authorizer_counter{action=\"allowed\"} 2\n");
    assert_has!(metrics, "node_authorizer_counter{action=\"denied\"} 1\n");
    server.join_as(&instance).send().problem("404 not-found");

    // Nor can a copy of the proof bind a secret by our own route. After a release, the machine may ask once more.
    world.start().join_as(&instance).send().problem("403 already-joined");
    world.nodes(&format!("release {}", instance.dns_name)).ok();
    kops.ask(&server, &instance).send().ok();
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn denies_each_thing_that_the_original_checked() {
    let world = World::in_shared_cluster();
    let kops = Kops::new(&world);
    let server = kops.start(&format!("{AWS} --feature=verify-iam-profile=true --feature=verify-signature=false"));
    let changes: [fn(&mut Instance); 4] = [
        |it| it.account = "444455556666".into(),
        |it| it.vpc = "vpc-0def".into(),
        |it| it.tags = [("KubernetesCluster".into(), "other".into())].into(),
        |it| it.profile = it.profile.replace("nodes.", "bastions."),
    ];
    for instance in changes.map(|change| world.launch(change)) {
        kops.ask(&server, &instance).send().problem("403 no-rule-matched");
        assert_eq!(world.cluster().record(&instance.dns_name), None);
    }
    let instance = world.launch(|_| {});
    let other = world.launch(|_| {});
    let forged = RegionKey::dsa().sign_with(&instance.document(), "-md sha1");
    for proof in [forged, altered(&other.pkcs7(), &other.id, &instance.id), instance.proof()] {
        kops.ask_with(&server, &instance, &proof).send().problem("403 invalid-proof");
    }
    kops.ask_with(&server, &other, &instance.pkcs7()).send().problem("403 wrong-source-address");
    server.call("/authorize/a").identity(&kops.client).post("").send().problem("400 malformed-request");
    let stranger = Kops { client: world.ca.issue(spec("/CN=kubelet", CLIENT)), ..Kops::new(&world) };
    stranger.ask(&server, &instance).send().problem("403 untrusted-client");
    assert_eq!(world.cluster().record(&instance.dns_name), None);
    world.cluster().register(&other.dns_name, &other.provider_id());
    kops.ask(&server, &other).send().problem("409 name-in-use");

    // Without verify-ip, any address will do.
    kops.ask_with(&kops.start("--authorizer=aws --feature=verify-ip=false"), &other, &instance.pkcs7()).send().ok();
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn beside_our_own_routes_it_cannot_undo_a_join_secret_or_outlast_the_window() {
    let mut world = World::in_shared_cluster();
    world.configure(json!({"kops": {"authorizer": "aws"}}));
    write(world.path(&format!("aws/dsa/{REGION}.pem")), &DSA_KEY.certificate);
    let kops = Kops::new(&world);
    let server = world.start();
    let instance = world.launch(|_| {});
    let late = world.launch(|_| {});
    server.refuses(server.join_with(&instance, json!({"proof": instance.pkcs7()})), "403 invalid-proof");
    kops.ask(&server, &instance).send().ok();
    server.join_as(&instance).send().ok();
    kops.ask(&server, &instance).send().problem("403 already-joined");

    kops.ask(&server, &late).send().ok();
    let late = Instance { launched_at: minutes_ago(61), ..late };
    world.ec2.set(&late);
    kops.ask(&server, &late).send().problem("403 already-joined");
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn names_each_thing_that_an_upgrade_left_out() {
    let world = World::in_own_cluster("127.0.0.1");
    let kops = Kops::new(&world);
    let cluster = world.cluster();
    std::fs::remove_dir_all(world.path("config/aws-certificates")).unwrap();
    let script = "kubectl delete crd nodejoins.nodeauthorizer.dev; kubectl -n kube-system delete role node-authorizer
        kubectl create clusterrolebinding kops:node-authorizer:approval --group system:bootstrappers \
          --clusterrole system:certificates.k8s.io:certificatesigningrequests:nodeclient";
    cluster.shell(script).ok();
    let server = world.listening(kops.spawn(AWS));
    for part in ["charts/node-authorizer/crds/", "delete secrets@kube-system", "--dsa", "kops:node-authorizer:approval"]
    {
        until(part, || server.daemon.log().contains(part));
    }
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn waits_for_the_tls_files_and_refuses_bad_flags_by_name() {
    let world = World::in_shared_cluster();
    let kops = Kops::new(&world);
    let fails = |flags: &str, code: i32| kops.command().words(ARGUMENTS).words(flags).run().exits(code);
    assert_has!(fails("", 1), "--authorizer");
    assert_has!(fails("--authorizer=gce", 1), "--authorizer");
    assert_has!(fails("--authorizer=aws --feature=verify-pi", 1), "verify-pi");
    assert_has!(fails("--authorizer=aws --feature=verify-ip=yes", 1), "not true or false");
    assert_has!(fails("--config c.yaml", 2), "cannot be used with --config");

    std::fs::remove_file(world.path("config/ca.pem")).unwrap();
    assert_has!(fails("--authorizer=aws --certificate-ttl=1s", 1), "ca.pem is still missing");
    let daemon = kops.spawn("--authorizer=alwaysallow");
    until("the server to wait", || daemon.log().contains("waiting for the TLS files"));
    write(world.path("config/ca.pem"), world.ca.pem());
    let server = world.listening(daemon);
    let name = unique("Host");
    until("the server to be ready", || server.is_ready());
    let reply = server.call(&format!("/authorize/{name}")).identity(&kops.client).post("").send().ok();
    assert_eq!(reply["Spec"]["NodeName"], name.to_lowercase());
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn the_client_retries_a_denial_writes_once_and_then_calls_nothing() {
    let world = World::in_shared_cluster();
    let kops = Kops::new(&world);
    let server = kops.start("--authorizer=aws");
    let instance = world.launch(|it| it.vpc = "vpc-0def".into());
    let imds = Imds::start("127.0.0.1", &instance);
    let path = world.path("kubelet/bootstrap-kubeconfig");
    imds.files.lock().unwrap().insert("dynamic/instance-identity/pkcs7".into(), instance.pkcs7());
    let client = || {
        let mut client = command(NODE_AUTHORIZER);
        client.env("AWS_EC2_METADATA_SERVICE_ENDPOINT", &imds.double.url);
        client.words(&kops.client_flags(&server, path.to_str().unwrap()));
        client
    };
    assert_has!(client().env("TIMEOUT", "2s").run().exits(1), "gave up");
    assert!(!path.exists());

    let mut running = Daemon::start(client().arg("--timeout=5m0s"), &world.path(""));
    until("a denial", || running.log().contains("no-rule-matched"));
    world.ec2.set(&Instance { vpc: "vpc-0abc".into(), ..instance.clone() });
    assert_eq!(running.wait().code(), Some(0));
    until("the token to work", || {
        world
            .cluster()
            .kubectl_with(&path)
            .words("auth whoami")
            .run()
            .stdout
            .contains("system:bootstrappers:node-authorizer")
    });
    let written = read(&path);
    let lines = server.audit().len();
    client().run().exits(0);
    assert_eq!((read(&path), server.audit().len()), (written, lines));
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn the_manifests_http_proxy_carries_calls_to_ec2() {
    let world = World::in_shared_cluster();
    let (sender, seen) = std::sync::mpsc::channel();
    let proxy = double::Double::start("127.0.0.1", move |head, _| {
        (502, sender.send(format!("{} {}", head.method, head.uri)).map_or("", |()| ""))
    });
    let kops = Kops::new(&world);
    let mut server = kops.command();
    server.env("http_proxy", proxy.url.trim_start_matches("http://")).env("AWS_ENDPOINT_URL_EC2", "https://ec2.test");
    let _server = Daemon::start(server.words(ARGUMENTS).words(AWS), &world.path(""));
    assert_eq!(eventually("a call", || seen.try_recv().ok()), "CONNECT ec2.test:443");
}
