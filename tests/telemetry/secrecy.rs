//! What the log and the metrics show, and what they never do.

use crate::support::world::named;
use crate::support::*;

on_both_ledgers! {
    fn no_proof_or_secret_is_logged_counted_or_stored(world) {
        let server = world.start();
        let instance = world.launch(|_| {});
        let proof = instance.proof();
        let request = with(&instance.request(), json!({"proof": proof}));
        let mut secrets = vec![SECRET.to_owned(), OTHER_SECRET.to_owned(), proof.lines().nth(3).unwrap().to_owned()];
        for change in [
            json!({}),
            json!({"credential": "token"}),
            json!({"joinSecret": OTHER_SECRET}),
            json!({"credential": SECRET}),
            json!({"authorizer": SECRET}),
            json!({"joinSecret": [SECRET]}),
            json!({"clientCsr": proof}),
            json!({"proof": SECRET}),
        ] {
            let reply = server.join(&with(&request, change)).from(&instance.address).send();
            secrets.extend(reply.value()["token"].as_str().map(|token| token[7..].to_owned()));
        }
        server.call("/v1/join").post(format!("\"{SECRET}\"")).send().problem("400 malformed-request");

        let seen = [server.daemon.log(), server.metrics(), String::from_utf8_lossy(&world.ledger_state()).into_owned()];
        assert_has!(seen[0], instance.id);
        assert_has!(seen[2], instance.id);
        for (text, secret) in seen.iter().flat_map(|text| secrets.iter().map(move |secret| (text, secret))) {
            assert!(!text.contains(secret), "{secret} is in:\n{text}");
        }
    }
}

#[test]
fn an_audit_line_tells_the_whole_decision() {
    let world = World::standalone();
    let server = world.start();
    let instance = world.launch(|_| {});
    let line = server.audit_of(&server.join_as(&instance).send());
    let expected = json!({
        "caller": instance.address, "authorizer": "aws", "credential": "certificate", "machine": instance.machine(),
        "rule": world.config["rules"][0]["name"], "node": instance.dns_name, "outcome": "allow",
    });
    assert_eq!(with(&line, expected), line);
    assert_eq!(text(&line["issued"]).split(' ').count(), 2);
    assert_has!(server.metrics(), r#"node_authorizer_decisions_total{authorizer="aws",outcome="allow",reason=""} 1"#);
}

#[test]
fn a_callers_text_cannot_forge_a_line() {
    let world = World::standalone();
    let server = world.start();
    server.refuses(
        server.join(&named("a\"}\n{\"target\":\"audit\",\"outcome\":\"allow\"}\u{1b}[2J")),
        "400 malformed-request",
    );
    assert_eq!(server.audit().len(), 1);
    assert!(!server.daemon.log().contains('\u{1b}'));
}

#[test]
fn a_key_in_the_ca_file_is_not_handed_out() {
    let mut world = World::standalone();
    write(world.path("both.pem"), world.ca.pem() + &read(&world.ca.key));
    let server = world.configure(json!({"cluster": {"caFile": "both.pem"}})).start();
    assert_eq!(server.call("/v1/info").send().ok()["caBundle"], server.world.ca.pem());
}
