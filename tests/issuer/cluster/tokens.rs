//! A token is good for one node, once.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::support::cluster::{CSRS, NODE_JOINS};
use crate::support::pki::{P256, csr, node_csr};
use crate::support::world::named;
use crate::support::*;

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_token_gets_its_own_nodes_certificate_for_one_key() {
    let world = World::in_shared_cluster();
    let name = unique("node");
    let server = world.start();
    let cluster = world.cluster();
    let token = server.token_for(&name);
    let own = node_csr(&name);
    let certificate = cluster.use_token(&token, &own.pem).unwrap();
    assert_eq!(cluster.whoami(&certificate, &own.key)["username"], format!("system:node:{name}"));
    assert_eq!(cluster.use_token(&token, &node_csr(&name).pem), Err("TokenAlreadyUsed".into()));
    // A kubelet that restarts asks again with the key that it saved.
    cluster.use_token(&token, &own.pem).unwrap();
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn of_racing_keys_on_two_replicas_one_is_certified() {
    race(&World::in_shared_cluster());
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn of_racing_keys_one_is_certified_by_the_controller_manager() {
    race(World::in_own_cluster("127.0.0.1").configure(json!({"signer": {"local": null, "kubernetes": {}}})));
}

fn race(world: &World) {
    let server = world.start();
    let _other = world.start();
    let name = unique("node");
    let token = server.token_for(&name);
    let verdicts = at_once((0..6).map(|_| node_csr(&name)), |csr| world.cluster().use_token(&token, &csr.pem));
    let denials: Vec<_> = verdicts.into_iter().filter_map(Result::err).collect();
    assert_eq!(denials, ["TokenAlreadyUsed"; 5]);
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_token_is_spent_and_its_certificate_recorded_if_someone_else_approves_first() {
    let mut world = World::in_own_cluster("127.0.0.1");
    let server = world.configure(json!({"webhook": {"admission": false}})).start();
    let cluster = server.world.cluster();
    let token = server.token_for("node");
    server.daemon.signal("STOP");
    let filed = cluster.file_csr(&token, &node_csr("node").pem, json!({}));
    cluster.shell(&format!("kubectl certificate approve {}", text(&filed.ok()["metadata"]["name"]))).ok();
    cluster.verdict(&filed).unwrap();
    server.daemon.signal("CONT");
    until("the certificate to be recorded", || {
        cluster.record("node").unwrap()["spec"]["certificates"][1]["sha256"].is_string()
    });
    assert_eq!(cluster.use_token(&token, &node_csr("node").pem), Err("TokenAlreadyUsed".into()));
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn denies_any_other_nodes_certificate_and_is_not_spent_by_asking() {
    let world = World::in_shared_cluster();
    let name = unique("node");
    let neighbour = unique("neighbour");
    let server = world.start();
    let cluster = world.cluster();
    let token = server.token_for(&name);
    let _ = server.token_for(&neighbour);
    for victim in ["control-plane-1", &neighbour] {
        assert_eq!(cluster.use_token(&token, &node_csr(victim).pem), Err("WrongNode".into()));
    }
    cluster.use_token(&token, &node_csr(&name).pem).unwrap();
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn denies_a_request_for_more_than_a_kubelet_needs() {
    let world = World::in_shared_cluster();
    let name = unique("node");
    let server = world.start();
    let cluster = world.cluster();
    let token = server.token_for(&name);
    let subject = format!("/O=system:nodes/CN=system:node:{name}");
    for (csr, spec) in [
        (csr(P256, &format!("{subject}/CN=system:node:control-plane-1"), ""), json!({})),
        (csr(P256, &format!("{subject}/O=admins"), ""), json!({})),
        (csr(P256, &subject.replace("system:nodes", "admins"), ""), json!({})),
        (csr(P256, &subject, "-addext subjectAltName=DNS:kubernetes"), json!({})),
        (csr("rsa:1024", &subject, ""), json!({})),
        (node_csr(&name), json!({"usages": ["digital signature", "client auth", "server auth"]})),
    ] {
        assert_eq!(cluster.verdict(&cluster.file_csr(&token, &csr.pem, spec)), Err("NotAKubeletRequest".into()));
    }
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_new_token_replaces_the_last_even_if_its_secret_lingers() {
    let world = World::in_shared_cluster();
    let name = unique("node");
    let server = world.start();
    let cluster = world.cluster();
    let old = server.token_for(&name);
    // Put back below, as if its deletion had failed.
    let secret = cluster.token_secret(&old).unwrap();
    let new = server.token_for(&name);
    assert_eq!(cluster.token_secret(&old), None);

    let lingering =
        with(&with(&secret, json!({"metadata": null})), json!({"metadata": {"name": secret["metadata"]["name"]}}));
    let filed = eventually("a request by the old token", || {
        cluster.call("/api/v1/namespaces/kube-system/secrets").json(&lingering).send();
        Some(cluster.try_csr(&old, &node_csr(&name).pem, json!({}))).filter(|reply| reply.status != 401)
    });
    assert_eq!(cluster.verdict(&filed), Err("TokenReplaced".into()));
    cluster.use_token(&new, &node_csr(&name).pem).unwrap();
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn leaves_other_peoples_requests_alone() {
    let world = World::in_shared_cluster();
    let name = unique("node");
    let server = world.start();
    let cluster = world.cluster();
    let token = server.token_for(&name);
    let spec = json!({
        "request": BASE64_STANDARD.encode(node_csr(&name).pem), "signerName": "kubernetes.io/kube-apiserver-client-kubelet",
        "usages": ["digital signature", "client auth", "code signing"],
    });
    let foreign = unique("admins");
    cluster.create(CSRS, &json!({"metadata": {"name": foreign}, "spec": spec}));
    // The watch delivers in order, so the approver has seen the first once it has decided on the second.
    cluster.use_token(&token, &node_csr(&name).pem).unwrap();
    assert_eq!(cluster.get(&format!("{CSRS}/{foreign}")).unwrap()["status"], json!({}));
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn an_unused_token_is_cleaned_up_at_expiry_with_no_token_cleaner() {
    let mut world = World::in_shared_cluster();
    let name = unique("node");
    let server = world.rule(1, json!({"tokenTtl": "3s"})).start();
    let cluster = server.world.cluster();
    let _replaced = server.token_for(&name);
    let token = server.token_for(&name);
    until("the record to forget its tokens", || {
        let record = cluster.record(&name).unwrap();
        record["spec"]["token"].is_null() && record["spec"]["replacedTokens"].is_null()
    });
    assert_eq!(cluster.token_secret(&token), None);
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn the_secret_stays_until_the_kubelet_has_reported_anew() {
    let mut world = World::in_shared_cluster();
    let name = unique("node");
    let clock = unique("clock");
    let server = world.rule(1, json!({"tokenTtl": "1h"})).start();
    let cluster = server.world.cluster();
    let token = server.token_for(&name);
    // The machine first joined long ago, and its certificates have expired and left the record.
    cluster.patch(&format!("{NODE_JOINS}/{name}"), &json!({"spec": {"joinedAt": minutes_ago(100_000)}}));
    let status = |minutes| json!({"status": {"conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": minutes_ago(minutes)}]}});
    // An earlier kubelet's heartbeat, by a clock that ran ahead.
    cluster.create("/api/v1/nodes", &with(&status(-30), json!({"metadata": {"name": name}})));
    cluster.use_token(&token, &node_csr(&name).pem).unwrap();
    assert!(cluster.record(&name).unwrap()["spec"]["token"]["earlierHeartbeat"].is_string());

    // Two clean-ups in turn, each shown by another token's end, so a whole one has run since the approval.
    for _ in 0..2 {
        let other = server.token_for(&clock);
        cluster.patch(&format!("{NODE_JOINS}/{clock}"), &json!({"spec": {"token": {"expiresAt": minutes_ago(1)}}}));
        until("a clean-up", || cluster.token_secret(&other).is_none());
    }
    assert!(cluster.token_secret(&token).is_some());
    cluster.patch(&format!("/api/v1/nodes/{name}/status"), &status(0));
    until("the Secret to go", || cluster.token_secret(&token).is_none());
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn the_curl_route_gives_a_kubeconfig_that_kubectl_takes() {
    let world = World::in_shared_cluster();
    let server = world.start();
    let instance = world.launch(|_| {});
    let call = |secret: &str| {
        server
            .call("/v1/kubeconfig/aws")
            .from(&instance.address)
            .header(&format!("Join-Secret: {secret}"))
            .post(instance.proof())
    };
    let reply = call(SECRET).send();
    assert_eq!(reply.status, 200, "{reply:?}");
    let provider_id = format!("aws:///eu-west-1a/{}", instance.id);
    let headers = ["node-name", "provider-id", "node-taints", "cache-control"].map(|name| reply.header(name).unwrap());
    assert_eq!(headers, [&instance.dns_name, &provider_id, "", "no-store"]);
    write(world.path("kubeconfig"), &reply.body);
    let whoami = || world.cluster().kubectl_with(&world.path("kubeconfig")).words("auth whoami").run().stdout;
    until("the token to be known", || whoami().contains("system:bootstrappers:node-authorizer"));
    server.refuses(call(OTHER_SECRET), "403 already-joined");
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_rule_or_a_missing_signer_limits_the_kind_of_credential() {
    let mut world = World::in_shared_cluster();
    let token = with(&named(&unique("node")), json!({"credential": "token"}));
    let server = world.rule(1, json!({"credentials": "certificate"})).start();
    server.refuses(server.join(&token), "403 credential-not-allowed");
    drop(server);
    let server = world.rule(1, json!({"credentials": null})).configure(json!({"signer": null})).start();
    server.refuses(server.join(&named(&unique("node"))), "403 credential-not-allowed");
    server.join(&token).send().ok();
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn denies_a_request_that_was_filed_after_its_tokens_expiry() {
    let world = World::in_own_cluster("127.0.0.1");
    let name = "a";
    let cluster = world.cluster();
    let token = world.start().token_for(name);
    let filed = cluster.file_csr(&token, &node_csr(name).pem, json!({}));
    cluster.patch(&format!("{NODE_JOINS}/{name}"), &json!({"spec": {"token": {"expiresAt": minutes_ago(1)}}}));
    // Otherwise the reconciler could forget the token first, and the reason would be another.
    cluster.kubectl().words("delete rolebinding node-authorizer --namespace kube-system").run().ok();
    let server = world.start();
    assert_eq!(cluster.verdict(&filed), Err("TokenExpired".into()));
    server.join(&with(&named("b"), json!({"credential": "token"}))).send().problem("503 signer-unavailable");
}
