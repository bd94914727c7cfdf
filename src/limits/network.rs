//! Which addresses may all belong to one caller.

use std::net::{IpAddr, Ipv6Addr};

/// The first address of an IPv6 address's /64, since one host can use all of that. An IPv4 address stands for itself.
pub fn network_of(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(_) => address,
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
    }
}
