//! What EC2's record of an instance leads to.

use crate::support::aws::Instance;
use crate::support::process::NOWHERE;
use crate::support::*;

#[test]
fn takes_the_name_from_ec2_and_not_from_the_caller_or_a_pattern() {
    let world = World::standalone();
    let server = world.start();
    for name in ["ip-10-0-0-5.eu-west-1.compute.internal", "ip-10-0-0-5.ec2.internal", "i-0abc.ec2.internal"] {
        let instance = world.launch(|instance| instance.dns_name = name.into());
        let reply = server.join_with(&instance, json!({"nodeName": "ip-10-0-0-5.corp.example"})).send().ok();
        assert_eq!(reply["nodeName"], name);
        assert_eq!(reply["providerId"], format!("aws:///eu-west-1a/{}", instance.id));
    }
}

#[test]
fn names_by_instance_id_with_no_need_of_a_dns_name() {
    let mut world = World::standalone();
    world.rule(0, json!({"nodeName": "instanceId"}));
    let instance = world.launch(|instance| instance.dns_name.clear());
    assert_eq!(world.start().join_as(&instance).send().ok()["nodeName"], instance.id);
}

#[test]
fn denies_a_name_that_is_not_valid_rather_than_normalising_it() {
    let world = World::standalone();
    let server = world.start();
    let instance = world.launch(|instance| instance.dns_name = "Node.internal".into());
    server.refuses(server.join_as(&instance), "403 name-not-allowed");
}

#[test]
fn retries_until_the_record_is_whole() {
    let world = World::standalone();
    let server = world.start();
    let whole = Instance::new();
    server.refuses(server.join_as(&whole), "503 machine-not-ready");
    let stages: [fn(&mut Instance); 6] = [
        |instance| instance.state = "stopped".into(),
        |instance| instance.state = "pending".into(),
        |instance| instance.account.clear(),
        |instance| instance.vpc.clear(),
        |instance| instance.address.clear(),
        |instance| instance.dns_name.clear(),
    ];
    for stage in stages {
        let mut partial = whole.clone();
        stage(&mut partial);
        world.ec2.set(&partial);
        server.refuses(server.join_as(&whole), "503 machine-not-ready");
    }
    world.ec2.set(&whole);
    assert_eq!(server.join_as(&whole).send().ok()["nodeName"], whole.dns_name);
}

#[test]
fn denies_terminated_instance_even_one_that_has_joined() {
    let world = World::standalone();
    let server = world.start();
    let instance = world.launch(|_| {});
    server.join_as(&instance).send().ok();
    for state in ["shutting-down", "terminated"] {
        world.ec2.set(&Instance { state: state.into(), ..instance.clone() });
        server.refuses(server.join_as(&instance), "403 machine-gone");
    }
}

#[test]
fn denies_instance_that_ec2_lists_under_another_owner() {
    let world = World::standalone();
    let server = world.start();
    let instance = Instance::new();
    world.ec2.set(&Instance { account: "999999999999".into(), ..instance.clone() });
    server.refuses(server.join_as(&instance), "403 invalid-proof");
}

#[test]
fn stays_up_and_says_why_when_ec2_is_down_from_the_start() {
    let mut world = World::standalone();
    world.environment.push(("AWS_ENDPOINT_URL_EC2", NOWHERE.into()));
    let server = world.start();
    let audit = server.refuses(server.join_as(&Instance::new()), "503 cloud-unavailable");
    assert_has!(audit["cause"], "ec2:DescribeInstances in eu-west-1");
    assert_has!(audit["cause"], "refused");
    assert!(server.is_ready());
}

#[test]
fn retries_when_the_server_has_no_credentials() {
    let mut world = World::standalone();
    world.environment.retain(|(name, _)| !name.contains("ACCESS_KEY"));
    let server = world.start();
    assert_has!(server.refuses(server.join_as(&world.launch(|_| {})), "503 cloud-unavailable")["cause"], "credentials");
}

#[test]
fn no_failure_of_ec2_admits_or_denies() {
    let world = World::standalone();
    let server = world.start();
    let instance = world.launch(|_| {});
    for (failure, cause) in [
        (ec2::error(403, "UnauthorizedOperation", "You are not authorized"), "UnauthorizedOperation"),
        (ec2::error(503, "RequestLimitExceeded", "Request limit exceeded"), "RequestLimitExceeded"),
        (ec2::error(500, "InternalError", "An internal error has occurred"), "InternalError"),
        ((200, "<html>a proxy's page".into()), "DescribeInstances"),
    ] {
        world.ec2.state().failure = Some(failure);
        let audit = server.refuses(server.join_as(&instance), "503 cloud-unavailable");
        assert_has!(audit["cause"], cause);
        assert!(!text(&audit["detail"]).contains(cause));
    }
    world.ec2.state().failure = None;
    server.join_as(&instance).send().ok();
}
