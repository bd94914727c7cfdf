//! Names and addresses that no node may have, because a certificate for one could pose as the control plane.

use std::collections::HashSet;
use std::net::IpAddr;

use ipnet::IpNet;
use parking_lot::RwLock;

/// The names that are always reserved. Loopback is here because control-plane components reach the API server on it.
const ALWAYS: [&str; 5] = ["kubernetes", "kubernetes.default", "localhost", "127.0.0.1", "::1"];

pub struct ReservedNames {
    /// Those by which pods and control-plane components call the API server.
    of_service: HashSet<String>,
    configured: HashSet<String>,
    /// The names in the API servers' certificates. They often include a control-plane node's own name and address.
    of_api_servers: RwLock<HashSet<String>>,
}

impl ReservedNames {
    /// `hosts` are DNS names, wildcards as in a certificate, or addresses.
    pub fn new<'a>(hosts: impl IntoIterator<Item = &'a str>, service_cidrs: &[IpNet]) -> Self {
        let services = service_cidrs.iter().filter_map(api_service_address).map(|address| address.to_string());
        let of_service = ALWAYS.into_iter().map(canonical).chain(services).collect();
        Self { of_service, configured: hosts.into_iter().map(canonical).collect(), of_api_servers: RwLock::default() }
    }

    /// A wildcard reserves nothing here, since it could cover the name of every node.
    pub fn add_api_server_names<'a>(&self, hosts: impl IntoIterator<Item = &'a String>) {
        self.of_api_servers.write().extend(hosts.into_iter().map(|host| canonical(host)));
    }

    pub fn is_of_an_api_server(&self, host: &str) -> bool {
        self.of_api_servers.read().contains(&canonical(host))
    }

    /// Whether a serving certificate may hold this host. A control-plane node's may hold those of its own API server,
    /// which is often called at that node's address.
    pub fn is_free(&self, host: &str, is_control_plane: bool) -> bool {
        if self.is_of_an_api_server(host) {
            return is_control_plane && !self.is_of_the_service(&canonical(host));
        }
        !self.covers(host)
    }

    pub fn covers(&self, host: &str) -> bool {
        let host = canonical(host);
        self.configured.contains(&host)
            || self.is_of_the_service(&host)
            || host.split_once('.').is_some_and(|(_, domain)| self.configured.contains(&format!("*.{domain}")))
    }

    fn is_of_the_service(&self, host: &str) -> bool {
        self.of_service.contains(host) || host.starts_with("kubernetes.default.")
    }
}

/// The `kubernetes` Service has the first address after the network's own.
fn api_service_address(cidr: &IpNet) -> Option<IpAddr> {
    cidr.hosts().find(|address| *address != cidr.network())
}

fn canonical(host: &str) -> String {
    match host.parse::<IpAddr>() {
        Ok(address) => address.to_canonical().to_string(),
        Err(_) => host.trim_end_matches('.').to_ascii_lowercase(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_control_plane_node_may_serve_at_its_api_servers_address() {
        let reserved = ReservedNames::new(["10.0.0.5", "join.example"], &["10.96.0.0/12".parse().unwrap()]);
        reserved.add_api_server_names(&["10.0.0.5", "10.96.0.1", "kubernetes.default.svc"].map(str::to_owned));
        let free = |host| [false, true].map(|is_control_plane| reserved.is_free(host, is_control_plane));
        assert_eq!([free("10.0.0.5"), free("10.0.0.6")], [[false, true], [true, true]]);
        assert_eq!(["10.96.0.1", "kubernetes.default.svc", "join.example", "::1"].map(free), [[false; 2]; 4]);
    }

    #[test]
    fn covers_the_control_plane_however_it_is_spelled_and_nothing_else() {
        let cidrs = ["10.96.0.0/12".parse().unwrap(), "fd00:1::/108".parse().unwrap()];
        let reserved = ReservedNames::new(["API.example.", "*.cp.example", "fd00:0:0::5", "10.0.0.9"], &cidrs);
        for host in [
            "api.example",
            "a.cp.example",
            "fd00::5",
            "::ffff:10.0.0.9",
            "10.96.0.1",
            "fd00:1::1",
            "kubernetes.default.svc",
        ] {
            assert!(reserved.covers(host), "{host}");
        }
        for host in
            ["api.example.org", "cp.example", "a.b.cp.example", "10.96.0.2", "kubernetes-1", "kubernetes.defaults"]
        {
            assert!(!reserved.covers(host), "{host}");
        }
    }
}
