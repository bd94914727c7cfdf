//! Asks EC2 about instances. Nothing is cached, because a record that was only half ready would stay that way.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::Mutex;

use super::accounts::{self, Accounts};
use super::batch::Batcher;
use super::ec2::Ec2;
use super::instance::{InstanceId, add_facts};
use super::schema::{is_region, region_of};
use crate::authorizers::entry::BuildContext;
use crate::machine::{Diagnosis, Facts, Inventory, Presence, RuleValues};
use crate::wire::{ProviderId, Reason, Refusal};

pub struct Ec2Inventory {
    accounts: Accounts,
    /// One batcher for each account and region. The map stays small, because policy has screened the account and AWS
    /// has vouched for the region.
    batchers: Mutex<HashMap<(String, String), Batcher>>,
}

impl Ec2Inventory {
    /// Returns the inventory that both AWS authorizers use, so that they share one budget of calls.
    pub fn shared(context: &BuildContext<'_>) -> anyhow::Result<Arc<Self>> {
        let accounts = accounts::combine(context.all)?;
        context.cache.get_or_build(&accounts, || Ok(Self { accounts: accounts.clone(), batchers: Mutex::default() }))
    }

    /// Checks that EC2 can be asked in this region, for each account that a rule names.
    pub async fn diagnose(&self, region: &str, rule_values: RuleValues<'_>) -> Vec<Diagnosis> {
        let fix =
            "Allow ec2:DescribeInstances, and for another account add it under `accounts`. See docs/reference/aws.md.";
        let mut found = Vec::new();
        for account in rule_values("account") {
            let Some(id) = InstanceId::new(&account, region, "i-00000000000000000") else { continue };
            found.push(Diagnosis::of(format!("EC2 in {account}, {region}"), self.presence(&id.facts()).await, fix));
        }
        found
    }

    /// Returns the batcher for the instance's account and region, and starts one if there is none. The SDK's set-up
    /// future is boxed, because it would otherwise add 15 KiB to every join.
    async fn batcher(&self, id: &InstanceId) -> Batcher {
        let mut batchers = self.batchers.lock().await;
        let key = (id.account.clone(), id.region.clone());
        if let Some(batcher) = batchers.get(&key) {
            return batcher.clone();
        }
        let batcher = Batcher::start(Box::pin(Ec2::new(&id.region, self.accounts.get(&id.account))).await);
        batchers.insert(key, batcher.clone());
        batcher
    }
}

#[async_trait]
impl Inventory for Ec2Inventory {
    async fn look_up(&self, proven: Facts, _: &[&str]) -> Result<Facts, Refusal> {
        let id = InstanceId::of(&proven)?;
        let batcher = self.batcher(&id).await;
        let instance = batcher.describe(&id.instance).await?.ok_or_else(|| {
            Refusal::not_ready("EC2 does not list it")
                .because("if this lasts, check that the instance's account is the server's own, or is under `accounts`")
        })?;
        add_facts(&id, instance, proven)
    }

    async fn presence(&self, proven: &Facts) -> Result<Presence, Refusal> {
        let id = InstanceId::of(proven)?;
        let batcher = self.batcher(&id).await;
        if let Some(instance) = batcher.describe(&id.instance).await? {
            let is_terminated = instance.state.as_deref() == Some("terminated");
            return Ok(if is_terminated { Presence::Gone } else { Presence::Present });
        }
        // Confirm that our credentials are for the instance's account. With the wrong ones, every instance would seem
        // absent and lose its certificates.
        let outage = |cause| Refusal::outage(Reason::CloudUnavailable, cause);
        let own = batcher.ec2().account().await.map_err(outage)?;
        if own != id.account {
            let cause =
                format!("the server's credentials are for the account {own}, not {}; see `accounts`", id.account);
            return Err(outage(cause));
        }
        Ok(Presence::Absent)
    }

    async fn locate(&self, provider_id: &ProviderId, rule_values: RuleValues<'_>) -> Result<Vec<Facts>, Refusal> {
        let Some((zone, instance)) = provider_id.as_str().strip_prefix("aws:///").and_then(|rest| rest.split_once('/'))
        else {
            return Ok(Vec::new());
        };
        let region = region_of(zone);
        let ids = rule_values("account").into_iter().filter_map(|account| InstanceId::new(&account, region?, instance));
        let facts = |id: InstanceId| {
            let mut facts = id.facts();
            // A rule's role says who may sign a proof. There is no proof here, so any role that a rule names will do.
            facts.set("role", rule_values("role"));
            facts
        };
        Ok(ids.map(facts).collect())
    }

    fn batches_look_ups(&self) -> bool {
        true
    }
}

/// The regions that the cluster's Nodes are in or its rules name; or else the one in `AWS_REGION`.
pub fn regions_in_use(provider_ids: &[String], rule_values: RuleValues<'_>) -> BTreeSet<String> {
    let zones = provider_ids.iter().filter_map(|id| id.strip_prefix("aws:///")?.split('/').next());
    let mut regions: BTreeSet<String> =
        zones.filter_map(region_of).map(str::to_owned).chain(rule_values("region")).collect();
    regions.extend(std::env::var("AWS_REGION").ok().filter(|region| regions.is_empty() && is_region(region)));
    regions
}

pub fn no_region_to_check() -> Diagnosis {
    Diagnosis::of("AWS", Err::<(), _>("no Node and no rule says which region to check"), "Set AWS_REGION.")
}
