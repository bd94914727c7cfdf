//! What an admin's command writes does not depend on the clock of the host that runs it.

use crate::support::clock::Clock;
use crate::support::world::named;
use crate::support::*;

const HOUR: i64 = 3600;

/// Runs a `nodes` command on a laptop whose clock is this many seconds ahead, and returns its JSON.
fn on_a_laptop(world: &World, seconds: i64, arguments: &str) -> Value {
    let mut admin = world.admin_command(&format!("nodes {arguments} -o json --config admin.yaml"));
    Clock::preload(world, &mut admin, seconds);
    serde_json::from_str(&admin.run().ok()).unwrap()
}

/// Asserts that a time is this many seconds after some moment since `start`. The API server gives whole seconds.
#[track_caller]
fn assert_after(time: &Value, seconds: i64, start: Timestamp) {
    let time = text(time).parse::<Timestamp>().unwrap().as_second() - seconds;
    assert!((start.as_second() - 2..=Timestamp::now().as_second() + 2).contains(&time), "{time} is not after {start}");
}

on_both_ledgers! {
    fn a_release_from_a_fast_laptop_that_keeps_the_secret_opens_no_window(world) {
        let server = world.start();
        let name = unique("node");
        server.join(&named(&name)).send().ok();
        world.nodes(&format!("revoke {name}")).ok();
        on_a_laptop(&world, 600, &format!("release {name} --keep-secret"));
        let copied = with(&named(&name), json!({"joinSecret": OTHER_SECRET}));
        server.refuses(server.join(&copied), "403 already-joined");
        assert_eq!(on_a_laptop(&world, 0, &format!("show {name}"))["record"]["releasedUntil"], Value::Null);
        server.join(&named(&name)).send().ok();
    }

    fn a_records_times_are_the_servers(world) {
        let server = world.start();
        for seconds in [2 * HOUR, -2 * HOUR] {
            let (name, start) = (unique("node"), Timestamp::now());
            server.join(&named(&name)).send().ok();
            on_a_laptop(&world, seconds, &format!("revoke {name}"));
            on_a_laptop(&world, seconds, &format!("release {name} --vacate --window 3m"));
            let shown = on_a_laptop(&world, seconds, &format!("show {name}"));
            assert_eq!(shown["state"], "released");
            for path in ["/history/0/at", "/history/1/at", "/goneAt"] {
                assert_after(shown["record"].pointer(path).unwrap(), 0, start);
            }
            assert_after(&shown["record"]["releasedUntil"], 180, start);
        }
    }
}

#[test]
fn approvals_lapse_by_the_servers_clock() {
    let world = World::standalone();
    let _server = world.start();
    let start = Timestamp::now();
    let [first, second] = ["aaaaa-aaaaa-aaaaa-aaaaa-aaaaa", "bbbbb-bbbbb-bbbbb-bbbbb-bbbbb"];
    on_a_laptop(&world, -2 * HOUR, &format!("approve {first} --name a --valid-for 1h"));
    // By this laptop's clock the first approval has lapsed, and a write would drop it.
    on_a_laptop(&world, 2 * HOUR, &format!("approve {second} --name b"));
    on_a_laptop(&world, 2 * HOUR, &format!("reject {second}"));
    let list = on_a_laptop(&world, 2 * HOUR, "pending");
    assert_after(&list["approved"][first]["until"], HOUR, start);
    assert_after(&list["rejected"][second]["until"], 7 * DAY, start);
}
