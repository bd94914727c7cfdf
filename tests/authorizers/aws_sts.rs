//! The signed GetCallerIdentity call.

use crate::support::aws::{ACCOUNT, Imds, Instance, REGION};
use crate::support::http::Call;
use crate::support::sts::{Credentials, Sts, request};
use crate::support::*;

const IDENTITY: &str = "aws:ec2-instance";

fn join(server: &Server, instance: &Instance, credentials: &Credentials) -> Call {
    server.join(&request(credentials, REGION, Timestamp::now(), "prod")).from(&instance.address)
}

/// Returns the refusal's audit line, and how many calls STS got.
#[track_caller]
fn refuses(expected: &str, request: impl FnOnce(&Sts, &Instance) -> Value) -> (Value, usize) {
    let mut world = World::standalone();
    let sts = Sts::serve(&mut world);
    let server = world.start();
    let instance = world.launch(|_| {});
    let audit = server.refuses(server.join(&request(&sts, &instance)).from(&instance.address), expected);
    assert_eq!(world.ec2.state().calls.len(), 0);
    assert!(!server.daemon.log().contains("session+token"));
    let calls = sts.state().calls.len();
    (audit, calls)
}

fn valid(sts: &Sts, instance: &Instance) -> Value {
    request(&sts.session_of(instance, IDENTITY), REGION, Timestamp::now(), "prod")
}

fn with_proof(request: &Value, changes: Value) -> Value {
    with(request, json!({"proof": with(&serde_json::from_str(text(&request["proof"])).unwrap(), changes).to_string()}))
}

#[test]
fn shares_rules_and_the_machines_identity_with_the_document() {
    let mut world = World::standalone();
    let sts = Sts::serve(&mut world);
    let instance = world.launch(|_| {});
    let credentials = sts.session_of(&instance, IDENTITY);
    let server = world.start();
    server.refuses(server.join_as(&instance), "403 no-rule-matched");
    assert_eq!(join(&server, &instance, &credentials).send().ok()["nodeName"], instance.dns_name);
    drop(server);

    let server = world.rule(0, json!({"authorizer": "aws"})).start();
    server.refuses(server.join_with(&instance, json!({"joinSecret": OTHER_SECRET})), "403 already-joined");
    server.join_as(&instance).send().ok();
    join(&server, &instance, &credentials).send().ok();
    server.refuses(server.join(&valid(&sts, &instance)).from("127.8.8.8"), "403 wrong-source-address");
}

#[test]
fn denies_an_instance_shaped_session_of_a_role_that_the_rule_does_not_name() {
    let (audit, _) = refuses("403 no-rule-matched", |sts, it| {
        request(&sts.session_of(it, "developer"), REGION, Timestamp::now(), "prod")
    });
    assert_has!(text(&audit["cause"]), "role is \"developer\"");

    let mut world = World::standalone();
    let sts = Sts::serve(&mut world);
    world.rule(0, json!({"match": {"role": "nodes"}}));
    let server = world.start();
    let instance = world.launch(|_| {});
    server.refuses(join(&server, &instance, &sts.session_of(&instance, "developer")), "403 no-rule-matched");
    join(&server, &instance, &sts.session_of(&instance, "nodes")).send().ok();
}

#[test]
fn denies_credentials_that_are_not_an_instances() {
    for arn in [
        "arn:aws:iam::A:user/I",
        "arn:aws:sts::A:assumed-role/aws:ec2-instance/me",
        "arn:aws:sts::A:federated-user/I",
        "arn:aws-cn:sts::A:assumed-role/aws:ec2-instance/I",
    ] {
        let session = |sts: &Sts, it: &Instance| sts.session(&arn.replace('A', ACCOUNT).replace('I', &it.id));
        refuses("403 invalid-proof", |sts, it| request(&session(sts, it), REGION, Timestamp::now(), "prod"));
    }
}

#[test]
fn denies_a_strangers_instance() {
    refuses("403 no-rule-matched", |sts, it| valid(sts, &Instance { account: "999999999999".into(), ..it.clone() }));
}

#[test]
fn denies_call_signed_for_another_cluster() {
    refuses("403 invalid-proof", |sts, it| request(&sts.session_of(it, IDENTITY), REGION, Timestamp::now(), "staging"));
}

#[test]
fn denies_call_that_is_replayed_in_another_request() {
    refuses("403 invalid-proof", |sts, it| with(&valid(sts, it), json!({"joinSecret": OTHER_SECRET})));
}

#[test]
fn an_access_key_that_sts_does_not_know_may_only_be_new() {
    refuses("503 cloud-unavailable", |sts, it| with_proof(&valid(sts, it), json!({"accessKeyId": "ASIAOTHER"})));
}

#[test]
fn sends_nothing_that_could_change_the_host_or_a_header() {
    for region in ["s3-us-west-2", "eu-west-1.example.com/", "eu-west-1@x-y-1"] {
        assert_eq!(
            refuses("403 invalid-proof", |sts, it| {
                let signatures = json!({format!("sts.{region}.amazonaws.com"): "0".repeat(64)});
                with_proof(&valid(sts, it), json!({"region": region, "signatures": signatures}))
            })
            .1,
            0
        );
    }
    for change in [
        json!({"accessKeyId": "A, SignedHeaders=host"}),
        json!({"sessionToken": "a\r\nHost: x"}),
        json!({"date": "yesterday"}),
        json!({"signatures": {"sts.eu-west-1.amazonaws.com": "00, SignedHeaders=host"}}),
        json!({"signatures": null}),
    ] {
        assert_eq!(refuses("403 invalid-proof", |sts, it| with_proof(&valid(sts, it), change)).1, 0);
    }
}

#[test]
fn an_old_or_early_call_is_a_retry_that_shows_both_times() {
    for date in [minutes_ago(6), minutes_ago(-6)] {
        let (audit, calls) =
            refuses("503 clock-skew", |sts, it| request(&sts.session_of(it, IDENTITY), REGION, date, "prod"));
        assert_has!(audit["detail"], format!("signed at {date}, and the server's clock says"));
        assert_eq!(calls, 0);
    }
}

#[test]
fn no_failure_or_odd_reply_of_sts_admits_or_denies() {
    let honest = |it: &Instance| sts::identity(&format!("arn:aws:sts::{ACCOUNT}:assumed-role/{IDENTITY}/{}", it.id));
    type Failure<'a> = &'a dyn Fn(&Instance) -> (u16, String);
    let failures: [(Failure, &str); 8] = [
        (
            &|_| sts::error(403, "SignatureDoesNotMatch", "Credential should be scoped to a valid region."),
            "503 cloud-unavailable",
        ),
        (&|_| sts::error(403, "SignatureDoesNotMatch", "Signature expired: it is now later"), "503 clock-skew"),
        (&|_| sts::error(403, "ExpiredToken", ""), "503 clock-skew"),
        (&|_| sts::error(400, "Throttling", ""), "503 cloud-unavailable"),
        (&|_| (200, "{}".into()), "503 cloud-unavailable"),
        (&|it| (302, honest(it)), "503 cloud-unavailable"),
        (&|it| (200, format!("<Other>{}</Other>", honest(it))), "503 cloud-unavailable"),
        (&|it| (200, honest(it).replace("<Account>", "<Arn>x</Arn><Account>")), "503 cloud-unavailable"),
    ];
    for (failure, expected) in failures {
        refuses(expected, |sts, it| {
            sts.state().failure = Some(failure(it));
            valid(sts, it)
        });
    }
}

#[test]
fn node_join_signs_for_every_partition_and_for_ipv6() {
    for (partition, region, dual_stack, host) in [
        ("aws", "eu-west-1", "true", "sts.eu-west-1.api.aws"),
        ("aws-us-gov", "us-gov-west-1", "false", "sts.us-gov-west-1.amazonaws.com"),
        ("aws-cn", "cn-north-1", "false", "sts.cn-north-1.amazonaws.com.cn"),
    ] {
        let mut world = World::standalone();
        let sts = Sts::serve(&mut world);
        world
            .configure(json!({"listen": "[::]:0"}))
            .environment
            .push(("AWS_USE_DUALSTACK_ENDPOINT", dual_stack.into()));
        let instance = world.launch(|it| {
            (it.region, it.address, it.ipv6_addresses) = (region.into(), String::new(), vec!["::1".into()])
        });
        let server = world.start();
        let imds = Imds::start("::1", &instance);
        imds.grant(
            None,
            &sts.session(&format!("arn:{partition}:sts::{ACCOUNT}:assumed-role/{IDENTITY}/{}", instance.id)),
        );
        let mut join = world::node_join(
            &world,
            &format!("https://[::1]:{}", server.port),
            "node",
            "--authorizer aws-sts --timeout 10s",
        );
        join.env("AWS_EC2_METADATA_SERVICE_ENDPOINT", &imds.double.url).run().exits(0);
        assert_eq!(sts.state().calls, [host]);
        assert_has!(world.ec2.state().authorization, format!("/{region}/ec2/"));
    }
}
