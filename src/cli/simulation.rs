//! A first join by a machine that the admin describes, for `explain` and `config test`.

use std::net::IpAddr;

use anyhow::Result;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::decision::{Inputs, Purpose, decide};
use crate::machine::{Catalog, Machine, Provisioner, Simulated, Voucher};
use crate::policy::{Policy, RequestFacts};
use crate::text::duration;
use crate::wire::{CredentialKind, Refusal};

/// A machine and its request, as the admin describes them.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Description {
    pub authorizer: String,
    pub machine: Map<String, Value>,
    #[serde(default)]
    pub request: Request,
    /// The provisioner's object that names the machine, if one does.
    pub provisioner: Option<Voucher>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Request {
    pub source_address: Option<IpAddr>,
    pub credential: Option<CredentialKind>,
    /// It stands for the present too.
    pub time: Option<Timestamp>,
}

impl Description {
    pub fn simulate(&self, catalog: &Catalog) -> Result<Machine<Simulated>> {
        let now = self.request.time.unwrap_or_else(Timestamp::now);
        let answer = |by: Provisioner| {
            (by, self.provisioner.clone().ok_or_else(|| by.does_not_vouch("the facts have no `provisioner`")))
        };
        Ok(catalog.simulate(&self.authorizer, &self.machine, now)?.with_vouchers(Provisioner::ALL.map(answer).into()))
    }
}

impl Request {
    pub fn by(self, machine: &Machine<Simulated>, policy: &Policy) -> RequestFacts {
        let source = self.source_address.or(machine.facts().addresses.first().copied());
        let has_certificates = policy.offers(CredentialKind::Certificate);
        let usual = if has_certificates { CredentialKind::Certificate } else { CredentialKind::Token };
        RequestFacts {
            source: source.or(Some([127, 0, 0, 1].into())),
            credential: self.credential.or(Some(usual)),
            time: self.time,
        }
    }
}

/// What a first join would give, if the name is free.
pub fn result(policy: &Policy, machine: Machine<Simulated>, request: RequestFacts) -> Value {
    let now = request.time.unwrap_or_else(Timestamp::now);
    let decision = decide(policy, &Inputs::of_new_machine(machine, request), Purpose::Join, now);
    let rule = decision.rule.clone();
    let allowed = || -> Result<Value, Refusal> {
        let assessment = decision.into_assessment()?;
        let name = assessment.proposed_name()?;
        let credential = request.credential.unwrap_or_default();
        let is_token = credential == CredentialKind::Token;
        let hosts = assessment.serving_names(name, &[].into()).filter(|_| !is_token).unwrap_or_default();
        Ok(json!({
            "outcome": "allow",
            "rule": assessment.rule(),
            "nodeName": name,
            "credential": credential,
            "lifetime": duration::show(assessment.lifetime(credential)),
            "servingNames": hosts.iter().map(ToString::to_string).collect::<Vec<_>>(),
            "kubelet": assessment.kubelet(),
        }))
    };
    allowed().unwrap_or_else(|refusal| {
        json!({
            "outcome": refusal.outcome(),
            "reason": refusal.reason.as_str(),
            "rule": rule,
            "detail": refusal.detail,
            "cause": refusal.cause,
        })
    })
}
