//! NodeJoin objects.

use crate::support::cluster::NODE_JOINS;
use crate::support::*;

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn one_write_records_the_owner_and_the_fingerprint_that_the_api_server_sees() {
    let world = World::in_shared_cluster();
    let server = world.start();
    let instance = world.launch(|_| {});
    let reply = server.join_as(&instance).send().ok();
    let record = world.cluster().record(&instance.dns_name).unwrap();
    assert_eq!(record["metadata"]["generation"], 1);
    let [client, serving] = [0, 1].map(|index| text(&record["spec"]["certificates"][index]["sha256"]));
    let user = world.cluster().whoami(text(&reply["clientCertificate"]), &pki::ANY_CSR.key);
    assert_eq!(user["extra"]["authentication.kubernetes.io/credential-id"][0], format!("X509SHA256={client}"));
    assert_eq!(pki::sha256(text(&reply["servingCertificate"])), serving);

    let table = world.cluster().kubectl().words("get nodejoin -o wide").arg(&instance.dns_name).run().ok();
    for cell in
        [&instance.machine(), text(&world.config["rules"][0]["name"]), "certificate", &instance.address, "LAST JOIN"]
    {
        assert_has!(table, cell);
    }
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_rejoin_keeps_what_it_does_not_know_and_drops_only_what_has_expired() {
    let world = World::in_shared_cluster();
    let server = world.start();
    let instance = world.launch(|_| {});
    server.join_as(&instance).send().ok();
    let live = json!({"usage": "client", "sha256": "aa", "serial": "01", "expiresAt": minutes_ago(-60), "later": [1]});
    let expired = with(&live, json!({"expiresAt": minutes_ago(1)}));
    let later = json!({"metadata": {"labels": {"team": "a"}}, "spec": {"later": {"a": 1}}, "status": {"later": true}});
    let path = format!("{NODE_JOINS}/{}", instance.dns_name);
    world.cluster().patch(&path, &with(&later, json!({"spec": {"certificates": [expired, live]}})));

    server.join_as(&instance).send().ok();
    let record = world.cluster().get(&path).unwrap();
    assert_eq!(with(&record, later), record);
    assert_eq!(record["spec"]["certificates"][0], live);
    assert_eq!(record["spec"]["certificates"].as_array().unwrap().len(), 3);
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn denies_every_secret_for_a_record_that_has_none() {
    let world = World::in_shared_cluster();
    let server = world.start();
    let instance = world.launch(|_| {});
    server.join_as(&instance).send().ok();
    world.cluster().patch(&format!("{NODE_JOINS}/{}", instance.dns_name), &json!({"spec": {"secretHash": null}}));
    server.refuses(server.join_as(&instance), "403 already-joined");
}
