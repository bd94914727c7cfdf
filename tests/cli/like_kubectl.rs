//! Flags anywhere on the line, several names, selectors and aliases.

use crate::support::world::named;
use crate::support::*;

#[test]
fn flags_go_anywhere_and_a_command_that_lacks_one_refuses_it() {
    let world = World::standalone();
    let server = world.start();
    server.join(&named("a")).send().ok();
    for line in [
        "--config admin.yaml -o name nodes get",
        "-oname --context x nodes --config=admin.yaml list -n other",
        "nodes get a --output name --config admin.yaml",
    ] {
        assert_eq!(world.admin(line).ok(), "a\n", "{line}");
    }
    assert_has!(world.admin("--config admin.yaml status -n x").ok(), "running");
    assert_has!(world.admin("--context x demo").exits(2), "unexpected argument '--context'");
    let version = env!("CARGO_PKG_VERSION");
    assert_eq!(
        world.admin("--config admin.yaml version").ok(),
        format!("Client: {version}\nReplica standalone: {version}\n")
    );
    assert_eq!(world.admin("version --client").ok(), format!("Client: {version}\n"));
    let unreachable = world.admin("version --kubeconfig missing");
    assert_has!(unreachable.stdout, "Client: ");
    unreachable.exits(1);
}

on_both_ledgers! {
    fn commands_take_several_names_or_a_selector_and_say_what_they_did(world) {
        let pool = unique("pool");
        let server = world.rule(1, json!({"kubelet": {"labels": {"pool": pool}}})).start();
        let [a, b, c] = ["a", "b", "c"].map(unique);
        [&a, &b, &c].iter().for_each(|name| _ = server.join(&named(name)).send().ok());
        assert_eq!(world.nodes(&format!("list -l pool={pool} -o name")).ok(), format!("{a}\n{b}\n{c}\n"));
        assert_has!(world.nodes(&format!("list {a} nobody")).exits(1), "there is no record named nobody");
        assert_has!(world.nodes("revoke -l pool=none").exits(1), "no node has those labels");
        let shown: Value = serde_json::from_str(&world.nodes(&format!("describe {a} {b} -o json")).ok()).unwrap();
        assert_eq!(json!([shown[0]["name"], shown[1]["name"]]), json!([a, b]));

        world.nodes(&format!("revoke {c} --reason stolen"));
        let why = world.admin(&format!("why {c} --config admin.yaml")).ok();
        assert!(why.starts_with(&format!("{c} was revoked")) && why.contains("(stolen)"), "{why}");
        assert_has!(world.nodes(&format!("release -l pool={pool}")).exits(1), "confirm with --yes");
        let released = world.nodes(&format!("release -l pool={pool} --yes")).ok();
        assert_has!(released, "it is revoked; to end that, release it by name");
        let states = world.nodes(&format!("list -l pool={pool} --state released -o name")).ok();
        assert_eq!(states, format!("{a}\n{b}\n"));
        assert_has!(world.nodes(&format!("release {a} --vacate")).ok(), "Its machine is forgotten");
        assert_has!(world.nodes(&format!("release {b} --cut-off")).ok(), "join secret are void");
    }
}
