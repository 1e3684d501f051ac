//! API objects, cut down to the fields that decide something, with the API server's defaults
//! applied.

mod direction;
mod kind;
mod namespace;
mod node;
mod object;
mod overrides;
mod pod;
mod policy;
mod redirect;
mod service;
mod slice;
mod stored;
mod tier;
mod workload;

pub use direction::{Direction, PerDirection};
pub use kind::{Kind, PolicyKind, RedirectKind};
pub use namespace::Namespace;
pub use node::Node;
pub use object::Object;
pub use overrides::{Override, Overrides};
pub(crate) use overrides::{may_be_a_pods, unusable};
pub use pod::{ContainerPort, HostBinding, Pod, Uid};
pub use policy::{Action, L4, Namespaces, Peer, PodSelector, Policy, PolicyId, PortRange, Rule};
pub use redirect::{RedirectFrontend, RedirectId, RedirectPolicy, RedirectPort};
pub use service::{
    Distribution, Ingress, Service, ServiceCidr, ServicePort, ServiceType, TargetPort,
    TrafficPolicy,
};
pub use slice::{Endpoint, EndpointSlice, Hints, SlicePort};
pub use stored::{NodeRejection, RedirectStatus, Stored};
pub(crate) use tier::Tiers;
pub use tier::{DefaultAction, Order, Tier, TierId};
pub use workload::{OwnerRef, Replicas, Workload, WorkloadKind};

/// Seconds since the Unix epoch.
pub type Timestamp = i64;
