//! The size of the policy tables, and what happens when they do not fit.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use weir_model::policy::{Audited, Question, decide};
use weir_model::*;
use weir_plan::{Datapath, FlowEvents, OrigDst, Outcome};

use super::node::{Fate, LIMITS, NAME, Node, PODS, Side, both, ip, local_pod_ip, sealed};
use super::packet::{Ends, Turn};
use super::random::{Random, range};
use super::seeds;
use crate::abi::{Id, RangeKey, Versions};
use crate::{Limits, Options};

fn entries(node: &Node, map: &str) -> u64 {
    node.datapath.report().maps.into_iter().find(|report| report.name == map).unwrap().entries
}

#[test]
fn wide_peers_and_port_ranges_cost_the_same_in_any_cluster() {
    let with_pods = |count: u32| -> Cluster {
        let here = Pod {
            key: Key::new("a", "here"),
            node: Some(NAME.into()),
            ips: both(local_pod_ip(0)),
            ..Pod::default()
        };
        let pods = (0..count).map(|n| Pod {
            key: Key::new(format!("ns-{}", n % 50), format!("pod-{n}")),
            labels: [("app", n.to_string())].into_iter().collect(),
            ips: vec![std::net::Ipv4Addr::from(0x0a80_0000 + n).into()],
            ..Pod::default()
        });
        let rule = |peer: Option<Peer>, first, last| Rule {
            peers: peer.map(|peer| vec![peer.into()]),
            ports: Some(vec![L4::Ports { protocol: Protocol::Tcp, first, last }.into()]),
            ..Rule::default()
        };
        let internet = Peer::Cidr {
            cidr: range(Family::V4, [0; 4], 0),
            except: vec![range(Family::V4, [10, 0, 0, 0], 1)],
        };
        let rules = vec![
            rule(Some(Peer::Pods(PodSelector::default())), 32_768, 65_535),
            rule(None, 53, 53),
            rule(Some(internet), 443, 443),
        ];
        let policy = Policy { key: Key::new("a", "wide"), ..Policy::default() }
            .isolating(Direction::Egress, rules);
        pods.chain([here]).map(Object::from).chain([policy.into()]).collect()
    };
    sealed(|options| {
        let mut node = Node::start(options, with_pods(1), Settings::default());
        assert_eq!(entries(&node, "rules"), 12);
        node.update(with_pods(1000).into_updates());
        assert_eq!((entries(&node, "rules"), entries(&node, "peers")), (12, 1002));
    });
}

#[test]
fn a_large_change_takes_turns_and_packets_see_it_all_at_once() {
    const BLOCKS: u32 = 5000;
    let address = |version: u32, at: u32| Ipv4Addr::from_bits((11 + version) << 24 | (2 * at));
    let policy = |version| -> Object {
        let block =
            |at| Peer::Cidr { cidr: IpAddr::from(address(version, at)).into(), except: [].into() };
        let peers = Some((0..BLOCKS).map(|at| block(at).into()).collect());
        let rules = vec![Rule { peers, ..Rule::default() }];
        Policy { key: Key::new("a", "large"), ..Policy::default() }
            .isolating(Direction::Egress, rules)
            .into()
    };
    let (node, ips) = (Some(NAME.into()), both(local_pod_ip(0)));
    let pod = Pod { key: Key::new("a", "here"), node, ips, ..Pod::default() };
    sealed(|options| {
        // Each version takes all the room that a plan may.
        let options = Options { limits: Limits { policy_peers: BLOCKS, ..LIMITS }, ..options };
        let cluster = Cluster::from_iter([pod.into(), policy(0)]);
        let mut node = Node::start(options, cluster, Settings::default());
        let (from, mut changes) =
            (ip(Family::V4, local_pod_ip(0)), node.plan([Update::Put(policy(1))]));
        let mut seen = Vec::new();
        while !changes.is_empty() || node.datapath.is_behind() {
            node.datapath.apply(std::mem::take(&mut changes));
            let from = SocketAddr::new(from, 40_000 + seen.len() as u16);
            let mut passes = |version, at| {
                let ends =
                    Ends { from, to: (address(version, at), 80).into(), protocol: Protocol::Tcp };
                matches!(
                    node.send(node.side_of(from.ip()), ends, Turn::Opening),
                    Fate::Delivered(_)
                )
            };
            seen.push(
                [0, 1].map(|version| {
                    (0..BLOCKS).step_by(100).filter(|&at| passes(version, at)).count()
                }),
            );
        }
        assert!(seen.len() > 4, "{seen:?}");
        seen.dedup();
        assert_eq!(seen, [[50, 0], [0, 50]]);
        let regions = node.datapath.maps.table::<RangeKey, Versions<Id>>("regions").unwrap();
        assert_eq!(regions.read_all().unwrap().len(), BLOCKS as usize);
    });
}

/// A flow from a local pod to some pod or stranger, and what policy says of it on this node.
fn direct_flow(
    node: &Node,
    random: &mut Random,
    port: u16,
    audited: Audited,
) -> (Side, Ends, bool) {
    let family = random.family();
    let from = ip(family, local_pod_ip(random.0.u8(..PODS)));
    let to = std::iter::repeat_with(|| random.source(family)).find(|&to| to != from).unwrap();
    let ends = Ends {
        from: (from, port).into(),
        to: (to, random.pick(&[79, 8080, 8081])).into(),
        protocol: random.pick(&Protocol::ALL),
    };
    let allows = |subject, direction, peer| {
        let Some(subject) =
            node.cluster.pod_at(subject).filter(|pod| pod.node.as_deref() == Some(NAME))
        else {
            return true;
        };
        let question = Question {
            subject,
            direction,
            peer,
            peer_pod: node.cluster.pod_at(peer),
            traffic: weir_model::Traffic::Port(ends.protocol, ends.to.port()),
        };
        decide(&node.cluster, &question, audited).allows()
    };
    (
        node.side_of(from),
        ends,
        allows(from, Direction::Egress, to) && allows(to, Direction::Ingress, from),
    )
}

/// Puts random clusters on a node, and gives how many allowed flows passed and how many did not.
fn denials_hold(node: &mut Node, mut show: impl FnMut(&mut Node, Cluster)) -> (usize, usize) {
    let (mut passed, mut stopped) = (0, 0);
    for seed in seeds(40) {
        let mut random = Random::new(seed);
        let cluster = random.cluster(true);
        show(node, cluster.clone());
        let shown = std::mem::replace(&mut node.cluster, cluster);
        node.forget_flows();
        for port in 40_000..40_100 {
            let (side, ends, allowed) = direct_flow(node, &mut random, port, Audited::LeftOut);
            let delivered = matches!(node.send(side, ends, Turn::Opening), Fate::Delivered(_));
            assert!(allowed || !delivered, "seed {seed}: {ends:?}");
            passed += usize::from(delivered);
            stopped += usize::from(allowed && !delivered);
        }
        node.cluster = shown;
    }
    (passed, stopped)
}

#[test]
fn full_maps_never_let_pass_what_policy_denies_and_recover() {
    for limits in [Limits { policy_rules: 30, ..LIMITS }, Limits { policy_peers: 9, ..LIMITS }] {
        sealed(|options| {
            let mut node =
                Node::start(Options { limits, ..options }, Cluster::default(), Settings::default());
            let (passed, stopped) =
                denials_hold(&mut node, |node, cluster| node.update(cluster.into_updates()));
            assert!(passed > 0 && stopped > 0, "{passed} passed and {stopped} were stopped");
            assert!(
                node.datapath
                    .errors()
                    .iter()
                    .any(|error| error.message.contains("raise --max-policy-"))
            );
            node.update(Cluster::default().into_updates());
            assert_eq!(node.datapath.errors(), []);
        });
    }
}

#[test]
fn until_other_nodes_pods_are_known_nothing_passes_that_policy_denies() {
    sealed(|options| {
        let mut node = Node::start(options, Cluster::default(), Settings::default());
        node.all_pods = false;
        let (passed, stopped) = denials_hold(&mut node, |node, cluster| {
            let remote = cluster.pods().filter(|pod| pod.node.as_deref() != Some(NAME));
            let unknown: Vec<_> =
                remote.map(|pod| Update::Delete(Kind::Pod, pod.key.clone())).collect();
            let (mut known, mut touched) = (cluster, Touched::default());
            unknown.into_iter().for_each(|update| known.apply(update, &mut touched));
            node.restart(known, Settings::default());
        });
        assert!(passed > 0 && stopped > 0, "{passed} passed and {stopped} were stopped");
    });
}

#[test]
fn each_new_flow_is_reported_with_what_audited_policies_would_do() {
    sealed(|options| {
        let mut node = Node::start(options, Cluster::default(), Settings::default());
        node.datapath.set_enabled(true);
        let mut differing = 0;
        for seed in seeds(40) {
            node.update(Random::new(seed).cluster(true).into_updates());
            node.forget_flows();
            for port in 40_000..40_100 {
                let flow = |audited| {
                    direct_flow(
                        &node,
                        &mut Random::new(seed << 16 | u64::from(port)),
                        port,
                        audited,
                    )
                };
                let ((side, ends, enforced), (.., audited)) =
                    (flow(Audited::LeftOut), flow(Audited::Included));
                node.send(side, ends, Turn::Opening);
                let seen = node.datapath.take(10);
                let got: Vec<_> = seen
                    .iter()
                    .map(|it| {
                        (
                            it.client,
                            it.orig_dst,
                            it.enforced == Outcome::Allowed,
                            it.audited == Outcome::Allowed,
                        )
                    })
                    .collect();
                assert_eq!(got, [(ends.from, OrigDst(ends.to), enforced, audited)], "seed {seed}");
                differing += u64::from(enforced != audited);
            }
        }
        assert!(differing > 0);
        assert_eq!(node.datapath.report().counters.audited.values().sum::<u64>(), differing);
    });
}

#[test]
fn a_denial_is_reported_with_the_rule_that_the_model_finds() {
    sealed(|options| {
        let mut node = Node::start(options, Cluster::default(), Settings::default());
        node.datapath.set_enabled(true);
        let mut by_rule = 0;
        for seed in seeds(20) {
            let mut random = Random::new(seed);
            node.update(random.cluster(true).into_updates());
            node.forget_flows();
            for port in 40_000..40_100 {
                let (side, ends, _) = direct_flow(&node, &mut random, port, Audited::LeftOut);
                node.send(side, ends, Turn::Opening);
                let [seen] = node.datapath.take(10)[..] else { panic!("seed {seed}") };
                let (reason, audited) = match (seen.enforced, seen.audited) {
                    (Outcome::Refused(_, reason), _) => (reason, Audited::LeftOut),
                    (_, Outcome::Refused(_, reason)) => (reason, Audited::Included),
                    (Outcome::Allowed, Outcome::Allowed) => continue,
                };
                let (direction, subject, peer) = match reason == Reason::EgressPolicy.word() {
                    true => (Direction::Egress, ends.from.ip(), ends.to.ip()),
                    false => (Direction::Ingress, ends.to.ip(), ends.from.ip()),
                };
                let cluster = &node.cluster;
                let (subject, peer_pod) = (cluster.pod_at(subject).unwrap(), cluster.pod_at(peer));
                let port = Some((ends.protocol, ends.to.port()));
                let want = decide(
                    cluster,
                    &Question {
                        subject,
                        direction,
                        peer,
                        peer_pod,
                        traffic: port.map_or(
                            weir_model::Traffic::Portless(weir_model::Portless::of_protocol(47)),
                            |(protocol, port)| weir_model::Traffic::Port(protocol, port),
                        ),
                    },
                    audited,
                );
                let named = node.planner.decided_by(
                    cluster,
                    subject,
                    direction,
                    seen.rule.unwrap(),
                    audited,
                );
                by_rule += usize::from(matches!(named, Some(policy::DecidedBy::Rule(_))));
                assert_eq!(named, Some(want.decided_by), "seed {seed}: {ends:?}");
            }
        }
        assert!(by_rule > 100, "{by_rule}");
    });
}

#[test]
fn a_restart_deletes_the_peers_that_a_killed_agent_left_empty() {
    use crate::abi::{Addr, Peer};
    sealed(|options| {
        let mut node = Node::start(options, Cluster::default(), Settings::default());
        let peers = node.datapath.maps.table::<Addr, Versions<Peer>>("peers").unwrap();
        let (some, none) = (Peer { identity: [1; 16], pod_uid_hash: 1 }, Peer::default());
        let switched = Versions { before: some, after: none, since: 0 };
        let never_switched = Versions { before: none, after: some, since: u64::MAX };
        peers.write([([1; 16], switched), ([2; 16], never_switched)]).unwrap();
        node.restart(Cluster::default(), Settings::default());
        assert_eq!(peers.read_all().unwrap().len(), 0);
    });
}
