//! The same properties on Cilium's and Calico's manifests, mixed with Kubernetes' policies. These
//! clusters are larger, so flows are drawn and not listed.

use weir_analysis::diff::{End, diff};
use weir_analysis::reach::{Filter, reach};
use weir_model::*;
use weir_testkit::random::Random;

use crate::diff::{enforced, hold_to_witnesses, with_pods};
use crate::random::{Party, can_meet, holds, is_allowed, seeds};
use crate::reach::is_allowed_as_workloads;

/// `cluster` with nothing that translates a flow between pods and plain addresses.
fn untranslated(mut cluster: Cluster) -> Cluster {
    let plain = |service: &Service| Service {
        kind: ServiceType::ClusterIp,
        external_ips: Vec::new(),
        ingress: Vec::new(),
        ports: service
            .ports
            .iter()
            .map(|it| ServicePort { node_port: None, ..it.clone() })
            .collect(),
        // The slices are drawn apart from the selector. Those of an unserved Service are not read.
        other_proxy: !service.selector.is_empty(),
        ..service.clone()
    };
    cluster.extend(Vec::from_iter(cluster.services().map(plain).map(Object::from)));
    for kind in [Kind::LocalRedirectPolicy, Kind::CiliumLocalRedirectPolicy] {
        cluster.apply(Update::Replace(kind, Vec::new()), &mut Touched::default());
    }
    cluster
}

fn drawn(random: &mut Random) -> Cluster {
    let has_policies = random.0.bool();
    let cluster = random.cluster(has_policies);
    let mut cluster = random.with_vendors(cluster);
    // With all of them, little is allowed and few edits change anything.
    let ids = Vec::from_iter(cluster.policies().map(Policy::id));
    for id in ids.into_iter().filter(|_| random.0.bool()) {
        cluster.apply(Update::Delete(id.kind.into(), id.key), &mut Touched::default());
    }
    untranslated(cluster)
}

fn change(seed: u64) -> (Random, [Cluster; 2]) {
    let mut random = Random::new(seed);
    let old = drawn(&mut random);
    let mut new = old.clone();
    for _ in 0..3 {
        new.apply(random.vendor_edit(&new), &mut Touched::default());
    }
    (random, [old, untranslated(new)])
}

/// Every address of every pod and node, and the ends of some blocks.
fn parties(random: &mut Random, cluster: &Cluster) -> Vec<Party> {
    let party = |pod: Option<&Pod>, address| Party {
        pod: pod.map(|it| it.key.clone()),
        address,
        node: None,
    };
    let mut outside = Vec::from_iter(cluster.nodes().flat_map(Node::addresses));
    outside.extend((0..8).map(|_| random.source_range().broadcast()));
    let outside = outside.into_iter().filter(|&ip| cluster.pod_at(ip).is_none());
    let pods = cluster.pods().flat_map(|pod| pod.ips.iter().map(move |&ip| party(Some(pod), ip)));
    pods.chain(outside.map(|ip| party(None, ip))).collect()
}

fn flows<'p>(
    random: &mut Random,
    all: &'p [Party],
    count: usize,
) -> Vec<(&'p Party, &'p Party, Traffic)> {
    let all = Vec::from_iter(all);
    let flow = |_| {
        let port = random.pick(&[1, 79, 80, 81, 82, 8080, 65535]);
        let traffic = match random.one_in(4) {
            true => Traffic::Portless(Portless::from_bits(
                random.pick(&[0x1_0800, 0x1_0300, 0x1_0301, 0x2f_0000, 0x3a_8000]),
            )),
            false => Traffic::Port(random.pick(&Protocol::ALL), port),
        };
        (random.pick(&all), random.pick(&all), traffic)
    };
    (0..).map(flow).filter(|(from, to, _)| can_meet(from, to)).take(count).collect()
}

#[test]
fn reach_agrees_with_the_trace() {
    let mut verdicts = [0, 0];
    for seed in seeds(20) {
        let mut random = Random::new(seed);
        let cluster = drawn(&mut random);
        let (reach, all) = (reach(&cluster, &Filter::default()), parties(&mut random, &cluster));
        for (from, to, traffic) in flows(&mut random, &all, 150) {
            let listed = reach.links.iter().any(|link| {
                reach.ports[link.ports as usize].holds(traffic)
                    && holds(&reach.ends[link.from as usize], from)
                    && holds(&reach.ends[link.to as usize], to)
            });
            let allowed = is_allowed_as_workloads(&cluster, &all, from, to, traffic);
            assert_eq!(listed, allowed, "seed {seed}: {from:?} to {to:?} on {traffic}");
            verdicts[usize::from(allowed)] += 1;
        }
    }
    assert!(verdicts.iter().all(|&count| count > 300), "{verdicts:?}");
}

#[test]
fn diff_has_a_witness_for_each_edge_and_misses_no_change() {
    let (mut witnessed, mut unbuilt, mut changes) = (0, 0, [0, 0]);
    for seed in seeds(20) {
        let (mut random, [old, new]) = change(seed);
        let diff = diff(&old, &new, &Settings::default());
        let counts = hold_to_witnesses(seed, &diff, [&old, &new], 3);
        (witnessed, unbuilt) = (witnessed + counts[0], unbuilt + counts[1]);

        let all = parties(&mut random, &old);
        for (from, to, traffic) in flows(&mut random, &all, 60) {
            // These parties call from outside, but to `diff` this address is the node itself.
            let node = to.pod.as_ref().and_then(|it| old.node(old.pod(it)?.node.as_deref()?));
            if from.pod.is_none() && node.is_some_and(|it| it.holds(from.address)) {
                continue;
            }
            let listed = [&diff.opened, &diff.closed].map(|effects| {
                let mut blocks = enforced(effects).flat_map(|effect| &effect.existing);
                blocks
                    .any(|it| it.ports.holds(traffic) && holds(&it.from, from) && holds(&it.to, to))
            });
            let [before, after] =
                [&old, &new].map(|it| is_allowed_as_workloads(it, &all, from, to, traffic));
            assert_eq!(
                listed,
                [after && !before, before && !after],
                "seed {seed}: {from:?} to {to:?} on {traffic}"
            );
            changes[0] += usize::from(before != after);
        }

        // Pods of another draw stand for those to come, on a node that is none of the parties.
        let other = drawn(&mut random);
        let moved = |pod: &Pod| {
            (
                old.namespace(&pod.key.namespace).into_owned(),
                Pod { node: Some("spare".into()), ..pod.clone() },
            )
        };
        let pods = Vec::from_iter(other.pods().map(moved));
        let sides = [&old, &new].map(|cluster| {
            let mut cluster = with_pods(cluster, &pods);
            cluster.extend([Node { name: "spare".into(), ..Node::default() }.into()]);
            cluster
        });
        let pod_of = |party: &Party| sides[1].pod(party.pod.as_ref()?);
        let has = |end: &End, party: &Party| match pod_of(party) {
            Some(pod) => {
                let home = sides[1].namespace(&pod.key.namespace);
                diff.universe.holds(end, &sides[1].labelled(pod, &home), Some(party.address))
            }
            None => end.addresses().is_some_and(|set| set.contains(party.address)),
        };
        for (from, to, traffic) in flows(&mut random, &all, 100) {
            let declared = pod_of(to).map_or(&[][..], |pod| &pod.ports);
            let listed = [&diff.opened, &diff.closed].map(|effects| {
                enforced(effects).flat_map(|effect| &effect.possible).any(|it| {
                    it.ports.holds(traffic)
                        && has(&it.from, from)
                        && has(&it.to, to)
                        && it.names.on(&it.ports, declared).holds(traffic)
                })
            });
            let [before, after] = sides.each_ref().map(|it| is_allowed(it, from, to, traffic));
            assert_eq!(
                listed,
                [after && !before, before && !after],
                "seed {seed}: new {from:?} to {to:?} on {traffic}"
            );
            changes[1] += usize::from(before != after);
        }
    }
    assert!(witnessed > 200 && unbuilt * 10 < witnessed, "{witnessed} {unbuilt}");
    assert!(changes.iter().all(|&count| count > 20), "{changes:?}");
}
