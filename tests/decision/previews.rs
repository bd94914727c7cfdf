//! A preview says what the server really does.

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngAlgorithm, TestRng, TestRunner};

use crate::support::aws::{ACCOUNT, Instance};
use crate::support::*;

fn one_of(values: Value) -> impl Strategy<Value = Value> {
    prop::sample::select(values.as_array().unwrap().clone())
}

/// Up to one deny rule, and one or two rules that admit.
fn rules() -> impl Strategy<Value = Vec<Value>> {
    let conditions = || {
        one_of(json!([
            {}, {}, {"match": {"image": "ami-0a"}}, {"match": {"image": "ami-0b"}}, {"match": {"tags": {"pool": "a"}}},
            {"when": "machine.tags.pool == 'a'"}, {"when": "machine.image != 'ami-0b'"}, {"match": {"account": "999999999999"}},
        ]))
    };
    let limits = one_of(json!([
        {}, {}, {}, {"sourceAddress": "192.0.2.0/24"}, {"joinWindow": "5m"}, {"kubelet": {"labelsFrom": {"a": "machine.tags.pool"}}},
    ]));
    let base = || json!({"authorizer": "aws", "match": {"account": ACCOUNT}});
    let allow = (conditions(), limits).prop_map(move |(conditions, limits)| with(&with(&base(), conditions), limits));
    let deny = conditions()
        .prop_map(move |conditions| with(&with(&base(), conditions), json!({"name": "no", "action": "deny"})));
    (prop::option::of(deny), prop::collection::vec(allow, 1..=2)).prop_map(|(deny, allow)| {
        let allow = allow.iter().enumerate().map(|(at, rule)| with(rule, json!({"name": format!("rule-{at}")})));
        deny.into_iter().chain(allow).collect()
    })
}

fn machines(world: &World) -> [Instance; 4] {
    [("ami-0a", Some("a"), 1), ("ami-0a", None, 20), ("ami-0b", Some("b"), 1), ("ami-0b", Some("a"), 20)].map(
        |(image, pool, age)| {
            world.launch(|it| {
                (it.image, it.launched_at) = (image.into(), minutes_ago(age));
                it.tags.extend(pool.map(|pool| ("pool".into(), pool.into())));
            })
        },
    )
}

/// `allow` or the reason, for a join that the brake has had time to count.
fn answer(server: &Server, instance: &Instance) -> (String, Value) {
    let line = eventually("the brake's count", || {
        Some(server.audit_of(&server.join_as(instance).send()))
            .filter(|line| !line["detail"].to_string().contains("counting"))
    });
    (line["reason"].as_str().unwrap_or("allow").to_owned(), line)
}

/// Returns every answer that it saw.
fn compare(rules: &[Value]) -> Vec<String> {
    let mut world = World::standalone();
    let anyone = json!({"name": "rule-0", "authorizer": "aws", "match": {"account": ACCOUNT}, "joinWindow": "1h"});
    world.configure(json!({"rules": [anyone]}));
    let (nodes, newcomers) = (machines(&world), machines(&world));
    let server = world.start();
    at_once(nodes.each_ref().map(|node| server.join_as(node)), |call| call.send().ok());
    drop(server);

    // The shadow rules are copies of the real ones, so they must give the same answer.
    let shadows =
        rules.iter().map(|rule| with(rule, json!({"name": format!("{}-copy", text(&rule["name"])), "shadow": true})));
    world.configure(json!({"rules": shadows.chain(rules.iter().cloned()).collect::<Vec<_>>()}));
    let diff: Vec<Value> = serde_json::from_str(&world.admin("config diff admin.yaml -o json").stdout).unwrap();
    let server = world.start();
    let mut seen = Vec::new();
    for node in &nodes {
        let (real, _) = answer(&server, node);
        let item = diff.iter().find(|item| item["name"] == node.dns_name).unwrap_or(&Value::Null);
        let reason = item["why"].as_str().and_then(|why| why.split(':').next());
        match item["result"].as_str() {
            None | Some("changed") => assert_eq!(real, "allow", "{rules:?}"),
            // The brake excuses no check of the request.
            Some("held") => {
                assert!(["allow", "wrong-source-address", "policy-error"].contains(&&*real), "{real} {rules:?}")
            }
            _ => assert_eq!(Some(&*real), reason, "{rules:?}"),
        }
        seen.push(item["result"].as_str().unwrap_or_default().to_owned());
    }
    for newcomer in &newcomers {
        let explained = world.admin(&format!("explain {} --config admin.yaml -o json", newcomer.provider_id()));
        let (real, line) = answer(&server, newcomer);
        let shadow = text(&line["shadow"]).split([':', ' ']).next().unwrap();
        assert_eq!(shadow, real, "{rules:?}");
        // `explain` finds a machine through the accounts that the rules name.
        if let Ok(explained) = serde_json::from_str::<Value>(&explained.stdout) {
            let result = &explained["result"];
            assert_eq!(
                (result["reason"].as_str().unwrap_or("allow"), &result["rule"]),
                (&*real, &line["rule"]),
                "{rules:?}"
            );
            seen.push(real);
        }
    }
    seen
}

#[test]
fn explain_a_shadow_rule_and_config_diff_agree_with_the_server_under_random_rules() {
    let mut runner = TestRunner::new_with_rng(Default::default(), TestRng::from_seed(RngAlgorithm::ChaCha, &[7; 32]));
    let mut cases: Vec<_> = (0..15).map(|_| rules().new_tree(&mut runner).unwrap().current()).collect();
    // Random rules seldom refuse every node, which is what sets off the brake.
    cases.push(vec![json!({"name": "rule-0", "authorizer": "aws", "match": {"account": ACCOUNT, "image": "ami-0c"}})]);
    let seen =
        at_once(cases.chunks(4), |cases| cases.iter().flat_map(|rules| compare(rules)).collect::<Vec<_>>()).concat();
    for answer in
        ["allow", "denied-by-rule", "no-rule-matched", "policy-error", "join-window-closed", "refused", "held"]
    {
        assert!(seen.iter().any(|it| it == answer), "no case gave {answer}");
    }
}

mod cluster {
    use super::*;

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn an_adopted_node_differs_in_nothing_and_a_control_plane_node_is_refused_by_no_config() {
        let mut world = World::in_own_cluster("127.0.0.1");
        world.rule(0, json!({"credentials": "token", "sourceAddress": "192.0.2.0/24"}));
        let [worker, control_plane] = [(); 2].map(|()| world.launch(|_| {}));
        for instance in [&worker, &control_plane] {
            world.cluster().register(&instance.dns_name, &instance.provider_id());
        }
        world.cluster().label(&control_plane.dns_name, "node-role.kubernetes.io/control-plane", "");
        world.nodes("adopt --all --control-plane").ok();
        assert_has!(world.admin("config diff admin.yaml --strict --from admin.yaml").ok(), "nothing changes for them");
        world.rule(0, json!({"name": "renamed"}));
        assert_eq!(world.nodes("move --all --control-plane").ok().matches(" moved ").count(), 2);

        let allow = world.config["rules"][0].clone();
        let deny = json!({"name": "no", "authorizer": "aws", "action": "deny", "match": {"image": worker.image}});
        for rules in [json!([deny, allow]), json!([with(&allow, json!({"match": {"vpc": "vpc-0bad"}}))])] {
            let diff = world.configure(json!({"rules": rules})).admin("config diff admin.yaml").stdout;
            assert!(diff.contains(&worker.dns_name) && !diff.contains(&control_plane.dns_name), "{diff}");
            let _server = world.start();
            let renew = |name: &str| {
                let pair = world.ca.issue(pki::spec(&format!("/O=system:nodes/CN=system:node:{name}"), pki::CLIENT));
                world.cluster().rotate(&(pair.pem() + &read(&pair.key)), name).map(drop)
            };
            assert_eq!(
                [&worker.dns_name, &control_plane.dns_name].map(|it| renew(it)),
                [Err("NoLongerAdmitted".into()), Ok(())]
            );
        }
    }
}
