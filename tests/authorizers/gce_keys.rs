//! Google's keys, through rotation and outage.

use crate::support::gce::{Google, KEYS};
use crate::support::*;

#[test]
fn follows_a_rotation_under_a_week_long_cache_header() {
    let mut world = World::standalone();
    let google = Google::serve(&mut world);
    let server = world.start();
    let vm = google.create(json!({}));
    vm.join(&server).send().ok();
    google.state().keys = Some(vec![KEYS[1].jwk.clone()]);
    server.join(&vm.request_with(|claims| KEYS[1].sign(KEYS[1].id, &claims))).from(vm.address()).send().ok();
    server.refuses(vm.join(&server), "403 invalid-proof");
}

#[test]
fn fetches_once_under_max_age_zero_and_seldom_for_made_up_keys() {
    let mut world = World::standalone();
    let google = Google::serve(&mut world);
    google.state().cache_control = "max-age=0";
    let server = world.start();
    let vm = google.create(json!({}));
    for _ in 0..3 {
        vm.join(&server).send().ok();
    }
    assert_eq!(google.state().key_fetches, 1);

    let forged: Vec<_> =
        (0..20).map(|n| server.join(&vm.request_with(|claims| KEYS[1].sign(&n.to_string(), &claims)))).collect();
    at_once(forged, |call| call.send().problem("403 invalid-proof"));
    assert!(google.state().key_fetches <= 5, "{}", google.state().key_fetches);
}

#[test]
fn keeps_the_last_good_keys_through_an_outage_for_a_bounded_time() {
    let mut world = World::standalone();
    let google = Google::serve(&mut world);
    world.configure(json!({"authorizers": {"gce": {"maxKeyAge": "8s"}}}));
    let server = world.start();
    let vm = google.create(json!({}));
    let keys = google.state().keys.take();
    assert_has!(server.refuses(vm.join(&server), "503 cloud-unavailable")["cause"], "Google's keys");
    google.state().keys = keys.clone();
    vm.join(&server).send().ok();

    // An empty set is an outage too, and must not replace the good one.
    google.state().keys = Some(Vec::new());
    let fetches = google.state().key_fetches;
    let mut admitted_after_a_failed_fetch = false;
    let refusal = eventually("the keys to be too old", || {
        let reply = vm.join(&server).send();
        admitted_after_a_failed_fetch |= reply.status == 200 && google.state().key_fetches > fetches;
        (reply.status != 200).then_some(reply)
    });
    refusal.problem("503 cloud-unavailable");
    assert!(admitted_after_a_failed_fetch);
    google.state().keys = keys;
    vm.join(&server).send().ok();
}
