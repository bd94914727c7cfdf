//! With a real kubelet, on a real control plane.

mod image;
mod joining;
mod kops;
mod life;

use crate::support::aws::{Imds, Instance};
use crate::support::node::Node;
use crate::support::pki::{CLIENT, Spec, spec};
use crate::support::process::NODE_JOIN;
use crate::support::*;

const CURRENT: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";

struct Scene {
    node: Node,
    world: World,
    instance: Instance,
    imds: Imds,
}

impl Scene {
    fn new() -> Self {
        let node = Node::boot();
        let world = World::in_own_cluster(&node.gateway);
        let instance = world.launch(|instance| instance.address = node.address.clone());
        write(node.path("/etc/node-authorizer/ca.crt"), world.ca.pem());
        node.set_dmi("sys_vendor", "Amazon EC2");
        Self { imds: Imds::start(&node.gateway, &instance), node, world, instance }
    }

    fn node_join(&self, server: &Server, flags: &str) -> String {
        let flags = format!("--server {} --ca-file /etc/node-authorizer/ca.crt {flags}", server.url);
        self.node
            .command(NODE_JOIN)
            .env("AWS_EC2_METADATA_SERVICE_ENDPOINT", &self.imds.double.url)
            .words(&flags)
            .run()
            .exits(0)
    }

    /// The machine's own host name is another, so this also shows that the cloud's name reached the kubelet.
    fn assert_ready(&self) {
        let node = self.node.ready(&self.world, &self.instance.dns_name);
        assert_eq!(node["spec"]["providerID"], format!("aws:///eu-west-1a/{}", self.instance.id));
    }

    fn assert_token_is_cleaned_up(&self, kubeconfig: &str) {
        let kubeconfig: Value = serde_saphyr::from_str(&read(self.node.path(kubeconfig))).unwrap();
        let token = text(&kubeconfig["users"][0]["user"]["token"]);
        let cluster = self.world.cluster();
        until("the Secret to go", || cluster.token_secret(token).is_none());
    }
}

/// Replaces the kubelet's certificate with one that expired yesterday.
fn expire_certificate(world: &World, node: &Node, name: &str) {
    let subject = format!("/O=system:nodes/CN=system:node:{name}");
    let expired = world.ca.issue(Spec { valid: (-9 * DAY, -DAY), ..spec(&subject, CLIENT) });
    node.command("tee").arg(CURRENT).feed(expired.pem() + &read(&expired.key)).ok();
}

fn recipe(server: &Server, metadata_url: &str) -> String {
    let recipe = block(include_str!("../../docs/tasks/prepare-nodes.md"), "/v1/kubeconfig/aws");
    let recipe =
        recipe.replace("https://join.example:10443", &server.url).replace("http://169.254.169.254", metadata_url);
    assert!(["jq", "openssl", "169.254", ".example"].iter().all(|word| !recipe.contains(word)));
    recipe
}
