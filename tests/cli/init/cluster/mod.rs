//! What `init` reads from a real cluster, and its patch for kubeadm.

mod distributions;

use super::*;
use crate::support::world::named;

const FLAGS: &str = "--authorizer aws-sts --match account=011122223333 --server-name a.join.test --out out --force";

fn config_map(world: &World, namespace: &str, name: &str, key: &str, contents: &Value) {
    let path = format!("/api/v1/namespaces/{namespace}/configmaps");
    if world.cluster().get(&format!("{path}/{name}")).is_some() {
        world.cluster().delete(&format!("{path}/{name}"));
    }
    world.cluster().create(&path, &json!({"metadata": {"name": name}, "data": {key: contents.to_string()}}));
}

fn publish_kubeadm(world: &World, api_server: &Value) {
    let config = json!({
        "apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "ClusterConfiguration", "kubernetesVersion": "v1.34.0",
        "apiServer": api_server,
    });
    config_map(world, "kube-system", "kubeadm-config", "ClusterConfiguration", &config);
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn reads_the_cluster_with_no_right_to_change_it() {
    let world = World::in_own_cluster("127.0.0.1");
    let cluster = world.cluster();
    let run = world.admin(&format!("init {FLAGS}"));
    assert_has!(run.stderr, "other machines cannot reach the API server");
    assert_has!(run.ok(), "with the kubelet alone");
    let values = yaml(&world, "values.yaml");
    assert_eq!(
        values["config"]["cluster"],
        json!({"name": "test", "apiServer": cluster.url, "serviceCidr": "10.96.0.0/12"})
    );
    assert_eq!(values["apiServer"]["url"], cluster.url);
    assert_eq!(yaml(&world, "user-data.yaml")["write_files"][0]["content"], world.ca.pem());
    assert!(!read(world.path("out/user-data.yaml")).contains("cloud-provider"));

    publish_kubeadm(&world, &json!({}));
    let public = json!({"clusters": [{"cluster": {"server": "https://api.prod.test:6443"}}]});
    config_map(&world, "kube-public", "cluster-info", "kubeconfig", &public);
    let kubelet = json!({"clusterDNS": ["169.254.25.10"], "clusterDomain": "prod.local"});
    config_map(&world, "kube-system", "kubelet-config", "kubelet", &kubelet);
    let node = json!({
        "metadata": {"name": "cp", "labels": {"node-role.kubernetes.io/control-plane": ""}},
        "spec": {"providerID": "aws:///us-west-2-lax-1a/i-0abc"},
        "status": {"addresses": [{"type": "InternalIP", "address": "fd00::1"}, {"type": "InternalIP", "address": "10.0.1.10"}]},
    });
    cluster.create("/api/v1/nodes", &node);
    cluster.register("worker", "aws:///eu-west-1a/i-0def");
    let leases = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases";
    let renewed = |minutes: i64| json!({"metadata": {"name": "cloud-controller-manager"}, "spec": {"renewTime": format!("{:.6}", minutes_ago(minutes))}});
    cluster.create(leases, &renewed(0));

    let reader = "kubectl create serviceaccount reader >&2
        kubectl create clusterrole reader --verb get,list --resource configmaps,services,nodes,pods,deployments,leases,servicecidrs >&2
        kubectl create clusterrolebinding reader --clusterrole reader --serviceaccount default:reader >&2
        kubectl create token reader";
    let token = cluster.shell(reader).ok();
    cluster.write_kubeconfig(&world.path("reader.conf"), &cluster.url, json!({"token": token.trim()}));
    let as_reader = || world.admin(&format!("init {FLAGS} --kubeconfig reader.conf"));
    until("a run with no warning", || as_reader().exits(0).is_empty());
    let config = yaml(&world, "values.yaml")["config"].take();
    assert_eq!(config["cluster"]["apiServer"], "https://api.prod.test:6443");
    assert_eq!(config["kubelet"]["config"], with(&kubelet, json!({"serverTLSBootstrap": true})));
    assert_has!(
        read(world.path("out/user-data.yaml")),
        "--layout kubeadm-join --credential certificate --bin-dir $bin --cloud-provider external"
    );
    assert_has!(read(world.path("out/main.tf")), "control_plane_addresses = [\"10.0.1.10\"]");
    assert_has!(read(world.path("out/main.tf")), "\"us-west-2\"");
    assert_eq!(shell(&world, &format!("grep -rlF {} out", token.trim())).stdout, "");

    // A controller that is gone would leave every new Node tainted.
    cluster.patch(&format!("{leases}/cloud-controller-manager"), &renewed(60));
    as_reader().ok();
    assert!(!read(world.path("out/user-data.yaml")).contains("cloud-provider"));

    // The flags describe another cluster than the kubeconfig's, so nothing of that one may be used.
    write(world.path("other.crt"), &aws::OTHER_KEY.certificate);
    assert_has!(
        world.admin(&format!("init {FLAGS} --ca-file other.crt")).exits(1),
        "give --cluster-name, --api-server"
    );

    cluster.stop_api_server();
    assert_has!(world.admin(&format!("init {FLAGS}")).exits(0), "the cluster's settings were not read");
    assert_eq!(yaml(&world, "values.yaml")["config"]["cluster"], json!({"name": "test", "apiServer": cluster.url}));
}

#[test]
#[ignore = "needs a control plane and kubeadm: use tests/run"]
fn the_patch_makes_kubeadm_write_an_api_server_that_asks_the_webhook() {
    let world = World::in_own_cluster("127.0.0.1");
    let cluster = world.cluster();
    publish_kubeadm(&world, &json!({"extraArgs": [{"name": "authorization-mode", "value": "Node,RBAC,Webhook"}]}));
    assert_has!(world.admin(&format!("init {FLAGS}")).exits(0), "has authorizers of its own");
    assert!(!world.path("out/kubeadm-patch.yaml").exists());

    let own = json!({
        "extraArgs": [{"name": "audit-log-maxage", "value": "30"}, {"name": "authorization-mode", "value": "Node,RBAC"}],
        "extraVolumes": [{"name": "audit", "hostPath": "/var/log/audit", "mountPath": "/audit"}],
    });
    publish_kubeadm(&world, &own);
    world.admin(&format!("init {}", FLAGS.replace("--out out", "--out prod"))).ok();
    let page = include_str!("../../../../docs/tasks/authorization-webhook.md");
    let step = |marker: &str| cluster.shell_in(&world.path(""), block(page, marker)).run();

    // A flag that was added since `init` ran is not dropped, even if the admin goes on to the next step.
    let mut later = own.clone();
    later["extraArgs"].as_array_mut().unwrap().push(json!({"name": "encryption-provider-config", "value": "/a"}));
    publish_kubeadm(&world, &later);
    let refused = step("kubeadm-patch.yaml");
    assert_eq!(refused.code, Some(1));
    assert_has!(refused.stdout, "encryption-provider-config");
    step("kubectl replace").exits(1);

    for api_server in [json!({}), own] {
        publish_kubeadm(&world, &api_server);
        step("kubeadm-patch.yaml").ok();
    }
    step("kubectl replace").ok();

    // An upgrade writes the manifest from the config in the cluster, with the code that this phase uses.
    let upgrade = "kubectl -n kube-system get configmap kubeadm-config -o 'jsonpath={.data.ClusterConfiguration}' >stored.yaml
        printf '\\n---\\napiVersion: kubeadm.k8s.io/v1beta4\\nkind: InitConfiguration\\nlocalAPIEndpoint: {advertiseAddress: 192.0.2.1}\\n' >>stored.yaml
        KUBEADM_INIT_DRYRUN_DIR=$PWD kubeadm init phase control-plane apiserver --config stored.yaml --dry-run >&2
        cat $(find . -name kube-apiserver.yaml)";
    let manifest = cluster.shell_in(&world.path(""), upgrade).run().ok();
    assert_has!(manifest, "--authorization-config=/etc/kubernetes/node-authorizer/authorization-config.yaml");
    assert_has!(manifest, "mountPath: /etc/kubernetes/node-authorizer");
    assert_has!(manifest, "--audit-log-maxage=30");
    assert_has!(manifest, "mountPath: /audit");
    assert!(!manifest.contains("--authorization-mode"));

    // A second run leaves one copy of each entry.
    world.admin(&format!("init {FLAGS}")).ok();
    assert_eq!(read(world.path("out/kubeadm-patch.yaml")), read(world.path("prod/kubeadm-patch.yaml")));

    let server = world.start();
    let folder = world.path("out/webhook");
    for name in ["authorization-config.yaml", "webhook.conf"] {
        let here = read(folder.join(name))
            .replace("/etc/kubernetes/node-authorizer", folder.to_str().unwrap())
            .replace("/etc/kubernetes/pki/ca.crt", world.ca.cert.to_str().unwrap())
            .replace("https://127.0.0.1:10443", &server.url);
        write(folder.join(name), here);
    }
    let pair = text(&server.join(&named("a")).send().ok()["clientCertificate"]).to_owned() + &pki::ANY_CSR.key;
    let flag = format!("--authorization-config {}/authorization-config.yaml", folder.display());
    cluster.change_flag("--authorization-mode Node,RBAC", &flag);
    let status = || cluster.call_as(&pair, "/api/v1/services").send().status;
    assert_eq!(status(), 200);
    world.nodes("revoke a").ok();
    until("the revocation", || status() == 403);
}
