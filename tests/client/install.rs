//! `node-join install`, `uninstall` and `finish`, and the kubelet's flags. The `guest` tier runs them under systemd.

use std::os::unix::fs::PermissionsExt;

use crate::support::process::{Daemon, Finished, NODE_JOIN, command};
use crate::support::world::node_join;
use crate::support::*;

const URL: &str = "https://join.test:10443";
const UNITS: &str = "node/etc/systemd/system";
const STATE: &str = "node/var/lib/node-authorizer";
const DROP_IN: &str = "node/etc/systemd/system/kubelet.service.d/20-node-join.conf";
const KUBELET_CONFIG: &str = "node/etc/systemd/system/kubelet.service.d/kubelet.yaml";

fn install(world: &World, flags: &str) -> Finished {
    node_join(world, URL, "node", &format!("install {flags}")).run()
}

/// Every file and link, with the time of its last change.
fn files(world: &World) -> String {
    let script = "[ ! -d node ] || find node ! -type d \\( -type l -printf '%p\\n' -o -printf '%p %T@\\n' \\) | sort";
    command("sh").current_dir(world.path("")).args(["-c", script]).run().ok()
}

fn saved_flags(world: &World) -> String {
    read(world.path("node/etc/node-authorizer/node-join.env"))
}

#[test]
fn installs_the_shipped_units_can_be_repeated_and_is_undone() {
    let world = World::standalone();
    assert_has!(install(&world, "--timeout 1m").exits(0), "at the next boot");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/systemd");
    command("diff").args(["--recursive", "--exclude", "*.wants", source]).arg(world.path(UNITS)).run().ok();
    for link in ["multi-user.target.wants/node-join.service", "timers.target.wants/node-join-refresh.timer"] {
        let target = std::fs::read_link(world.path(UNITS).join(link)).unwrap();
        assert_eq!(target.to_str().unwrap(), format!("/etc/systemd/system/{}", link.split_once('/').unwrap().1));
    }
    let program = world.path("node/usr/local/bin/node-join");
    assert_eq!(program.metadata().unwrap().permissions().mode() & 0o777, 0o755);
    let flags = format!("--ca-file /etc/node-authorizer/installed-ca.crt --server {URL} --timeout 1m");
    assert_eq!(saved_flags(&world), format!("NODE_JOIN_FLAGS=\"{flags}\"\n"));
    assert_eq!(read(world.path("node/etc/node-authorizer/installed-ca.crt")), world.ca.pem());
    // An image must not hold a machine's secret.
    assert!(!world.path(STATE).join("join-secret").exists());

    let installed = files(&world);
    install(&world, "--timeout 1m").exits(0);
    assert_eq!(files(&world), installed);

    let uninstall = || command(NODE_JOIN).args(["uninstall", "--root"]).arg(world.path("node")).run().exits(0);
    assert_has!(uninstall(), "removed");
    assert_eq!(files(&world), "");
    assert_has!(uninstall(), "nothing is installed");
}

#[test]
fn fits_the_units_to_the_layout_and_to_where_the_programs_are() {
    let world = World::standalone();
    write(world.path("node/opt/bin/kubelet"), "");
    install(&world, "--layout kubeadm --bin-dir /opt/bin").exits(0);
    assert_has!(read(world.path(DROP_IN)), "ExecStart=/opt/bin/kubelet ");
    let kubeconfigs =
        "--kubeconfig=/etc/kubernetes/kubelet.conf --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf";
    assert_has!(read(world.path(DROP_IN)), kubeconfigs);
    assert_has!(read(world.path(UNITS).join("node-join-finish.service")), "ExecStart=/opt/bin/node-join finish");

    install(&world, "--layout kubeadm-join --bin-dir /opt/bin --kubeadm-arg --cri-socket=unix:///a").exits(0);
    assert!(!world.path(DROP_IN).exists());
    assert_has!(saved_flags(&world), "--layout kubeadm-join --kubeadm-arg --cri-socket=unix:///a --run-kubeadm\"");
    node_join(&world, URL, "node", "uninstall").run().exits(0);
    assert!(!world.path("node/opt/bin/node-join").exists());
}

#[test]
fn the_kubelets_config_gets_the_real_resolver_and_is_never_replaced() {
    let world = World::standalone();
    let config = world.path(UNITS).join("kubelet.service.d/kubelet.yaml");
    std::fs::create_dir_all(world.path("node/etc")).unwrap();
    std::os::unix::fs::symlink("../run/systemd/resolve/stub-resolv.conf", world.path("node/etc/resolv.conf")).unwrap();
    install(&world, "").exits(0);
    assert_eq!(
        serde_saphyr::from_str::<Value>(&read(&config)).unwrap()["resolvConf"],
        "/run/systemd/resolve/resolv.conf"
    );
    write(&config, "maxPods: 7\n");
    install(&world, "").exits(0);
    assert_eq!(read(&config), "maxPods: 7\n");
}

#[test]
fn pods_get_the_servers_behind_any_stub_resolver_or_the_cause_is_named() {
    let behind = "node/run/NetworkManager/no-stub-resolv.conf";
    for (servers, has_file, expected) in [
        ("nameserver 127.0.0.53\noptions edns0\n", false, Ok(json!("/run/systemd/resolve/resolv.conf"))),
        ("# nameserver 127.0.0.53\nnameserver\t10.0.0.2\n", true, Ok(Value::Null)),
        ("nameserver ::1\nnameserver 10.0.0.2\n", true, Ok(json!("/run/NetworkManager/no-stub-resolv.conf"))),
        ("nameserver 127.0.1.1\n", false, Err("names 127.0.1.1, which pods cannot reach")),
    ] {
        let world = World::standalone();
        write(world.path("node/etc/resolv.conf"), servers);
        write(world.path(behind), if has_file { "nameserver 10.0.0.2\n" } else { "" });
        let warnings = install(&world, "").exits(0);
        let config: Value = serde_saphyr::from_str(&read(world.path(KUBELET_CONFIG))).unwrap();
        match expected {
            Ok(path) => assert_eq!(config["resolvConf"], path, "{servers}"),
            Err(cause) => assert_has!(warnings, cause),
        }
    }
}

#[test]
fn the_kubelet_is_the_one_that_its_unit_names_and_calls_cri_o_if_the_image_has_that() {
    let world = World::standalone();
    ["node/usr/bin/crio", "node/usr/bin/kubelet", "node/home/k8s/kubelet"]
        .iter()
        .for_each(|it| write(world.path(it), ""));
    write(
        world.path("node/usr/lib/systemd/system/kubelet.service"),
        "[Service]\nExecStart=/home/k8s/kubelet \\\n  $FLAGS\n",
    );
    install(&world, "--cgroup-driver systemd").exits(0);
    assert_has!(read(world.path(DROP_IN)), "ExecStart=/home/k8s/kubelet ");
    assert_has!(read(world.path(KUBELET_CONFIG)), "containerRuntimeEndpoint: unix:///run/crio/crio.sock");
}

#[test]
fn no_link_in_an_image_leads_out_of_it() {
    let world = World::standalone();
    let outside = world.path("outside");
    std::fs::create_dir_all(&outside).unwrap();
    std::fs::create_dir_all(world.path("node/usr")).unwrap();
    std::fs::create_dir_all(world.path("node/var/lib")).unwrap();
    for (link, target) in
        [("usr/local", outside.clone()), ("etc", "../outside".into()), ("var/lib/node-authorizer", outside.clone())]
    {
        std::os::unix::fs::symlink(target, world.path("node").join(link)).unwrap();
    }
    install(&world, "").exits(0);
    world.start().node_join("node", "--authorizer alwaysallow --node-name a").run().exits(0);
    assert_eq!(outside.read_dir().unwrap().count(), 0);
    assert!(world.path(&format!("node{}/bin/node-join", outside.display())).exists());
    assert!(world.path("node/outside/systemd/system/node-join.service").exists());
}

#[test]
fn saves_paths_as_the_machine_will_see_them() {
    let world = World::standalone();
    let device = world.ca.issue(pki::spec("/CN=metal-1", pki::CLIENT));
    write(world.path("node/etc/our ca.crt"), world.ca.pem());
    write(world.path("node/srv/device.pem"), device.pem() + &read(&device.key));
    let mut install = command(NODE_JOIN);
    install.current_dir(world.path("")).args(["install", "--server", URL, "--ca-file", "node/etc/our ca.crt"]);
    install.words("--root node --tls-cert node/srv/device.pem --tls-key node/srv/device.pem").run().exits(0);
    assert_has!(
        saved_flags(&world),
        "--ca-file '/etc/our ca.crt' --tls-cert /srv/device.pem --tls-key /srv/device.pem"
    );

    // kubeadm removes what is in its folder, and an image has no machine's certificate yet.
    write(world.path("node/etc/kubernetes/pki/ca.crt"), world.ca.pem());
    let mut install = command(NODE_JOIN);
    install
        .current_dir(world.path(""))
        .words("install --root node --ca-file node/etc/kubernetes/pki/ca.crt --server")
        .arg(URL);
    assert_has!(install.words("--tls-cert node/a.crt --tls-key node/a.key").run().exits(0), "until it has node/a.crt");
    assert_has!(saved_flags(&world), "--ca-file /etc/node-authorizer/installed-ca.crt");
}

#[test]
fn refuses_what_would_fail_at_every_boot_and_writes_nothing() {
    let world = World::standalone();
    let device = world.ca.issue(pki::spec("/CN=metal-1", pki::CLIENT));
    let outside = format!("--tls-cert {} --tls-key {}", device.cert.display(), device.key.display());
    for (flags, cause) in [
        ("--force", "for one run"),
        ("--restart-command true", "for one run"),
        ("--authorizer x509", "give --tls-cert"),
        (&outside, "under --root"),
        ("--kubeadm-arg=--v=5", "for --layout kubeadm-join"),
        ("--layout kubeadm-join --kubeadm-arg=$(id)", "cannot be saved"),
        ("--layout kubeadm-join --kubeadm-arg=--control-plane", "workers only"),
        ("--layout kubeadm-join --kubeadm-arg=--discovery-token=a", "gives kubeadm that itself"),
        ("--bin-dir bin", "absolute path"),
        ("--kubelet-arg=--node-labels=a=$(id)", "no space, quote"),
        ("--kubelet-arg=--config-dir=/a", "sets the kubelet's --config-dir itself"),
        ("--cgroup-driver auto", "possible values"),
    ] {
        assert_has!(install(&world, flags).exits(2), cause);
    }
    let two_flags = node_join(&world, URL, "node", "install --kubelet-arg").arg("--v=2 --max-pods=7").run();
    assert_has!(two_flags.exits(2), "one flag at a time");
    write(&world.ca.cert, "");
    assert_has!(install(&world, "").exits(1), "no PEM certificate");
    assert_eq!(files(&world), "");
}

#[test]
fn leaves_a_kubelet_that_something_else_set_up_alone() {
    let world = World::standalone();
    write(world.path("node/var/lib/kubelet/kubeconfig"), "");
    assert_has!(install(&world, "").exits(2), "--keep-kubelet-unit");
    assert_has!(install(&world, "--layout kubeadm-join").exits(2), "give --layout plain");
    // As binding its join secret leaves it.
    write(world.path(STATE).join("node.env"), "");
    assert_has!(install(&world, "").exits(2), "--keep-kubelet-unit");
    assert_has!(install(&world, "--keep-kubelet-unit --cloud-provider external").exits(2), "no effect");
    install(&world, "--layout plain --keep-kubelet-unit").exits(0);
    install(&world, "--timeout 9m").exits(0);
    assert!(!world.path(DROP_IN).exists());

    write(world.path("node/var/lib/kubelet/kubeadm-flags.env"), "");
    assert_has!(install(&world, "").exits(2), "give --layout kubeadm-join");
    assert_has!(install(&world, "--layout kubeadm-join --kubelet-arg v=2").exits(0), "kubeadm-flags.env");
    assert!(!world.path(DROP_IN).exists());
}

#[test]
fn a_change_of_the_kubelets_flags_restarts_it_and_a_run_with_none_keeps_them() {
    let world = World::standalone();
    let server = world.start();
    let restarts = |flags: &str| {
        let mut join = server.node_join("node", &format!("--authorizer alwaysallow --node-name a {flags}"));
        join.arg("--restart-command").arg("echo restarted").run().ok() == "restarted\n"
    };
    let flags = "--cloud-provider external --kubelet-arg max-pods=7 --kubelet-arg --rotate-server-certificates";
    assert!(!restarts(flags));
    assert!(!restarts(flags));
    assert!(!restarts(""));
    let expected = "--cloud-provider=external --max-pods=7 --rotate-server-certificates=true";
    assert_eq!(read(world.path(STATE).join("kubelet.env")), format!("NODE_JOIN_KUBELET_ARGS=\"{expected}\"\n"));
    assert!(restarts("--cgroup-driver cgroupfs"));
    assert_has!(read(world.path(STATE).join("kubelet.conf.d/40-cgroup-driver.conf")), "\"cgroupDriver\": \"cgroupfs\"");
    assert!(restarts("--cloud-provider none"));
    assert!(!world.path(STATE).join("kubelet.env").exists());
}

#[test]
fn finish_asks_for_nothing_unless_a_token_is_waiting() {
    let world = World::standalone();
    let server = world.start();
    let finish = || server.node_join("node", "finish --authorizer alwaysallow --node-name a").run().exits(0);
    assert_has!(finish(), "no token is waiting");
    assert_eq!(server.audit().len(), 0);
    server.node_join("node", "--authorizer alwaysallow --node-name a").run().exits(0);
    assert_has!(finish(), "has its certificate");
}

mod kubelet {
    use super::*;

    #[test]
    #[ignore = "needs containerd: use tests/run"]
    fn a_new_node_gets_containerds_cgroup_driver_and_a_running_one_keeps_its_own() {
        let runc = "version = 2\n[plugins.\"io.containerd.grpc.v1.cri\".containerd.runtimes.runc.options]";
        let other = "[plugins.\"io.containerd.grpc.v1.cri\".containerd.runtimes.crun.options]\nSystemdCgroup = true";
        let as_default =
            format!("{other}\n[plugins.\"io.containerd.grpc.v1.cri\".containerd]\ndefault_runtime_name = \"crun\"");
        for (setting, driver) in [
            ("SystemdCgroup=true", "systemd"),
            ("systemdCgroup = true", "systemd"),
            ("# SystemdCgroup = true", "cgroupfs"),
            (other, "cgroupfs"),
            (&as_default, "systemd"),
        ] {
            let world = World::standalone();
            let drop_in = world.path(STATE).join("kubelet.conf.d/40-cgroup-driver.conf");
            write(world.path("node/etc/containerd/config.toml"), format!("{runc}\n{setting}\n"));
            install(&world, "").exits(0);
            assert_has!(read(&drop_in), format!("\"cgroupDriver\": \"{driver}\""));

            std::fs::remove_file(&drop_in).unwrap();
            write(world.path("node/var/lib/kubelet/kubeconfig"), "");
            install(&world, "--keep-kubelet-unit").exits(0);
            assert!(!drop_in.exists());
        }
    }

    #[test]
    #[ignore = "needs containerd: use tests/run"]
    fn dockers_own_containerd_is_not_taken_for_the_runtime() {
        let world = World::standalone();
        write(world.path("node/etc/containerd/config.toml"), "disabled_plugins = [\"cri\"]\n");
        assert_has!(install(&world, "").exits(0), "has the CRI plug-in among disabled_plugins");
        std::fs::remove_file(world.path(KUBELET_CONFIG)).unwrap();
        write(world.path("node/usr/local/bin/cri-dockerd"), "");
        assert_has!(install(&world, "").exits(0), "Docker can be asked only while it runs");
        assert_has!(read(world.path(KUBELET_CONFIG)), "containerRuntimeEndpoint: unix:///run/cri-dockerd.sock");
    }
}

mod cluster {
    use super::*;

    fn token_in(world: &World, kubeconfig: &str) -> String {
        let kubeconfig: Value = serde_saphyr::from_str(&read(world.path(kubeconfig))).unwrap();
        text(&kubeconfig["users"][0]["user"]["token"]).to_owned()
    }

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn finish_replaces_a_token_that_lapses_and_ends_once_the_kubelet_has_its_certificate() {
        const BOOTSTRAP: &str = "node/var/lib/kubelet/bootstrap-kubeconfig";
        let world = World::in_shared_cluster();
        let name = unique("node");
        let server = world.start();
        let flags = format!("--authorizer alwaysallow --node-name {name} --credential token");
        server.node_join("node", &flags).run().exits(0);
        let first = token_in(&world, BOOTSTRAP);
        let due: Timestamp = read(world.path(STATE).join("token-due")).trim().parse().unwrap();
        let expiry = world.cluster().record(&name).unwrap()["spec"]["token"]["expiresAt"].take();
        assert_eq!(due, text(&expiry).parse::<Timestamp>().unwrap());

        let mut finish = server.node_join("node", &format!("finish {flags} --restart-command"));
        let mut finish = Daemon::start(finish.arg("echo restarted"), &world.path(""));
        // The second is what a clock that has been set back would see.
        for (count, due) in [(1, minutes_ago(1)), (2, minutes_ago(-60))] {
            write(world.path("due"), due.to_string());
            std::fs::rename(world.path("due"), world.path(STATE).join("token-due")).unwrap();
            until("a restart", || finish.log().matches("restarted").count() == count);
        }
        let token = token_in(&world, BOOTSTRAP);
        assert_ne!(token, first);

        let csr = pki::node_csr(&name);
        let certificate = world.cluster().use_token(&token, &csr.pem).unwrap();
        write(world.path("node/var/lib/kubelet/pki/kubelet-client-current.pem"), certificate + &csr.key);
        std::fs::copy(world.path(BOOTSTRAP), world.path("node/var/lib/kubelet/kubeconfig")).unwrap();
        assert_eq!(finish.wait().code(), Some(0));
        assert_eq!(server.audit().iter().filter(|line| line["message"] == "join").count(), 3);
    }

    #[test]
    #[ignore = "needs a control plane and kubeadm: use tests/run"]
    fn kubeadm_gets_the_users_flags_at_every_run_and_its_failure_is_reported() {
        let world = World::in_shared_cluster();
        let name = unique("node");
        let server = world.start();
        let flags = format!(
            "--authorizer alwaysallow --node-name {name} --layout kubeadm-join --cloud-provider external --kubelet-arg v=2"
        );
        let config = world.path(STATE).join("kubeadm-join.yaml");
        for _ in 0..2 {
            server.node_join("node", &flags).run().exits(0);
            let join: Value = serde_saphyr::from_str(&read(&config)).unwrap();
            let expected = json!([
                {"name": "config-dir", "value": "/var/lib/node-authorizer/kubelet.conf.d"},
                {"name": "cloud-provider", "value": "external"},
                {"name": "v", "value": "2"},
            ]);
            assert_eq!(join["nodeRegistration"]["kubeletExtraArgs"], expected);
        }
        write(&config, read(&config).replace("/var/lib/node-authorizer", world.path(STATE).to_str().unwrap()));
        command("kubeadm").words("config validate --config").arg(&config).run().ok();

        // The unknown flag stops kubeadm before it touches this machine. It would refuse an earlier attempt's bootstrap file.
        let left =
            ["node/etc/kubernetes/pki/ca.crt", "node/etc/kubernetes/bootstrap-kubelet.conf"].map(|it| world.path(it));
        let finish =
            || server.node_join("node", &format!("finish {flags} --run-kubeadm --kubeadm-arg --unheard-of")).run();
        left.iter().for_each(|path| write(path, world.ca.pem()));
        let error = finish().exits(1);
        assert_has!(error, "unknown flag: --unheard-of");
        assert_has!(error, "`kubeadm join` ended with exit status");
        assert_eq!(left.each_ref().map(|path| path.exists()), [true, false]);
        until("the report", || world.admin(&format!("why {name}")).ok().contains("unknown flag: --unheard-of"));
    }
}

mod mounts {
    use super::*;
    use crate::support::aws::Imds;
    use crate::support::sts::Sts;

    /// `node-join` with no `--authorizer`, on a machine whose firmware names this vendor.
    fn join_on(vendor: &str, server: &Server, imds: &Imds, root: &str) -> Finished {
        let script = "mount -t tmpfs tmpfs /sys/class; mkdir -p /sys/class/dmi/id; echo $0 >/sys/class/dmi/id/sys_vendor; exec \"$@\"";
        let join = server.node_join(root, "");
        let mut unshare = command("unshare");
        unshare.args(["--mount", "--map-root-user", "sh", "-ec", script, vendor, NODE_JOIN]).args(join.get_args());
        unshare.env("AWS_EC2_METADATA_SERVICE_ENDPOINT", &imds.double.url).run()
    }

    #[test]
    #[ignore = "needs a mount namespace: use tests/run"]
    fn a_kubelet_that_does_not_stay_up_is_reported_on_the_console_and_in_why() {
        super::super::machine::with_machine(7, |machine| {
            machine.install("").unwrap();
            let log = r#"E1215 01:35:15.919309 8470 run.go:72] "command failed" err="failed to run Kubelet: running with swap on is not supported""#;
            write(
                machine.path("run/bin/journalctl"),
                format!("#!/bin/sh\necho '{log}'\necho 'kubelet.service: Failed'\n"),
            );
            command("chmod").arg("+x").arg(machine.path("run/bin/journalctl")).run().ok();
            for (unit, cause) in [
                (
                    "SubState=auto-restart\nExecMainStatus=1\n",
                    "failed to run Kubelet: running with swap on is not supported",
                ),
                ("SubState=auto-restart\nExecMainStatus=203\n", "systemd cannot run the program"),
                ("LoadState=not-found\nSubState=dead\n", "this machine has no kubelet.service"),
            ] {
                write(machine.path("run/kubelet-unit"), unit);
                let expected = format!("the kubelet does not run: {cause}");
                assert_has!(machine.node_join("finish").unwrap().exits(1), expected);
                let why =
                    machine.server.world.admin(&format!("why {} --config admin.yaml", machine.name.borrow())).ok();
                assert_has!(why.lines().next().unwrap(), expected);
            }
            let forged = json!({"nodeName": *machine.name.borrow(), "joinSecret": OTHER_SECRET, "cause": "forged"});
            machine.server.call("/v1/kubelet-failure").json(&forged).send().problem("403 untrusted-client");
            machine.server.shows("kubelet_failures_total 3");
        });
    }

    #[test]
    #[ignore = "needs a mount namespace: use tests/run"]
    fn auto_takes_what_the_server_offers_for_the_platform() {
        let mut world = World::standalone();
        let sts = Sts::serve(&mut world);
        world.rule(0, json!({"authorizer": "aws"}));
        for (changes, expected) in [(json!({}), "aws"), (json!({"aws": null}), "aws-sts")] {
            let server = world.configure(json!({"authorizers": changes})).start();
            let instance = server.world.launch(|it| it.secondary_addresses = vec!["127.0.0.1".into()]);
            let imds = Imds::start("127.0.0.1", &instance);
            imds.grant(None, &sts.session_of(&instance, "aws:ec2-instance"));
            join_on("Amazon EC2", &server, &imds, expected).exits(0);
            assert_eq!(server.audit()[0]["authorizer"], expected);
        }

        world.only("alwaysallow", json!({}), json!({})).configure(json!({"authorizers": {"aws-sts": null}}));
        let server = world.start();
        let imds = Imds::start("127.0.0.1", &world.launch(|_| {}));
        assert_has!(join_on("Amazon EC2", &server, &imds, "other").exits(2), "offers only alwaysallow");
        assert_has!(join_on("Acme", &server, &imds, "other").exits(2), "give --authorizer");
        assert_eq!(server.audit().len(), 0);
    }
}
