//! `init --provisioner kops` on AWS and GCE. The `kubelet` tier runs what it writes.

use super::*;

const KOPS: &str = "--provisioner kops --kops-state s3://state/ --force";
const GCE: &str = "--authorizer gce --match project=acme";

#[test]
fn on_aws_it_admits_the_role_that_kops_makes_and_starts_in_shadow_mode() {
    let world = World::standalone();
    let run = init(&world, &format!("{AWS} {KOPS}"));
    assert_has!(run.stderr, "nodeup.shadow");
    let addon = "s3://state/prod/addons/node-authorizer/addon.yaml";
    let steps = run.ok();
    assert_has!(steps, format!("aws s3 cp out/addon.yaml {addon}"));
    // The cluster was not read, so kubectl's may be another.
    assert!(!steps.contains("kubectl"));
    for (file, list) in [("kops-spec.yaml", "hooks"), ("kops-webhook.yaml", "fileAssets")] {
        assert_eq!(yaml(&world, file)["spec"][list][0]["roles"], json!(["ControlPlane", "APIServer"]));
    }
    assert_eq!(yaml(&world, "kops-spec.yaml")["spec"]["addons"], json!([{"manifest": addon}]));
    let config = yaml(&world, "values.yaml")["config"].take();
    assert_eq!(config["nodeup"], json!({"serverName": "kops-controller.internal.prod", "shadow": true}));
    let conditions = json!({"account": "011122223333", "role": "nodes.prod", "instanceProfile": "nodes.prod"});
    assert_eq!([&config["rules"][0]["match"], &config["rules"][0]["nodeName"]], [&conditions, &json!("instanceId")]);
    assert!(["main.tf", "user-data.yaml"].iter().all(|name| !world.path("out").join(name).exists()));
}

#[test]
fn it_names_what_it_cannot_work_out() {
    let world = World::standalone();
    for (flags, cause) in [
        (format!("{GCE} {KOPS}"), "give --match serviceAccount=EMAIL"),
        (format!("{AWS} {KOPS} --match instanceProfile=own"), "give --match role=NAME"),
        (format!("{AWS} {KOPS} --server-name join.test"), "nodeup always calls"),
        (format!("{} {KOPS}", AWS.replace("aws-sts", "aws")), "give --authorizer aws-sts"),
        (format!("{AWS} --provisioner kops --kops-state s3://a;b"), "not a bucket's URL"),
    ] {
        assert_has!(init(&world, &flags).exits(1), cause);
    }
    assert_has!(world.admin(&format!("init {AWS} --provisioner kops")).exits(1), "give --kops-state, --cluster-name");
}

mod chart {
    use super::*;

    #[test]
    #[ignore = "needs Helm: use tests/run"]
    fn the_pod_has_no_ca_key_and_no_right_to_make_tokens() {
        let world = World::standalone();
        for authorizer in [AWS, &format!("{GCE} --match serviceAccount={}", gce::ACCOUNT)] {
            init(&world, &format!("{authorizer} {KOPS}")).ok();
            let render = |flags: &str| shell(&world, &format!("helm template a out/chart -f out/values.yaml {flags}"));
            let manifests = render("--set config.nodeup.shadow=false").ok();
            command(NODE_AUTHORIZER).words("config check --strict -").feed(&manifests).ok();
            assert!(["ca.key", "signer:", "[secrets], verbs"].iter().all(|part| !manifests.contains(part)));
            assert_has!(manifests, "/etc/kubernetes/kops-controller/kops-controller.key");
            let checksum =
                |manifests: &str| manifests.lines().find(|line| line.contains("/checksum")).map(str::to_owned);
            assert_eq!(checksum(&manifests), checksum(&render("").ok()));
            assert_ne!(checksum(&manifests), checksum(&render("--set config.nodeup.listen=:10446").ok()));
        }
    }
}
