//! The settings of `aws`, and its verifier.

use std::any::Any;
use std::sync::Arc;

use anyhow::Context;
use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;

use super::accounts::{self, Accounts};
use super::certificates::{Form, RegionKeys};
use super::document;
use super::inventory::{Ec2Inventory, no_region_to_check, regions_in_use};
use crate::authorizers::entry::{AuthorizerParts, AuthorizerSettings, BuildContext};
use crate::machine::{Diagnosis, Evidence, Facts, RuleValues, Verifier};
use crate::settings::{AtKey, ConfigPath};
use crate::wire::Refusal;

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The folder that holds `rsa2048/<region>.pem`.
    certificates: ConfigPath,
    #[serde(default)]
    accounts: Accounts,
}

struct Documents {
    rsa: RegionKeys,
    /// Present only if a protocol sends documents in the DSA form.
    dsa: Option<RegionKeys>,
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
        let folder = self.certificates.at(context.folder);
        let advice = |form: Form| format!("add one with `{}`", form.command("REGION", folder.display()));
        let needs_dsa = context.proof_formats.contains(&Form::Dsa.served_as());
        // A server that replaces the kops one starts even without the folder, so that it can report each missing
        // certificate.
        if !needs_dsa {
            let why = || format!("certificates: {} is not a folder ({})", folder.display(), advice(Form::Rsa2048));
            folder.read_dir().with_context(why)?;
        }
        let mut rsa = RegionKeys::open(Form::Rsa2048, &folder)?;
        let mut dsa = needs_dsa.then(|| RegionKeys::open(Form::Dsa, &folder)).transpose()?;
        let needed = dsa.as_mut().unwrap_or(&mut rsa);
        if needed.is_empty() {
            tracing::warn!("there is no AWS certificate yet, so no instance can join; {}", advice(needed.form));
        }
        let inventory = Ec2Inventory::shared(context)?;
        Ok(AuthorizerParts {
            verifier: Arc::new(Documents { rsa, dsa, inventory: Arc::clone(&inventory) }),
            inventory: Some(inventory),
        })
    }
}

#[async_trait]
impl Verifier for Documents {
    async fn verify(&self, evidence: &Evidence) -> Result<Facts, Refusal> {
        let dsa = self.dsa.as_ref().filter(|keys| evidence.proof_format == Some(keys.form.served_as()));
        document::verify(evidence.proof()?, dsa.unwrap_or(&self.rsa)).await
    }

    async fn diagnose(&self, provider_ids: &[String], rule_values: RuleValues<'_>) -> Vec<Diagnosis> {
        let regions = regions_in_use(provider_ids, rule_values);
        let mut found = Vec::from_iter(regions.is_empty().then(no_region_to_check));
        for region in &regions {
            for keys in [&self.rsa].into_iter().chain(&self.dsa) {
                let kind = if keys.form == Form::Dsa { "DSA " } else { "" };
                let check = format!("the AWS {kind}certificate of {region}");
                found.push(Diagnosis::of(check, keys.get(region).await, &keys.form.command(region, "DIR")));
            }
            found.extend(self.inventory.diagnose(region, rule_values).await);
        }
        found
    }
}
