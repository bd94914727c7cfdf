//! One replica takes over from another on its host.

use crate::support::process::{NODE_AUTHORIZER, command, free_port};
use crate::support::world::named;
use crate::support::*;

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_new_replica_listens_only_once_it_is_ready_and_also_follows_one_that_does_not_share_its_ports() {
    let mut world = World::in_own_cluster("127.0.0.1");
    let [listen, metrics] = [(); 2].map(|()| format!("127.0.0.1:{}", free_port()));
    world.configure(json!({"listen": listen, "metricsListen": metrics}));
    let cluster = world.cluster();
    let has_started =
        |file: &str| command(NODE_AUTHORIZER).arg("has-started").arg(world.path(file)).run().code == Some(0);
    let take_over =
        |file: &str| world.spawn(&world.config_file(&world.config.to_string()), &format!("--take-over {file}"));
    let first = world.start();
    let certificate = text(&first.join(&named("a")).send().ok()["clientCertificate"]).to_owned();
    world.nodes("revoke a").ok();

    let second = take_over("second");
    until("it to ask for the first to be stopped", || has_started("second"));
    assert!(first.denies("a", &certificate));
    drop(first);
    let mut second = world.listening(second);
    assert!(second.denies("a", &certificate));

    cluster.signal_etcd("STOP");
    write(world.path("third"), "from before a restart");
    let third = take_over("third");
    until("it to have built its config", || third.log().contains("INSECURE"));
    assert!(!has_started("third") && (0..10).all(|_| second.denies("a", &certificate)));
    cluster.signal_etcd("CONT");
    until("it to start", || has_started("third"));
    let third = world.listening(third);
    second.daemon.signal("TERM");
    while !second.daemon.has_exited() {
        assert!(third.denies("a", &certificate));
    }
    assert_has!(world.admin("status").ok(), " running ");
    until("its admission webhooks", || {
        world.admin("doctor --config admin.yaml").stdout.contains("ok       the admission webhooks")
    });
}
