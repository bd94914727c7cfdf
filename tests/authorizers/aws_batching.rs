//! Many instances share few calls, and none spoils another's.

use crate::support::aws::Instance;
use crate::support::*;

/// Joins 60 known instances and an unknown one at once, and returns EC2's calls.
fn storm(world: &World) -> Vec<Vec<String>> {
    let server = world.start();
    let mut instances: Vec<_> = (0..60).map(|_| world.launch(|_| {})).collect();
    instances.insert(30, Instance::new());
    let calls: Vec<_> = instances.iter().map(|instance| server.join_as(instance)).collect();
    let replies = at_once(calls, http::Call::send);
    for (index, (instance, reply)) in instances.iter().zip(replies).enumerate() {
        if index == 30 {
            reply.problem("503 machine-not-ready");
        } else {
            assert_eq!(reply.ok()["nodeName"], instance.dns_name);
        }
    }
    world.ec2.state().calls.clone()
}

#[test]
fn look_ups_are_batched_and_paged() {
    let calls = storm(&World::standalone());
    assert!(calls.len() <= 30, "{calls:?}");
    assert!(calls.iter().any(|call| call.len() > ec2::PAGE), "{calls:?}");
}

#[test]
fn joins_go_on_while_a_zone_outage_fails_calls_that_name_no_instance() {
    let world = World::standalone();
    world.ec2.state().zone_is_down = true;
    storm(&world);
}

#[test]
fn an_instance_in_a_failed_zone_does_not_fail_the_rest_of_its_batch() {
    let world = World::standalone();
    let server = world.start();
    let instances: Vec<_> = (0..40).map(|_| world.launch(|_| {})).collect();
    let failed = &instances[20].id;
    world.ec2.state().zone_is_down = true;
    world.ec2.state().in_failed_zone = vec![failed.clone()];
    let calls: Vec<_> = instances.iter().map(|instance| server.join_as(instance)).collect();
    for (instance, reply) in instances.iter().zip(at_once(calls, http::Call::send)) {
        assert_eq!(reply.status, if instance.id == *failed { 503 } else { 200 }, "{reply:?}");
    }
    assert!(world.ec2.state().calls.iter().any(|call| call.contains(failed) && call.len() > 1));
}
