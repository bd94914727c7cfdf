//! The DNS names and addresses that a serving certificate can carry.

use std::fmt;
use std::net::IpAddr;

use serde::Deserialize;
use x509_parser::extensions::GeneralName;

use crate::pki;
use crate::text::{quoted, try_from_string};
use crate::wire::NodeName;

/// A subject alternative name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub enum HostName {
    Dns(NodeName),
    Address(IpAddr),
}

impl HostName {
    /// Converts a certificate's SAN. A DNS name that is spelled like an address stays a DNS name.
    pub fn of(name: &GeneralName<'_>) -> Option<Self> {
        match name {
            GeneralName::DNSName(name) => name.to_ascii_lowercase().parse().ok().map(Self::Dns),
            other => pki::host_of(other)?.parse().ok(),
        }
    }
}

impl std::str::FromStr for HostName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let address = text.parse().map(|address: IpAddr| Self::Address(address.to_canonical()));
        let host = address.or_else(|_| text.trim_end_matches('.').to_ascii_lowercase().parse().map(Self::Dns));
        host.map_err(|_| format!("{} is not a DNS name or an address", quoted(text)))
    }
}

try_from_string!(HostName);

impl fmt::Display for HostName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dns(name) => name.fmt(f),
            Self::Address(address) => address.fmt(f),
        }
    }
}
