//! The dual-stack cluster that most tests share, and Services to put in it.

use std::net::{IpAddr, SocketAddr};

use serde_json::{Value, json};
use weir_model::Family;

pub const A: &str = "node-a";
pub const B: &str = "node-b";
/// Every Service has this port in TCP, UDP and SCTP, and every backend has the next.
pub const PORT: u16 = 80;
pub const BACKEND_PORT: u16 = 8080;

/// One address in each family.
#[derive(Clone, Copy, Debug)]
pub struct Dual([IpAddr; 2]);

impl Dual {
    pub fn new(v4: &str, v6: &str) -> Self {
        Self([v4.parse().unwrap(), v6.parse().unwrap()])
    }

    pub fn ip(self, family: Family) -> IpAddr {
        family.first(self.0).unwrap()
    }

    pub fn at(self, family: Family, port: u16) -> SocketAddr {
        SocketAddr::new(self.ip(family), port)
    }
}

fn number(node: &str) -> u8 {
    if node == A { 1 } else { 2 }
}

pub fn node_ip(node: &str) -> Dual {
    let n = number(node);
    Dual::new(&format!("172.18.0.1{n}"), &format!("fd00:172:18::1{n}"))
}

/// A node's `ExternalIP`.
pub fn second_node_ip(node: &str) -> Dual {
    let n = number(node);
    Dual::new(&format!("172.19.0.1{n}"), &format!("fd00:172:19::1{n}"))
}

/// What the lab gives a node on its pods' side: the first address of its `podCIDR`.
pub fn gateway(node: &str) -> Dual {
    let n = number(node);
    Dual::new(&format!("10.244.{n}.1"), &format!("fd00:10:244:{n}::1"))
}

/// Outside clients in two ranges, which [`OFFICE`] and [`CAFE`] list.
pub fn office(host: u8) -> Dual {
    Dual::new(&format!("192.168.77.{host}"), &format!("2001:db8:77::{host}"))
}

pub fn cafe(host: u8) -> Dual {
    Dual::new(&format!("192.168.79.{host}"), &format!("2001:db8:79::{host}"))
}

pub const OFFICE: [&str; 2] = ["192.168.77.0/24", "2001:db8:77::/64"];
pub const CAFE: [&str; 2] = ["192.168.79.0/24", "2001:db8:79::/64"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pod {
    pub name: &'static str,
    pub node: &'static str,
    /// The last part of its addresses. A hostNetwork pod has none.
    pub host: Option<u8>,
}

pub const WEB_A: Pod = Pod { name: "web-a", node: A, host: Some(10) };
pub const WEB_A2: Pod = Pod { name: "web-a2", node: A, host: Some(12) };
pub const WEB_B: Pod = Pod { name: "web-b", node: B, host: Some(10) };
pub const CLIENT_A: Pod = Pod { name: "client-a", node: A, host: Some(11) };
pub const CLIENT_B: Pod = Pod { name: "client-b", node: B, host: Some(11) };
pub const HOST_A: Pod = Pod { name: "host-a", node: A, host: None };
pub const HOST_B: Pod = Pod { name: "host-b", node: B, host: None };
pub const PODS: [Pod; 7] = [WEB_A, WEB_A2, WEB_B, CLIENT_A, CLIENT_B, HOST_A, HOST_B];

impl Pod {
    pub fn ips(self) -> Dual {
        let n = number(self.node);
        let own =
            |host| Dual::new(&format!("10.244.{n}.{host}"), &format!("fd00:10:244:{n}::{host}"));
        self.host.map_or(node_ip(self.node), own)
    }

    /// What its servers call themselves.
    pub fn reported(self) -> String {
        self.host.map_or(format!("node:{}", self.node), |_| format!("default/{}", self.name))
    }

    pub fn object(self) -> Value {
        let ports = ["TCP", "UDP"]
            .map(|protocol| json!({"containerPort": BACKEND_PORT, "protocol": protocol}));
        json!({
            "apiVersion": "v1", "kind": "Pod", "metadata": {"name": self.name},
            "spec": {
                "nodeName": self.node, "hostNetwork": self.host.is_none(),
                "containers": [{"name": "app", "image": "app", "ports": ports}],
            },
            "status": {"podIPs": self.ips().0.map(|ip| json!({"ip": ip}))},
        })
    }
}

/// A dual-stack LoadBalancer with every kind of frontend, and slices of its own.
#[derive(Clone, Debug)]
pub struct Service {
    /// The last part of each of its addresses and ports.
    id: u8,
    ready: Vec<Pod>,
    draining: Vec<Pod>,
    backend_port: u16,
    spec: Value,
}

impl Service {
    pub fn new(id: u8, ready: &[Pod]) -> Self {
        Self {
            id,
            ready: ready.into(),
            draining: Vec::new(),
            backend_port: BACKEND_PORT,
            spec: json!({}),
        }
    }

    pub fn backends(&self, ready: &[Pod]) -> Self {
        Self { ready: ready.into(), ..self.clone() }
    }

    /// Endpoints that are terminating and still serving.
    pub fn draining(&self, draining: &[Pod]) -> Self {
        Self { draining: draining.into(), ..self.clone() }
    }

    pub fn backend_port(&self, backend_port: u16) -> Self {
        Self { backend_port, ..self.clone() }
    }

    pub fn external_local(&self) -> Self {
        self.set("externalTrafficPolicy", "Local").set("healthCheckNodePort", self.health_port())
    }

    pub fn internal_local(&self) -> Self {
        self.set("internalTrafficPolicy", "Local")
    }

    pub fn ranges(&self, ranges: &[&str]) -> Self {
        self.set("loadBalancerSourceRanges", ranges)
    }

    pub fn affinity(&self, seconds: u32) -> Self {
        let config = json!({"clientIP": {"timeoutSeconds": seconds}});
        self.set("sessionAffinity", "ClientIP").set("sessionAffinityConfig", config)
    }

    fn set(&self, field: &str, value: impl Into<Value>) -> Self {
        let mut service = self.clone();
        service.spec[field] = value.into();
        service
    }

    pub fn name(&self) -> String {
        format!("service-{}", self.id)
    }

    fn ips(&self, v4: &str, v6: &str) -> Dual {
        Dual::new(&format!("{v4}.{}", self.id), &format!("{v6}::{}", self.id))
    }

    pub fn cluster_ip(&self, family: Family) -> SocketAddr {
        self.ips("10.96.0", "fd00:10:96").at(family, PORT)
    }

    pub fn balancer(&self, family: Family) -> SocketAddr {
        self.ips("198.51.100", "2001:db8:100").at(family, PORT)
    }

    pub fn external_ip(&self, family: Family) -> SocketAddr {
        self.ips("203.0.113", "2001:db8:113").at(family, PORT)
    }

    pub fn node_port(&self, node: &str, family: Family) -> SocketAddr {
        node_ip(node).at(family, 30000 + u16::from(self.id))
    }

    pub fn health_port(&self) -> u16 {
        31000 + u16::from(self.id)
    }

    /// The frontends that the external policy governs.
    pub fn external_frontends(&self, node: &str, family: Family) -> [SocketAddr; 3] {
        [self.balancer(family), self.external_ip(family), self.node_port(node, family)]
    }

    pub fn frontends(&self, node: &str, family: Family) -> [SocketAddr; 4] {
        let [a, b, c] = self.external_frontends(node, family);
        [self.cluster_ip(family), a, b, c]
    }

    fn objects(&self) -> Vec<Value> {
        let both = |frontend: fn(&Self, Family) -> SocketAddr| {
            Family::ALL.map(|family| frontend(self, family).ip())
        };
        let ports = |rest: Value| {
            ["TCP", "UDP", "SCTP"].map(|protocol| {
                let mut port = rest.clone();
                (port["name"], port["protocol"]) =
                    (protocol.to_lowercase().into(), protocol.into());
                port
            })
        };
        let mut spec = self.spec.clone();
        spec["type"] = "LoadBalancer".into();
        spec["clusterIPs"] = json!(both(Self::cluster_ip));
        spec["externalIPs"] = json!(both(Self::external_ip));
        spec["ports"] =
            json!(ports(json!({"port": PORT, "nodePort": self.node_port(A, Family::V4).port()})));
        let service = json!({
            "apiVersion": "v1", "kind": "Service", "metadata": {"name": self.name()}, "spec": spec,
            "status": {"loadBalancer": {"ingress": both(Self::balancer).map(|ip| json!({"ip": ip}))}},
        });
        let slice = |family: Family| {
            let pods = (self.ready.iter().map(|pod| (pod, true)))
                .chain(self.draining.iter().map(|pod| (pod, false)));
            let endpoints = pods.map(|(pod, ready)| {
                json!({
                    "addresses": [pod.ips().ip(family)], "nodeName": pod.node,
                    "conditions": {"ready": ready, "serving": true, "terminating": !ready},
                })
            });
            json!({
                "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice",
                "metadata": {
                    "name": format!("{}-{family}", self.name()).to_lowercase(),
                    "labels": {"kubernetes.io/service-name": self.name()},
                },
                "addressType": family.to_string(), "ports": ports(json!({"port": self.backend_port})),
                "endpoints": endpoints.collect::<Vec<_>>(),
            })
        };
        [service].into_iter().chain(Family::ALL.map(slice)).collect()
    }
}

fn node(name: &str) -> Value {
    let n = number(name);
    let addresses = [("InternalIP", node_ip(name)), ("ExternalIP", second_node_ip(name))]
        .map(|(kind, ips)| ips.0.map(|ip| json!({"type": kind, "address": ip})));
    json!({
        "apiVersion": "v1", "kind": "Node", "metadata": {"name": name},
        "spec": {"podCIDRs": [format!("10.244.{n}.0/24"), format!("fd00:10:244:{n}::/64")]},
        "status": {"addresses": addresses.as_flattened()},
    })
}

/// A `List` whose first two items are the nodes.
pub fn list(pods: &[Pod], services: &[&Service]) -> Value {
    let items = ([A, B].map(node).into_iter())
        .chain(pods.iter().map(|pod| pod.object()))
        .chain(services.iter().flat_map(|service| service.objects()));
    json!({"apiVersion": "v1", "kind": "List", "items": items.collect::<Vec<_>>()})
}
