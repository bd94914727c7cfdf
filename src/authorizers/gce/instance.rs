//! What the Compute API's record of a VM means for a join.

use std::collections::BTreeMap;
use std::net::IpAddr;

use async_trait::async_trait;
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::api::Compute;
use super::schema::{is_group, is_name, is_project, spellings};
use crate::machine::{Facts, HostName, Inventory, Presence, RuleValues};
use crate::wire::{ProviderId, Reason, Refusal};

/// For this long after its creation, a VM with `created-by` metadata may not be listed in its group yet.
const GROUP_LISTING_DELAY: SignedDuration = SignedDuration::from_mins(2);

/// The most pages of referrers that are read. A page holds 500, so a longer list is treated as endless.
const MOST_PAGES: usize = 10;

/// Names are reused and IDs are not, so a VM is looked up by its name and known by its ID.
pub struct Vm<'a> {
    project: &'a str,
    zone: &'a str,
    name: &'a str,
    id: &'a str,
}

impl<'a> Vm<'a> {
    pub fn new(project: &'a str, zone: &'a str, name: &'a str, id: &'a str) -> Option<Self> {
        let is_sound = is_project(project) && is_name(zone) && is_name(name) && id.parse::<u64>().is_ok();
        is_sound.then_some(Self { project, zone, name, id })
    }

    fn of(facts: &'a Facts) -> Result<Self, Refusal> {
        let name = facts.provider_id.as_str().rsplit('/').next().unwrap_or_default();
        let vm = match facts.id.trim_start_matches("gce:").split('/').collect::<Vec<_>>().as_slice() {
            [project, zone, id] => Self::new(project, zone, name, id),
            _ => None,
        };
        vm.ok_or_else(|| Refusal::outage(Reason::ServerError, "not a VM's ID"))
    }

    /// What is known before the API is asked. The identity leaves the name out, because a VM can be renamed.
    pub fn facts(&self) -> Option<Facts> {
        let Self { project, zone, name, id } = *self;
        let mut facts = Facts {
            id: format!("gce:{project}/{zone}/{id}"),
            provider_id: format!("gce://{project}/{zone}/{name}").parse().ok()?,
            names: [("instanceName".to_owned(), name.to_owned())].into(),
            ..Facts::default()
        };
        facts.set("project", [project]);
        facts.set("zone", [zone]);
        Some(facts)
    }

    fn path(&self) -> String {
        format!("projects/{}/zones/{}/instances/{}", self.project, self.zone, self.name)
    }

    /// The VM's zonal and global DNS names. A custom host name is left out, because the VM's creator chooses it.
    fn dns_names(&self) -> impl Iterator<Item = HostName> {
        let Self { project, zone, name, .. } = *self;
        let project =
            project.split_once(':').map_or_else(|| project.to_owned(), |(domain, id)| format!("{id}.{domain}"));
        let names = [format!("{name}.{zone}.c.{project}.internal"), format!("{name}.c.{project}.internal")];
        names.into_iter().filter_map(|name| name.parse().ok())
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Instance {
    id: String,
    status: String,
    #[serde(default)]
    machine_type: String,
    creation_timestamp: Timestamp,
    last_start_timestamp: Option<Timestamp>,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    #[serde(default)]
    service_accounts: Vec<ServiceAccount>,
    #[serde(default)]
    network_interfaces: Vec<Interface>,
    #[serde(default)]
    scheduling: Scheduling,
    metadata: Option<Page<MetadataItem>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Scheduling {
    provisioning_model: String,
    /// Preemptible VMs are the older form of Spot VMs.
    preemptible: bool,
}

#[derive(Deserialize)]
struct ServiceAccount {
    email: String,
}

#[derive(Deserialize)]
struct MetadataItem {
    key: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Interface {
    network: String,
    #[serde(rename = "networkIP")]
    network_ip: String,
    ipv6_address: String,
    access_configs: Vec<AccessConfig>,
    ipv6_access_configs: Vec<AccessConfig>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AccessConfig {
    #[serde(rename = "natIP")]
    nat_ip: String,
    external_ipv6: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Page<T> {
    #[serde(default = "Vec::new")]
    items: Vec<T>,
    next_page_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Reference {
    reference_type: String,
    referrer: String,
}

#[async_trait]
impl Inventory for Compute {
    async fn look_up(&self, proven: Facts, wanted: &[&str]) -> Result<Facts, Refusal> {
        let vm = Vm::of(&proven)?;
        // Read the groups first, so that the ID check below also shows that the name was this VM's meanwhile.
        let groups = if wanted.contains(&"instanceGroup") { Some(managed_groups(self, &vm).await?) } else { None };
        let instance: Instance =
            self.get(&vm.path(), &[]).await?.ok_or_else(|| Refusal::not_ready("the Compute API does not list it"))?;
        if instance.id != vm.id {
            return Err(if proven.started_at.is_some_and(|created| instance.creation_timestamp < created) {
                Refusal::not_ready("the Compute API still lists an earlier VM of its name")
            } else {
                Refusal::new(Reason::MachineGone, "This VM has been deleted, and another has its name.")
            });
        }
        // Every other status is a retry, even TERMINATED, which only means that the VM is stopped.
        if instance.status != "RUNNING" {
            return Err(Refusal::stopped(format_args!("the Compute API says that it is {:.20}", instance.status)));
        }

        let mut facts = proven.clone();
        if let Some(groups) = groups {
            // Whoever creates a VM can set `created-by`, so it justifies a retry but never proves membership.
            let has_creator =
                instance.metadata.iter().flat_map(|metadata| &metadata.items).any(|item| item.key == "created-by");
            if groups.is_empty()
                && has_creator
                && Timestamp::now().duration_since(instance.creation_timestamp) < GROUP_LISTING_DELAY
            {
                return Err(Refusal::not_ready("no managed group lists it as a member"));
            }
            facts.set("instanceGroup", groups.iter().flat_map(|path| spellings(path)));
        }
        facts.started_at = instance.last_start_timestamp.max(Some(instance.creation_timestamp));
        facts.set("machineType", instance.machine_type.rsplit('/').next());
        facts.set_lifecycle(instance.scheduling.preemptible || instance.scheduling.provisioning_model == "SPOT");
        facts.set("serviceAccount", instance.service_accounts.iter().map(|account| &account.email));
        let network = instance.network_interfaces.first().and_then(|interface| resource_path(&interface.network));
        facts.set("network", network.into_iter().flat_map(spellings));
        facts.maps.insert("labels".to_owned(), instance.labels);

        let address = |text: &String| text.parse::<IpAddr>().ok();
        for interface in &instance.network_interfaces {
            // An external IPv6 address is on the interface itself. An external IPv4 address is mapped by NAT and can
            // move, so it is not a serving name.
            let external = interface.ipv6_access_configs.iter().map(|config| &config.external_ipv6);
            let own: Vec<IpAddr> = [&interface.network_ip, &interface.ipv6_address]
                .into_iter()
                .chain(external)
                .filter_map(address)
                .collect();
            facts.serving_names.extend(own.iter().copied().map(HostName::Address));
            facts.addresses.extend(
                own.into_iter().chain(interface.access_configs.iter().filter_map(|config| address(&config.nat_ip))),
            );
        }
        if facts.serving_names.is_empty() {
            return Err(Refusal::not_ready("the Compute API gives no address for it"));
        }
        facts.serving_names.extend(vm.dns_names());
        Ok(facts)
    }

    async fn presence(&self, proven: &Facts) -> Result<Presence, Refusal> {
        let vm = Vm::of(proven)?;
        let id_by_name = id_at(self, &vm).await?;
        // The API takes an ID in place of a name, which finds a VM that has only been renamed.
        if id_by_name.as_deref() == Some(vm.id)
            || id_at(self, &Vm { name: vm.id, ..vm }).await?.as_deref() == Some(vm.id)
        {
            return Ok(Presence::Present);
        }
        Ok(if id_by_name.is_some() { Presence::Gone } else { Presence::Absent })
    }

    async fn locate(&self, provider_id: &ProviderId, _: RuleValues<'_>) -> Result<Vec<Facts>, Refusal> {
        let parts: Vec<&str> = provider_id.as_str().split('/').collect();
        let ["gce:", "", project, zone, name] = parts.as_slice() else { return Ok(Vec::new()) };
        Ok(named(self, project, zone, name).await?.into_iter().collect())
    }
}

/// The identity of whichever VM has this name now.
pub async fn named(compute: &Compute, project: &str, zone: &str, name: &str) -> Result<Option<Facts>, Refusal> {
    let Some(vm) = Vm::new(project, zone, name, "0") else { return Ok(None) };
    Ok(id_at(compute, &vm).await?.and_then(|id| Vm::new(project, zone, name, &id)?.facts()))
}

/// The ID of whichever VM has this one's name.
async fn id_at(compute: &Compute, vm: &Vm<'_>) -> Result<Option<String>, Refusal> {
    Ok(compute.get::<Instance>(&vm.path(), &[]).await?.map(|instance| instance.id))
}

/// Returns the VM's managed groups, each as `zones/ZONE/instanceGroups/NAME` or `regions/…`. Referrers include
/// unmanaged groups, to which any VM can be added, so a group counts only if it has a manager.
async fn managed_groups(compute: &Compute, vm: &Vm<'_>) -> Result<Vec<String>, Refusal> {
    let project = format!("projects/{}/", vm.project);
    let mut groups = Vec::new();
    let mut token = None::<String>;
    for _ in 0..MOST_PAGES {
        let query: Vec<_> = token.iter().map(|token| ("pageToken", token.as_str())).collect();
        let Some(page) = compute.get::<Page<Reference>>(&format!("{}/referrers", vm.path()), &query).await? else {
            return Ok(groups);
        };
        for reference in page.items.iter().filter(|reference| reference.reference_type == "MEMBER_OF") {
            let group = resource_path(&reference.referrer).and_then(|path| path.strip_prefix(&project));
            let Some(group) = group.filter(|group| group.contains('/') && is_group(group)) else { continue };
            let manager = format!("{project}{}", group.replace("/instanceGroups/", "/instanceGroupManagers/"));
            groups.extend(compute.get::<IgnoredAny>(&manager, &[]).await?.map(|_| group.to_owned()));
        }
        token = page.next_page_token.filter(|token| !token.is_empty());
        if token.is_none() {
            return Ok(groups);
        }
    }
    Err(Refusal::outage(Reason::CloudUnavailable, "the list of the VM's referrers does not end"))
}

/// A resource's URL from `projects/` on.
fn resource_path(url: &str) -> Option<&str> {
    url.get(url.find("projects/")?..)
}
