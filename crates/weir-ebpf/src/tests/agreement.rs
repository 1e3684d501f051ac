//! The judge and the kernel give the same answer.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use weir_model::judge::{Flow, Judgement, Origin, judge};
use weir_model::{Cluster, Reason, Settings, Verdict};

use super::node::{Fate, NAME, Node, Side, sealed};
use super::packet::Ends;
use super::random::Random;
use super::seeds;

/// With a dozen backends, the chance of missing one in so many picks is below 1 in 10^14.
const PICKS: usize = 400;

struct Trial {
    node: Node,
    settings: Settings,
    next_port: u16,
    /// How often each kind of answer came up.
    met: BTreeMap<(Verdict, Option<Reason>), usize>,
}

impl Trial {
    fn random_flow(&self, random: &mut Random) -> (Side, Flow) {
        let family = random.family();
        let (address, port, protocol) = random.target(&self.node.cluster, family);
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
        (side, Flow { origin, node: NAME.into(), source, target: (address, port).into(), protocol })
    }

    fn check(&mut self, side: Side, flow: &Flow, context: &str) {
        // Such packets never reach this node's hooks.
        if flow.source == flow.target.ip() && side != Side::Node {
            return;
        }
        let judgement = judge(&self.node.cluster, &self.settings, flow);
        *self.met.entry((judgement.verdict, judgement.reason)).or_default() += 1;
        let story = || format!("{context}: {flow:?}\n{judgement:#?}");

        let mut unseen = expected(&judgement);
        let sticky = judgement.steps.iter().any(|step| step.topic == "affinity");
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
                    let snat = judgement
                        .backends
                        .iter()
                        .any(|backend| backend.address == seen.to && backend.snat);
                    let by_node = self.node.side_of(seen.from.ip()) == Side::Node;
                    assert!(
                        if snat { by_node } else { seen.from.ip() == flow.source },
                        "seen as {seen:?} in {}",
                        story()
                    );
                    Ok(seen.to)
                }
            };
            assert!(expected(&judgement).contains(&got), "{got:?} in {}", story());
            unseen.remove(&got);
            if unseen.is_empty() {
                break;
            }
        }
        assert!(sticky || unseen.is_empty(), "never {unseen:?} in {}", story());
    }
}

/// All that one connection may come to.
fn expected(judgement: &Judgement) -> BTreeSet<Result<SocketAddr, (Verdict, Option<Reason>)>> {
    if judgement.backends.is_empty() {
        return [Err((judgement.verdict, judgement.reason))].into();
    }
    judgement.backends.iter().map(|backend| Ok(backend.address)).collect()
}

#[test]
fn on_random_clusters_and_after_random_edits() {
    for short_cut in [true, false] {
        sealed(|options| {
            let node = Node::start(
                crate::Options { short_cut, ..options },
                Cluster::default(),
                Settings::default(),
            );
            let mut trial = Trial {
                node,
                settings: Settings::default(),
                next_port: 32_768,
                met: BTreeMap::new(),
            };
            for seed in seeds(100).filter(|seed| seed.is_multiple_of(2) == short_cut) {
                let mut random = Random::new(seed);
                trial.settings = random.settings();
                trial.node.restart(random.cluster(), trial.settings.clone());
                for round in 0..4 {
                    for _ in 0..50 {
                        let (side, flow) = trial.random_flow(&mut random);
                        trial.check(side, &flow, &format!("seed {seed}, round {round}"));
                    }
                    trial.node.update(random.some(4, Random::edit));
                }
            }
            let reasons: BTreeSet<_> = trial.met.keys().filter_map(|(_, reason)| *reason).collect();
            assert_eq!(reasons.len(), 5, "the clusters are too tame: {:?}", trial.met);
        });
    }
}
