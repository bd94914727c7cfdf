//! What ARM's record of a VM means for a join.

use std::net::IpAddr;
use std::sync::Arc;

use async_trait::async_trait;

use super::arm::{Arm, COMPUTE_VERSION, NETWORK_VERSION, SET_NETWORK_VERSION};
use super::listings::Listings;
use super::resource::{Group, VmPath};
use super::vm::{Interface, Priority, PublicAddress, ScaleSet, Vm};
use crate::machine::{Facts, HostName, Inventory, Presence, RuleValues};
use crate::wire::{ProviderId, Reason, Refusal};

const INTERFACES: &str = "Microsoft.Network/networkInterfaces";

pub struct Resources {
    arm: Arc<Arm>,
    sets: Listings<ScaleSet>,
    vms: Listings<Vm>,
    interfaces: Listings<Interface>,
    public_addresses: Listings<PublicAddress>,
}

/// What is known before ARM is asked. The path is only a hint until ARM has this `vm_id` there.
pub fn proven_facts(path: &VmPath, vm_id: &str) -> Option<Facts> {
    let id = format!("azure:{}:{}", path.group.subscription, vm_id.to_ascii_lowercase());
    let mut facts = Facts { id, provider_id: path.provider_id()?, ..Facts::default() };
    facts.set("subscription", [&path.group.subscription]);
    facts.set("resourceGroup", [&path.group.name]);
    Some(facts)
}

impl Resources {
    pub fn new(arm: Arm) -> Self {
        let arm = Arc::new(arm);
        Self {
            sets: Listings::new(&arm),
            vms: Listings::new(&arm),
            interfaces: Listings::new(&arm),
            public_addresses: Listings::new(&arm),
            arm,
        }
    }

    /// Makes each kind of call that a join in this group would, and returns whether the group exists.
    pub async fn probe(&self, group: &Group) -> Result<bool, Refusal> {
        let sets = self.arm.list::<ScaleSet>(&group.scale_sets(), COMPUTE_VERSION).await?;
        self.arm.list::<Vm>(&group.vms(None), COMPUTE_VERSION).await?;
        self.arm.list::<Interface>(&group.path_of(INTERFACES), NETWORK_VERSION).await?;
        Ok(sets.is_some())
    }

    /// The VM at this path, and its uniform set. The set is looked for first, so that a caller cannot cause a list for
    /// each name that it makes up.
    async fn find(&self, path: &VmPath, vm_id: &str) -> Result<Option<(Arc<Vm>, Option<Arc<ScaleSet>>)>, Refusal> {
        let mut set = None;
        if let Some(name) = &path.uniform_set {
            let sets = path.group.scale_sets();
            set = self.sets.find(&sets, COMPUTE_VERSION, &format!("{sets}/{name}"), |_| true).await?;
            if set.is_none() {
                return Ok(None);
            }
        }
        let list = path.group.vms(path.uniform_set.as_deref());
        let is_complete = |vm: &Vm| vm.has_id(vm_id) && vm.properties.time_created.is_some();
        Ok(self.vms.find(&list, COMPUTE_VERSION, &path.to_string(), is_complete).await?.map(|vm| (vm, set)))
    }

    /// The VM's private addresses, and its public ones.
    async fn addresses(&self, path: &VmPath, vm: &Vm) -> Result<(Vec<IpAddr>, Vec<IpAddr>), Refusal> {
        let (mut private, mut public) = (Vec::new(), Vec::new());
        for reference in &vm.properties.network_profile.network_interfaces {
            // An interface may be in another group than its VM.
            let Some((group, _)) = Group::of_resource(&reference.id) else { continue };
            let (list, version) = match &path.uniform_set {
                Some(set) => (format!("{}/{set}/networkInterfaces", group.scale_sets()), SET_NETWORK_VERSION),
                None => (group.path_of(INTERFACES), NETWORK_VERSION),
            };
            let has_address = |interface: &Interface| !interface.own_addresses().is_empty();
            let interface = self.interfaces.find(&list, version, &reference.id, has_address).await?;
            let own = interface.filter(|interface| has_address(interface));
            let own = own.ok_or_else(|| Refusal::not_ready("ARM gives no address for it"))?;
            private.extend(own.own_addresses());
            for id in own.public_address_ids() {
                public.extend(self.public_address(path, &id).await);
            }
        }
        Ok((private, public))
    }

    /// Only a serving certificate needs a public address, so one that cannot be read does not stop a join.
    async fn public_address(&self, path: &VmPath, id: &str) -> Option<IpAddr> {
        let (group, _) = Group::of_resource(id)?;
        let (list, version) = match &path.uniform_set {
            Some(set) => (format!("{}/{set}/publicIPAddresses", group.scale_sets()), SET_NETWORK_VERSION),
            None => (group.path_of("Microsoft.Network/publicIPAddresses"), NETWORK_VERSION),
        };
        let found = self.public_addresses.find(&list, version, id, |it| it.properties.ip_address.is_some()).await;
        let found = found.inspect_err(|error| tracing::warn!(id, %error, "cannot read a VM's public address"));
        found.ok()??.properties.ip_address.as_ref()?.parse().ok()
    }
}

#[async_trait]
impl Inventory for Resources {
    async fn look_up(&self, proven: Facts, _: &[&str]) -> Result<Facts, Refusal> {
        let (path, vm_id) = parts_of(&proven)?;
        // A list can lag, so another VM at this path may be the one that this VM replaces.
        let found = self.find(&path, vm_id).await?.filter(|(vm, _)| vm.has_id(vm_id));
        let (vm, set) =
            found.ok_or_else(|| Refusal::not_ready("ARM does not list it at the resource ID that it gave"))?;
        let properties = &vm.properties;
        // Any other state will do. A VM is still `Creating` while its user data runs.
        if properties.provisioning_state == "Deleting" {
            return Err(Refusal::new(Reason::MachineGone, "This VM is being deleted."));
        }
        let created_at =
            properties.time_created.ok_or_else(|| Refusal::not_ready("ARM gives no time of creation for it"))?;
        let (addresses, public_addresses) = self.addresses(&path, &vm).await?;

        // The provider ID takes ARM's spelling of the names, and not the caller's.
        let name = if set.is_some() { path.name } else { vm.name.clone() };
        let path = VmPath { group: path.group, uniform_set: set.as_ref().map(|set| set.name.clone()), name };
        let provider_id = path.provider_id().ok_or_else(|| Refusal::not_ready("ARM gives no name for it"))?;
        let mut facts = Facts { provider_id, started_at: Some(created_at), ..proven };
        let flexible_set = properties.virtual_machine_scale_set.as_ref().and_then(|set| set.id.rsplit('/').next());
        let set_name = path.uniform_set.as_deref().or(flexible_set);
        // The cloud controller knows a plain VM by its name, and a member of a set by its computer name.
        let computer_name = properties.os_profile.computer_name.as_ref();
        let instance_name = if set_name.is_some() { computer_name } else { Some(&vm.name) };
        for (naming, name) in [("instanceName", instance_name), ("computerName", computer_name)] {
            facts.names.extend(name.map(|name| (naming.to_owned(), name.to_ascii_lowercase())));
        }
        facts.set("scaleSet", set_name.map(str::to_ascii_lowercase));
        facts.set("location", [vm.location.to_ascii_lowercase()]);
        facts.set("vmSize", &properties.hardware_profile.vm_size);
        let priority = set.map_or(properties.priority, |set| set.properties.virtual_machine_profile.priority);
        facts.set_lifecycle(priority == Priority::Spot);
        facts.maps.insert("tags".to_owned(), vm.tags.clone().unwrap_or_default());
        facts.serving_names = addresses.iter().copied().map(HostName::Address).collect();
        facts.movable_names = public_addresses.into_iter().map(HostName::Address).collect();
        facts.addresses = addresses;
        Ok(facts)
    }

    async fn presence(&self, proven: &Facts) -> Result<Presence, Refusal> {
        let (path, vm_id) = parts_of(proven)?;
        if self.find(&path, vm_id).await?.is_some_and(|(vm, _)| vm.has_id(vm_id)) {
            return Ok(Presence::Present);
        }
        // A list is not enough to cut a machine off, since its pages can miss a VM while others come and go.
        Ok(match self.arm.get::<Vm>(&path.to_string(), COMPUTE_VERSION).await? {
            Some(vm) if vm.has_id(vm_id) => Presence::Present,
            Some(vm) if !vm.properties.vm_id.is_empty() => Presence::Gone,
            _ => Presence::Absent,
        })
    }

    async fn locate(&self, provider_id: &ProviderId, _: RuleValues<'_>) -> Result<Vec<Facts>, Refusal> {
        let Some(path) = VmPath::of_provider_id(provider_id) else { return Ok(Vec::new()) };
        let list = path.group.vms(path.uniform_set.as_deref());
        let vm = self.vms.find(&list, COMPUTE_VERSION, &path.to_string(), |_| true).await?;
        Ok(vm.and_then(|vm| proven_facts(&path, &vm.properties.vm_id)).into_iter().collect())
    }

    fn batches_look_ups(&self) -> bool {
        true
    }
}

fn parts_of(facts: &Facts) -> Result<(VmPath, &str), Refusal> {
    let parts = VmPath::of_provider_id(&facts.provider_id).zip(facts.id.rsplit(':').next());
    parts.ok_or_else(|| Refusal::outage(Reason::ServerError, "not an Azure VM's provider ID"))
}
