//! Finds the name servers that pods can use. One on the host's loopback would send the cluster's DNS server to itself.

use std::fs;
use std::net::IpAddr;

use anyhow::{Result, bail};

use crate::client::disk::DiskState;
use crate::client::files::{followed, under};

const USUAL: &str = "/etc/resolv.conf";
const BEHIND_RESOLVED: &str = "/run/systemd/resolve/resolv.conf";

/// Where systemd-resolved, NetworkManager, dnsmasq and SUSE's netconfig list the servers that their stub asks.
const BEHIND_STUBS: [&str; 4] = [
    BEHIND_RESOLVED,
    "/run/NetworkManager/no-stub-resolv.conf",
    "/run/dnsmasq/resolv.conf",
    "/run/dnsmasq-forwarders.conf",
];

/// The kubelet's `resolvConf`, unless the usual file will do.
pub fn for_pods(disk: &DiskState) -> Result<Option<&'static str>> {
    let servers = |path: &str| name_servers(&fs::read_to_string(followed(&disk.root, path)).unwrap_or_default());
    let listed = servers(USUAL);
    let stub = listed.iter().find(|server| server.is_loopback());
    // An image has nothing in `/run` yet, so there the link or the stub's address must tell.
    let link = fs::read_link(under(&disk.root, USUAL)).unwrap_or_default();
    let is_resolved = link.to_string_lossy().contains("systemd/resolve")
        || stub.is_some_and(|stub| [[127, 0, 0, 53], [127, 0, 0, 54]].map(IpAddr::from).contains(stub));
    if is_resolved && (!disk.is_live() || followed(&disk.root, BEHIND_RESOLVED).exists()) {
        return Ok(Some(BEHIND_RESOLVED));
    }
    let Some(stub) = stub else { return Ok(None) };
    let is_usable = |servers: Vec<IpAddr>| !servers.is_empty() && !servers.iter().any(IpAddr::is_loopback);
    match BEHIND_STUBS.into_iter().find(|path| is_usable(servers(path))) {
        Some(path) => Ok(Some(path)),
        None => bail!(
            "{USUAL} names {stub}, which pods cannot reach, and the servers behind it were not found; give \
             --kubelet-arg=--resolv-conf=FILE"
        ),
    }
}

fn name_servers(text: &str) -> Vec<IpAddr> {
    let server = |line: &str| line.trim().strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok();
    text.lines().filter_map(server).collect()
}
