//! The Terraform modules, and the `main.tf` that `init` writes, under OpenTofu.

use std::path::PathBuf;

use crate::support::process::command;
use crate::support::tofu::{MODULES, Tofu};
use crate::support::*;

const CLUSTER: &str = "--server-name join.prod.internal --cluster-name Prod_1 --api-server https://api.test";

/// A copy of a module, so that tofu leaves nothing in the repository.
fn module(world: &World, tofu: &Tofu, cloud: &str) -> PathBuf {
    command("cp").arg("-r").arg(format!("{MODULES}/{cloud}")).arg(world.path("")).run().ok();
    let folder = world.path(cloud);
    tofu.run(&folder, "fmt -check -recursive");
    tofu.run(&folder, "init");
    assert_has!(tofu.run(&folder, "validate"), "Success!");
    folder
}

fn init(world: &World, out: &str, flags: &str) -> PathBuf {
    world.admin(&format!("init {CLUSTER} --ca-file {} --out {out} {flags}", world.ca.cert.display())).ok();
    world.path(out)
}

/// Puts a module's rule in place of the one that `init` wrote.
#[track_caller]
fn assert_passes_strictly(world: &World, folder: &std::path::Path, rule: &Value) {
    let values: Value = serde_saphyr::from_str(&read(folder.join("values.yaml"))).unwrap();
    write(world.path("checked.yaml"), with(&values, json!({"config": {"rules": [rule]}})).to_string());
    world.admin("config check --strict checked.yaml").ok();
}

#[test]
#[ignore = "needs OpenTofu: use tests/run"]
fn the_aws_module_passes_its_own_tests() {
    let world = World::standalone();
    let tofu = Tofu::offline();
    assert_has!(tofu.run(&module(&world, &tofu, "aws"), "test"), " passed, 0 failed");
}

#[test]
#[ignore = "needs OpenTofu: use tests/run"]
fn the_gce_module_passes_its_own_tests_and_its_rule_passes_the_strict_check() {
    let world = World::standalone();
    let tofu = Tofu::offline();
    let report = tofu.run(&module(&world, &tofu, "gce"), "test -verbose -json");
    let rule = report
        .lines()
        .filter(|line| line.contains("admits_exactly_the_pool"))
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .find_map(|line| line.pointer("/test_plan/output_changes/rule/after").cloned());
    let folder = init(&world, "prod", "--authorizer gce --match project=acme");
    assert_passes_strictly(&world, &folder, &rule.unwrap());
}

#[test]
#[ignore = "needs OpenTofu: use tests/run"]
fn the_main_tf_of_init_is_valid_and_formatted_whatever_it_was_told() {
    let world = World::standalone();
    let tofu = Tofu::offline();
    let aws = "--authorizer aws-sts --match account=011122223333";
    let narrow = "--match region=eu-west-1 --match vpc=vpc-0abc --match subnet=subnet-0a --match subnet=subnet-0b
                  --match image=ami-0abc --match autoScalingGroup=web --match instanceType=m7g.large
                  --match tags.team=${a}%{b}\"\\ --match instanceProfile=arn:aws:iam::011122223333:instance-profile/a/b";
    let gce = "--authorizer gce --match project=example.com:acme --match zone=europe-west1-b --match labels.a=b
               --match network=default --match machineType=n2-standard-4 --match instanceGroup=web --node-image a/b";
    for (out, flags) in [
        ("narrow", format!("{aws} {narrow}")),
        ("karpenter", format!("{aws} --provisioner karpenter")),
        ("gce", gce.to_owned()),
    ] {
        let folder = init(&world, out, &flags);
        tofu.run(&folder, "fmt -check -diff");
        tofu.run(&folder, "init");
        tofu.run(&folder, "validate");
    }
    assert_has!(read(world.path("narrow/main.tf")), r#"{ "team" = "$${a}%%{b}\"\\" }"#);
    assert_has!(read(world.path("gce/main.tf")), "prod-1-nodes@acme.example.com.iam.gserviceaccount.com");
}

mod moto {
    use super::*;
    use crate::support::moto::{ACCOUNT, Moto};

    #[test]
    #[ignore = "needs OpenTofu and moto: use tests/run"]
    fn an_apply_leaves_an_empty_plan_and_a_rule_that_fits_the_values() {
        let world = World::standalone();
        let moto = Moto::start();
        let tofu = Tofu::against(&moto);
        let image = tofu.make_control_plane(&world.path("control-plane"));
        let folder =
            init(&world, "prod", &format!("--authorizer aws-sts --match account={ACCOUNT} --node-image {image}"));
        write(folder.join("terraform.tfvars"), r#"control_plane_addresses = ["10.0.1.10", "10.0.2.10"]"#);
        tofu.run(&folder, "init");
        tofu.run(&folder, "apply");
        tofu.run(&folder, "plan -detailed-exitcode");
        assert!(!read(folder.join("terraform.tfstate")).contains("control-plane-secret"));

        let workers = tofu.output(&world.path("control-plane"), "worker_security_group_id");
        assert_eq!(tofu.output(&folder, "worker_security_group_ids"), json!([workers]));
        assert_eq!(tofu.output(&folder, "cluster_tag"), "prod-x7");
        let rule = tofu.output(&folder, "rule");
        assert_passes_strictly(&world, &folder, &rule);
        let values: Value = serde_saphyr::from_str(&read(folder.join("values.yaml"))).unwrap();
        let conditions = values["config"]["rules"][0]["match"].as_object().unwrap();
        assert_eq!(conditions.keys().collect::<Vec<_>>(), ["account", "instanceProfile"]);
        for (key, value) in conditions {
            assert_eq!(&rule["match"][key], value);
        }

        // With credentials for another account than the rule's, nothing is made.
        write(folder.join("main.tf"), read(folder.join("main.tf")).replace(ACCOUNT, "111122223333"));
        assert_has!(tofu.command(&folder, "plan").run().exits(1), "not allowed");
    }
}
