//! The addresses of cloud metadata services. They hand out credentials, so the lab never sends to
//! them, sealed though it is.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub const ADDRESSES: [IpAddr; 11] = [
    IpAddr::V4(Ipv4Addr::new(169, 254, 169, 252)),
    IpAddr::V4(Ipv4Addr::new(169, 254, 169, 254)),
    IpAddr::V4(Ipv4Addr::new(169, 254, 170, 2)),
    IpAddr::V4(Ipv4Addr::new(169, 254, 170, 23)),
    IpAddr::V4(Ipv4Addr::new(169, 254, 0, 23)),
    IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)),
    IpAddr::V4(Ipv4Addr::new(168, 63, 129, 16)),
    IpAddr::V4(Ipv4Addr::new(192, 0, 0, 192)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x23)),
    IpAddr::V6(Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254)),
];

pub fn refuse(address: IpAddr) -> anyhow::Result<()> {
    anyhow::ensure!(
        !ADDRESSES.contains(&address.to_canonical()),
        "{address} is a cloud metadata address, which the lab never uses; \
         stand one of 169.254.77.0/24 in for it"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn listed_addresses_are_refused_in_any_spelling() {
        for address in ADDRESSES {
            assert!(refuse(address).is_err());
            if let IpAddr::V4(v4) = address {
                assert!(refuse(v4.to_ipv6_mapped().into()).is_err());
            }
        }
        assert!(refuse([169, 254, 77, 254].into()).is_ok());
    }
}
