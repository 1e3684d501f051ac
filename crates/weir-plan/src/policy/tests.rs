//! The compiled tables against the model, looked up as a datapath would but with no kernel.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::num::NonZeroU32;

use ipnet::IpNet;
use weir_model::policy::{Audited, DecidedBy, Question, decide, decide_for_own_node};
use weir_model::*;
use weir_testkit::random::node::NAME;
use weir_testkit::random::{Random, seeds};

mod vendors;

use super::cidrs::longest_match;
use super::*;
use crate::endpoints::veths::tests::veth;
use crate::{Id, IfIndex, NodeFacts, Planner};

/// A planner, and the tables that its changes add up to.
struct Tables {
    cluster: Cluster,
    planner: Planner,
    facts: NodeFacts,
    all_pods: bool,
    rules: HashMap<(Id, IdentityId), Rules>,
    peers: PeerTable,
    cidrs: BTreeMap<IpNet, IdentityId>,
    veths: BTreeMap<IfIndex, VethPolicy>,
}

impl Tables {
    fn of(cluster: Cluster, most_rules: usize) -> Self {
        Self::knowing(cluster, most_rules, true)
    }

    fn knowing(cluster: Cluster, most_rules: usize, all_pods: bool) -> Self {
        let local = cluster.pods().filter(|pod| pod.node.as_deref() == Some(NAME));
        let devices = local.zip(1..).map(|(pod, index)| {
            let ips = Vec::from_iter(pod.ips.iter().map(IpAddr::to_string));
            veth(index, &Vec::from_iter(ips.iter().map(String::as_str)))
        });
        let capacity = Capacity { rules: most_rules, ..Capacity::default() };
        let options = Some(PolicyOptions { capacity, ..PolicyOptions::default() });
        let touched = Touched {
            pods: cluster.pods().map(|pod| pod.key.clone()).collect(),
            addresses: cluster.pods().flat_map(|pod| pod.ips.clone()).collect(),
            nodes: true,
            ..Touched::default()
        };
        let mut tables = Self {
            facts: NodeFacts { devices: devices.collect(), ..NodeFacts::default() },
            planner: Planner::new(NAME.into(), Settings::default(), options, BTreeMap::new()),
            cluster,
            all_pods,
            rules: HashMap::new(),
            peers: PeerTable::default(),
            cidrs: BTreeMap::new(),
            veths: BTreeMap::new(),
        };
        tables.follow(touched);
        tables
    }

    fn update(&mut self, update: Update) {
        let mut touched = Touched::default();
        self.cluster.apply(update, &mut touched);
        self.follow(touched);
    }

    fn follow(&mut self, touched: Touched) {
        let changes =
            self.planner.update(&self.cluster, touched, &self.facts, self.all_pods).policy;
        for (key, rules) in changes.new_rules {
            assert_eq!(self.rules.insert(key, rules), None, "entries never change");
        }
        let (gone, gone_identities) = (changes.gone, changes.gone_identities);
        self.rules.retain(|(policy, identity), _| {
            !gone.contains(policy) && !gone_identities.contains(identity)
        });
        for (address, peer) in changes.peers {
            self.peers.set(address, peer);
        }
        self.cidrs = changes.cidrs.unwrap_or(std::mem::take(&mut self.cidrs));
        self.veths = changes.veths.unwrap_or(std::mem::take(&mut self.veths));
    }

    fn entries(&self) -> usize {
        self.rules.values().map(Rules::entries).sum()
    }

    fn is_own_node(&self, question: &Question) -> bool {
        question.direction == Direction::Ingress
            && self.cluster.node(NAME).is_some_and(|node| node.holds(question.peer))
    }

    /// `None` if the pod is open.
    fn look_up(&self, veth: IfIndex, question: &Question) -> Option<(Allowed, Option<RuleRef>)> {
        let both = self.veths[&veth];
        let policy = PerDirection { egress: both.egress, ingress: both.ingress }
            [question.direction]
            .endpoint_policy;
        let is_own_node = self.is_own_node(question);
        if policy == OPEN || (is_own_node && both.ingress.node_access == NodeAccess::Free) {
            return None;
        }
        let family = IdentityId::of_family(Family::of(question.peer));
        let cidr = *longest_match(&self.cidrs, question.peer.into()).unwrap_or(&family);
        let as_pod = self.peers.get(question.peer).map(|it| [it.identity, cidr.any_pod()]);
        let identities = match is_own_node {
            true => vec![IdentityId::OWN_NODE],
            false => as_pod.into_iter().flatten().chain([cidr, family]).collect(),
        };
        let found = identities.into_iter().find_map(|identity| {
            let &Rules::Table { id, rule_base } = self.rules.get(&(policy, identity))? else {
                panic!()
            };
            let Rules::Ports(entries) = &self.rules[&(id, IdentityId::NONE)] else { panic!() };
            // The entry for all other ports is the first.
            let entry = entries.iter().rfind(|entry| {
                entry.ports.is_none_or(|it| (it.first..=it.last).contains(&question.traffic.bits()))
            })?;
            let endpoint_policy = RuleRef::tag(policy);
            let number = NonZeroU32::new(rule_base + entry.rule_offset);
            Some((entry.allowed, number.map(|number| RuleRef { endpoint_policy, number })))
        });
        Some(found.unwrap_or((Allowed { enforced: false, audited: false }, None)))
    }

    /// Compares one verdict with the model's, and says whether it named its rule.
    fn check(
        &self,
        veth: IfIndex,
        direction: Direction,
        peer: IpAddr,
        traffic: weir_model::Traffic,
        case: &str,
    ) -> bool {
        let cluster = &self.cluster;
        let subject = cluster.pod(self.planner.pod_behind(veth).unwrap()).unwrap();
        let question =
            Question { subject, direction, peer, peer_pod: cluster.pod_at(peer), traffic };
        let decide = if self.is_own_node(&question) { decide_for_own_node } else { decide };
        let [enforced, audited] =
            [Audited::LeftOut, Audited::Included].map(|it| decide(cluster, &question, it));
        let want = Allowed { enforced: enforced.allows(), audited: audited.allows() };
        let Some((allowed, rule)) = self.look_up(veth, &question) else {
            assert_eq!(audited.decided_by, DecidedBy::Open, "{case}: {question:?}");
            return false;
        };
        assert_eq!(allowed, want, "{case}: {question:?}");
        let Some(rule) = rule else { return false };
        let (scope, want) = match want.enforced && !want.audited {
            true => (Audited::Included, audited),
            false => (Audited::LeftOut, enforced),
        };
        let named = self.planner.decided_by(cluster, subject, direction, rule, scope);
        assert_eq!(named, Some(want.decided_by), "{case}: {question:?}");
        true
    }

    /// Gives how many of the verdicts named their rule.
    fn check_random(&self, random: &mut Random, case: &str) -> usize {
        let check = |_: &u32| {
            let (veth, family) = (random.pick(&self.facts.devices).index, random.family());
            let traffic = random_traffic(random, family);
            self.check(veth, random.pick(&Direction::ALL), random.source(family), traffic, case)
        };
        (0..100).filter(check).count()
    }
}

fn random_traffic(random: &mut Random, family: Family) -> weir_model::Traffic {
    let port = random.pick(&[1, 79, 80, 81, 8080, 8081, 65_535]);
    match random.one_in(4) {
        true => weir_model::Traffic::Portless(random.portless(family)),
        false => weir_model::Traffic::Port(random.pick(&Protocol::ALL), port),
    }
}

#[test]
fn in_any_tiers_the_tables_give_the_models_verdict_and_name_its_rule() {
    let mut named = 0;
    for seed in seeds(60) {
        let mut random = Random::new(seed);
        let cluster = random.cluster(true);
        let mut tables = Tables::of(random.with_more_tiers(cluster), usize::MAX);
        for round in 0..3 {
            named += tables.check_random(&mut random, &format!("seed {seed}, round {round}"));
            tables.update(random.edit(true));
        }
    }
    assert!(named > 5000, "{named}");
}

const HERE: [u8; 4] = [10, 244, 1, 10];

fn client(number: u16) -> IpAddr {
    let [high, low] = number.to_be_bytes();
    [11, 0, high, low].into()
}

fn rule(peer: Option<u16>, ports: impl IntoIterator<Item = u16>) -> Rule {
    let peer =
        peer.map(|it| vec![Peer::Cidr { cidr: client(it).into(), except: Vec::new() }.into()]);
    let port = |it| L4::Ports { protocol: Protocol::Tcp, first: it, last: it }.into();
    Rule { peers: peer, ports: Some(ports.into_iter().map(port).collect()), ..Rule::default() }
}

fn policy(rules: impl IntoIterator<Item = Rule>) -> Object {
    let policy = Policy { key: Key::new("a", "policy"), ..Policy::default() };
    policy.isolating(Direction::Ingress, rules.into_iter().collect()).into()
}

/// One pod, whose ingress has `rules`.
fn one_pod(rules: impl IntoIterator<Item = Rule>) -> Cluster {
    let (node, ips) = (Some(NAME.into()), vec![HERE.into()]);
    let pod = Pod { key: Key::new("a", "web"), node, ips, ..Pod::default() };
    [pod.into(), policy(rules)].into_iter().collect()
}

fn names_rule(tables: &Tables, peer: u16, port: u16) -> bool {
    tables.check(
        IfIndex(1),
        Direction::Ingress,
        client(peer),
        weir_model::Traffic::Port(Protocol::Tcp, port),
        "one pod",
    )
}

#[test]
fn rules_with_the_same_ports_share_a_table_and_are_still_told_apart() {
    let tables =
        Tables::of(one_pod((0..100).map(|it| rule(Some(it), [80, 443, 8080]))), usize::MAX);
    // A pointer for each peer and each family, the three ports, and the default.
    assert_eq!(tables.entries(), 100 + 2 + 3 + 1);
    assert!((0..=100).all(|peer| names_rule(&tables, peer, 443)));
}

#[test]
fn rule_numbers_give_way_when_the_map_is_full() {
    // With numbers, each port is an entry. Without, they are one range.
    let rules = || (0..256).map(|port| rule(None, [1024 + port]));
    for (most_rules, entries, is_named) in [(259, 259, true), (258, 4, false), (4, 4, false)] {
        let tables = Tables::of(one_pod(rules()), most_rules);
        assert_eq!((tables.entries(), tables.planner.oversized_policies()), (entries, &[][..]));
        assert_eq!([1023, 1024].map(|port| names_rule(&tables, 0, port)), [is_named; 2]);
    }
    assert_eq!(Tables::of(one_pod(rules()), 3).planner.oversized_policies().len(), 1);
}

#[test]
fn rule_numbers_come_back_when_there_is_room_again() {
    let rules = || (0..256).map(|port| rule(None, [1024 + port]));
    let other = Key::new("b", "other");
    // Beside 100 ports the first pod goes without numbers, and 400 are refused.
    for ports in [100, 400] {
        let mut cluster = one_pod(rules());
        let (node, ips) = (Some(NAME.into()), vec![[10, 244, 1, 11].into()]);
        let pod = Pod { key: Key::new("b", "web"), node, ips, ..Pod::default() };
        cluster.apply(Update::Put(pod.into()), &mut Touched::default());
        let mut tables = Tables::of(cluster, 300);
        let fresh = tables.rules.clone();

        let policy = Policy { key: other.clone(), ..Policy::default() };
        let rules = vec![rule(None, (0..ports).map(|port| 2 + 2 * port))];
        let policy = Object::from(policy.isolating(Direction::Ingress, rules));
        // At the second update it tries the numbers again, and must lose no entry by that.
        for _ in 0..2 {
            tables.update(Update::Put(policy.clone()));
            assert!(!names_rule(&tables, 0, 1024), "{ports}");
        }
        tables.update(Update::Delete(policy.kind(), other.clone()));
        assert!(names_rule(&tables, 0, 1024), "{ports}");
        assert_eq!(tables.rules, fresh, "{ports}");
    }
}

#[test]
fn rule_numbers_give_way_when_a_pod_would_have_too_many_entries() {
    // Each peer has two rules, at a distance that no other has, so numbered tables cannot be
    // shared.
    let first = (0..200).map(|peer| rule(Some(peer), (0..200).map(|it| 1000 + 2 * it)));
    let second = (0..200).rev().map(|peer| rule(Some(peer), [80]));
    let tables = Tables::of(one_pod(first.chain(second)), usize::MAX);
    assert_eq!((tables.entries(), tables.planner.oversized_policies()), (202 + 201 + 1, &[][..]));
    assert!([80, 81, 1000].iter().all(|&port| !names_rule(&tables, 7, port)));
}

#[test]
fn a_rule_of_a_replaced_endpoint_policy_is_not_named() {
    let mut tables = Tables::of(one_pod([rule(None, [80])]), usize::MAX);
    let pod = tables.cluster.pods().next().unwrap().clone();
    let (direction, traffic) = (Direction::Ingress, weir_model::Traffic::Port(Protocol::Tcp, 80));
    let question = Question { subject: &pod, direction, peer: client(0), peer_pod: None, traffic };
    let reported = tables.look_up(IfIndex(1), &question).unwrap().1.unwrap();
    let is_named = |it: &Tables| {
        it.planner.decided_by(&it.cluster, &pod, direction, reported, Audited::LeftOut).is_some()
    };
    assert!(is_named(&tables));
    tables.update(Update::Put(policy([rule(None, [81])])));
    assert!(!is_named(&tables));
}
