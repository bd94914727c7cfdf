//! `approval`: the list of waiting machines, and the admin's commands for it.

use crate::support::pki::{ANY_CSR, P256, P384, csr};
use crate::support::process::{Daemon, NODE_JOIN, command};
use crate::support::*;

const FLAGS: &str = "--authorizer approval";

fn turn_on(world: &mut World) {
    world.only("approval", json!({}), json!({})).rule(0, json!({"sourceAddress": "127.0.0.0/16"}));
}

/// A machine that makes its proofs with the manual's command.
struct Machine {
    folder: tempfile::TempDir,
    fingerprint: String,
}

impl Machine {
    fn with_key(kind: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        write(folder.path().join("machine.key"), csr(kind, "/CN=a", "").key);
        let script =
            "openssl pkey -in machine.key -pubout -outform DER | sha256sum | cut -c-25 | fold -w5 | paste -sd-";
        let fingerprint = command("sh").current_dir(&folder).args(["-c", script]).run().ok().trim().to_owned();
        Self { folder, fingerprint }
    }

    fn new() -> Self {
        Self::with_key(P256)
    }

    fn request_with(&self, changes: Value, in_proof: Value) -> Value {
        let request = with(&json!({"authorizer": "approval", "joinSecret": SECRET, "clientCsr": ANY_CSR.pem}), changes);
        let mut shell = command("sh");
        shell.current_dir(&self.folder).env("BINDING", binding("prod", &request));
        let proof =
            shell.args(["-ec", block(include_str!("../../docs/reference/no-cloud.md"), "machine.key")]).run().ok();
        with(&request, json!({"proof": with(&serde_json::from_str(&proof).unwrap(), in_proof).to_string()}))
    }

    fn request(&self) -> Value {
        self.request_with(json!({}), json!({}))
    }

    #[track_caller]
    fn joins(&self, server: &Server) -> Value {
        eventually("the join", || Some(server.join(&self.request()).send()).filter(|it| it.status == 200)).value()
    }
}

fn list(world: &World) -> Value {
    serde_json::from_str(&world.nodes("pending -o json").ok()).unwrap()
}

fn whole_life(mut world: World) {
    turn_on(&mut world);
    let server = world.start();
    let name = unique("rack");
    let mut waiting = Daemon::start(&mut server.node_join("first", FLAGS), &world.path(""));
    let fingerprint =
        eventually("the console", || Some(waiting.log().split_once("fingerprint is ")?.1.get(..29)?.to_owned()));
    until("the list", || world.nodes("pending").ok().contains(&fingerprint));
    until("why", || world.admin(&format!("why {fingerprint} --config admin.yaml")).ok().contains("approval-pending"));
    assert_has!(
        world.nodes(&format!("approve {} --name {name}", fingerprint.to_uppercase())).ok(),
        "It is waiting at 127.0.0.1"
    );
    assert_eq!(waiting.wait().code(), Some(0));
    assert_has!(waiting.log(), format!("joined as {name}"));
    assert!(!list(&world).to_string().contains(&fingerprint));

    // It needs no second approval, and can be explained, revoked and replaced.
    server.node_join("first", &format!("{FLAGS} --force")).run().exits(0);
    assert_has!(world.admin(&format!("explain {name} --config admin.yaml")).ok(), "outcome: allow");
    assert_has!(world.nodes(&format!("reject {fingerprint}")).exits(1), format!("nodes revoke {name}"));
    world.nodes(&format!("revoke {fingerprint}")).ok();
    assert_has!(server.node_join("first", &format!("{FLAGS} --force")).run().exits(3), "revoked");
    let successor = Machine::new();
    let approve = format!("approve {} --name {name}", successor.fingerprint);
    assert_has!(world.nodes(&approve).exits(1), format!("nodes release {name} --vacate"));
    world.nodes(&format!("release {name} --vacate")).ok();
    until("the old machine to wait", || {
        server.node_join("first", &format!("{FLAGS} --force --timeout 2s")).run().stderr.contains("approval-pending")
    });
    assert_has!(world.nodes(&approve).ok(), "It is not waiting now");
    assert_eq!(successor.joins(&server)["nodeName"], name);
}

on_both_ledgers! {
    fn a_machine_waits_is_approved_by_its_fingerprint_and_is_later_replaced(world) {
        whole_life(world);
    }
}

#[test]
fn refuses_a_proof_that_is_not_for_this_key_and_request() {
    let mut world = World::standalone();
    turn_on(&mut world);
    let server = world.start();
    let [machine, other] = [(); 2].map(|()| Machine::new());
    world.nodes(&format!("approve {} --name a", machine.fingerprint)).ok();
    let approved_key = serde_json::from_str::<Value>(text(&machine.request()["proof"])).unwrap()["publicKey"].take();
    for (request, cause) in [
        (with(&machine.request(), json!({"joinSecret": OTHER_SECRET})), "for another request"),
        (other.request_with(json!({}), json!({"publicKey": approved_key})), "not by that key"),
        (Machine::with_key(P384).request(), "must be an ECDSA P-256 key"),
        (with(&machine.request(), json!({"proof": "{}"})), "must be JSON"),
    ] {
        assert_has!(server.refuses(server.join(&request), "403 invalid-proof")["detail"], cause);
    }
    server.refuses(server.join(&other.request()).from("127.1.0.1"), "403 wrong-source-address");
    server.refuses(server.join(&machine.request()).from("127.1.0.1"), "403 wrong-source-address");
    assert_eq!(machine.joins(&server)["nodeName"], "a");
    server.refuses(
        server.join(&machine.request_with(json!({"joinSecret": OTHER_SECRET}), json!({}))),
        "403 already-joined",
    );
}

#[test]
fn what_a_caller_says_of_itself_stays_one_cell_of_plain_text_and_names_nothing() {
    let mut world = World::standalone();
    turn_on(&mut world);
    let server = world.start();
    let machine = Machine::new();
    let description = format!("a\n00000-00000-00000-00000-00000   tpm\u{1b}[2J\u{202e}{}", "x".repeat(5000));
    let request = machine.request_with(json!({"nodeName": "master"}), json!({"description": description}));
    server.join(&request).send().problem("503 approval-pending");
    let shown = &list(&world)["pending"][&machine.fingerprint]["claim"];
    assert!(
        text(shown).starts_with("a 00000-00000-00000-00000-00000 tpm?[2J?x") && text(shown).len() == 200,
        "{shown}"
    );
    world.nodes(&format!("approve {} --name worker", machine.fingerprint)).ok();
    assert_eq!(machine.joins(&server)["nodeName"], "worker");
}

#[test]
fn an_address_gets_four_places_and_a_machine_with_none_can_still_be_approved() {
    let mut world = World::standalone();
    turn_on(&mut world);
    let server = world.start();
    let machines = [(); 5].map(|()| Machine::new());
    let details = machines
        .each_ref()
        .map(|it| server.join(&it.request()).send().problem("503 approval-pending")["detail"].take());
    assert_has!(details[3], "is waiting for the admin");
    assert_has!(details[4], "too many wait at its address");
    // Asking again writes nothing.
    server.refuses(server.join(&machines[0].request()), "503 approval-pending");
    assert_eq!(list(&world)["pending"].as_object().unwrap().len(), 4);
    world.nodes(&format!("approve {} --name a", machines[4].fingerprint)).ok();
    machines[4].joins(&server);
}

#[test]
fn a_rejected_machine_is_denied_and_a_lapsed_or_withdrawn_approval_admits_no_one() {
    let mut world = World::standalone();
    turn_on(&mut world);
    let [withdrawn, lapsed] = [(); 2].map(|()| Machine::new());
    assert_has!(world.nodes("approve 3f9a2-77c01 --name a").exits(2), "is not a fingerprint");
    world.nodes(&format!("approve {} --name a", withdrawn.fingerprint)).ok();
    assert_has!(world.nodes(&format!("approve {} --name a", lapsed.fingerprint)).exits(1), "is already approved as a");
    assert_has!(world.nodes(&format!("reject {}", lapsed.fingerprint)).exits(1), "neither waiting nor approved");
    world.nodes(&format!("reject {}", withdrawn.fingerprint)).ok();
    world.nodes(&format!("approve {} --name a --valid-for 1s", lapsed.fingerprint)).ok();
    until("the approval to lapse", || list(&world)["approved"] == json!({}));
    let server = world.start();
    server.refuses(server.join(&withdrawn.request()), "403 approval-rejected");
    server.join(&lapsed.request()).send().problem("503 approval-pending");
    world.nodes(&format!("approve {} --name b", withdrawn.fingerprint)).ok();
    withdrawn.joins(&server);
}

#[test]
fn a_rule_must_say_from_where_machines_may_ask() {
    let mut world = World::standalone();
    world.only("approval", json!({}), json!({}));
    assert_has!(world.start_error(json!({})), "give the CIDRs from which they may ask");
    turn_on(&mut world);
    assert_has!(world.rule(0, json!({"newSecretAfterReinstall": true})).start_error(json!({})), "it is for tpm only");
}

#[test]
fn an_image_gets_no_key_and_a_machine_keeps_the_one_that_it_has_shown() {
    let world = World::standalone();
    let key = world.path("image/var/lib/node-authorizer/machine.key");
    world::node_join(&world, "https://join.test", "image", &format!("install {FLAGS}")).run().exits(0);
    assert!(!key.exists());
    let fingerprint =
        |flags: &str| command(NODE_JOIN).arg("--root").arg(world.path("image")).arg("fingerprint").words(flags).run();
    let all = at_once(0..4, |_| fingerprint(FLAGS).ok());
    assert!(all[0].len() == 30 && all.iter().all(|it| *it == all[0]), "{all:?}");
    assert_eq!(command("stat").args(["-c", "%a"]).arg(&key).run().ok(), "600\n");
    assert_has!(fingerprint("--authorizer gce").exits(2), "give --authorizer approval, or --authorizer tpm");
}

mod cluster {
    use super::*;

    #[test]
    #[ignore = "needs a control plane: use tests/run"]
    fn replicas_share_the_list_and_an_approved_node_renews_without_it() {
        let mut world = World::in_own_cluster("127.0.0.1");
        turn_on(&mut world);
        let replicas = [world.start(), world.start()];
        let machines = [(); 6].map(|()| Machine::new());
        at_once(machines.iter().enumerate(), |(index, machine)| {
            let ask = || replicas[index % 2].join(&machine.request()).from(&format!("127.0.1.{}", index + 1)).send();
            until("a place", || ask().body.contains("is waiting for the admin"));
        });
        assert_eq!(list(&world)["pending"].as_object().unwrap().len(), 6);
        assert_has!(world.admin("doctor --config admin.yaml").stdout, "wait for approval");
        let cluster = world.cluster();
        cluster.register("master", "");
        assert_has!(
            world.nodes(&format!("approve {} --name master", machines[0].fingerprint)).exits(1),
            "did not join through us"
        );
        world.nodes(&format!("approve {} --name a", machines[0].fingerprint)).ok();
        let pair = format!("{}{}", text(&machines[0].joins(&replicas[1])["clientCertificate"]), ANY_CSR.key);

        write(world.path("fingerprint"), &machines[1].fingerprint);
        world.nodes("adopt master --authorizer approval --proof fingerprint").ok();
        assert_has!(world.admin("explain master --config admin.yaml").ok(), "outcome: allow");

        // As after an upgrade by Helm alone.
        cluster.kubectl().words("delete crd approvallists.nodeauthorizer.dev").run().ok();
        cluster.rotate(&pair, "a").unwrap();
        machines[0].joins(&replicas[0]);
        let audit = eventually("the outage", || {
            let reply = replicas[0].join(&Machine::new().request()).send();
            reply.body.contains("ledger-unavailable").then(|| replicas[0].audit_of(&reply))
        });
        assert_has!(audit["cause"], "kubectl apply -f charts/node-authorizer/crds/");
        assert_has!(world.admin("doctor --config admin.yaml").stdout, "no definition of ApprovalList");
    }
}
