//! `node-join` is killed at each write, and a boot, the timer or `install` comes next.

use std::collections::{BTreeMap, BTreeSet};

use super::machine::{BAD, DROP_IN, Machine, SETTINGS, with_machine};
use crate::support::*;

/// The disk, without what differs from one join to the next. Of a key or a secret, it says only where that was before.
fn summary(machine: &Machine, before: &BTreeMap<String, String>) -> BTreeSet<(String, String)> {
    let general = |text: &str| match text.split_once("-20") {
        Some((start, _)) if text.ends_with("-join.pem") => start.to_owned(),
        _ => text.replace(&*machine.name.borrow(), "NAME"),
    };
    let file = |(path, text): (&String, &String)| {
        if !path.ends_with("-join.pem") && !path.contains("join-secret") {
            return (path.clone(), general(text));
        }
        let earlier = before.iter().find(|(_, earlier)| earlier.trim() == text.trim());
        (general(path), earlier.map_or("new".to_owned(), |(path, _)| general(path)))
    };
    machine.disk().iter().map(file).collect()
}

/// Kills `event` at each of its effects in turn. Whatever comes next must leave a sound node, and by the next timer the
/// same one as if nothing had been killed. `flags` are those that the admin gives to `install`.
fn survives_every_kill(machine: &Machine, flags: &str, event: impl Fn() -> Option<()>) {
    machine.save();
    let before = machine.disk();
    let calls = machine.trace(&event);
    assert!(calls.len() >= 5, "{calls:?}");
    machine.assert_sound("with no kill");
    machine.timer();
    let expected = summary(machine, &before);

    for (index, call) in calls.iter().enumerate() {
        let writes_nothing = index == 0 && call.line.contains("unfinished-install");
        for next in ["install", "boot", "timer"] {
            let case = format!("{next} after a kill at {}", call.line);
            machine.restore();
            machine.kill_at(call, &event);
            // Only the admin can repeat an install that has written nothing, or that has not yet enabled a unit.
            if next != "install" && (!machine.is_enabled() || writes_nothing) {
                break;
            }
            match next {
                "install" => machine.install(flags),
                "boot" => machine.boot(),
                _ => machine.timer().map(drop),
            };
            machine.assert_sound(&case);
            if summary(machine, &before) != expected {
                machine.timer();
                machine.assert_sound(&case);
            }
            let differences = &summary(machine, &before) ^ &expected;
            assert!(differences.is_empty(), "{case}: {differences:#?}\n{}", machine.log.borrow());
            // A secret that is as it was before is the one that the server has.
            if expected.iter().any(|(path, text)| path.ends_with("join-secret") && text == "new") {
                assert_has!(machine.node_join("--force").unwrap().exits(0), "joined as");
            }
        }
    }
}

/// A node that is installed, and whose kubelet runs with a `maxPods` of 10.
fn with_node(servers_max_pods: i64, test: impl FnOnce(&Machine)) {
    with_machine(servers_max_pods, |machine| {
        machine.install("");
        assert_has!(machine.log.borrow(), "joined as");
        machine.set_max_pods(10);
        test(machine);
    });
}

/// A node that has joined by hand, and has no units.
fn with_joined_machine(test: impl FnOnce(&Machine)) {
    with_machine(10, |machine| {
        machine.node_join("").unwrap().exits(0);
        machine.start_kubelet();
        test(machine);
    });
}

/// Installs under a name that the server has not seen.
fn install_under_new_name(machine: &Machine) -> Option<()> {
    machine.name.replace(unique("node"));
    machine.install("")
}

mod mounts {
    mod strace {
        use crate::client::interrupted::*;

        #[test]
        #[ignore = "needs strace and a mount namespace: use tests/run"]
        fn a_first_install_survives_every_kill() {
            with_machine(10, |machine| survives_every_kill(machine, "", || install_under_new_name(machine)));
        }

        #[test]
        #[ignore = "needs strace and a mount namespace: use tests/run"]
        fn an_install_on_a_joined_node_survives_every_kill() {
            with_joined_machine(|machine| survives_every_kill(machine, "", || machine.install("")));
        }

        #[test]
        #[ignore = "needs strace and a mount namespace: use tests/run"]
        fn an_install_with_a_new_flag_survives_every_kill() {
            with_node(10, |machine| {
                machine.install("--kubelet-arg v=1");
                survives_every_kill(machine, "--kubelet-arg v=2", || machine.install("--kubelet-arg v=2"));
            });
        }

        #[test]
        #[ignore = "needs strace and a mount namespace: use tests/run"]
        fn a_join_under_a_new_name_survives_every_kill() {
            with_node(10, |machine| survives_every_kill(machine, "", || install_under_new_name(machine)));
        }

        #[test]
        #[ignore = "needs strace and a mount namespace: use tests/run"]
        fn a_renewal_survives_every_kill() {
            with_node(10, |machine| {
                machine.age(5);
                survives_every_kill(machine, "", || machine.timer().map(drop));
            });
        }

        #[test]
        #[ignore = "needs strace and a mount namespace: use tests/run"]
        fn a_sync_of_good_settings_survives_every_kill() {
            with_node(20, |machine| {
                survives_every_kill(machine, "", || machine.timer().map(|status| assert_eq!(status, 0)));
                assert_eq!(machine.max_pods(), 20);
            });
        }

        #[test]
        #[ignore = "needs strace and a mount namespace: use tests/run"]
        fn a_sync_of_bad_settings_survives_every_kill() {
            with_node(BAD, |machine| {
                survives_every_kill(machine, "", || machine.timer().map(|status| assert_eq!(status, 1)));
                assert_eq!(machine.max_pods(), 10);
            });
        }

        #[test]
        #[ignore = "needs strace and a mount namespace: use tests/run"]
        fn bad_settings_just_after_a_renewal_are_rolled_back_and_reported() {
            with_node(BAD, |machine| {
                machine.age(5);
                assert_eq!(machine.timer(), Some(1), "{}", machine.log.borrow());
                machine.assert_sound("after the timer");
                machine.server.shows("settings_rejected_total 1");
            });
        }

        #[test]
        #[ignore = "needs strace and a mount namespace: use tests/run"]
        fn bad_settings_that_come_with_a_join_at_boot_do_not_keep_the_kubelet_down() {
            for days_left in [5, -5] {
                with_node(BAD, |machine| {
                    machine.age(days_left);
                    machine.boot();
                    machine.assert_sound(&format!("with {days_left} days left"));
                });
            }
        }

        #[test]
        #[ignore = "needs strace and a mount namespace: use tests/run"]
        fn a_kubelet_that_is_down_gets_new_settings_and_keeps_them() {
            with_node(20, |machine| {
                machine.set_max_pods(BAD);
                assert_eq!(machine.timer(), Some(0));
                machine.boot();
                machine.assert_sound("after the timer and a boot");
            });
        }

        #[test]
        #[ignore = "needs strace and a mount namespace: use tests/run"]
        fn the_boot_rolls_back_a_trial_that_was_killed() {
            with_node(BAD, |machine| {
                machine.save();
                let calls = machine.trace(|| machine.timer().map(drop));
                // The trial runs from the write of the new settings to the write that rejects them.
                let rejection = calls.iter().find(|call| call.line.contains("rejected")).unwrap();
                let trial_ends = calls.iter().take_while(|call| call.line != rejection.line).last().unwrap();
                machine.restore();
                machine.kill_at(trial_ends, || machine.timer().map(drop));
                assert_has!(read(machine.path(SETTINGS)), format!("\"maxPods\": {BAD}"));
                machine.boot();
                machine.assert_sound("after the boot");
            });
        }

        #[test]
        #[ignore = "needs strace and a mount namespace: use tests/run"]
        fn install_writes_the_drop_in_that_a_killed_one_did_not() {
            with_joined_machine(|machine| {
                machine.save();
                let calls = machine.trace(|| machine.install(""));
                machine.restore();
                machine.kill_at(calls.iter().find(|call| call.line.contains(DROP_IN)).unwrap(), || machine.install(""));
                assert!(!machine.path(DROP_IN).exists());
                machine.install("");
                assert!(machine.path(DROP_IN).exists());
            });
        }
    }
}
