//! One replica's clock is ahead, behind, or corrected while it runs.

use crate::support::clock::Clock;
use crate::support::cluster::NODE_JOINS;
use crate::support::pki::node_csr;
use crate::support::world::named;
use crate::support::*;

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_replica_that_is_minutes_off_leaves_the_work_to_the_others_until_it_is_corrected() {
    let world = World::in_own_cluster("127.0.0.1");
    let cluster = world.cluster();
    let good = world.start();
    let (wrong, clock) = Clock::start_server(&world, 330);
    for seconds in [330, -330, 40 * DAY] {
        clock.set(seconds);
        until("the skew to show", || (wrong.gauge("clock_skew_seconds") - seconds).abs() < 9);
        assert_has!(wrong.call("/readyz").send().body, "the clock is wrong");
        let name = unique("node");
        // The other replica may still be tidying the last round's record, so only this name's is checked.
        let reply = wrong.join(&named(&name)).send();
        let problem = reply.problem("503 clock-skew");
        let audit = wrong.audit_of(&reply);
        assert_eq!((&audit["reason"], &audit["detail"]), (&problem["reason"], &problem["detail"]));
        assert!(cluster.get(&format!("{NODE_JOINS}/{name}")).is_none());
        cluster.use_token(&good.token_for(&name), &node_csr(&name).pem).unwrap();
        if seconds == 330 {
            until("the log", || wrong.daemon.log().contains("this replica's clock is wrong"));
            until("the other replica to notice", || good.gauge("clock_skew_seconds") < -320);
            until("doctor", || {
                world.admin("doctor --config admin.yaml").stdout.contains("seconds ahead of another clock")
            });
        }
        assert!(good.is_ready());

        clock.set(0);
        until("the replica to be ready", || wrong.is_ready());
        wrong.join(&named(&name)).send().ok();
    }
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_replica_that_is_a_little_ahead_honours_a_token_for_its_whole_lifetime() {
    let mut world = World::in_own_cluster("127.0.0.1");
    world.rule(1, json!({"tokenTtl": "2m"}));
    let cluster = world.cluster();
    let token = world.start().token_for("a");
    let (ahead, _clock) = Clock::start_server(&world, 150);
    until("the warning", || ahead.daemon.log().contains("clock differs") && ahead.is_ready());

    // The end of another token shows that a clean-up has run.
    let other = ahead.token_for("b");
    cluster.patch(&format!("{NODE_JOINS}/b"), &json!({"spec": {"token": {"expiresAt": minutes_ago(1)}}}));
    until("a clean-up", || cluster.token_secret(&other).is_none());
    assert!(cluster.token_secret(&token).is_some());
    cluster.use_token(&token, &node_csr("a").pem).unwrap();
}
