//! nodeup's three kinds of token.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::support::aws::{ACCOUNT, REGION};
use crate::support::gce::{Google, Vm};
use crate::support::kops_controller::{Identity, KopsController};
use crate::support::nodeup::*;
use crate::support::pki::openssl;
use crate::support::process::command;
use crate::support::*;

const STS_HOST: &str = "sts.eu-west-1.amazonaws.com";

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn on_aws_a_token_is_good_only_as_nodeup_makes_it_and_for_its_own_body() {
    let mut world = World::in_shared_cluster();
    let kops = KopsOnAws::serve(&mut world);
    // This must not move nodeup's calls to a host that it did not sign for.
    world.environment.push(("AWS_USE_DUALSTACK_ENDPOINT", "true".to_owned()));
    let server = world.start();
    let instance = world.launch(|_| {});
    let credentials = kops.sts.session_of(&instance, ROLE);
    let call = |token: &str, body: &str| server.bootstrap(token, body).from(&instance.address);
    let headers = signed_headers(&credentials, CONFIG_CALL, Timestamp::now());
    let url = presigned(&credentials, CONFIG_CALL, STS_HOST);
    let v1 = |changes: Value| token("x-aws-sts", &with(&headers, changes));
    let v2 = |from: &str, to: &str| token("x-aws-sts-v2", &url.to_string().replace(from, to));
    let unbound = text(&headers["Authorization"][0]).replace(";x-kops-request-sha", "");

    let refused_unsent = [
        String::new(),
        "Bearer abc".to_owned(),
        "x-aws-sts !".to_owned(),
        token("x-gce-tpm", &json!({})),
        token("x-aws-sts-v2", &headers),
        v1(json!({"Authorization": [unbound]})),
        v1(json!({"authorization": headers["Authorization"]})),
        v1(json!({"Host": ["sts.example"]})),
        v1(json!({"X-Amz-Date": [headers["X-Amz-Date"][0], headers["X-Amz-Date"][0]]})),
        v1(json!({"X-Amz-Security-Token": ["a\r\nHost: b"]})),
        token("x-aws-sts", &headers.to_string().replace(REGION, "s3-eu-west-1")),
        token("x-aws-sts-v2", &presigned(&credentials, CONFIG_CALL, "sts.eu-west-1.amazonaws.com.example")),
        v2("GetCallerIdentity", "GetSessionToken"),
        v2("&Version", "&Action=AssumeRole&Version"),
        v2("&Version", "&X-Amz-Other=1&Version"),
        v2("amazonaws.com/?", "amazonaws.com/other?"),
        v2("\"GET\"", "\"POST\""),
        v2("%3Bx-kops-request-sha", ""),
    ];
    at_once(&refused_unsent, |token| server.refuses(call(token, CONFIG_CALL), "403 invalid-proof"));
    let old = token("x-aws-sts", &signed_headers(&credentials, CONFIG_CALL, minutes_ago(6)));
    server.refuses(call(&old, CONFIG_CALL), "503 clock-skew");
    // The server also asks STS about itself, when it looks for other tests' machines.
    let proofs_sent =
        || kops.sts.state().calls.iter().filter(|host| !host.starts_with("127.")).cloned().collect::<Vec<_>>();
    assert_eq!(proofs_sent(), [""; 0]);

    for token in [token("x-aws-sts", &headers), token("x-aws-sts-v2", &url)] {
        let before = kops.forwarded();
        server.refuses(call(&token, &certificate_call(0)), "403 invalid-proof");
        assert_eq!(kops.forwarded(), before);
        call(&kops.vouch(token, &instance, &instance.id), CONFIG_CALL).send().ok();
    }
    assert_eq!(proofs_sent(), [STS_HOST; 4]);
    assert_eq!(kops.forwarded(), 2);
    assert!(!server.daemon.log().contains("session+token") && !server.daemon.log().contains("session%2Btoken"));
}

/// The envelope of a statement for this body, with changes, that one of [`KEYS`] has signed.
fn tpm_envelope(world: &World, vm: &Vm, body: &str, key: usize, changes: Value) -> Value {
    let statement = json!({
        "gcpProjectID": "acme", "zone": "europe-west1-b", "instance": vm.name(), "requestHash": body_hash(body) + "=",
        "timestamp": Timestamp::now().as_second(), "audience": "kops.k8s.io/node-bootstrap",
    });
    let statement = with(&statement, changes).to_string();
    let file = world.path(&unique("tpm"));
    write(&file, &KEYS[key].0);
    let line = command("openssl").words("dgst -sha256 -hex -sign").arg(file).feed(&statement).ok();
    let signature = hex::decode(line.split_whitespace().last().unwrap()).unwrap();
    json!({"data": BASE64_STANDARD.encode(statement), "signature": BASE64_STANDARD.encode(signature)})
}

#[test]
#[ignore = "needs a control plane: use tests/run"]
fn on_gce_a_token_is_good_only_from_the_vms_own_tpm_and_for_its_own_body() {
    let mut world = World::in_shared_cluster();
    let google = Google::serve(&mut world);
    let controller = KopsController::serve(&mut world);
    let server = world.start();
    let vm = google.create(json!({}));
    let body = certificate_call(1);
    let envelope = |key: usize, changes: Value| tpm_envelope(&world, &vm, &body, key, changes);
    let call = |envelope: &Value| server.bootstrap(&token("x-gce-tpm", envelope), &body).from(vm.address());
    let valid = envelope(0, json!({}));

    let refused_unsent = [
        envelope(0, json!({"audience": "other"})),
        envelope(0, json!({"requestHash": body_hash(CONFIG_CALL) + "="})),
        envelope(0, json!({"Instance": "other"})),
        envelope(0, json!({"instance": "../../global"})),
        envelope(0, json!({"instance": vm.0["id"]})),
        envelope(0, json!({"gcpProjectID": "4242"})),
        with(&valid, json!({"Data": valid["data"]})),
    ];
    at_once(&refused_unsent, |envelope| server.refuses(call(envelope), "403 invalid-proof"));
    server.refuses(call(&envelope(0, json!({"timestamp": minutes_ago(6).as_second()}))), "503 clock-skew");
    assert!(!google.state().calls.iter().any(|path| path.contains(vm.name())));

    server.refuses(call(&envelope(0, json!({"instance": "unlisted"}))), "503 machine-not-ready");
    let identity = format!("{}/getShieldedInstanceIdentity", vm.path());
    google.state().resources.insert(identity.clone(), json!({}));
    server.refuses(call(&valid), "503 machine-not-ready");
    google.state().resources.insert(identity, json!({"signingKey": {"ekPub": openssl("pkey -pubout", &KEYS[0].0)}}));
    server.refuses(call(&envelope(1, json!({}))), "403 invalid-proof");
    assert!(controller.state().calls.is_empty());

    let identity = Identity { name: vm.name().to_owned(), alternative_names: vec![vm.address().to_owned()] };
    controller.state().identities.insert(token("x-gce-tpm", &valid), identity);
    call(&valid).send().ok();
    let machine = format!("gce:acme/europe-west1-b/{}", text(&vm.0["id"]));
    assert_eq!(world.records()[0]["spec"]["machine"], machine);
}

mod recorded {
    use super::*;
    use crate::support::clock::Clock;
    use crate::support::faulty_api::{Fault, FaultyApi};
    use crate::support::pki::{CA, Pair, Spec, spec};

    /// The server's clock is set back to when they were recorded, so it is kept from seeing the API server's.
    #[test]
    #[ignore = "needs a control plane and recorded requests: use tests/run"]
    fn what_kops_own_client_sent_is_verified_and_passed_on_byte_for_byte() {
        let file = format!("{}/nodeup-requests.json", std::env::var("KOPS_TEST_DATA").unwrap());
        let requests: Vec<Value> = serde_json::from_str(&read(file)).unwrap();
        let signed_at: Timestamp = "2026-12-25T15:58:41Z".parse().unwrap();
        let offset = signed_at.as_second() - Timestamp::now().as_second();

        let mut world = World::in_own_cluster("127.0.0.1");
        let api = FaultyApi::serve(&mut world);
        api.fault.send_replace(Fault::HidesDate);
        world.ca = Pair::root(&world.path(""), Spec { valid: (offset - DAY, DAY), ..spec("/CN=kubernetes", CA) });
        let names = "subjectAltName=IP:127.0.0.1,DNS:kops-controller.internal.prod";
        let tls = world.ca.issue(Spec { valid: (offset - DAY, DAY), ..spec("/CN=server", names) });
        let mut kops = KopsOnAws::serve(&mut world);
        kops.controller = KopsController::listen_as(&world, "127.0.0.1:0", tls.clone());
        world.configure(json!({
            "cluster": {"caFile": world.ca.cert}, "tls": {"certFile": tls.cert, "keyFile": tls.key},
            "nodeup": {"upstream": kops.controller.double.url, "tls": null},
        }));
        let instance = world.launch(|it| it.launched_at = signed_at);
        let credentials = ["test", "test", "test-session-token"].map(str::to_owned);
        kops.sts.accept(&credentials, &format!("arn:aws:sts::{ACCOUNT}:assumed-role/{ROLE}/{}", instance.id));
        let (server, _clock) = Clock::start_server(&world, offset);
        until("the server to be ready", || server.is_ready());

        let mut sent = Vec::new();
        for (request, part) in requests.iter().zip(["nodeConfig", "Certs"]) {
            let token = kops.vouch(text(&request["headers"]["Authorization"]).to_owned(), &instance, &instance.id);
            let body = text(&request["body"]).to_owned();
            let reply = server.bootstrap(&token, &body).header("Accept-Encoding: gzip").from(&instance.address).send();
            assert!(!reply.ok()[part].as_object().unwrap().is_empty());
            sent.push((token, body));
        }
        assert_eq!(kops.controller.state().calls, sent);
        assert_eq!(world.records()[0]["spec"]["certificates"].as_array().unwrap().len(), 3);
    }
}
