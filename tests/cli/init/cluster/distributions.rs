//! `init` on control planes as Kubespray, Cluster API and kubeadm's own options make them. Real kubeadm writes each one's pods.

use super::*;

const PODS: &str = "/api/v1/namespaces/kube-system/pods";

/// The pods that kubeadm writes for this ClusterConfiguration, by component.
fn static_pods(world: &World, config: &Value) -> Vec<Value> {
    let init = json!({"apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "InitConfiguration", "localAPIEndpoint": {"advertiseAddress": "192.0.2.1"}});
    let folder = world.path(&unique("kubeadm"));
    write(folder.join("config.yaml"), format!("{config}\n---\n{init}\n"));
    let pod = |(phase, name): (&str, &str)| {
        let script = format!(
            "KUBEADM_INIT_DRYRUN_DIR=$PWD kubeadm init phase control-plane {phase} --config config.yaml --dry-run >&2
             cat $(find . -name {name}.yaml)"
        );
        serde_saphyr::from_str(&world.cluster().shell_in(&folder, &script).run().ok()).unwrap()
    };
    [("apiserver", "kube-apiserver"), ("controller-manager", "kube-controller-manager")].map(pod).into()
}

/// Makes this the cluster's config, puts its pods on the node `cp`, and runs `init`. Returns the warnings.
fn init_on(world: &World, changes: Value, edit: impl Fn(&mut Value)) -> String {
    let base =
        json!({"apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "ClusterConfiguration", "kubernetesVersion": "v1.34.0"});
    let config = with(&base, changes);
    config_map(world, "kube-system", "kubeadm-config", "ClusterConfiguration", &config);
    world.cluster().shell("kubectl --namespace kube-system delete pods --all --force").ok();
    for mut pod in static_pods(world, &config) {
        pod["metadata"]["annotations"] = json!({"kubernetes.io/config.mirror": "a"});
        pod["spec"]["nodeName"] = json!("cp");
        edit(&mut pod);
        world.cluster().create(PODS, &pod);
    }
    let _ = std::fs::remove_dir_all(world.path("out"));
    world.admin(&format!("init {FLAGS}")).exits(0)
}

/// Asserts that the API server's pod, as kubeadm writes it after the patch, has each file that ours name.
fn assert_api_server_has_its_files(world: &World) {
    let stored = world.cluster().get("/api/v1/namespaces/kube-system/configmaps/kubeadm-config").unwrap();
    let config = serde_json::from_str(text(&stored["data"]["ClusterConfiguration"])).unwrap();
    let container =
        static_pods(world, &with(&config, yaml(world, "kubeadm-patch.yaml")))[0]["spec"]["containers"][0].take();
    let mounts: Vec<&str> =
        container["volumeMounts"].as_array().unwrap().iter().map(|it| text(&it["mountPath"])).collect();
    let ca = yaml(world, "webhook/webhook.conf")["clusters"][0]["cluster"]["certificate-authority"].take();
    for file in [text(&ca), "/etc/kubernetes/node-authorizer/webhook.conf"] {
        assert_eq!(mounts.iter().filter(|mount| file.starts_with(*mount)).count(), 1, "{file} in {mounts:?}");
    }
}

#[test]
#[ignore = "needs a control plane and kubeadm: use tests/run"]
fn each_path_and_address_comes_from_the_cluster_or_is_named_as_unknown() {
    let world = World::in_own_cluster("127.0.0.1");
    let cluster = world.cluster();
    let warnings = world.admin(&format!("init {FLAGS}")).exits(0);
    for unknown in ["where the control plane has the CA's key", "pods would run nowhere", "no cloud controller manager"]
    {
        assert_has!(warnings, unknown);
    }
    assert!(yaml(&world, "webhook/webhook.conf")["clusters"][0]["cluster"]["certificate-authority-data"].is_string());
    cluster.create(
        "/api/v1/nodes",
        &json!({"metadata": {"name": "cp", "labels": {"node-role.kubernetes.io/control-plane": ""}}}),
    );
    let address = json!({"addresses": [{"type": "InternalIP", "address": "10.0.1.20"}]});
    cluster.create("/api/v1/nodes", &json!({"metadata": {"name": "worker"}, "status": address}));
    let server = |url: &str| json!({"clusters": [{"cluster": {"server": url}}]});
    config_map(&world, "kube-public", "cluster-info", "kubeconfig", &server("https://api.prod.test:443"));
    let flags = |flags: &[(&str, &str)]| json!({"extraArgs": flags.iter().map(|(name, value)| json!({"name": name, "value": value})).collect::<Vec<_>>()});
    let values = || yaml(&world, "values.yaml");
    let user_data = || read(world.path("out/user-data.yaml"));

    // Kubespray.
    let kubelet = json!({"authentication": {"x509": {"clientCAFile": "/etc/kubernetes/ssl/ca.crt"}}});
    config_map(&world, "kube-system", "kubelet-config", "kubelet", &kubelet);
    config_map(&world, "kube-system", "kube-proxy", "kubeconfig.conf", &server("https://127.0.0.1:6443"));
    let dns = json!({"metadata": {"name": "coredns"}, "spec": {"clusterIP": "10.96.0.3", "ports": [{"port": 53}]}});
    cluster.create("/api/v1/namespaces/kube-system/services", &dns);
    let api_server = flags(&[("authorization-mode", "Node,RBAC"), ("bind-address", "::")]);
    let kubespray = json!({"certificatesDir": "/etc/kubernetes/ssl", "networking": {"dnsDomain": "prod.local"}, "apiServer": api_server});
    assert_has!(init_on(&world, kubespray, |_| {}), "Kubespray's proxy on each node");
    let paths = json!({"cert": "/etc/kubernetes/ssl/ca.crt", "key": "/etc/kubernetes/ssl/ca.key"});
    assert_eq!(values()["ca"], json!({"from": "host", "hostPaths": paths}));
    assert_eq!(values()["apiServer"]["url"], "https://127.0.0.1:6443");
    let settings = &values()["config"]["kubelet"]["config"];
    assert_eq!([&settings["clusterDNS"][0], &settings["clusterDomain"]], ["10.96.0.3", "prod.local"]);
    assert_has!(user_data(), "--kubelet-arg=--client-ca-file=/etc/kubernetes/pki/ca.crt");
    assert_has!(read(world.path("out/main.tf")), "[\"10.0.1.20\"]");
    assert_api_server_has_its_files(&world);
    // Its config alone gives the same.
    let from_pods = (values()["ca"].take(), read(world.path("out/webhook/webhook.conf")));
    cluster.shell("kubectl --namespace kube-system delete pods --all --force").ok();
    world.admin(&format!("init {FLAGS}")).ok();
    assert_eq!((values()["ca"].take(), read(world.path("out/webhook/webhook.conf"))), from_pods);

    // Cluster API.
    init_on(&world, json!({"controllerManager": flags(&[("cloud-provider", "external")])}), |_| {});
    assert_eq!(values()["ca"], json!({"from": "kubeadm"}));
    assert_has!(user_data(), "--cloud-provider external");
    assert_api_server_has_its_files(&world);

    // kubeadm's own options: one address, a volume at our path, and a CA that is mounted from elsewhere.
    let volume = |name: &str, host: &str, pod: &str| json!({"extraVolumes": [{"name": name, "hostPath": host, "mountPath": pod}]});
    let ours = "/etc/kubernetes/node-authorizer";
    let signing =
        flags(&[("cluster-signing-cert-file", "/signer/a.crt"), ("cluster-signing-key-file", "/signer/a.key")]);
    let options = json!({
        "apiServer": with(&flags(&[("bind-address", "192.0.2.1")]), volume("webhooks", ours, ours)),
        "controllerManager": with(&signing, volume("signer", "/srv/ca", "/signer")),
    });
    init_on(&world, options, |_| {});
    assert_eq!(values()["apiServer"], json!({"url": "https://api.prod.test:443", "serverName": ""}));
    assert_eq!(values()["ca"]["hostPaths"], json!({"cert": "/srv/ca/a.crt", "key": "/srv/ca/a.key"}));
    assert!(!user_data().contains("cloud-provider"));
    assert_api_server_has_its_files(&world);

    // An external CA, a patch that only the pod shows, and a cloud controller that takes no Lease.
    let template = json!({"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [{"name": "a", "image": "hetznercloud/hcloud-cloud-controller-manager:v1"}]}});
    let deployment =
        json!({"metadata": {"name": "ccm"}, "spec": {"selector": {"matchLabels": {"a": "b"}}, "template": template}});
    cluster.create("/apis/apps/v1/namespaces/kube-system/deployments", &deployment);
    let external =
        json!({"controllerManager": flags(&[("cluster-signing-cert-file", ""), ("cluster-signing-key-file", "")])});
    let warnings = init_on(&world, external, |pod| {
        pod["spec"]["containers"][0]["command"]
            .as_array_mut()
            .unwrap()
            .push(json!("--authorization-mode=Node,Webhook"));
    });
    assert_has!(warnings, "has no CA key");
    assert_has!(warnings, "has authorizers of its own");
    assert!(!world.path("out/kubeadm-patch.yaml").exists());
    assert_has!(user_data(), "--cloud-provider external");
}
