//! Who signs an approved CSR, and for how long.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::support::cluster::{CSRS, Cluster};
use crate::support::pki::{CLIENT, P256, csr, node_csr, spec};
use crate::support::*;

/// How long the certificate lasts from now, to the nearest hour.
fn hours(certificate: &str) -> i64 {
    (pki::validity(certificate)[1].as_second() - Timestamp::now().as_second() + 1800) / 3600
}

fn serving_certificate(cluster: &Cluster, pair: &str, name: &str) -> String {
    let request =
        csr(P256, &format!("/O=system:nodes/CN=system:node:{name}"), &format!("-addext subjectAltName=DNS:{name}"));
    cluster.verdict(&cluster.file_as(pair, &request.pem, "server")).unwrap()
}

/// Puts a running node on record, and returns its name and its pair.
fn adopt(world: &World) -> (String, String) {
    let instance = world.launch(|_| {});
    let pair = world.ca.issue(spec(&format!("/O=system:nodes/CN=system:node:{}", instance.dns_name), CLIENT));
    world.cluster().register(&instance.dns_name, &instance.provider_id());
    world.nodes(&format!("adopt {}", instance.dns_name)).ok();
    (instance.dns_name, pair.pem() + &read(&pair.key))
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn one_replica_signs_and_records_each_certificate_for_its_rules_lifetime_with_no_controller_manager() {
    let mut world = World::in_own_cluster("127.0.0.1");
    world.rule(0, json!({"certificateTtl": "24h"}));
    let cluster = world.cluster();
    cluster.controller_manager().signal("STOP");
    let servers = [(); 3].map(|()| world.start());
    let [by_certificate, by_token] = [(); 2].map(|()| world.launch(|_| {}));
    let name = &by_certificate.dns_name;
    let renewed = cluster.rotate(&servers[0].pair_for(&by_certificate), name).unwrap();
    let token = servers[1].join_with(&by_token, json!({"credential": "token"})).send().ok()["token"].take();
    let first = cluster.use_token(text(&token), &node_csr(&by_token.dns_name).pem).unwrap();
    let serving = serving_certificate(cluster, &renewed, name);
    assert!(pki::verifies(&serving, &world.ca.cert, "sslserver") && pki::alternative_names(&serving).len() == 1);

    for (node, certificate) in [(name, &renewed), (name, &serving), (&by_token.dns_name, &first)] {
        assert!((21..=24).contains(&hours(certificate)), "{}", hours(certificate));
        assert_has!(cluster.record(node).unwrap().to_string(), pki::sha256(certificate));
    }
    servers.iter().for_each(|server| server.shows("csr_backlog 0"));
    // The join gave two certificates, and then each request one.
    assert_eq!(cluster.record(name).unwrap()["spec"]["certificates"].as_array().unwrap().len(), 4);
    assert_eq!(cluster.shell("kubectl get csr").ok().matches("Approved,Issued").count(), 3);

    // A replica dies after its claim, and another after it has written the certificate.
    drop(servers);
    let paths = [(); 2].map(|()| {
        format!("{CSRS}/{}", text(&cluster.file_as(&renewed, &node_csr(name).pem, "client").ok()["metadata"]["name"]))
    });
    let claim = json!({"conditions": [{"type": "NodeAuthorizerSigning", "status": "True"}]});
    let written = json!({"certificate": BASE64_STANDARD.encode(&first)});
    for (path, status) in paths.iter().zip([claim, written]) {
        cluster.patch(&format!("{path}/status"), &json!({"status": status}));
    }
    let _server = world.start();
    for path in &paths {
        let status = eventually("another replica to finish", || {
            Some(cluster.get(path)?["status"].take()).filter(|status| status["conditions"][0]["type"] == "Approved")
        });
        assert!(status["certificate"].is_string() && status["conditions"][1].is_null());
    }
    assert_eq!(cluster.record(name).unwrap()["spec"]["certificates"].as_array().unwrap().len(), 5);
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_node_that_cannot_join_again_keeps_the_clusters_lifetime_and_a_lost_right_stops_no_renewal() {
    let mut world = World::in_own_cluster("127.0.0.1");
    let server = world.start_enforcing();
    let cluster = world.cluster();
    let (adopted, adopteds) = adopt(&world);
    let [worker, control_plane] = [(); 2].map(|()| world.launch(|_| {}));
    let [workers, control_planes] = [&worker, &control_plane].map(|instance| server.pair_for(instance));
    cluster.register(&control_plane.dns_name, "");
    cluster.label(&control_plane.dns_name, "node-role.kubernetes.io/control-plane", "");
    let renew = |cluster: &Cluster| {
        let all = [(&workers, &worker.dns_name), (&control_planes, &control_plane.dns_name), (&adopteds, &adopted)];
        all.map(|(pair, name)| hours(&cluster.rotate(pair, name).unwrap()))
    };
    assert!(matches!(renew(cluster), [648..=720, 8700..=8760, 8700..=8760]));

    drop(server);
    world.rule(0, json!({"certificateTtl": "10h"}));
    let (server, cluster) = (world.start_enforcing(), world.cluster());
    assert!(matches!(renew(cluster), [9..=10, 9..=10, 9..=10]));

    cluster.shell("kubectl get clusterrole node-authorizer -o yaml | grep -v ' sign$' | kubectl replace -f -").ok();
    until("the controller manager to sign", || {
        assert!(hours(&cluster.rotate(&workers, &worker.dns_name).unwrap()) <= 10);
        server.metrics().contains("reason=\"SignerFailed\"} 1")
    });
    let why = || world.admin(&format!("why {}", worker.dns_name)).stdout;
    until("the decision log to have it", || why().contains("it is left to the controller manager"));
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn with_no_key_the_controller_manager_is_asked_for_the_lifetime_and_its_silence_is_named() {
    let mut world = World::in_own_cluster("127.0.0.1");
    let signer = world.config["signer"].clone();
    world.configure(json!({"signer": null})).rule(0, json!({"certificateTtl": "24h"}));
    let (server, cluster) = (world.start_enforcing(), world.cluster());
    let instance = world.launch(|_| {});
    let (name, request) = (&instance.dns_name, node_csr(&instance.dns_name));
    let token = server.join_with(&instance, json!({"credential": "token"})).send().ok()["token"].take();
    let first = cluster.use_token(text(&token), &request.pem).unwrap() + &request.key;
    let all = [cluster.rotate(&first, name).unwrap(), serving_certificate(cluster, &first, name), first.clone()];
    assert_eq!(all.map(|certificate| hours(&certificate)), [24; 3]);

    cluster.controller_manager().signal("STOP");
    let waiting = cluster.file_as(&first, &node_csr(name).pem, "client");
    until("why to say so", || {
        world.admin(&format!("why {name}")).stdout.contains("may have no signing key; this server has no CA key")
    });
    assert_has!(
        world.admin("doctor --config admin.yaml").stdout,
        "error    approved CSRs are signed: the controller manager may"
    );

    drop(server);
    world.configure(json!({"signer": signer}));
    let _server = world.start();
    assert!(hours(&world.cluster().verdict(&waiting).unwrap()) <= 24);
}
