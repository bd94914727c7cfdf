//! A running cluster's nodes come under our checks.

use crate::support::aws::{Imds, Instance};
use crate::support::gce::Google;
use crate::support::pki::{CLIENT, Pair, spec};
use crate::support::*;

fn results(world: &World, arguments: &str) -> Value {
    let items: Vec<Value> = serde_json::from_str(&world.nodes(&format!("adopt {arguments} -o json")).ok()).unwrap();
    items.iter().map(|item| (text(&item["name"]).to_owned(), item["result"].clone())).collect()
}

/// A node that joined some other way, with its pair in a kubeconfig under the world's folder of its name.
fn running_node(world: &World, name: &str) -> Pair {
    let pair = world.ca.issue(spec(&format!("/O=system:nodes/CN=system:node:{name}"), CLIENT));
    let [certificate, key] = [&pair.cert, &pair.key].map(|path| pki::openssl("base64 -A", &read(path)));
    let user = json!({"client-certificate-data": certificate, "client-key-data": key});
    world.cluster().write_kubeconfig(&world.path(name).join("var/lib/kubelet/kubeconfig"), &world.cluster().url, user);
    pair
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn adopts_the_nodes_that_the_cloud_and_the_rules_bear_out() {
    let mut world = World::in_own_cluster("127.0.0.1");
    let aws_rule = with(
        &world.config["rules"][0],
        json!({"match": {"account": ["999999999999", aws::ACCOUNT], "vpc": "vpc-0abc"}}),
    );
    let google = Google::serve(&mut world);
    world.configure(json!({"rules": [aws_rule, world.config["rules"][0]]}));
    let cluster = world.cluster();
    let vm = google.create(json!({}));
    let [plain, short, odd, outside, victim] = [(); 5].map(|()| world.launch(|it| it.launched_at = minutes_ago(9000)));
    world.ec2.set(&Instance { vpc: "vpc-0bad".into(), ..outside.clone() });
    let short_name = short.dns_name.split('.').next().unwrap();
    let nodes = [
        (plain.dns_name.as_str(), plain.provider_id(), true),
        (short_name, short.provider_id(), true),
        (vm.name(), format!("gce://acme/europe-west1-b/{}", vm.name()), true),
        ("odd", odd.provider_id(), false),
        (&outside.dns_name, outside.provider_id(), false),
        ("liar", victim.provider_id(), false),
        ("no-provider-id", String::new(), false),
    ];
    for (name, provider_id, _) in &nodes {
        cluster.register(name, provider_id);
    }
    let expected = |result: &str| -> Value {
        nodes.iter().map(|(name, _, is_sound)| (*name, if *is_sound { result } else { "skipped" })).collect()
    };
    assert_eq!(results(&world, "--all --dry-run"), expected("would adopt"));
    assert_eq!(world.records().len(), 0);
    assert_eq!(results(&world, "--all"), expected("adopted"));
    assert_eq!(results(&world, "--all"), expected("on record"));

    world.nodes("adopt odd").exits(1);
    assert_eq!(results(&world, &format!("odd --provider-id {}", odd.provider_id()))["odd"], "adopted");
    assert_has!(
        world.nodes(&format!("adopt liar --provider-id {}", odd.provider_id())).stdout,
        "already has the name odd"
    );
    assert_eq!(cluster.record(short_name).unwrap()["spec"]["history"][0]["action"], "adopt");
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn an_adopted_node_binds_its_secret_by_its_certificate_and_then_lives_like_any_other() {
    let world = World::in_own_cluster("127.0.0.1");
    let server = world.start();
    let cluster = world.cluster();
    let instance = world.launch(|it| it.address = "127.0.0.1".into());
    let name = &instance.dns_name;
    let imds = Imds::start("127.0.0.1", &instance);
    let pair = running_node(&world, name);
    let never_seen = world.ca.issue(spec(&format!("/O=system:nodes/CN=system:node:{name}"), CLIENT));
    cluster.register(name, &instance.provider_id());
    let run = || {
        server
            .node_join(name, "--authorizer aws")
            .env("AWS_EC2_METADATA_SERVICE_ENDPOINT", &imds.double.url)
            .run()
            .exits(0)
    };
    assert_has!(run(), "nodes adopt");

    world.nodes(&format!("adopt {name}")).ok();
    server.refuses(server.join_as(&instance), "403 already-joined");
    let bind = || server.call("/v1/bind").json(&json!({"joinSecret": OTHER_SECRET}));
    server.refuses(bind(), "403 untrusted-client");
    let forger = Pair::root(&world.path(""), spec("/CN=kubernetes", pki::CA));
    server.refuses(
        bind().identity(&forger.issue(spec(&format!("/O=system:nodes/CN=system:node:{name}"), CLIENT))),
        "403 untrusted-client",
    );
    assert_has!(run(), "is bound");
    server.refuses(bind().identity(&pair), "403 already-joined");
    cluster.rotate(&(never_seen.pem() + &read(&never_seen.key)), name).unwrap();
    std::fs::remove_dir_all(world.path(name).join("var/lib/kubelet")).unwrap();
    assert_has!(run(), "joined as");

    world.ec2.set(&instance.terminated());
    let successors = server.pair_for(&world.launch(|it| it.dns_name = name.clone()));
    until("the certificates from before adoption to be cut off", || {
        server.denies(name, &pair.pem()) && server.denies(name, &never_seen.pem())
    });
    assert!(!server.denies(name, &successors));
    server.refuses(bind().identity(&never_seen), "403 not-adopted");
}
