//! `status`, `why` and `nodes`, on a standalone server that is running.

use std::os::unix::fs::PermissionsExt;

use crate::support::aws::Instance;
use crate::support::process::{Daemon, Finished, NODE_AUTHORIZER, command};
use crate::support::world::named;
use crate::support::*;

fn names(world: &World, flags: &str) -> Vec<String> {
    world.nodes(&format!("list -o name {flags}")).ok().lines().map(str::to_owned).collect()
}

/// Runs a shell line on a terminal. `na` stands for the program.
fn on_a_terminal(world: &World, line: &str, input: &str) -> Finished {
    let line = line.replace("na ", &format!("{NODE_AUTHORIZER} ")) + " --config admin.yaml";
    write(world.path("admin.yaml"), world.config.to_string());
    let mut script = command("script");
    script.current_dir(world.path("")).envs(world.environment.clone()).env("TERM", "xterm");
    script.args(["--quiet", "--return", "--command", &line, "/dev/null"]).feed(input)
}

#[test]
fn only_the_servers_user_can_open_its_socket_wherever_the_ledger_is() {
    let mut world = World::standalone();
    let ledger = format!("{}/ledger.redb", "deep".repeat(40));
    world.configure(json!({"standalone": {"ledgerFile": ledger}}));
    let socket = world.path(&format!("{ledger}.sock"));
    std::fs::create_dir(socket.parent().unwrap()).unwrap();
    let server = world.start();
    server.join(&named("a")).send().ok();
    assert_eq!(socket.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(names(&world, ""), ["a"]);

    // A server that is killed leaves its socket, which neither a command nor the next server minds.
    drop(server);
    assert!(socket.exists());
    assert_eq!(names(&world, ""), ["a"]);
    let mut server = world.start();
    assert_eq!(names(&world, ""), ["a"]);
    server.daemon.signal("TERM");
    server.daemon.wait();
    assert!(!socket.exists());

    write(&socket, "something else");
    let server = world.start();
    assert_has!(server.daemon.log(), "only while this server is stopped");
    assert_has!(world.nodes("list").exits(1), "no server answers on the admin socket");
    assert_eq!(read(&socket), "something else");
}

#[test]
fn list_filters_and_prints_in_each_format() {
    let mut world = World::standalone();
    world.rule(0, json!({"name": "cloud"})).rule(1, json!({"name": "metal", "certificateTtl": "48h"}));
    let server = world.start();
    let instance = world.launch(|_| {});
    let cloud = instance.dns_name.as_str();
    server.join_as(&instance).send().ok();
    for name in ["no", "stolen"] {
        server.join(&named(name)).send().ok();
    }
    world.nodes("revoke stolen").ok();
    assert_eq!(names(&world, "--state joined"), [cloud, "no"]);
    assert_eq!(names(&world, "--state revoked,gone --rule metal --rule cloud"), ["stolen"]);
    assert_eq!(names(&world, "--expires-within 3d"), ["no"]);
    assert_eq!(names(&world, "--expires-within 720h --rule cloud"), [cloud]);
    assert_has!(world.nodes("list --rule metl").exits(0), "did you mean \"metal\"");
    assert_has!(world.nodes("list --state revokd").exits(2), "revoked");

    let row = |flags: &str| world.nodes(&format!("list --rule cloud {flags}")).ok().lines().nth(1).unwrap().to_owned();
    assert!(row("").contains(" in 2") && row("").ends_with('d') && row("-o wide").ends_with(&instance.provider_id()));
    let as_json: Value = serde_json::from_str(&world.nodes("list -o json").ok()).unwrap();
    assert_eq!(serde_saphyr::from_str::<Value>(&world.nodes("list -o yaml").ok()).unwrap(), as_json);
    assert_eq!(as_json[1]["expiresAt"], as_json[1]["record"]["certificates"][0]["expiresAt"]);
    assert_has!(world.nodes("revoke no -o name").exits(1), "are for `nodes list`");
    assert_eq!(names(&world, "--state revoked"), ["stolen"]);
}

#[test]
fn revokes_by_fact_only_after_a_confirmation_and_names_the_nodes_that_it_cannot_judge() {
    let world = World::standalone();
    let server = world.start();
    let [bad, stopped, good] =
        ["ami-0bad", "ami-0bad", "ami-0abc"].map(|image| world.launch(|it| it.image = image.into()));
    for instance in [&bad, &stopped, &good] {
        server.join_as(instance).send().ok();
    }
    server.join(&named("metal")).send().ok();
    let revoke = "revoke --match image=ami-0bad --match tags.KubernetesCluster=prod";
    assert_eq!(world.nodes(&format!("{revoke} --dry-run")).ok().matches("would revoke").count(), 2);
    assert_has!(world.nodes(revoke).exits(1), "this picks 2 of 4 nodes");
    assert_eq!(on_a_terminal(&world, &format!("na nodes {revoke}"), "yes\n").code, Some(1));
    for (flags, cause) in [
        ("--match imag=ami-0bad", "did you mean \"image\""),
        ("--match image=ami-*", "could never match"),
        ("--match image=ami-0fff", "no node that is live and not yet revoked matches"),
        ("--rule mistyped", "no record has the rule"),
        ("--match image=ami-0bad --cordon", "needs a cluster"),
    ] {
        assert_has!(world.nodes(&format!("revoke {flags} --yes")).exits(1), cause);
    }
    assert_has!(world.nodes("revoke metal --dry-run").ok(), "would be revoked");
    assert_eq!(names(&world, "--state revoked"), [""; 0]);

    world.ec2.set(&Instance { state: "stopped".into(), ..stopped.clone() });
    let run = on_a_terminal(&world, &format!("na nodes {revoke}"), "1\n");
    assert_has!(run.stdout, "cannot tell whether it matches");
    assert_eq!((run.code, names(&world, "--state revoked")), (Some(1), vec![bad.dns_name.clone()]));
    server.refuses(server.join_as(&bad), "403 revoked");
}

#[test]
fn yes_alone_does_not_revoke_most_of_a_fleet() {
    let mut world = World::standalone();
    let server = world.rule(1, json!({"name": "metal"})).start();
    for name in ["a", "b", "c", "d"] {
        server.join(&named(name)).send().ok();
    }
    assert_has!(
        server.world.nodes("revoke --rule metal --yes").exits(1),
        "4 of 4 nodes; if you mean that, add --most-nodes"
    );
    assert_eq!(names(server.world, "--state revoked"), [""; 0]);
    server.world.nodes("revoke --rule metal --yes --most-nodes").ok();
    assert_eq!(names(server.world, "--state revoked").len(), 4);
}

#[test]
fn status_and_why_show_the_fleet_and_its_refusals() {
    let mut world = World::standalone();
    world.rule(1, json!({"name": "metal", "certificateTtl": "48h"}));
    let server = world.start();
    let json_of = |line: &str| -> Value {
        serde_json::from_str(&world.admin(&format!("{line} --config admin.yaml -o json")).ok()).unwrap()
    };
    assert_has!(world.admin("why --config admin.yaml").ok(), "No request has been refused");
    let stranger = world.launch(|it| it.account = "999999999999".into());
    for _ in 0..2 {
        server.join_as(&stranger).send().problem("403 no-rule-matched");
    }
    let certificate = server.join(&named("a")).send().ok()["clientCertificate"].take();
    let status = json_of("status");
    assert_eq!(status["nodes"], json!([{"rule": "metal", "total": 1, "states": {"joined": 1}}]));
    assert!(status["expiring"].as_array().unwrap().iter().any(|it| it["kind"] == "node" && it["name"] == "a"));
    assert!(status["refusals"][0]["reason"] == "no-rule-matched" && status["refusals"][0]["callers"] == 1);
    assert_eq!([&status["replicas"][0]["state"], &status["checks"]["revocation"]["state"]], ["running", "off"]);
    server.denies("a", text(&certificate));
    until("the webhook to count as called", || json_of("status")["checks"]["revocation"]["state"] == "enforced");
    let refusals = json_of("why");
    assert!(
        refusals.as_array().unwrap().len() == 1
            && refusals[0]["machine"] == stranger.machine()
            && refusals[0]["count"] == 2
    );
    assert_has!(json_of("why a")["answer"], "It was admitted as a");

    drop(server);
    assert_has!(world.admin("status --config admin.yaml").ok(), "No replica is running");
}

#[test]
fn colour_and_progress_are_for_a_terminal_and_a_callers_text_cannot_add_its_own() {
    let world = World::standalone();
    let server = world.start();
    server.join(&named("a")).send().ok();
    server.join(&named("\u{1b}[31mb")).send().problem("400 malformed-request");
    assert_has!(on_a_terminal(&world, "na nodes list", "").ok(), "\u{1b}[32mjoined\u{1b}[0m");
    for plain in [on_a_terminal(&world, "NO_COLOR=1 na nodes list", "").ok(), world.nodes("list").ok()] {
        assert!(plain.contains("joined") && !plain.contains('\u{1b}'));
    }
    assert!(!on_a_terminal(&world, "na why", "").ok().contains("\u{1b}[31mb"));

    write(world.path("export.json"), world.nodes("export").ok());
    assert_has!(on_a_terminal(&world, "stty cols 80; na nodes import export.json", "").ok(), "Importing [");
    assert_eq!(world.nodes("import export.json").exits(0), "");
}

on_both_ledgers! {
    fn follow_prints_each_new_decision_about_its_subject(world) {
        let server = world.start();
        let name = unique("followed");
        write(world.path("admin.yaml"), world.config.to_string());
        let mut follow = world.admin_command(&format!("why {name} --follow --config admin.yaml -o json"));
        let follower = Daemon::start(&mut follow, &world.path(""));
        until("it to listen", || follower.log().contains("Waiting for decisions"));
        server.join(&named(&unique("other"))).send().ok();
        server.join(&named(&name)).send().ok();
        server.join(&with(&named(&name), json!({"joinSecret": OTHER_SECRET}))).send().problem("403 already-joined");
        until("the refusal", || follower.log().contains("already-joined"));
        let lines: Vec<Value> = follower.log().lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        assert_eq!(lines.iter().map(|line| text(&line["outcome"])).collect::<Vec<_>>(), ["allow", "deny"]);
    }
}

mod cluster {
    use super::*;

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn kubectl_runs_the_plug_in_selects_records_and_sees_what_is_really_enforced() {
        let mut world = World::in_own_cluster("127.0.0.1");
        world.rule(0, json!({"name": "cloud"})).rule(1, json!({"name": "metal"}));
        // The admission webhooks would hold the stock approval back by themselves.
        world.configure(json!({"webhook": {"admission": false}}));
        let server = world.start();
        let cluster = world.cluster();
        std::os::unix::fs::symlink(NODE_AUTHORIZER, world.path("kubectl-node_authorizer")).unwrap();
        let kubectl = |line: &str| cluster.shell_in(&world.path(""), &format!("PATH=$PWD:$PATH kubectl {line}")).run();
        assert_has!(kubectl("node-authorizer --help").ok(), "Usage: kubectl node-authorizer");
        let checks = || {
            let status: Value =
                serde_json::from_str(&kubectl("node-authorizer status -o json").stdout).unwrap_or_default();
            ["revocation", "renewals"]
                .map(|check| status["checks"][check]["state"].as_str().unwrap_or_default().to_owned())
        };
        until("the policy alone", || checks() == ["enforced", "enforced"]);
        cluster.allow_self_renewal("--group system:nodes");
        until("the stock binding", || checks() == ["enforced", "off"]);
        cluster.use_webhook(&server.url);
        until("the webhook", || server.is_ready() && checks() == ["enforced", "enforced"]);

        let instance = world.launch(|_| {});
        server.join_as(&instance).send().ok();
        for name in ["a", "never-registered"] {
            server.join(&named(name)).send().ok();
        }
        for name in ["a", &instance.dns_name] {
            cluster.register(name, "");
        }
        let run = kubectl("node-authorizer nodes revoke --rule metal --cordon --yes");
        assert_has!(run.stderr, "Every API server denies its requests");
        assert_has!(run.ok(), "it has no Node to cordon");
        let is_cordoned = |name: &str| cluster.node(name).unwrap()["spec"]["unschedulable"] == true;
        assert!(is_cordoned("a") && !is_cordoned(&instance.dns_name));
        let selected =
            |fields: &str| kubectl(&format!("get nj --field-selector {fields} -o name")).ok().lines().count();
        assert_eq!(["spec.rule=cloud", "spec.revoked.action=revoke", "spec.authorizer=gce"].map(selected), [1, 2, 0]);
        assert_has!(world.nodes(&format!("revoke {} --cordon", instance.id)).ok(), "Revoked and cordoned");
        assert!(is_cordoned(&instance.dns_name));
    }
}

#[test]
fn a_release_that_keeps_the_secret_ends_a_revocation_and_lets_no_one_else_in() {
    let world = World::standalone();
    let server = world.start();
    let request = world::named("a");
    server.join(&request).send().ok();
    world.nodes("revoke a").ok();
    assert_has!(world.nodes("revoke a --dry-run").ok(), "a is already revoked");
    world.nodes("release a --keep-secret").ok();
    server.refuses(server.join(&with(&request, json!({"joinSecret": OTHER_SECRET}))), "403 already-joined");
    server.join(&request).send().ok();
}
