//! A name passes on when its machine is gone, and only then.

use crate::support::aws::{ACCOUNT, Instance};
use crate::support::gce::Google;
use crate::support::*;

on_both_ledgers! {
    fn a_newcomer_takes_over_from_a_terminated_instance_and_from_no_other(world) {
        let server = world.start();
        let old = world.launch(|_| {});
        let name = &old.dns_name;
        let old_pair = server.pair_for(&old);
        let new = world.launch(|it| it.dns_name = name.clone());
        for state in ["running", "stopped", "shutting-down"] {
            world.ec2.set(&Instance { state: state.into(), ..old.clone() });
            server.refuses(server.join_as(&new), "409 name-in-use");
        }
        assert!(!server.denies(name, &old_pair));

        world.ec2.set(&old.terminated());
        let new_pair = server.pair_for(&new);
        until("the old certificate to be cut off", || server.denies(name, &old_pair));
        until("the new one to be known", || !server.denies(name, &new_pair));
        server.refuses(server.join_with(&new, json!({"joinSecret": OTHER_SECRET})), "403 already-joined");
    }

    fn exactly_one_of_racing_successors_wins(world) {
        let server = world.start();
        let old = world.launch(|_| {});
        server.join_as(&old).send().ok();
        world.ec2.set(&old.terminated());
        let calls: Vec<_> = (0..6).map(|_| server.join_as(&world.launch(|it| it.dns_name = old.dns_name.clone()))).collect();
        let statuses = at_once(calls, |call| call.send().status);
        assert_eq!(statuses.iter().filter(|status| **status == 200).count(), 1, "{statuses:?}");
        assert!(statuses.iter().all(|status| [200, 409, 503].contains(status)), "{statuses:?}");
    }

    fn a_voided_secret_stays_void_when_the_name_is_vacated_too(world) {
        let server = world.start();
        let instance = world.launch(|_| {});
        server.join_as(&instance).send().ok();
        let server = world.administer(server, &format!("release {} --cut-off --vacate", instance.dns_name));
        until("the secret to be refused", || server.join_as(&instance).send().status == 403);
        server.refuses(server.join_as(&instance), "403 secret-voided");
        for _ in 0..2 {
            server.join_with(&instance, json!({"joinSecret": OTHER_SECRET})).send().ok();
        }
    }

    fn a_replaced_root_volume_counts_as_a_restart_and_a_new_data_volume_does_not(world) {
        let instance = world.launch(|it| it.launched_at = minutes_ago(50));
        let server = world.rule(0, json!({"newSecretAfterRestart": true})).start();
        server.pair_for(&instance);
        let wiped = |secret: &str| server.join_with(&instance, json!({"joinSecret": secret}));
        server.refuses(wiped(OTHER_SECRET), "403 already-joined");
        server.world.ec2.set(&Instance { root_attached_at: Some(minutes_ago(1)), ..instance.clone() });
        wiped(OTHER_SECRET).send().ok();
        server.refuses(wiped(SECRET), "403 already-joined");
    }

    fn a_rule_can_allow_a_new_secret_after_a_restart_that_the_cloud_confirms(world) {
        let instance = world.launch(|it| it.launched_at = minutes_ago(50));
        let pair = world.start().pair_for(&instance);
        let restarted = Instance { launched_at: minutes_ago(1), ..instance.clone() };
        let wiped = |server: &Server, it: &Instance, secret: &str| server.join_with(it, json!({"joinSecret": secret}));
        let server = world.start();
        assert_has!(server.refuses(wiped(&server, &restarted, OTHER_SECRET), "403 already-joined")["detail"], "nodes release");
        drop(server);

        let server = world.rule(0, json!({"newSecretAfterRestart": true, "joinWindow": "10m"})).start();
        server.refuses(wiped(&server, &instance, OTHER_SECRET), "403 already-joined");
        let long_ago = Instance { launched_at: minutes_ago(20), ..instance.clone() };
        server.refuses(wiped(&server, &long_ago, OTHER_SECRET), "403 already-joined");
        wiped(&server, &restarted, OTHER_SECRET).send().ok();
        until("the old certificate to be cut off", || server.denies(&instance.dns_name, &pair));
        server.refuses(wiped(&server, &restarted, SECRET), "403 already-joined");
    }
}

#[test]
fn a_cloud_that_cannot_be_asked_frees_no_name() {
    let mut world = World::standalone();
    let _sts = world.identify_as("999999999999");
    let server = world.configure(json!({"lifecycle": {"absenceGrace": "1s"}})).start();
    let world = server.world;
    let old = server.world.launch(|_| {});
    server.join_as(&old).send().ok();
    world.ec2.state().instances.clear();
    let new = world.launch(|it| it.dns_name = old.dns_name.clone());
    assert_has!(
        server.refuses(server.join_as(&new), "503 cloud-unavailable")["cause"],
        "credentials are for the account 999999999999"
    );
}

#[test]
fn credentials_that_change_to_another_account_make_no_machine_gone() {
    let mut world = World::standalone();
    let account = std::sync::Arc::new(std::sync::Mutex::new(ACCOUNT));
    let said = account.clone();
    let sts = double::Double::start("127.0.0.1", move |_, _| {
        (200, sts::identity(&format!("arn:aws:sts::{}:assumed-role/masters/i-0abc", said.lock().unwrap())))
    });
    world.environment.push(("AWS_ENDPOINT_URL_STS", sts.url.clone()));
    let server = world.configure(json!({"lifecycle": {"absenceGrace": "2s", "checkInterval": "200ms"}})).start();
    let [dead, running] = [(); 2].map(|()| server.world.launch(|_| {}));
    let pairs = [&dead, &running].map(|instance| server.pair_for(instance));
    server.world.ec2.state().instances.retain(|it| it.id != dead.id);
    until("the server to have asked for its account", || server.denies(&dead.dns_name, &pairs[0]));

    *account.lock().unwrap() = "999999999999";
    server.world.ec2.state().instances.clear();
    until("many rounds", || server.daemon.log().matches("credentials are for the account 999999999999").count() > 12);
    assert!(!server.denies(&running.dns_name, &pairs[1]));
}

#[test]
fn an_absent_machine_is_gone_only_after_the_grace_and_can_come_back() {
    let mut world = World::standalone();
    let _sts = world.identify_as(ACCOUNT);
    world.configure(json!({"lifecycle": {"absenceGrace": "1h", "checkInterval": "200ms"}}));
    let server = world.start();
    let old = world.launch(|_| {});
    let pair = server.pair_for(&old);
    world.ec2.state().instances.clear();
    let new = world.launch(|it| it.dns_name = old.dns_name.clone());
    for _ in 0..2 {
        server.join_as(&new).send().problem("409 name-in-use");
    }
    assert!(!server.denies(&old.dns_name, &pair));
    drop(server);

    world.configure(json!({"lifecycle": {"absenceGrace": "1s"}}));
    let server = world.start();
    until("the machine to count as gone", || server.denies(&old.dns_name, &pair));
    world.ec2.set(&old);
    until("the machine to be back", || !server.denies(&old.dns_name, &pair));
    world.ec2.state().instances.retain(|it| it.id != old.id);
    until("the name to pass on", || server.join_as(&new).send().status == 200);
}

#[test]
fn a_gce_vm_is_gone_once_its_name_has_another_id_unless_it_was_only_renamed() {
    let mut world = World::standalone();
    let google = Google::serve(&mut world);
    let server = world.start();
    let old = google.create(json!({}));
    old.join(&server).send().ok();
    let new = google.create(json!({"name": old.name()}));
    let by_id = old.path().replace(old.name(), text(&old.0["id"]));
    google.state().resources.insert(by_id.clone(), with(&old.0, json!({"name": "renamed", "status": "TERMINATED"})));
    server.refuses(new.join(&server), "409 name-in-use");
    google.state().resources.remove(&by_id);
    new.join(&server).send().ok();
}

#[test]
fn a_name_that_drifts_is_kept_with_a_warning() {
    let world = World::standalone();
    let server = world.start();
    let instance = world.launch(|_| {});
    server.join_as(&instance).send().ok();
    world.ec2.set(&Instance { dns_name: "drifted.internal".into(), ..instance.clone() });
    assert_eq!(server.join_as(&instance).send().ok()["nodeName"], instance.dns_name);
    assert!(server.daemon.log().lines().any(|line| line.contains("WARN") && line.contains("drifted.internal")));
}
