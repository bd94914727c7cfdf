//! Policy: matching, the source address, the join window and reserved names.

use crate::support::aws::{ACCOUNT, Instance, REGION_KEY};
use crate::support::world::named;
use crate::support::*;

fn strict_world() -> World {
    let mut world = World::standalone();
    world.rule(
        0,
        json!({"match": {
            "region": "eu-west-1", "vpc": ["vpc-0other", "vpc-0abc"], "subnet": "subnet-0abc", "image": "ami-0abc",
            "instanceProfile": "nodes.prod", "autoScalingGroup": "workers", "tags": {"KubernetesCluster": "prod"},
        }}),
    );
    world
}

#[test]
fn denies_instance_that_differs_in_any_one_fact_and_tells_only_the_log_which() {
    let world = strict_world();
    write(world.path("aws/rsa2048/eu-west-2.pem"), &REGION_KEY.certificate);
    let server = world.start();
    type Change = fn(&mut Instance);
    let changes: [(&str, Change); 8] = [
        ("account", |it| it.account = "999999999999".into()),
        ("region", |it| it.region = "eu-west-2".into()),
        ("vpc", |it| it.vpc = "vpc-0bad".into()),
        ("subnet", |it| it.subnet = "subnet-0bad".into()),
        ("image", |it| it.image = "ami-0bad".into()),
        ("instanceProfile", |it| it.profile = format!("arn:aws:iam::{ACCOUNT}:instance-profile/nodes.prod/other")),
        ("autoScalingGroup", |it| drop(it.tags.insert("aws:autoscaling:groupName".into(), "other".into()))),
        ("tags.KubernetesCluster", |it| drop(it.tags.insert("KubernetesCluster".into(), "Prod".into()))),
    ];
    let mut details = std::collections::HashSet::new();
    for (key, change) in changes {
        let audit = server.refuses(server.join_as(&world.launch(change)), "403 no-rule-matched");
        assert_has!(audit["cause"], format!(": {key} is"));
        details.insert(audit["detail"].to_string());
    }
    assert_eq!(details.len(), 1, "the caller must not learn which fact differs");
    server.join_as(&world.launch(|_| {})).send().ok();
}

#[test]
fn matches_an_instance_profile_by_arn() {
    let mut world = World::standalone();
    world.rule(0, json!({"match": {"instanceProfile": Instance::new().profile}}));
    let server = world.start();
    server.join_as(&world.launch(|_| {})).send().ok();
    let other_path = world.launch(|it| it.profile = it.profile.replace("/teams/", "/other/"));
    server.refuses(server.join_as(&other_path), "403 no-rule-matched");
}

#[test]
fn waits_for_a_late_tag_or_profile_on_a_young_instance_only() {
    let world = strict_world();
    let server = world.start();
    let changes: [fn(&mut Instance); 2] = [|it| it.tags.clear(), |it| it.profile.clear()];
    for change in changes {
        let young = world.launch(change);
        server.refuses(server.join_as(&young), "503 machine-not-ready");
        let Instance { tags, profile, .. } = Instance::new();
        world.ec2.set(&Instance { tags, profile, ..young.clone() });
        server.join_as(&young).send().ok();

        let old = Instance { launched_at: minutes_ago(11), ..world.launch(change) };
        world.ec2.set(&old);
        server.refuses(server.join_as(&old), "403 no-rule-matched");
    }
}

#[test]
fn denies_young_instance_that_lacks_a_tag_and_is_wrong_in_another_way() {
    let world = strict_world();
    let server = world.start();
    let instance = world.launch(|it| (it.tags, it.vpc) = (Default::default(), "vpc-0bad".into()));
    server.refuses(server.join_as(&instance), "403 no-rule-matched");
}

#[test]
fn the_first_rule_that_matches_decides() {
    let mut world = World::standalone();
    let rule = |name: &str, vpc: Value, more: Value| {
        with(&json!({"name": name, "authorizer": "aws", "match": {"account": ACCOUNT, "vpc": vpc}}), more)
    };
    world.configure(json!({"rules": [
        rule("closed", json!("vpc-0closed"), json!({"sourceAddress": "192.0.2.0/24"})),
        rule("by-id", json!("vpc-0abc"), json!({"nodeName": "instanceId"})),
        rule("rest", json!(["vpc-0abc", "vpc-0closed", "vpc-0rest"]), json!({})),
    ]}));
    let server = world.start();
    let rule_of =
        |vpc: &str| server.audit_of(&server.join_as(&world.launch(|it| it.vpc = vpc.into())).send())["rule"].take();
    assert_eq!([rule_of("vpc-0abc"), rule_of("vpc-0rest")], ["by-id", "rest"]);
    server.refuses(server.join_as(&world.launch(|it| it.vpc = "vpc-0closed".into())), "403 wrong-source-address");
    server.refuses(server.join(&named("no-rule-for-alwaysallow")), "403 no-rule-matched");
}

#[test]
fn denies_proof_from_another_address_whatever_its_headers_say() {
    let world = World::standalone();
    let server = world.start();
    let instance = world.launch(|_| {});
    let call =
        server.join(&instance.request()).from("127.8.8.8").header(&format!("X-Forwarded-For: {}", instance.address));
    assert_has!(server.refuses(call, "403 wrong-source-address")["detail"], "127.8.8.8");
}

#[test]
fn compares_every_kind_of_address_as_an_address() {
    let mut world = World::standalone();
    world.configure(json!({"listen": "[::]:0"}));
    let server = world.start();
    // On this socket, IPv4 callers arrive IPv4-mapped.
    let instance =
        world.launch(|it| (it.secondary_addresses, it.public_address) = (vec!["127.8.0.1".into()], "127.8.0.2".into()));
    for source in [&instance.address, "127.8.0.1", "127.8.0.2"] {
        let reply = server.join(&instance.request()).from(source).send();
        assert_eq!((reply.status, text(&server.audit_of(&reply)["caller"])), (200, source));
    }

    let by_ipv6 = |instance: &Instance| {
        http::Call::get(&format!("https://[::1]:{}/v1/join", server.port), &world.ca.cert).json(&instance.request())
    };
    server.refuses(by_ipv6(&instance), "403 wrong-source-address");
    by_ipv6(&world.launch(|it| (it.address, it.ipv6_addresses) = (String::new(), vec!["0:0:0:0:0:0:0:0001".into()])))
        .send()
        .ok();
}

#[test]
fn a_balancer_needs_its_addresses_in_the_rule() {
    let mut world = World::standalone();
    world
        .rule(0, json!({"sourceAddress": ["127.7.0.0/24", "instance"]}))
        .rule(1, json!({"sourceAddress": "127.7.1.1"}));
    let server = world.start();
    let instance = world.launch(|_| {});
    server.refuses(server.join(&instance.request()).from("127.7.1.1"), "403 wrong-source-address");
    server.join(&instance.request()).from("127.7.0.9").send().ok();
    server.join_as(&instance).send().ok();
    server.refuses(server.join(&named("a")).from("127.7.1.2"), "403 wrong-source-address");
    server.join(&named("a")).from("127.7.1.1").send().ok();
}

#[test]
fn the_join_window_counts_from_the_latest_start_that_either_source_knows() {
    let world = World::standalone();
    let server = world.start();
    server.join_as(&world.launch(|it| it.launched_at = minutes_ago(58))).send().ok();
    server.join_as(&world.launch(|it| it.launched_at = minutes_ago(-30))).send().ok();

    let old = world.launch(|it| it.launched_at = minutes_ago(61));
    server.refuses(server.join_as(&old), "403 join-window-closed");
    server.join_as(&Instance { launched_at: minutes_ago(0), ..old }).send().ok();

    let restarted = world.launch(|_| {});
    server.join_as(&Instance { launched_at: minutes_ago(600), ..restarted }).send().ok();
}

#[test]
fn the_join_window_can_be_set_or_lifted() {
    let mut world = World::standalone();
    let instance = world.launch(|it| it.launched_at = minutes_ago(100_000));
    world.rule(0, json!({"joinWindow": "1h30m0s"}));
    let server = world.start();
    server.refuses(server.join_as(&instance), "403 join-window-closed");
    server.join_as(&world.launch(|it| it.launched_at = minutes_ago(80))).send().ok();
    drop(server);
    world.rule(0, json!({"joinWindow": "unlimited"})).start().join_as(&instance).send().ok();
}

#[test]
fn denies_a_token_from_a_standalone_server() {
    let world = World::standalone();
    let server = world.start();
    server.refuses(server.join(&with(&named("a"), json!({"credential": "token"}))), "403 credential-not-allowed");
}

#[test]
fn denies_the_control_planes_names() {
    let mut world = World::standalone();
    world.configure(json!({"cluster": {"reservedNames": "Extra.example", "serviceCidr": "10.96.0.0/12"}}));
    let server = world.start();
    for name in [
        "kubernetes",
        "kubernetes.default",
        "kubernetes.default.svc.cluster.local",
        "localhost",
        "api.test",
        "join.test",
        "under.join.test",
        "extra.example",
        "10.96.0.1",
    ] {
        server.refuses(server.join(&named(name)), "403 name-not-allowed");
    }
    server.refuses(server.join_as(&world.launch(|it| it.dns_name = "api.test".into())), "403 name-not-allowed");
}
