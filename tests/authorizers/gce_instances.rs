//! What the Compute API's record of a VM leads to.

use crate::support::gce::{Google, Vm, ZONE};
use crate::support::*;

fn world_with(conditions: Value) -> (World, Google) {
    let mut world = World::standalone();
    let google = Google::serve(&mut world);
    world.rule(0, json!({"match": conditions}));
    (world, google)
}

#[test]
fn names_the_node_and_its_serving_certificate_from_the_api() {
    let (world, google) = world_with(json!({"project": "4242"}));
    let interface =
        json!({"networkIP": "127.3.0.1", "ipv6Address": "fd20::5", "accessConfigs": [{"natIP": "127.3.0.2"}]});
    let mut vm = google.create(json!({"name": "web", "hostname": "api.example", "networkInterfaces": [interface]}));
    vm.1 = "example.com:acme";
    google.set(&vm, json!({}));
    let reply = world.start().join(&vm.request()).from("127.3.0.2").send().ok();
    assert_eq!([&reply["nodeName"], &reply["providerId"]], ["web", "gce://example.com:acme/europe-west1-b/web"]);
    assert_eq!(
        pki::alternative_names(text(&reply["servingCertificate"])),
        [
            "web",
            "web.c.acme.example.com.internal",
            "web.europe-west1-b.c.acme.example.com.internal",
            "127.3.0.1",
            "FD20:0:0:0:0:0:0:5"
        ]
    );
    assert_eq!(google.state().calls, [vm.path()], "no rule names a group, so none is looked up");
}

#[test]
fn denies_vm_that_differs_in_any_one_fact() {
    let (world, google) = world_with(
        json!({"network": "projects/host/global/networks/prod", "labels": {"cluster": "prod"}, "zone": "europe-west1-b"}),
    );
    let server = world.start();
    let vm = google.create(json!({}));
    let namesake =
        with(&vm.0["networkInterfaces"][0], json!({"network": "https://x/projects/acme/global/networks/prod"}));
    for (key, change) in [
        ("serviceAccount", json!({"serviceAccounts": [{"email": "other@acme.iam.gserviceaccount.com"}]})),
        ("serviceAccount", json!({"serviceAccounts": null})),
        ("labels.cluster", json!({"labels": {"cluster": "staging"}})),
        ("labels.cluster", json!({"labels": null})),
        ("network", json!({"networkInterfaces": [namesake]})),
    ] {
        google.set(&vm, change);
        assert_has!(server.refuses(vm.join(&server), "403 no-rule-matched")["cause"], format!("{key} is"));
    }
    google.set(&vm, json!({}));
    server.refuses(server.join(&vm.request()).from("127.8.8.8"), "403 wrong-source-address");
    vm.join(&server).send().ok();
}

#[test]
fn only_the_api_can_say_that_a_vm_is_in_a_managed_group() {
    let regional = "regions/europe-west1/instanceGroups/pool";
    let (world, google) = world_with(
        json!({"serviceAccount": null, "instanceGroup": ["workers", regional], "labels": {"cluster": "prod"}}),
    );
    let server = world.start();
    let member = |group: &str, is_managed: bool| {
        let vm = google.create(json!({}));
        google.add_to_group(&vm, group, is_managed);
        vm.join(&server)
    };
    member(&format!("{ZONE}/instanceGroups/workers"), true).send().ok();
    member(regional, true).send().ok();
    server.refuses(member(&format!("{ZONE}/instanceGroups/pool"), true), "403 no-rule-matched");
    server.refuses(member("zones/europe-west1-c/instanceGroups/workers", false), "403 no-rule-matched");
    server.refuses(google.create(json!({})).join(&server), "403 no-rule-matched");

    let created_by = json!({"items": [{"key": "created-by", "value": format!("projects/4242/{ZONE}/instanceGroupManagers/workers")}]});
    server.refuses(google.create(json!({"metadata": created_by})).join(&server), "503 machine-not-ready");
    server.refuses(
        google.create(json!({"metadata": created_by, "creationTimestamp": minutes_ago(3)})).join(&server),
        "403 no-rule-matched",
    );
}

#[test]
fn a_rule_must_name_a_service_account_or_a_group() {
    let (world, _google) = world_with(json!({"serviceAccount": null, "labels": {"cluster": "prod"}}));
    assert_has!(world.start_error(json!({})), "serviceAccount or instanceGroup is required");
    let (world, _google) = world_with(json!({"project": null}));
    assert_has!(world.start_error(json!({})), "project is required");
}

#[test]
fn denies_a_deleted_vms_token_once_another_has_its_name() {
    let (world, google) = world_with(json!({}));
    let server = world.start();
    let vm = google.create(json!({}));
    google.set(&vm, json!({"id": "1", "creationTimestamp": minutes_ago(0)}));
    server.refuses(vm.join(&server), "403 machine-gone");
}

#[test]
fn retries_until_the_record_is_whole() {
    let (world, google) = world_with(json!({}));
    let server = world.start();
    let vm = google.create(json!({}));
    google.state().resources.clear();
    server.refuses(vm.join(&server), "503 machine-not-ready");
    for change in [
        json!({"id": "1", "creationTimestamp": minutes_ago(600)}),
        json!({"status": "TERMINATED"}),
        json!({"status": "STAGING"}),
        json!({"networkInterfaces": [{}]}),
    ] {
        google.set(&vm, change);
        server.refuses(vm.join(&server), "503 machine-not-ready");
    }
}

#[test]
fn the_join_window_counts_from_the_latest_start() {
    let (world, google) = world_with(json!({}));
    let server = world.start();
    let vm = google.create(json!({"creationTimestamp": minutes_ago(600)}));
    server.refuses(vm.join(&server), "403 join-window-closed");
    google.set(&vm, json!({"lastStartTimestamp": minutes_ago(1)}));
    vm.join(&server).send().ok();
}

#[test]
fn a_renamed_vm_keeps_its_nodes_name() {
    let (world, google) = world_with(json!({}));
    let server = world.start();
    let vm = google.create(json!({}));
    vm.join(&server).send().ok();
    let renamed = Vm(with(&vm.0, json!({"name": "renamed"})), vm.1);
    google.set(&renamed, json!({}));
    assert_eq!(renamed.join(&server).send().ok()["nodeName"], vm.name());
}

#[test]
fn no_failure_of_the_api_admits_or_denies() {
    let (world, google) = world_with(json!({}));
    let server = world.start();
    let vm = google.create(json!({}));
    for (failure, cause) in [
        (gce::error(403, "Required 'compute.instances.get' permission"), "compute.instances.get"),
        (gce::error(429, "Rate Limit Exceeded"), "HTTP 429"),
        ((404, "<html>a proxy's page".into()), "HTTP 404"),
        ((200, "{}".into()), "not what the API documents"),
    ] {
        google.state().failure = Some(failure);
        assert_has!(server.refuses(vm.join(&server), "503 cloud-unavailable")["cause"], cause);
    }
    google.state().failure = None;
    google.state().access_token = "ya29.renewed".into();
    server.refuses(vm.join(&server), "503 cloud-unavailable");
    vm.join(&server).send().ok();
    assert!(!server.daemon.log().contains("ya29"));
}

#[test]
fn a_round_spreads_its_calls_over_the_interval() {
    let mut world = World::standalone();
    let google = gce::Google::serve(&mut world);
    let server = world.start();
    for _ in 0..11 {
        google.create(json!({})).join(&server).send().ok();
    }
    drop(server);
    google.state().calls.clear();
    // Only a lower bound, which a slow machine cannot fail.
    let start = std::time::Instant::now();
    let _server = world.start();
    until("one call for each machine", || google.state().calls.len() == 11);
    assert!(start.elapsed().as_secs() >= 2);
}
