//! `init --provisioner none`, and `init` in a folder that it has written before.

use crate::support::*;

const CLUSTER: &str = "--cluster-name prod --api-server https://api.test --out prod";

fn names(world: &World) -> Vec<String> {
    let paths = crate::released::entries(&world.path("prod"));
    paths.iter().map(|path| path.file_name().unwrap().display().to_string()).collect()
}

#[test]
fn it_writes_one_rule_that_adopts_and_nothing_for_nodes() {
    for flags in [
        "--authorizer aws-sts --match account=011122223333",
        "--authorizer alwaysallow --serving-addresses 10.0.0.0/16",
    ] {
        let world = World::standalone();
        world.admin(&format!("init --provisioner none {CLUSTER} {flags}")).ok();
        assert_eq!(names(&world), ["chart", "values.yaml"]);
        let values: Value = serde_saphyr::from_str(&read(world.path("prod/values.yaml"))).unwrap();
        let rule = &values["config"]["rules"][0];
        assert_eq!(json!([values["ca"]["from"], rule["adopt"], rule["credentials"]]), json!(["none", true, []]));
        world.admin("config check --strict prod/values.yaml").ok();
    }
    let refused = World::standalone().admin(&format!("init --provisioner none {CLUSTER} --authorizer tpm"));
    assert_has!(refused.exits(1), "a Node does not show its tpm identity");
}

#[test]
fn a_rule_that_adopts_is_refused_where_it_could_not_work_or_would_admit_anyone() {
    let mut world = World::standalone();
    world.configure(json!({"standalone": null, "authorizers": {"approval": {}}}));
    for (rule, cause) in [
        (json!({"authorizer": "alwaysallow", "adopt": true}), "add `credentials: []`"),
        (json!({"authorizer": "alwaysallow", "credentials": []}), "for a rule with `adopt: true`"),
        (json!({"authorizer": "approval", "adopt": true, "credentials": []}), "does not show its approval identity"),
        (json!({"authorizer": "alwaysallow", "servingAddresses": "0.0.0.0/0"}), "the nodes' own ranges"),
        (
            json!({"authorizer": "aws", "match": {"account": aws::ACCOUNT}, "servingAddresses": "10.0.0.0/8"}),
            "the cloud gives",
        ),
        (
            json!({"authorizer": "alwaysallow", "kubelet": {"labels": {"node-role.kubernetes.io/master": ""}}}),
            "no rule may give it",
        ),
    ] {
        world.configure(json!({"rules": [with(&rule, json!({"name": "a"}))]}));
        assert_has!(world.admin("config check admin.yaml").stdout, cause);
    }
}

#[test]
fn an_upgrade_replaces_only_the_copies_and_force_keeps_the_users_files() {
    let world = World::standalone();
    let init = format!(
        "init --authorizer gce --match project=acme-prod --server-name join.prod.test {CLUSTER} --ca-file {}",
        world.ca.cert.display()
    );
    world.admin(&init).ok();
    let [copies, own] = [["chart/Chart.yaml", "modules/gce/main.tf"], ["values.yaml", "main.tf"]]
        .map(|names| names.map(|name| world.path(&format!("prod/{name}"))));
    let fresh = copies.each_ref().map(read);
    copies.iter().chain(&own).for_each(|path| write(path, read(path) + "# edited\n"));
    let edited = own.each_ref().map(read);

    assert_has!(world.admin(&init).exits(1), "--upgrade");
    assert_has!(world.admin("init --upgrade --out prod").ok(), "Replaced 2 files");
    assert_eq!((copies.map(read), own.each_ref().map(read)), (fresh, edited.clone()));
    assert_has!(read(world.path("prod/replaced/chart/Chart.yaml")), "# edited");
    write(world.path("prod/chart/Chart.yaml"), "version: 10.0.0");
    assert_has!(world.admin("init --upgrade --out prod").exits(1), "newer than this program");
    world.admin(&format!("{init} --force")).ok();
    assert_eq!(own.map(|path| read(path.with_added_extension("old"))), edited);
    assert_has!(world.admin("init --upgrade --out elsewhere").exits(1), "init did not write it");
}
