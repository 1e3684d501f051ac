use fastrand::Rng;
use weir_analysis::diff::{Diff, Effect, End, Flows, Occupant, Sample, diff};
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

pub fn enforced<'e, 'a>(effects: &'e [Effect<'a>]) -> impl Iterator<Item = &'e Effect<'a>> {
    effects.iter().filter(|effect| !effect.audited)
}

/// `cluster` with these pods in place of its own.
pub fn with_pods(cluster: &Cluster, pods: &[(Namespace, Pod)]) -> Cluster {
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
            for port in boundary_ports(seed) {
                let [before, after] =
                    [&old, &new].map(|it| is_allowed_as_workloads(it, &all, from, to, port));
                let listed = blocks.each_ref().map(|all| all.iter().any(|it| it.ports.holds(port)));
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

/// Makes the pods and nodes that `flows` speaks of, and asks the trace about them on both sides.
/// `None` where a name or an address was drawn for two different things.
fn witness(
    diff: &Diff,
    sides: [&Cluster; 2],
    flows: &Flows,
    traffic: Traffic,
) -> Option<[bool; 2]> {
    let samples = Family::ALL.into_iter().find_map(|family| {
        Some([diff.universe.sample(&flows.from, family)?, diff.universe.sample(&flows.to, family)?])
    });
    let mut samples = samples.expect("an edge has members of one family");
    let is_taken = |it: &Sample| sides.iter().any(|side| side.node_at(it.address).is_some());
    if samples.iter().any(|it| matches!(it.occupant, Occupant::Node { .. }) && is_taken(it)) {
        return None;
    }
    if samples[0].address == samples[1].address {
        let family = Family::of(samples[1].address);
        samples[1].address = family.address(address_bits(samples[1].address) - 1);
    }
    if let [
        Occupant::Pod { namespace: first, account: ours, .. },
        Occupant::Pod { namespace: second, account: theirs, .. },
    ] = samples.each_mut().map(|it| &mut it.occupant)
        && first.name == second.name
    {
        if first != second {
            // A name that was made up has a run of one letter, which may as well be longer.
            let mut letters = first.name.as_bytes().windows(5);
            let run = letters.position(|it| it.iter().all(|&letter| letter == it[0]))?;
            let name = format!("{}{}", &first.name[..=run], &first.name[run..]);
            *second = Namespace::new(name, &second.labels);
        } else if ours.0.is_some() && ours.0 == theirs.0 && ours.1 != theirs.1 {
            return None;
        }
    }
    let (protocol, port) = traffic.port().unwrap_or_default();
    let named = flows.names.with.iter().map(|it| {
        let is_below = it.or_above
            && !flows.names.with.iter().any(|other| other.name == it.name && !other.or_above);
        let number = if is_below { (port - 1).max(1) } else { port };
        ContainerPort { name: it.name.clone(), protocol, number, host_port: None }
    });
    let mut pods = Vec::new();
    let mut more = vec![Object::from(Node { name: "spare".into(), ..Node::default() })];
    let [from, to] = [0, 1].map(|at| {
        let mut party = Party { pod: None, address: samples[at].address, node: None };
        match samples[at].occupant.clone() {
            Occupant::Other | Occupant::Endpoint => {}
            Occupant::Node { is_own, labels } => {
                let name = Name::from(if is_own { "spare" } else { "new" });
                party.node = Some(name.clone());
                more.push(
                    Node { name, labels, internal_ips: vec![party.address], ..Node::default() }
                        .into(),
                );
            }
            Occupant::Pod { namespace, labels, account } => {
                let key = Key::new(namespace.name.clone(), format!("new-{at}"));
                let of_account =
                    Key::new(namespace.name.clone(), account.0.unwrap_or(key.name.clone()));
                let pod = Pod {
                    key: key.clone(),
                    labels,
                    account: Some(of_account.name.clone().into()),
                    ips: vec![party.address],
                    ports: named.clone().collect(),
                    node: Some("spare".into()),
                    ..Pod::default()
                };
                if sides.iter().all(|it| it.account(&of_account).is_none()) {
                    more.push(
                        ServiceAccount { key: of_account, labels: account.1, ..Default::default() }
                            .into(),
                    );
                }
                pods.push((namespace, pod));
                party.pod = Some(key);
            }
        }
        party
    });
    Some(sides.map(|cluster| {
        let mut cluster = with_pods(cluster, &pods);
        cluster.extend(more.iter().cloned());
        is_allowed(&cluster, &from, &to, traffic)
    }))
}

/// Tries at most `most` edges of each cause and ports of each edge. Returns how many witnesses were
/// wanted, and how many of them could not be built.
pub fn hold_to_witnesses(seed: u64, diff: &Diff, sides: [&Cluster; 2], most: usize) -> [usize; 2] {
    assert!(diff.complete, "seed {seed}");
    let (mut witnessed, mut unbuilt) = (0, 0);
    for (effects, want) in [(&diff.opened, [false, true]), (&diff.closed, [true, false])] {
        for flows in enforced(effects).flat_map(|effect| effect.possible.iter().take(most)) {
            let [from, to] = [&flows.from, &flows.to].map(|end| diff.universe.words(end));
            // What stands for a Service's endpoints is there only because the Service has none.
            if [&from, &to].iter().any(|end| end.starts_with("any endpoint")) {
                continue;
            }
            for port in edges_of(&flows.ports).into_iter().take(most) {
                match witness(diff, sides, flows, port) {
                    Some(got) => assert_eq!(got, want, "seed {seed}: {from} to {to} on {port:?}"),
                    None => unbuilt += 1,
                }
                witnessed += 1;
            }
        }
    }
    [witnessed, unbuilt]
}

#[test]
fn every_edge_among_possible_pods_has_a_witness_whose_verdict_changes() {
    let (mut witnessed, mut unbuilt) = (0, 0);
    for seed in seeds(300) {
        let (_, [old, new]) = change(seed);
        let diff = diff(&old, &new, &Settings::default());
        let counts = hold_to_witnesses(seed, &diff, [&old, &new], usize::MAX);
        (witnessed, unbuilt) = (witnessed + counts[0], unbuilt + counts[1]);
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
            // The node among the parties is never their own, which is an end by itself.
            let pod = Pod { node: Some("n1".into()), ..pod(&mut rng, &home.name, number) };
            (home, pod)
        }));
        let sides = [&old, &new].map(|cluster| with_pods(cluster, &pods));
        let (all, traffic) = (parties(&sides[0]), boundary_ports(seed));
        let pod_of = |party: &Party| pods.iter().find(|it| Some(&it.1.key) == party.pod.as_ref());
        let has = |end: &End, party: &Party| match pod_of(party) {
            Some((home, pod)) => {
                let home = sides[1].namespace(&home.name);
                diff.universe.holds(end, &sides[1].labelled(pod, &home), Some(party.address))
            }
            None => end.addresses().is_some_and(|set| set.contains(party.address)),
        };
        for (from, to) in all
            .iter()
            .flat_map(|from| all.iter().map(move |to| (from, to)))
            .filter(|(a, b)| can_meet(a, b))
        {
            for port in [(); 3].map(|()| pick(&mut rng, &traffic)) {
                let declared = pod_of(to).map_or(&[][..], |it| &it.1.ports);
                let listed = [&diff.opened, &diff.closed].map(|effects| {
                    enforced(effects).flat_map(|effect| &effect.possible).any(|it| {
                        it.ports.holds(port)
                            && it.names.on(&it.ports, declared).holds(port)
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
            let half = Requirement { key: "app".into(), operator }.into();
            let pods = Selector::all_of([it.pods.clone(), half]);
            Peer::Pods(PodSelector { namespaces: it.namespaces.clone(), pods })
        })),
        other => vec![other.clone()],
    };
    for rules in [&mut policy.rules.ingress, &mut policy.rules.egress] {
        for rule in &std::mem::take(rules) {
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
