//! The node as the kernel describes it, and the part of the plan that is about no one Service.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use weir_model::{Cluster, Settings};

use crate::{Blocker, Ownership};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeFacts {
    /// Every address of the node's own network.
    pub addresses: BTreeSet<IpAddr>,
    pub devices: Vec<Device>,
    pub ownership: Ownership,
}

/// A link that the datapath serves.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Device {
    pub index: u32,
    pub name: String,
    pub role: Role,
    /// `None` if its packets have no Ethernet header.
    pub mac: Option<[u8; 6]>,
    /// It is a port of a bridge.
    pub bridged: bool,
    /// Why its packets may not take the short cut. A flow takes it only if neither the device that
    /// it comes by nor the one that it leaves by has any.
    pub blockers: Vec<Blocker>,
    /// What MASQUERADE gives to packets that leave by it, at most one address of each family. A
    /// family is left out if that depends on where the packet goes.
    pub snat_addresses: Vec<IpAddr>,
    /// One address of each family that the node has, its own if it has any.
    pub node_addresses: Vec<IpAddr>,
}

/// What a device is to the datapath.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// The node's end of a pod's veth.
    Pod {
        /// Those of the pod's end.
        addresses: Vec<IpAddr>,
        mac: [u8; 6],
        /// The id that the node has for the pod's network namespace.
        netns: u32,
        /// False if what is behind it is no pod of the cluster, as with Docker's containers. The
        /// planner decides that.
        is_pod: bool,
    },
    #[default]
    Uplink,
    Loopback,
    Bridge,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodePlan {
    pub addresses: BTreeMap<IpAddr, AddressUse>,
    /// Sources that count as pods.
    pub pod_ranges: Vec<IpNet>,
    /// The ServiceCIDRs, without `host_ranges`.
    pub service_ranges: Vec<IpNet>,
    /// The parts of the ServiceCIDRs in which there are real hosts.
    pub host_ranges: Vec<IpNet>,
    /// Where the node's own packets need ARP or neighbour discovery for the destination itself.
    /// Pods' veths and bridges do not count.
    pub on_link_ranges: Vec<IpNet>,
    /// The destinations of the IPsec policies for outgoing packets.
    pub ipsec_ranges: Vec<IpNet>,
    pub has_ipsec: bool,
    /// There are routing rules other than the kernel's default ones.
    pub has_routing_rules: bool,
    /// Some netfilter rule before DNAT looks at the destination that a client dialled.
    pub rules_read_original_destination: bool,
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
            ..Self::default()
        }
    }

    pub fn node_port_addresses(&self) -> impl Iterator<Item = IpAddr> + '_ {
        self.addresses.keys().copied().filter(|&address| self.has_node_ports(address))
    }

    pub(crate) fn has_node_ports(&self, address: IpAddr) -> bool {
        self.addresses.get(&address) == Some(&AddressUse::NodePorts)
    }
}
