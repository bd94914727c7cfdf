//! `node-authorizer doctor`, on a sound installation and then on one with everything wrong.

use crate::support::aws::ACCOUNT;
use crate::support::pki::{CA, Pair, Spec, spec};
use crate::support::*;

/// The checks that do not pass, each of which must come with a fix.
fn findings(world: &World) -> Vec<String> {
    let run = world.admin("doctor --config admin.yaml -o json");
    let all: Vec<Value> = serde_json::from_str(&run.stdout).unwrap_or_else(|_| panic!("{run:?}"));
    assert_eq!(run.code == Some(1), all.iter().any(|finding| finding["level"] == "error"));
    let failed =
        all.iter().filter(|finding| finding["level"] != "ok").inspect(|finding| assert!(finding["fix"].is_string()));
    failed.inspect(|finding| eprintln!("{finding}")).map(|finding| text(&finding["check"]).to_owned()).collect()
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn is_clean_when_all_is_well_and_finds_each_fault() {
    let mut world = World::in_own_cluster("127.0.0.1");
    let _sts = world.identify_as(ACCOUNT);
    let rule = with(&world.config["rules"][0], json!({"match": {"region": "eu-west-1", "vpc": "vpc-0abc"}}));
    world.configure(json!({"rules": rule}));
    assert_eq!(
        findings(&world),
        ["a running server", "the admission policy", "the admission webhooks", "the revocation webhook"]
    );
    let server = world.start_enforcing();
    until("its log", || world.admin("why nothing").ok().contains("never reached"));
    world.cluster().use_webhook(&server.url);
    until("a clean doctor", || findings(&world).is_empty());
    assert_eq!(world.cluster().get("/api/v1/namespaces/kube-system/secrets").unwrap()["items"], json!([]));
    drop(server);

    let cluster = world.cluster();
    cluster.change_flag("--enable-admission-plugins NodeRestriction --enable-bootstrap-token-auth", "");
    cluster.allow_self_renewal("--group system:nodes");
    for line in [
        "create clusterrolebinding blanket --clusterrole system:certificates.k8s.io:certificatesigningrequests:nodeclient --group system:bootstrappers",
        "create clusterrolebinding legacy --clusterrole system:node --group system:nodes",
        "delete clusterrolebinding node-authorizer node-authorizer-tokens",
        "delete crd decisionlogs.nodeauthorizer.dev",
    ] {
        cluster.kubectl().words(line).run().ok();
    }
    cluster.register("far", "aws:///us-west-2-lax-1a/i-0abc");
    let ca = Pair::root(&world.path(""), Spec { valid: (-DAY, 9 * DAY), ..spec("/CN=untrusted", CA) });
    world.configure(
        json!({"cluster": {"caFile": ca.cert}, "signer": {"local": {"certFile": ca.cert, "keyFile": ca.key}}}),
    );
    world.ec2.state().failure = Some(ec2::error(403, "UnauthorizedOperation", ""));
    let expected = "resource definitions; a running server; the server's RBAC; Node authorization; NodeRestriction; no blanket CSR approval; \
                    no stock self-renewal; token authentication; the tokens' RBAC; the admission webhooks; the revocation webhook; \
                    every Node is on record; expiry of cluster.caFile; expiry of the signer's certFile; the API server trusts our CA; EC2 in 011122223333, eu-west-1; \
                    the AWS certificate of us-west-2; EC2 in 011122223333, us-west-2";
    assert_eq!(findings(&world).join("; "), expected);
}
