//! `node-authorizer config`, and the manual's worked examples.

use crate::support::aws::ACCOUNT;
use crate::support::process::{Finished, command};
use crate::support::world::named;
use crate::support::*;

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/examples");
const EXAMPLE: &str = include_str!("../../docs/examples/config.yaml");

fn check(world: &World, text: &str) -> Finished {
    write(world.path("file.yaml"), text);
    world.admin("config check file.yaml")
}

#[test]
fn the_manuals_examples_pass_their_checks_and_cases() {
    let world = World::standalone();
    for file in ["config.yaml", "policy.yaml"] {
        assert_has!(world.admin(&format!("config check --strict {EXAMPLES}/{file}")).ok(), ": ok");
    }
    assert!(
        world.admin(&format!("config test {EXAMPLES}/policy.yaml {EXAMPLES}/policy-cases.yaml")).ok().lines().count()
            >= 7
    );
    let policy = read(format!("{EXAMPLES}/policy.yaml"));
    let (_, page) = include_str!("../../docs/tasks/change-rules.md").split_once("The examples from here on").unwrap();
    for block in page.split("```").filter_map(|block| block.strip_prefix("yaml\n")) {
        assert_has!(policy.clone() + &read(format!("{EXAMPLES}/policy-cases.yaml")), block);
    }

    write(world.path("changed.yaml"), policy.replace("startsWith('g')", "startsWith('p')"));
    let run = world.admin(&format!("config test changed.yaml {EXAMPLES}/policy-cases.yaml"));
    assert_has!(run.stdout, "FAIL  a GPU instance");
    run.exits(1);
}

#[test]
fn check_gives_line_column_and_a_suggestion() {
    let world = World::standalone();
    for (from, to, found) in [
        ("  caFile:", "  cafile:", "file.yaml:6:3: error: unknown field `cafile`"),
        ("  caFile:", "  cafile:", "did you mean \"caFile\"?"),
        (
            "    vpc: vpc-0abc",
            "    vcp: vpc-0abc",
            "file.yaml:19:5: error: rule \"workers\": match: unknown key \"vcp\"",
        ),
        ("    instanceProfile:", "    instanceprofil:", "did you mean \"instanceProfile\"?"),
        ("vpc-0abc", "subnet-0abc", "file.yaml:19:5: error: rule \"workers\": match: vpc:"),
        (
            "  local: {certFile: pki/ca.crt, keyFile: pki/ca.key}",
            "  kubernetes: {}",
            "file.yaml:8:7: error: tls: names",
        ),
        ("aws-certificates}", "a, accounts: {\"123\": {roleArn: nope}}}", "twelve digits"),
        ("rules:", "kubelet: {config: {failSwapOn: no}}\nrules:", "failSwapOn: \"no\" would be text"),
        (
            "rules:",
            "rules:\n- {name: a, authorizer: aws, match: {account: '111122223333', tags: {role: b}}, when: 'true'}\n- {name: b, authorizer: aws, match: {account: '111122223333'}, when: '1'}",
            "file.yaml:16:",
        ),
        ("tls: {", "tls: {certificateTtl: 5s, ", "certificateTtl: the least is 10s"),
        ("name: prod", "name: a b", "file.yaml:4:3: error: cluster.name"),
    ] {
        let run = check(&world, &EXAMPLE.replace(from, to));
        assert_has!(run.stdout, found);
        run.exits(1);
    }
}

#[test]
fn check_warns_of_rules_that_are_too_wide_or_never_reached() {
    let mut world = World::standalone();
    let narrow = json!({"name": "narrow", "authorizer": "aws", "match": {"account": ACCOUNT, "vpc": "vpc-0abc"}});
    let warnings = |world: &World| -> Vec<String> {
        let findings: Vec<Value> = serde_json::from_str(&world.admin("config check admin.yaml -o json").ok()).unwrap();
        findings.iter().map(|finding| text(&finding["message"]).to_owned()).collect()
    };
    let [wide, anyone] = [0, 1].map(|index| world.config["rules"][index].clone());
    let found = warnings(world.configure(json!({"rules": [wide, anyone, narrow]})));
    assert_eq!(found.len(), 3);
    for (warning, part) in found.iter().zip(["every machine of the account", "anyone who can reach", "never reached"]) {
        assert_has!(warning, part);
    }
    world.admin("config check admin.yaml --strict").exits(1);
    let rules = [
        narrow,
        with(&wide, json!({"match": {"vpc": ["vpc-0abc", "vpc-0def"]}})),
        with(&anyone, json!({"sourceAddress": "10.0.0.0/8"})),
    ];
    assert_eq!(warnings(world.configure(json!({"rules": rules}))), [""; 0]);
}

#[test]
fn finds_our_document_among_others_and_keeps_its_line_numbers() {
    let world = World::standalone();
    let others = "apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\n---\napiVersion: v1\nkind: Config\n--- # ours\n";
    let anchored = EXAMPLE.replace("caFile: pki", "caFile: &ca pki").replace("certFile: pki/ca.crt", "certFile: *ca");
    check(&world, &format!("\u{feff}{others}{anchored}...\n---\n").replace('\n', "\r\n")).ok();
    assert_has!(check(&world, &format!("{others}{}", EXAMPLE.replace("caFile", "cafile"))).stdout, "file.yaml:12:3");
    assert_has!(check(&world, others).stdout, "no document of the kind Config");
    assert_has!(check(&world, &format!("{EXAMPLE}---\n{EXAMPLE}")).stdout, "more than one");
}

on_both_ledgers! {
    fn diff_lists_the_nodes_that_a_file_would_no_longer_admit(world) {
        let [stays, goes] = ["vpc-0abc", "vpc-0old"].map(|vpc| world.launch(|it| it.vpc = vpc.into()));
        let server = world.start();
        for instance in [&stays, &goes] {
            server.join_as(instance).send().ok();
        }
        drop(server);
        let run = world.rule(0, json!({"match": {"vpc": "vpc-0abc"}})).admin("config diff admin.yaml");
        let row = |name: &str| run.stdout.lines().find(|line| line.starts_with(&format!("{name} ")));
        assert!(row(&stays.dns_name).is_none() && row(&goes.dns_name).unwrap().contains("vpc is \"vpc-0old\""), "{run:?}");
        run.exits(1);
    }
}

#[test]
fn bash_completes_commands_and_the_names_on_record() {
    let world = World::standalone();
    let server = world.start();
    ["web-1", "web-2", "db-1"].iter().for_each(|name| _ = server.join(&named(name)).send().ok());
    let script = world.admin("completions bash").ok();
    let complete = |line: &str| {
        let ask = r#"COMP_WORDS=($0); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            $(complete -p node-authorizer | grep -o '_clap[a-z_]*') node-authorizer "${COMP_WORDS[-1]}"; echo "${COMPREPLY[@]}""#;
        let programs = std::path::Path::new(process::NODE_AUTHORIZER).parent().unwrap().display();
        let mut bash = command("bash");
        bash.env("PATH", format!("{programs}:/usr/bin:/bin")).current_dir(world.path(""));
        bash.args(["-c", &format!("{script}\n{ask}"), &format!("node-authorizer {line}")]).run().ok()
    };
    assert_eq!(complete("nodes reti"), "retire\n");
    assert_eq!(complete("nodes --config admin.yaml revoke we"), "web-1 web-2\n");
    assert_eq!(complete("why --config admin.yaml d"), "db-1\n");
}

mod moto {
    use super::*;

    /// moto's Python has the jsonschema package.
    #[test]
    #[ignore = "needs moto: use tests/run"]
    fn the_schema_takes_good_files_and_refuses_a_typo() {
        let world = World::standalone();
        write(world.path("schema.json"), world.admin("config schema").ok());
        let validate = |text: &str| {
            write(world.path("file.json"), serde_saphyr::from_str::<Value>(text).unwrap().to_string());
            command("jsonschema").current_dir(world.path("")).words("--instance file.json schema.json").run()
        };
        for good in [EXAMPLE, &read(format!("{EXAMPLES}/policy.yaml")), &world.config.to_string()] {
            validate(good).ok();
        }
        assert_has!(validate(&EXAMPLE.replace("caFile", "cafile")).exits(1), "cafile");
    }
}
