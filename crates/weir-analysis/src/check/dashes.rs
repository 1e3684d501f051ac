//! Stray dashes, each of which turns an AND into an OR. Both shapes are also written on purpose, so
//! the pods decide whether one is a warning.

use itertools::Itertools;
use weir_model::{
    Action, Direction, Located, Namespaces, Peer, PodSelector, Policy, PolicyKind, Rule,
};

use super::dns::is_for_dns;
use super::matched::names;
use super::report::{Culprit, Report, Severity};
use super::resolvers::is_dns_label;
use super::rules::Check;
use super::scene::{MANY, Scene, pods_of, rules_of};
use crate::{Ports, words};

pub(super) fn check(scene: &Scene, report: &mut Report) {
    let kinds = [PolicyKind::Network, PolicyKind::Cilium, PolicyKind::CiliumClusterwide];
    for policy in scene.cluster.policies().filter(|policy| kinds.contains(&policy.kind)) {
        for (_, rule) in rules_of(policy).filter(|_| policy.kind == PolicyKind::Network) {
            for pair in rule.peers.as_deref().unwrap_or_default().windows(2) {
                split_peer(scene, policy, pair, report);
            }
        }
        for direction in Direction::ALL {
            let only_allows = |pair: &[&Rule; 2]| pair.iter().all(|it| it.action == Action::Allow);
            let pairs = policy.rules[direction].iter().tuple_windows::<(_, _)>().map(Into::into);
            for pair in pairs.filter(only_allows) {
                split_rule(scene, policy, direction, pair, report);
            }
        }
    }
}

fn split_peer(scene: &Scene, policy: &Policy, pair: &[Located<Peer>], report: &mut Report) {
    let (Some(first), Some(second)) = (pods_of(&pair[0]), pods_of(&pair[1])) else { return };
    let is_namespaces =
        |it: &PodSelector| matches!(it.namespaces, Namespaces::Matching(_)) && it.pods.is_empty();
    let is_pods =
        |it: &PodSelector| matches!(it.namespaces, Namespaces::Named(_)) && !it.pods.is_empty();
    let (namespaces, pods, side) = match (first, second) {
        _ if is_namespaces(first) && is_pods(second) => (first, second, "above"),
        _ if is_pods(first) && is_namespaces(second) => (second, first, "below"),
        _ => return,
    };
    if !scene.matched(pods).is_empty() {
        return;
    }
    let joined = PodSelector { namespaces: namespaces.namespaces.clone(), pods: pods.pods.clone() };
    let there = scene.matched(&joined);
    let is_dns = scene.stand_ins.resolvers.iter().filter_map(|it| it.stand_in()).any(|pod| {
        scene.cluster.selects(&joined, pod) && joined.pods.exact_labels().any(is_dns_label)
    });
    let (here, away) = (&policy.key.namespace, words::namespaces(&joined.namespaces));
    let message = if !there.is_empty() || is_dns {
        let who = if there.is_empty() {
            "cluster DNS".into()
        } else {
            names(there.with_hosts().take(MANY))
        };
        format!(
            "this `podSelector` matches no pod in {here}, but matches {who} in the namespace named just {side} it"
        )
    } else if scene.census.homes(&joined.namespaces).is_empty() {
        format!(
            "this `podSelector` matches no pod in {here}, and may be meant for the namespace named just {side} it"
        )
    } else {
        return;
    };
    let (at_pods, at_namespaces) =
        if side == "above" { (&pair[1], &pair[0]) } else { (&pair[0], &pair[1]) };
    let dashed = if side == "above" { "podSelector" } else { "namespaceSelector" };
    let severity = Severity::warning_if(!there.is_empty() || is_dns);
    (report.add(Check::SplitPeer, severity, Culprit::Policy(policy), &at_pods.location, message))
        .help(format!(
            "drop the dash before `{dashed}`, to allow only {}",
            words::selector(&joined)
        ))
        .related(&at_namespaces.location, format!("on its own, this allows every pod in {away}"));
}

fn split_rule(
    scene: &Scene,
    policy: &Policy,
    direction: Direction,
    pair: [&Rule; 2],
    report: &mut Report,
) {
    let shape = |rule: &Rule| (rule.ports.is_some(), rule.peers.is_some());
    let (of_ports, of_peers, order) = match (shape(pair[0]), shape(pair[1])) {
        ((true, false), (false, true)) => (pair[0], pair[1], "precedes"),
        ((false, true), (true, false)) => (pair[1], pair[0], "follows"),
        _ => return,
    };
    let targets = scene.targets(policy, direction, of_peers).unwrap_or_default();
    let peers = || of_peers.peers.iter().flatten();
    let is_own_or_dns = |peer: &Located<Peer>| {
        pods_of(peer).is_some_and(|it| {
            let is_own = *it == policy.subject && !it.pods.is_empty();
            is_own || it.pods.exact_labels().any(is_dns_label)
        })
    };
    // "Any port among the replicas" and "any port to DNS" are whole rules, as is "DNS anywhere".
    if of_ports.ports.as_ref().is_some_and(Vec::is_empty)
        || is_for_dns(of_ports)
        || peers().all(is_own_or_dns)
    {
        return;
    }
    let declared = Vec::from_iter(targets.iter().flat_map(|it| it.declared.iter().cloned()));
    let ports = Ports::of_rule(of_ports, &declared);
    let served = Ports::from_iter(targets.iter().map(|it| it.serves.clone()));
    // Authors often list a Service's port beside its target port.
    let fronts = targets.iter().flat_map(|it| it.fronts.keys()).map(|it| Ports::one(it.0, it.1));
    let beyond = ports.minus(&served).minus(&fronts.collect());
    let is_specific = peers().filter(|it| !is_own_or_dns(it)).any(|peer| match pods_of(peer) {
        Some(PodSelector { namespaces: Namespaces::Matching(labels), .. })
            if !labels.is_empty() =>
        {
            true
        }
        selector => selector.is_none_or(|it| !it.pods.is_empty()),
    });
    let serves_all = beyond.is_empty() && ports.meets(&served);
    // "This port for all, and all for these" is a common pair.
    let sure = serves_all
        && is_specific
        && (direction == Direction::Egress || served.minus(&ports).is_empty());
    if !beyond.is_empty() && !served.is_empty() {
        return;
    }
    let list = if direction == Direction::Egress { "to" } else { "from" };
    let evidence = match (serves_all, direction) {
        (false, _) => "",
        (true, Direction::Egress) => ", whose pods serve every one of those ports",
        (true, Direction::Ingress) => ", and the policy's pods serve every one of those ports",
    };
    let message = format!("a rule of ports alone {order} a rule of peers alone{evidence}");
    let (first_allows, dashed) = if order == "precedes" {
        (format!("on its own, this allows these ports {list} anyone"), list)
    } else {
        ("on its own, this allows these peers every port".into(), "ports")
    };
    let dashed = match (policy.kind == PolicyKind::Network, dashed) {
        (true, _) => format!("`{dashed}`"),
        (false, "ports") => "`toPorts`".into(),
        (false, _) => "the peers".into(),
    };
    (report.add(
        Check::SplitRule,
        Severity::warning_if(sure),
        Culprit::Policy(policy),
        &pair[1].location,
        message,
    ))
    .help(format!(
        "drop the dash before {dashed}, to allow only those ports {list} only those peers"
    ))
    .related(&pair[0].location, first_allows);
}
