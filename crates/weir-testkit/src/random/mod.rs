//! Random clusters, edits and flows. All is drawn from a few values, so that things clash and
//! overlap.

pub mod node;
pub mod policy;
mod rng;
pub mod vendor;

use std::net::IpAddr;

use ipnet::IpNet;
use weir_model::*;

use self::node::{BACKEND_PORTS, HELD_IP, NAME, NODE_IP, PODS, both, ip, local_pod_ip};
use self::policy::{NAMESPACES, POLICIES, REDIRECTED_IP, REDIRECTS};

pub use self::rng::Random;

const SERVICES: u8 = 6;
const OTHER_NODE: &str = "there";
const OTHER_NODE_IP: [u8; 4] = [172, 18, 0, 12];
const PORTS: [u16; 3] = [80, 81, 30080];
const NODE_PORTS: [u16; 2] = [30080, 30081];
const EXTERNAL_IPS: [[u8; 4]; 5] =
    [[192, 168, 77, 150], [192, 168, 77, 151], HELD_IP, NODE_IP, [10, 96, 0, 1]];
const STRANGERS: [[u8; 4]; 5] =
    [[192, 168, 77, 10], [192, 168, 78, 10], [203, 0, 113, 9], OTHER_NODE_IP, [10, 244, 2, 99]];

/// The seeds of a property test. `WEIR_TEST_SCALE=100` runs a hundred times as many.
pub fn seeds(usual: u64) -> std::ops::Range<u64> {
    0..usual * std::env::var("WEIR_TEST_SCALE").map_or(1, |scale| scale.parse().unwrap())
}

/// The range of the addresses that share the first `octets` with `address`.
pub fn range(family: Family, address: [u8; 4], octets: u8) -> IpNet {
    let length = match (family, octets) {
        (Family::V4, _) => 8 * octets,
        (Family::V6, 0) => 0,
        (Family::V6, 4) => 128,
        (Family::V6, _) => 16 * (octets + 1),
    };
    IpNet::new(ip(family, address), length).unwrap().trunc()
}

fn remote_pod_ip(index: u8) -> [u8; 4] {
    [10, 244, 2, 10 + index]
}

impl Random {
    pub fn settings(&mut self) -> Settings {
        let within = NodePortAddresses::Within(vec![range(Family::V4, HELD_IP, 3)]);
        let node_port_addresses = self.pick(&[
            NodePortAddresses::All,
            NodePortAddresses::All,
            NodePortAddresses::Primary,
            within,
        ]);
        Settings { node_port_addresses, masquerade_all: self.one_in(6), ..Settings::default() }
    }

    pub fn cluster(&mut self, has_policies: bool) -> Cluster {
        let mut objects = vec![self.node(true), self.node(false)];
        objects.extend((0..PODS).flat_map(|index| [self.pod(index, true), self.pod(index, false)]));
        objects.extend((0..SERVICES).map(|index| self.service(index)));
        objects.extend((0..3 * SERVICES).map(|index| self.slice(index)));
        objects.extend(self.0.bool().then(service_cidr));
        objects.extend(self.0.bool().then(|| self.namespace(NAMESPACES[0])));
        objects
            .extend((0..POLICIES).filter(|_| has_policies).map(|index| self.network_policy(index)));
        objects.extend((0..REDIRECTS).map(|index| self.redirect(index)));
        objects.into_iter().collect()
    }

    pub fn edit(&mut self, has_policies: bool) -> Update {
        let (pod, policy, namespace) =
            (self.0.u8(..PODS), self.0.u8(..POLICIES), self.pick(&NAMESPACES));
        let (service, slice) = (self.0.u8(..SERVICES), self.0.u8(..3 * SERVICES));
        let object = match self.0.u8(..if has_policies { 24 } else { 10 }) {
            0 => return Update::Put(self.node(true)),
            1 if self.one_in(3) => service_cidr(),
            1 => self.redirect(policy % REDIRECTS),
            2..5 => self.service(service),
            5..10 => self.slice(slice),
            10 => return Update::Put(self.node(false)),
            11..14 => return Update::Put(self.pod(pod, true)),
            14..17 => self.pod(pod, false),
            17..19 => self.namespace(namespace),
            _ => self.network_policy(policy),
        };
        if self.one_in(4) {
            Update::Delete(object.kind(), object.key())
        } else {
            Update::Put(object)
        }
    }

    fn zone(&mut self) -> Name {
        self.pick(&["east", "west"]).into()
    }

    fn node(&mut self, here: bool) -> Object {
        let pods = if here { local_pod_ip(0) } else { remote_pod_ip(0) };
        Object::from(Node {
            name: if here { NAME } else { OTHER_NODE }.into(),
            labels: self.labels(),
            zone: (!self.one_in(4)).then(|| self.zone()),
            pod_cidrs: Family::ALL.map(|family| range(family, pods, 3)).to_vec(),
            internal_ips: both(if here { NODE_IP } else { OTHER_NODE_IP }),
            local_addresses: if here { both(HELD_IP) } else { Vec::new() },
            ..Node::default()
        })
    }

    fn pod(&mut self, index: u8, here: bool) -> Object {
        let node = if here { NAME } else { OTHER_NODE };
        Object::from(Pod {
            key: Key::new(NAMESPACES[usize::from(index % 2)], format!("{node}-{index}")),
            ready: !self.one_in(4),
            labels: self.labels(),
            ports: self.container_ports().into(),
            node: Some(node.into()),
            ips: both(if here { local_pod_ip(index) } else { remote_pod_ip(index) }),
            ..Pod::default()
        })
    }

    fn policy(&mut self) -> Located<TrafficPolicy> {
        self.pick(&[TrafficPolicy::Cluster, TrafficPolicy::Cluster, TrafficPolicy::Local]).into()
    }

    pub fn external_ip(&mut self) -> IpAddr {
        ip(self.family(), self.pick(&EXTERNAL_IPS))
    }

    pub fn source_range(&mut self) -> IpNet {
        let around = self.pick(&[
            STRANGERS[0],
            STRANGERS[1],
            STRANGERS[4],
            NODE_IP,
            local_pod_ip(0),
            remote_pod_ip(1),
        ]);
        range(self.family(), around, self.pick(&[0, 1, 2, 2, 3, 3, 3, 4, 4]))
    }

    fn service(&mut self, index: u8) -> Object {
        let mut ports = Vec::<ServicePort>::new();
        for name in ["a", "b", "c"] {
            let (protocol, port) = (self.protocol_of(name), self.pick(&PORTS));
            let node_port = (!self.one_in(4)).then(|| self.pick(&NODE_PORTS));
            // The API server refuses a Service that clashes with itself.
            if !ports.iter().any(|other| {
                other.protocol == protocol && (other.port == port || other.node_port == node_port)
            }) {
                ports.push(ServicePort {
                    name: name.into(),
                    protocol,
                    port,
                    node_port,
                    ..ServicePort::default()
                });
            }
        }
        let mut cluster_ips = both([10, 96, 0, if self.one_in(10) { 1 } else { 1 + index }]);
        cluster_ips.retain(|_| !self.one_in(6));
        Object::from(Service {
            key: Key::new("a", format!("service-{index}")),
            created: Some(self.0.i64(0..3)),
            kind: self.pick(&[
                ServiceType::ClusterIp,
                ServiceType::NodePort,
                ServiceType::LoadBalancer,
                ServiceType::LoadBalancer,
            ]),
            other_proxy: self.one_in(12),
            cluster_ips,
            ports,
            external_ips: self.some(2, |random| random.external_ip().into()),
            ingress: self.some(4, |random| Ingress {
                ip: random.external_ip(),
                location: Location::default(),
                proxied: random.one_in(8),
            }),
            source_ranges: self.some(5, |random| random.source_range().into()),
            internal_policy: self.policy(),
            external_policy: self.policy(),
            affinity: self.one_in(6).then(|| 100.into()),
            ..Service::default()
        })
    }

    fn protocol_of(&mut self, port_name: &str) -> Protocol {
        match port_name {
            _ if self.one_in(10) => self.pick(&Protocol::ALL),
            "a" => Protocol::Tcp,
            "b" => Protocol::Udp,
            _ => Protocol::Sctp,
        }
    }

    /// An address that can be a backend, and its node.
    fn backend(&mut self) -> ([u8; 4], Option<&'static str>) {
        let index = self.0.u8(..PODS);
        match self.0.u8(..11) {
            0 => (NODE_IP, Some(NAME)),
            1 => (OTHER_NODE_IP, Some(OTHER_NODE)),
            2 => ([203, 0, 113, 50], None),
            3..7 => (local_pod_ip(index), Some(NAME)),
            _ => (remote_pod_ip(index), Some(OTHER_NODE)),
        }
    }

    fn slice(&mut self, index: u8) -> Object {
        let (family, hinted) = (self.family(), self.one_in(3));
        let endpoints = self.some(5, |random| {
            let (address, node) = random.backend();
            let (serving, terminating) = (!random.one_in(5), random.one_in(4));
            let hints = Hints {
                nodes: random.some(1, |random| random.pick(&[NAME, OTHER_NODE]).into()),
                zones: vec![random.zone()],
            };
            Endpoint {
                ready: (serving && !terminating) || random.one_in(10),
                serving,
                terminating,
                node: node.map(Name::from),
                hints: hinted.then(|| hints.into()),
                ..Endpoint::at(ip(family, address))
            }
        });
        let ports = ["a", "b", "c"].map(|name| SlicePort {
            name: name.into(),
            protocol: self.protocol_of(name),
            port: self.pick(&BACKEND_PORTS),
        });
        let service = if self.one_in(10) { self.0.u8(..SERVICES) } else { index % SERVICES };
        Object::from(EndpointSlice {
            key: Key::new("a", format!("slice-{index}")),
            service: format!("service-{service}").into(),
            family,
            ports: ports.to_vec(),
            endpoints,
            ..EndpointSlice::default()
        })
    }

    pub fn source(&mut self, family: Family) -> IpAddr {
        let index = self.0.u8(..PODS);
        let stranger = self.pick(&STRANGERS);
        ip(
            family,
            self.pick(&[
                local_pod_ip(index),
                local_pod_ip(index),
                remote_pod_ip(index),
                NODE_IP,
                stranger,
                stranger,
            ]),
        )
    }

    /// Mostly a frontend of the cluster, and else something near one.
    pub fn target(&mut self, cluster: &Cluster, family: Family) -> (IpAddr, u16, Protocol) {
        let ports = cluster
            .services()
            .flat_map(|service| service.ports.iter().map(move |port| (service, port)));
        let all: Vec<_> =
            ports.flat_map(|(service, port)| services::frontends(service, port, family)).collect();
        if self.one_in(8) {
            return (ip(family, REDIRECTED_IP), self.pick(&PORTS), self.pick(&Protocol::ALL));
        }
        if all.is_empty() || self.one_in(5) {
            let (external, service) = (self.pick(&EXTERNAL_IPS), self.0.u8(1..SERVICES + 3));
            let address =
                self.pick(&[external, [10, 96, 0, service], local_pod_ip(1), remote_pod_ip(1)]);
            return (ip(family, address), self.pick(&PORTS), self.pick(&Protocol::ALL));
        }
        let frontend = self.pick(&all);
        let node_address = ip(family, self.pick(&[NODE_IP, HELD_IP]));
        (frontend.address.unwrap_or(node_address), frontend.port, frontend.service_port.protocol)
    }
}

fn service_cidr() -> Object {
    let cidrs = Family::ALL.map(|family| range(family, [10, 96, 0, 0], 2)).to_vec();
    ServiceCidr { name: "all".into(), cidrs, ..ServiceCidr::default() }.into()
}
