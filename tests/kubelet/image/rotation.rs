//! The manual's rotation of the CA, on a cluster that `kubeadm init` made.

use std::time::Duration;

use super::*;
use crate::support::control_plane::build_image;
use crate::support::kubeadm::KubeadmCluster;
use crate::support::pki::Pair;

const PAGE: &str = include_str!("../../../docs/tasks/rotate-ca.md");
const PKI: &str = "/etc/kubernetes/pki";

#[test]
#[ignore = "needs root, a kubelet, containerd, buildah and Helm: use tests/run"]
fn the_manuals_steps_rotate_the_ca_and_the_workers_follow_by_themselves() {
    let cluster = KubeadmCluster::init(Node::boot());
    let address = &cluster.node.address;
    let mut world = World::standalone_at(&cluster.node.gateway);
    // A new machine is given what the control plane's own file has at the time.
    world.ca =
        Pair { cert: cluster.node.path(&format!("{PKI}/ca.crt")), key: cluster.node.path(&format!("{PKI}/ca.key")) };
    build_image(&cluster.node);
    let shows = |command: &str, part: &str| {
        let run =
            || Some(cluster.shell(command)).inspect(|run| eprintln!("{run:?}")).filter(|run| run.stdout.contains(part));
        within(Duration::from_secs(150), part, run)
    };
    let rule =
        json!({"name": "workers", "authorizer": "aws", "match": {"account": ACCOUNT}, "credentials": "certificate"});
    let config = json!({
        "cluster": {"name": "prod", "apiServer": format!("https://{address}:6443")}, "tls": {"names": [address]},
        "authorizers": {"aws": {}}, "rules": [rule], "kubelet": {"config": {"serverTLSBootstrap": true}},
    });
    let values = with(&values_for_doubles(&world), json!({"config": config}));
    write(world.path("values.json"), values.to_string());
    let helm = "helm install node-authorizer charts/node-authorizer -n kube-system -f";
    let notes = cluster.shell(&format!("{helm} {}", world.path("values.json").display())).ok();
    shows("node-authorizer ca status", "No rotation is under way");
    let no_secrets =
        "kubectl auth can-i create secrets -n kube-system --as system:serviceaccount:kube-system:node-authorizer";
    assert_eq!(cluster.shell(no_secrets).stdout, "no\n");

    let worker = Worker::boot(&world, "vpc-0abc");
    let (name, join) = (&worker.instance.dns_name, noted(&notes, "node-join"));
    KubeadmCluster::prepare(&worker.node);
    worker.node.import_image();
    worker.run(join).exits(0);
    let finish = join.replace("node-join", "node-join finish --run-kubeadm --kubeadm-arg=--ignore-preflight-errors=SystemVerification,Swap,Service-Kubelet");
    let mut finish = Daemon::start(&mut worker.command(&finish), &world.path(""));
    worker.node.start_kubelet_for_kubeadm(&mut finish);
    assert_eq!(finish.wait().code(), Some(0));
    let pod = json!({"spec": {"nodeName": name, "hostNetwork": true}});
    cluster.shell(&format!("kubectl run hello --image test.invalid/hello:1 --overrides '{pod}'")).ok();

    let heartbeat = || {
        cluster.shell(&format!("kubectl -n kube-node-lease get lease {name} -o jsonpath={{.spec.renewTime}}")).stdout
    };
    let everything_works = || {
        let before = heartbeat();
        until("a heartbeat", || ![before.as_str(), ""].contains(&heartbeat().as_str()));
        shows(&format!("kubectl get node {name}"), " Ready");
        shows("kubectl logs hello", "hello\n");
        let newcomer = Worker::boot(&world, "vpc-0abc");
        newcomer.run(&join.replace("kubeadm-join", "kubeadm")).exits(0);
        let whoami = newcomer.run("HOME=/var/lib kubectl --kubeconfig /etc/kubernetes/kubelet.conf auth whoami").ok();
        assert_has!(whoami, newcomer.instance.dns_name);
        cluster.shell(&format!("node-authorizer nodes release {} --vacate", newcomer.instance.dns_name)).ok();
    };
    let follow =
        |marker: &str| cluster.shell(&block(PAGE, marker).replace("sh use-cas.sh", "sh docs/examples/use-cas.sh")).ok();
    let run_timer = || worker.run_timer(join);
    everything_works();
    assert!(!cluster.shell("kubectl get csr").ok().contains("system:bootstrap:"));
    worker.run(&format!("cp {CURRENT} /var/lib/old.pem")).ok();

    follow("openssl req");
    follow("cp ca.crt old-ca.crt");
    let mistyped = |arguments: &str| cluster.shell(&format!("sh docs/examples/use-cas.sh {arguments}")).exits(1);
    assert_has!(mistyped("new-ca old-ca"), "must be trusted before it signs");
    assert_has!(cluster.shell("node-authorizer ca status --step 3").exits(1), "the next step is 1");
    follow("old-ca new-ca");
    assert_has!(mistyped("new-ca"), "would drop the CA that signs now");
    shows("kubectl -n kube-system get configmap kube-root-ca.crt -o yaml | grep -c BEGIN", "2\n");
    follow("rollout restart");
    shows(
        "node-authorizer ca status",
        &format!("signing with the new CA.\n  Nodes that do not trust the new CA (1): {name}"),
    )
    .exits(1);
    everything_works();

    run_timer();
    shows("node-authorizer ca status --step 3", "It is safe to go on to step 3").ok();
    everything_works();

    follow("new-ca old-ca");
    shows(
        "node-authorizer ca status",
        &format!("dropping the old CA.\n  Nodes with certificates from the old CA (1): {name}"),
    );
    everything_works();
    assert_has!(run_timer(), "replaced the certificates of an earlier CA");
    shows("node-authorizer ca status", "It is safe to go on to step 4").ok();
    everything_works();

    follow("use-cas.sh new-ca\n");
    shows("node-authorizer ca status", "No rotation is under way").ok();
    run_timer();
    everything_works();
    for url in [
        format!("{address}:6443/version"),
        format!("{address}:10443/v1/kubelet"),
        format!("{}:10250/healthz", worker.node.address),
    ] {
        let call = |pair: &str| {
            let curl =
                format!("curl -s -o /dev/null -w %{{http_code}} --cacert {PKI}/ca.crt --cert {pair} https://{url}");
            worker.run(&curl).stdout
        };
        let (old, new) = (call("/var/lib/old.pem"), call(CURRENT));
        assert!(["401", "403"].contains(&old.as_str()) && new != old, "{url}: {old}, {new}");
    }
    let before = cluster.shell("kubectl -n kube-node-lease get lease cp -o yaml").ok();
    until("the control plane's kubelet", || {
        cluster.shell("kubectl -n kube-node-lease get lease cp -o yaml").ok() != before
    });
}
