//! The approval list that a release stored. Its entries lapse, so each test meets them at the age that they had then.

use super::*;
use crate::support::clock::Clock;

pub const APPROVAL_LIST: &str = "/apis/nodeauthorizer.dev/v1/approvallists/default";
const ANOTHER_APPROVAL: &str = "nodes approve 00000-00000-00000-00000-00000 --name another --config admin.yaml";

#[test]
fn the_file_keeps_every_entry_through_a_read_and_a_write() {
    for fixture in saved_as("pending.json") {
        let saved = read_json(&fixture);
        let world = ledger::world_with_file(fixture.parent().unwrap());
        let back_then = |line: &str| {
            let mut admin = world.admin_command(line);
            Clock::preload(&world, &mut admin, -age_of(&saved).as_secs());
            admin.run().ok()
        };
        back_then(ANOTHER_APPROVAL);
        let current = serde_json::from_str(&back_then("nodes pending -o json --config admin.yaml")).unwrap();
        assert_kept(&fixture, &fields("", &saved, Lists::Fixed), &fields("", &current, Lists::Fixed));
    }
}

/// The fingerprint and the entry in one part of a list, such as `approved`.
fn only_entry<'a>(list: &'a Value, part: &str) -> (&'a String, &'a Value) {
    list[part].as_object().unwrap().iter().next().unwrap()
}

fn age_of(list: &Value) -> jiff::SignedDuration {
    minutes_ago(0).duration_since(text(&only_entry(list, "pending").1["lastAskedAt"]).parse().unwrap())
}

mod cluster {
    use super::*;

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn the_object_keeps_every_entry_and_admits_only_the_approved_machine() {
        for fixture in saved_as("approvallist.json") {
            let mut world = World::in_own_cluster("127.0.0.1");
            world.only("approval", json!({}), json!({})).rule(0, json!({"sourceAddress": "127.0.0.1"}));
            let saved = read_json(&fixture);
            let mut list = moved_by(&saved["spec"], age_of(&saved["spec"])).to_string();
            // No key was saved, so new machines take the places of those in the list.
            for part in ["approved", "pending", "rejected"] {
                list = list.replace(only_entry(&saved["spec"], part).0, &machines::fingerprint(&world.path(part)));
            }
            let list: Value = serde_json::from_str(&list).unwrap();
            let object = with(&saved, json!({"metadata": {"resourceVersion": null}, "spec": null}));
            let cluster = world.cluster();
            cluster.create(APPROVAL_LIST.trim_end_matches("/default"), &with(&object, json!({"spec": list})));

            world.admin(ANOTHER_APPROVAL).ok();
            let current = cluster.get(APPROVAL_LIST).unwrap()["spec"].take();
            assert_kept(&fixture, &fields("", &list, Lists::Fixed), &fields("", &current, Lists::Fixed));

            let server = world.start();
            let join = |part: &str| server.node_join(part, "--authorizer approval");
            assert_has!(join("approved").run().exits(0), "joined as expected");
            assert_has!(join("rejected").run().exits(3), "approval-rejected");
            let waiting = process::Daemon::start(&mut join("pending"), &world.path(""));
            until("the machine to wait", || waiting.log().contains("is waiting for the admin"));
        }
    }

    /// A copy in which every time is this much later.
    fn moved_by(value: &Value, shift: jiff::SignedDuration) -> Value {
        match (value.as_object(), value.as_str().and_then(|text| text.parse::<Timestamp>().ok())) {
            (Some(map), _) => map.iter().map(|(key, value)| (key.clone(), moved_by(value, shift))).collect(),
            (_, Some(time)) => json!(time + shift),
            _ => value.clone(),
        }
    }
}
