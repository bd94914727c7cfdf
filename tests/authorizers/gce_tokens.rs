//! The GCE identity token: what is refused before the Compute API is asked.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};

use crate::support::gce::{Google, KEYS, Vm};
use crate::support::*;

#[track_caller]
fn refuses(expected: &str, request: impl FnOnce(&Vm) -> Value) -> Value {
    let mut world = World::standalone();
    let google = Google::serve(&mut world);
    let server = world.start();
    let vm = google.create(json!({}));
    let audit = server.refuses(server.join(&request(&vm)).from(vm.address()), expected);
    assert_eq!(google.state().calls.len(), 0);
    audit
}

#[track_caller]
fn refuses_claims(expected: &str, changes: Value) -> Value {
    refuses(expected, |vm| vm.request_with(|claims| KEYS[0].sign("first", &with(&claims, changes))))
}

#[test]
fn denies_token_signed_with_another_key() {
    refuses("403 invalid-proof", |vm| vm.request_with(|claims| KEYS[1].sign("first", &claims)));
}

#[test]
fn denies_key_that_google_does_not_have() {
    refuses("403 invalid-proof", |vm| vm.request_with(|claims| KEYS[1].sign("second", &claims)));
}

#[test]
fn denies_any_other_algorithm() {
    let unsigned = |claims: Value| {
        [json!({"alg": "none", "kid": "first"}), claims]
            .map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()) + ".")
            .concat()
    };
    refuses("403 invalid-proof", |vm| vm.request_with(unsigned));
    let header = jsonwebtoken::Header { kid: Some("first".into()), ..Default::default() };
    let key = jsonwebtoken::EncodingKey::from_secret(text(&KEYS[0].jwk["n"]).as_bytes());
    refuses("403 invalid-proof", |vm| {
        vm.request_with(|claims| jsonwebtoken::encode(&header, &claims, &key.unwrap()).unwrap())
    });
}

#[test]
fn denies_another_issuer() {
    refuses_claims("403 invalid-proof", json!({"iss": "https://accounts.example"}));
}

#[test]
fn denies_token_that_lacks_a_claim() {
    for claim in ["iss", "aud", "exp", "iat"] {
        refuses_claims("403 invalid-proof", json!({claim: null}));
    }
}

#[test]
fn denies_a_service_accounts_token_that_is_not_a_vms() {
    assert_has!(refuses_claims("403 invalid-proof", json!({"google": null}))["detail"], "format=full");
}

#[test]
fn denies_name_that_would_change_the_url() {
    refuses_claims("403 invalid-proof", json!({"google": {"compute_engine": {"instance_name": "../vm"}}}));
}

#[test]
fn denies_token_for_another_cluster() {
    let for_staging =
        |claims: Value| with(&claims, json!({"aud": text(&claims["aud"]).replace(":prod:", ":staging:")}));
    refuses("403 invalid-proof", |vm| vm.request_with(|claims| KEYS[0].sign("first", &for_staging(claims))));
}

#[test]
fn denies_token_that_is_replayed_in_any_other_request() {
    let csr = pki::node_csr("other").pem;
    for change in [
        json!({"joinSecret": OTHER_SECRET}),
        json!({"clientCsr": csr}),
        json!({"servingCsr": csr}),
        json!({"credential": "token"}),
    ] {
        assert_has!(refuses("403 invalid-proof", |vm| with(&vm.request(), change))["detail"], "audience");
    }
}

#[test]
fn denies_a_strangers_project() {
    refuses_claims("403 no-rule-matched", json!({"google": {"compute_engine": {"project_id": "stranger"}}}));
}

#[test]
fn a_token_from_the_past_or_future_is_a_retry() {
    for change in [json!({"exp": minutes_ago(6).as_second()}), json!({"iat": minutes_ago(-6).as_second()})] {
        assert_has!(refuses_claims("503 clock-skew", change)["detail"], "the server's clock says");
    }
}
