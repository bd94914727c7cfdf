//! Replies that EC2 and Compute Engine really gave, served by the doubles.

use crate::support::gce::{Google, Vm, error};
use crate::support::*;

fn data(variable: &str, file: &str) -> String {
    read(format!("{}/{file}", std::env::var(variable).expect("use tests/run")))
}

fn explain(world: &World, provider_id: &str) -> Value {
    serde_json::from_str(&world.admin(&format!("explain --config admin.yaml -o json {provider_id}")).ok()).unwrap()
}

#[test]
#[ignore = "needs recorded replies: use tests/run"]
fn ec2s_replies_give_the_right_facts_and_answers() {
    let mut world = World::standalone();
    world.rule(0, json!({"match": {"account": "200278856672"}, "joinWindow": "unlimited"}));
    let replay =
        |file: &str| world.ec2.state().failure = Some((200, data("AWS_TEST_DATA", &format!("replies/{file}.xml"))));
    for (file, id, name, address, public) in [
        ("filter-one-elastic-ip", "i-8b5739f2", "ip-10-0-0-254.ec2.internal", "10.0.0.254", "54.208.119.197"),
        ("filter-one-public-ip", "i-c72af2f6", "ip-10-0-0-122.ec2.internal", "10.0.0.122", "3.87.216.170"),
        ("nine-instances", "i-c72af2f6", "ip-10-0-0-122.ec2.internal", "10.0.0.122", "3.87.216.170"),
    ] {
        replay(file);
        let found = explain(&world, &format!("aws:///us-east-1e/{id}"));
        assert_eq!(found["facts"]["machine"]["providerId"], format!("aws:///us-east-1e/{id}"));
        assert_has!(found["facts"]["machine"]["addresses"], public);
        assert_eq!(found["result"]["servingNames"], json!([name, address]));
    }
    for (file, provider_id, cause) in [
        ("one-stopped", "aws:///eu-central-1b/i-0a57ceb9adb46abab", "stopped"),
        ("nine-instances", "aws:///us-east-1c/i-09b65a1400b9538ff", "stopped"),
        // This one ran in EC2-Classic, which AWS has since retired.
        ("nine-instances", "aws:///us-east-1e/i-680071e9", "no VPC"),
        ("filter-unknown-id", "aws:///us-east-1e/i-8b5739f2", "not ready yet"),
    ] {
        replay(file);
        assert_has!(world.admin(&format!("explain --config admin.yaml {provider_id}")).exits(1), cause);
    }
}

#[test]
#[ignore = "needs recorded replies: use tests/run"]
fn compute_engines_replies_give_the_right_facts_and_answers() {
    let mut world = World::standalone();
    let google = Google::serve(&mut world);
    let serve = |file: &str| {
        let vm = Vm(serde_json::from_str(&data("GCE_TEST_DATA", &format!("instance-{file}.json"))).unwrap(), "");
        let path = text(&vm.0["selfLink"]).split_once("/v1/").unwrap().1;
        google.state().resources.insert(path.to_owned(), vm.0.clone());
        path.replace("projects/", "gce://").replace("zones/", "").replace("instances/", "")
    };
    let external = explain(&world, &serve("running-external-ip"))["facts"]["machine"].take();
    assert_eq!(external["serviceAccount"], "12340001-compute@developer.gserviceaccount.com");
    assert_eq!(
        [&external["machineType"], &external["network"], &external["labels"]["foo"]],
        ["e2-micro", "default", "bar"]
    );
    assert_eq!(external["addresses"], json!(["10.164.0.2", "34.78.171.82"]));
    let member = explain(&world, &serve("running-group-member"))["facts"]["machine"].take();
    assert_eq!(
        [&member["instanceName"], &member["labels"]["goog-gke-node"]],
        ["gke-gke4-default-pool-4c934268-yzb0", ""]
    );
    let stopped = format!("explain --config admin.yaml {}", serve("terminated-no-account"));
    assert_has!(world.admin(&stopped).exits(1), "TERMINATED");

    // This is the form in which people have reported the API's answer for a project that does not exist.
    assert_has!(world.admin("doctor --config admin.yaml").stdout, "ok       the Compute API in acme");
    google.state().failure = Some(error(404, "The resource 'projects/acme' was not found"));
    assert_has!(world.admin("doctor --config admin.yaml").stdout, "error    the Compute API in acme");
}
