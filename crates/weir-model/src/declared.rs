//! What manifests say of who calls whom. It decides no flow, so no [`Cluster`](crate::Cluster)
//! holds it: only `weir check` reads it.

use std::collections::BTreeSet;

use crate::{Key, Located, Location, Name, PodSelector, Protocol, TargetPort};

/// What one object declares beyond its part in the cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Declaration {
    /// As the API spells it.
    pub kind: Name,
    pub key: Key,
    pub location: Location,
    /// The checks that the annotation `weir.dev/ignore` names.
    pub silenced: Box<[Name]>,
    pub declared: Declared,
}

/// The content of a [`Declaration`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Declared {
    /// The calls that a webhook, a route or a monitor asks somebody to make.
    Calls(Caller, Vec<Located<Call>>),
    /// Of a pod, or of a workload's pods.
    Pods(PodHabits),
    /// Of a ConfigMap.
    Variables(Variables),
}

/// A program that makes the calls which other objects ask for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Caller {
    ApiServer,
    /// An ingress controller or a gateway.
    Proxy {
        /// The namespaces of its Gateways, where some implementations put its pods.
        homes: Vec<Name>,
    },
    /// Prometheus, or another reader of its monitors.
    Scraper,
}

/// A connection that a [`Caller`] must be able to make.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Call {
    pub callee: Callee,
    pub protocol: Protocol,
    pub port: CalledPort,
}

/// The target of a [`Call`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Callee {
    Service(Key),
    /// Every Service whose own labels match.
    Services(PodSelector),
    Pods(PodSelector),
}

/// The way in which a [`Call`] names its port.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum CalledPort {
    /// Whichever the target has.
    Any,
    /// By the number or the name that the Service gives it.
    OfService(TargetPort),
    /// By the number or the name that the pod gives it.
    OfPod(TargetPort),
}

/// What a pod's spec says of the connections that it will make.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodHabits {
    /// Those that its containers set themselves, and their flags.
    pub variables: Variables,
    /// In the order in which they are written.
    pub imports: Vec<Located<Import>>,
    /// `dnsPolicy` is `Default` or `None`, so it does not ask cluster DNS.
    pub has_own_resolver: bool,
    /// The `serviceName` of a StatefulSet that has several replicas.
    pub peer_service: Option<Located<Name>>,
}

/// Environment variables, as far as they name hosts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Variables {
    /// Of all of them, since one that names no host may override one that does.
    pub names: BTreeSet<Name>,
    /// Sorted by variable.
    pub hosts: Vec<Located<EnvHost>>,
}

/// Variables that a container takes from a ConfigMap of its namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Import {
    /// `valueFrom`.
    One { config_map: Name, key: Name, variable: Name },
    /// `envFrom`.
    All { config_map: Name, prefix: Name },
}

/// A name in a variable or a flag that may be a Service's. The rest of the value is not kept, since
/// it may hold a password.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EnvHost {
    pub variable: Name,
    /// Without `.svc` and the cluster's domain.
    pub host: Name,
    pub port: Option<u16>,
}
