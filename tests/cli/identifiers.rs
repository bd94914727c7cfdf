//! Commands take whatever identifies a machine, and say only what is true.

use crate::support::*;

on_both_ledgers! {
    fn a_name_in_any_case_an_instance_id_and_a_provider_id_mean_the_same_node(world) {
        let instance = world.launch(|_| {});
        world.start().join_as(&instance).send().ok();
        for given in [instance.dns_name.to_uppercase(), instance.id.clone(), instance.provider_id(), instance.machine()] {
            for command in ["revoke", "show", "release"] {
                let shown: Value = serde_json::from_str(&world.nodes(&format!("{command} {given} -o json")).ok()).unwrap();
                assert_eq!(shown["name"], instance.dns_name, "{command} {given}");
            }
        }
        let explain = format!("explain --config admin.yaml {}", instance.dns_name);
        assert_has!(world.admin(&explain).ok(), "outcome: allow");
    }

    fn an_id_that_is_unknown_changes_nothing(world) {
        drop(world.start());
        for given in ["i-0123456789abcdef0", "aws:///eu-west-1a/i-0123456789abcdef0", "8228233902822758022"] {
            for command in ["release", "release --cut-off", "revoke", "show", "confirm-gone"] {
                assert_has!(world.nodes(&format!("{command} {given}")).exits(1), "no record, Node or recent request");
            }
            assert!(!world.nodes("list").stdout.contains(given));
        }
    }
}

mod cluster {
    use super::*;

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn a_machine_with_no_record_is_found_by_its_node_or_by_its_refusal() {
        let mut world = World::in_own_cluster("127.0.0.1");
        let server = world.rule(0, json!({"match": {"vpc": "vpc-0abc"}})).start();
        let world = server.world;
        let running = world.launch(|_| {});
        world.cluster().register(&running.dns_name, &running.provider_id());
        assert_has!(world.nodes(&format!("adopt {}", running.id)).ok(), "adopted");

        let late = world.launch(|it| it.launched_at = minutes_ago(600));
        server.join_as(&late).send().problem("403 join-window-closed");
        until("its decision", || world.nodes(&format!("release {}", late.id)).code == Some(0));
        server.join_as(&late).send().ok();

        let unmatched = world.launch(|it| it.vpc = "vpc-0bad".into());
        server.join_as(&unmatched).send().problem("403 no-rule-matched");
        for subject in [&unmatched.dns_name, &unmatched.provider_id()] {
            until("its refusal", || world.admin(&format!("why {subject}")).ok().contains("no-rule-matched"));
        }

        // Its proof alone rules this one out, so EC2 is never asked for its name.
        let stranger = world.launch(|it| it.account = "999999999999".into());
        server.join_as(&stranger).send().problem("403 no-rule-matched");
        until("an honest answer", || world.admin(&format!("why {}", stranger.dns_name)).ok().contains(&stranger.id));

        let revoke = || world.nodes(&format!("revoke {}", late.id)).ok();
        assert_has!(revoke(), "Every API server refuses its writes");
        world.cluster().use_webhook(&server.url);
        until("the webhook", || revoke().contains("Every API server denies its requests"));
    }
}
