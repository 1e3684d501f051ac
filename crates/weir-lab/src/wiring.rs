//! The commands that wire each kind of host. Nothing here runs them.

use std::fmt::Display;
use std::net::IpAddr;

use ipnet::IpNet;
use weir_model::{Family, Pod};

use crate::layout::{Layout, NodeLayout, Own, Stack};
use crate::presets::{Setup, Site, everywhere};
use crate::{Between, Options, PodWiring, firewall, metadata};

/// The router's IPv6 address on each of its links. IPv4 needs none there: it answers ARP on all.
const ROUTER_LINK_LOCAL: &str = "fe80::1";
const VXLAN_OVERHEAD: u32 = 70;

/// The source of the commands that build a lab.
pub struct Wiring {
    pub layout: Layout,
    pub options: Options,
    /// Under a preset, which then wires the router and the nodes.
    pub site: Option<Site>,
}

impl Wiring {
    fn uplink(&self) -> &'static str {
        if self.options.between == Between::Tun { "tun0" } else { "eth0" }
    }

    fn uplink_mtu(&self) -> u32 {
        self.options.uplink_mtu.unwrap_or(1500)
    }

    pub fn pod_mtu(&self) -> u32 {
        match &self.site {
            Some(site) => site.pod_mtu(),
            None if self.options.between == Between::Vxlan => 1500 - VXLAN_OVERHEAD,
            None => 1500,
        }
    }

    /// The names of a pair of TUN devices, on the router and on `node`, that must be joined first.
    pub fn tun(&self, node: &NodeLayout) -> Option<(String, &'static str)> {
        match &self.site {
            Some(site) => site.tun(node.index),
            None => (self.options.between == Between::Tun).then(|| (router_link(node), "tun0")),
        }
    }

    /// `namespaces` are the paths of the nodes' own, in order.
    pub fn router(&self, namespaces: &[String]) -> Setup {
        let (mut setup, mtu) = (base(), self.uplink_mtu());
        for address in self.layout.own(Own::Router) {
            setup.ip(format!("addr add {address} dev lo nodad"));
        }
        if let Some(site) = &self.site {
            site.router(namespaces, &mut setup);
            return setup;
        }
        setup.ip(format!(
            "link add lan address 02:77:00:00:00:01 mtu {mtu} up type bridge mcast_snooping 0
             addr add {ROUTER_LINK_LOCAL}/64 dev lan nodad"
        ));
        for (node, netns) in self.layout.nodes.iter().zip(namespaces) {
            let link = router_link(node);
            if self.options.between == Between::Tun {
                setup.ip(format!("link set {link} mtu {mtu} txqueuelen 10000 up"));
            } else {
                setup.ip(format!("link add {link} mtu {mtu} master lan up type veth peer name eth0 mtu {mtu} netns {netns}"));
            }
            let device = if self.options.between == Between::Tun { &link } else { "lan" };
            for stack in &node.stacks {
                let (primary, toward) = (stack.primary, self.toward(node, stack));
                setup.ip(format!("route replace {primary} dev {device}"));
                let others = node.others.iter().filter(|&&other| stack.family.holds(other));
                let ranges = others.map(ToString::to_string).chain(self.pod_side(stack));
                setup.ip.extend(ranges.map(|range| format!("route replace {range} {toward}")));
            }
        }
        setup
    }

    /// The router's next hop for a node.
    fn toward(&self, node: &NodeLayout, stack: &Stack) -> String {
        match self.options.between {
            Between::Tun => format!("dev {}", router_link(node)),
            _ => format!("via {} dev lan", stack.primary),
        }
    }

    /// What lies behind a node in the pod network.
    fn pod_side(&self, stack: &Stack) -> impl Iterator<Item = String> {
        let strays = [stack.gateway, stack.tunnel].into_iter().filter(|&own| !stack.covers(own));
        stack.pod_cidr.iter().map(ToString::to_string).chain(strays.map(|own| own.to_string()))
    }

    pub fn node(&self, node: &NodeLayout, pod_ranges: &[IpNet], pods: &[Pod]) -> Setup {
        let (mut setup, uplink, mtu) = (base(), self.uplink(), self.uplink_mtu());
        if let Some(site) = &self.site {
            site.node(node.index, &mut setup);
            self.bridge(node, &mut setup);
            return setup;
        }
        setup.nft(firewall::node(&self.options, node, pod_ranges, pods));
        if !firewall::mappings(&self.options, node, pods).is_empty() {
            // As portmap does, so that a hostPort answers on 127.0.0.1.
            setup.sysctl("ipv4/conf/all/route_localnet", "1");
        }
        setup.ip(format!("link set {uplink} mtu {mtu} txqueuelen 10000 up"));
        for Stack { family, primary, .. } in &node.stacks {
            let (all, hop) = (everywhere(*family), self.default_hop(*family));
            setup.ip(format!(
                "addr add {primary} dev {uplink} nodad
                 route add {all} {hop} src {primary}"
            ));
        }
        for other in &node.others {
            setup.ip(format!("addr add {other} dev lo nodad"));
        }
        if self.options.between == Between::Vxlan {
            self.overlay(node, &mut setup);
        }
        self.bridge(node, &mut setup);
        for peer in self.layout.nodes.iter().filter(|peer| peer.index != node.index) {
            for (own, theirs) in node.stacks.iter().zip(&peer.stacks) {
                let (primary, source, tunnel) = (theirs.primary, own.primary, theirs.tunnel);
                setup.ip(format!("route replace {primary} dev {uplink} src {source}"));
                if self.options.between == Between::Vxlan {
                    let mac = overlay_mac(peer);
                    setup.ip(format!(
                        "neigh replace {tunnel} lladdr {mac} dev flannel.1 nud permanent
                         route replace {tunnel} dev flannel.1"
                    ));
                }
                let hop = self.between_nodes(own, theirs);
                let ranges = self.pod_side(theirs).filter(|range| *range != tunnel.to_string());
                setup.ip.extend(ranges.map(|range| format!("route replace {range} {hop}")));
            }
        }
        setup
    }

    /// The bridge for a node's pods, if they have one.
    fn bridge(&self, node: &NodeLayout, setup: &mut Setup) {
        let (mtu, mac) = (self.pod_mtu(), bridge_mac(node));
        match self.options.pods {
            PodWiring::Routed => return,
            PodWiring::Ovs => setup.ip("link set cni0 txqueuelen 10000 up"),
            PodWiring::Bridge { .. } => setup.ip(format!(
                "link add cni0 address {mac} mtu {mtu} up type bridge mcast_snooping 0"
            )),
        }
        for stack in &node.stacks {
            let address = self.with_prefix(stack, stack.gateway);
            setup.ip(format!("addr add {address} dev cni0 nodad"));
        }
    }

    fn overlay(&self, node: &NodeLayout, setup: &mut Setup) {
        let Some(Stack { primary, .. }) = node.stacks.first() else { return };
        let (mac, mtu) = (overlay_mac(node), self.uplink_mtu() - VXLAN_OVERHEAD);
        setup.ip(format!("link add flannel.1 address {mac} mtu {mtu} up type vxlan id 1 local {primary} dev eth0 dstport 8472 nolearning"));
        for Stack { tunnel, .. } in &node.stacks {
            setup.ip(format!("addr add {tunnel} dev flannel.1 nodad"));
        }
        for peer in self.layout.nodes.iter().filter(|peer| peer.index != node.index) {
            let (mac, first) = (overlay_mac(peer), peer.stacks.first());
            let entry = |it: &Stack| format!("fdb append {mac} dev flannel.1 dst {}", it.primary);
            setup.bridge.extend(first.map(entry));
        }
    }

    /// A node's next hop for whatever is not in the cluster.
    fn default_hop(&self, family: Family) -> String {
        match self.options.between {
            Between::Tun => "dev tun0".into(),
            _ => via_router(family),
        }
    }

    /// A node's next hop for another node's pods.
    fn between_nodes(&self, own: &Stack, theirs: &Stack) -> String {
        match self.options.between {
            Between::Direct => format!("via {} dev eth0 src {}", theirs.primary, own.primary),
            Between::Vxlan => format!("via {} dev flannel.1", theirs.tunnel),
            Between::Tun => format!("dev tun0 src {}", own.primary),
        }
    }

    /// On a bridge, the `podCIDR` is one segment.
    fn with_prefix(&self, stack: &Stack, address: IpAddr) -> String {
        match (self.options.pods, stack.pod_cidr) {
            (PodWiring::Bridge { .. } | PodWiring::Ovs, Some(cidr)) if cidr.contains(&address) => {
                format!("{address}/{}", cidr.prefix_len())
            }
            _ => address.to_string(),
        }
    }

    /// The node's end and the pod's end of a pod's veth.
    pub fn pod(
        &self,
        node: &NodeLayout,
        link: &str,
        netns: &str,
        addresses: &[IpAddr],
    ) -> [Setup; 2] {
        let (mut outer, mut inner, mtu) = (Setup::default(), base(), self.pod_mtu());
        outer.ip(format!(
            "link add {link} mtu {mtu} up type veth peer name eth0 mtu {mtu} netns {netns}"
        ));
        if let PodWiring::Bridge { hairpin } = self.options.pods {
            let hairpin = if hairpin { "on" } else { "off" };
            outer.ip(format!(
                "link set {link} master cni0
                 link set {link} type bridge_slave hairpin {hairpin}"
            ));
        }
        inner.ip("link set eth0 up");
        for &address in addresses {
            let Some(stack) = node.stack(Family::of(address)) else { continue };
            let (own, gateway, all) =
                (self.with_prefix(stack, address), stack.gateway, everywhere(stack.family));
            inner.ip(format!(
                "addr add {own} dev eth0 nodad
                 route replace {gateway} dev eth0
                 route replace {all} via {gateway} dev eth0"
            ));
            if self.options.pods == PodWiring::Routed {
                outer.ip(format!(
                    "addr replace {gateway} dev {link} nodad noprefixroute
                     route replace {address} dev {link}"
                ));
            } else if !stack.covers(address) {
                outer.ip(format!("route replace {address} dev cni0"));
            }
        }
        [outer, inner]
    }

    /// Whether the routes for whole ranges miss `address`, which is behind `home` or else outside.
    pub fn is_stray(&self, address: IpAddr, home: Option<&NodeLayout>) -> bool {
        match (home, &self.site) {
            (Some(node), _) => !node.stacks.iter().any(|stack| stack.covers(address)),
            (None, Some(site)) => site.is_stray(address),
            (None, None) => self.layout.pod_cidrs().any(|cidr| cidr.contains(&address)),
        }
    }

    /// What `node` needs to reach a stray address that is not behind itself.
    pub fn stray_on_node(
        &self,
        node: &NodeLayout,
        address: IpAddr,
        home: Option<&NodeLayout>,
    ) -> Vec<String> {
        let family = Family::of(address);
        let Some(own) = node.stack(family) else { return Vec::new() };
        let hop = match home.and_then(|home| home.stack(family)) {
            Some(theirs) => self.between_nodes(own, theirs),
            None => (self.site.as_ref().and_then(|site| site.default_hop(node.index, family)))
                .unwrap_or_else(|| format!("{} src {}", self.default_hop(family), own.primary)),
        };
        let mut lines = vec![format!("route replace {address} {hop}")];
        // Bridged pods would look for it on their own segment.
        if self.options.pods != PodWiring::Routed && own.covers(address) {
            lines.push(format!("neigh replace proxy {address} dev cni0"));
        }
        lines
    }

    /// The router's route for all that `client` sends, which enters the cluster by the node `via`.
    pub fn entry_route(&self, client: IpAddr, via: usize) -> String {
        let family = Family::of(client);
        match self.site.as_ref().and_then(|site| site.entry(via, client)) {
            Some(hop) => format!("route replace {} {hop}", everywhere(family)),
            None => self.router_route(everywhere(family), family, self.layout.nodes.get(via)),
        }
    }

    /// The router's route to `range` by way of `node`, or else to the world.
    pub fn router_route(
        &self,
        range: impl Display,
        family: Family,
        node: Option<&NodeLayout>,
    ) -> String {
        match node.and_then(|node| Some((node, node.stack(family)?))) {
            Some((node, stack)) => format!("route replace {range} {}", self.toward(node, stack)),
            None => format!("route replace {range} via {} dev world", Own::World.address(family)),
        }
    }
}

/// The router's end and the host's end of a link to a host outside the cluster.
pub fn outside(link: &str, netns: &str, addresses: &[IpAddr]) -> [Setup; 2] {
    let (mut outer, mut inner) = (Setup::default(), base());
    outer.ip(format!(
        "link add {link} up type veth peer name eth0 netns {netns}
         addr add {ROUTER_LINK_LOCAL}/64 dev {link} nodad"
    ));
    inner.ip("link set eth0 up");
    for &address in addresses {
        let (all, hop) = (everywhere(Family::of(address)), via_router(Family::of(address)));
        outer.ip(format!("route replace {address} dev {link}"));
        inner.ip(format!(
            "addr add {address} dev eth0 nodad
             route add {all} {hop}"
        ));
    }
    [outer, inner]
}

/// Makes every address of the family local to what arrives, and none to what the world sends.
pub fn world(family: Family) -> String {
    format!(
        "rule add pref 10 iif lo lookup main
         rule add pref 20 lookup local
         rule del pref 0
         route add local {} dev lo table local",
        everywhere(family)
    )
}

pub fn router_link(node: &NodeLayout) -> String {
    format!("node{}", node.index)
}

fn via_router(family: Family) -> String {
    match family {
        Family::V4 => format!("via {} dev eth0 onlink", Own::Router.address(family)),
        Family::V6 => format!("via {ROUTER_LINK_LOCAL} dev eth0"),
    }
}

pub fn bridge_mac(node: &NodeLayout) -> String {
    format!("02:77:00:00:01:{:02x}", node.index)
}

fn overlay_mac(node: &NodeLayout) -> String {
    format!("02:77:00:00:02:{:02x}", node.index)
}

/// What every host has.
pub fn base() -> Setup {
    let mut setup = Setup::default();
    setup.ip("link set lo up");
    metadata::ADDRESSES.iter().for_each(|it| setup.ip(format!("route add prohibit {it}")));
    setup
}
