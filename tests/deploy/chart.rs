//! What the chart renders, and what a real API server makes of it.

use crate::support::process::{Finished, command};
use crate::support::*;

pub const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/charts/node-authorizer");

pub fn template(example: &str, flags: &str) -> Finished {
    let line = format!(
        "template node-authorizer {CHART} --namespace kube-system --values {CHART}/examples/{example}.yaml {flags}"
    );
    command("helm").words(&line).run()
}

fn object(example: &str, flags: &str, kind: &str) -> Value {
    let all: Vec<Value> = serde_saphyr::from_multiple(&template(example, flags).ok()).unwrap();
    all.into_iter().find(|object| object["kind"] == kind).unwrap()
}

#[test]
#[ignore = "needs Helm: use tests/run"]
fn each_example_renders_a_config_that_has_no_error_or_warning() {
    let world = World::standalone();
    for example in ["aws", "gce", "bare-metal"] {
        command("helm").words(&format!("lint --strict {CHART} --values {CHART}/examples/{example}.yaml")).run().ok();
        write(world.path("rendered.yaml"), text(&object(example, "", "ConfigMap")["data"]["config.yaml"]));
        assert_eq!(world.admin("config check rendered.yaml -o json").ok().trim(), "[]");
        template(example, "--set kubeadm.enabled=true").ok();
    }
}

#[test]
#[ignore = "needs Helm: use tests/run"]
fn refuses_values_that_could_not_work_and_says_which() {
    for (flags, cause) in [
        ("--set ca.form=kops", "form"),
        ("--set ca.from=vault", "/ca/from"),
        ("--set ca.from=secret", "ca.secretName"),
        ("--set ca.from=host", "ca.hostPaths.cert"),
        ("--set ca.from=none", "tls.secretName"),
        ("--set tls.secretName=tls,config.tls.names=a", "not both"),
        ("--set monitoring.alerts=true", "podMonitor"),
        ("--set dns.zone=", "dns.zone"),
        ("--set config.rules=null", "config.rules"),
        ("--set config.rules[0].match.instanceProfil=a", "instanceProfil"),
        ("--set config.rules[0].tokenTt=5m", "tokenTt"),
        ("--set config.rules[0].match.project=acme", "project"),
        ("--set config.rules[0].kubelet.taints[0].efect=a", "efect"),
        ("--set config.authorizers.aws.accounts.a.rolArn=a", "rolArn"),
        ("--set config.lisen=a", "lisen"),
        ("--set config.authorizers.tpm.challengeKeyFile=tpm.key", "the pod has no such file"),
        ("--set config.rules[0].match.account=11122223333", "in quotes"),
        ("--set awsCertificates.rsa2048.eu-west-1=file.pem", "BEGIN CERTIFICATE"),
    ] {
        assert_has!(template("aws", flags).exits(1), cause);
    }
}

#[test]
#[ignore = "needs Helm: use tests/run"]
fn the_notes_say_what_to_set_until_there_is_an_image() {
    let notes = |flags: &str| {
        let line = format!("install a {CHART} --dry-run=client --values {CHART}/examples/aws.yaml {flags}");
        command("helm").words(&line).run().ok().split_once("NOTES:").unwrap().1.to_owned()
    };
    assert_has!(notes(""), "--set image.repository=");
    assert!(!notes("--set image.repository=registry.example/a").contains("image.repository"));
}

#[test]
#[ignore = "needs Helm: use tests/run"]
fn is_root_only_for_a_key_on_the_host_and_then_mounts_just_two_files() {
    let pod = |flags: &str| object("aws", flags, "DaemonSet")["spec"]["template"]["spec"].take();
    let host_paths = |pod: &Value| -> Vec<Value> {
        pod["volumes"].as_array().unwrap().iter().filter_map(|volume| volume.get("hostPath")).cloned().collect()
    };
    for (from, folder) in [("kubeadm", "/etc/kubernetes/pki"), ("kops", "/srv/kubernetes/kube-controller-manager")] {
        let pod = pod(&format!("--set ca.from={from}"));
        assert_eq!(pod["securityContext"]["runAsUser"], 0);
        assert_eq!(
            host_paths(&pod),
            ["crt", "key"].map(|kind| json!({"path": format!("{folder}/ca.{kind}"), "type": "File"}))
        );
    }
    for pod in [
        "--set ca.from=secret,ca.secretName=ca",
        "--set ca.from=none,tls.secretName=tls",
        "--set config.signer.awsKms.keyId=a",
    ]
    .map(pod)
    {
        assert_eq!((&pod["securityContext"]["runAsNonRoot"], host_paths(&pod)), (&json!(true), vec![]));
    }
}

#[test]
#[ignore = "needs Helm: use tests/run"]
fn only_a_setting_that_needs_a_restart_changes_the_pod() {
    let pod = |flags: &str| object("aws", flags, "DaemonSet")["spec"].take();
    assert_eq!(pod(""), pod("--set config.kubelet.config.maxPods=9"));
    assert_ne!(pod(""), pod("--set config.limits.maxConnections=9"));
}

#[test]
#[ignore = "needs Helm: use tests/run"]
fn monitoring_opens_the_metrics_port_and_carries_the_files_whole() {
    let flags =
        "--set monitoring.podMonitor=true,monitoring.alerts=true,monitoring.dashboard=true,monitoring.labels.team=a";
    assert_has!(object("aws", flags, "ConfigMap")["data"]["config.yaml"], "[::]:10444");
    assert_eq!(object("aws", flags, "PodMonitor")["metadata"]["labels"]["team"], "a");
    let alerts: Value = serde_saphyr::from_str(&read(format!("{CHART}/files/alerts.yaml"))).unwrap();
    assert_eq!(object("aws", flags, "PrometheusRule")["spec"], alerts);
}

mod cluster {
    use super::*;

    #[test]
    #[ignore = "needs Helm and a control plane: use tests/run"]
    fn each_example_installs_with_the_rights_that_it_needs_and_tokens_are_all_that_it_can_make() {
        let world = World::in_own_cluster("127.0.0.1");
        let cluster = world.cluster();
        cluster.remove_manual_rbac();
        let may = |what: &str| {
            let line = format!(
                "auth can-i {what} --namespace kube-system --as system:serviceaccount:kube-system:node-authorizer"
            );
            cluster.kubectl().words(&line).run().code == Some(0)
        };
        let install = |example: &str, flags: &str| {
            let helm = "helm upgrade --install node-authorizer charts/node-authorizer --namespace kube-system";
            cluster.shell(&format!("{helm} --values {CHART}/examples/{example}.yaml {flags}")).ok();
            ["create secrets", "patch nodes", "delete nodes", "create certificatesigningrequests", "get secrets"]
                .map(may)
        };
        let no_tokens = "--set config.rules[0].credentials=certificate";
        assert_eq!(install("aws", no_tokens), [false, false, true, false, false]);
        let flags = "--set config.kubelet.labels.a=b,config.lifecycle.deleteStaleNodes=false,config.tls=null,ca.from=none,tls.secretName=tls";
        assert_eq!(install("bare-metal", &format!("{flags} {no_tokens}")), [false, true, false, true, false]);
        assert_eq!(install("gce", ""), [true, false, true, false, false]);

        cluster.sign_in_as_server();
        let as_server = |line: &str| {
            cluster.kubectl_with(&cluster.server_kubeconfig()).words("--namespace kube-system").words(line).run()
        };
        let token = "create secret generic bootstrap-token-abcdef --type bootstrap.kubernetes.io/token --from-literal token-id=abcdef";
        let expiry = "--from-literal expiration=2020-01-01T00:00:00Z";
        let ours = "--from-literal auth-extra-groups=system:bootstrappers:node-authorizer";
        until("the policy", || as_server("create secret generic other --dry-run=server").code == Some(1));
        cluster.kubectl().words(&format!("--namespace kube-system {}", token.replace("abcdef", "theirs"))).run().ok();
        for line in [
            format!("{token} {expiry} {ours},system:bootstrappers:kubeadm:default-node-token"),
            format!("{token} {expiry} {ours} --from-literal usage-bootstrap-signing=true"),
            format!("{token} {ours}"),
            format!("{token} {expiry} {ours} --type Opaque"),
            "delete secret bootstrap-token-theirs --wait=false".to_owned(),
        ] {
            assert_has!(as_server(&line).exits(1), "only bootstrap tokens of its own group");
        }
        let server = world.start();
        let name = unique("node");
        let [first, second] = [(); 2].map(|()| server.token_for(&name));
        assert!(cluster.token_secret(&first).is_none());
        cluster.use_token(&second, &pki::node_csr(&name).pem).unwrap();
    }
}

#[test]
#[ignore = "needs Helm: use tests/run"]
fn what_init_writes_for_each_newer_authorizer_renders_with_the_rights_and_files_that_it_needs() {
    let world = World::standalone();
    let plugin = format!("--plugin {}/examples/hetzner/values.yaml", env!("CARGO_MANIFEST_DIR"));
    for (authorizer, flags) in [
        ("approval", "--match sourceAddress=10.0.0.0/8".to_owned()),
        ("tpm", format!("--match endorsementKey={}", "a".repeat(64))),
        ("azure", format!("--match subscription={} --match resourceGroup=nodes", azure::SUBSCRIPTION)),
        ("external", format!("{plugin} --match network=4711 --proof-command hostid")),
    ] {
        let cluster =
            format!("--cluster-name prod --api-server https://api.test --ca-file {}", world.ca.cert.display());
        let steps = world
            .admin(&format!(
                "init --authorizer {authorizer} {flags} {cluster} --server-name join.test --out {authorizer}"
            ))
            .ok();
        assert!(!steps.contains("tofu") && steps.contains("az role assignment") == (authorizer == "azure"), "{steps}");
        let mut helm = command("helm");
        let rendered =
            helm.current_dir(world.path(authorizer)).words("template a chart --values values.yaml").run().ok();
        write(world.path("rendered.yaml"), &rendered);
        assert_eq!(world.admin("config check rendered.yaml -o json").ok().trim(), "[]");
        assert_eq!(rendered.contains("approvallists"), ["approval", "tpm"].contains(&authorizer));
        let all: Vec<Value> = serde_saphyr::from_multiple(&rendered).unwrap();
        assert_eq!(all.iter().any(|object| object["kind"] == "Secret"), authorizer == "tpm");
        let containers =
            &all.iter().find(|it| it["kind"] == "DaemonSet").unwrap()["spec"]["template"]["spec"]["containers"];
        assert_eq!(containers[0]["volumeMounts"].to_string().contains("/tpm"), authorizer == "tpm");
        if authorizer == "external" {
            let mounts: Vec<_> =
                containers[1]["volumeMounts"].as_array().unwrap().iter().map(|it| &it["name"]).collect();
            assert_eq!(mounts, ["plugin", "no-token"]);
            assert_eq!(containers[1]["securityContext"]["runAsUser"], 65533);
            assert_has!(rendered, "socket: /plugin/plugin.sock");
        }
    }
}
