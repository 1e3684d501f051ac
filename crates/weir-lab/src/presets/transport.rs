//! The devices and routes by which a node reaches other nodes' pods.

use std::net::SocketAddr;

use weir_model::Family;

use super::catalog::{Cni, Transport};
use super::setup::{Setup, Wireguard, WireguardPeer, by_family};
use super::site::{Site, SiteNode, SiteStack};
use super::{ipsec, uplink};

pub const FLANNEL_PORT: u16 = 8472;
pub const VXLAN_PORT: u16 = 4789;

/// That of the pods, and of the overlay devices.
pub fn mtu(site: &Site) -> u32 {
    let v6 = site.nodes.iter().any(|node| node.stack(Family::V6).is_some());
    let header = if v6 { 40 } else { 20 };
    let (vxlan, esp) = (30, 57);
    1500 - match site.preset.transport {
        Transport::Routes | Transport::Cloud => 0,
        Transport::Ipip => header,
        Transport::Vxlan | Transport::Encap => header + vxlan,
        Transport::Wireguard => 80,
        Transport::IpsecPods | Transport::IpsecAll => header + esp,
        Transport::IpsecVxlan => header + vxlan + esp,
    }
}

/// The overlay device for a family, if the transport has one.
pub fn device(site: &Site, family: Family) -> Option<&'static str> {
    let calico = site.preset.cni == Cni::Calico;
    Some(match site.preset.transport {
        Transport::Vxlan if calico => by_family(family, "vxlan.calico", "vxlan-v6.calico"),
        Transport::Vxlan | Transport::IpsecVxlan => by_family(family, "flannel.1", "flannel-v6.1"),
        Transport::Ipip if calico => "tunl0",
        Transport::Ipip => "flannel.ipip",
        Transport::Wireguard => by_family(family, "flannel-wg", "flannel-wg-v6"),
        Transport::Encap => "overlay0",
        Transport::Routes | Transport::Cloud | Transport::IpsecPods | Transport::IpsecAll => {
            return None;
        }
    })
}

pub fn node(site: &Site, node: &SiteNode, setup: &mut Setup) {
    if site.preset.transport == Transport::Encap {
        let (mac, mtu) = (mac(node), mtu(site));
        setup.ip(format!(
            "link add overlay0 address {mac} mtu {mtu} up type vxlan external nolearning udp6zerocsumrx dstport {VXLAN_PORT}"
        ));
    }
    for stack in &node.stacks {
        match (site.preset.transport, device(site, stack.family)) {
            (Transport::Cloud, _) => {}
            (_, None) => {
                let device = uplink::device(site);
                routes(site, node, stack, setup, |peer| {
                    format!("via {} dev {device}", peer.primary)
                });
            }
            (Transport::Ipip, Some(device)) => ipip(site, node, stack, device, setup),
            (Transport::Wireguard, Some(device)) => wireguard(site, node, stack, device, setup),
            (Transport::Encap, Some(device)) => encap(site, node, stack, device, setup),
            (_, Some(device)) => vxlan(site, node, stack, device, setup),
        }
        ipsec::policies(site, node, stack, setup);
    }
}

fn routes(
    site: &Site,
    node: &SiteNode,
    stack: &SiteStack,
    setup: &mut Setup,
    hop: impl Fn(&SiteStack) -> String,
) {
    for (_, peer) in site.peers(node, stack.family) {
        for range in &peer.ranges {
            setup.ip(format!("route replace {range} {}", hop(peer)));
        }
    }
}

fn mac(node: &SiteNode) -> String {
    format!("02:77:00:00:02:{:02x}", node.index)
}

/// The address on an overlay device, and its static neighbours.
fn ends(site: &Site, node: &SiteNode, stack: &SiteStack, device: &str, setup: &mut Setup) {
    setup.ip(format!("addr add {} dev {device} nodad", stack.tunnel));
    for (peer, SiteStack { tunnel, .. }) in site.peers(node, stack.family) {
        setup.ip(format!("neigh add {tunnel} lladdr {} dev {device} nud permanent", mac(peer)));
    }
}

fn vxlan(site: &Site, node: &SiteNode, stack: &SiteStack, device: &str, setup: &mut Setup) {
    let (id, port) =
        if site.preset.cni == Cni::Calico { (4096, VXLAN_PORT) } else { (1, FLANNEL_PORT) };
    let (own, mtu, local, uplink) = (mac(node), mtu(site), stack.primary, uplink::device(site));
    setup.ip(format!(
        "link add {device} address {own} mtu {mtu} up type vxlan id {id} local {local} dev {uplink} dstport {port} nolearning"
    ));
    ends(site, node, stack, device, setup);
    for (peer, theirs) in site.peers(node, stack.family) {
        setup.bridge.push(format!("fdb append {} dev {device} dst {}", mac(peer), theirs.primary));
    }
    routes(site, node, stack, setup, |peer| format!("via {} dev {device} onlink", peer.tunnel));
}

fn encap(site: &Site, node: &SiteNode, stack: &SiteStack, device: &str, setup: &mut Setup) {
    ends(site, node, stack, device, setup);
    let kind = by_family(stack.family, "ip", "ip6");
    routes(site, node, stack, setup, |SiteStack { primary, tunnel, .. }| {
        format!("encap {kind} id 1 dst {primary} via {tunnel} dev {device} onlink")
    });
}

/// The device has no remote, so only a packet's route says where it goes.
fn ipip(site: &Site, node: &SiteNode, stack: &SiteStack, device: &str, setup: &mut Setup) {
    // The kernel makes `tunl0` itself.
    if device != "tunl0" {
        setup.ip(format!("link add {device} type ipip local {}", stack.primary));
    }
    setup.ip(format!(
        "link set {device} mtu {} up\naddr add {} dev {device}",
        mtu(site),
        stack.tunnel
    ));
    routes(site, node, stack, setup, |peer| format!("via {} dev {device} onlink", peer.primary));
}

fn wireguard(
    site: &Site,
    node: &SiteNode,
    stack: &SiteStack,
    device: &'static str,
    setup: &mut Setup,
) {
    let (&SiteStack { tunnel, pool, .. }, mtu) = (stack, mtu(site));
    setup.ip(format!(
        "link add {device} mtu {mtu} up type wireguard
         addr add {tunnel} dev {device} nodad
         route replace {pool} dev {device}"
    ));
    let (port, peers) = (by_family(stack.family, 51820, 51821), site.peers(node, stack.family));
    for range in peers.iter().flat_map(|(_, peer)| &peer.ranges).filter(|it| !pool.contains(*it)) {
        setup.ip(format!("route replace {range} dev {device}"));
    }
    let peers = peers.into_iter().map(|(peer, theirs)| WireguardPeer {
        node: peer.index,
        endpoint: SocketAddr::new(theirs.primary, port),
        allowed: theirs.ranges.clone(),
    });
    setup.wireguard.push(Wireguard { device, node: node.index, port, peers: peers.collect() });
}
