//! The parts of ARM's resources that we read.
//!
//! A resource that is still being made lacks some of them. So they are all optional.

use std::collections::BTreeMap;
use std::net::IpAddr;

use jiff::Timestamp;
use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Vm {
    pub name: String,
    pub location: String,
    pub tags: Option<BTreeMap<String, String>>,
    pub properties: VmProperties,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VmProperties {
    pub vm_id: String,
    pub provisioning_state: String,
    pub time_created: Option<Timestamp>,
    pub priority: Priority,
    pub hardware_profile: HardwareProfile,
    pub os_profile: OsProfile,
    pub network_profile: NetworkProfile,
    /// Set for a member of a flexible scale set.
    pub virtual_machine_scale_set: Option<Reference>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
pub enum Priority {
    /// `Low` is the earlier name.
    #[serde(alias = "Low")]
    Spot,
    #[default]
    #[serde(other)]
    Regular,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct HardwareProfile {
    pub vm_size: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct OsProfile {
    pub computer_name: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NetworkProfile {
    pub network_interfaces: Vec<Reference>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Reference {
    pub id: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ScaleSet {
    pub name: String,
    pub properties: ScaleSetProperties,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ScaleSetProperties {
    pub virtual_machine_profile: MemberProfile,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct MemberProfile {
    pub priority: Priority,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Interface {
    properties: InterfaceProperties,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct InterfaceProperties {
    ip_configurations: Vec<IpConfiguration>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct IpConfiguration {
    properties: IpProperties,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct IpProperties {
    #[serde(rename = "privateIPAddress")]
    private_ip_address: Option<String>,
    #[serde(rename = "publicIPAddress")]
    public_ip_address: Option<Reference>,
    primary: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct PublicAddress {
    pub properties: PublicAddressProperties,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PublicAddressProperties {
    pub ip_address: Option<String>,
}

impl Vm {
    pub fn has_id(&self, vm_id: &str) -> bool {
        self.properties.vm_id.eq_ignore_ascii_case(vm_id)
    }
}

impl Interface {
    pub fn own_addresses(&self) -> Vec<IpAddr> {
        self.own().map(|(address, _)| address).collect()
    }

    /// The IDs of the public addresses that lead to its own addresses.
    pub fn public_address_ids(&self) -> Vec<String> {
        self.own().filter_map(|(_, properties)| Some(properties.public_ip_address.as_ref()?.id.clone())).collect()
    }

    /// The primary address, and any IPv6 one, which Azure never counts as primary. The other IPv4 addresses belong to
    /// pods under Azure's CNI, and a pod must not pass for its node.
    fn own(&self) -> impl Iterator<Item = (IpAddr, &IpProperties)> {
        let all = &self.properties.ip_configurations;
        all.iter().filter_map(move |IpConfiguration { properties }| {
            let address: IpAddr = properties.private_ip_address.as_ref()?.parse().ok()?;
            (properties.primary || address.is_ipv6() || all.len() == 1).then_some((address, properties))
        })
    }
}
