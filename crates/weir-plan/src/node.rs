//! The node as the kernel describes it, and the part of the plan that is about no one Service.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use weir_model::{Cluster, Settings};

use crate::Ownership;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeFacts {
    /// Every address of the node's own network.
    pub addresses: BTreeSet<IpAddr>,
    pub devices: Vec<Device>,
    pub ownership: Ownership,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    pub index: u32,
    pub name: String,
    pub role: Role,
    /// `None` if its packets have no Ethernet header.
    pub mac: Option<[u8; 6]>,
    /// It is a port of a bridge.
    pub bridged: bool,
    /// Someone else filters, shapes or encrypts its traffic, which must not bypass them.
    pub needs_stack: bool,
    /// What SNAT gives to packets that leave by it, at most one address of each family.
    pub snat_addresses: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    /// The node's end of a pod's veth.
    Pod {
        /// Those of the pod's end.
        addresses: Vec<IpAddr>,
        mac: [u8; 6],
        /// The id that the node has for the pod's network namespace.
        netns: u32,
    },
    Uplink,
    Loopback,
    Bridge,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodePlan {
    pub addresses: BTreeMap<IpAddr, AddressUse>,
    /// Sources that count as pods.
    pub pod_ranges: Vec<IpNet>,
    pub service_ranges: Vec<IpNet>,
    pub masquerade_all: bool,
}

/// What one of the node's own addresses is good for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressUse {
    Plain,
    NodePorts,
    /// Node ports, for the node's own TCP alone.
    Localhost,
}

impl NodePlan {
    pub(crate) fn new(
        cluster: &Cluster,
        settings: &Settings,
        name: &str,
        addresses: &BTreeSet<IpAddr>,
    ) -> Self {
        let node = cluster.node(name);
        let use_of = |address: IpAddr| {
            if settings.node_port_addresses.admit(address, node) {
                AddressUse::NodePorts
            } else if address == Ipv4Addr::LOCALHOST
                && settings.node_port_addresses.admit_localhost()
            {
                AddressUse::Localhost
            } else {
                AddressUse::Plain
            }
        };
        let service_ranges =
            cluster.service_cidrs().flat_map(|cidr| &cidr.cidrs).copied().collect();
        Self {
            addresses: addresses.iter().map(|&address| (address, use_of(address))).collect(),
            pod_ranges: IpNet::aggregate(&settings.pod_ranges(cluster)),
            service_ranges: IpNet::aggregate(&service_ranges),
            masquerade_all: settings.masquerade_all,
        }
    }

    pub fn node_port_addresses(&self) -> impl Iterator<Item = IpAddr> + '_ {
        self.addresses.keys().copied().filter(|&address| self.has_node_ports(address))
    }

    pub(crate) fn has_node_ports(&self, address: IpAddr) -> bool {
        self.addresses.get(&address) == Some(&AddressUse::NodePorts)
    }
}
