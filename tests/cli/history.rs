//! `nodes history`, and the audit lines and Events of the admins' actions.

use crate::support::cluster::NODE_JOINS;
use crate::support::world::named;
use crate::support::*;

fn history(world: &World, flags: &str) -> Value {
    serde_json::from_str(&world.nodes(&format!("history -o json {flags}")).ok()).unwrap()
}

fn actions(world: &World, flags: &str) -> Vec<String> {
    let all = history(world, flags);
    all["entries"].as_array().unwrap().iter().map(|it| text(&it["action"]).to_owned()).collect()
}

fn admin_lines(server: &Server) -> Vec<Value> {
    server.audit_where(|message| message == "admin")
}

#[test]
fn it_outlasts_a_restart_and_the_ledger_and_comes_back_from_an_export() {
    let world = World::standalone();
    let mut server = world.start();
    server.join(&named("a")).send().ok();
    server.join(&named("b")).send().ok();
    server.daemon.signal("TERM");
    server.daemon.wait();
    world.admin_command("nodes revoke a --config admin.yaml --reason =HYPERLINK(1)").env("USER", "operator").run().ok();
    let mut server = world.start();
    let line = eventually("the line of an action made while it was down", || {
        admin_lines(&server).into_iter().find(|it| it["action"] == "revoke")
    });
    assert_eq!(json!([line["node"], line["by"], line["reason"]]), json!(["a", "operator", "=HYPERLINK(1)"]));

    assert_eq!(actions(&world, "a"), ["join", "revoke"]);
    assert_eq!(actions(&world, "--action config"), ["config"]);
    assert_eq!(text(&server.audit_where(|message| message == "config")[0]["sha256"]).len(), 64);
    assert_eq!(actions(&world, "--by operator --since 1d"), ["revoke"]);
    assert_eq!(actions(&world, &format!("--action join --rule {}", text(&world.config["rules"][1]["name"]))).len(), 2);
    assert_eq!(actions(&world, "--until 2020-01-01").len(), 0);
    assert_has!(world.nodes("history a -o csv").ok(), ",operator,'=HYPERLINK(1),");
    assert_has!(world.nodes("history").ok(), "The history is complete since");
    assert_has!(world.nodes("history --since yesterday").exits(2), "such as 90d");

    write(world.path("export.json"), world.nodes("export").ok());
    server.daemon.signal("TERM");
    server.daemon.wait();
    std::fs::remove_file(world.path("ledger.redb")).unwrap();
    world.start();
    assert_eq!(actions(&world, "a"), ["join", "revoke"]);

    let other = World::standalone();
    let import = || {
        other
            .admin_command("nodes import --config admin.yaml")
            .arg(world.path("export.json"))
            .env("USER", "restorer")
            .run()
    };
    assert_has!(import().exits(0), "were added to the history");
    assert!(!import().exits(0).contains("added to the history"));
    let revocations = history(&other, "--action revoke")["entries"].take();
    assert_eq!(
        json!([revocations[0]["by"], revocations[0]["importedBy"], revocations[1]]),
        json!(["operator", "restorer", null])
    );
}

mod cluster {
    use super::*;

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn each_action_is_audited_once_in_its_users_own_name_and_cannot_be_rewritten() {
        let world = World::in_own_cluster("127.0.0.1");
        let cluster = world.cluster();
        cluster.shell("kubectl apply -f docs/examples/history-policy.yaml").ok();
        let replicas = [world.start_enforcing(), world.start()];
        for name in ["a", "b", "c"] {
            replicas[0].join(&named(name)).send().ok();
        }
        let lines = |action: &str| -> Vec<Value> {
            replicas.iter().flat_map(admin_lines).filter(|line| line["action"] == action).collect()
        };
        world.nodes("revoke a --reason stolen").ok();
        let line = eventually("the audit line", || lines("revoke").pop());
        assert_eq!(json!([line["by"], line["reason"]]), json!(["admin", "stolen"]));
        let events = || cluster.kubectl().words("get events -A --field-selector reason=AdminAction").run().ok();
        until("the Event", || events().contains("stolen"));

        let patch = |name: &str, spec: Value| {
            let call = cluster.call(&format!("{NODE_JOINS}/{name}")).args(["--request", "PATCH"]);
            call.header("Content-Type: application/merge-patch+json").post(json!({"spec": spec}).to_string()).send()
        };
        let entry = cluster.record("a").unwrap()["spec"]["history"][0].take();
        let forged = with(&entry, json!({"by": "another"}));
        world.nodes(&format!("approve {} --name d", "a".repeat(25))).ok();
        let harmless = with(&entry, json!({"action": "address"}));
        let other =
            ["--as", "other", "--as-group", "system:masters", "patch", "nodejoin", "d", "--type=merge", "--patch"];
        let swap = json!({"spec": {"approval": {"fingerprint": "bbbbb-bbbbb-bbbbb-bbbbb-bbbbb"}}}).to_string();
        assert_has!(cluster.kubectl().args(other).arg(swap).run().exits(1), "an approval must be in your own name");
        for (name, spec, why) in [
            ("a", json!({"revoked": null, "history": [entry, harmless]}), "must have an entry that says so"),
            ("a", json!({"history": [forged]}), "in your own name"),
            ("b", json!({"history": [forged]}), "in your own name"),
            ("a", json!({"revoked": forged}), "in your own name"),
            ("a", json!({"history": [with(&entry, json!({"note": "routine"}))]}), "cannot be changed or removed"),
            ("a", json!({"history": null}), "cannot be changed or removed"),
        ] {
            assert_has!(patch(name, spec).body, why);
        }
        let edit = r#"kubectl patch nodehistory actions-00000001 --type merge --patch '{"spec": {"entries": ""}}'"#;
        assert_has!(cluster.shell(edit).exits(1), "only the server writes the history");

        for line in
            [format!("reject {}", "a".repeat(25)), format!("approve {} --name e", "a".repeat(25)), "retire e -y".into()]
        {
            world.nodes(&line).ok();
        }
        assert_eq!(
            [actions(&world, "d"), actions(&world, "e")].concat(),
            ["approve", "reject", "readmit", "approve", "retire"]
        );

        patch("b", json!({"rule": "other"})).ok();
        cluster.delete(&format!("{NODE_JOINS}/c"));
        for (action, node) in [("edit", "b"), ("delete", "c")] {
            let line = eventually(action, || lines(action).pop());
            assert_eq!(json!([line["node"], line["by"]]), json!([node, "admin"]));
        }
        until("the join of a record that is gone", || actions(&world, "c") == ["join", "delete"]);
        assert_eq!(["revoke", "edit", "delete"].map(|action| lines(action).len()), [1; 3]);

        // The policy lets an import bring the entries of others.
        write(world.path("export.json"), world.nodes("export").ok().replace("\"admin\"", "\"earlier\""));
        cluster.delete(&format!("{NODE_JOINS}/a"));
        assert_has!(world.nodes("import export.json").ok(), "created");
        assert_eq!(history(&world, "a --by earlier")["entries"][0]["importedBy"], "admin");
    }
}
