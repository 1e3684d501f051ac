//! Address blocks that hold other addresses than they seem to.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use itertools::Itertools;
use weir_model::{Action, Direction, Located, Namespaces, Peer, Policy, Rule};

use super::dns::is_for_dns;
use super::report::{Culprit, Report, Severity};
use super::rules::Check;
use super::scene::{Scene, pods_of, rules_of};
use crate::{Addresses, workload_of};

const fn v4(a: u8, b: u8, c: u8, d: u8, length: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(a, b, c, d)), length)
}

const fn v6(first: u16, length: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(first, 0, 0, 0, 0, 0, 0, 0)), length)
}

/// The ranges that are no part of the internet, each with the part of it that is in use.
const PRIVATE: [(IpNet, IpNet); 4] = [
    (v4(10, 0, 0, 0, 8), v4(10, 0, 0, 0, 8)),
    (v4(172, 16, 0, 0, 12), v4(172, 16, 0, 0, 12)),
    (v4(192, 168, 0, 0, 16), v4(192, 168, 0, 0, 16)),
    (v6(0xfc00, 7), v6(0xfd00, 8)),
];
/// In IPv4 it is the clouds' metadata service that matters.
const LINK_LOCAL: (IpNet, IpNet) = (v4(169, 254, 0, 0, 16), v4(169, 254, 169, 254, 32));

pub(super) fn check(scene: &Scene, report: &mut Report) {
    let ranges = HashSet::from_iter(scene.settings.pod_ranges(scene.cluster));
    let node_ranges = scene.cluster.nodes().flat_map(|node| &node.pod_cidrs);
    let of_nodes =
        scene.cluster.nodes().flat_map(|it| it.lasting_addresses()).map(IpNet::from).collect();
    let ranges =
        PodRanges { of_nodes, whole: node_ranges.chain(&ranges).copied().collect(), ranges };
    for policy in scene.cluster.policies() {
        for (direction, rule) in rules_of(policy) {
            let is_for_all_pods = |peer: &Located<Peer>| {
                pods_of(peer)
                    .is_some_and(|it| it.pods.is_empty() && it.namespaces == Namespaces::default())
            };
            let means_everyone =
                rule.peers.iter().flatten().any(is_for_all_pods) || is_for_dns(rule);
            for peer in rule.peers.iter().flatten() {
                inside_pod_range(scene, &ranges, policy, peer, report);
                if !means_everyone {
                    internet(scene, policy, (direction, rule), peer, report);
                }
            }
        }
    }
}

struct PodRanges {
    ranges: HashSet<IpNet>,
    /// Those, and each node's part of them.
    whole: HashSet<IpNet>,
    /// Single addresses, which no pod gets.
    of_nodes: HashSet<IpNet>,
}

fn inside_pod_range(
    scene: &Scene,
    known: &PodRanges,
    policy: &Policy,
    peer: &Located<Peer>,
    report: &mut Report,
) {
    let Some((cidr, _)) = peer.value.as_cidr().filter(|it| !known.of_nodes.contains(&it.0)) else {
        return;
    };
    let around = || std::iter::successors(Some(cidr), IpNet::supernet);
    let is_single = cidr.prefix_len() == cidr.max_prefix_len();
    let pod = scene
        .cluster
        .pod_at(cidr.addr())
        .filter(|_| is_single && !scene.cluster.is_made_up(cidr.addr()));
    let range = around().find(|it| known.ranges.contains(it));
    let message = match (pod, range) {
        (Some(pod), _) => {
            format!("{cidr} is the address that a pod of {} has for now", workload_of(pod))
        }
        (None, Some(range)) if range != cidr => format!("{cidr} is inside the pod range {range}"),
        // A whole range is a fair way to say "the pods".
        (None, _) => return,
    };
    // A node calls its pods from one of the first addresses of a pod range.
    let is_gateway = |range: IpNet| {
        weir_model::address_bits(cidr.addr()) - weir_model::address_bits(range.network()) <= 1
    };
    let may_be_meant = pod.is_none()
        && (known.whole.contains(&cidr)
            || is_single && around().any(|it| known.whole.contains(&it) && is_gateway(it)));
    let message =
        format!("{message}, and the next pod to get such an address will match, whatever it is");
    (report.add(
        Check::PodRangeBlock,
        Severity::warning_if(!may_be_meant),
        Culprit::Policy(policy),
        &peer.location,
        message,
    ))
    .help("select the pods by their labels, with `namespaceSelector` and `podSelector`");
}

fn internet(
    scene: &Scene,
    policy: &Policy,
    (direction, rule): (Direction, &Rule),
    peer: &Located<Peer>,
    report: &mut Report,
) {
    let Some((cidr, _)) = peer.value.as_cidr() else { return };
    if cidr.prefix_len() > 0 || rule.action != Action::Allow {
        return;
    }
    let held = Addresses::of_peer(&peer.value, scene.cluster);
    let is_held = |it: &(IpNet, IpNet)| held.meets(&Addresses::from_iter([it.1]));
    let private = Vec::from_iter(PRIVATE.into_iter().filter(is_held).map(|it| it.0));
    let link_local =
        (direction == Direction::Egress && is_held(&LINK_LOCAL)).then_some(LINK_LOCAL.0);
    let what = match (private.is_empty(), link_local) {
        (true, None) => return,
        (true, Some(_)) => "link-local addresses, such as the cloud's metadata service",
        (false, None) => "private addresses, where pods and nodes are",
        (false, Some(_)) => {
            "private and link-local addresses: pods, nodes and the cloud's metadata service"
        }
    };
    let message = format!("{cidr} is more than the internet, as it holds {what}");
    let missing = private.into_iter().chain(link_local).join(", ");
    (report.add(
        Check::WideInternet,
        Severity::Note,
        Culprit::Policy(policy),
        &peer.location,
        message,
    ))
    .help(format!("if only the internet is meant, add to `except`: {missing}"));
}
