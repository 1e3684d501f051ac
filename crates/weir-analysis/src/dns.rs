//! Where cluster DNS is.

use std::net::SocketAddr;

use weir_model::{Cluster, Key, Pod, Protocol, RedirectId};

use crate::backends::{self, Backend};
use crate::redirects::Resolutions;

/// What most distributions call it, and then what the others do.
pub(crate) const SERVICES: [(&str, &str); 4] = [
    (NAMESPACE, "kube-dns"),
    (NAMESPACE, "coredns"),
    (NAMESPACE, "rke2-coredns-rke2-coredns"),
    ("openshift-dns", "dns-default"),
];
pub(crate) const NAMESPACE: &str = "kube-system";
pub(crate) const LABEL: (&str, &str) = ("k8s-app", "kube-dns");
pub(crate) const PORT: u16 = 53;
pub(crate) const PROTOCOLS: [Protocol; 2] = [Protocol::Udp, Protocol::Tcp];
pub const ASSUMPTION: &str = "the input has no cluster DNS, so it is assumed to be the k8s-app=kube-dns pods of kube-system, on port 53";

pub(crate) struct Dns<'a> {
    pub service: Key,
    /// The backends of queries, for each of [`PROTOCOLS`].
    pub backends: [Vec<Backend<'a>>; 2],
}

impl<'a> Dns<'a> {
    /// The redirect that takes `pod`'s queries on its node, and their backends then.
    pub fn redirected<'r>(
        &self,
        cluster: &'a Cluster,
        resolutions: &'r Resolutions,
        pod: &Pod,
        protocol: Protocol,
    ) -> Option<(&'r RedirectId, Vec<Backend<'a>>)> {
        let redirects = &resolutions.get(pod.node.as_ref()?)?.redirects;
        let mut ips = cluster.service(&self.service)?.cluster_ips.iter();
        let redirect = ips.find_map(|&ip| redirects.get(&(SocketAddr::new(ip, PORT), protocol)))?;
        let backends = redirect
            .backends
            .iter()
            .map(|it| Backend { address: it.address, pod: cluster.pod_at(it.address.ip()) });
        (!redirect.skipped.contains(&pod.key)).then(|| (&redirect.policy, backends.collect()))
    }

    /// `None` unless the input has the Service, and a backend for its UDP port.
    pub fn of(cluster: &'a Cluster, service: &Key) -> Option<Self> {
        let service = cluster.service(service)?;
        let backends = PROTOCOLS.map(|protocol| {
            let ports =
                service.ports.iter().filter(|it| (it.protocol, it.port) == (protocol, PORT));
            Vec::from_iter(ports.flat_map(|port| backends::behind(cluster, service, port)))
        });
        (!backends[0].is_empty()).then(|| Self { service: service.key.clone(), backends })
    }

    /// By its Service, else by the label of its pods.
    pub fn find(cluster: &'a Cluster) -> Option<Self> {
        let by_service = SERVICES
            .iter()
            .filter_map(|&(namespace, name)| Self::of(cluster, &Key::new(namespace, name)));
        let by_label = Self {
            service: Key::new(NAMESPACE, LABEL.1),
            backends: PROTOCOLS.map(|_| {
                let pods = cluster.pods_in(NAMESPACE).filter(|pod| !pod.finished);
                let pods =
                    pods.filter(|pod| pod.labels.get(LABEL.0).is_some_and(|it| it == LABEL.1));
                let at = |pod: &'a Pod| {
                    pod.ips.iter().map(move |&ip| Backend {
                        address: SocketAddr::new(ip, PORT),
                        pod: Some(pod),
                    })
                };
                pods.flat_map(at).collect()
            }),
        };
        by_service.chain([by_label]).find(|dns| !dns.backends[0].is_empty())
    }
}
