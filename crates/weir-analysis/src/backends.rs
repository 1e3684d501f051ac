//! Where a Service port may lead, from any node.

use std::net::SocketAddr;

use itertools::Itertools;
use weir_model::services::{Endpoints, Viewpoint, headless};
use weir_model::{Cluster, Family, Key, Pod, Service, ServicePort, TrafficPolicy};

use crate::workload_of;

pub(crate) struct Backend<'a> {
    pub address: SocketAddr,
    pub pod: Option<&'a Pod>,
}

pub(crate) fn behind<'a>(
    cluster: &'a Cluster,
    service: &Service,
    port: &ServicePort,
) -> Vec<Backend<'a>> {
    if service.headless && cluster.slices_of(&service.key).next().is_none() {
        let backend = |headless::Record { ip, pod }| {
            Some(Backend { address: SocketAddr::new(ip, port.target_on(pod?)?), pod })
        };
        return headless::records(cluster, service).into_iter().filter_map(backend).collect();
    }
    let mut backends = Vec::new();
    for family in Family::ALL {
        // No hint names this node, so none narrows the set.
        let view = Viewpoint { node: "", zone: None };
        let endpoints = Endpoints::of(cluster, &service.key, port, family, view);
        backends.extend(endpoints.set(TrafficPolicy::Cluster).map(|candidate| {
            let named = candidate
                .endpoint
                .pod
                .clone()
                .and_then(|name| cluster.pod(&Key::new(service.key.namespace.clone(), name)));
            let pod = cluster.pod_at(candidate.address.ip()).or(named);
            Backend { address: candidate.address, pod }
        }));
    }
    backends
}

/// As `shop/web:8080`, or by address where no pod is known. Replicas count once.
pub(crate) fn names(cluster: &Cluster, service: &Service, port: &ServicePort) -> Vec<String> {
    let name = |backend: Backend| match backend.pod {
        Some(pod) => format!("{}:{}", workload_of(pod), backend.address.port()),
        None => backend.address.to_string(),
    };
    behind(cluster, service, port).into_iter().map(name).sorted().dedup().collect()
}
