//! Random labels, and random redirects and policies of every tier over them.

use weir_model::*;

use super::node::{BACKEND_PORTS, ip};
use super::rng::Random;

pub const POLICIES: u8 = 8;
pub const REDIRECTS: u8 = 4;
pub const REDIRECTED_IP: [u8; 4] = [169, 254, 77, 254];
pub const NAMESPACES: [&str; 2] = ["a", "b"];
pub(super) const KEYS: [&str; 2] = ["app", "tier"];
pub(super) const VALUES: [&str; 2] = ["x", "y"];
pub(super) const PORT_NAMES: [&str; 2] = ["http", "dns"];
/// The ports that flows use, and their neighbours.
pub(super) const EDGES: [u16; 8] = [1, 79, 80, 81, 8079, 8080, 8081, 65_535];

impl Random {
    pub fn labels(&mut self) -> Labels {
        self.some(3, |random| (random.pick(&KEYS), random.pick(&VALUES))).into_iter().collect()
    }

    pub fn container_ports(&mut self) -> Vec<ContainerPort> {
        let port = |random: &mut Self| ContainerPort {
            name: random.pick(&PORT_NAMES).into(),
            protocol: random.pick(&Protocol::ALL),
            number: random.pick(&[80, BACKEND_PORTS[0], BACKEND_PORTS[1]]),
            host_port: None,
        };
        self.some(4, port)
    }

    pub fn namespace(&mut self, name: &str) -> Object {
        Namespace { audit: self.one_in(10), ..Namespace::new(name, &self.labels()) }.into()
    }

    fn selector(&mut self) -> Selector {
        let requirement = |random: &mut Self| {
            let values = || [Name::from("x")].into();
            let operator = random.pick(&[
                Operator::In(values()),
                Operator::NotIn(values()),
                Operator::Exists,
                Operator::DoesNotExist,
            ]);
            Requirement { key: random.pick(&KEYS).into(), operator }
        };
        let most = self.pick(&[1, 1, 2]);
        self.some(most, requirement).into_iter().collect()
    }

    fn pods(&mut self, own_namespace: Option<&str>) -> PodSelector {
        let namespaces = match own_namespace {
            Some(name) => Namespaces::Named(name.into()),
            None => Namespaces::Matching(self.selector()),
        };
        PodSelector { namespaces, pods: self.selector() }
    }

    fn peer(&mut self, own_namespace: Option<&str>) -> Peer {
        match self.0.u8(..10) {
            0 => Peer::Nodes(self.selector()),
            1..5 => {
                let cidr = self.source_range();
                let mut except = self.some(6, Self::source_range);
                except.retain(|hole| cidr.contains(hole) && *hole != cidr);
                Peer::Cidr { cidr, except }
            }
            5..7 => Peer::Pods(self.pods(own_namespace)),
            _ => Peer::Pods(self.pods(None)),
        }
    }

    fn port_match(&mut self) -> L4 {
        let (protocol, one, other) =
            (self.pick(&Protocol::ALL), self.pick(&EDGES), self.pick(&EDGES));
        match self.0.u8(..5) {
            0 => L4::Named {
                name: self.pick(&PORT_NAMES).into(),
                protocol: self.0.bool().then_some(protocol),
            },
            1 => L4::Ports { protocol, first: 0, last: u16::MAX },
            2 => L4::Ports { protocol, first: one, last: one },
            _ => L4::Ports { protocol, first: one.min(other), last: one.max(other) },
        }
    }

    fn rules(&mut self, own_namespace: Option<&str>, only_allow: bool) -> Vec<Rule> {
        let actions = [Action::Allow, Action::Deny, Action::Pass];
        self.some(4, |random| Rule {
            action: if only_allow { Action::Allow } else { random.pick(&actions) },
            peers: (!random.one_in(6))
                .then(|| random.some(4, |random| random.peer(own_namespace).into())),
            ports: (!random.one_in(3)).then(|| random.some(5, |random| random.port_match().into())),
            ..Rule::default()
        })
    }

    /// A policy in a built-in tier. Most could be written as one of Kubernetes' kinds. The others
    /// deny or pass in the default tier, or allow there without isolating.
    pub fn network_policy(&mut self, index: u8) -> Object {
        let own_namespace = index.is_multiple_of(2).then(|| NAMESPACES[usize::from(index / 2 % 2)]);
        let (kind, tier, order) = match own_namespace {
            Some(_) => (PolicyKind::Network, TierId::DEFAULT, 1000),
            None => (
                PolicyKind::Cluster,
                self.pick(&[TierId::ADMIN, TierId::BASELINE]),
                self.0.u32(..3),
            ),
        };
        let mut policy = Policy {
            kind,
            key: Key::new(own_namespace.unwrap_or_default(), format!("policy-{index}")),
            tier,
            order: Order::from(order),
            subject: self.pods(own_namespace),
            audit: self.one_in(6),
            ..Policy::default()
        };
        let is_allow_list = own_namespace.is_some() && !self.one_in(4);
        for direction in Direction::ALL {
            if !self.one_in(3) {
                policy.rules[direction] = self.rules(own_namespace, is_allow_list).into();
                policy.isolates[direction] = is_allow_list || self.0.bool();
            }
        }
        policy.into()
    }

    /// `cluster` with two more tiers, and about half of its policies moved to those or to a missing
    /// one.
    pub fn with_more_tiers(&mut self, mut cluster: Cluster) -> Cluster {
        let [first, second, missing] = ["first", "second", "unknown"].map(|it| TierId(it.into()));
        let tiers = [&first, &second].map(|id| Tier {
            id: id.clone(),
            order: Order::from(self.pick(&[0, 5_000, 5_000_000, 50_000_000])),
            default: self.pick(&[DefaultAction::Deny, DefaultAction::Pass]),
        });
        let moved = Vec::from_iter(cluster.policies().filter_map(|policy| {
            let tier = self.pick(&[&first, &first, &second, &second, &missing]).clone();
            self.0.bool().then(|| Policy { tier, ..policy.clone() }.into())
        }));
        cluster.extend(tiers.map(Object::from).into_iter().chain(moved));
        cluster
    }

    /// An override needs a listener in a pod's cgroup, so here each one is rejected.
    pub fn redirect(&mut self, index: u8) -> Object {
        let namespace = NAMESPACES[usize::from(index % 2)];
        let ports = |random: &mut Self, numbers: &[u16]| -> Vec<RedirectPort> {
            let names = [("a", Protocol::Tcp), ("b", Protocol::Udp)];
            let chosen = random.pick(&[&names[..1], &names[1..], &names[..]]);
            chosen
                .iter()
                .map(|&(name, protocol)| RedirectPort {
                    name: name.into(),
                    protocol,
                    port: random.pick(numbers),
                    ..RedirectPort::default()
                })
                .collect()
        };
        let (frontend, frontend_ports) = match self.0.u8(..4) {
            0 => (
                RedirectFrontend::Service(Key::new(
                    namespace,
                    format!("service-{}", self.0.u8(..6)),
                )),
                Vec::new(),
            ),
            1 => (RedirectFrontend::Address(self.external_ip()), ports(self, &[80, 81])),
            _ => (
                RedirectFrontend::Address(ip(self.family(), REDIRECTED_IP)),
                ports(self, &[80, 81]),
            ),
        };
        Object::from(RedirectPolicy {
            kind: RedirectKind::Weir,
            key: Key::new(namespace, format!("redirect-{index}")),
            location: Location::default(),
            created: Some(self.0.i64(0..3)),
            frontend: frontend.into(),
            frontend_ports,
            selector: self.selector().into(),
            backend_ports: ports(self, &BACKEND_PORTS),
            to_ip: self
                .one_in(10)
                .then(|| Override::parse(Override::TO_IP, "169.254.77.252", Location::default())),
            skip_from_backend: self.0.bool().into(),
            silenced: Box::default(),
            stored: Default::default(),
        })
    }
}
