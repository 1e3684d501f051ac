//! The model and the bridge give the same answer.

use std::collections::BTreeSet;

use weir_model::trace::{Backend, Flow, Origin, Trace, trace};
use weir_model::{Protocol, Reason, Settings};
use weir_testkit::random::policy::REDIRECTED_IP;
use weir_testkit::random::{Random, node::ip, seeds};

use super::node::{Fate, Node, flow, on_node};

/// If `has_policies`, most go straight to a pod or a stranger.
fn random_flow(node: &Node, random: &mut Random, has_policies: bool) -> Flow {
    let family = random.family();
    if has_policies && random.one_in(6) {
        let (source, target) = (random.source(family), (random.source(family), 0).into());
        let portless = Some(random.portless(family));
        return Flow { portless, ..flow(node, source, target, Protocol::Tcp) };
    }
    let (address, port, protocol) = match has_policies && !random.one_in(5) {
        true => (
            random.source(family),
            random.pick(&[1, 79, 80, 8078, 8079, 8080, 8081, 8082, 65_535]),
            random.pick(&[
                Protocol::Tcp,
                Protocol::Tcp,
                Protocol::Udp,
                Protocol::Udp,
                Protocol::Sctp,
            ]),
        ),
        false => random.target(&node.cluster, family),
    };
    flow(node, random.source(family), (address, port).into(), protocol)
}

/// All that one connection may come to on this node. Another node checks its own pods' flows.
fn expected(node: &Node, settings: &Settings, flow: &Flow, trace: &Trace) -> BTreeSet<Fate> {
    if let Some(reason) = trace.reason.filter(|_| trace.backends.is_empty()) {
        return [Fate::Refused(trace.verdict, reason.word())].into();
    }
    let is_routed_pod = flow.origin == Origin::Outside
        && settings.pod_ranges(&node.cluster).iter().any(|range| range.contains(&flow.source));
    let is_translated = trace.steps.iter().any(|step| step.topic == "snat");
    let fate = |backend: &Backend| {
        let (at, on_port) = (backend.address, node.port_of(backend.address.ip()).is_some());
        match (backend.reason, &flow.origin) {
            (Some(reason @ Reason::EgressPolicy), Origin::Pod(_)) => {
                Fate::Refused(backend.verdict, reason.word())
            }
            (Some(reason @ Reason::IngressPolicy), _) if on_port => {
                Fate::Refused(backend.verdict, reason.word())
            }
            _ => {
                // The one difference: the answer would otherwise go straight to the other node's pod.
                let bounces = is_routed_pod && is_translated && !on_port && !node.holds(at.ip());
                Fate::Lands { at, snat: backend.snat || bounces, on_port }
            }
        }
    };
    trace.backends.iter().map(fate).collect()
}

/// Gives what the flow came to.
fn check(node: &Node, settings: &Settings, flow: &Flow, context: &str) -> BTreeSet<Fate> {
    let trace = trace(&node.cluster, settings, flow);
    let possible = expected(node, settings, flow, &trace);
    let sticky = trace.steps.iter().any(|step| step.topic == "affinity");
    let mut seen = BTreeSet::new();
    // Buckets take their slots in turn. One more than there should be would show in the last try.
    for hash in 1..=256 {
        let (fate, ovs_trace) = node.trace(flow, hash);
        // SCTP is refused more often than the model says, and never let through more often.
        let is_lacking = flow.protocol == Protocol::Sctp && matches!(fate, Fate::Refused(..));
        assert!(
            is_lacking || possible.contains(&fate),
            "{context}: {flow:?}: {fate:?}\n{trace:#?}\n{ovs_trace}"
        );
        seen.insert(fate);
        let has_more = ovs_trace.contains("group:") && usize::from(hash) <= trace.backends.len();
        if sticky || is_lacking || (seen == possible && !has_more) {
            return seen;
        }
    }
    panic!("{context}: {flow:?}: only {seen:?}\n{trace:#?}");
}

/// Gives the reasons for refusal that came up.
fn compare(
    has_policies: bool,
    has_vendors: bool,
    clusters: u64,
    flows: usize,
) -> BTreeSet<&'static str> {
    let (mut reasons, mut redirected) = (BTreeSet::new(), 0);
    on_node(|node| {
        for seed in seeds(clusters) {
            let mut random = Random::new(seed);
            let settings = random.settings();
            let cluster = random.cluster(has_policies);
            node.restart(
                if has_vendors { random.with_vendors(cluster) } else { cluster },
                &settings,
            );
            for round in 0..4 {
                for _ in 0..flows {
                    let flow = random_flow(node, &mut random, has_policies);
                    let target = flow.target.ip();
                    // Such a packet never leaves its sender.
                    if flow.source == target && flow.origin != Origin::Node {
                        continue;
                    }
                    let to_redirect = target == ip(weir_model::Family::of(target), REDIRECTED_IP);
                    for fate in
                        check(node, &settings, &flow, &format!("seed {seed}, round {round}"))
                    {
                        match fate {
                            Fate::Refused(_, why) if flow.protocol != Protocol::Sctp => {
                                reasons.insert(why);
                            }
                            Fate::Lands { at, .. } if to_redirect && at != flow.target => {
                                redirected += 1
                            }
                            _ => {}
                        }
                    }
                }
                let edits = random.some(6, |random| match has_vendors {
                    true => random.mixed_edit(&node.cluster),
                    false => random.edit(has_policies),
                });
                node.update(edits);
            }
        }
    });
    // The vendors' policies leave few pods open.
    assert!(has_vendors || redirected > 0, "no flow was redirected");
    reasons
}

#[test]
fn on_random_services_and_redirects_and_after_random_edits() {
    let reasons = compare(false, false, 8, 60);
    assert_eq!(reasons.len(), 5, "the clusters are too tame: {reasons:?}");
}

#[test]
fn on_random_policies_of_all_tiers_and_after_random_edits() {
    let reasons = compare(true, false, 14, 120);
    assert!(
        reasons.is_superset(&["egress-policy", "ingress-policy"].into()),
        "too tame: {reasons:?}"
    );
}

#[test]
fn on_both_vendors_policies_mixed_with_those_and_after_random_edits() {
    let reasons = compare(true, true, 14, 120);
    assert!(
        reasons.is_superset(&["egress-policy", "ingress-policy"].into()),
        "too tame: {reasons:?}"
    );
}
