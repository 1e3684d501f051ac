//! The model's trace and the kernel give the same verdict.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use weir_model::trace::{self, Flow, Origin, Trace, trace};
use weir_model::{Cluster, Family, Protocol, Reason, Settings, Verdict};
use weir_plan::ShortCut;

use super::node::{Fate, NAME, Node, Side, ip, sealed};
use super::packet::{Ends, message};
use super::random::Random;
use super::random_policy::REDIRECTED_IP;
use super::seeds;

/// With a dozen backends, the chance of missing one in so many picks is below 1 in 10^14.
const PICKS: usize = 400;

struct Trial {
    node: Node,
    settings: Settings,
    next_port: u16,
    /// How often each verdict came up.
    met: BTreeMap<(Verdict, Option<Reason>), usize>,
    redirected: usize,
}

impl Trial {
    /// If `with_policy`, most go straight to a pod or a stranger.
    fn random_flow(&self, random: &mut Random, with_policy: bool) -> (Side, Flow) {
        let family = random.family();
        let (address, port, protocol) = match with_policy && !random.one_in(5) {
            true => (
                random.source(family),
                random.pick(&[1, 79, 8078, 8079, 8080, 8081, 8082, 65_535]),
                random.pick(&Protocol::ALL),
            ),
            false => random.target(&self.node.cluster, family),
        };
        let mut source = random.source(family);
        let side = self.node.side_of(source);
        let origin = match side {
            Side::Veth(_) => Origin::Pod(self.node.cluster.pod_at(source).unwrap().key.clone()),
            Side::Network => Origin::Outside,
            Side::Node => Origin::Node,
        };
        if side == Side::Node && self.node.side_of(address) == Side::Node {
            source = address;
        }
        (
            side,
            Flow {
                portless: None,
                origin,
                host_pod: None,
                node: NAME.into(),
                source,
                target: (address, port).into(),
                protocol,
            },
        )
    }

    fn check(&mut self, side: Side, flow: &Flow, context: &str) {
        // Such packets never reach this node's hooks.
        if flow.source == flow.target.ip() && side != Side::Node {
            return;
        }
        let trace = trace(&self.node.cluster, &self.settings, flow);
        *self.met.entry((trace.verdict, trace.reason)).or_default() += 1;
        let described = || format!("{context}: {flow:?}\n{trace:#?}");

        let possible = expected(&self.node, side, &trace);
        let mut unseen = possible.clone();
        let sticky = trace.steps.iter().any(|step| step.topic == "affinity");
        for _ in 0..if sticky { 1 } else { PICKS } {
            self.next_port = self.next_port.checked_add(1).unwrap_or_else(|| {
                self.node.forget_flows();
                32_768
            });
            let ends = Ends {
                from: (flow.source, self.next_port).into(),
                to: flow.target,
                protocol: flow.protocol,
            };
            let got = match self.node.connect(side, ends) {
                Fate::Refused(verdict, reason) => Err((verdict, reason)),
                Fate::Delivered(seen) => {
                    let snat = trace
                        .backends
                        .iter()
                        .any(|backend| backend.address == seen.to && backend.snat);
                    let by_node = self.node.side_of(seen.from.ip()) == Side::Node;
                    assert!(
                        if snat { by_node } else { seen.from.ip() == flow.source },
                        "seen as {seen:?} in {}",
                        described()
                    );
                    self.redirected += usize::from(
                        seen.to != flow.target
                            && flow.target.ip() == ip(Family::of(flow.source), REDIRECTED_IP),
                    );
                    Ok(seen.to)
                }
            };
            assert!(possible.contains(&got), "{got:?} in {}", described());
            unseen.remove(&got);
            if unseen.is_empty() {
                break;
            }
        }
        assert!(sticky || unseen.is_empty(), "never {unseen:?} in {}", described());
    }

    /// ICMP messages find the entries of those before them, which must not let them through.
    fn check_portless(&mut self, random: &mut Random, context: &str) {
        self.node.forget_flows();
        for _ in 0..60 {
            let (side, flow) = self.random_flow(random, true);
            let (from, family) = (flow.source, Family::of(flow.source));
            let (to, portless) = (random.source(family), random.portless(family));
            if from == to {
                continue;
            }
            let flow = Flow { target: (to, 0).into(), portless: Some(portless), ..flow };
            let trace = trace(&self.node.cluster, &self.settings, &flow);
            let got = self.node.pass(from, to, &message(from, to, portless, &[]));
            let got = got.map(|()| flow.target).map_err(|reason| (Verdict::Drop, reason));
            assert_eq!(
                expected(&self.node, side, &trace),
                [got].into(),
                "{context}: {flow:?}\n{trace:#?}"
            );
            if portless.family().is_none() {
                self.node.forget_flows();
            }
        }
    }
}

/// The policies that the random clusters have.
#[derive(Clone, Copy, PartialEq)]
enum Policies {
    None,
    OfKubernetes,
    OfVendorsToo,
}

type Destination = Result<SocketAddr, (Verdict, Option<Reason>)>;

/// All that one connection may come to on this node. Another node enforces its own pods' policy.
fn expected(node: &Node, side: Side, trace: &Trace) -> BTreeSet<Destination> {
    if trace.backends.is_empty() {
        return [Err((trace.verdict, trace.reason))].into();
    }
    let destination =
        |backend: &trace::Backend| match (backend.reason, side, node.side_of(backend.address.ip()))
        {
            (Some(Reason::EgressPolicy), Side::Veth(_), _)
            | (Some(Reason::IngressPolicy), _, Side::Veth(_)) => {
                Err((backend.verdict, backend.reason))
            }
            _ => Ok(backend.address),
        };
    trace.backends.iter().map(destination).collect()
}

/// Gives the number of flows that were compared, and the reasons for refusal that came up.
fn compare(short_cut: bool, policies: Policies, clusters: u64) -> (usize, BTreeSet<Reason>) {
    let (with_policy, with_vendors) =
        (policies != Policies::None, policies == Policies::OfVendorsToo);
    let mut met = BTreeMap::new();
    sealed(|options| {
        let mut node = Node::start(options, Cluster::default(), Settings::default());
        node.short_cut.mode = if short_cut { ShortCut::On } else { ShortCut::Off };
        let mut trial = Trial {
            node,
            settings: Settings::default(),
            next_port: 32_768,
            met: BTreeMap::new(),
            redirected: 0,
        };
        for seed in seeds(clusters).map(|seed| 2 * seed + u64::from(short_cut)) {
            let mut random = Random::new(seed);
            trial.settings = random.settings();
            let cluster = random.cluster(with_policy);
            let cluster = if with_vendors { random.with_vendors(cluster) } else { cluster };
            trial.node.restart(cluster, trial.settings.clone());
            for round in 0..5 {
                for _ in 0..if with_policy { 250 } else { 40 } {
                    let (side, flow) = trial.random_flow(&mut random, with_policy);
                    trial.check(side, &flow, &format!("seed {seed}, round {round}"));
                }
                if with_vendors {
                    trial.check_portless(&mut random, &format!("seed {seed}, round {round}"));
                }
                let edit = |random: &mut Random| match with_vendors {
                    true => random.mixed_edit(&trial.node.cluster),
                    false => random.edit(with_policy),
                };
                let edits = random.some(6, edit);
                trial.node.update(edits);
            }
        }
        assert!(with_vendors || trial.redirected > 0, "no flow was redirected");
        met = trial.met;
    });
    (met.values().sum(), met.keys().filter_map(|(_, reason)| *reason).collect())
}

#[test]
fn on_random_services_and_redirects_and_after_random_edits() {
    for short_cut in [true, false] {
        let (_, reasons) = compare(short_cut, Policies::None, 40);
        assert_eq!(reasons.len(), 5, "the clusters are too tame: {reasons:?}");
    }
}

#[test]
fn on_random_policies_of_all_tiers_and_after_random_edits() {
    let [(cut, reasons), (uncut, _)] =
        [true, false].map(|short_cut| compare(short_cut, Policies::OfKubernetes, 45));
    assert!(cut + uncut >= 100_000, "only {cut} and {uncut} flows were compared");
    assert!(
        reasons.is_superset(&[Reason::EgressPolicy, Reason::IngressPolicy].into()),
        "the clusters are too tame: {reasons:?}"
    );
}

#[test]
fn on_both_vendors_policies_mixed_with_those_and_after_random_edits() {
    for short_cut in [true, false] {
        let (_, reasons) = compare(short_cut, Policies::OfVendorsToo, 12);
        assert!(
            reasons.is_superset(&[Reason::EgressPolicy, Reason::IngressPolicy].into()),
            "the clusters are too tame: {reasons:?}"
        );
    }
}
