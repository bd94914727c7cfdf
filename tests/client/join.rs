//! `node-join`, against the real server.

use std::os::unix::fs::PermissionsExt;

use crate::support::aws::{Imds, Instance};
use crate::support::pki::{CA, Pair, spec, verifies};
use crate::support::process::{Daemon, NODE_JOIN, NOWHERE, command};
use crate::support::world::node_join;
use crate::support::*;

const ANYONE: &str = "--authorizer alwaysallow --node-name a";
const CURRENT: &str = "node/var/lib/kubelet/pki/kubelet-client-current.pem";
const SECRET_FILE: &str = "node/var/lib/node-authorizer/join-secret";
const IMDS: &str = "AWS_EC2_METADATA_SERVICE_ENDPOINT";

/// An instance that may call from 127.0.0.1, as `node-join` does here.
fn local_instance(world: &World) -> Instance {
    world.launch(|it| it.secondary_addresses = vec!["127.0.0.1".into()])
}

#[test]
fn installs_what_a_kubelet_needs_and_keeps_secrets_private() {
    let world = World::standalone();
    let server = world.start();
    let instance = local_instance(&world);
    let imds = Imds::start("127.0.0.1", &instance);
    let mut join = server.node_join("node", "--authorizer aws");
    // A proxy would see the proof and change the source address.
    join.envs(["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy"].map(|name| (name, NOWHERE)));
    let output = join.env(IMDS, &imds.double.url).run().exits(0);
    assert_has!(output, instance.dns_name);
    assert!(!output.contains(read(world.path(SECRET_FILE)).trim()));

    let environment = format!("NODE_NAME={}\nPROVIDER_ID=aws:///eu-west-1a/{}\n", instance.dns_name, instance.id);
    assert_eq!(read(world.path("node/var/lib/node-authorizer/node.env")), environment);
    assert_eq!(read(world.path("node/var/lib/node-authorizer/ca.crt")), world.ca.pem());
    assert!(world.path(CURRENT).is_symlink());
    assert!(verifies(&read(world.path(CURRENT)), &world.ca.cert, "sslclient"));
    assert!(verifies(&read(world.path("node/var/lib/kubelet/pki/kubelet.crt")), &world.ca.cert, "sslserver"));
    for path in [CURRENT, SECRET_FILE, "node/var/lib/kubelet/pki/kubelet.key", "node/var/lib/kubelet/kubeconfig"] {
        assert_eq!(world.path(path).metadata().unwrap().permissions().mode() & 0o777, 0o600, "{path}");
    }
}

#[test]
fn calls_nothing_while_its_certificate_is_good_and_rejoins_once_it_is_not() {
    let world = World::standalone();
    let server = world.start();
    server.node_join("node", ANYONE).run().exits(0);
    assert_has!(server.node_join("node", ANYONE).run().exits(0), "already holds");
    assert_eq!(server.audit().len(), 1);

    let expired =
        world.ca.issue(pki::Spec { valid: (-9 * DAY, -DAY), ..spec("/O=system:nodes/CN=system:node:a", pki::CLIENT) });
    let certificate = pki::openssl("x509", &read(world.path(CURRENT)));
    for broken in [String::new(), expired.pem() + &read(&expired.key), certificate + &read(&expired.key)] {
        write(world.path(CURRENT), broken);
        assert_has!(server.node_join("node", ANYONE).run().exits(0), "joined as a");
    }
    std::fs::remove_file(world.path("node/var/lib/kubelet/kubeconfig")).unwrap();
    assert_has!(server.node_join("node", ANYONE).run().exits(0), "joined as a");
}

#[test]
fn gets_back_in_after_being_killed_before_the_reply() {
    let world = World::standalone();
    let server = world.start();
    let instance = local_instance(&world);
    let imds = Imds::start("127.0.0.1", &instance);
    world.ec2.state().is_held = true;
    let killed =
        Daemon::start(server.node_join("node", "--authorizer aws").env(IMDS, &imds.double.url), &world.path(""));
    until("the join to reach EC2", || !world.ec2.state().calls.is_empty());
    drop(killed);
    world.ec2.state().is_held = false;
    assert_eq!(eventually("the server to commit", || server.audit().pop())["outcome"], "allow");
    assert!(!world.path(CURRENT).exists());

    server.node_join("node", "--authorizer aws").env(IMDS, &imds.double.url).run().exits(0);
    assert_has!(
        server.node_join("copy", "--authorizer aws").env(IMDS, &imds.double.url).run().exits(3),
        "already-joined"
    );
}

#[test]
fn runs_that_start_together_share_one_join() {
    let world = World::standalone();
    let server = world.start();
    at_once([(); 4].map(|()| server.node_join("node", ANYONE)), |mut join| join.run().exits(0));
    assert_eq!(server.audit().len(), 1);
}

#[test]
fn retries_through_metadata_errors_and_a_dead_server() {
    let world = World::standalone();
    let server = world.start();
    let instance = local_instance(&world);
    let imds = Imds::start("127.0.0.1", &instance);
    imds.failures.lock().unwrap().extend([401, 404]);
    let mut join =
        node_join(&world, "https://127.0.0.1:9", "node", &format!("--authorizer aws --server {}", server.url));
    let output = join.env(IMDS, &imds.double.url).run().exits(0);
    assert_has!(output, "HTTP 404");
    assert_has!(output, "HTTP 401");
}

#[test]
fn clients_that_find_every_server_busy_do_not_all_wait_at_the_same_one() {
    const CLIENTS: usize = 24;
    let world = World::standalone();
    // The kernel accepts the connections, and nothing answers them.
    let busy = [(); 2].map(|()| std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let [first, second] = busy.each_ref().map(|it| format!("https://{}", it.local_addr().unwrap()));
    let flags = format!("{ANYONE} --server {second} --timeout 15s");
    at_once(0..CLIENTS, |number| {
        assert_ne!(node_join(&world, &first, &format!("n{number}"), &flags).run().code, Some(0))
    });
    let calls = busy.map(|it| it.set_nonblocking(true).map(|()| it.incoming().map_while(Result::ok).count()).unwrap());
    assert!(calls.iter().all(|calls| *calls > CLIENTS) && calls[0] + calls[1] <= 3 * CLIENTS, "{calls:?}");
}

#[test]
fn gives_up_with_the_last_reason() {
    let world = World::standalone();
    let server = world.start();
    let imds = Imds::start("127.0.0.1", &Instance::new());
    let output = server.node_join("node", "--authorizer aws --timeout 2s").env(IMDS, &imds.double.url).run().exits(4);
    assert_has!(output, "machine-not-ready");
    assert_has!(output, text(&server.audit().pop().unwrap()["requestId"]));
}

#[test]
fn sends_nothing_to_a_server_that_its_ca_does_not_vouch_for() {
    let mut world = World::standalone();
    let impostor = Pair::root(&world.path(""), spec("/CN=kubernetes", CA))
        .issue(spec("/CN=server", "subjectAltName=IP:127.0.0.1"));
    for tls in [impostor, world.ca.issue(spec("/CN=server", "subjectAltName=DNS:other.test"))] {
        world.configure(json!({"tls": {"certFile": tls.cert, "keyFile": tls.key}}));
        let server = world.start_from(&world.config.to_string());
        assert_has!(server.node_join("node", ANYONE).words("--timeout 1s").run().exits(4), "certificate");
        assert_eq!(server.audit().len(), 0);
    }
}

#[test]
fn sends_nothing_if_it_cannot_save_or_read_its_secret() {
    let world = World::standalone();
    let server = world.start();
    write(world.path("a-file"), "");
    assert_has!(server.node_join("a-file", ANYONE).run().exits(1), "a-file/var/lib/node-authorizer");
    write(world.path("blocked/var/lib/kubelet"), "");
    assert_has!(server.node_join("blocked", ANYONE).run().exits(1), "cannot write in");
    write(world.path(SECRET_FILE), "short");
    assert_has!(server.node_join("node", ANYONE).run().exits(1), "join-secret");
    assert_eq!((read(world.path(SECRET_FILE)).as_str(), server.audit().len()), ("short", 0));
}

#[test]
fn wrong_usage_exits_2_and_writes_nothing() {
    let world = World::standalone();
    for (url, flags, cause) in [
        ("http://127.0.0.1:9", ANYONE, "https://HOST"),
        ("https://127.0.0.1:9", "--authorizer oracle", "possible values"),
        ("https://127.0.0.1:9", "--authorizer alwaysallow --node-name a_b", "is not a node name"),
        ("https://127.0.0.1:9", "--authorizer aws --node-name a", "the server picks the name"),
        ("https://127.0.0.1:9", "--authorizer x509", "give --tls-cert"),
        ("https://127.0.0.1:9", "--authorizer aws --aws-role instance-profile", "aws-sts only"),
        ("https://127.0.0.1:9", "--authorizer aws --tls-cert a", "--tls-key"),
        ("https://127.0.0.1:9", "--authorizer aws --timeout 5", "is not a duration"),
    ] {
        assert_has!(node_join(&world, url, "node", flags).run().exits(2), cause);
    }
    assert_has!(command(NODE_JOIN).run().exits(2), "--server");
    assert!(!world.path("node").exists());
}

mod cluster {
    use super::*;

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn each_layouts_kubeconfig_works_where_it_is_written() {
        let world = World::in_shared_cluster();
        let server = world.start();
        for (flags, path, user) in [
            ("", "var/lib/kubelet/kubeconfig", "system:node:"),
            ("--layout kubeadm", "etc/kubernetes/kubelet.conf", "system:node:"),
            ("--credential token", "var/lib/kubelet/bootstrap-kubeconfig", "system:bootstrap:"),
            ("--credential token --layout kubeadm", "etc/kubernetes/bootstrap-kubelet.conf", "system:bootstrap:"),
        ] {
            let name = unique("node");
            server.node_join(&name, &format!("--authorizer alwaysallow --node-name {name} {flags}")).run().exits(0);
            let whoami =
                || world.cluster().kubectl_with(&world.path(&name).join(path)).words("auth whoami").run().stdout;
            until(path, || whoami().contains(user));
        }
    }
}
