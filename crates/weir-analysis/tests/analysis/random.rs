//! Small clusters drawn from a small vocabulary, so that selectors, blocks and ports collide often.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use fastrand::Rng;
use weir_analysis::Ports;
use weir_model::trace::{Flow, Origin, trace};
use weir_model::*;

/// The last is named by selectors, but is in no cluster.
pub const NAMESPACES: [&str; 3] = ["a", "b", "later"];
const KEYS: [&str; 2] = ["app", "tier"];
const VALUES: [&str; 2] = ["x", "y"];
const ACCOUNTS: [&str; 3] = ["default", "robot", "unlisted"];
const PORT_NAMES: [&str; 2] = ["http", "admin"];
const BLOCKS: [(&str, &str); 6] = [
    ("0.0.0.0/0", "10.0.0.0/8"),
    ("10.1.0.0/16", "10.1.0.128/25"),
    ("10.1.0.0/25", "10.1.0.0/30"),
    ("192.0.2.0/24", "192.0.2.128/25"),
    ("::/0", "fd00::/8"),
    ("fd00::/64", "fd00::/126"),
];
/// Each edge of each block, from both sides, where no pod is.
pub const OUTSIDE: [&str; 17] = [
    "9.255.255.255",
    "10.0.0.0",
    "10.1.0.0",
    "10.1.0.127",
    "10.1.0.128",
    "10.1.0.255",
    "10.1.1.0",
    "11.0.0.0",
    "192.0.2.0",
    "192.0.2.127",
    "192.0.2.128",
    "192.0.3.0",
    "172.18.0.2",
    "2001:db8::1",
    "fd00::",
    "fd00::ffff",
    "fd00:0:0:1::",
];
/// Rules name 80 to 82, so these are all the edges.
pub const PORTS: [u16; 7] = [1, 79, 80, 81, 82, 83, 65535];

pub fn pick<T: Clone>(rng: &mut Rng, items: &[T]) -> T {
    items[rng.usize(..items.len())].clone()
}

fn some<T>(
    rng: &mut Rng,
    range: std::ops::RangeInclusive<usize>,
    make: impl Fn(&mut Rng) -> T,
) -> Vec<T> {
    (0..rng.usize(range)).map(|_| make(rng)).collect()
}

pub fn labels(rng: &mut Rng) -> Labels {
    KEYS.into_iter()
        .filter_map(|key| Some((key, pick(rng, &[None, Some("x"), Some("y"), Some("xy")])?)))
        .collect()
}

fn requirement(rng: &mut Rng, keys: &[&str], values: &[&str]) -> Requirement {
    let values = some(rng, 1..=2, |rng| Name::from(pick(rng, values))).into();
    let operator = match rng.u8(..8) {
        7 => Operator::Text {
            test: pick(rng, &[TextTest::Contains, TextTest::StartsWith, TextTest::EndsWith]),
            text: pick(rng, &["x", "y", "xy", "a", "t", ""]).into(),
            negated: rng.bool(),
        },
        0 => Operator::Exists,
        1 => Operator::DoesNotExist,
        2 => Operator::NotIn(values),
        _ => Operator::In(values),
    };
    Requirement { key: pick(rng, keys).into(), operator }
}

fn selector(rng: &mut Rng) -> Selector {
    let count = pick(rng, &[0, 0, 1, 1, 1, 2]);
    let plain = (0..count).map(|_| requirement(rng, &KEYS, &VALUES)).collect();
    if rng.u8(..8) == 0 { Selector::any_of([plain, selector(rng)]) } else { plain }
}

/// It may ask about the namespace and the service account too.
fn pod_selector(rng: &mut Rng) -> Selector {
    let term = |rng: &mut Rng| match rng.u8(..3) {
        0 => Term::Namespace(selector(rng)).into(),
        1 => Term::Account(selector(rng)).into(),
        _ => Term::Account(requirement(rng, &[Namespace::NAME_LABEL], &ACCOUNTS).into()).into(),
    };
    match rng.u8(..10) {
        0 => Selector::all_of([selector(rng), term(rng)]),
        1 => Selector::any_of([pod_selector(rng), term(rng)]),
        _ => selector(rng),
    }
}

fn pods(rng: &mut Rng, home: Option<&Name>) -> PodSelector {
    let namespaces = match (rng.u8(..3), home) {
        (0, Some(home)) => Namespaces::Named(home.clone()),
        (1, _) => Namespaces::Matching(
            [requirement(rng, &[Namespace::NAME_LABEL], &NAMESPACES)].into_iter().collect(),
        ),
        _ => Namespaces::Matching(selector(rng)),
    };
    PodSelector { namespaces, pods: pod_selector(rng) }
}

fn peer(rng: &mut Rng, home: Option<&Name>) -> Peer {
    match rng.u8(..16) {
        0..3 => {
            let (cidr, hole) = pick(rng, &BLOCKS);
            Peer::Cidr {
                cidr: cidr.parse().unwrap(),
                except: some(rng, 0..=1, |_| hole.parse().unwrap()),
            }
        }
        3 => Peer::Nodes(selector(rng)),
        4 => pick(rng, &[Peer::OwnNode, Peer::Outside]),
        5 => Addresses::from_iter(some(rng, 0..=2, |rng| pick(rng, &BLOCKS).1.parse().unwrap()))
            .into(),
        6 => !peer(rng, home),
        7 => Peer::all_of([peer(rng, home), peer(rng, home)]),
        8 => Peer::all_of([peer(rng, home), !peer(rng, home)]),
        _ => Peer::Pods(pods(rng, home)),
    }
}

fn port(rng: &mut Rng) -> L4 {
    let (protocol, first, name) =
        (pick(rng, &Protocol::ALL), rng.u16(80..=82), pick(rng, &PORT_NAMES).into());
    match rng.u8(..14) {
        0..2 => L4::Ports { protocol, first: 0, last: u16::MAX },
        2..4 => L4::Named { name, protocol: rng.bool().then_some(protocol) },
        4 => L4::From { name, protocol: rng.bool().then_some(protocol), last: first },
        5 => L4::Except { ports: [port(rng), port(rng)].into(), names: [name].into() },
        6..8 => {
            let ranges = [
                (0x1_0800, 0x1_08ff),
                (0x1_0304, 0x1_0304),
                (0x1_0000, 0x5_ffff),
                (0x2f_0000, 0x3a_80ff),
            ];
            let (first, last) = pick(rng, &ranges);
            L4::Portless { first: Portless::from_bits(first), last: Portless::from_bits(last) }
        }
        _ => L4::Ports { protocol, first, last: rng.u16(first..=82) },
    }
}

/// So many small blocks that flows are judged in halves.
fn crowd(rng: &mut Rng, home: Option<&Name>) -> Vec<Rule> {
    some(rng, 60..=60, |rng| {
        let [a, b, c] = pick(rng, &[[10, 1, 0], [192, 0, 2]]);
        let cidr =
            ipnet::IpNet::new([a, b, c, rng.u8(..)].into(), rng.u8(27..=30)).unwrap().trunc();
        let peers = Some(vec![Peer::Cidr { cidr, except: Vec::new() }.into()]);
        Rule { peers, ports: Some(vec![port(rng).into()]), subject: None, ..rule(rng, home) }
    })
}

fn rule(rng: &mut Rng, home: Option<&Name>) -> Rule {
    let action = match home {
        Some(_) => Action::Allow,
        None => pick(rng, &[Action::Allow, Action::Deny, Action::Pass]),
    };
    Rule {
        action,
        binds_own_node: action == Action::Deny && rng.u8(..3) == 0,
        subject: (rng.u8(..8) == 0).then(|| some(rng, 1..=2, |rng| peer(rng, home).into())),
        peers: (rng.u8(..6) > 0).then(|| some(rng, 1..=2, |rng| peer(rng, home).into())),
        ports: (rng.u8(..3) > 0).then(|| some(rng, 1..=2, |rng| port(rng).into())),
        ..Rule::default()
    }
}

/// The built-in tiers, one before them and one among them. `shifted` gives those two another order and default.
pub fn cluster(objects: Vec<Object>, shifted: bool) -> Cluster {
    let tier = |name: &str, order, default| Tier {
        id: TierId(name.into()),
        order: Order::from(order),
        default,
    };
    let mut cluster = Cluster::with_tiers(match shifted {
        false => {
            [tier("first", 0, DefaultAction::Deny), tier("second", 5_000_000, DefaultAction::Pass)]
        }
        true => [
            tier("first", 5_000, DefaultAction::Deny),
            tier("second", 5_000_000, DefaultAction::Deny),
        ],
    });
    cluster.extend(objects);
    cluster
}

/// Most have the shape of one of Kubernetes' kinds. The others are in any tier, and may not isolate.
fn policy(rng: &mut Rng, name: String) -> Policy {
    let home = (rng.u8(..5) < 3).then(|| Name::from(pick(rng, &NAMESPACES[..2])));
    let is_unusual = rng.u8(..3) == 0;
    let tier = match &home {
        _ if is_unusual => {
            TierId(pick(rng, &["first", "second", "NetworkPolicy", "unknown"]).into())
        }
        Some(_) => TierId::DEFAULT,
        None => pick(rng, &[TierId::ADMIN, TierId::BASELINE]),
    };
    let (mut rules, mut isolates) = (PerDirection::default(), PerDirection::default());
    for direction in Direction::ALL {
        if rng.u8(..3) > 0 {
            let drawn = match rng.u8(..60) {
                0 => crowd(rng, home.as_ref()),
                _ => some(rng, 0..=2, |rng| rule(rng, home.as_ref())),
            };
            rules[direction] = drawn.into();
            isolates[direction] = if is_unusual { rng.u8(..3) > 0 } else { home.is_some() };
        }
    }
    let subject = match &home {
        Some(home) => {
            PodSelector { namespaces: Namespaces::Named(home.clone()), pods: pod_selector(rng) }
        }
        None => pods(rng, None),
    };
    Policy {
        kind: if home.is_some() { PolicyKind::Network } else { PolicyKind::Cluster },
        order: Order::from(if home.is_some() { 0 } else { rng.u32(..3) }),
        key: Key::new(home.unwrap_or_default(), name),
        audit: rng.u8(..10) == 0,
        tier,
        subject,
        rules,
        isolates,
        ..Policy::default()
    }
}

pub fn pod(rng: &mut Rng, namespace: &str, number: u8) -> Pod {
    let v4 = format!("10.1.0.{}", pick(rng, &[1, 64, 192]) + number);
    let v6 = format!("fd00::{:x}", pick(rng, &[1, 64]) + number);
    let ips = pick(rng, &[vec![&v4], vec![&v4, &v6], vec![&v4, &v6], vec![&v6]]);
    let port = |rng: &mut Rng, name: &str| ContainerPort {
        name: name.into(),
        protocol: pick(rng, &Protocol::ALL),
        number: rng.u16(80..=82),
        host_port: None,
    };
    Pod {
        key: Key::new(namespace, format!("p{number}")),
        labels: labels(rng),
        account: Some(Arc::new(pick(rng, &ACCOUNTS).into())),
        node: Some(pick(rng, &["n1", "n2"]).into()),
        ips: ips.into_iter().map(|ip| ip.parse().unwrap()).collect(),
        ports: PORT_NAMES
            .into_iter()
            .filter_map(|name| if rng.bool() { Some(port(rng, name)) } else { None })
            .collect(),
        ready: true,
        ..Pod::default()
    }
}

pub fn objects(rng: &mut Rng) -> Vec<Object> {
    let node = |number: u8| Node {
        name: format!("n{number}").into(),
        internal_ips: vec![[172, 18, 0, number].into()],
        pod_cidrs: vec!["10.1.0.0/24".parse().unwrap(), "fd00::/64".parse().unwrap()],
        ..Node::default()
    };
    let mut objects = Vec::from([1, 2].map(|it| Node { labels: labels(rng), ..node(it) }.into()));
    for (namespace, name) in [("a", ACCOUNTS[0]), ("a", ACCOUNTS[1]), ("b", ACCOUNTS[1])] {
        let key = Key::new(namespace, name);
        objects.push(ServiceAccount { key, labels: labels(rng), ..Default::default() }.into());
    }
    objects.extend(NAMESPACES[..2].iter().map(|&name| Namespace::new(name, &labels(rng)).into()));
    for number in 0..4 {
        let namespace = pick(rng, &NAMESPACES[..2]);
        let mut pod = pod(rng, namespace, number);
        if number == 3 && rng.bool() {
            (pod.host_network, pod.node, pod.ips) = (true, Some("n1".into()), node(1).internal_ips);
        }
        objects.push(pod.into());
    }
    objects
        .extend((0..rng.usize(1..=5)).map(|number| policy(rng, format!("policy-{number}")).into()));
    objects
}

/// One change of the sort that a pull request makes.
pub fn edit(rng: &mut Rng, objects: &mut Vec<Object>) {
    let at = rng.usize(2..objects.len());
    match (rng.u8(..8), &mut objects[at]) {
        (0, Object::Policy(_)) => drop(objects.remove(at)),
        (1, Object::Policy(policy)) => Arc::make_mut(policy).audit ^= true,
        (2, Object::Policy(policy)) => Arc::make_mut(policy).subject.pods = selector(rng),
        (3, Object::Policy(policy)) => {
            let policy = Arc::make_mut(policy);
            for it in Direction::ALL {
                policy.rules[it] = policy.rules[it].iter().rev().cloned().collect();
            }
        }
        (_, Object::Policy(policy)) => {
            let policy = Arc::make_mut(policy);
            let home = Some(policy.key.namespace.clone()).filter(|home| !home.is_empty());
            let direction = pick(rng, &Direction::ALL);
            policy.isolates[direction] |= home.is_some();
            let rules = &mut policy.rules[direction];
            let kept = rules.iter().take(rng.usize(..3)).cloned();
            *rules = [rule(rng, home.as_ref())].into_iter().chain(kept).collect();
        }
        (0..4, Object::Namespace(namespace)) => {
            *namespace = Namespace::new(namespace.name.clone(), &labels(rng)).into()
        }
        (0..4, Object::ServiceAccount(account)) => Arc::make_mut(account).labels = labels(rng),
        (4, Object::ServiceAccount(_)) => drop(objects.remove(at)),
        (0..2, Object::Pod(pod)) => Arc::make_mut(pod).labels = labels(rng),
        _ => {
            let name = format!("added-{}", rng.u32(..));
            objects.push(policy(rng, name).into())
        }
    }
}

/// One end of a flow.
#[derive(Clone, Debug)]
pub struct Party {
    pub pod: Option<Key>,
    pub address: IpAddr,
    /// The node that it is, if it calls as one.
    pub node: Option<Name>,
}

/// Every address of every pod, and [`OUTSIDE`].
pub fn parties(cluster: &Cluster) -> Vec<Party> {
    let pods = cluster.pods().flat_map(|pod| {
        pod.ips.iter().map(|&address| Party { pod: Some(pod.key.clone()), address, node: None })
    });
    pods.chain(OUTSIDE.map(|address| Party {
        pod: None,
        address: address.parse().unwrap(),
        node: None,
    }))
    .collect()
}

pub fn can_meet(from: &Party, to: &Party) -> bool {
    from.pod != to.pod && Family::of(from.address) == Family::of(to.address)
}

pub fn is_allowed(cluster: &Cluster, from: &Party, to: &Party, traffic: Traffic) -> bool {
    let (protocol, port) = traffic.port().unwrap_or_default();
    let pod = from.pod.as_ref().map(|key| cluster.pod(key).unwrap());
    let origin = match pod {
        Some(pod) if pod.host_network => Origin::Node,
        Some(pod) => Origin::Pod(pod.key.clone()),
        None if from.node.is_some() => Origin::Node,
        None => Origin::Outside,
    };
    let node = pod
        .and_then(|pod| pod.node.clone())
        .or(from.node.clone())
        .unwrap_or_else(|| cluster.nodes().next().unwrap().name.clone());
    let flow = Flow {
        portless: if let Traffic::Portless(it) = traffic { Some(it) } else { None },
        host_pod: None,
        origin,
        node,
        source: from.address,
        target: SocketAddr::new(to.address, port),
        protocol,
    };
    trace(cluster, &Settings::default(), &flow).verdict == Verdict::Allow
}

/// All edges of one protocol's ports, one port of each other, and some traffic without ports.
pub fn boundary_ports(seed: u64) -> Vec<Traffic> {
    let is_asked = |&(at, port): &(usize, u16)| at == seed as usize % 3 || port == 81;
    let ports = (0..3).flat_map(|at| PORTS.map(|port| (at, port))).filter(is_asked);
    let portless = [0x1_0800, 0x1_0304, 0x1_0900, 0x2f_0000, 0x3a_8100].map(Portless::from_bits);
    ports
        .map(|(at, port)| Traffic::Port(Protocol::ALL[at], port))
        .chain(portless.map(Traffic::Portless))
        .collect()
}

/// The first and last port of each range, and the first of each range of some protocols without.
pub fn edges_of(ports: &Ports) -> Vec<Traffic> {
    let edges = |it| {
        ports
            .ranges(it)
            .flat_map(move |(first, last)| [first, last].map(|port| Traffic::Port(it, port)))
    };
    let firsts =
        |it: u8| ports.portless(it).map(move |range| u32::from(it) << 16 | u32::from(range.0));
    let portless = [1, 47].into_iter().flat_map(firsts).map(Portless::from_bits);
    Protocol::ALL.into_iter().flat_map(edges).chain(portless.map(Traffic::Portless)).collect()
}

/// Whether `members` holds `party`.
pub fn holds(members: &weir_analysis::reach::Members, party: &Party) -> bool {
    match &party.pod {
        Some(key) => members.workloads().contains(key),
        None => members
            .addresses()
            .is_some_and(|set| set.cidrs().iter().any(|it| it.contains(&party.address))),
    }
}

/// `WEIR_SEEDS` asks for a longer run.
pub fn seeds(usual: u64) -> std::ops::Range<u64> {
    0..std::env::var("WEIR_SEEDS").map_or(usual, |count| count.parse().unwrap())
}
