//! Takes the caller's word for its name.

use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::authorizers::entry::{AuthorizerParts, AuthorizerSettings, BuildContext};
use crate::authorizers::setup::Setup;
use crate::machine::{Evidence, FactSchema, Facts, HostName, Verifier};
use crate::wire::{NodeName, Refusal};

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {}

struct AlwaysAllow;

pub const SETUP: Setup = Setup::PLAIN;

pub fn schema() -> FactSchema {
    FactSchema { family: "alwaysallow", namings: &["requested"], self_named: true, ..FactSchema::default() }
}

impl AuthorizerSettings for Settings {
    fn build(&self, _: &BuildContext<'_>) -> anyhow::Result<AuthorizerParts> {
        Ok(AuthorizerParts { verifier: Arc::new(AlwaysAllow), inventory: None })
    }
}

#[async_trait]
impl Verifier for AlwaysAllow {
    async fn verify(&self, evidence: &Evidence) -> Result<Facts, Refusal> {
        let name = evidence.request.node_name.as_deref();
        let name = name.ok_or_else(|| Refusal::malformed("`nodeName` is required with alwaysallow."))?;
        let name: NodeName = name.parse().map_err(|why| Refusal::malformed(format!("`nodeName`: {why}.")))?;
        let mut facts = Facts { id: format!("alwaysallow:{name}"), ..Facts::default() };
        facts.set_name("requested", name.as_str());
        facts.serving_names.push(HostName::Address(evidence.caller));
        Ok(facts)
    }
}
