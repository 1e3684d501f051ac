//! Which pods claim an address.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use itertools::Either;

use crate::Pod;
use crate::keyed::{ByKey, Index, under};

/// An index of pods by address. Each family has its own, since that halves an entry of IPv4.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Claims {
    v4: Index<Ipv4Addr, Pod>,
    v6: Index<Ipv6Addr, Pod>,
}

impl Claims {
    pub fn add(&mut self, pod: &ByKey<Pod>) {
        for ip in &pod.0.ips {
            match *ip {
                IpAddr::V4(ip) => self.v4.insert((ip, Some(pod.clone()))),
                IpAddr::V6(ip) => self.v6.insert((ip, Some(pod.clone()))),
            };
        }
    }

    pub fn remove(&mut self, pod: &ByKey<Pod>) {
        for ip in &pod.0.ips {
            match *ip {
                IpAddr::V4(ip) => self.v4.remove(&(ip, Some(pod.clone()))),
                IpAddr::V6(ip) => self.v6.remove(&(ip, Some(pod.clone()))),
            };
        }
    }

    pub fn of(&self, address: IpAddr) -> impl Iterator<Item = &Pod> {
        match address {
            IpAddr::V4(ip) => Either::Left(under(&self.v4, ip)),
            IpAddr::V6(ip) => Either::Right(under(&self.v6, ip)),
        }
    }

    /// In order, and once for each claim.
    pub fn within(&self, range: IpNet) -> impl Iterator<Item = IpAddr> {
        let onwards = match range.network() {
            IpAddr::V4(ip) => Either::Left(self.v4.range((ip, None)..).map(|it| IpAddr::V4(it.0))),
            IpAddr::V6(ip) => Either::Right(self.v6.range((ip, None)..).map(|it| IpAddr::V6(it.0))),
        };
        onwards.take_while(move |ip| range.contains(ip))
    }
}
