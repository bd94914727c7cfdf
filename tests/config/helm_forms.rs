//! The admin's commands, on the config as a Helm user has it: in values, in manifests, or live in the cluster.

use crate::support::process::{NODE_AUTHORIZER, command};
use crate::support::*;

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/charts/node-authorizer");
const AWS: &str = include_str!("../../charts/node-authorizer/examples/aws.yaml");

const CASES: &str = r#"
- name: a worker
  authorizer: aws-sts
  machine: {account: "111122223333", region: eu-west-1, vpc: vpc-0abc, instanceProfile: nodes.prod, privateDnsName: a, addresses: 10.0.0.5}
  expect: {outcome: allow, rule: workers}
- name: the server's own name, which the chart fills in
  authorizer: aws-sts
  machine: {account: "111122223333", region: eu-west-1, vpc: vpc-0abc, instanceProfile: nodes.prod, privateDnsName: node-authorizer-internal.prod.example, addresses: 10.0.0.5}
  expect: {reason: name-not-allowed}
"#;

/// The one finding of `config check`, and the line of the text that it points to.
fn finding(world: &World, contents: &str) -> (String, String) {
    write(world.path("checked.yaml"), contents);
    let run = world.admin("config check checked.yaml -o json");
    assert_eq!(run.code, Some(1), "{run:?}");
    let finding = serde_json::from_str::<Value>(&run.stdout).unwrap()[0].take();
    let line = finding["line"].as_u64().and_then(|line| contents.lines().nth(usize::try_from(line).unwrap() - 1));
    (text(&finding["message"]).to_owned(), line.unwrap_or_default().trim().to_owned())
}

#[test]
fn the_charts_schema_is_the_one_that_the_config_generates() {
    let generated = command(NODE_AUTHORIZER).words("config schema --chart").run().ok();
    let advice = "run `node-authorizer config schema --chart`, and save its output as the chart's values.schema.json";
    assert!(generated == read(format!("{CHART}/values.schema.json")), "{advice}");
}

#[test]
fn reads_a_values_file_however_it_was_saved() {
    let world = World::standalone();
    write(world.path("cases.yaml"), CASES);
    let as_json = serde_saphyr::from_str::<Value>(AWS).unwrap().to_string();
    for values in [AWS.to_owned(), format!("\u{feff}---\r\n{}", AWS.replace('\n', "\r\n")), as_json] {
        write(world.path("values.yaml"), &values);
        assert_eq!(world.admin("config check --strict values.yaml").ok(), "values.yaml: ok\n");
        world.admin("config test values.yaml cases.yaml").ok();
        assert_eq!(command(NODE_AUTHORIZER).words("config check -").feed(&values).ok(), "standard input: ok\n");
    }
    assert_has!(world.admin("server --config values.yaml").exits(1), "the chart's values or manifests");
}

#[test]
fn names_the_key_and_the_line_of_a_mistake_in_a_values_file() {
    let world = World::standalone();
    for (from, to, cause) in [
        ("instanceProfile: nodes.prod", "instanceProfil: nodes.prod", "did you mean \"instanceProfile\""),
        ("vpc: vpc-0abc", "vpc: 0abc", "could never match"),
        ("vpc: vpc-0abc", "vpc: a: b", "mapping values"),
        ("serviceCidr: 10.96.0.0/12", "serviceCidrs: 10.96.0.0/12", "did you mean \"serviceCidr\""),
        ("apiServer: https://api.internal.prod.example:6443", "apiServer: api", "is not a URL"),
        ("account: \"111122223333\"", "account: 011122223333", "put it in quotes"),
        ("dns: {zone: prod.example}", "dsn: {zone: prod.example}", "unknown key \"dsn\""),
        ("dns: {zone: prod.example}", "dns: {zoen: prod.example}", "did you mean \"zone\""),
    ] {
        let (message, line) = finding(&world, &AWS.replace(from, to));
        assert_has!(message, cause);
        assert_eq!(line, to, "{message}");
    }
    let second_rule = "  - {name: second, authorizer: aws, match: {account: \"111122223333\"}, tokenTtl: soon}";
    let two_rules = format!("{AWS}    tokenTtl: 5m\n{second_rule}\n");
    assert_eq!(finding(&world, &two_rules).1, second_rule.trim());
    assert_has!(finding(&world, &AWS.replace("dns: {zone: prod.example}", "")).0, "set dns.zone");
    assert_has!(finding(&world, "config: {}\n").0, "config.cluster is required");
    assert_has!(finding(&world, &format!("{AWS}files: {{../../a: b}}\n")).0, "is not a file's name");
}

mod chart {
    use super::*;

    fn template(world: &World, values: &Value) -> process::Finished {
        write(world.path("values.yaml"), values.to_string());
        command("helm").args(["template", "a", CHART, "--values"]).arg(world.path("values.yaml")).run()
    }

    #[test]
    #[ignore = "needs Helm: use tests/run"]
    fn reads_manifests_and_points_to_their_line() {
        let world = World::standalone();
        let manifests = template(&world, &serde_saphyr::from_str(AWS).unwrap()).ok();
        write(world.path("manifests.yaml"), &manifests);
        write(world.path("cases.yaml"), CASES);
        world.admin("config test manifests.yaml cases.yaml").ok();
        for (from, to) in [("vpc: vpc-0abc", "vpc: 0abc"), ("name: prod\n", "nam: prod\n")] {
            assert_eq!(finding(&world, &manifests.replace(from, to)).1, to.trim());
        }
    }

    /// The chart's defaults are written twice: in its template, and in the reader of values.
    #[test]
    #[ignore = "needs Helm: use tests/run"]
    fn values_give_the_same_result_as_the_manifests_that_helm_makes_of_them() {
        let world = World::standalone();
        let base: Value = serde_saphyr::from_str(AWS).unwrap();
        let machine = json!({"account": "111122223333", "region": "eu-west-1", "vpc": "vpc-0abc", "addresses": "10.0.0.5",
                             "instanceProfile": "nodes.prod", "privateDnsName": "node-authorizer-internal.prod.example"});
        write(world.path("facts.yaml"), json!({"authorizer": "aws-sts", "machine": machine}).to_string());
        let mut verdicts = Vec::new();
        for changes in [
            json!({}),
            json!({"config": {"tls": {"names": "other.example"}}}),
            json!({"config": {"authorizers": {"aws": {}}}, "monitoring": {"podMonitor": true}}),
            json!({"ca": {"from": "none"}, "tls": {"secretName": "a"}}),
            json!({"config": {"rules": base["config"]["rules"][0], "kubelet": {"labels": {"a": 1}}}}),
            json!({"ca": {"from": "none"}}),
            json!({"tls": {"secretName": "a"}, "config": {"tls": {"names": "a"}}}),
            json!({"config": {"standalone": {"ledgerFile": "a"}}}),
        ] {
            let rendered = template(&world, &with(&base, changes.clone()));
            let explain = |file: &str| world.admin(&format!("explain --facts facts.yaml -o json --config {file}"));
            let from_values = explain("values.yaml");
            assert_eq!(from_values.code, rendered.code, "{changes}: {from_values:?} {rendered:?}");
            if rendered.code == Some(0) {
                write(world.path("manifests.yaml"), rendered.stdout);
                assert_eq!(from_values.stdout, explain("manifests.yaml").ok(), "{changes}");
                verdicts.push(from_values.stdout.contains("name-not-allowed"));
            }
        }
        assert_eq!(verdicts, [true, false, true, false, true]);
    }

    mod cluster {
        use super::*;
        use crate::support::aws::{ACCOUNT, REGION, REGION_KEY};

        #[test]
        #[ignore = "needs Helm and a control plane: use tests/run"]
        fn with_no_file_the_commands_read_the_live_config_maps() {
            let world = World::in_own_cluster("127.0.0.1");
            let cluster = world.cluster();
            assert_has!(world.admin("config check").exits(1), "give --namespace");
            cluster.remove_manual_rbac();
            let rule =
                json!({"name": "workers", "authorizer": "aws", "match": {"account": ACCOUNT, "vpc": "vpc-0abc"}});
            let values = json!({
                "awsCertificates": {"rsa2048": {REGION: REGION_KEY.certificate}},
                "files": {"device-ca.crt": world.ca.pem()},
                "config": {"authorizers": {"aws": {}, "x509": {"caFile": "device-ca.crt"}}, "rules": [rule]},
            });
            write(world.path("values.yaml"), with(&serde_saphyr::from_str(AWS).unwrap(), values).to_string());
            let install = format!("helm install a {CHART} --namespace joins --create-namespace --values values.yaml");
            cluster.shell_in(&world.path(""), &install).run().ok();

            // A ConfigMap in another namespace is never taken for ours.
            world.admin("config check").exits(1);
            assert_eq!(world.admin("config check -n joins").ok(), "configmap joins/node-authorizer: ok\n");
            let instance = world.launch(|_| {});
            write(world.path("proof"), instance.proof());
            for source in ["-n joins", "--config values.yaml"] {
                assert_has!(
                    world.admin(&format!("explain --proof proof --authorizer aws {source}")).ok(),
                    "outcome: allow"
                );
            }
            cluster.register(&instance.dns_name, &instance.provider_id());
            world.admin("nodes adopt --all -n joins").ok();
            assert_has!(world.admin("config diff -n joins").ok(), "All 1 nodes");
            write(world.path("cases.yaml"), "- {name: a, authorizer: aws, machine: {}, expect: {outcome: deny}}");
            world.admin("config test cases.yaml -n joins").ok();
            let doctor = world.admin("doctor -n joins --service-account joins:node-authorizer").stdout;
            assert_has!(doctor, "ok       the server's RBAC");
            assert_has!(doctor, "warning  the CA and the clouds: not checked");
        }
    }
}
