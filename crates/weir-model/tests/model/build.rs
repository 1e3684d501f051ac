//! Short ways to write objects. Everything is in the namespace `ns`.

use std::net::IpAddr;

use ipnet::IpNet;
use weir_model::trace::{Trace, resolve, trace};
use weir_model::*;

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

pub fn ips(text: &str) -> Vec<IpAddr> {
    text.split_whitespace().map(ip).collect()
}

pub fn nets(text: &str) -> Vec<IpNet> {
    text.split_whitespace().map(|net| net.parse().unwrap()).collect()
}

pub fn ranges(text: &str) -> Vec<Located<IpNet>> {
    nets(text).into_iter().map(Located::from).collect()
}

pub fn key(name: &str) -> Key {
    Key::new("ns", name)
}

pub fn node(name: &str, addresses: &str, pod_cidrs: &str) -> Node {
    Node {
        name: name.into(),
        internal_ips: ips(addresses),
        pod_cidrs: nets(pod_cidrs),
        ..Node::default()
    }
}

/// A ready pod, labelled `app` with its name up to the first dash. An empty `node` is none.
pub fn pod(name: &str, node: &str, addresses: &str) -> Pod {
    Pod {
        key: key(name),
        labels: [("app", name.split('-').next().unwrap())].into_iter().collect(),
        node: (!node.is_empty()).then(|| node.into()),
        ips: ips(addresses),
        ready: true,
        ..Pod::default()
    }
}

pub fn owned(pod: Pod, kind: Option<WorkloadKind>, name: &str) -> Pod {
    Pod { owner_ref: Some(OwnerRef { kind, name: name.into() }), ..pod }
}

pub fn workload(kind: WorkloadKind, name: &str) -> Workload {
    Workload::new(kind, pod(name, "", ""))
}

/// Port 80 to port 8080 of the pods labelled with its name.
pub fn service(name: &str, cluster_ips: &str) -> Service {
    let port =
        ServicePort { port: 80, target: Some(TargetPort::Number(8080)), ..Default::default() };
    Service {
        key: key(name),
        cluster_ips: ips(cluster_ips),
        ports: vec![port],
        selector: [("app", name)].into_iter().collect(),
        ..Service::default()
    }
}

/// `web`, at 10.96.0.1:80, load balancer 192.0.2.1:80, external IP 192.0.2.2:80 and node port 30080.
pub fn balancer() -> Service {
    let mut web = service("web", "10.96.0.1");
    web.kind = ServiceType::LoadBalancer;
    web.ports[0].node_port = Some(30080);
    web.ingress = vec![ingress("192.0.2.1")];
    web.external_ips = vec![ip("192.0.2.2").into()];
    web
}

pub fn ingress(address: &str) -> Ingress {
    Ingress { ip: ip(address), location: Location::default(), proxied: false }
}

/// An IPv4 slice with the unnamed TCP port 8080.
pub fn slice(name: &str, service: &str, endpoints: Vec<Endpoint>) -> EndpointSlice {
    EndpointSlice {
        key: key(name),
        service: service.into(),
        ports: vec![SlicePort { port: 8080, ..SlicePort::default() }],
        endpoints,
        ..EndpointSlice::default()
    }
}

/// Nodes `a`, `b` and `c`; `web-a` and `web-b` on the first two; `client-a` and `client-c`.
pub fn three_nodes() -> Vec<Object> {
    vec![
        node("a", "172.18.0.1", "10.244.1.0/24").into(),
        node("b", "172.18.0.2", "10.244.2.0/24").into(),
        node("c", "172.18.0.3", "10.244.3.0/24").into(),
        pod("web-a", "a", "10.244.1.10").into(),
        pod("web-b", "b", "10.244.2.10").into(),
        pod("client-a", "a", "10.244.1.20").into(),
        pod("client-c", "c", "10.244.3.20").into(),
    ]
}

/// [`three_nodes`] and `more`, which replace those of their names.
pub fn cluster_with(more: impl IntoIterator<Item = Object>) -> Cluster {
    let objects = three_nodes().into_iter().chain(more).collect();
    complete::complete(objects, Vec::new(), complete::Gaps::MakeUp)
}

/// `FROM TO` or `FROM TO VIA`.
pub fn query(text: &str) -> Query {
    let words: Vec<_> = text.split_whitespace().collect();
    let via = words.get(2).map(|&node| node.into());
    Query { from: words[0].parse().unwrap(), to: words[1].parse().unwrap(), via }
}

pub fn ask(cluster: &Cluster, settings: &Settings, flow: &str) -> Trace {
    trace(cluster, settings, &resolve(cluster, &query(flow)).unwrap())
}

/// One row's change to a table's object.
pub type Edit<T> = fn(&mut T);
