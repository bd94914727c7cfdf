//! The runbook in `docs/tasks/recover.md`.

use crate::support::aws::{Imds, Instance};
use crate::support::*;

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn the_runbook_recovers_late_joiners_successors_and_revocations() {
    let mut world = World::in_own_cluster("127.0.0.1");
    world.configure(json!({"lifecycle": {"checkInterval": "200ms"}}));
    let server = world.start();
    let cluster = world.cluster();
    let [revoked, replaced, late] = [(); 3].map(|()| world.launch(|_| {}));
    let revoked_pair = server.pair_for(&revoked);
    let replaced_pair = server.pair_for(&replaced);
    cluster.snapshot_etcd();

    world.nodes(&format!("revoke {}", revoked.dns_name)).ok();
    world.ec2.set(&replaced.terminated());
    let successor = world.launch(|it| it.dns_name = replaced.dns_name.clone());
    let successors_pair = server.pair_for(&successor);
    let late_pair = server.pair_for(&late);
    write(world.path("export.json"), world.nodes("export").ok());
    let latest = world.launch(|it| it.address = "127.0.0.1".into());
    let imds = Imds::start("127.0.0.1", &latest);
    let node_join = |flags: &str| {
        server
            .node_join("latest", flags)
            .words("--authorizer aws")
            .env("AWS_EC2_METADATA_SERVICE_ENDPOINT", &imds.double.url)
            .run()
    };
    node_join("").exits(0);

    cluster.restore_etcd();
    cluster.controller_manager().signal("KILL");
    let _manager = cluster.start_controller_manager("");
    until("the server to be ready", || server.is_ready());
    for instance in [&late, &latest] {
        cluster.register(&instance.dns_name, &instance.provider_id());
        world.ec2.set(&Instance { launched_at: minutes_ago(600), ..instance.clone() });
    }
    let unrecorded =
        |count: usize| until("the metric", || server.metrics().contains(&format!("nodes_without_record {count}\n")));
    unrecorded(2);
    // Before the admin gets to it, the revoked machine makes use of the gap, and its record becomes the later one.
    let exported_by = Timestamp::now().as_second();
    until("a later second, since records have no finer times", || Timestamp::now().as_second() > exported_by);
    server.join_as(&revoked).send().ok();

    assert_has!(world.nodes("import export.json --dry-run").ok(), "would be created");
    assert_eq!(cluster.record(&late.dns_name), None);
    world.nodes("import export.json").ok();
    assert_eq!(world.nodes("import export.json").ok().matches("unchanged").count(), 3);
    unrecorded(1);
    assert!(server.denies(&revoked.dns_name, &revoked_pair) && server.denies(&replaced.dns_name, &replaced_pair));
    cluster.rotate(&successors_pair, &successor.dns_name).unwrap();
    cluster.rotate(&late_pair, &late.dns_name).unwrap();
    server.join_as(&late).send().ok();

    assert_has!(node_join("--bind-secret").exits(3), "not-adopted");
    world.nodes("adopt --all").ok();
    unrecorded(0);
    node_join("--bind-secret").exits(0);
    assert_has!(node_join("--force").exits(0), "joined as");
}
