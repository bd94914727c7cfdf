//! A first join, by each way that there is.

use super::*;
use crate::support::gce::Google;
use crate::support::http::Call;
use crate::support::process::NODE_AUTHORIZER;

#[test]
#[ignore = "needs root, a kubelet and containerd: use tests/run"]
fn joins_with_certificates_and_then_rotates() {
    let mut scene = Scene::new();
    scene.world.rule(0, json!({"certificateTtl": "1m"}));
    let server = scene.world.start();
    let cluster = scene.world.cluster();
    scene.node_join(&server, "");
    let first = read(scene.node.path(CURRENT));
    scene.node.start_kubelet("--kubeconfig /var/lib/kubelet/kubeconfig");
    scene.assert_ready();

    let serving = Call::get(&format!("https://{}:10250/healthz", scene.node.address), &scene.world.ca.cert).send();
    assert_eq!(serving.status, 401, "the kubelet should serve a certificate from the cluster's CA: {serving:?}");

    // The cluster has no binding for self-renewal, so it is our approval that lets this happen.
    // The kubelet points the link at an absolute path, which is the machine's and not the host's.
    let current = || scene.node.command("cat").arg(CURRENT).run().stdout;
    let second =
        eventually("the kubelet to rotate", || Some(current()).filter(|pair| !pair.is_empty() && *pair != first));
    assert_eq!(cluster.whoami(&second, "")["username"], format!("system:node:{}", scene.instance.dns_name));
    assert_has!(scene.node_join(&server, ""), "already holds");
}

#[test]
#[ignore = "needs root, a kubelet and containerd: use tests/run"]
fn joins_with_a_token() {
    let scene = Scene::new();
    let server = scene.world.start();
    scene.node_join(&server, "--credential token --layout kubeadm");
    scene.node.start_kubelet(
        "--bootstrap-kubeconfig /etc/kubernetes/bootstrap-kubelet.conf --kubeconfig /etc/kubernetes/kubelet.conf",
    );
    scene.assert_ready();
    scene.assert_token_is_cleaned_up("/etc/kubernetes/bootstrap-kubelet.conf");
    assert_has!(scene.node_join(&server, "--credential token --layout kubeadm"), "already holds");
}

#[test]
#[ignore = "needs root, a kubelet and containerd: use tests/run"]
fn joins_by_the_readmes_curl_recipe() {
    let scene = Scene::new();
    let server = scene.world.start();
    let recipe = recipe(&server, &scene.imds.double.url);

    // The recipe has to retry through a metadata error and a half-ready record.
    scene.imds.failures.lock().unwrap().push(404);
    scene.world.ec2.set(&Instance { state: "pending".into(), ..scene.instance.clone() });
    std::thread::scope(|scope| {
        let run = scope.spawn(|| scene.node.command("sh").feed(&recipe).ok());
        until("a first refusal", || !server.audit().is_empty());
        scene.world.ec2.set(&scene.instance);
        run.join().unwrap();
    });
    // A second run, as after a lost reply, shows that it saved its secret.
    scene.node.command("sh").feed(&recipe).ok();

    scene.node.start_kubelet(
        "--bootstrap-kubeconfig /var/lib/kubelet/bootstrap-kubeconfig --kubeconfig /var/lib/kubelet/kubeconfig",
    );
    scene.assert_ready();
    scene.assert_token_is_cleaned_up("/var/lib/kubelet/bootstrap-kubeconfig");
}

#[test]
#[ignore = "needs root, a kubelet and containerd: use tests/run"]
fn joins_on_gce_by_the_manuals_curl_recipe_and_by_node_join() {
    let node = Node::boot();
    let mut world = World::in_own_cluster(&node.gateway);
    let google = Google::serve(&mut world);
    let server = world.start();
    let vm = google.create(json!({"networkInterfaces": [{"networkIP": node.address}]}));
    let metadata = google.metadata_of(&node.gateway, &vm);
    write(node.path("/etc/node-authorizer/ca.crt"), world.ca.pem());

    // The manual gives the script for EC2 with its first lines in the loop replaced.
    let recipe = recipe(&server, &metadata.url);
    let lines = block(include_str!("../../docs/tasks/prepare-nodes.md"), "format=full");
    let start = recipe.find("  session=").unwrap();
    let end = recipe.find("    status=$(printf").unwrap();
    node.command("sh")
        .feed(format!("{}{lines}{}", &recipe[..start], &recipe[end..]).replace("kubeconfig/aws", "kubeconfig/gce"))
        .ok();
    node.start_kubelet(
        "--bootstrap-kubeconfig /var/lib/kubelet/bootstrap-kubeconfig --kubeconfig /var/lib/kubelet/kubeconfig",
    );
    assert_eq!(node.ready(&world, vm.name())["spec"]["providerID"], format!("gce://acme/europe-west1-b/{}", vm.name()));

    let join = || {
        let flags = format!("--server {} --ca-file /etc/node-authorizer/ca.crt --layout kubeadm", server.url);
        node.command(NODE_JOIN).env("GCE_METADATA_HOST", metadata.url.trim_start_matches("http://")).words(&flags).run()
    };
    node.set_dmi("product_name", "Standard PC");
    assert_has!(join().exits(2), "give --authorizer");
    node.set_dmi("product_name", "Google Compute Engine");
    assert_has!(join().exits(0), format!("joined as {}", vm.name()));
}

#[test]
#[ignore = "needs root, a kubelet and containerd: use tests/run"]
fn starts_on_files_that_were_issued_offline() {
    let node = Node::boot();
    let world = World::in_own_cluster(&node.gateway);
    let flags = format!("issue --node control-plane-1 --api-server {} --ca-cert", world.cluster().url);
    node.command(NODE_AUTHORIZER).words(&flags).arg(&world.ca.cert).arg("--ca-key").arg(&world.ca.key).run().ok();
    node.start_kubelet("--kubeconfig /var/lib/kubelet/kubeconfig");
    node.ready(&world, "control-plane-1");

    let server = world.start();
    server.refuses(server.join(&world::named("control-plane-1")), "409 name-in-use");
}

#[test]
#[ignore = "needs root, a kubelet and containerd: use tests/run"]
fn joins_by_the_kops_client_and_server_flags() {
    let scene = Scene::new();
    let kops = crate::protocols::cluster::kops::Kops::new(&scene.world);
    let path = "/var/lib/kubelet/bootstrap-kubeconfig";
    let server = kops.start(crate::protocols::cluster::kops::AWS);
    scene.imds.files.lock().unwrap().insert("dynamic/instance-identity/pkcs7".into(), scene.instance.pkcs7());
    let mut client = scene.node.command(NODE_AUTHORIZER);
    client
        .env("AWS_EC2_METADATA_SERVICE_ENDPOINT", &scene.imds.double.url)
        .words(&kops.client_flags(&server, path))
        .run()
        .ok();
    // On kops, it is nodeup that tells the kubelet its name.
    let names = format!("NODE_NAME={}\nPROVIDER_ID={}\n", scene.instance.dns_name, scene.instance.provider_id());
    write(scene.node.path("/var/lib/node-authorizer/node.env"), names);
    scene.node.start_kubelet(&format!("--bootstrap-kubeconfig {path} --kubeconfig /var/lib/kubelet/kubeconfig"));
    scene.assert_ready();
    scene.assert_token_is_cleaned_up(path);
}

#[test]
#[ignore = "needs root, a kubelet and containerd: use tests/run"]
fn the_shipped_drop_in_starts_a_kubelet_that_lets_no_stranger_in() {
    let scene = Scene::new();
    let server = scene.world.start();
    let node = &scene.node;
    scene.node_join(&server, "");
    write(
        node.path("/etc/systemd/system/kubelet.service.d/kubelet.yaml"),
        include_str!("../../deploy/systemd/kubelet.service.d/kubelet.yaml"),
    );
    write(node.path("/var/lib/node-authorizer/kubelet.conf.d/90-contained.conf"), read(node.path("/etc/kubelet.yaml")));
    let (_, line) = include_str!("../../deploy/systemd/kubelet.service.d/20-node-join.conf")
        .split_once("/usr/bin/kubelet")
        .unwrap();
    let flags: Vec<_> = line.split_whitespace().filter(|word| word.starts_with("--") && !word.contains('$')).collect();
    assert!(flags.iter().any(|flag| flag.starts_with("--config=")));
    node.start_kubelet(&flags.join(" "));
    scene.assert_ready();
    assert_eq!(Call::get(&format!("https://{}:10250/pods", node.address), &scene.world.ca.cert).send().status, 401);
    let configz =
        scene.world.cluster().get(&format!("/api/v1/nodes/{}/proxy/configz", scene.instance.dns_name)).unwrap();
    assert_eq!(
        [&configz["kubeletconfig"]["clusterDomain"], &configz["kubeletconfig"]["readOnlyPort"]],
        [&json!("cluster.local"), &Value::Null]
    );
}
