use std::net::IpAddr;

use ipnet::IpNet;

use crate::{Family, Key, Labels, Located, Location, Name, Pod, Protocol, Timestamp};

/// A Kubernetes Service.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Service {
    pub key: Key,
    pub location: Location,
    pub created: Option<Timestamp>,
    /// Read only by policies that select Services.
    pub labels: Labels,
    pub kind: ServiceType,
    /// `clusterIP: None`.
    pub headless: bool,
    /// Labelled `service.kubernetes.io/service-proxy-name`.
    pub other_proxy: bool,
    pub cluster_ips: Vec<IpAddr>,
    /// The families that `ipFamilies` and `ipFamilyPolicy` ask for. Read only to make up cluster
    /// IPs.
    pub families: Vec<Family>,
    pub ports: Vec<ServicePort>,
    pub external_ips: Vec<Located<IpAddr>>,
    /// The entries of `status.loadBalancer.ingress` that have an address.
    pub ingress: Vec<Ingress>,
    /// Those that parse, trimmed and with host bits cleared.
    pub source_ranges: Vec<Located<IpNet>>,
    /// Where the annotation `service.beta.kubernetes.io/load-balancer-source-ranges` is, which no
    /// proxy enforces.
    pub legacy_source_ranges: Option<Location>,
    /// The checks that the annotation `weir.dev/ignore` names.
    pub silenced: Box<[Name]>,
    pub internal_policy: Located<TrafficPolicy>,
    pub external_policy: Located<TrafficPolicy>,
    /// Seconds, under `sessionAffinity: ClientIP`.
    pub affinity: Option<Located<u32>>,
    pub health_check_node_port: Option<u16>,
    // The last three are read only to make up slices, and the selector by policies too.
    pub selector: Labels,
    pub publish_not_ready: bool,
    pub distribution: Option<Distribution>,
}

impl Service {
    /// Why no proxy of ours serves it, if so.
    pub fn why_ignored(&self) -> Option<&'static str> {
        if self.other_proxy {
            Some("is labelled for another proxy")
        } else if self.kind == ServiceType::ExternalName {
            Some("is of type ExternalName")
        } else if self.headless {
            Some("is headless")
        } else if self.cluster_ips.is_empty() {
            Some("has no cluster IP")
        } else {
            None
        }
    }

    /// Its cluster IP in a family that weir serves it in.
    pub fn served_ip(&self, family: Family) -> Option<IpAddr> {
        family.first(self.cluster_ips.iter().copied()).filter(|_| self.why_ignored().is_none())
    }

    /// The port on which this Service's load balancer asks each node for its local endpoints.
    pub fn health_port(&self) -> Option<u16> {
        let wanted = self.kind == ServiceType::LoadBalancer
            && self.external_policy.value == TrafficPolicy::Local
            && self.why_ignored().is_none();
        self.health_check_node_port.filter(|_| wanted)
    }
}

/// A Service's `spec.type`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ServiceType {
    #[default]
    ClusterIp,
    NodePort,
    LoadBalancer,
    ExternalName,
}

/// A Service's `internalTrafficPolicy` or `externalTrafficPolicy`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum TrafficPolicy {
    #[default]
    Cluster,
    Local,
}

/// A Service's `trafficDistribution`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Distribution {
    /// `PreferClose` or `PreferSameZone`.
    SameZone,
    SameNode,
}

/// One entry of a Service's `spec.ports`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ServicePort {
    pub name: Name,
    pub location: Location,
    pub protocol: Protocol,
    pub port: u16,
    pub node_port: Option<u16>,
    /// `None` means `port`. Read only to make up slices.
    pub target: Option<TargetPort>,
}

impl ServicePort {
    /// The port that it leads to on `pod`, unless the pod lacks the name.
    pub fn target_on(&self, pod: &Pod) -> Option<u16> {
        match &self.target {
            None => Some(self.port),
            Some(TargetPort::Number(number)) => Some(*number),
            Some(TargetPort::Named(name)) => pod.port_named(name, self.protocol),
        }
    }
}

/// The port on the backends that a Service port leads to.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TargetPort {
    Number(u16),
    Named(Name),
}

/// One address of a Service's load balancer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ingress {
    pub ip: IpAddr,
    pub location: Location,
    /// `ipMode: Proxy`: packets must go on to the real balancer.
    pub proxied: bool,
}

/// A range that cluster IPs are allocated from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ServiceCidr {
    pub name: Name,
    pub location: Location,
    pub cidrs: Vec<IpNet>,
}
