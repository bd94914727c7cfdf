//! A bad config stops the server with an error that names the cause, and writes nothing.

use crate::support::aws::ACCOUNT;
use crate::support::pki::{CA, Pair, spec};
use crate::support::process::{NODE_AUTHORIZER, command};
use crate::support::world::named;
use crate::support::*;

#[test]
fn names_the_setting_that_is_wrong() {
    let world = World::standalone();
    let other = Pair::root(&world.path(""), spec("/CN=other", CA));
    write(world.path("bad-aws/rsa2048/eu-west-1.pem"), other.pem());
    let rule = &world.config["rules"][0];
    for (change, cause) in [
        (json!({"listn": ":1"}), "unknown field `listn`"),
        (json!({"apiVersion": "v2"}), "nodeauthorizer.dev/v1"),
        (json!({"kind": "Pod"}), "Config"),
        (json!({"cluster": null}), "missing field `cluster`"),
        (json!({"cluster": {"name": "a:b"}}), "cluster.name"),
        (json!({"cluster": {"apiServer": "http://api.test"}}), "https://HOST"),
        (json!({"cluster": {"caFile": "absent.crt"}}), "absent.crt: No such file"),
        (json!({"cluster": {"caFile": world.ca.key}}), "no PEM certificate"),
        (json!({"cluster": {"serviceCidr": "10.96.0.0"}}), "invalid IP address syntax"),
        (json!({"cluster": {"reservedNames": "https://api"}}), "cluster.reservedNames"),
        (json!({"listen": "everywhere"}), "is not an address and port"),
        (json!({"listen": "192.0.2.1:1"}), "cannot listen on 192.0.2.1:1"),
        (json!({"limits": {"maxConnections": 0}}), "nonzero"),
        (json!({"tls": {"keyFile": other.key}}), "is not a usable key for"),
        (json!({"tls": {"clientCommonName": "node"}}), "needs tls.clientCaFile"),
        (json!({"signer": null}), "a standalone server needs one"),
        (json!({"kubernetes": {}}), "not both"),
        (json!({"standalone": null}), "outside a pod"),
        (json!({"standalone": null, "kubernetes": {"kubeconfig": "absent.conf"}}), "absent.conf"),
        (json!({"authorizers": {"aws": null, "alwaysallow": null}}), "none is on"),
        (json!({"authorizers": {"alwaysallow": null}}), "\"alwaysallow\" is not on"),
        (json!({"authorizers": {"aws": {"certificates": "absent"}}}), "trust aws"),
        (json!({"authorizers": {"aws": {"certificates": "bad-aws"}}}), "not an RSA-2048 certificate"),
        (json!({"tls": {"names": "join.test"}}), "or else names"),
        (json!({"signer": {"local": null}}), "give one of"),
        (json!({"signer": {"local": null, "kubernetes": {}}}), "needs a running cluster"),
        (json!({"authorizers": {"gce": {"jwksUrl": "http://192.0.2.1/"}}}), "jwksUrl: it must be https"),
        (
            json!({"authorizers": {"aws": {"accounts": {ACCOUNT: {"roleArn": "arn:aws:iam::999999999999:role/a"}}}}}),
            "a role in that account",
        ),
        (json!({"rules": []}), "there is none"),
        (json!({"rules": [rule, rule]}), "two are named"),
    ] {
        assert_has!(world.start_error(change.clone()), cause);
        // The rest depend on the machine on which the server runs.
        if !["absent", "outside a pod", "cannot listen", "trust aws"].iter().any(|part| cause.contains(part)) {
            let check = world.admin(&format!(
                "config check {}",
                world.config_file(&with(&world.config, change).to_string()).display()
            ));
            assert_has!(check.stdout, cause);
            check.exits(1);
        }
    }
}

#[test]
fn names_the_rule_and_the_part_of_it_that_is_wrong() {
    let world = World::standalone();
    let aws = &world.config["rules"][0];
    let anyone = &world.config["rules"][1];
    for (rule, change, cause) in [
        (aws, json!({"match": null}), "account is required"),
        (aws, json!({"match": {"account": "1234"}}), "account: \"1234\" could never match"),
        (aws, json!({"match": {"account": []}}), "account: the list is empty"),
        (aws, json!({"match": {"vpcs": "vpc-1"}}), "unknown key \"vpcs\""),
        (aws, json!({"match": {"vpc": "subnet-1"}}), "vpc: \"subnet-1\" could never match"),
        (aws, json!({"match": {"instanceProfile": "arn:aws:iam::1:role/nodes"}}), "could never match"),
        (aws, json!({"match": {"tags": "prod"}}), "tags: write it like"),
        (aws, json!({"match": {"tags": {"spot": true}}}), "put quotes around"),
        (aws, json!({"match": {"tags": {}}}), "tags: write it like"),
        (aws, json!({"match": {"role": "arn:aws:iam::1:role/nodes"}}), "without its path"),
        (aws, json!({"nodeName": "hostname"}), "privateDnsName or instanceId"),
        (aws, json!({"sourceAddress": "10.0.0.0/33"}), "sourceAddress"),
        (aws, json!({"sourceAddress": []}), "sourceAddress: the list is empty"),
        (aws, json!({"joinWindow": "forever"}), "joinWindow"),
        (aws, json!({"credentials": "token"}), "a standalone server has no tokens"),
        (aws, json!({"certificateTtl": "30d"}), "hours are the largest unit"),
        (aws, json!({"certificateTtl": "5s"}), "certificateTtl: the least is 1m"),
        (aws, json!({"tokenTtl": "25h"}), "tokenTtl"),
        (anyone, json!({"match": {"account": ACCOUNT}}), "unknown key \"account\""),
        (anyone, json!({"sourceAddress": "instance"}), "no cloud gives"),
        (anyone, json!({"joinWindow": "1h"}), "no cloud says"),
    ] {
        assert_has!(world.start_error(json!({"rules": [with(rule, change)]})), cause);
    }
}

/// The world's config as block YAML, with these rules and any more top-level text.
fn yaml(world: &World, rules: &str) -> String {
    format!("{}rules:\n{rules}", serde_saphyr::to_string(&with(&world.config, json!({"rules": null}))).unwrap())
}

#[test]
fn a_restriction_that_is_left_empty_or_given_twice_is_not_dropped() {
    let world = World::standalone();
    let rule = format!("- name: a\n  authorizer: aws\n  match:\n    account: '{ACCOUNT}'\n");
    for rest in
        ["    vpc:\n", "    tags:\n", "    tags: {a: }\n", "  sourceAddress:\n", "  credentials:\n", "  match: {}\n"]
    {
        assert_has!(world.start_error_from(&yaml(&world, &(rule.clone() + rest))), "line");
    }
    assert_has!(world.start_error_from(&yaml(&world, &rule).replace("tls:\n", "tls:\n  clientCaFile:\n")), "line");
}

#[test]
fn takes_a_file_as_people_write_and_save_it() {
    let world = World::standalone();
    let rules = format!(
        "- name: a  # comment\n  authorizer: aws\n  match: {{account: {ACCOUNT}, tags: {{spot: no, size: 3}}}}\n"
    );
    let server = world.start_from(&format!("\u{feff}---\n{}", yaml(&world, &rules)).replace('\n', "\r\n"));
    let instance = world.launch(|it| it.tags.extend([("spot".into(), "no".into()), ("size".into(), "3".into())]));
    server.join_as(&instance).send().ok();
}

#[test]
fn names_a_file_that_is_missing_or_empty() {
    assert_has!(command(NODE_AUTHORIZER).words("server --config /absent.yaml").run().exits(1), "/absent.yaml");
    assert_has!(World::standalone().start_error_from(""), ".yaml");
}

#[test]
fn warns_loudly_of_alwaysallow_and_only_then() {
    let mut world = World::standalone();
    assert_has!(world.start().daemon.log(), "INSECURE");
    let rule = world.config["rules"][0].clone();
    let server = world.configure(json!({"authorizers": {"alwaysallow": null}, "rules": rule})).start();
    assert!(!server.daemon.log().contains("INSECURE"));
    server.refuses(server.join(&named("a")), "400 malformed-request");
}

#[test]
fn does_not_quote_a_file_that_may_hold_a_secret() {
    let world = World::standalone();
    let key = read(&world.ca.key);
    assert!(!world.start_error_from(&key).contains(&key.lines().nth(1).unwrap()[..20]));
    let slipped = "users:\n- name: a\n  user:\n    token: SUPERSECRET\n   other: x\n";
    write(world.path("slipped.conf"), slipped);
    let as_kubeconfig = world.start_error(json!({"standalone": null, "kubernetes": {"kubeconfig": "slipped.conf"}}));
    assert_has!(as_kubeconfig, "not a valid kubeconfig");
    assert!(!(as_kubeconfig + &world.start_error_from(slipped)).contains("SUPERSECRET"));
}
