//! To Cilium no CIDR holds a pod or a node, in its own kinds or in a NetworkPolicy.

use std::net::IpAddr;

use ipnet::IpNet;
use weir_model::{Action, Located, Peer, PodSelector, Policy, PolicyKind, Rule};

use super::kinds::{CILIUM, first};
use crate::Addresses;
use crate::check::report::{Culprit, Report, Severity};
use crate::check::rules::Check;
use crate::check::scene::{Scene, rules_of};

/// The addresses that the input gives, and none that is made up.
struct Known {
    pods: Addresses,
    nodes: Addresses,
    services: Addresses,
}

pub(super) fn check(scene: &Scene, report: &mut Report) {
    let cluster = scene.cluster;
    if first(cluster, CILIUM).is_none() {
        return;
    }
    let given = |ips: Vec<IpAddr>| -> Addresses {
        ips.into_iter().filter(|&ip| !cluster.is_made_up(ip)).map(IpNet::from).collect()
    };
    let pods = cluster.pods().filter(|it| it.is_selectable()).flat_map(|it| it.ips.iter().copied());
    let known = Known {
        pods: given(pods.collect()).or(&scene.settings.pod_ranges(cluster).into_iter().collect()),
        nodes: given(cluster.nodes().flat_map(|it| it.addresses()).collect()),
        services: given(cluster.services().flat_map(|it| it.cluster_ips.iter().copied()).collect()),
    };
    for policy in cluster.policies() {
        for (_, rule) in rules_of(policy) {
            for peer in rule.peers.iter().flatten() {
                if CILIUM.contains(&policy.kind) {
                    misses(&known, policy, rule, peer, report);
                } else if policy.kind == PolicyKind::Network {
                    wider(scene, &known, policy, rule, peer, report);
                }
            }
        }
    }
}

fn misses(known: &Known, policy: &Policy, rule: &Rule, peer: &Located<Peer>, report: &mut Report) {
    let Peer::All(all) = &peer.value else { return };
    let [Peer::Addresses(set), Peer::Outside, ..] = &all[..] else { return };
    let sorts = [
        (&known.pods, "pods", "select the pods by their labels"),
        (&known.nodes, "nodes", "name the entities `host`, `remote-node` or `kube-apiserver`"),
        (&known.services, "Services", "name the Service's pods, or use `toServices`"),
    ];
    let cidrs = set.cidrs();
    let find = |is_hit: &dyn Fn(&Addresses, &IpNet) -> bool| {
        sorts.iter().find_map(|sort| Some((cidrs.iter().find(|it| is_hit(sort.0, it))?, sort)))
    };
    let inside = find(&|theirs, cidr| theirs.covers(&Addresses::from_iter([*cidr])));
    // A block for most of the internet is meant for the outside, whatever else it holds.
    let is_narrow = cidrs.iter().all(|it| it.prefix_len() >= 7);
    let around = find(&|theirs, cidr| is_narrow && theirs.meets(&Addresses::from_iter([*cidr])));
    let Some((cidr, (_, sort, help))) = inside.or(around) else { return };
    let verb = if rule.action == Action::Allow { "allows" } else { "denies" };
    let message = format!(
        "{cidr} holds addresses of {sort}, but Cilium's CIDR rules match only what is outside the cluster, so this {verb} none of them"
    );
    let severity = Severity::warning_if(inside.is_some());
    report
        .add(Check::CidrMissesCluster, severity, Culprit::Policy(policy), &peer.location, message)
        .help(*help);
}

fn wider(
    scene: &Scene,
    known: &Known,
    policy: &Policy,
    rule: &Rule,
    peer: &Located<Peer>,
    report: &mut Report,
) {
    let Some((cidr, _)) = peer.value.as_cidr() else { return };
    let held = Addresses::of_peer(&peer.value, scene.cluster);
    let has_all_pods = || {
        rule.peers.iter().flatten().any(|it| it.value.as_pods() == Some(&PodSelector::default()))
    };
    let (has_pods, has_nodes) =
        (held.meets(&known.pods) && !has_all_pods(), held.meets(&known.nodes));
    // Without addresses to go by, a block that holds the usual range of pods is worth a note.
    let usual = || Addresses::from_iter("10.0.0.0/8".parse());
    let whom = match (has_pods, has_nodes) {
        (true, true) => "pods and nodes",
        (true, false) => "pods",
        (false, true) => "nodes",
        (false, false) if known.pods.is_empty() && held.covers(&usual()) && !has_all_pods() => {
            "any pods and nodes"
        }
        (false, false) => return,
    };
    let message = format!(
        "in Weir this allows {whom} in {cidr}, whereas in Cilium an `ipBlock` matches none"
    );
    (report.add(
        Check::WiderIpBlock,
        Severity::warning_if(has_pods),
        Culprit::Policy(policy),
        &peer.location,
        message,
    ))
    .help("if only the outside is meant, add the ranges of pods and nodes to `except`");
}
