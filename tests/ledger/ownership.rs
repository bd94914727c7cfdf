//! One name, one owner; one machine, one name; a copied proof gets nothing. The same suite runs on both ledgers.

use crate::support::aws::Instance;
use crate::support::world::named;
use crate::support::*;

on_both_ledgers! {
    fn the_owner_gets_back_in_after_a_lost_reply_and_a_restart(world) {
        let instance = world.launch(|_| {});
        // Dropping a server kills it.
        let lost = world.start().join_as(&instance).send().ok();
        let server = world.start();
        server.refuses(server.join_with(&instance, json!({"joinSecret": OTHER_SECRET})), "403 already-joined");
        let again = server.join_as(&instance).send().ok();
        assert_eq!(again["nodeName"], lost["nodeName"]);
    }

    fn denies_copied_proof_even_from_the_machines_own_address(world) {
        let server = world.start();
        let instance = world.launch(|_| {});
        server.join_as(&instance).send().ok();
        server.refuses(server.join_with(&instance, json!({"joinSecret": OTHER_SECRET})), "403 already-joined");
    }

    fn denies_second_claimant_of_a_self_chosen_name(world) {
        let server = world.start();
        let request = named(&unique("node"));
        server.join(&request).send().ok();
        server.refuses(server.join(&with(&request, json!({"joinSecret": OTHER_SECRET}))), "403 already-joined");
    }

    fn refuses_another_machine_the_name_even_with_the_owners_secret(world) {
        let server = world.start();
        let owner = world.launch(|_| {});
        server.join_as(&owner).send().ok();
        let audit = server.refuses(server.join_as(&world.launch(|it| it.dns_name = owner.dns_name.clone())), "409 name-in-use");
        assert_has!(audit["cause"], owner.id);
        assert!(!text(&audit["detail"]).contains(&owner.id));
        server.refuses(server.join(&named(&owner.dns_name)), "409 name-in-use");
    }

    fn the_name_stays_pinned_when_the_rule_changes(world) {
        let instance = world.launch(|_| {});
        world.start().join_as(&instance).send().ok();
        let server = world.rule(0, json!({"nodeName": "instanceId"})).start();
        server.refuses(server.join_with(&instance, json!({"joinSecret": OTHER_SECRET})), "403 already-joined");
        let reply = server.join_as(&instance).send().ok();
        assert_eq!(reply["nodeName"], instance.dns_name);
        assert_has!(pki::x509(text(&reply["clientCertificate"]), "-subject"), instance.dns_name);
    }

    fn a_machine_that_has_a_name_needs_none_from_the_cloud(world) {
        let server = world.start();
        let instance = world.launch(|_| {});
        server.join_as(&instance).send().ok();
        world.ec2.set(&Instance { dns_name: String::new(), ..instance.clone() });
        assert_eq!(server.join_as(&instance).send().ok()["nodeName"], instance.dns_name);
    }

    fn denies_a_pinned_name_that_has_become_reserved(world) {
        // The brake counts every record, so this needs a ledger of its own.
        if world.config["kubernetes"].is_object() {
            world = World::in_own_cluster("127.0.0.1");
        }
        let instance = world.launch(|_| {});
        world.start().join_as(&instance).send().ok();
        world.configure(json!({"cluster": {"reservedNames": instance.dns_name}})).rule(0, json!({"nodeName": "instanceId"}));
        let server = world.start();
        server.refuses(server.join_as(&instance), "403 name-not-allowed");
    }

    fn the_join_window_binds_the_first_join_only(world) {
        let server = world.start();
        let instance = world.launch(|_| {});
        server.join_as(&instance).send().ok();
        let aged = Instance { launched_at: minutes_ago(600), ..instance };
        world.ec2.set(&aged);
        server.join_as(&aged).send().ok();
    }

    fn exactly_one_of_racing_claimants_wins(world) {
        let server = world.start();
        for _ in 0..3 {
            let request = named(&unique("contested"));
            let calls = (0..10).map(|claimant| server.join(&with(&request, json!({"joinSecret": format!("{SECRET}{claimant}")}))));
            let mut statuses: Vec<_> = at_once(calls, |call| call.send().status);
            statuses.sort();
            assert_eq!(statuses, [200, 403, 403, 403, 403, 403, 403, 403, 403, 403]);
        }
    }

    fn a_machine_that_never_stops_asking_is_slowed(world) {
        let request = with(&named(&unique("looping")), json!({"servingCsr": pki::ANY_CSR.pem}));
        let server = world.rule(1, json!({"servingCertificate": true})).start();
        for _ in 0..64 {
            server.join(&request).send().ok();
        }
        server.refuses(server.join(&request), "429 rate-limited");
        server.join(&named(&unique("bystander"))).send().ok();
    }
}
