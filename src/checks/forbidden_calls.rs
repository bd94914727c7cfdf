//! Ways around the steps of a join. None of them compiles, and `.ci/forbidden-calls` checks that each fails with the
//! error that its comment names. No other build has this module.

use jiff::Timestamp;

use crate::decision::{Candidate, Inputs};
use crate::gates::{Gates, Grant};
use crate::issuer::{Authority, CredentialRequest, Issuer, Profile};
use crate::ledger::{Claim, Event, Ledger, NameState, Offer};
use crate::machine::{Evidence, Machine, Proved, Recalled, Simulated};
use crate::policy::{Assessment, Policy};

fn decide_on_a_machine_from_the_admins_description(policy: &Policy, inputs: Inputs<Simulated>) {
    Candidate::decide(policy, inputs, Timestamp::now()); // E0308
}

fn decide_on_a_machine_from_its_record(policy: &Policy, inputs: Inputs<Recalled>) {
    Candidate::decide(policy, inputs, Timestamp::now()); // E0308
}

fn call_a_machine_proved(evidence: &Evidence) -> Proved<'_> {
    Proved(evidence) // E0423
}

fn keep_a_proof_for_a_later_request<'r>(machine: Machine<Proved<'r>>) -> Machine<Proved<'static>> {
    machine // lifetime may not live long enough
}

fn change_a_decision(candidate: &mut Candidate<'_>, assessment: Assessment) {
    candidate.assessment = assessment; // E0616
}

fn skip_the_gates(candidate: Candidate<'_>) -> Grant<'_> {
    Grant(candidate) // E0423
}

fn make_gates_that_check_nothing() -> Gates {
    Gates::default() // E0599
}

fn ask_for_a_name_with_no_grant(ledger: &Ledger, assessment: &Assessment) {
    ledger.offer(assessment, true); // E0308
}

fn record_a_join_with_no_grant() -> Event {
    Event::Join(Default::default()) // E0277
}

fn change_a_record_with_no_event(state: &mut NameState) {
    state.access = Default::default(); // E0616
}

fn make_a_claim() -> Claim {
    Claim::default() // E0599
}

async fn read_credentials_with_no_claim(issuer: &Issuer, offer: &Offer<'_>, wanted: &CredentialRequest) {
    issuer.prepare(offer, wanted).await.unwrap().0; // E0616
}

fn sign_with_no_claim(authority: &Authority, profile: &Profile<'_>, key: &rcgen::SubjectPublicKeyInfo) {
    authority.sign(profile, key, std::time::Duration::ZERO); // E0624
}
