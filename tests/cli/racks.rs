//! Enrolled machines: their joins, their retirement, and what a restore does to them.

use std::time::Duration;

use crate::support::fleet::Member;
use crate::support::storm::{Storm, Target};
use crate::support::world::named;
use crate::support::*;

fn enroll(world: &mut World, count: usize) -> Vec<Member> {
    world.only("approval", json!({}), json!({})).rule(0, json!({"sourceAddress": "127.0.0.0/8"}));
    let (members, file) = rack::launch(count);
    write(world.path("rack.csv"), file);
    world.nodes("enroll rack.csv").ok();
    members
}

#[test]
fn an_approval_admits_once_and_a_retired_machine_stays_out_even_if_a_rule_lists_it() {
    let mut world = World::standalone();
    let [vacated, retired] = <[Member; 2]>::try_from(enroll(&mut world, 2)).ok().unwrap();
    let server = world.start();
    for it in [&vacated, &retired] {
        assert_eq!(server.join(&it.request).send().ok()["nodeName"], it.instance.id);
    }
    write(world.path("other.csv"), format!("name,fingerprint\n{},{}", retired.instance.id, "a".repeat(25)));
    assert_has!(world.nodes("enroll other.csv").exits(1), "is taken or revoked");
    world.nodes(&format!("release {} --vacate", vacated.instance.id)).ok();
    server.join(&vacated.request).send().problem("503 approval-pending");
    let waiting = world.nodes("pending -o csv").ok();
    assert_has!(waiting, "serial (unchecked)");
    write(world.path("waiting.csv"), waiting);
    assert_has!(world.nodes("enroll waiting.csv").exits(1), "row 2: it has no name");
    write(world.path("new.csv"), format!("name,fingerprint\n{},{}", vacated.instance.id, "b".repeat(25)));
    assert_has!(world.nodes("enroll new.csv --dry-run").ok(), "addresses 10.20.0.1; labels rack=r0");
    world.nodes(&format!("retire {} --yes", vacated.instance.id)).ok();
    server.join(&vacated.request).send().problem("403 revoked");
    assert_has!(world.nodes(&format!("release {}", vacated.instance.id)).exits(1), "is retired");

    let name = &retired.instance.id;
    let pair = server.join(&retired.request).send().ok();
    assert_has!(world.nodes(&format!("retire {name}")).exits(1), "confirm with --yes");
    assert_has!(world.nodes("retire -l rack=r0 --yes").ok(), "retired");
    assert!(server.denies(name, text(&pair["clientCertificate"])));
    server.join(&retired.request).send().problem("403 revoked");
    assert_has!(world.nodes("enroll rack.csv").ok(), "its machine is retired");
    // The name is free for another machine, and the retirement outlasts that.
    let (successor, hash) = rack::machine();
    world.nodes(&format!("approve {hash} --name {name}")).ok();
    server.join(&successor.request).send().ok();
    server.join(&retired.request).send().problem("403 revoked");

    world.nodes(&format!("retire {name} --yes")).ok();
    assert_has!(world.nodes(&format!("retire {name} --undo")).exits(1), "pick one with --machine");
    world.nodes(&format!("retire {name} --undo --machine {hash}")).ok();
    server.join(&retired.request).send().problem("403 revoked");

    // A rule that needs no approval does not let a retired machine in either.
    drop(server);
    world.only("alwaysallow", json!({}), json!({}));
    let server = world.start();
    server.join(&named("listed")).send().ok();
    world.nodes("retire listed --yes").ok();
    let again = with(&named("listed"), json!({"joinSecret": OTHER_SECRET}));
    server.join(&again).send().problem("403 revoked");
    world.nodes("retire listed --undo").ok();
    server.join(&again).send().ok();
}

#[test]
fn after_a_restore_an_import_keeps_a_rejected_machine_out_and_a_used_approval_used() {
    let mut world = World::standalone();
    let members = enroll(&mut world, 3);
    let snapshot = world.ledger_state();
    let server = world.start();
    let hash = read(world.path("rack.csv")).lines().nth(1).unwrap().split(',').nth(1).unwrap().to_owned();
    world.nodes(&format!("reject {hash}")).ok();
    server.join(&members[1].request).send().ok();
    write(world.path("export.json"), world.nodes("export").ok());
    drop(server);

    write(world.path("ledger.redb"), snapshot);
    // The rejected machine keeps asking, and so gets in before the import.
    let server = world.start();
    let early = server.join(&members[0].request).send().ok();
    world.nodes("import export.json").ok();
    assert_eq!(world.nodes("list --state approved -o name").ok().trim(), members[2].instance.id);
    assert!(server.denies(&members[0].instance.id, text(&early["clientCertificate"])));
    server.join(&members[0].request).send().problem("403 approval-rejected");
    server.join(&members[2].request).send().ok();
}

mod cluster {
    use super::*;

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn each_approval_admits_exactly_one_machine_though_a_replica_is_killed_in_the_storm() {
        let mut world = World::in_own_cluster("127.0.0.1");
        let members = enroll(world.configure(json!({"webhook": {"admission": false}})), 200);
        let replicas = [world.start(), world.start(), world.start()];
        let targets = replicas.each_ref().map(|it| Target::new(&it.url, &world.ca));
        let storm = Storm::new(usize::MAX, Duration::ZERO);
        let outcomes = std::thread::scope(|scope| {
            scope.spawn(|| {
                until("the storm", || storm.done() >= 20);
                replicas[0].daemon.signal("KILL");
            });
            storm.run(&members, async |it, tries| {
                let own = usize::from(*it.instance.address.as_bytes().last().unwrap());
                targets[(own + tries) % 3].join(&it.instance.address, &it.request).await
            })
        });
        assert!(!storm.retries.lock().unwrap().is_empty());
        for (member, (outcome, _)) in members.iter().zip(outcomes) {
            assert_eq!(outcome.unwrap()["nodeName"], member.instance.id);
        }
        let records = world.records();
        let machines: std::collections::BTreeSet<_> = records.iter().map(|it| text(&it["spec"]["machine"])).collect();
        assert_eq!((records.len(), machines.len()), (200, 200));
        assert!(records.iter().all(|it| it["spec"]["approval"].is_null()));

        // The Node gets its machine's own label, and goes when that is retired.
        let (cluster, name) = (world.cluster(), &members[0].instance.id);
        cluster.register(name, "");
        until("the label", || cluster.node(name).unwrap()["metadata"]["labels"]["rack"] == "r0");
        let pair = text(&replicas[1].join(&members[0].request).send().ok()["clientCertificate"]).to_owned()
            + &pki::ANY_CSR.key;
        cluster.verdict(&cluster.ask_to_serve(&pair, name, "IP:10.20.0.1")).unwrap();
        world.nodes("retire -l rack=r0 --yes").ok();
        assert_eq!((cluster.node(name), world.nodes("list --state retired -o name").ok().lines().count()), (None, 40));

        let (_, more) = rack::launch(16);
        let approve = |row: &str| {
            let cells: Vec<&str> = row.split(',').collect();
            world.admin(&format!("nodes approve {} --name {}", cells[1], cells[0])).ok()
        };
        assert!(at_once(more.lines().skip(1), approve).iter().all(|said| said.starts_with("Approved")));
    }
}

mod ansible {
    use super::*;
    use crate::support::process::command;

    #[test]
    #[ignore = "needs Ansible: use tests/run"]
    fn the_playbook_installs_node_join_and_writes_a_file_that_enrolls_the_machines() {
        let mut world = World::standalone();
        world.only("approval", json!({}), json!({})).rule(0, json!({"sourceAddress": "127.0.0.1"}));
        let server = world.start();
        let inventory =
            include_str!("../../docs/tasks/rack.md").split("```").find_map(|it| it.strip_prefix("yaml\n")).unwrap();
        write(world.path("inventory.yaml"), inventory);
        write(world.path("ca.crt"), world.ca.pem());
        let variables = json!({
            "node_join_server": server.url, "node_join_authorizer": "approval", "node_join_root": "{{ inventory_dir }}/{{ inventory_hostname }}",
            "ansible_connection": "local", "ansible_become": false, "ansible_python_interpreter": "{{ ansible_playbook_python }}",
            "ansible_remote_tmp": world.path("tmp"),
        });
        let mut playbook = command("ansible-playbook");
        playbook
            .env("HOME", world.path(""))
            .env("LC_ALL", "C.UTF-8")
            .arg("--inventory")
            .arg(world.path("inventory.yaml"));
        playbook.args([
            "--extra-vars",
            &variables.to_string(),
            concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/ansible/rack.yaml"),
        ]);
        let played = playbook.run();
        assert!(world.path("rack.csv").exists(), "{}{}", played.stdout, played.stderr);
        played.ok();

        assert_has!(world.nodes("enroll rack.csv").ok(), "addresses 10.20.1.2; labels rack=a1; taints gpu:NoSchedule");
        for name in ["a1-u1", "a1-u2"] {
            let flags = read(world.path(name).join("etc/node-authorizer/node-join.env"));
            assert_has!(flags, "--authorizer approval");
            assert_has!(server.node_join(name, "--authorizer approval").run().exits(0), format!("joined as {name}"));
        }
    }
}

#[test]
fn a_renamed_machine_takes_its_address_along_and_its_old_name_is_not_said_to_keep_it() {
    let world = World::standalone();
    let [moving, new] = ["a", "b"].map(|digit| digit.repeat(25));
    write(world.path("first.csv"), format!("name,fingerprint,addresses\none,{moving},10.20.0.7\n"));
    world.nodes("enroll first.csv").ok();
    write(world.path("second.csv"), format!("name,fingerprint\ntwo,{moving}\none,{new}\n"));
    assert!(!world.nodes("enroll second.csv --yes").ok().contains("10.20.0.7"));
    let listed = world.nodes("list -o csv").ok();
    let holders: Vec<_> = listed.lines().filter(|line| line.contains("10.20.0.7")).collect();
    assert!(matches!(holders[..], [line] if line.starts_with("two,")), "{listed}");
}
