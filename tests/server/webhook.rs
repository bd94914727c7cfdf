//! The webhook's own manners. What it denies is tested with replacement, the admin's commands and the model.

use crate::support::*;

fn review(user: &str) -> Value {
    json!({"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "spec": {"user": user, "groups": ["system:nodes"]}})
}

#[test]
fn denies_a_revoked_node_whatever_its_credential_and_has_no_opinion_on_anyone_else() {
    let world = World::standalone();
    let server = world.start();
    for name in ["a", "b"] {
        server.join(&world::named(name)).send().ok();
    }
    let server = world.administer(server, "revoke a");
    let status = |user: &str| server.call("/v1/webhook/authorize").json(&review(user)).send().ok()["status"].take();
    assert_eq!(
        status("system:node:a"),
        json!({"allowed": false, "denied": true, "reason": "node-authorizer: the node is revoked"})
    );
    for user in ["system:node:b", "system:node:unknown", "a", "admin", "system:node:", "system:node:a/../a"] {
        assert_eq!(status(user), json!({"allowed": false}), "{user}");
    }
    assert_has!(server.metrics(), "node_authorizer_webhook_denials_total 1");
    server.call("/v1/webhook/authorize").post("[]").send().problem("400 malformed-request");
}

#[test]
fn answers_only_the_callers_that_the_config_names() {
    let mut world = World::standalone();
    let server = world.configure(json!({"webhook": {"allowFrom": "127.4.0.0/16"}})).start();
    let from = |address: &str| server.call("/v1/webhook/authorize").json(&review("admin")).from(address).send();
    from("127.4.0.1").ok();
    from("127.0.0.1").problem("403 wrong-source-address");
}

mod kubelet {
    use super::*;

    #[test]
    #[ignore = "needs root: use tests/run"]
    fn by_default_another_host_may_not_ask() {
        let node = node::Node::boot();
        let mut world = World::standalone();
        let server = world.configure(json!({"listen": "0.0.0.0:0"})).start();
        let url = format!("https://{}:{}/v1/webhook/authorize", node.gateway, server.port);
        assert_has!(
            node.command("curl").args(["--silent", "--insecure", "--data", "{}", &url]).run().ok(),
            "wrong-source-address"
        );
    }
}

#[test]
fn a_standalone_server_leaves_renewals_to_the_stock_binding() {
    let world = World::standalone();
    let server = world.start();
    let instance = world.launch(|_| {});
    let id = format!("X509SHA256={}", pki::sha256(&server.pair_for(&instance)));
    let spec = json!({
        "user": format!("system:node:{}", instance.dns_name), "extra": {"authentication.kubernetes.io/credential-id": [id]},
        "resourceAttributes": {"resource": "certificatesigningrequests", "subresource": "selfnodeclient"},
    });
    assert_eq!(
        server.call("/v1/webhook/authorize").json(&json!({"spec": spec})).send().ok()["status"],
        json!({"allowed": false})
    );
}
