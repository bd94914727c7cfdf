//! `external`, with a plug-in over mutual TLS that a test writes the answers of, and with the example for Hetzner.

use std::sync::{Arc, Mutex};

use crate::support::double::{Double, RUNTIME};
use crate::support::pki::{ANY_CSR, CA, CLIENT, Pair, spec};
use crate::support::storm::{AttemptError, Target};
use crate::support::*;

const PROOF: &str = "a-proof-that-is-a-secret";

#[derive(Default)]
struct Script {
    verify: (u16, String),
    lookup: Value,
    hangs: bool,
    requests: Vec<Value>,
}

struct Plugin {
    script: Arc<Mutex<Script>>,
    double: Double,
}

impl Plugin {
    fn serve(world: &mut World, settings: Value) -> Self {
        let ca = Pair::root(&world.path(""), spec("/CN=Plug-ins", CA));
        let script = Arc::new(Mutex::new(Script::default()));
        let shared = script.clone();
        let identity = ca.issue(spec("/CN=plugin", "subjectAltName=IP:127.0.0.1"));
        let double = Double::start_mutual_tls(&identity, Some(&ca), move |head, body| {
            shared.lock().unwrap().requests.push(serde_json::from_str(&body).unwrap());
            until("the end of the hang", || !shared.lock().unwrap().hangs);
            let script = shared.lock().unwrap();
            if head.uri.path() == "/v1/verify" { script.verify.clone() } else { (200, script.lookup.to_string()) }
        });
        let client = ca.issue(spec("/CN=server", CLIENT));
        let https = json!({"url": double.url, "caFile": ca.cert, "certFile": client.cert, "keyFile": client.key});
        let settings = with(&json!({"name": "lab", "https": https, "requiredFacts": "site"}), settings);
        world.only("external", settings, json!({"site": "one"}));
        let plugin = Self { script, double };
        plugin.verifies(json!({}));
        plugin
    }

    fn verifies(&self, changes: Value) {
        self.script.lock().unwrap().verify = (200, json!({"machine": with(&machine(), changes)}).to_string());
    }
}

fn machine() -> Value {
    json!({"id": "7", "name": "lab-7", "facts": {"site": "one", "undeclared": "a"}})
}

fn request() -> Value {
    json!({"authorizer": "external", "proof": PROOF, "joinSecret": SECRET, "clientCsr": ANY_CSR.pem})
}

#[test]
fn the_plugin_gets_what_the_contract_lists_and_no_secret_and_the_server_decides() {
    let mut world = World::standalone();
    let plugin = Plugin::serve(&mut world, json!({}));
    let server = world.start();
    let reply = server.join(&request()).send();
    assert_eq!(reply.ok()["nodeName"], "lab-7");
    assert_eq!(server.audit_of(&reply)["machine"], "external:lab:7");
    let sent = plugin.script.lock().unwrap().requests.remove(0);
    let expected = json!({"proof": PROOF, "binding": binding("prod", &request()), "caller": "127.0.0.1", "requestId": reply.header("request-id")});
    assert_eq!(sent, expected);
    let contract: Value = serde_saphyr::from_str(include_str!("../../docs/plugin-openapi.yaml")).unwrap();
    let schemas = &contract["components"]["schemas"];
    assert!(schemas["VerifyRequest"]["properties"].as_object().unwrap().keys().eq(sent.as_object().unwrap().keys()));

    server.refuses(server.join(&with(&request(), json!({"joinSecret": OTHER_SECRET}))), "403 already-joined");
    for (changes, expected) in [
        (json!({"facts": {"site": "two"}}), "403 no-rule-matched"),
        (json!({"facts": null}), "403 no-rule-matched"),
        (json!({"id": "8"}), "409 name-in-use"),
        (json!({"id": "8", "name": "api.test"}), "403 name-not-allowed"),
        (json!({"id": "8", "name": "Not A Name"}), "403 name-not-allowed"),
    ] {
        plugin.verifies(changes);
        server.refuses(server.join(&request()), expected);
    }
    for reason in schemas["VerifyReply"]["properties"]["refusal"]["properties"]["reason"]["enum"].as_array().unwrap() {
        plugin.script.lock().unwrap().verify =
            (200, json!({"refusal": {"reason": reason, "detail": format!("no\n{PROOF}")}}).to_string());
        assert_eq!(server.join(&request()).send().value()["reason"], *reason);
    }
    assert!(!server.daemon.log().contains(PROOF));
}

#[test]
fn a_plugin_that_answers_nonsense_hangs_or_is_down_means_retry() {
    let mut world = World::standalone();
    let plugin = Plugin::serve(&mut world, json!({"timeout": "2s"}));
    let server = world.start();
    let cause = || server.refuses(server.join(&request()), "503 plugin-unavailable")["cause"].take();
    let both = json!({"machine": machine(), "refusal": {"reason": "invalid-proof", "detail": ""}});
    for (status, body) in [
        (500, json!({"machine": machine()}).to_string()),
        (403, PROOF.to_owned()),
        (200, String::new()),
        (200, json!({"allow": true}).to_string()),
        (200, both.to_string()),
        (200, json!({"machine": machine()}).to_string() + "{}"),
        (200, json!({"refusal": {"reason": "revoked", "detail": ""}}).to_string()),
        (200, " ".repeat(70_000)),
    ] {
        plugin.script.lock().unwrap().verify = (status, body);
        assert!(!text(&cause()).contains(PROOF));
    }
    for (changes, expected) in [
        (json!({"id": "aws:111122223333:eu-west-1:i-0abc"}), "its id must have"),
        (json!({"providerId": "aws:///eu-west-1a/i-0abc"}), "no providerIdScheme"),
        (json!({"facts": {"site": ["one", "two"]}}), "not of the kind"),
        (json!({"name": "a".repeat(9000)}), "more than 8192 bytes"),
    ] {
        plugin.verifies(changes);
        assert_has!(cause(), expected);
    }
    plugin.verifies(json!({}));
    plugin.script.lock().unwrap().hangs = true;
    assert_has!(cause(), "timed out");
    plugin.script.lock().unwrap().hangs = false;
    drop(plugin.double);
    assert_has!(world.admin("doctor --config admin.yaml").stdout, "error    the plug-in lab");
}

#[test]
fn a_plugin_that_hangs_leaves_most_slots_to_the_other_authorizers() {
    const MACHINES: usize = 100;
    const SHARE: usize = 2;
    let mut world = World::standalone();
    let aws_rule = world.config["rules"][0].clone();
    let plugin = Plugin::serve(&mut world, json!({"timeout": "10m"}));
    // No call times out, so only the limit can free a slot.
    let limits = json!({"maxConnections": 8 * SHARE, "joinTimeout": "10m"});
    let rules = json!([world.config["rules"][0], aws_rule]);
    let server = world.configure(json!({"limits": limits, "rules": rules})).start();
    plugin.script.lock().unwrap().hangs = true;
    let send = |_| {
        let target = Target::new(&server.url, &server.world.ca);
        RUNTIME.spawn(async move { target.join("127.66.0.1", &request()).await })
    };
    let mut calls: Vec<_> = (0..MACHINES).map(send).collect();
    until("the refusals", || calls.iter().filter(|call| !call.is_finished()).count() == SHARE);
    server.join_as(&server.world.launch(|_| {})).send().ok();

    for call in calls.extract_if(.., |call| call.is_finished()) {
        let outcome = RUNTIME.block_on(call).unwrap();
        assert!(matches!(&outcome, Err(AttemptError::Retry(why, _)) if why == "plugin-unavailable"), "{outcome:?}");
    }
    assert_eq!(calls.len(), SHARE);
    plugin.script.lock().unwrap().hangs = false;
    for call in calls {
        RUNTIME.block_on(call).unwrap().unwrap();
    }
}

#[test]
fn a_look_up_cannot_switch_machines_or_take_another_clouds_provider_id() {
    let mut world = World::standalone();
    let plugin = Plugin::serve(&mut world, json!({"providerIdScheme": "lab"}));
    let server = world.start();
    let whole =
        with(&machine(), json!({"providerId": "lab://7", "startedAt": minutes_ago(1), "addresses": ["127.0.0.1"]}));
    let present = |changes: Value| json!({"presence": "present", "machine": with(&whole, changes)});
    for (reply, expected) in [
        (present(json!({"id": "8"})), "503 plugin-unavailable"),
        (present(json!({"providerId": "aws:///eu-west-1a/i-0abc"})), "503 plugin-unavailable"),
        (present(json!({"startedAt": null})), "503 plugin-unavailable"),
        (present(json!({"startedAt": minutes_ago(61)})), "403 join-window-closed"),
        (present(json!({"addresses": ["127.0.0.2"]})), "403 wrong-source-address"),
        (json!({"presence": "absent"}), "503 machine-not-ready"),
        (json!({"presence": "gone"}), "503 plugin-unavailable"),
    ] {
        plugin.script.lock().unwrap().lookup = reply;
        server.refuses(server.join(&request()), expected);
    }
    plugin.script.lock().unwrap().lookup = present(json!({}));
    let certificate = server.join(&request()).send().ok()["clientCertificate"].take();
    drop(server);

    // A plug-in that says that everything is absent cuts no one off at once.
    plugin.script.lock().unwrap().lookup = json!({"presence": "absent"});
    let server = world.configure(json!({"lifecycle": {"checkInterval": "200ms"}})).start();
    until("the round", || server.world.nodes("export").ok().contains("absentSince"));
    assert!(!server.denies("lab-7", text(&certificate)));
}

#[test]
fn a_declaration_that_could_not_work_is_refused_at_load() {
    let mut world = World::standalone();
    let _plugin = Plugin::serve(&mut world, json!({}));
    for (changes, cause) in [
        (json!({"providerIdScheme": "aws"}), "is another authorizer's"),
        (json!({"providerIdScheme": "lab://"}), "leave out the ://"),
        (json!({"name": "a:b"}), "name: use up to 32"),
        (json!({"socket": "a"}), "give one of socket and https"),
        (json!({"https": {"url": "http://127.0.0.1:9"}}), "must be an https:// URL"),
        (json!({"requiredFacts": []}), "name at least one"),
        (json!({"requiredFacts": ["site", "rack"]}), "rack is required"),
        (json!({"facts": "providerId"}), "one of the server's own"),
        (json!({"maps": "tags"}), "set providerIdScheme"),
    ] {
        assert_has!(world.start_error(json!({"authorizers": {"external": changes}})), cause);
    }
}

#[test]
fn node_join_gives_the_command_the_binding_and_runs_it_again_if_it_fails() {
    let mut world = World::standalone();
    let plugin = Plugin::serve(&mut world, json!({}));
    let server = world.start();
    let join = |script: &str, timeout: &str| server.node_join("node", timeout).args(["--proof-command", script]).run();
    for (script, cause) in [
        ("false", "it ended with"),
        ("true", "printed nothing"),
        ("exec yes", "more than 32 KiB"),
        ("exec sleep 60", "did not end in time"),
    ] {
        assert_has!(join(script, "--timeout 2s").exits(4), cause);
    }
    let marker = world.path("ran").display().to_string();
    join(&format!("[ -e {marker} ] && echo $NODE_JOIN_BINDING || ! touch {marker}"), "").exits(0);
    let sent = plugin.script.lock().unwrap().requests.remove(0);
    assert_eq!(sent["proof"], sent["binding"]);
    assert_has!(server.node_join("node", "--authorizer external").run().exits(2), "needs --proof-command");
}

mod hetzner {
    use super::*;
    use crate::support::double::{header, pairs};
    use crate::support::process::{Daemon, command};

    const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/hetzner");

    fn listed(id: u32, name: &str, network: u32, address: &str) -> Value {
        json!({
            "id": id, "name": name, "status": "running", "created": minutes_ago(1), "labels": {"pool": "web"},
            "public_net": {"ipv4": {"ip": "203.0.113.7"}, "ipv6": {"ip": "2001:db8:1::/64"}},
            "server_type": {"name": "cx23"}, "private_net": [{"network": network, "ip": address, "alias_ips": ["127.0.0.9"]}],
        })
    }

    #[test]
    #[ignore = "needs Python: use tests/run"]
    fn the_example_admits_a_server_only_from_its_address_on_the_network_and_frees_its_name() {
        let mut servers: Vec<Value> = (1..60).map(|id| listed(id, &format!("other-{id}"), 9, "127.0.0.1")).collect();
        servers.push(listed(100, "Web-1", 4711, "127.0.0.1"));
        let cloud = Arc::new(Mutex::new((servers, 0)));
        let shared = cloud.clone();
        let api = Double::start("127.0.0.1", move |head, _| {
            assert_eq!(header(head, "authorization"), "Bearer token");
            let (servers, calls) = &mut *shared.lock().unwrap();
            *calls += 1;
            let page = pairs(head.uri.query().unwrap_or("page=1")).into_iter().find(|(key, _)| key == "page");
            let page: usize = page.unwrap().1.parse().unwrap();
            let meta = json!({"pagination": {"next_page": (page * 50 < servers.len()).then_some(page + 1)}});
            (200, json!({"servers": servers.chunks(50).nth(page - 1), "meta": meta}).to_string())
        });
        let mut world = World::standalone();
        let cluster =
            format!("--cluster-name prod --api-server https://api.test --ca-file {}", world.ca.cert.display());
        let init = format!(
            "init --authorizer external --plugin {EXAMPLE}/values.yaml --match network=4711 --server-name 10.0.0.2 --provisioner plain --out out {cluster}"
        );
        world.admin_command(&init).args(["--proof-command", "echo 100"]).run().ok();
        assert_has!(read(world.path("out/user-data.yaml")), "--proof-command 'echo 100'");
        let config = serde_saphyr::from_str::<Value>(&read(world.path("out/values.yaml"))).unwrap()["config"].take();
        world.configure(json!({"authorizers": config["authorizers"], "rules": config["rules"], "lifecycle": {"absenceGrace": "1ms"}}));
        world.configure(json!({"authorizers": {"external": {"socket": "plugin.sock"}}}));
        let server = world.start();
        let join = |proof: &str, from: &str| server.join(&with(&request(), json!({"proof": proof}))).from(from);
        server.refuses(join("100", "127.0.0.1"), "503 plugin-unavailable");

        let mut python = command("python3");
        python.arg(format!("{EXAMPLE}/plugin.py")).env("PLUGIN_SOCKET", world.path("plugin.sock"));
        python.envs([
            ("HCLOUD_ENDPOINT", api.url.as_str()),
            ("HCLOUD_TOKEN", "token\n"),
            ("HCLOUD_NETWORK", "4711"),
            ("REPLICAS", "1"),
        ]);
        let _plugin = Daemon::start(&mut python, &world.path(""));
        until("the plug-in", || {
            world.admin("doctor --config admin.yaml").stdout.contains("ok       the plug-in hetzner")
        });
        server.refuses(join("100", "127.0.0.9"), "403 wrong-source-address");
        server.refuses(join("../100", "127.0.0.1"), "403 invalid-proof");
        // The same address, on another network.
        for id in 1..40 {
            join(&id.to_string(), "127.0.0.1").send().problem("503 machine-not-ready");
        }
        assert!(cloud.lock().unwrap().1 < 39);
        assert_has!(
            server.node_join("node", "").args(["--proof-command", "echo 100"]).run().exits(0),
            "joined as web-1"
        );
        let explained = world.admin("explain web-1 --config admin.yaml -o json").ok();
        for part in ["\"serverType\": \"cx23\"", "203.0.113.7", "2001:db8:1::1"] {
            assert_has!(explained, part);
        }

        *cloud.lock().unwrap().0.last_mut().unwrap() = listed(101, "web-1", 4711, "127.0.0.2");
        let reply =
            eventually("the successor", || Some(join("101", "127.0.0.2").send()).filter(|reply| reply.status == 200));
        assert_eq!([&reply.ok()["nodeName"], &reply.ok()["providerId"]], ["web-1", "hcloud://101"]);
    }
}
