//! The identity document: what is accepted, and what is refused before EC2 is asked.

use crate::support::aws::{Instance, OTHER_KEY, REGION_KEY, altered};
use crate::support::*;

/// Sends a known instance's request with another proof, and returns the audit line of its refusal.
#[track_caller]
fn refuses(expected: &str, proof: impl FnOnce(&Instance) -> String) -> Value {
    let world = World::standalone();
    let server = world.start();
    let instance = world.launch(|_| {});
    let audit = server.refuses(server.join_with(&instance, json!({"proof": proof(&instance)})), expected);
    assert_eq!(world.ec2.state().calls.len(), 0);
    audit
}

#[test]
fn accepts_the_proof_however_it_is_wrapped() {
    let world = World::standalone();
    let server = world.start();
    let instance = world.launch(|_| {});
    let served = instance.proof();
    for proof in [
        served.clone(),
        served.replace('\n', ""),
        served.replace('\n', " "),
        served.replace('\n', "\r\n") + "\r\n",
        format!("-----BEGIN PKCS7-----\n{served}\n-----END PKCS7-----\n"),
        format!("\u{feff}-----BEGIN CMS-----\r\n{}\r\n-----END CMS-----", served.replace('\n', "\r\n")),
    ] {
        assert_eq!(server.join_with(&instance, json!({"proof": proof})).send().ok()["nodeName"], instance.dns_name);
    }
}

#[test]
fn denies_altered_document() {
    refuses("403 invalid-proof", |instance| altered(&instance.proof(), &instance.id, &Instance::new().id));
}

#[test]
fn denies_document_signed_for_another_region() {
    refuses("403 invalid-proof", |instance| OTHER_KEY.sign(&instance.document()));
}

#[test]
fn denies_document_that_brings_its_own_certificate() {
    refuses("403 invalid-proof", |instance| OTHER_KEY.sign_with(&instance.document(), ""));
}

#[test]
fn denies_sha_1_and_names_the_right_document() {
    let audit =
        refuses("403 invalid-proof", |instance| REGION_KEY.sign_with(&instance.document(), "-nocerts -md sha1"));
    assert_has!(audit["detail"], "not pkcs7");
}

#[test]
fn denies_unsigned_document() {
    refuses("403 invalid-proof", Instance::document);
}

#[test]
fn denies_truncated_proof() {
    refuses("403 invalid-proof", |instance| instance.proof().lines().take(5).collect());
}

#[test]
fn denies_oversized_proof() {
    let audit = refuses("403 invalid-proof", |instance| instance.proof() + &" ".repeat(20_000));
    assert_has!(audit["detail"], "too long");
}

#[test]
fn denies_region_that_is_a_path() {
    refuses("403 invalid-proof", |instance| {
        Instance { region: "../rsa2048/eu-west-1".into(), ..instance.clone() }.proof()
    });
}

#[test]
fn denies_instance_id_that_is_a_wildcard() {
    refuses("403 invalid-proof", |instance| Instance { id: "i-*".into(), ..instance.clone() }.proof());
}

#[test]
fn denies_a_strangers_account_without_asking_ec2() {
    refuses("403 no-rule-matched", |instance| Instance { account: "999999999999".into(), ..instance.clone() }.proof());
}

#[test]
fn refuses_missing_proof() {
    assert_has!(refuses("400 malformed-request", |_| String::new())["detail"], "`proof`");
}

#[test]
fn a_missing_region_names_the_command_and_needs_no_restart() {
    let world = World::standalone();
    let server = world.start();
    let instance = world.launch(|instance| instance.region = "xx-new-7".into());
    let audit = server.refuses(server.join_as(&instance), "503 missing-region-certificate");
    assert_has!(audit["detail"], "node-authorizer trust aws --region xx-new-7");

    write(world.path("aws/rsa2048/xx-new-7.pem"), &REGION_KEY.certificate);
    server.join_as(&instance).send().ok();
    assert_has!(world.ec2.state().authorization, "/xx-new-7/ec2/");
}
