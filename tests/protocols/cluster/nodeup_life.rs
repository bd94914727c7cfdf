//! A kops node after its first request: nodeup asks again at every boot, with new keys and no join secret.

use crate::support::aws::{Instance, REGION};
use crate::support::nodeup::*;
use crate::support::*;

const REGISTERED: &str = "409 already-registered";

/// Sets the Node's Ready condition, as its kubelet or the node controller would.
fn report(world: &World, name: &str, status: &str, heartbeat: Timestamp) {
    let condition = json!({"type": "Ready", "status": status, "lastHeartbeatTime": heartbeat});
    let patch = json!({"status": {"conditions": [condition]}}).to_string();
    world.cluster().kubectl().args(["patch", "node", name, "--subresource=status", "--patch", &patch]).run().ok();
}

/// Asserts a refusal that records no credential. The reconciler may note meanwhile that a kubelet has reported.
#[track_caller]
fn refuses(server: &Server, call: http::Call, expected: &str) -> Value {
    let credentials = || {
        let of = |record: &Value| ["machine", "certificates", "cutOff"].map(|field| record["spec"][field].clone());
        server.world.records().iter().map(of).collect::<Vec<_>>()
    };
    let before = credentials();
    let reply = call.send();
    reply.problem(expected);
    assert_eq!(credentials(), before);
    server.audit_of(&reply)
}

/// Registers a Node whose kubelet has stopped since, for which kops-controller by itself would issue again.
fn register_and_stop(world: &World, name: &str, instance: &Instance) {
    world.cluster().register(name, &instance.provider_id());
    report(world, name, "Unknown", minutes_ago(5));
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_lost_reply_or_a_warm_pool_may_ask_again_on_any_replica_and_keeps_what_it_had() {
    let mut world = World::in_shared_cluster();
    let kops = KopsOnAws::serve(&mut world);
    let [server, other] = [world.start(), world.start()];
    let instance = world.launch(|_| {});
    let body = certificate_call(0);
    let copied = kops.token(&instance, &body);
    let first = server.bootstrap(&copied, &body).from(&instance.address).send().ok()["Certs"]["kubelet"].take();

    world.ec2.set(&Instance { launched_at: minutes_ago(10_000), ..instance.clone() });
    kops.call(&other, &instance, CONFIG_CALL).send().ok();
    let second = kops.certificate(&other, &instance, 1);
    server.bootstrap(&copied, &body).from(&instance.address).send().ok();
    assert_eq!(world.records()[0]["spec"]["certificates"].as_array().unwrap().len(), 9);
    assert!(!server.denies(&instance.id, text(&first)) && !server.denies(&instance.id, &second));
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_reboot_gets_its_config_without_secrets_and_no_certificate_even_if_the_node_has_been_deleted() {
    let mut world = World::in_shared_cluster();
    let kops = KopsOnAws::serve(&mut world);
    let instance = world.launch(|_| {});
    let server = world.start();
    kops.certificate(&server, &instance, 0);
    register_and_stop(&world, &instance.id, &instance);
    // nodeup mounts the node's volumes between its two calls.
    assert_eq!(
        kops.call(&server, &instance, CONFIG_CALL).send().ok()["nodeConfig"],
        json!({"nodeupConfig": "a: <b>\n"})
    );
    refuses(&server, kops.call(&server, &instance, &certificate_call(1)), REGISTERED);
    report(&world, &instance.id, "True", minutes_ago(0));
    refuses(&server, kops.call(&server, &instance, CONFIG_CALL), REGISTERED);
    drop(server);

    // Each server checks every record as it starts.
    let server = world.start();
    until("the record to note the kubelet", || world.records()[0]["spec"]["mayRepeat"].is_null());
    world.cluster().kubectl().args(["delete", "node", &instance.id]).run().ok();
    refuses(&server, kops.call(&server, &instance, &certificate_call(1)), REGISTERED);
    world.nodes(&format!("revoke {}", instance.id));
    refuses(&server, kops.call(&server, &instance, CONFIG_CALL), "403 revoked");
    assert_eq!(kops.forwarded(), 3);
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_node_with_the_role_api_server_asks_for_nothing_and_is_judged_and_passed_on() {
    let mut world = World::in_shared_cluster();
    let kops = KopsOnAws::serve(&mut world);
    let instance = world.launch(|it| it.launched_at = minutes_ago(10_000));
    let server = world.start();
    let empty = &CONFIG_CALL.replace("true", "false");
    register_and_stop(&world, &instance.id, &instance);
    assert_eq!(kops.call(&server, &instance, empty).send().ok(), json!({"Certs": {}, "nodeConfig": null}));
    report(&world, &instance.id, "True", minutes_ago(0));
    refuses(&server, kops.call(&server, &instance, empty), REGISTERED);
    refuses(&server, kops.call(&server, &instance, empty).from("127.0.0.9"), "403 wrong-source-address");
    assert_eq!((kops.forwarded(), world.records().len()), (2, 0));
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn the_roles_credentials_get_nothing_by_our_own_protocol_either() {
    let mut world = World::in_shared_cluster();
    let kops = KopsOnAws::serve(&mut world);
    world.configure(json!({"signer": {"local": {"certFile": world.ca.cert, "keyFile": world.ca.key}}}));
    let server = world.start();
    let instance = world.launch(|_| {});
    kops.certificate(&server, &instance, 0);
    let request = sts::request(&kops.sts.session_of(&instance, ROLE), REGION, Timestamp::now(), "prod");
    refuses(&server, server.join(&request).from(&instance.address), "403 already-joined");
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_release_lets_it_ask_until_its_kubelet_reports_again() {
    let mut world = World::in_shared_cluster();
    let kops = KopsOnAws::serve(&mut world);
    let server = world.start();
    let instance = world.launch(|_| {});
    let name = &instance.id;
    let stolen = kops.certificate(&server, &instance, 0);
    world.cluster().register(name, &instance.provider_id());
    world.nodes(&format!("release {name} --cut-off")).ok();

    // kops-controller answers 409 while the Node is Ready. Passed on, that would leave the node with no certificate.
    refuses(&server, kops.call(&server, &instance, &certificate_call(1)), "503 name-in-use");
    report(&world, name, "Unknown", minutes_ago(5));
    let _lost = kops.certificate(&server, &instance, 1);
    let fresh = kops.certificate(&server, &instance, 1);
    until("the webhook to have the new certificate", || !server.denies(name, &fresh));
    assert!(server.denies(name, &stolen));

    report(&world, name, "False", minutes_ago(0));
    refuses(&server, kops.call(&server, &instance, &certificate_call(0)), REGISTERED);
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_start_with_no_certificate_that_works_needs_no_release() {
    let mut world = World::in_shared_cluster();
    let kops = KopsOnAws::serve(&mut world);
    let server = world.start();
    let instance = world.launch(|it| it.launched_at = minutes_ago(30));
    kops.certificate(&server, &instance, 0);
    register_and_stop(&world, &instance.id, &instance);
    let expiry = json!([{"op": "replace", "path": "/spec/certificates/0/expiresAt", "value": minutes_ago(10)}]);
    let patch = ["patch", "nodejoin", &instance.id, "--type=json", "--patch", &expiry.to_string()];
    world.cluster().kubectl().args(patch).run().ok();

    // It has not been started since the expiry, so its pods may still be running.
    refuses(&server, kops.call(&server, &instance, &certificate_call(1)), REGISTERED);
    world.ec2.set(&Instance { launched_at: minutes_ago(5), ..instance.clone() });
    kops.certificate(&server, &instance, 1);

    report(&world, &instance.id, "False", minutes_ago(0));
    world.ec2.set(&Instance { launched_at: minutes_ago(1), ..instance.clone() });
    refuses(&server, kops.call(&server, &instance, &certificate_call(0)), REGISTERED);
    drop(server);
    world.rule(0, json!({"newSecretAfterRestart": true}));
    let server = world.start();
    kops.certificate(&server, &instance, 0);
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_name_passes_to_a_new_machine_once_the_old_one_is_gone() {
    let mut world = World::in_shared_cluster();
    let kops = KopsOnAws::serve(&mut world);
    world.rule(0, json!({"nodeName": "privateDnsName"}));
    let server = world.start();
    let old = world.launch(|_| {});
    let name = &old.dns_name;
    let new = world.launch(|it| it.dns_name = name.clone());
    let body = certificate_call(0);
    let call = |it: &Instance| server.bootstrap(&kops.vouch(kops.token(it, &body), it, name), &body).from(&it.address);
    let earlier = call(&old).send().ok()["Certs"]["kubelet"].take();
    world.cluster().register(name, &old.provider_id());
    refuses(&server, call(&new), "503 name-in-use");
    assert_eq!(kops.forwarded(), 1);

    world.ec2.set(&old.terminated());
    assert_has!(call(&new).send().problem("503 name-in-use")["detail"], "while a Node of this name is Ready");
    report(&world, name, "Unknown", minutes_ago(1));
    let later = call(&new).send().ok()["Certs"]["kubelet"].take();
    assert_eq!(world.cluster().node(name), None);
    until("the webhook to have the new certificate", || !server.denies(name, text(&later)));
    assert!(server.denies(name, text(&earlier)));
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_node_from_before_the_server_is_told_to_stop_once_it_is_adopted() {
    let mut world = World::in_shared_cluster();
    let kops = KopsOnAws::serve(&mut world);
    let server = world.start();
    let instance = world.launch(|it| it.launched_at = minutes_ago(10_000));
    register_and_stop(&world, &instance.id, &instance);
    refuses(&server, kops.call(&server, &instance, CONFIG_CALL), "403 join-window-closed");
    world.nodes(&format!("adopt {}", instance.id)).ok();
    refuses(&server, kops.call(&server, &instance, &certificate_call(0)), REGISTERED);
}
