//! `vouchedBy`, against real API servers with the upstream resource definitions.

use crate::support::*;

#[test]
fn a_gate_that_could_never_pass_is_an_error_in_the_config() {
    let world = World::standalone();
    for (index, provisioner, cluster_api, cause) in [
        (0, json!("karpenter"), Value::Null, "needs a cluster"),
        (0, json!("clusterApi"), Value::Null, "needs `clusterApi.namespace`"),
        (0, json!("clusterApi"), json!({"namespace": "prod"}), "a standalone server needs it"),
        (0, json!("clusterApi"), json!({"namespace": "a/../b", "kubeconfig": "a"}), "not the name of a namespace"),
        (0, json!("cluster-api"), Value::Null, "one of karpenter, clusterApi"),
        (0, Value::Null, Value::Null, "error"),
        (1, json!("karpenter"), Value::Null, "no cloud gives the provider ID"),
    ] {
        let mut config = with(&world.config, json!({"clusterApi": cluster_api}));
        config["rules"][index]["vouchedBy"] = provisioner;
        write(world.path("file.yaml"), config.to_string());
        let run = world.admin("config check file.yaml");
        assert_has!(run.stdout, cause);
        run.exits(1);
    }
}

mod upstream_crds {
    mod cluster {
        use crate::support::aws::Instance;
        use crate::support::cluster::Cluster;
        use crate::support::provisioners::{cluster_api_object, define, node_claim};
        use crate::support::*;

        /// Waits until the instance is refused for this cause, and asserts that it is a retry which writes nothing.
        #[track_caller]
        fn comes_to_refuse(server: &Server, instance: &Instance, reason: &str, cause: &str) {
            until(cause, || server.audit_of(&server.join_as(instance).send())["cause"].to_string().contains(cause));
            server.refuses(server.join_as(instance), &format!("503 {reason}"));
        }

        fn admitted(server: &Server, instance: &Instance) -> Value {
            eventually("a join", || Some(server.join_as(instance).send()).filter(|reply| reply.status == 200)).ok()
        }

        #[test]
        #[ignore = "needs a control plane and PROVISIONER_CRDS: use tests/run"]
        fn karpenter_admits_only_a_machine_that_a_live_node_claim_names() {
            let mut world = World::in_own_cluster("127.0.0.1");
            world.rule(0, json!({"vouchedBy": "karpenter"}));
            let cluster = world.cluster();
            let server = world.start();
            let [launched, leaving, joined_otherwise, intruder] = [(); 4].map(|()| world.launch(|_| {}));
            comes_to_refuse(&server, &launched, "provisioner-unavailable", "the resource is not defined");
            server.shows("watch_broken{resource=\"nodeclaims\"} 1");
            until("status", || world.admin("status").ok().contains("cannot list or watch nodeclaims"));
            server.join(&world::named("under-another-rule")).send().ok();

            define(cluster, "karpenter.sh_nodeclaims");
            let claim = node_claim(cluster, "a", "general", json!({}));
            let deleted = node_claim(cluster, "b", "general", json!({"providerID": leaving.provider_id()}));
            cluster.delete(&deleted);
            node_claim(cluster, "c", "general", json!({"providerID": joined_otherwise.provider_id(), "nodeName": "c"}));
            comes_to_refuse(&server, &joined_otherwise, "not-vouched", "already has the Node c");
            comes_to_refuse(&server, &leaving, "not-vouched", "is being deleted");
            comes_to_refuse(&server, &launched, "not-vouched", "no object has the provider ID");

            cluster.patch(&format!("{claim}/status"), &json!({"status": {"providerID": launched.provider_id()}}));
            admitted(&server, &launched);
            comes_to_refuse(&server, &intruder, "not-vouched", "no object has the provider ID");
            assert_has!(
                world.admin(&format!("explain {} --config admin.yaml", launched.provider_id())).ok(),
                "seen NodeClaim a"
            );

            // A node that is on record joins again once it has a Node, and renews even after its claim has gone.
            cluster.patch(&format!("{claim}/status"), &json!({"status": {"nodeName": launched.dns_name}}));
            cluster.patch(&deleted, &json!({"metadata": {"finalizers": null}}));
            comes_to_refuse(&server, &leaving, "not-vouched", "no object has the provider ID");
            let pair = server.pair_for(&launched);
            cluster.delete(&claim);
            until("the deletion", || server.join_as(&launched).send().status == 503);
            cluster.rotate(&pair, &launched.dns_name).unwrap();
            assert_has!(world.admin("config diff admin.yaml").stdout, "All 2 nodes");
        }

        #[test]
        #[ignore = "needs a control plane and PROVISIONER_CRDS: use tests/run"]
        fn a_node_claims_labels_pick_the_rule_and_no_later_rule_admits_a_machine_without_one() {
            let mut world = World::in_own_cluster("127.0.0.1");
            let gpu = json!({
                "name": "gpu", "vouchedBy": "karpenter", "when": "provisioner.labels['karpenter.sh/nodepool'] == 'gpu'",
                "kubelet": {"labelsFrom": {"class": "provisioner.nodeClass"}},
            });
            let general = world.config["rules"][0].clone();
            world.configure(json!({"rules": [with(&general, gpu), general]}));
            define(world.cluster(), "karpenter.sh_nodeclaims");
            let [first, second] = [(); 2].map(|()| world.launch(|_| {}));
            node_claim(world.cluster(), "a", "gpu", json!({"providerID": first.provider_id()}));
            let server = world.start();
            assert_eq!(server.join_as(&first).send().ok()["kubelet"]["labels"], json!({"class": "default"}));
            server.refuses(server.join_as(&second), "503 not-vouched");
            node_claim(world.cluster(), "b", "general", json!({"providerID": second.provider_id()}));
            assert!(admitted(&server, &second)["kubelet"].is_null());
        }

        #[test]
        #[ignore = "needs a control plane and PROVISIONER_CRDS: use tests/run"]
        fn cluster_api_is_asked_in_a_management_cluster_with_only_the_manuals_rights() {
            let mut world = World::in_own_cluster("127.0.0.1");
            let management = Cluster::start("127.0.0.1");
            define(&management, "cluster.x-k8s.io_");
            management.name_in_kubeconfig("management");
            management.kubectl().words("create namespace prod").run().ok();
            let _tokens = management.start_controller_manager(
                "--controllers serviceaccount-token --service-account-private-key-file sa.key",
            );
            let recipe = block(include_str!("../../docs/tasks/provisioners.md"), "MANAGEMENT");
            let then = "kubectl --namespace kube-system get secret management-cluster -o go-template='{{.data.kubeconfig | base64decode}}'";
            let both =
                std::env::join_paths([world.cluster().admin_kubeconfig(), management.admin_kubeconfig()]).unwrap();
            let mut shell =
                world.cluster().shell_in(env!("CARGO_MANIFEST_DIR").as_ref(), &format!("{{\n{recipe}}} >&2; {then}"));
            write(
                world.path("management.conf"),
                shell.env("KUBECONFIG", both).env("MANAGEMENT", "management").run().ok(),
            );
            world.configure(json!({"clusterApi": {"namespace": "prod", "kubeconfig": "management.conf"}}));
            world.rule(0, json!({"vouchedBy": "clusterApi", "kubelet": {"labelsFrom": {"by": "provisioner.kind + '.' + provisioner.labels.pool"}}}));
            let server = world.start();

            let [single, pooled, leaving, elsewhere, anothers, with_node] = [(); 6].map(|()| world.launch(|_| {}));
            let machine = |namespace: &str, instance: &Instance, cluster: &str| {
                let changes = json!({"metadata": {"labels": {"pool": "a"}}, "spec": {"providerID": instance.provider_id(), "clusterName": cluster}});
                cluster_api_object(&management, "v1beta2", "Machine", namespace, changes)
            };
            machine("default", &elsewhere, "prod");
            machine("prod", &anothers, "staging");
            management.delete(&machine("prod", &leaving, "prod"));
            let path = machine("prod", &with_node, "prod");
            management.patch(&format!("{path}/status"), &json!({"status": {"nodeRef": {"name": "old"}}}));
            machine("prod", &single, "prod");
            let listed = json!({"providerIDList": [pooled.provider_id(), leaving.provider_id()], "template": {"metadata": {"labels": {"pool": "b"}}}});
            let pool = cluster_api_object(&management, "v1beta2", "MachinePool", "prod", json!({"spec": listed}));
            assert_eq!(admitted(&server, &single)["kubelet"]["labels"]["by"], "Machine.a");
            assert_eq!(admitted(&server, &pooled)["kubelet"]["labels"]["by"], "MachinePool.b");
            comes_to_refuse(&server, &leaving, "not-vouched", "is being deleted");
            comes_to_refuse(&server, &with_node, "not-vouched", "already has the Node old");
            for instance in [&elsewhere, &anothers] {
                server.refuses(server.join_as(instance), "503 not-vouched");
            }
            management.patch(&pool, &json!({"spec": {"providerIDList": [leaving.provider_id()]}}));
            comes_to_refuse(&server, &pooled, "not-vouched", "no object has the provider ID");

            // While the management cluster is down, joins wait, and renewals do not.
            let pair = server.pair_for(&single);
            management.stop_api_server();
            comes_to_refuse(&server, &single, "provisioner-unavailable", "cannot list or watch");
            world.cluster().rotate(&pair, &single.dns_name).unwrap();
            assert!(server.is_ready());
            management.start_api_server();
            admitted(&server, &single);
        }

        #[test]
        #[ignore = "needs Helm, a control plane and PROVISIONER_CRDS: use tests/run"]
        fn the_chart_grants_the_rights_only_when_a_rule_asks_and_an_older_cluster_api_works() {
            let mut world = World::in_own_cluster("127.0.0.1");
            world
                .configure(json!({"clusterApi": {"namespace": "default"}}))
                .rule(0, json!({"vouchedBy": "clusterApi"}));
            let cluster = world.cluster();
            cluster.remove_manual_rbac();
            define(cluster, "cluster.x-k8s.io_");
            define(cluster, "karpenter.sh_nodeclaims");
            let install = |flags: &str| {
                let helm = "helm upgrade --install node-authorizer charts/node-authorizer --namespace kube-system";
                cluster.shell(&format!("{helm} --values charts/node-authorizer/examples/aws.yaml {flags}")).ok();
                ["nodeclaims", "machines", "machinepools", "machines --namespace kube-system"].map(|what| {
                    let line =
                        format!("auth can-i watch {what} --as system:serviceaccount:kube-system:node-authorizer");
                    cluster.kubectl().words(&line).run().code == Some(0)
                })
            };
            let cluster_api = "--set config.rules[0].vouchedBy=clusterApi,config.clusterApi.namespace=default";
            assert_eq!(install("--set config.clusterApi.namespace=default"), [false; 4]);
            assert_eq!(install("--set config.rules[0].vouchedBy=karpenter"), [true, false, false, false]);
            assert_has!(
                world.admin("doctor --config admin.yaml").stdout,
                "may not list machines.cluster.x-k8s.io@default"
            );
            assert_eq!(install(&format!("{cluster_api},managementCluster.secretName=a")), [false; 4]);
            assert_has!(
                cluster.shell("kubectl get configmap node-authorizer -n kube-system -o yaml").ok(),
                "/management/kubeconfig"
            );
            assert_eq!(install(cluster_api), [false, true, true, false]);

            let only_v1beta1 = r#"[{"op": "remove", "path": "/spec/versions/1"}, {"op": "replace", "path": "/spec/versions/0/storage", "value": true}]"#;
            let folder = std::env::var("PROVISIONER_CRDS").unwrap();
            cluster
                .shell(&format!(
                    "kubectl delete crd machines.cluster.x-k8s.io
                     kubectl patch --local --filename '{folder}/cluster.x-k8s.io_machines.yaml' --type json --patch '{only_v1beta1}' -o json |
                       kubectl create --filename -
                     kubectl wait --for condition=established crd --all"
                ))
                .ok();
            let instance = world.launch(|_| {});
            cluster_api_object(
                cluster,
                "v1beta1",
                "Machine",
                "default",
                json!({"spec": {"providerID": instance.provider_id()}}),
            );
            cluster.sign_in_as_server();
            world.start().join_as(&instance).send().ok();
        }
    }
}
