//! What each purpose makes of each kind of machine, and what protects a running node.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::brake::BrakeState::{self, Applies, Counting, Held};
use super::brake::Objection;
use super::decide::Purpose::{self, Adopt, Join, Move, Renew, Review};
use super::decide::{decide, objections};
use super::inputs::{Inputs, NameSource, RunningNode};
use crate::machine::{Catalog, FactSchema, Key, Provisioner, Simulated, Voucher};
use crate::policy::{Policy, RequestFacts, ReservedNames, RuleSettings};
use crate::wire::CredentialKind::{Certificate, Token};
use crate::wire::{Reason, Refusal};

const NOW: Timestamp = Timestamp::UNIX_EPOCH;
const PURPOSES: [Purpose; 5] = [Join, Renew, Review, Adopt, Move];

fn catalog() -> Catalog {
    let keys = vec![Key::new("pool", |_| true, ""), Key::new("image", |_| true, "")];
    let schema = FactSchema { family: "test", keys, namings: &["name"], has_cloud: true, ..FactSchema::default() };
    Catalog(vec![("test", schema.into())])
}

/// Each pool has a rule of its name.
fn policy() -> Policy {
    let mut rules = json!([
        {"name": "banned", "action": "deny", "match": {"image": "bad"}},
        {"name": "broken", "action": "deny", "match": {"image": "odd"}, "when": "int(machine.image) > 0"},
        {"name": "web", "match": {"pool": "web"}, "joinWindow": "5m"},
        {"name": "tokens", "match": {"pool": "tokens"}, "credentials": "token"},
        {"name": "inner", "match": {"pool": "inner"}, "sourceAddress": "192.0.2.0/24"},
        {"name": "labelled", "match": {"pool": "labelled"}, "kubelet": {"labelsFrom": {"a": "int(machine.image)"}}},
        {"name": "vouched", "match": {"pool": "vouched"}, "vouchedBy": "karpenter"},
        {"name": "reads", "match": {"pool": "reads"}, "vouchedBy": "karpenter", "when": "provisioner.name == 'a'"},
    ]);
    rules.as_array_mut().unwrap().iter_mut().for_each(|rule| rule["authorizer"] = json!("test"));
    let rules: Vec<RuleSettings> = serde_json::from_value(rules).unwrap();
    Policy::new(&rules, &catalog(), &[Certificate, Token], ReservedNames::new(["api"], &[]), &Default::default())
        .unwrap()
}

/// A machine with the name `a`, that asks for a certificate from its own address, with no provisioner's object.
fn new_machine(facts: Value) -> Inputs<Simulated> {
    let mut all = json!({"name": "a", "addresses": "10.0.0.1", "image": "good", "ageSeconds": 1});
    all.as_object_mut().unwrap().extend(facts.as_object().unwrap().clone());
    let machine = catalog().simulate("test", all.as_object().unwrap(), NOW).unwrap();
    let request = RequestFacts { source: Some([10, 0, 0, 1].into()), credential: Some(Certificate), time: None };
    Inputs::of_new_machine(machine, request)
}

/// The same machine on record under `rule`, with the brake in this state for every objection.
fn running(facts: Value, rule: &str, state: BrakeState) -> Inputs<Simulated> {
    let name = NameSource::Fixed(facts["name"].as_str().unwrap_or("a").parse().unwrap());
    let node = RunningNode { rule: rule.to_owned(), ..RunningNode::default() };
    let mut inputs = Inputs { name, is_on_record: true, node: Some(node), ..new_machine(facts) };
    let brake = objections(&policy(), &inputs, NOW).unwrap().into_iter().map(|objection| (objection, state)).collect();
    inputs.node.as_mut().unwrap().brake = brake;
    inputs
}

fn vouched(inputs: Inputs<Simulated>, answer: Result<Voucher, Refusal>) -> Inputs<Simulated> {
    let machine = inputs.machine.map(|machine| machine.with_vouchers([(Provisioner::Karpenter, answer)].into()));
    Inputs { machine, ..inputs }
}

fn verdict(inputs: &Inputs<Simulated>, purpose: Purpose) -> &'static str {
    decide(&policy(), inputs, purpose, NOW).verdict.map_or_else(|refusal| refusal.reason.as_str(), |()| "ok")
}

/// `expected` has a word for each of [`PURPOSES`]: `ok`, or `no` for a refusal with this reason.
#[track_caller]
fn assert_row(inputs: &Inputs<Simulated>, reason: &str, expected: &str) {
    let expected: Vec<&str> = expected.split(' ').map(|word| if word == "no" { reason } else { word }).collect();
    assert_eq!(PURPOSES.map(|purpose| verdict(inputs, purpose)).as_slice(), expected);
}

#[test]
fn each_purpose_makes_its_own_checks() {
    let node = |pool: &str, rule: &str| running(json!({"pool": pool}), rule, Applies);
    for (inputs, reason, join_renew_review_adopt_move) in [
        (node("web", "web"), "", "ok ok ok ok ok"),
        (node("none", "web"), "no-rule-matched", "no no no no no"),
        (running(json!({"pool": "web", "image": "bad"}), "web", Applies), "denied-by-rule", "no no no no no"),
        (running(json!({"pool": "web", "name": "api"}), "web", Applies), "name-not-allowed", "no no no no ok"),
        (running(json!({"pool": "web", "ageSeconds": 9000}), "web", Applies), "", "ok ok ok ok ok"),
        (node("tokens", "tokens"), "credential-not-allowed", "no ok ok ok ok"),
        (node("tokens", "web"), "credential-not-allowed", "no ok ok ok no"),
        (node("inner", "inner"), "wrong-source-address", "no ok ok ok ok"),
        (node("inner", "web"), "wrong-source-address", "no ok ok ok no"),
        (node("labelled", "labelled"), "policy-error", "no ok ok no no"),
        (node("vouched", "vouched"), "not-vouched", "no ok ok ok ok"),
        (node("vouched", "web"), "not-vouched", "no ok ok ok no"),
        (running(json!({"pool": "web", "image": "odd"}), "web", Applies), "policy-error", "ok ok ok no no"),
        (running(json!({"pool": "web", "image": "odd"}), "inner", Applies), "policy-error", "no no no no no"),
    ] {
        assert_row(&inputs, reason, join_renew_review_adopt_move);
    }
}

#[test]
fn an_adopted_node_has_made_no_request_that_a_rule_could_refuse() {
    for pool in ["tokens", "inner"] {
        let inputs = Inputs { request: RequestFacts::default(), ..running(json!({"pool": pool}), "web", Applies) };
        assert_row(&inputs, "", "ok ok ok ok ok");
    }
}

#[test]
fn the_brake_and_the_control_plane_excuse_every_objection_but_only_for_a_running_node() {
    for (facts, reason) in [
        (json!({"pool": "web", "image": "bad"}), "denied-by-rule"),
        (json!({"pool": "none", "image": "bad"}), "denied-by-rule"),
        (json!({"pool": "none"}), "no-rule-matched"),
        (json!({"pool": "inner", "image": "odd"}), "policy-error"),
    ] {
        assert_eq!(verdict(&new_machine(facts.clone()), Join), reason);
        let held = running(facts.clone(), "web", Held);
        assert_row(&held, reason, "ok ok ok no no");
        assert_eq!(decide(&policy(), &held, Join, NOW).rule.unwrap(), "web");
        assert_eq!(verdict(&running(facts.clone(), "web", Counting), Renew), "machine-not-ready");
        let mut control_plane = running(facts, "web", Applies);
        control_plane.node.as_mut().unwrap().is_control_plane = true;
        assert_row(&control_plane, reason, "ok ok ok no no");
    }
}

#[test]
fn the_brake_excuses_no_check_of_a_request() {
    assert_eq!(verdict(&running(json!({"pool": "none"}), "inner", Held), Join), "wrong-source-address");
    let reserved = running(json!({"pool": "web", "name": "api"}), "web", Held);
    assert_eq!([Join, Renew].map(|purpose| verdict(&reserved, purpose)), ["name-not-allowed", "ok"]);
}

#[test]
fn an_objection_that_applies_wins_over_one_that_is_held_or_being_counted() {
    for other in [Held, Counting] {
        let mut inputs = running(json!({"pool": "none", "image": "bad"}), "web", other);
        *inputs.node.as_mut().unwrap().brake.values_mut().last().unwrap() = Applies;
        assert_eq!(verdict(&inputs, Renew), "no-rule-matched");
    }
}

#[test]
fn a_held_node_whose_rule_or_authorizer_has_gone_can_renew_and_get_nothing_else() {
    let without_rule = running(json!({"pool": "none"}), "removed", Held);
    let ruled_out = Refusal::new(Reason::NoRuleMatched, "");
    let without_authorizer = Inputs { machine: Err(ruled_out), ..running(json!({"pool": "none"}), "web", Held) };
    for inputs in [without_rule, without_authorizer] {
        assert_eq!([Join, Renew].map(|purpose| verdict(&inputs, purpose)), ["policy-error", "ok"]);
        assert!(decide(&policy(), &inputs, Renew, NOW).into_assessment().is_err());
    }
}

#[test]
fn a_node_whose_ca_has_been_removed_is_not_admitted_and_a_deny_rule_still_applies_to_it() {
    let distrusted = |facts: Value| {
        let mut inputs = Inputs { distrust: Some(Refusal::invalid_proof("")), ..running(facts, "web", Applies) };
        inputs.node.as_mut().unwrap().brake.insert(Objection::NotAdmitted, Held);
        inputs
    };
    assert_row(&distrusted(json!({"pool": "web"})), "invalid-proof", "ok ok ok no no");
    assert_row(&distrusted(json!({"pool": "web", "image": "bad"})), "denied-by-rule", "no no no no no");
}

#[test]
fn a_provisioners_outage_is_not_counted_and_admits_no_one() {
    let outage = Refusal::outage(Reason::ProvisionerUnavailable, "");
    let inputs = vouched(running(json!({"pool": "reads"}), "reads", Held), Err(outage));
    assert!(objections(&policy(), &inputs, NOW).is_err());
    assert_row(&inputs, "provisioner-unavailable", "no no no no no");
}

#[test]
fn a_preview_of_a_first_join_checks_the_name_the_window_and_the_voucher() {
    let with_object = |voucher| vouched(new_machine(json!({"pool": "vouched"})), Ok(voucher));
    for (inputs, expected) in [
        (new_machine(json!({"pool": "web"})), "ok"),
        (new_machine(json!({"pool": "web", "name": "api"})), "name-not-allowed"),
        (new_machine(json!({"pool": "web", "name": "A B"})), "name-not-allowed"),
        (new_machine(json!({"pool": "web", "ageSeconds": 301})), "join-window-closed"),
        (with_object(Voucher::default()), "ok"),
        (with_object(Voucher { is_deleting: true, ..Voucher::default() }), "not-vouched"),
        (with_object(Voucher { node: Some("a".to_owned()), ..Voucher::default() }), "not-vouched"),
    ] {
        assert_eq!(verdict(&inputs, Join), expected);
    }
}
