//! The brake on any config that would refuse many running nodes. `policy/deny.rs` has the cases of deny rules alone.

use crate::support::aws::Instance;
use crate::support::*;

fn fleet(world: &World, count: usize) -> (Vec<Instance>, Vec<String>) {
    let server = world.start();
    let instances: Vec<_> = (0..count).map(|_| world.launch(|it| it.launched_at = minutes_ago(20))).collect();
    let pairs = at_once(&instances, |instance| server.pair_for(instance));
    (instances, pairs)
}

#[test]
fn a_typo_in_the_rule_that_admits_them_keeps_out_new_machines_and_no_running_node() {
    let mut world = World::standalone();
    let (instances, _) = fleet(&world, 5);
    let good = world.config.clone();
    for (typo, refusal) in [
        (json!({"match": {"tags": {"KubernetesCluster": "porg"}}}), "403 no-rule-matched"),
        (json!({"match": {"account": "999999999999"}}), "403 no-rule-matched"),
        (json!({"when": "machine.tags.KubernetesClustre == 'prod'"}), "503 policy-error"),
    ] {
        world.config = good.clone();
        let diff = world.rule(0, typo).admin("config diff admin.yaml");
        assert_eq!(diff.stdout.matches(" held ").count(), 5, "{diff:?}");
        assert_has!(diff.exits(1), "the config no longer admits 5 nodes, which is more than 3");
        let server = world.start();
        server.shows("nodes_reviewed{finding=\"held\"} 5");
        server.shows("nodes_reviewed{finding=\"refused\"} 0");
        server.join_as(&instances[0]).send().ok();
        server.refuses(server.join_with(&instances[0], json!({"joinSecret": OTHER_SECRET})), refusal);
        server.refuses(server.join_as(&world.launch(|_| {})), refusal);
        world.ec2.set(&instances[1].terminated());
        server.join_as(&instances[1]).send().problem("403 machine-gone");
        world.ec2.set(&instances[1]);
    }
}

#[test]
fn no_node_is_denied_on_a_count_that_the_cloud_kept_from_being_made() {
    let mut world = World::standalone();
    let _sts = world.identify_as(aws::ACCOUNT);
    let (instances, _) = fleet(&world, 5);
    let deny = json!({"name": "no", "authorizer": "aws", "action": "deny", "match": {"image": instances[0].image}});
    world.config["rules"].as_array_mut().unwrap().insert(0, deny);

    // The cloud lists only the node that asks.
    world.ec2.state().instances.truncate(1);
    let server = world.start();
    until("the absences", || world.nodes("export").ok().matches("absentSince").count() == 4);
    assert_has!(server.join_as(&instances[0]).send().problem("503 machine-not-ready")["detail"], "still counting");
    until("status", || world.admin("status --config admin.yaml").ok().contains("until the brake has counted 4 more"));
    drop(server);

    // It lists them all, but the others' facts are not whole.
    instances[1..].iter().for_each(|instance| world.ec2.set(&Instance { vpc: String::new(), ..instance.clone() }));
    let server = world.start();
    server.shows("reconcile_failures 4");
    assert_has!(server.join_as(&instances[0]).send().problem("503 machine-not-ready")["detail"], "still counting");
    drop(server);
    instances.iter().for_each(|instance| world.ec2.set(instance));

    world.ec2.state().failure = Some(ec2::error(403, "UnauthorizedOperation", ""));
    let server = world.start();
    server.shows("reconcile_failures 5");
    until("status", || world.admin("status --config admin.yaml").ok().contains("UnauthorizedOperation"));
    world.ec2.state().failure = None;
    until("the node to join again", || {
        let status = server.join_as(&instances[0]).send().status;
        assert_ne!(status, 403);
        status == 200
    });
    server.shows("nodes_reviewed{finding=\"held\"} 5");
    server.shows("reconcile_failures 0");
}

#[test]
fn a_wide_deny_rule_is_held_even_if_a_typo_rules_the_nodes_out_by_their_proofs() {
    let mut world = World::standalone();
    let (instances, _) = fleet(&world, 5);
    let deny = json!({"name": "no", "authorizer": "aws", "action": "deny", "match": {"image": instances[0].image}});
    world.rule(0, json!({"match": {"account": "999999999999"}})).config["rules"].as_array_mut().unwrap().push(deny);
    assert_has!(
        world.admin("config diff admin.yaml").stdout,
        "5 would renew only because of the brake, and 0 would change"
    );
    let server = world.start();
    server.shows("nodes_reviewed{finding=\"held\"} 10");
    server.join_as(&instances[0]).send().ok();
}

mod cluster {
    use super::*;

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn kubelets_renew_through_any_such_mistake_until_they_are_revoked() {
        let mut world = World::in_own_cluster("127.0.0.1");
        let (instances, pairs) = fleet(&world, 4);
        let good = world.config.clone();
        let aws_rule = |changes: Value| json!([with(&good["rules"][0], changes)]);
        for mistake in [
            json!({"rules": aws_rule(json!({"match": {"tags": {"KubernetesCluster": "porg"}}}))}),
            json!({"rules": aws_rule(json!({"name": "other", "match": {"vpc": "vpc-0bad"}}))}),
            json!({"cluster": {"reservedNames": "*.eu-west-1.compute.internal"}}),
            json!({"authorizers": {"aws": null}, "rules": [good["rules"][1]]}),
        ] {
            world.config = with(&good, mistake);
            let server = world.start();
            world.cluster().rotate(&pairs[0], &instances[0].dns_name).unwrap();
            server.shows("nodes_reviewed{finding=\"held\"} 4");
        }
        let server = world.start();
        until("doctor", || {
            let doctor = world.admin("doctor --config admin.yaml").stdout;
            doctor.contains("error    the rules and the nodes agree: Nodes that the config no longer admits")
        });
        world.nodes(&format!("revoke {}", instances[3].dns_name)).ok();
        server.shows("nodes_reviewed{finding=\"refused\"} 3");
        assert_eq!(world.cluster().rotate(&pairs[0], &instances[0].dns_name), Err("NoLongerAdmitted".into()));
    }
}
