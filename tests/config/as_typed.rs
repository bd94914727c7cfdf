//! The config as people type it, in the forms that kubeadm and kubectl taught them.

use crate::support::process::Finished;
use crate::support::world::named;
use crate::support::*;

/// The world's config as block YAML, with these rules and any more top-level text.
fn yaml(world: &World, rest: &str) -> String {
    format!("{}rules:\n{rest}", serde_saphyr::to_string(&with(&world.config, json!({"rules": null}))).unwrap())
}

fn check(world: &World, config: &str) -> Finished {
    write(world.path("typed.yaml"), config);
    world.admin("config check --strict typed.yaml")
}

#[test]
fn takes_lists_with_commas_taints_as_text_and_blocks_that_are_empty() {
    let mut world = World::standalone();
    world.configure(json!({"cluster": {"serviceCidr": "10.96.0.0/12, fd00:10:96::/108"}}));
    let rules = "\
- name: a
  authorizer: alwaysallow
  sourceAddress: 10.0.0.0/8,127.0.0.0/8
  kubelet:
    config:
    labels:
      node-role.kubernetes.io/worker:
      size: 3
    taints: [dedicated=gpu:NoSchedule, 'spot:NoExecute', {key: a, value: , effect: NoSchedule}]
kubelet:
  labels: pool=web,zone=a
  taints:
limits:
lifecycle:
";
    let kubelet = world.start_from(&yaml(&world, rules)).join(&named("a")).send().ok()["kubelet"].take();
    assert_eq!(kubelet["config"]["clusterDNS"], json!(["10.96.0.10"]));
    assert_eq!(
        kubelet["labels"],
        json!({"node-role.kubernetes.io/worker": "", "size": "3", "pool": "web", "zone": "a"})
    );
    assert_eq!(
        kubelet["taints"],
        json!([
            {"key": "dedicated", "value": "gpu", "effect": "NoSchedule"},
            {"key": "spot", "effect": "NoExecute"},
            {"key": "a", "effect": "NoSchedule"},
        ])
    );
}

#[test]
fn a_space_that_is_none_is_named_and_a_last_separator_is_ignored() {
    let world = World::standalone();
    let rule = "- name: a\n  authorizer: aws\n  match: {account: '111122223333', vpc: vpc-0a}\n";
    for (from, to) in
        [("authorizer: ", "authorizer:\u{a0}"), ("  match", "\u{a0}\u{a0}match"), ("- name", "-\u{2009}name")]
    {
        assert_has!(
            check(&world, &yaml(&world, &rule.replace(from, to))).stdout,
            "which YAML does not take for a space"
        );
    }
    let values = "dns: {zone: a.test}\nconfig:\n  cluster: {name: a, apiServer: 'https://a'}\n  authorizers: {aws: {}}\n  rules:\n";
    let rule = rule.lines().map(|line| format!("  {line}\n")).collect::<String>();
    check(&world, &format!("{values}{rule}---\n")).ok();
}

#[test]
fn labels_that_could_be_misread_are_refused() {
    let world = World::standalone();
    for (labels, cause) in [(json!([{"name": "pool", "value": "web"}]), "write labels as"), (json!("a=b,a=c"), "twice")]
    {
        assert_has!(
            check(&world, &with(&world.config, json!({"kubelet": {"labels": labels}})).to_string()).stdout,
            cause
        );
    }
}

#[test]
fn any_number_of_rules_may_share_an_anchor() {
    let world = World::standalone();
    let first = "- {name: r, authorizer: aws, match: {account: &own '111122223333', vpc: vpc-0}}\n";
    let rest = (1..120).map(|n| format!("- {{name: r{n}, authorizer: aws, match: {{account: *own, vpc: vpc-{n}}}}}\n"));
    check(&world, &yaml(&world, &format!("{first}{}kubelet:\n", rest.collect::<String>()))).ok();
}

#[test]
fn strict_catches_a_value_that_could_never_match() {
    let world = World::standalone();
    let with_value = |value: &str| {
        let rule = format!("- name: a\n  authorizer: aws\n  match:\n    account: '111122223333'\n    {value}\n");
        check(&world, &yaml(&world, &rule))
    };
    for value in [
        "instanceProfile: nodes-*",
        "instanceProfile: \u{201c}nodes\u{201d}",
        "instanceProfile: nodes, workers",
        "instanceType: M7G.large",
        "autoScalingGroup: 'workers '",
        "tags: {pool: web\u{200b}}",
        "tags: {phone: +15550100}",
        "tags: {mask: [a, 0x1f]}",
    ] {
        let run = with_value(value);
        assert!(run.code == Some(1) && run.stdout.contains("could never match"), "{value}: {run:?}");
    }
    for value in ["instanceProfile: nodes.prod", "tags: {phone: '+15550100', size: 3, team: Platform Team}"] {
        with_value(value).ok();
    }
}

#[test]
fn a_signer_block_names_exactly_one() {
    let world = World::standalone();
    for signer in [json!({"local": null}), json!({"kubernetes": {}})] {
        assert_has!(check(&world, &with(&world.config, json!({"signer": signer})).to_string()).stdout, "give one of");
    }
}

#[test]
fn no_message_names_a_rust_type() {
    fn pointers(value: &Value, path: String, all: &mut Vec<String>) {
        match value {
            Value::Object(fields) => {
                fields.iter().for_each(|(key, inner)| pointers(inner, format!("{path}/{key}"), all))
            }
            Value::Array(items) => pointers(&items[0], format!("{path}/0"), all),
            _ => {}
        }
        all.push(path);
    }

    let mut world = World::standalone();
    let kubelet =
        json!({"labels": {"a": "b"}, "taints": [{"key": "a", "effect": "NoSchedule"}], "config": {"maxPods": 1}});
    world.rule(0, json!({"shadow": false, "credentials": "certificate", "joinWindow": "1h", "when": "true"}));
    world.configure(json!({"kubelet": kubelet, "limits": {"maxConnections": 1}, "webhook": {"allowFrom": "::1/128"}}));
    let mut all = Vec::new();
    pointers(&world.config, String::new(), &mut all);
    let mut messages = vec![check(&world, &yaml(&world, "- {name: a, name: b}")).stdout];
    for pointer in all {
        for wrong in [json!(null), json!(-1.5), json!("x"), json!([[]]), json!({"x": {}})] {
            let mut config = world.config.clone();
            *config.pointer_mut(&pointer).unwrap() = wrong;
            messages.push(check(&world, &config.to_string()).stdout);
        }
    }
    let words = [
        "Option<", "String", "struct ", "enum ", "u16", "u64", "i64", "unit ", "Policy", "Settings", "variant",
        " event",
    ];
    messages.retain(|message| words.iter().any(|word| message.contains(word)));
    assert_eq!(messages, [] as [&str; 0]);
}

#[test]
fn a_name_that_a_nodes_label_cannot_hold_is_refused_and_the_advice_works() {
    let mut world = World::standalone();
    let instance = world.launch(|it| it.dns_name = format!("ip-10-0-0-1.{}.example", "a".repeat(51)));
    let server = world.start();
    assert_has!(server.refuses(server.join_as(&instance), "403 name-not-allowed")["detail"], "`nodeName: instanceId`");
    drop(server);
    let server = world.rule(0, json!({"nodeName": "instanceId"})).start();
    assert_eq!(server.join_as(&instance).send().ok()["nodeName"], instance.id);
}
