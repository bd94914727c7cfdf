//! The chart as a GitOps tool uses it: rendered, applied, and compared with the cluster.

use super::chart::{CHART, template};
use crate::support::process::command;
use crate::support::*;

const WITH_TPM: &str = "--include-crds --set-json config.authorizers.tpm={}";

#[test]
#[ignore = "needs Helm: use tests/run"]
fn it_renders_the_same_each_time_with_no_secret_and_with_definitions_that_no_tool_prunes() {
    let rendered = template("bare-metal", WITH_TPM).ok();
    assert_eq!(rendered, template("bare-metal", WITH_TPM).ok());
    let objects: Vec<Value> = serde_saphyr::from_multiple(&rendered).unwrap();
    let of_kind = |kind: &'static str| objects.iter().filter(move |object| object["kind"] == kind);
    assert_eq!(Vec::from_iter(of_kind("Secret").map(|it| [&it["data"], &it["stringData"]])), [[&Value::Null; 2]]);
    let keeps = json!({
        "helm.sh/resource-policy": "keep", "argocd.argoproj.io/sync-options": "Prune=false,Delete=false",
        "kustomize.toolkit.fluxcd.io/prune": "disabled",
    });
    let kept = of_kind("CustomResourceDefinition").filter(|it| it["metadata"]["annotations"] == keeps);
    assert_eq!(kept.count(), std::fs::read_dir(format!("{CHART}/crds")).unwrap().count());
}

#[test]
#[ignore = "needs Helm: use tests/run"]
fn it_works_as_a_dependency() {
    let folder = tempfile::tempdir().unwrap();
    let dependency = json!({"name": "node-authorizer", "version": "*", "condition": "node-authorizer.enabled"});
    let parent = json!({"apiVersion": "v2", "name": "platform", "version": "1.0.0", "dependencies": [dependency]});
    write(folder.path().join("Chart.yaml"), parent.to_string());
    let own: Value = serde_saphyr::from_str(&read(format!("{CHART}/examples/aws.yaml"))).unwrap();
    let values = json!({"global": {"team": "a"}, "node-authorizer": with(&own, json!({"enabled": true}))});
    write(folder.path().join("values.yaml"), values.to_string());
    let script = format!("mkdir charts; cp -r {CHART} charts; helm template platform .");
    assert_has!(command("sh").current_dir(&folder).args(["-ec", &script]).run().ok(), "kind: DaemonSet");
}

mod cluster {
    use base64::prelude::{BASE64_STANDARD, Engine};

    use super::*;

    #[test]
    #[ignore = "needs Helm and a control plane: use tests/run"]
    fn nothing_that_the_server_writes_is_drift_and_pruning_keeps_the_ledger() {
        let mut world = World::in_own_cluster("127.0.0.1");
        world.configure(json!({"authorizers": {"tpm": {"challengeKeyFile": "challenge.key"}}}));
        let cluster = world.cluster();
        cluster.remove_manual_rbac();
        let rendered = template("bare-metal", WITH_TPM).ok();
        write(world.path("all.yaml"), &rendered);
        let kubectl = |line: &str| cluster.kubectl().current_dir(world.path("")).words(line).run();
        kubectl("apply --server-side --force-conflicts --field-manager gitops --filename all.yaml").ok();
        cluster.sign_in_as_server();

        // Two replicas start at once, and the test then mounts the Secret as a kubelet would.
        let config = world.config_file(&world.config.to_string());
        let flag = "--shared-key kube-system/node-authorizer-tpm=challenge.key";
        let [daemon, other] = [(); 2].map(|()| world.spawn(&config, flag));
        let key = || cluster.get("/api/v1/namespaces/kube-system/secrets/node-authorizer-tpm").unwrap()["data"].take();
        until("both to wait", || [&daemon, &other].iter().all(|it| it.log().contains("has not mounted it yet")));
        drop(other);
        let first = key();
        write(world.path("challenge.key"), BASE64_STANDARD.decode(text(&first["challenge.key"])).unwrap());
        let server = world.listening(daemon);
        server.shows("api_servers{layer=\"admission-webhooks\",state=\"enforced\"} 1");
        server.join(&world::named("a")).send().ok();
        world.nodes("revoke a --reason test").ok();

        kubectl("diff --server-side --field-manager gitops --filename all.yaml").ok();
        kubectl("apply --server-side --field-manager gitops --filename all.yaml").ok();
        assert_eq!(key(), first);
        assert_has!(kubectl("get validatingadmissionpolicy node-authorizer-revoked -o yaml").ok(), "system:node:");

        drop(server);
        let objects: Vec<Value> = serde_saphyr::from_multiple(&rendered).unwrap();
        let is_pruned =
            |it: &&Value| it.is_object() && it["metadata"]["annotations"]["helm.sh/resource-policy"] != "keep";
        write(world.path("pruned.json"), String::from_iter(objects.iter().filter(is_pruned).map(Value::to_string)));
        kubectl("delete --filename pruned.json").ok();
        assert!(cluster.record("a").unwrap()["spec"]["revoked"].is_object());
    }
}
