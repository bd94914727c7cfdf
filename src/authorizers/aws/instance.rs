//! An instance's identity, and what EC2's record of it means for a join.

use std::collections::BTreeMap;
use std::net::IpAddr;

use jiff::Timestamp;

use super::schema::{IDENTITY_ROLE, is_account, is_region, is_resource};
use crate::machine::{Facts, HostName};
use crate::wire::{Reason, Refusal};

/// Only AWS can set a tag that starts with `aws:`.
const GROUP_TAG: &str = "aws:autoscaling:groupName";

/// An instance's identity. The region's name fixes the partition.
pub struct InstanceId {
    pub(super) account: String,
    pub(super) region: String,
    pub(super) instance: String,
}

impl InstanceId {
    pub fn new(account: &str, region: &str, instance: &str) -> Option<Self> {
        (is_account(account) && is_region(region) && is_resource("i-", instance)).then(|| Self {
            account: account.to_owned(),
            region: region.to_owned(),
            instance: instance.to_owned(),
        })
    }

    pub(super) fn of(facts: &Facts) -> Result<Self, Refusal> {
        let id = match facts.id.split(':').collect::<Vec<_>>().as_slice() {
            ["aws", account, region, instance] => Self::new(account, region, instance),
            _ => None,
        };
        id.ok_or_else(|| Refusal::outage(Reason::ServerError, "not an instance's ID"))
    }

    /// What is known before EC2 is asked.
    pub fn facts(&self) -> Facts {
        let mut facts =
            Facts { id: format!("aws:{}:{}:{}", self.account, self.region, self.instance), ..Facts::default() };
        facts.set("account", [&self.account]);
        facts.set("region", [&self.region]);
        facts.set("role", [IDENTITY_ROLE]);
        facts.set_name("instanceId", &self.instance);
        facts
    }
}

/// EC2's record. Any part of it may be missing for a while after a launch.
#[derive(Clone, Debug)]
pub struct Instance {
    pub owner: Option<String>,
    pub state: Option<String>,
    pub launched_at: Option<Timestamp>,
    /// When its root volume was attached, which is later than its launch if that was replaced.
    pub root_attached_at: Option<Timestamp>,
    pub zone: Option<String>,
    pub instance_type: Option<String>,
    pub is_spot: bool,
    pub vpc: Option<String>,
    pub subnet: Option<String>,
    pub image: Option<String>,
    pub profile_arn: Option<String>,
    pub tags: BTreeMap<String, String>,
    pub private_dns_name: Option<String>,
    /// Each interface's primary IPv4 address, and its IPv6 addresses.
    pub own_addresses: Vec<IpAddr>,
    /// Secondary and public addresses. They move between machines, so a join puts them in no certificate.
    pub movable_addresses: Vec<IpAddr>,
    pub movable_names: Vec<String>,
}

/// Adds the facts of EC2's record to those that the proof showed.
pub(super) fn add_facts(id: &InstanceId, instance: Instance, mut facts: Facts) -> Result<Facts, Refusal> {
    if present(instance.owner, "owner")? != id.account {
        let detail = "EC2 lists this instance under another account than its proof names.";
        return Err(Refusal::new(Reason::InvalidProof, detail));
    }
    match present(instance.state, "state")?.as_str() {
        "running" => {}
        state @ ("shutting-down" | "terminated") => {
            return Err(Refusal::new(Reason::MachineGone, format!("EC2 says that this instance is {state}.")));
        }
        // Even "stopped" is a retry, because EC2's record lags behind a start.
        state => return Err(Refusal::stopped(format!("EC2 says that it is {state}"))),
    }

    // The record's launch time can lag too, so use the proof's start time if that is later.
    facts.started_at = facts.started_at.max(Some(present(instance.launched_at, "launch time")?));
    // A replaced root volume boots a fresh system, and changes neither of those times.
    facts.started_at = facts.started_at.max(instance.root_attached_at);
    let zone = present(instance.zone, "zone")?;
    let provider_id = format!("aws:///{zone}/{}", id.instance);
    facts.set("zone", [zone]);
    facts.set("instanceType", [present(instance.instance_type, "type")?]);
    facts.set_lifecycle(instance.is_spot);
    facts.provider_id = provider_id.parse().map_err(|why| Refusal::outage(Reason::CloudUnavailable, why))?;
    facts.set("vpc", [present(instance.vpc, "VPC")?]);
    facts.set("subnet", [present(instance.subnet, "subnet")?]);
    facts.set("image", [present(instance.image, "image")?]);
    let profile = instance.profile_arn.iter().flat_map(|arn| [arn.as_str(), arn.rsplit('/').next().unwrap_or(arn)]);
    facts.set("instanceProfile", profile);
    facts.set("autoScalingGroup", instance.tags.get(GROUP_TAG));
    facts.maps.insert("tags".to_owned(), instance.tags);

    present(instance.own_addresses.first(), "address")?;
    facts.serving_names = instance.own_addresses.iter().copied().map(HostName::Address).collect();
    facts.movable_names = instance.movable_names.iter().filter_map(|name| name.parse().ok()).collect();
    facts.addresses = [instance.own_addresses, instance.movable_addresses].concat();
    if let Some(name) = instance.private_dns_name {
        facts.serving_names.extend(name.parse().map(HostName::Dns));
        facts.set_name("privateDnsName", name);
    }
    Ok(facts)
}

fn present<T>(part: Option<T>, what: &str) -> Result<T, Refusal> {
    part.ok_or_else(|| Refusal::not_ready(format!("EC2 gives no {what} for it")))
}
