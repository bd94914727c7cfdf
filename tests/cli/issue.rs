//! `node-authorizer issue`: kubelet files with no server and no cluster.

use crate::support::process::{Finished, NODE_AUTHORIZER, command};
use crate::support::*;

fn issue(world: &World, flags: &str) -> Finished {
    write(world.path("config.yaml"), world.config.to_string());
    command(NODE_AUTHORIZER).current_dir(world.path("")).words("issue --root node").words(flags).run()
}

#[test]
fn writes_the_files_that_node_join_would() {
    let mut world = World::standalone();
    world.configure(json!({"cluster": {"reservedNames": "cp-1", "serviceCidr": "10.96.0.0/12"}}));
    issue(
        &world,
        "--config config.yaml --node cp-1 --san 10.0.0.5 --san 10.96.0.1 --san join.test --layout kubeadm --provider-id aws:///a/i-1 --ttl 48h",
    )
    .ok();
    let client = read(world.path("node/var/lib/kubelet/pki/kubelet-client-current.pem"));
    assert_eq!(pki::x509(&client, "-subject"), "subject=CN=system:node:cp-1,O=system:nodes");
    assert!(pki::verifies(&client, &world.ca.cert, "sslclient"));
    let [from, until] = pki::validity(&client);
    assert_eq!(until.duration_since(from).as_hours(), 48);
    assert_eq!(pki::alternative_names(&read(world.path("node/var/lib/kubelet/pki/kubelet.crt"))), ["cp-1", "10.0.0.5"]);
    assert_has!(read(world.path("node/etc/kubernetes/kubelet.conf")), "https://api.test");
    assert_eq!(read(world.path("node/var/lib/node-authorizer/node.env")), "NODE_NAME=cp-1\nPROVIDER_ID=aws:///a/i-1\n");
    assert!(!world.path("ledger.redb").exists());
}

#[test]
fn refuses_the_api_servers_names_and_a_signer_with_no_key() {
    let mut world = World::standalone();
    for flags in ["--node api.test", "--node join.test", "--node api.test --api-server https://127.0.0.1:6443"] {
        assert_has!(issue(&world, &format!("--config config.yaml {flags}")).exits(1), "is a name of the API server");
    }
    assert_has!(issue(&world, "--node cp-1").exits(2), "--config");
    world.configure(json!({"standalone": null, "signer": {"local": null, "kubernetes": {}}}));
    assert_has!(issue(&world, "--config config.yaml --node cp-1").exits(1), "needs the signer `local` or `awsKms`");
    assert!(!world.path("node").exists());
}
