//! The ways in which a lab's network can be built. Each copies something that real clusters have.

use std::net::{IpAddr, SocketAddr};

use weir_model::{Family, Key, Pod, Protocol};

use crate::Preset;

/// The choices of how a lab is wired.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// A real network. It takes the place of all others but `host_ports` and `systemd_cgroups`.
    pub preset: Option<Preset>,
    pub pods: PodWiring,
    pub between: Between,
    /// `rp_filter=1` on the nodes.
    pub strict_rp_filter: bool,
    /// Bridged packets pass the node's IP netfilter hooks.
    pub br_netfilter: bool,
    /// Flannel's rules: what enters or leaves the pod network takes a node address and a random port.
    pub masquerade: bool,
    /// `ct state invalid drop` on the nodes' input and forward hooks.
    pub drop_invalid: bool,
    pub host_ports: Vec<HostPort>,
    pub dnat: Vec<Dnat>,
    /// Pods' cgroups are named as the kubelet's systemd driver names them, not as its cgroupfs one.
    pub systemd_cgroups: bool,
    /// Checksums and segments are made in software and checked on arrival.
    pub no_offloads: bool,
    /// The MTU of the nodes' uplinks. Pods and outside hosts are not told, and must discover it.
    pub uplink_mtu: Option<u32>,
}

impl Options {
    /// With the fields that a preset decides set as it does.
    pub(crate) fn resolved(&self) -> Self {
        let Some(preset) = self.preset else { return self.clone() };
        let bridged = preset.is_bridged();
        Self {
            preset: self.preset,
            pods: if bridged { PodWiring::Bridge { hairpin: true } } else { PodWiring::Routed },
            br_netfilter: bridged,
            strict_rp_filter: true,
            host_ports: self.host_ports.clone(),
            systemd_cgroups: self.systemd_cgroups,
            ..Self::default()
        }
    }
}

/// The way in which a pod is joined to its node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PodWiring {
    /// A veth and a route for each pod, as the ptp plugin does it.
    #[default]
    Routed,
    /// Ports of the bridge `cni0`, as the bridge plugin does it.
    Bridge { hairpin: bool },
    /// Ports of an Open vSwitch bridge of that name. The agents then run the `ovs` datapath.
    Ovs,
}

/// The way in which pods' packets get from node to node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Between {
    /// Routes over one Ethernet segment.
    #[default]
    Direct,
    /// The overlay `flannel.1` over that segment.
    Vxlan,
    /// The uplink is `tun0`, which like WireGuard and IPIP has no Ethernet header.
    Tun,
}

/// A `hostPort`, as the portmap plugin installs it on the pod's node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPort {
    pub pod: Key,
    pub protocol: Protocol,
    pub host_port: u16,
    /// Without one, every address of the node.
    pub host_ip: Option<IpAddr>,
    pub container_port: u16,
}

impl HostPort {
    /// `None` if it does not serve `family`, else the one address that it serves, if only one.
    pub(crate) fn address_in(&self, family: Family) -> Option<Option<IpAddr>> {
        let serves = self.host_ip.is_none_or(|ip| family.holds(ip));
        serves.then_some(self.host_ip.filter(|ip| !ip.is_unspecified()))
    }

    /// Those of the pod's manifest, and its share of `more`.
    pub(crate) fn all_of(pod: &Pod, more: &[Self]) -> Vec<Self> {
        let declared = pod.ports.iter().filter_map(|port| {
            let (protocol, container_port) = (port.protocol, port.number);
            Some(Self {
                pod: pod.key.clone(),
                protocol,
                host_port: port.host_port?.port,
                host_ip: port.host_port?.address,
                container_port,
            })
        });
        declared.chain(more.iter().filter(|port| port.pod == pod.key).cloned()).collect()
    }
}

/// A rule on every node, like GKE's for its metadata server. It takes only what pods send.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dnat {
    pub protocol: Protocol,
    pub from: SocketAddr,
    pub to: SocketAddr,
}
