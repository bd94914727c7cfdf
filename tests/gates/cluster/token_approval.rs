//! A cluster that approves every token's request gets no token from us.

use crate::support::world::named;
use crate::support::*;

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn issues_no_token_under_blanket_approval_unless_the_config_accepts_it() {
    let mut world = World::in_own_cluster("127.0.0.1");
    let bind = |name: &str, group: &str| {
        let role = "system:certificates.k8s.io:certificatesigningrequests:nodeclient";
        world
            .cluster()
            .kubectl()
            .words(&format!("create clusterrolebinding {name} --clusterrole {role} --group {group}"))
            .run()
            .ok();
    };
    let token_for = |name: &str| with(&named(name), json!({"credential": "token"}));
    bind("kubeadm", "system:bootstrappers:kubeadm:default-node-token");
    let server = world.start();
    server.join(&token_for("a")).send().ok();

    for group in ["system:authenticated", "system:bootstrappers:node-authorizer", "system:bootstrappers"] {
        world.cluster().kubectl().words("delete clusterrolebinding blanket --ignore-not-found").run().ok();
        until("tokens to be issued", || server.join(&token_for("a")).send().status == 200);
        bind("blanket", group);
        until("the binding to be noticed", || server.join(&token_for("a")).send().status != 200);
        let reply = server.join(&token_for("b")).send();
        assert_has!(text(&reply.problem("503 tokens-unsafe")["detail"]), "ClusterRoleBinding \"blanket\"");
        assert_eq!(world.cluster().record("b"), None);
    }
    server.join(&named("c")).send().ok();
    drop(server);

    let server = world.start();
    until("the start-up warning", || server.daemon.log().contains("blanket"));
    drop(server);
    let server = world.configure(json!({"tokens": {"acceptAutoApproval": true}})).start();
    server.join(&token_for("b")).send().ok();
    until("the warning", || server.daemon.log().contains("INSECURE: tokens.acceptAutoApproval"));
}
