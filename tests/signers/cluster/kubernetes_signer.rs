//! The signer `kubernetes`: the controller manager signs, and the server holds no CA key.

use crate::support::aws::Imds;
use crate::support::cluster::CSRS;
use crate::support::pki::{CA, P256, Pair, csr, node_csr, spec};
use crate::support::*;

fn keyless(mut world: World) -> World {
    world.configure(json!({"signer": {"local": null, "kubernetes": {}}}));
    world
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn node_join_asks_again_with_the_names_that_it_is_told() {
    let world = keyless(World::in_shared_cluster());
    let server = world.start();
    let instance = world.launch(|it| it.secondary_addresses = vec!["127.0.0.1".into()]);
    let imds = Imds::start("127.0.0.1", &instance);
    let output = server
        .node_join("node", "--authorizer aws")
        .env("AWS_EC2_METADATA_SERVICE_ENDPOINT", &imds.double.url)
        .run()
        .exits(0);
    assert!(!output.contains("trying again"));

    let [client, serving] = ["client", "server"]
        .map(|kind| read(world.path(&format!("node/var/lib/kubelet/pki/kubelet-{kind}-current.pem"))));
    assert_eq!(world.cluster().whoami(&client, "")["username"], format!("system:node:{}", instance.dns_name));
    assert_eq!(pki::alternative_names(&serving), [instance.dns_name.as_str(), &instance.address]);
    let [from, until] = pki::validity(&client);
    assert!((648..=720).contains(&until.duration_since(from).as_hours()));
    let recorded = world.cluster().record(&instance.dns_name).unwrap()["spec"]["certificates"].take();
    assert_eq!([&recorded[0]["sha256"], &recorded[1]["sha256"]], [&pki::sha256(&client), &pki::sha256(&serving)]);
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn files_no_csr_that_is_not_exact_and_tells_only_the_owner_what_it_must_be() {
    let world = keyless(World::in_shared_cluster());
    let server = world.start();
    let instance = world.launch(|_| {});
    let name = &instance.dns_name;
    let address = &instance.address;
    let serving = |sans: &str| {
        csr(P256, &format!("/O=system:nodes/CN=system:node:{name}"), &format!("-addext subjectAltName={sans}")).pem
    };
    let exact = json!({"clientCsr": node_csr(name).pem, "servingCsr": serving(&format!("IP:{address},DNS:{name}"))});
    for change in [
        json!({"clientCsr": node_csr("control-plane-1").pem}),
        json!({"clientCsr": exact["servingCsr"]}),
        json!({"servingCsr": serving(&format!("DNS:{name},IP:{address},DNS:kubernetes"))}),
        json!({"servingCsr": serving(&format!("DNS:{name},IP:{address},URI:spiffe://a"))}),
        json!({"servingCsr": serving(&format!("DNS:{name},DNS:{address}"))}),
        json!({"servingCsr": serving(&format!("DNS:{name},IP:{address} -addext basicConstraints=CA:TRUE"))}),
    ] {
        server.refuses(server.join_with(&instance, with(&exact, change)), "409 csr-mismatch");
    }
    let problem = server.join_as(&instance).send().problem("409 csr-mismatch");
    assert_eq!(problem["expected"], json!({"nodeName": name, "servingNames": [name, address]}));
    server.join_with(&instance, exact).send().ok();
    server.refuses(server.join_with(&instance, json!({"joinSecret": OTHER_SECRET})), "403 already-joined");
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn a_controller_manager_that_is_down_or_has_another_ca_is_a_retry_and_leaves_no_csr() {
    let mut world = keyless(World::in_own_cluster("127.0.0.1"));
    let request = with(&world::named("a"), json!({"clientCsr": node_csr("a").pem}));
    let other = Pair::root(&world.path(""), spec("/CN=other", CA));
    world.configure(json!({"cluster": {"caFile": other.cert}}));
    let server = world.start();
    let cause = || {
        let reply = server.join(&request).send();
        reply.problem("503 signer-unavailable");
        assert_eq!(world.cluster().get(CSRS).unwrap()["items"], json!([]));
        server.audit_of(&reply)["cause"].to_string()
    };
    until("the controller manager to sign", || cause().contains("does not chain to cluster.caFile"));
    world.cluster().controller_manager().signal("KILL");
    assert_has!(cause(), "check the controller manager");

    let own_certificate = json!({"tls": {"certFile": null, "keyFile": null, "names": "join.test"}});
    assert_has!(world.start_error(own_certificate), "needs the signer `local` or `awsKms`");
}
