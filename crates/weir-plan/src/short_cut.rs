//! Where skipping the node's stack is proved to change nothing but speed.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use weir_model::Family;

use crate::netfilter::{Obstacle, Traffic};
use crate::network::{Link, Route, RouteKind};
use crate::ranges::union;
use crate::{Device, NodeFacts, Role};

/// The kinds of link that tests have sent packets through. Hardware has no kind.
const TESTED_KINDS: [&str; 8] = ["", "veth", "vxlan", "bond", "vlan", "tun", "wireguard", "ipip"];

/// The operator's choice of `--short-cut`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ShortCut {
    /// Wherever nothing blocks it.
    #[default]
    On,
    Off,
    /// Past netfilter too, but never past a tunnel, IPsec or a routing rule.
    Always,
}

/// The flags that bear on the short cut.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ShortCutOptions {
    pub mode: ShortCut,
    /// `--policy off`: another engine's rules may be in the stack.
    pub policy_is_off: bool,
}

/// One reason why a device's packets must go through the node's stack. It displays as one line
/// that names no device or pod, so that equal reasons can be folded.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Blocker {
    SwitchedOff,
    PolicyOff,
    /// With the reason.
    Unreadable(String),
    Ipsec,
    RoutingRule {
        priority: u32,
        reads_mark: bool,
    },
    /// With what the rule does, in words.
    Netfilter(String),
    /// The proof about netfilter covers only pods' addresses.
    NotAPod,
    UntestedKind(String),
    TunnelMetadata,
    Qdisc,
    BridgeQdisc,
    VlanFiltering,
    IsolatedPort,
    NotForwarding(Family),
    PodRoutedElsewhere,
    PodRouteHasEncap,
    /// A tc program or filter that is not weir's. Only the datapath can tell.
    OtherProgram,
}

impl fmt::Display for Blocker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SwitchedOff => f.write_str("--short-cut is off"),
            Self::PolicyOff => f.write_str("--policy is off, so another engine may need the stack"),
            Self::Unreadable(reason) | Self::Netfilter(reason) => f.write_str(reason),
            Self::Ipsec => f.write_str("the node has IPsec policies"),
            Self::RoutingRule { priority, reads_mark: true } => {
                write!(f, "routing rule {priority} depends on a packet's mark")
            }
            Self::RoutingRule { priority, reads_mark: false } => {
                write!(f, "routing rule {priority} is not one of the kernel's default rules")
            }
            Self::NotAPod => f.write_str("the veth leads to no pod"),
            Self::UntestedKind(kind) => write!(f, "it is not tested on {kind} devices"),
            Self::TunnelMetadata => f.write_str("the tunnel is in external or gbp mode"),
            Self::Qdisc => f.write_str("the veth has a qdisc"),
            Self::BridgeQdisc => f.write_str("the bridge has a qdisc"),
            Self::VlanFiltering => f.write_str("the bridge filters VLANs"),
            Self::IsolatedPort => f.write_str("the bridge port is isolated"),
            Self::NotForwarding(family) => write!(f, "{family} forwarding is off"),
            Self::PodRoutedElsewhere => {
                f.write_str("the node does not route the pod's address to its veth")
            }
            Self::PodRouteHasEncap => f.write_str("the route to the pod encapsulates"),
            Self::OtherProgram => f.write_str("the device has another's tc program or filter"),
        }
    }
}

/// The blockers of each of `devices`, whose veths have the addresses that are rightly their pods'.
pub(crate) fn blockers(
    options: ShortCutOptions,
    facts: &NodeFacts,
    devices: &[Device],
    pod_ranges: &[IpNet],
) -> Vec<Vec<Blocker>> {
    if options.mode == ShortCut::Off {
        return vec![vec![Blocker::SwitchedOff]; devices.len()];
    }
    let heeds_netfilter = options.mode == ShortCut::On;
    let pods = Vec::from_iter(devices.iter().flat_map(Device::pod_addresses).copied());

    let mut everywhere = of_routing(facts);
    let mut obstacles = Vec::new();
    if heeds_netfilter {
        everywhere.extend(options.policy_is_off.then_some(Blocker::PolicyOff));
        obstacles = facts.netfilter.obstacles(&traffic(facts, &pods, pod_ranges));
        if obstacles.is_empty() && facts.netfilter_is_stale {
            let reason = "netfilter's rules have changed, and are not read yet";
            everywhere.push(Blocker::Unreadable(reason.into()));
        }
    }

    let of_device = |device: &Device| {
        let link = facts.links.get(&device.index);
        let master = link.and_then(|link| facts.links.get(&link.master?));
        let is_bound = |obstacle: &&Obstacle| {
            let mut names = [link, master].into_iter().flatten().map(|link| &link.name);
            obstacle.devices.is_empty() || names.any(|name| obstacle.devices.contains(name))
        };
        let mut found = everywhere.clone();
        found.extend(obstacles.iter().find(is_bound).map(|it| Blocker::Netfilter(it.to_string())));
        if heeds_netfilter && matches!(device.role, Role::Pod { is_pod: false, .. }) {
            found.push(Blocker::NotAPod);
        }
        let bridge = master.filter(|_| device.bridge.is_some());
        match (&device.role, link) {
            (Role::Pod { addresses, .. }, Some(link)) => {
                found.extend(of_link(link, bridge, addresses));
                found.extend(of_veth(facts, device.index, link, bridge, addresses));
            }
            // An uplink's qdisc is not skipped.
            (Role::Uplink, Some(link)) => found.extend(of_link(link, bridge, &pods)),
            (Role::Loopback | Role::Bridge, _) | (_, None) => {}
        }
        found
    };
    devices.iter().map(of_device).collect()
}

fn traffic(facts: &NodeFacts, pods: &[IpAddr], pod_ranges: &[IpNet]) -> Traffic {
    let local_pods = union(pods.iter().copied().map(IpNet::from));
    Traffic {
        pod_ranges: union(pod_ranges.iter().chain(&local_pods).copied()),
        local_pods,
        local_addresses: facts.addresses.iter().copied().collect(),
    }
}

/// Any rule blocks, even one that a route look-up would honour: delivery to a pod makes none.
fn of_routing(facts: &NodeFacts) -> Vec<Blocker> {
    let routing = &facts.routing;
    let rule = routing.rules.iter().min_by_key(|rule| (!rule.reads_mark, rule.priority));
    let found = [
        routing.error.clone().map(Blocker::Unreadable),
        routing.ipsec.has_policies.then_some(Blocker::Ipsec),
        rule.map(|it| Blocker::RoutingRule { priority: it.priority, reads_mark: it.reads_mark }),
    ];
    found.into_iter().flatten().collect()
}

/// `pods` are the addresses whose packets cross the link.
fn of_link(link: &Link, bridge: Option<&Link>, pods: &[IpAddr]) -> impl Iterator<Item = Blocker> {
    let is_used = |family: &&Family| pods.iter().any(|&pod| family.holds(pod));
    let is_tested = TESTED_KINDS.contains(&link.kind.as_str());
    let not_forwarding = bridge.unwrap_or(link).not_forwarding.iter().find(is_used);
    let found = [
        (!is_tested).then(|| Blocker::UntestedKind(link.kind.clone())),
        link.uses_metadata.then_some(Blocker::TunnelMetadata),
        bridge.is_some_and(|bridge| bridge.filters_vlans).then_some(Blocker::VlanFiltering),
        link.is_isolated.then_some(Blocker::IsolatedPort),
        not_forwarding.copied().map(Blocker::NotForwarding),
    ];
    found.into_iter().flatten()
}

fn of_veth(
    facts: &NodeFacts,
    index: u32,
    link: &Link,
    bridge: Option<&Link>,
    addresses: &[IpAddr],
) -> impl Iterator<Item = Blocker> {
    let routed_by = bridge.and(link.master).unwrap_or(index);
    let is_direct = |route: &&Route| {
        route.kind == RouteKind::Unicast
            && route.link == routed_by
            && !route.has_gateway
            && !route.is_conditional
    };
    let of_route = |&address: &IpAddr| {
        let hops = Vec::from_iter(facts.routing.routes.lookup(address));
        if hops.is_empty() || !hops.iter().all(is_direct) {
            return Some(Blocker::PodRoutedElsewhere);
        }
        hops.iter().any(|route| route.has_encap).then_some(Blocker::PodRouteHasEncap)
    };
    let found = [
        link.has_qdisc.then_some(Blocker::Qdisc),
        bridge.is_some_and(|bridge| bridge.has_qdisc).then_some(Blocker::BridgeQdisc),
        addresses.iter().find_map(of_route),
    ];
    found.into_iter().flatten()
}

#[cfg(test)]
mod tests;
