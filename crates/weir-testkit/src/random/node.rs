//! The node that random clusters are seen from.

use std::net::IpAddr;

use weir_model::Family;

pub const NAME: &str = "here";
pub const PODS: u8 = 4;
pub const BACKEND_PORTS: [u16; 2] = [8080, 8081];

/// `a.b.c.d`, or `fd00:a:b:c::d`.
pub fn ip(family: Family, [a, b, c, d]: [u8; 4]) -> IpAddr {
    match family {
        Family::V4 => [a, b, c, d].into(),
        Family::V6 => [0xfd00, a.into(), b.into(), c.into(), 0, 0, 0, u16::from(d)].into(),
    }
}

pub fn both(address: [u8; 4]) -> Vec<IpAddr> {
    Family::ALL.map(|family| ip(family, address)).to_vec()
}

pub const NODE_IP: [u8; 4] = [172, 18, 0, 11];
/// A load-balancer IP that the node holds.
pub const HELD_IP: [u8; 4] = [198, 51, 100, 1];

pub fn local_pod_ip(index: u8) -> [u8; 4] {
    [10, 244, 1, 10 + index]
}
