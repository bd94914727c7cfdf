//! What is in the certificates: all of it is the server's choice, but for the key.

use crate::support::pki::{P256, P384, RSA, alternative_names, csr, openssl, validity, verifies, x509};
use crate::support::world::named;
use crate::support::*;

#[test]
fn a_csr_gives_only_its_key() {
    let world = World::standalone();
    let server = world.start();
    let instance = world.launch(|_| {});
    let asks = "-addext basicConstraints=critical,CA:TRUE -addext subjectAltName=DNS:kubernetes -addext extendedKeyUsage=codeSigning";
    let [client, serving] = [(); 2].map(|()| csr(P256, "/O=system:masters/CN=admin", asks));
    let reply = server.join_with(&instance, json!({"clientCsr": client.pem, "servingCsr": serving.pem})).send().ok();

    let names = vec![instance.dns_name.clone(), instance.address.clone()];
    for (field, csr, purpose, not_for, names) in [
        ("clientCertificate", client, "sslclient", "sslserver", vec![]),
        ("servingCertificate", serving, "sslserver", "sslclient", names),
    ] {
        let certificate = text(&reply[field]);
        assert_eq!(
            x509(certificate, "-subject"),
            format!("subject=CN=system:node:{},O=system:nodes", instance.dns_name)
        );
        assert_eq!(x509(certificate, "-pubkey"), openssl("pkey -pubout", &csr.key).trim());
        assert_eq!(alternative_names(certificate), names);
        assert_has!(x509(certificate, "-ext basicConstraints"), "CA:FALSE");
        assert!(!x509(certificate, "-text").contains("Code Signing"));
        assert!(verifies(certificate, &world.ca.cert, purpose) && !verifies(certificate, &world.ca.cert, not_for));
    }
    assert_eq!((text(&reply["apiServer"]), text(&reply["caBundle"])), ("https://api.test", world.ca.pem().as_str()));
}

#[test]
fn certifies_each_kind_of_key() {
    let world = World::standalone();
    let server = world.start();
    for (key, digest) in
        [(RSA, "-sha256"), ("rsa:3072", "-sha512"), (P256, "-sha384"), (P384, "-sha256"), ("ed25519", "")]
    {
        let csr = csr(key, "/CN=any", digest);
        let reply = server.join(&with(&named("a"), json!({"clientCsr": csr.pem.replace('\n', "\r\n")}))).send().ok();
        assert_eq!(
            x509(text(&reply["clientCertificate"]), "-pubkey"),
            openssl("pkey -pubout", &csr.key).trim(),
            "{key}"
        );
    }
}

#[test]
fn a_serving_certificate_has_no_reserved_or_lent_name() {
    let mut world = World::standalone();
    world
        .configure(json!({"cluster": {"apiServer": "https://[fd00::a]:6443"}}))
        .rule(0, json!({"nodeName": "instanceId"}));
    let instance = world.launch(|it| {
        it.dns_name = "join.test".into();
        it.public_address = "203.0.113.5".into();
        it.secondary_addresses = vec!["10.0.0.77".into()];
        it.ipv6_addresses = vec!["fd00::a".into(), "fd00::b".into()];
    });
    let reply = world.start().join_as(&instance).send().ok();
    assert_eq!(
        alternative_names(text(&reply["servingCertificate"])),
        [&instance.id, &instance.address, "FD00:0:0:0:0:0:0:B"]
    );
}

#[test]
fn a_caller_that_names_itself_gets_a_serving_certificate_only_if_its_rule_says_so() {
    let mut world = World::standalone();
    let request = with(&named("a"), json!({"servingCsr": pki::ANY_CSR.pem}));
    assert_eq!(world.start().join(&request).send().ok().get("servingCertificate"), None);
    let reply = world.rule(1, json!({"servingCertificate": true})).start().join(&request).from("127.5.5.5").send().ok();
    assert_eq!(alternative_names(text(&reply["servingCertificate"])), ["a", "127.5.5.5"]);
}

#[test]
fn lifetimes_are_backdated_and_spread_by_up_to_a_tenth() {
    let world = World::standalone();
    let server = world.start();
    let mut hours = std::collections::BTreeSet::new();
    for name in ["a", "b", "c", "d", "e", "f"] {
        let before = minutes_ago(5);
        let reply = server.join(&named(name)).send().ok();
        let after = minutes_ago(5);
        let [from, until] = validity(text(&reply["clientCertificate"]));
        assert!(before <= from && from <= after, "{from}");
        assert_eq!(reply["expiresAt"], json!(until));
        hours.insert(until.duration_since(from).as_hours());
    }
    assert!(hours.len() > 3 && hours.iter().all(|hours| (648..=720).contains(hours)), "{hours:?}");
}

#[test]
fn serials_differ_for_one_key_and_are_audited() {
    let world = World::standalone();
    let server = world.start();
    let [first, second] = [(); 2].map(|()| {
        let reply = server.join(&named("a")).send();
        let serial = x509(text(&reply.ok()["clientCertificate"]), "-serial").replace("serial=", "").to_lowercase();
        assert_eq!(server.audit_of(&reply)["issued"], serial);
        serial
    });
    assert_ne!(first, second);
}
