//! `node-join` judges the whole installation: the machine, the cluster, and each file that the kubelet reads.

use crate::support::aws::{Imds, Instance};
use crate::support::double::Double;
use crate::support::gce::Google;
use crate::support::pki::{CA, CLIENT, Pair, Spec, spec};
use crate::support::process::{NODE_JOIN, NOWHERE, command};
use crate::support::world::node_join;
use crate::support::*;

const ANYONE: &str = "--authorizer alwaysallow --node-name a";
const IMDS: &str = "AWS_EC2_METADATA_SERVICE_ENDPOINT";
const STATE: &str = "node/var/lib/node-authorizer";
const PKI: &str = "node/var/lib/kubelet/pki";
const KUBECONFIG: &str = "node/var/lib/kubelet/kubeconfig";

fn state(world: &World, name: &str) -> String {
    read(world.path(STATE).join(name))
}

fn boot(world: &World) -> (Instance, Imds) {
    let instance = world.launch(|it| it.secondary_addresses = vec!["127.0.0.1".into()]);
    let imds = Imds::start("127.0.0.1", &instance);
    (instance, imds)
}

#[test]
fn an_instance_that_boots_from_anothers_disk_joins_as_itself() {
    for is_from_earlier_release in [false, true] {
        let world = World::standalone();
        let server = world.start();
        let [(_, first), (clone, second)] = [(); 2].map(|()| boot(&world));
        let run = |url: &str, imds: &str| {
            node_join(&world, url, "node", "--authorizer aws --timeout 3s").env(IMDS, imds).run()
        };
        run(&server.url, &first.double.url).exits(0);
        if is_from_earlier_release {
            std::fs::remove_file(world.path(STATE).join("origin.json")).unwrap();
        }
        let secret = state(&world, "join-secret");

        // A reboot needs no server, and a metadata service that is down or talks nonsense changes nothing.
        let nonsense = Double::start("127.0.0.1", |_, _| (200, "<html>"));
        for imds in [&first.double.url, NOWHERE, &nonsense.url] {
            assert_has!(run("https://127.0.0.1:9", imds).exits(0), "already holds");
        }

        // The clone gives up the other's key even while it cannot join.
        run("https://127.0.0.1:9", &second.double.url).exits(4);
        assert_eq!(world.path(PKI).read_dir().unwrap().count(), 0);
        assert_has!(run(&server.url, &second.double.url).exits(0), format!("joined as {}", clone.dns_name));
        assert_ne!(state(&world, "join-secret"), secret);
        assert_has!(state(&world, "node.env"), clone.id);
    }
}

#[test]
fn a_vm_with_another_id_and_a_device_with_another_name_are_clones_too() {
    let mut world = World::standalone();
    let google = Google::serve(&mut world);
    let server = world.rule(0, json!({"sourceAddress": "any"})).start();
    for vm in [(); 2].map(|()| google.create(json!({}))) {
        let metadata = google.metadata_of("127.0.0.1", &vm);
        let run =
            || server.node_join("node", "--authorizer gce").env("GCE_METADATA_HOST", &metadata.url).run().exits(0);
        assert_has!(run(), format!("joined as {}", vm.name()));
        assert_has!(run(), "already holds");
    }

    let mut world = World::standalone();
    let ca = Pair::root(&world.path(""), spec("/CN=Devices", CA));
    let server = world.only("x509", json!({"caFile": ca.cert}), json!({})).start();
    for (subject, outcome) in [("/CN=a", "joined as a"), ("/O=Renamed/CN=a", "already holds"), ("/CN=b", "joined as b")]
    {
        let Pair { cert, key } = ca.issue(spec(subject, CLIENT));
        assert_has!(server.node_join("node", "--tls-cert").arg(cert).arg("--tls-key").arg(key).run().exits(0), outcome);
    }
}

#[test]
fn a_machine_that_may_only_have_been_renamed_loses_nothing() {
    let world = World::standalone();
    let server = world.start();
    let run = |url: &str, flags: &str| {
        node_join(&world, url, "node", "--authorizer alwaysallow --timeout 1s").words(flags).run().exits(0)
    };
    run(&server.url, "--node-name a");
    // An earlier release left no such file, and the next run makes it.
    std::fs::remove_file(world.path(STATE).join("origin.json")).unwrap();
    let secret = state(&world, "join-secret");
    for flags in ["--node-name a", "", "--node-name b --bind-secret"] {
        assert!(!run(&server.url, flags).contains("joined as"), "{flags}");
    }
    assert_has!(run("https://127.0.0.1:9", "--node-name b"), "a already holds");
    assert_eq!(state(&world, "join-secret"), secret);

    assert_has!(run(&server.url, "--node-name b"), "joined as b");
    assert_ne!(state(&world, "join-secret").trim(), secret.trim());
    assert_has!(run(&server.url, "--node-name a"), "joined as a");
    assert_eq!(state(&world, "join-secret").trim(), secret.trim());

    let Pair { cert, key } = &world.ca;
    let issue = format!(
        "issue --node cp --api-server https://a --root node --ca-cert {} --ca-key {}",
        cert.display(),
        key.display()
    );
    world.admin(&issue).ok();
    assert_has!(run("https://127.0.0.1:9", "--node-name cp"), "cp already holds");
}

#[test]
fn an_admins_own_api_server_and_serving_certificate_are_left_alone() {
    let world = World::standalone();
    let server = world.start();
    server.node_join("node", ANYONE).run().exits(0);
    let own = world.ca.issue(spec("/CN=own", CLIENT));
    std::os::unix::fs::symlink(&own.cert, world.path(PKI).join("kubelet.crt")).unwrap();
    write(world.path(KUBECONFIG), read(world.path(KUBECONFIG)).replace("api.test", "127.0.0.1:9"));
    assert_has!(server.node_join("node", ANYONE).run().exits(0), "already holds");
    server.node_join("node", "sync").run().exits(0);
    assert_has!(read(world.path(KUBECONFIG)), "127.0.0.1:9");
    assert_eq!(read(world.path(PKI).join("kubelet.crt")), own.pem());
}

#[test]
fn an_api_server_that_is_only_busy_is_not_given_up() {
    let mut world = World::standalone();
    let busy = Double::start_tls(&world.ca.issue(spec("/CN=api", "subjectAltName=IP:127.0.0.1")), |_, _| (429, ""));
    world.configure(json!({"cluster": {"apiServer": busy.url}})).start().node_join("node", ANYONE).run().exits(0);
    let server = world.configure(json!({"cluster": {"apiServer": "https://127.0.0.1:9"}})).start();
    assert_has!(server.node_join("node", "sync").run().exits(1), "the kubeconfig is kept");
}

#[test]
fn another_clusters_server_is_noticed_and_force_joins_it() {
    let [first, second] = [(); 2].map(|()| World::standalone());
    let root = first.path("node");
    let run = |world: &World, url: &str, flags: &str| {
        let mut join = command(NODE_JOIN);
        join.args(["--server", url, "--ca-file"])
            .arg(&world.ca.cert)
            .arg("--root")
            .arg(&root)
            .words(ANYONE)
            .words(flags)
            .run()
    };
    run(&first, &first.start().url, "").exits(0);
    assert_has!(run(&second, "https://127.0.0.1:9", "").exits(0), "already holds");
    let server = second.start();
    assert_has!(run(&second, &server.url, "").exits(2), "add --force");
    run(&second, &server.url, "--force").exits(0);
    assert_eq!(state(&first, "ca.crt"), second.ca.pem());
    assert_has!(run(&second, &server.url, "").exits(0), "already holds");
}

#[test]
fn each_file_that_goes_missing_is_put_back_with_or_without_the_server() {
    let mut world = World::standalone();
    let server = world.rule(1, json!({"servingCertificate": true, "kubelet": {"config": {"maxPods": 7}}})).start();
    server.node_join("node", ANYONE).run().exits(0);
    let world = server.world;
    let drop_in = format!("{STATE}/kubelet.conf.d/50-node-authorizer.conf");
    let files = [format!("{STATE}/node.env"), format!("{STATE}/ca.crt"), format!("{PKI}/kubelet.crt"), drop_in.clone()];
    for url in [server.url.as_str(), "https://127.0.0.1:9"] {
        for file in &files {
            let before = read(world.path(file));
            std::fs::remove_file(world.path(file)).unwrap();
            node_join(world, url, "node", ANYONE).words("--timeout 1s").run().exits(0);
            let after = read(world.path(file));
            assert!(after == before || (*file == drop_in && url != server.url), "{file}: {after}");
        }
    }
    assert_eq!(server.audit().iter().filter(|line| line["message"] == "join").count(), 1);

    std::fs::remove_file(world.path(PKI).join("kubelet-server-current.pem")).unwrap();
    assert_has!(server.node_join("node", ANYONE).run().exits(0), "joined as");
    write(world.path(KUBECONFIG), read(world.path(KUBECONFIG)).replace("LS0tLS1CRUdJTi", ""));
    assert_has!(server.node_join("node", ANYONE).run().exits(0), "joined as");
}

#[test]
fn the_kubeconfig_follows_the_servers_config() {
    let mut world = World::standalone();
    world.start().node_join("node", ANYONE).run().exits(0);
    let kubeadms = world.path("node/etc/kubernetes/pki/ca.crt");
    write(&kubeadms, world.ca.pem());
    write(world.path("node/var/lib/kubelet/kubeadm-flags.env"), "");
    let next = Pair::root(&world.path(""), spec("/CN=next", CA));
    write(world.path("both.crt"), world.ca.pem() + &next.pem());
    let server =
        world.configure(json!({"cluster": {"apiServer": "https://127.0.0.1:9", "caFile": "both.crt"}})).start();
    let world = server.world;
    let sync = || {
        server
            .node_join("node", "sync")
            .current_dir(world.path(""))
            .args(["--restart-command", "echo >>restarts"])
            .run()
    };
    assert_has!(sync().exits(0), "the kubeconfig has the server's");
    assert!(!sync().exits(0).contains("kubeconfig"));
    assert_has!(read(world.path(KUBECONFIG)), "https://127.0.0.1:9");
    assert_eq!([state(world, "ca.crt"), read(kubeadms)], [(); 2].map(|()| read(world.path("both.crt"))));
    assert_eq!(read(world.path("restarts")), "\n");
}

#[test]
fn the_run_after_one_that_was_killed_restarts_the_kubelet_and_removes_stray_keys() {
    let world = World::standalone();
    let server = world.start();
    let run = |flags: &str, restart: &str| {
        server
            .node_join("node", ANYONE)
            .words(flags)
            .current_dir(world.path(""))
            .args(["--restart-command", restart])
            .run()
    };
    run("", "true").exits(0);
    assert_eq!(run("--force", "kill -9 $PPID").code, None);
    let stray = world.path(PKI).join(".tmpAb12Cd");
    write(&stray, "a key");
    for _ in 0..2 {
        run("", "echo >>restarts").exits(0);
    }
    assert_eq!(read(world.path("restarts")), "\n");
    assert!(!stray.exists());

    // A command that always stops node-join is given up on.
    assert_eq!(["--force", "", ""].map(|flags| run(flags, "kill -9 $PPID").code), [None, None, Some(0)]);
}

#[test]
fn an_optional_renewal_that_the_server_cannot_use_does_not_fail_the_boot() {
    let world = World::standalone();
    world.start().node_join("node", ANYONE).run().exits(0);
    let old = world.ca.issue(Spec { valid: (-99 * DAY, DAY), ..spec("/O=system:nodes/CN=system:node:a", CLIENT) });
    write(world.path(PKI).join("kubelet-client-current.pem"), old.pem() + &read(&old.key));
    let identity = world.ca.issue(spec("/CN=server", "subjectAltName=IP:127.0.0.1"));
    for status in [400, 404] {
        let server =
            Double::start_tls(&identity, move |_, _| (status, json!({"status": status, "reason": "x"}).to_string()));
        assert_has!(node_join(&world, &server.url, "node", ANYONE).run().exits(0), "due for renewal, which failed");
    }
}

mod cluster {
    use super::*;

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn a_typo_in_the_api_servers_address_takes_no_node_from_one_that_works() {
        let mut world = World::in_shared_cluster();
        let flags = format!("--authorizer alwaysallow --node-name {}", unique("node"));
        world.start().node_join("node", &flags).run().exits(0);
        let before = read(world.path(KUBECONFIG));
        let server = world.configure(json!({"cluster": {"apiServer": "https://127.0.0.1:9"}})).start();
        assert_has!(server.node_join("node", "sync").run().exits(1), "the kubeconfig is kept");
        drop(server);
        assert_eq!(read(world.path(KUBECONFIG)), before);

        let other_name = world.cluster().url.replace("127.0.0.1", "[::ffff:127.0.0.1]");
        let server = world.configure(json!({"cluster": {"apiServer": other_name}})).start();
        assert_has!(server.node_join("node", "sync").run().exits(1), "is not for that name");
    }
}
