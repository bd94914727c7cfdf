//! The settings of `aws-sts`, and its verifier, which has STS say who signed a GetCallerIdentity call.

use std::any::Any;
use std::net::IpAddr;
use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;

use super::call::Call;
use super::nodeup;
use super::sts::Sts;
use crate::authorizers::aws::accounts::{self, Accounts};
use crate::authorizers::aws::inventory::{Ec2Inventory, no_region_to_check, regions_in_use};
use crate::authorizers::entry::{AuthorizerParts, AuthorizerSettings, BuildContext};
use crate::machine::{Diagnosis, Evidence, Facts, NODEUP_FORMAT, RuleValues, Verifier};
use crate::settings::AtKey;
use crate::wire::Refusal;

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    #[serde(default)]
    accounts: Accounts,
}

struct SignedCalls {
    sts: Arc<Sts>,
    inventory: Arc<Ec2Inventory>,
}

impl AuthorizerSettings for Settings {
    fn check(&self, all: &[&dyn AuthorizerSettings], _: bool) -> anyhow::Result<()> {
        accounts::combine(all).map(drop).at_key("authorizers")
    }

    fn shared(&self) -> Option<&dyn Any> {
        Some(&self.accounts)
    }

    fn build(&self, context: &BuildContext<'_>) -> anyhow::Result<AuthorizerParts> {
        let sts = context.cache.get_or_build(&(), Sts::from_environment)?;
        let inventory = Ec2Inventory::shared(context)?;
        Ok(AuthorizerParts {
            verifier: Arc::new(SignedCalls { sts, inventory: Arc::clone(&inventory) }),
            inventory: Some(inventory),
        })
    }
}

#[async_trait]
impl Verifier for SignedCalls {
    async fn verify(&self, evidence: &Evidence) -> Result<Facts, Refusal> {
        let proof = evidence.proof()?;
        let call = if evidence.proof_format == Some(NODEUP_FORMAT) { nodeup::read(proof) } else { Call::read(proof) };
        self.sts.verify(&call?, evidence.binding.expose(), evidence.caller).await
    }

    fn penalize_source(&self, caller: IpAddr) {
        self.sts.penalize_source(caller);
    }

    fn binding_in(&self, _: &str) -> Result<String, Refusal> {
        Err(Refusal::malformed("An aws-sts proof cannot be checked without its request. Give the instance's ID."))
    }

    async fn diagnose(&self, provider_ids: &[String], rule_values: RuleValues<'_>) -> Vec<Diagnosis> {
        let regions = regions_in_use(provider_ids, rule_values);
        let mut found = Vec::from_iter(regions.is_empty().then(no_region_to_check));
        for region in &regions {
            found.extend(self.inventory.diagnose(region, rule_values).await);
        }
        found
    }
}
