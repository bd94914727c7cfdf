//! Each authorizer's half in `node-join` leads to a kubeconfig that the API server accepts.

use std::process::Command;

use crate::support::aws::Imds;
use crate::support::gce::Google;
use crate::support::pki::{CA, CLIENT, Pair, spec};
use crate::support::sts::Sts;
use crate::support::*;

/// Joins by token, and then by certificate with the same secret.
fn joins_as(server: &Server, name: &str, prepare: impl Fn(&mut Command) -> &mut Command) {
    let world = server.world;
    for (credential, file, user) in [
        ("token", "bootstrap-kubeconfig", "system:bootstrap:"),
        ("certificate", "kubeconfig", &format!("system:node:{name}")),
    ] {
        prepare(&mut server.node_join("node", &format!("--timeout 20s --credential {credential}"))).run().exits(0);
        let kubeconfig = world.path("node/var/lib/kubelet").join(file);
        until(file, || world.cluster().kubectl_with(&kubeconfig).words("auth whoami").run().stdout.contains(user));
    }
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn gce() {
    let mut world = World::in_shared_cluster();
    let google = Google::serve(&mut world);
    let vm = google.create(json!({"networkInterfaces": [{"networkIP": "127.0.0.1"}]}));
    let metadata = google.metadata_of("127.0.0.1", &vm);
    joins_as(&world.start(), vm.name(), |join| {
        join.words("--authorizer gce").env("GCE_METADATA_HOST", metadata.url.replace("http://", ""))
    });
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn aws_sts() {
    let mut world = World::in_shared_cluster();
    let sts = Sts::serve(&mut world);
    let instance = world.launch(|it| it.address = "127.0.0.1".into());
    let imds = Imds::start("127.0.0.1", &instance);
    imds.grant(None, &sts.session_of(&instance, "aws:ec2-instance"));
    joins_as(&world.start(), &instance.dns_name, |join| {
        join.words("--authorizer aws-sts").env("AWS_EC2_METADATA_SERVICE_ENDPOINT", &imds.double.url)
    });
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn x509() {
    let mut world = World::in_shared_cluster();
    let name = unique("metal");
    let ca = Pair::root(&world.path(""), spec("/CN=Devices", CA));
    let device = ca.issue(spec(&format!("/CN={name}"), CLIENT));
    let server = world.only("x509", json!({"caFile": ca.cert}), json!({})).start();
    joins_as(&server, &name, |join| {
        join.words("--authorizer x509 --tls-cert").arg(&device.cert).arg("--tls-key").arg(&device.key)
    });
}
