//! `node-authorizer explain`.

use crate::support::gce::Google;
use crate::support::*;

fn explain(world: &World, arguments: &str) -> Value {
    serde_json::from_str(&world.admin(&format!("explain --config admin.yaml -o json {arguments}")).ok()).unwrap()
}

#[test]
fn a_live_instance_its_proof_and_its_facts_all_get_the_servers_answer() {
    let mut world = World::standalone();
    let wrong =
        with(&world.config["rules"][0], json!({"name": "other", "match": {"vpc": "vpc-0other", "tags": {"a": "b"}}}));
    let right = with(
        &world.config["rules"][0],
        json!({"match": {"instanceProfile": "nodes.prod"}, "when": "machine.zone == 'eu-west-1a'"}),
    );
    world.configure(json!({"rules": [wrong, right]}));
    let instance = world.launch(|_| {});
    let live = explain(&world, &format!("{} --region eu-west-1", instance.id));
    assert!(
        live["rules"][0]["checks"]
            .as_array()
            .unwrap()
            .contains(&json!({"fact": "vpc", "expected": "vpc-0other", "seen": "vpc-0abc", "holds": false}))
    );
    assert_eq!([&live["rules"][0]["matches"], &live["rules"][1]["matches"]], [false, true]);
    write(world.path("proof"), instance.proof());
    assert_eq!(explain(&world, "--proof proof --authorizer aws")["result"], live["result"]);
    write(world.path("facts.json"), live["facts"].to_string());
    assert_eq!(explain(&world, "--facts facts.json")["result"], live["result"]);
    assert_eq!(explain(&world, "--facts facts.json --source 192.0.2.1")["result"]["reason"], "wrong-source-address");
    assert_has!(world.admin("explain --config admin.yaml --facts facts.json").ok(), "Rule other: does not match");
    assert!(!world.path("ledger.redb").exists());

    let reply = world.start().join_as(&instance).send().ok();
    assert_eq!(live["result"]["nodeName"], reply["nodeName"]);
    assert_eq!(live["result"]["servingNames"], json!(pki::alternative_names(text(&reply["servingCertificate"]))));
}

#[test]
fn takes_a_gce_vm_or_its_token() {
    let mut world = World::standalone();
    let google = Google::serve(&mut world);
    let vm = google.create(json!({}));
    write(world.path("token"), text(&vm.request()["proof"]));
    for subject in [&format!("gce://acme/europe-west1-b/{}", vm.name()), "--proof token --authorizer gce"] {
        assert_eq!(explain(&world, subject)["result"]["nodeName"], vm.name());
    }
}

#[test]
fn says_what_is_wrong_with_its_input() {
    let world = World::standalone();
    write(world.path("facts.yaml"), "authorizer: aws\nmachine: {acount: 011122223333}\n");
    for (arguments, cause) in [
        ("--facts facts.yaml", "machine.acount: there is no such fact; did you mean \"account\""),
        ("--proof facts.yaml --authorizer aws", "invalid-proof"),
        ("i-0abc", "give --region"),
        ("i-0abc --region eu-west-1", "EC2 does not list it"),
    ] {
        assert_has!(world.admin(&format!("explain --config admin.yaml {arguments}")).exits(1), cause);
    }
}

#[test]
fn the_facts_that_it_prints_give_the_same_answer_as_the_live_machine() {
    let mut world = World::standalone();
    world.rule(0, json!({"when": "machine.instanceProfile.endsWith('/nodes.prod')"}));
    let explain = |subject: &str| -> Value {
        serde_json::from_str(&world.admin(&format!("explain --config admin.yaml -o json {subject}")).ok()).unwrap()
    };
    let live = explain(&world.launch(|_| {}).provider_id());
    assert_eq!(live["result"]["outcome"], "allow");
    for change in [json!({}), json!({"machine": {"instanceProfile": "nodes.prod"}})] {
        write(world.path("facts.json"), with(&live["facts"], change).to_string());
        assert_eq!(explain("--facts facts.json")["result"], live["result"]);
    }
}
