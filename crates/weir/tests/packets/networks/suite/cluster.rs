//! The cluster that is probed, with its addresses where the network under test would have them.

use std::net::{IpAddr, SocketAddr};

use serde_json::{Value, json};
use weir_lab::Preset;
use weir_model::Family;

pub const PORT: u16 = 80;
pub const BACKEND_PORT: u16 = 8080;
pub const DNS_PORT: u16 = 53;
pub const HOST_PORT: u16 = 8888;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Node {
    A = 1,
    B = 2,
}

impl Node {
    pub const ALL: [Self; 2] = [Self::A, Self::B];

    pub fn name(self) -> &'static str {
        match self {
            Self::A => "node-a",
            Self::B => "node-b",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pod {
    pub name: &'static str,
    pub node: Node,
    /// The last part of its addresses. On AWS, an odd one is on the second ENI.
    host: u8,
}

pub const WEB_A: Pod = Pod { name: "web-a", node: Node::A, host: 11 };
pub const WEB_B: Pod = Pod { name: "web-b", node: Node::B, host: 11 };
pub const CLIENT_A: Pod = Pod { name: "client-a", node: Node::A, host: 12 };
pub const CLIENT_B: Pod = Pod { name: "client-b", node: Node::B, host: 13 };
/// A NetworkPolicy lets only [`CLIENT_A`] reach it.
pub const DNS: Pod = Pod { name: "dns", node: Node::B, host: 14 };
/// k3s's pod that forwards the port of [`REMOTE`].
const SERVICE_LB: Pod = Pod { name: "svclb", node: Node::A, host: 16 };

/// Who answers for a Service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Pod(Pod),
    /// A hostNetwork pod.
    Node(Node),
    Outside,
}

impl Backend {
    /// What its servers call themselves.
    pub fn reported(self) -> String {
        match self {
            Self::Pod(pod) => format!("default/{}", pod.name),
            Self::Node(node) => format!("node:{}", node.name()),
            Self::Outside => "outside".into(),
        }
    }
}

/// Each has one backend, so that one try shows where a flow lands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Service {
    pub name: &'static str,
    /// The last part of its addresses and ports.
    id: u8,
    pub backend: Backend,
}

const fn service(name: &'static str, id: u8, backend: Backend) -> Service {
    Service { name, id, backend }
}

/// The names are as node A sees them.
pub const NEAR: Service = service("near", 1, Backend::Pod(WEB_A));
pub const REMOTE: Service = service("remote", 2, Backend::Pod(WEB_B));
pub const HOST_NEAR: Service = service("host-near", 3, Backend::Node(Node::A));
pub const HOST_REMOTE: Service = service("host-remote", 4, Backend::Node(Node::B));
/// With `externalTrafficPolicy: Local`.
pub const LOCAL: Service = service("local", 5, Backend::Pod(WEB_A));
/// Its source ranges are the office and the nodes.
pub const RANGED: Service = service("ranged", 6, Backend::Pod(WEB_B));
pub const EXTERNAL: Service = service("external", 7, Backend::Outside);
pub const KUBE_DNS: Service = service("kube-dns", 10, Backend::Pod(DNS));
const SERVICES: [Service; 8] =
    [NEAR, REMOTE, HOST_NEAR, HOST_REMOTE, LOCAL, RANGED, EXTERNAL, KUBE_DNS];

impl Service {
    pub fn port(self) -> u16 {
        if self == KUBE_DNS { DNS_PORT } else { PORT }
    }

    fn node_port(self) -> u16 {
        30000 + u16::from(self.id)
    }

    pub fn health_port(self) -> u16 {
        31000 + u16::from(self.id)
    }

    fn namespace(self) -> &'static str {
        if self == KUBE_DNS { "kube-system" } else { "default" }
    }
}

/// The addresses of one family.
#[derive(Clone, Copy)]
pub struct Addresses {
    pub network: &'static str,
    pub family: Family,
}

impl Addresses {
    fn text(self, v4: &str, v6: &str) -> String {
        (if self.family == Family::V4 { v4 } else { v6 }).into()
    }

    /// The prefixes lack only the last part.
    pub fn ip(self, v4: &str, v6: &str, host: u8) -> IpAddr {
        format!("{}{host}", self.text(v4, v6)).parse().unwrap()
    }

    fn on_lan(self, host: u8) -> IpAddr {
        match self.network {
            "lan-in-service-cidr" => self.ip("10.100.0.", "fd00:10:96::1:", host),
            _ => self.ip("172.18.0.", "fd00:172:18::", host),
        }
    }

    pub fn node(self, node: Node) -> IpAddr {
        self.on_lan(10 + node as u8)
    }

    /// A node's `ExternalIP`, in the networks that give it one.
    pub fn public(self, node: Node) -> Option<IpAddr> {
        matches!(self.network, "k3s-servicelb" | "private-public")
            .then(|| self.ip("172.19.0.", "fd00:172:19::", 10 + node as u8))
    }

    /// A machine on the nodes' subnet.
    pub fn neighbour(self) -> IpAddr {
        self.on_lan(50)
    }

    pub fn pod(self, pod: Pod) -> IpAddr {
        let n = pod.node as u8;
        match self.network {
            "aws" | "azure" => self.on_lan(80 + 20 * n + pod.host),
            "calico-ipip" | "calico-vxlan" => {
                self.ip(&format!("10.250.{n}."), &format!("fd00:10:250:{n}::"), pod.host)
            }
            _ => self.ip(&format!("10.244.{n}."), &format!("fd00:10:244:{n}::"), pod.host),
        }
    }

    /// What kube-proxy is told that the pods' range is.
    pub fn pool(self) -> String {
        match self.network {
            "calico-ipip" | "calico-vxlan" => self.text("10.250.0.0/16", "fd00:10:250::/48"),
            _ => self.text("10.244.0.0/16", "fd00:10:244::/48"),
        }
    }

    pub fn world(self) -> IpAddr {
        self.ip("203.0.113.", "2001:db8:113::", 9)
    }

    pub fn office(self, via: Node) -> IpAddr {
        self.ip("192.0.2.", "2001:db8:2::", via as u8)
    }

    /// An outside host that no source range holds.
    pub fn stranger(self) -> IpAddr {
        self.ip("203.0.113.", "2001:db8:113::", 77)
    }

    pub fn cluster_ip(self, service: Service) -> SocketAddr {
        SocketAddr::new(self.ip("10.96.0.", "fd00:10:96::", service.id), service.port())
    }

    pub fn node_port(self, node: Node, service: Service) -> SocketAddr {
        SocketAddr::new(self.node(node), service.node_port())
    }

    pub fn balancer(self, service: Service) -> Option<SocketAddr> {
        let address = match self.network {
            _ if service == KUBE_DNS => return None,
            // Its balancers have names, and call node ports.
            "aws" => return None,
            "metallb" | "kube-vip" => self.on_lan(200 + service.id),
            // The nodes' own addresses serve one Service on each port.
            "k3s-servicelb" => self.public(Node::A).filter(|_| service == REMOTE)?,
            _ => self.ip("198.51.100.", "2001:db8:100::", service.id),
        };
        Some(SocketAddr::new(address, PORT))
    }

    fn backend(self, backend: Backend) -> IpAddr {
        match backend {
            Backend::Pod(pod) => self.pod(pod),
            Backend::Node(node) => self.node(node),
            Backend::Outside => self.world(),
        }
    }

    /// The lab's own range is there for the nodes whose default route has a second address as its source.
    fn source_ranges(self) -> [String; 3] {
        [
            self.text("192.0.2.0/24", "2001:db8:2::/64"),
            ipnet::IpNet::from(self.node(Node::A)).to_string(),
            self.text("198.18.124.130/32", "fd77:6569:7200::82/128"),
        ]
    }
}

pub struct Cluster {
    pub preset: Preset,
    pub stacks: Vec<Addresses>,
}

impl Cluster {
    pub fn of(preset: Preset) -> Self {
        let families =
            Family::ALL.into_iter().filter(|&it| it == Family::V4 || preset.is_dual_stack());
        Self {
            preset,
            stacks: families.map(|family| Addresses { network: preset.name, family }).collect(),
        }
    }

    /// Portmap's rules can alter any flow, so with them everywhere no network would try the short cut.
    pub fn has_host_port(&self) -> bool {
        ["host-port", "k3s-servicelb", "canal", "calico-ipip", "aws", "firewalld"]
            .contains(&self.preset.name)
    }

    /// As a real API server would give them.
    pub fn objects(&self) -> Vec<Value> {
        let service_lb = (self.preset.name == "k3s-servicelb").then_some(SERVICE_LB);
        let pods = [WEB_A, WEB_B, CLIENT_A, CLIENT_B, DNS].into_iter().chain(service_lb);
        let cidrs = self.each(|it| it.text("10.96.0.0/12", "fd00:10:96::/108"));
        let named = |name| json!({"matchLabels": {"name": name}});
        let mut objects = vec![
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "default"}}),
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "kube-system"}}),
            json!({
                "apiVersion": "networking.k8s.io/v1", "kind": "ServiceCIDR",
                "metadata": {"name": "kubernetes"}, "spec": {"cidrs": cidrs},
            }),
            json!({
                "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
                "metadata": {"name": "dns", "namespace": "default"},
                "spec": {
                    "podSelector": named(DNS.name), "policyTypes": ["Ingress"],
                    "ingress": [{"from": [{"podSelector": named(CLIENT_A.name)}]}],
                },
            }),
        ];
        objects.extend(Node::ALL.map(|node| self.node(node)));
        objects.extend(pods.map(|pod| self.pod(pod)));
        for service in SERVICES {
            objects.push(self.service(service));
            objects.extend(self.stacks.iter().map(|&stack| slice(stack, service)));
        }
        for (serial, object) in objects.iter_mut().enumerate() {
            object["metadata"]["resourceVersion"] = "1".into();
            object["metadata"]["uid"] = format!("00000000-0000-4000-8000-{serial:012}").into();
        }
        objects
    }

    fn each<T>(&self, of: impl Fn(Addresses) -> T) -> Vec<T> {
        self.stacks.iter().copied().map(of).collect()
    }

    fn node(&self, node: Node) -> Value {
        let n = node as u8;
        let internal = self.each(|it| json!({"type": "InternalIP", "address": it.node(node)}));
        let external =
            self.each(|it| Some(json!({"type": "ExternalIP", "address": it.public(node)?})));
        let cidrs =
            self.each(|it| it.text(&format!("10.244.{n}.0/24"), &format!("fd00:10:244:{n}::/64")));
        let spec = match self.preset.name {
            "aws" | "azure" => json!({}),
            _ => json!({"podCIDR": cidrs[0], "podCIDRs": cidrs}),
        };
        json!({
            "apiVersion": "v1", "kind": "Node", "metadata": {"name": node.name()}, "spec": spec,
            "status": {"addresses": Vec::from_iter(internal.into_iter().chain(external.into_iter().flatten()))},
        })
    }

    fn pod(&self, pod: Pod) -> Value {
        let mut labels = json!({"name": pod.name});
        let port = match pod {
            SERVICE_LB => {
                labels["svccontroller.k3s.cattle.io/svcname"] = REMOTE.name.into();
                labels["svccontroller.k3s.cattle.io/svcnamespace"] = REMOTE.namespace().into();
                json!({"containerPort": PORT, "hostPort": PORT})
            }
            WEB_A if self.has_host_port() => {
                json!({"containerPort": BACKEND_PORT, "hostPort": HOST_PORT})
            }
            _ => json!({"containerPort": BACKEND_PORT}),
        };
        let ips = self.each(|it| it.pod(pod));
        json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {"name": pod.name, "namespace": "default", "labels": labels},
            "spec": {"nodeName": pod.node.name(), "containers": [{"name": "app", "image": "app", "ports": ports(port)}]},
            "status": {
                "phase": "Running", "conditions": [{"type": "Ready", "status": "True"}],
                "podIP": ips[0], "podIPs": Vec::from_iter(ips.iter().map(|ip| json!({"ip": ip}))),
            },
        })
    }

    fn service(&self, service: Service) -> Value {
        let ips = self.each(|it| it.cluster_ip(service).ip());
        let port = json!({"port": service.port(), "targetPort": BACKEND_PORT, "nodePort": service.node_port()});
        let mut spec = json!({
            "type": "LoadBalancer", "clusterIP": ips[0], "clusterIPs": ips,
            "ipFamilies": self.each(|it| it.family.to_string()), "ports": ports(port), "sessionAffinity": "None",
            "internalTrafficPolicy": "Cluster", "externalTrafficPolicy": "Cluster",
        });
        if service == LOCAL {
            spec["externalTrafficPolicy"] = "Local".into();
            spec["healthCheckNodePort"] = service.health_port().into();
        }
        if service == RANGED {
            spec["loadBalancerSourceRanges"] =
                self.each(Addresses::source_ranges).as_flattened().into();
        }
        let ingress =
            self.each(|it| Some(json!({"ip": it.balancer(service)?.ip(), "ipMode": "VIP"})));
        json!({
            "apiVersion": "v1", "kind": "Service",
            "metadata": {"name": service.name, "namespace": service.namespace()}, "spec": spec,
            "status": {"loadBalancer": {"ingress": Vec::from_iter(ingress.into_iter().flatten())}},
        })
    }
}

fn slice(stack: Addresses, service: Service) -> Value {
    let mut endpoint = json!({
        "addresses": [stack.backend(service.backend)],
        "conditions": {"ready": true, "serving": true, "terminating": false},
    });
    if let Backend::Pod(Pod { node, .. }) | Backend::Node(node) = service.backend {
        endpoint["nodeName"] = node.name().into();
    }
    json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice",
        "metadata": {
            "name": format!("{}-{}", service.name, stack.family).to_lowercase(),
            "namespace": service.namespace(), "labels": {"kubernetes.io/service-name": service.name},
        },
        "addressType": stack.family.to_string(), "ports": ports(json!({"port": BACKEND_PORT})),
        "endpoints": [endpoint],
    })
}

/// The port in TCP and in UDP.
fn ports(port: Value) -> [Value; 2] {
    ["TCP", "UDP"].map(|protocol| {
        let mut port = port.clone();
        (port["name"], port["protocol"]) = (protocol.to_lowercase().into(), protocol.into());
        port
    })
}
