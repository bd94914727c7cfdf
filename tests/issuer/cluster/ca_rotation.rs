//! The steps of `docs/tasks/rotate-ca.md`, with a node whose image only ever has the old CA.

use crate::support::pki::{CA, Pair, spec};
use crate::support::world::node_join;
use crate::support::*;

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn joins_work_at_every_step() {
    let mut world = World::in_own_cluster("127.0.0.1");
    let old = world.ca.clone();
    let new = Pair::root(&world.path(""), spec("/CN=kubernetes", CA));
    write(world.path("bundle.crt"), old.pem() + &new.pem());
    world.configure(
        json!({"cluster": {"caFile": "bundle.crt"}, "tls": {"certFile": null, "keyFile": null, "names": "127.0.0.1"}}),
    );
    world.cluster().trust_clients_of(&(old.pem() + &new.pem()));
    let replica = |signer: &Pair, bundle: &std::path::Path| {
        let changes = json!({"cluster": {"caFile": bundle}, "signer": {"local": {"certFile": signer.cert, "keyFile": signer.key}}});
        world.start_from(&with(&world.config, changes).to_string())
    };
    let join = |name: &str, servers: &[&Server], signer: &Pair| {
        let _ = std::fs::remove_dir_all(world.path(name).join("var/lib/kubelet"));
        let others: String = servers[1..].iter().map(|server| format!(" --server {}", server.url)).collect();
        node_join(
            &world,
            &servers[0].url,
            name,
            &format!("--authorizer alwaysallow --node-name {name} --timeout 30s{others}"),
        )
        .run()
        .exits(0);
        let pair = read(world.path(name).join("var/lib/kubelet/pki/kubelet-client-current.pem"));
        assert!(pki::verifies(&pair, &signer.cert, "sslclient"));
        assert_eq!(world.cluster().whoami(&pair, "")["username"], format!("system:node:{name}"));
    };

    // Both CAs are in the bundle, and one replica has switched. A new node cannot verify that one, and uses the other.
    let on_old = replica(&old, &world.path("bundle.crt"));
    let on_new = replica(&new, &world.path("bundle.crt"));
    join("early", &[&on_new, &on_old], &old);
    assert_eq!(read(world.path("early/var/lib/node-authorizer/ca.crt")), old.pem() + &new.pem());
    // It has learnt the new CA from that reply.
    join("early", &[&on_new], &new);

    // With the new CA also signed by the old, even a new node on the old image can use a replica that has switched.
    let cross = Pair { cert: world.path("new-ca-by-old.crt"), key: new.key.clone() };
    let manual = include_str!("../../../docs/tasks/rotate-ca.md");
    let sign =
        manual.split("```").find(|block| block.contains("-out new-ca-by-old.crt")).unwrap().strip_prefix("sh").unwrap();
    for (name, path) in [("new-ca.crt", &new.cert), ("old-ca.crt", &old.cert), ("old-ca.key", &old.key)] {
        write(world.path(name), read(path));
    }
    process::command("sh").current_dir(world.path("")).feed(sign).ok();
    let crossed = replica(&cross, &world.path("bundle.crt"));
    until("curl to trust it by the old CA", || crossed.is_ready());
    join("late", &[&crossed], &old);

    // The old CA has left the bundle.
    let last = replica(&new, &new.cert);
    join("early", &[&last], &new);
    join("late", &[&last], &new);
}

#[test]
fn a_cluster_ca_that_is_not_the_servers_is_not_learnt() {
    let mut world = World::standalone();
    let cluster_ca = Pair::root(&world.path(""), spec("/CN=cluster", CA));
    world.configure(json!({"cluster": {"caFile": cluster_ca.cert}, "signer": {"local": {"certFile": cluster_ca.cert, "keyFile": cluster_ca.key}}}));
    let join = |server: &Server| server.node_join("node", "--authorizer alwaysallow --node-name a --timeout 1s").run();
    join(&world.start()).exits(0);
    std::fs::remove_dir_all(world.path("node/var/lib/kubelet")).unwrap();

    world.configure(json!({"tls": {"certFile": null, "keyFile": null, "names": "127.0.0.1"}}));
    assert_has!(join(&world.start_from(&world.config.to_string())).exits(4), "which is not trusted");
}

#[test]
fn a_learnt_ca_lapses_when_the_admin_changes_the_ca_file() {
    let world = World::standalone();
    let server = world.start();
    let other = Pair::root(&world.path(""), spec("/CN=other", CA));
    let join = || {
        let flags = format!(
            "--server {} --ca-file given.crt --root node --authorizer alwaysallow --node-name a --force --timeout 1s",
            server.url
        );
        process::command(process::NODE_JOIN).current_dir(world.path("")).words(&flags).run()
    };
    write(world.path("given.crt"), world.ca.pem());
    join().exits(0);
    write(world.path("given.crt"), other.pem());
    assert_has!(join().exits(4), "which is not trusted");
}
