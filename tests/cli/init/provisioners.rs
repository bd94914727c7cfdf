//! The manifests for Cluster API and Karpenter: an API server takes them, and their commands join a real kubelet.

mod upstream_crds {
    mod cluster {
        use crate::cli::init::{AWS, init};
        use crate::support::*;

        #[test]
        #[ignore = "needs a control plane and PROVISIONER_CRDS: use tests/run"]
        fn an_api_server_takes_each_manifest_with_no_unknown_field() {
            let world = World::in_own_cluster("127.0.0.1");
            let crds = std::env::var("PROVISIONER_CRDS").expect("PROVISIONER_CRDS: use tests/run");
            let kubectl = |line: &str| world.cluster().shell_in(&world.path(""), &format!("kubectl {line}")).run();
            kubectl(&format!("apply --server-side --filename {crds}")).ok();
            kubectl("wait --for condition=established crd --all").ok();
            let narrow =
                "--match subnet=subnet-0abc --match zone=eu-west-1a --match instanceType=m7g.large --match tags.a=007 --match tags.karpenter.sh/nodepool=prod-workers
                          --node-image ami-0abc --cloud-provider external --kubelet-arg v=2";
            for (provisioner, file) in
                [("cluster-api", "kubeadm-config-template.yaml"), ("karpenter", "karpenter.yaml")]
            {
                let apply = format!("apply --validate=strict --dry-run=server --filename out/{file}");
                for flags in ["", narrow] {
                    init(&world, &format!("{AWS} --provisioner {provisioner} --force {flags}")).ok();
                    kubectl(&apply).ok();
                }
                let path = world.path("out").join(file);
                write(&path, read(&path).replace("\nspec:\n", "\nspec:\n  unheardOf: 1\n"));
                assert_has!(kubectl(&apply).exits(1), "unheardOf");
            }
        }
    }
}

mod kubelet {
    use crate::cli::init::script;
    use crate::support::aws::{ACCOUNT, Imds, Instance};
    use crate::support::control_plane::publish_kubeadms_config;
    use crate::support::node::Node;
    use crate::support::process::{Daemon, command};
    use crate::support::*;

    /// A machine with a real kubelet and no systemd, and a cluster whose server has the rule that `init` wrote.
    struct Scene {
        node: Node,
        world: World,
        instance: Instance,
        imds: Imds,
    }

    impl Scene {
        fn new(provisioner: &str) -> Self {
            let node = Node::boot();
            let mut world = World::in_own_cluster(&node.gateway);
            if provisioner == "cluster-api" {
                publish_kubeadms_config(&world);
            }
            let flags = format!("--authorizer aws --match account={ACCOUNT} --match instanceProfile=nodes.prod");
            world
                .admin(&format!("init {flags} --provisioner {provisioner} --server-name {} --out out", node.gateway))
                .ok();
            let values: Value = serde_saphyr::from_str(&read(world.path("out/values.yaml"))).unwrap();
            world.configure(json!({"listen": format!("{}:10443", node.gateway), "rules": values["config"]["rules"]}));
            let rights = "helm template a out/chart --namespace kube-system --values out/values.yaml --show-only templates/rbac.yaml \
                          | kubectl apply --filename -";
            world.cluster().shell_in(&world.path(""), rights).run().ok();
            node.command("mount").words("-t tmpfs tmpfs /usr/local/bin").run().ok();
            let instance = world.launch(|it| it.address = node.address.clone());
            Self { imds: Imds::start(&node.gateway, &instance), node, world, instance }
        }

        fn write_files(&self, files: &Value) {
            for file in files.as_array().unwrap() {
                write(self.node.path(text(&file["path"])), text(&file["content"]));
            }
        }

        fn shell(&self, script: &str) -> std::process::Command {
            let mut shell = self.node.command("sh");
            shell.env("AWS_EC2_METADATA_SERVICE_ENDPOINT", &self.imds.double.url).args(["-c", script]);
            shell
        }

        fn ready(&self) -> Value {
            let node = self.node.ready(&self.world, &self.instance.id);
            assert_eq!(node["spec"]["providerID"], self.instance.provider_id());
            node
        }
    }

    #[test]
    #[ignore = "needs root, a kubelet, containerd, kubeadm and Helm: use tests/run"]
    fn cluster_apis_commands_join_under_the_servers_name_with_no_token_in_the_template() {
        let scene = Scene::new("cluster-api");
        let _server = scene.world.start();
        let template: Value =
            serde_saphyr::from_str(&read(scene.world.path("out/kubeadm-config-template.yaml"))).unwrap();
        let spec = &template["spec"]["template"]["spec"];
        assert_eq!(spec["joinConfiguration"]["discovery"].as_object().unwrap().keys().collect::<Vec<_>>(), ["file"]);

        // What the bootstrap provider makes of it. The checks that are ignored are about the host's kernel and init system.
        scene.write_files(&spec["files"]);
        let join = with(
            &spec["joinConfiguration"],
            json!({"apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "JoinConfiguration"}),
        );
        let save = "mkdir /run/kubeadm && cat >/run/kubeadm/kubeadm-join-config.yaml";
        scene.shell(save).feed(serde_saphyr::to_string(&join).unwrap()).ok();
        let commands = format!(
            "{}kubeadm join --config /run/kubeadm/kubeadm-join-config.yaml \
             --ignore-preflight-errors SystemVerification,Swap,Service-Kubelet || exit\n{}",
            script(&spec["preKubeadmCommands"]),
            script(&spec["postKubeadmCommands"])
        );
        let mut boot = Daemon::start(&mut scene.shell(&commands), &scene.world.path(""));
        scene.node.start_kubelet_for_kubeadm(&mut boot);
        assert_eq!(boot.wait().code(), Some(0));
        scene.ready();
        assert_has!(read(scene.node.path("/etc/node-authorizer/node-join.env")), "--layout kubeadm-join");
    }

    #[test]
    #[ignore = "needs root, a kubelet, containerd and Helm: use tests/run"]
    fn karpenters_user_data_registers_a_node_with_the_provider_id_and_the_taint_that_it_waits_for() {
        let scene = Scene::new("karpenter");
        // Any definition of the resource will do here. The gate's own tests use the upstream one.
        let versions = json!([{"name": "v1", "served": true, "storage": true, "subresources": {"status": {}},
            "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}}]);
        let spec = json!({"group": "karpenter.sh", "scope": "Cluster", "names": {"plural": "nodeclaims", "kind": "NodeClaim"}, "versions": versions});
        let cluster = scene.world.cluster();
        let definition = json!({"metadata": {"name": "nodeclaims.karpenter.sh"}, "spec": spec});
        cluster.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &definition);
        cluster.kubectl().words("wait --for condition=established crd --all").run().ok();
        let server = scene.world.start();
        let unlisted = scene.world.launch(|it| it.address = scene.node.gateway.clone());
        server.refuses(server.join_as(&unlisted), "503 not-vouched");
        provisioners::node_claim(cluster, "a", "a", json!({"providerID": scene.instance.provider_id()}));
        let objects: Vec<Value> = serde_saphyr::from_multiple(&read(scene.world.path("out/karpenter.yaml"))).unwrap();
        assert_eq!(objects[0]["spec"]["instanceProfile"], "nodes.prod");
        let disk = &objects[0]["spec"]["blockDeviceMappings"][0];
        assert_eq!([&disk["rootVolume"], &disk["ebs"]["encrypted"]], [true, true]);
        let user_data: Value = serde_saphyr::from_str(text(&objects[0]["spec"]["userData"])).unwrap();
        scene.write_files(&user_data["write_files"]);
        scene.shell(&script(&user_data["runcmd"])).run().ok();

        // As systemd would run the unit.
        let unit = command("sed")
            .args(["-n", "s/^ExecStart=//p"])
            .arg(scene.node.path("/etc/systemd/system/node-join.service"))
            .run()
            .ok();
        scene.shell(&format!(". /etc/node-authorizer/node-join.env; {unit}")).run().ok();
        scene.node.start_kubelet(
            "--kubeconfig /var/lib/kubelet/kubeconfig --config-dir /var/lib/node-authorizer/kubelet.conf.d",
        );
        let mut node = scene.ready();
        assert_eq!(node["status"]["capacity"]["pods"], objects[0]["spec"]["kubelet"]["maxPods"].to_string());
        let taints = node["spec"]["taints"].take();
        assert!(
            taints.as_array().unwrap().contains(&json!({"key": "karpenter.sh/unregistered", "effect": "NoExecute"}))
        );
    }
}
