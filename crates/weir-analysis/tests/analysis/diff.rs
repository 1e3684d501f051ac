use fastrand::Rng;
use weir_analysis::diff::{Diff, Effect, End, Flows, diff};
use weir_model::*;

use crate::random::*;
use crate::reach::is_allowed_as_workloads;

fn change(seed: u64) -> (Rng, [Cluster; 2]) {
    let mut rng = Rng::with_seed(seed);
    let old = objects(&mut rng);
    let mut new = old.clone();
    (0..rng.usize(1..=2)).for_each(|_| edit(&mut rng, &mut new));
    (rng, [cluster(old, false), cluster(new, seed % 4 == 3)])
}

fn enforced<'e, 'a>(effects: &'e [Effect<'a>]) -> impl Iterator<Item = &'e Effect<'a>> {
    effects.iter().filter(|effect| !effect.audited)
}

/// `cluster` with these pods in place of its own.
fn with_pods(cluster: &Cluster, pods: &[(Namespace, Pod)]) -> Cluster {
    let (mut cluster, mut touched) = (cluster.clone(), Touched::default());
    cluster.apply(
        Update::Replace(Kind::Pod, pods.iter().map(|it| it.1.clone().into()).collect()),
        &mut touched,
    );
    for (namespace, _) in pods.iter().filter(|it| !NAMESPACES[..2].contains(&it.0.name.as_str())) {
        cluster.extend([namespace.clone().into()]);
    }
    cluster
}

#[test]
fn between_existing_pods_the_diff_is_exactly_what_the_trace_sees_change() {
    let mut changes = 0;
    for seed in seeds(60) {
        let (_, [old, new]) = change(seed);
        let (diff, all) = (diff(&old, &new, &Settings::default()), parties(&old));
        for (from, to) in all
            .iter()
            .flat_map(|from| all.iter().map(move |to| (from, to)))
            .filter(|(a, b)| a.pod != b.pod)
        {
            let blocks = [&diff.opened, &diff.closed].map(|effects| {
                let blocks = enforced(effects).flat_map(|effect| &effect.existing);
                Vec::from_iter(blocks.filter(|it| holds(&it.from, from) && holds(&it.to, to)))
            });
            for port in boundary_ports() {
                let [before, after] =
                    [&old, &new].map(|it| is_allowed_as_workloads(it, &all, from, to, port));
                let listed = blocks
                    .each_ref()
                    .map(|all| all.iter().any(|it| it.ports.contains(port.0, port.1)));
                assert_eq!(
                    listed,
                    [after && !before, before && !after],
                    "seed {seed}: {from:?} to {to:?} on {port:?}"
                );
                changes += usize::from(before != after);
            }
        }
    }
    assert!(changes > 1000, "{changes}");
}

/// Makes the pods that `flows` speaks of, and asks the trace about them on both sides.
fn witness(
    diff: &Diff,
    sides: [&Cluster; 2],
    flows: &Flows,
    port: (Protocol, u16),
) -> Option<[bool; 2]> {
    let samples = Family::ALL.into_iter().find_map(|family| {
        Some([diff.universe.sample(&flows.from, family)?, diff.universe.sample(&flows.to, family)?])
    });
    let mut samples = samples.expect("an edge has members of one family");
    // Two ends may have drawn one address, or one name for two different new namespaces.
    if samples[0].address == samples[1].address {
        samples[1].address = match samples[1].address {
            std::net::IpAddr::V4(ip) => std::net::Ipv4Addr::from_bits(ip.to_bits() - 1).into(),
            std::net::IpAddr::V6(ip) => std::net::Ipv6Addr::from_bits(ip.to_bits() - 1).into(),
        };
    }
    if let [Some((first, _)), Some((second, _))] = [samples[0].pod.clone(), samples[1].pod.clone()]
        && first.name == second.name
        && first != second
    {
        if first.name == NAMESPACES[2] {
            return None;
        }
        samples[1].pod.as_mut()?.0 = Namespace::new("another", &second.labels);
    }
    let mut pods = Vec::new();
    let [from, to] = [0, 1].map(|at| {
        let address = samples[at].address;
        let pod = samples[at].pod.clone().map(|(namespace, labels)| {
            let named = |name: &Name| ContainerPort {
                name: name.clone(),
                protocol: port.0,
                number: port.1,
                host_port: None,
            };
            let key = Key::new(namespace.name.clone(), format!("new-{at}"));
            let ports = flows.names.with.iter().map(named).collect();
            let pod = Pod {
                key: key.clone(),
                labels,
                ips: vec![address],
                ports,
                node: Some("n2".into()),
                ..Pod::default()
            };
            pods.push((namespace, pod));
            key
        });
        Party { pod, address }
    });
    Some(sides.map(|cluster| is_allowed(&with_pods(cluster, &pods), &from, &to, port)))
}

#[test]
fn every_edge_among_possible_pods_has_a_witness_whose_verdict_changes() {
    let (mut witnessed, mut unbuilt) = (0, 0);
    for seed in seeds(300) {
        let (_, [old, new]) = change(seed);
        let diff = diff(&old, &new, &Settings::default());
        assert!(diff.complete, "seed {seed}");
        for (effects, want) in [(&diff.opened, [false, true]), (&diff.closed, [true, false])] {
            for flows in enforced(effects).flat_map(|effect| &effect.possible) {
                for port in edges_of(&flows.ports) {
                    let [from, to] = [&flows.from, &flows.to].map(|end| diff.universe.words(end));
                    match witness(&diff, [&old, &new], flows, port) {
                        Some(got) => {
                            assert_eq!(got, want, "seed {seed}: {from} to {to} on {port:?}")
                        }
                        None => unbuilt += 1,
                    }
                    witnessed += 1;
                }
            }
        }
    }
    assert!(witnessed > 1000 && unbuilt * 100 < witnessed, "{witnessed} {unbuilt}");
}

#[test]
fn no_change_for_a_new_pod_is_missing_from_the_diff_and_none_is_made_up() {
    let (mut changes, mut empty) = (0, 0);
    for seed in seeds(200) {
        let (mut rng, [old, new]) = change(seed);
        let diff = diff(&old, &new, &Settings::default());
        empty += usize::from(diff.is_empty());
        let homes = [NAMESPACES[0], NAMESPACES[1], NAMESPACES[2], "unheard-of"]
            .map(|it| Namespace::new(it, &labels(&mut rng)));
        let pods = Vec::from_iter((0..6).map(|number| {
            let home = pick(&mut rng, &homes);
            let pod = pod(&mut rng, &home.name, number);
            (home, pod)
        }));
        let sides = [&old, &new].map(|cluster| with_pods(cluster, &pods));
        let all = parties(&sides[0]);
        let pod_of = |party: &Party| pods.iter().find(|it| Some(&it.1.key) == party.pod.as_ref());
        let has = |end: &End, party: &Party| match pod_of(party) {
            Some((home, pod)) => diff.universe.holds(end, home, &pod.labels, Some(party.address)),
            None => end.addresses().is_some_and(|set| set.contains(party.address)),
        };
        for (from, to) in all
            .iter()
            .flat_map(|from| all.iter().map(move |to| (from, to)))
            .filter(|(a, b)| can_meet(a, b))
        {
            for port in [(); 3].map(|()| (pick(&mut rng, &Protocol::ALL), pick(&mut rng, &PORTS))) {
                let is_named = |name: &Name| {
                    pod_of(to).is_some_and(|it| it.1.port_named(name, port.0) == Some(port.1))
                };
                let listed = [&diff.opened, &diff.closed].map(|effects| {
                    enforced(effects).flat_map(|effect| &effect.possible).any(|it| {
                        it.ports.contains(port.0, port.1)
                            && it.names.with.iter().all(is_named)
                            && !it.names.without.iter().any(|(name, among)| {
                                among.contains(port.0, port.1) && is_named(name)
                            })
                            && has(&it.from, from)
                            && has(&it.to, to)
                    })
                });
                let [before, after] =
                    sides.each_ref().map(|cluster| is_allowed(cluster, from, to, port));
                assert_eq!(
                    listed,
                    [after && !before, before && !after],
                    "seed {seed}: {from:?} to {to:?} on {port:?}"
                );
                changes += usize::from(before != after);
            }
        }
    }
    assert!(changes > 1000 && empty > 10, "{changes} {empty}");
}

/// Each rule becomes one for each peer and port, under a new name, and each range two halves.
fn rewritten(mut policy: Policy) -> Policy {
    let halves = |entry: &Located<L4>| match entry.value {
        L4::Ports { protocol, first, last } if first < last => {
            vec![
                L4::Ports { protocol, first, last: first },
                L4::Ports { protocol, first: first + 1, last },
            ]
        }
        _ => vec![entry.value.clone()],
    };
    let by_label = |peer: &Located<Peer>| match &peer.value {
        Peer::Pods(it) => Vec::from([Operator::Exists, Operator::DoesNotExist].map(|operator| {
            let pods = it
                .pods
                .requirements()
                .iter()
                .cloned()
                .chain([Requirement { key: "app".into(), operator }]);
            Peer::Pods(PodSelector { namespaces: it.namespaces.clone(), pods: pods.collect() })
        })),
        other => vec![other.clone()],
    };
    for rules in [&mut policy.rules.ingress, &mut policy.rules.egress] {
        for rule in std::mem::take(rules) {
            let peers = rule.peers.as_ref().map_or(vec![None], |all| {
                all.iter().flat_map(by_label).map(|it| Some(vec![it.into()])).collect()
            });
            let ports = rule.ports.as_ref().map_or(vec![None], |all| {
                all.iter().flat_map(halves).map(|it| Some(vec![it.into()])).collect()
            });
            for peers in peers {
                rules.extend(ports.iter().map(|ports| Rule {
                    peers: peers.clone(),
                    ports: ports.clone(),
                    ..rule.clone()
                }));
            }
        }
    }
    policy.key.name = format!("{}-again", policy.key.name).into();
    policy
}

#[test]
fn a_rewrite_with_the_same_meaning_is_no_difference() {
    for seed in seeds(200) {
        let old = objects(&mut Rng::with_seed(seed));
        let new = old.iter().cloned().map(|object| match object {
            Object::Policy(policy) => rewritten((*policy).clone()).into(),
            other => other,
        });
        let (new, old) = (cluster(new.collect(), false), cluster(old, false));
        let diff = diff(&old, &new, &Settings::default());
        assert!(diff.complete && diff.is_empty(), "seed {seed}");
    }
}
