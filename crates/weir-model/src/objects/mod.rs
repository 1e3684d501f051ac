//! API objects, cut down to the fields that decide something, with the API server's defaults
//! applied.

mod account;
mod direction;
mod kind;
mod l4;
mod namespace;
mod node;
mod object;
mod overrides;
mod peer;
mod pod;
mod policy;
mod redirect;
mod reference;
mod rule_list;
mod service;
mod set;
mod slice;
mod stored;
mod tier;
mod workload;
mod written;

pub use account::ServiceAccount;
pub use direction::{Direction, PerDirection};
pub(crate) use kind::written_kinds;
pub use kind::{Kind, PolicyKind, RedirectKind, SetKind};
pub use l4::{L4, PortRange};
pub use namespace::Namespace;
pub use node::Node;
pub use object::Object;
pub use overrides::{Override, Overrides};
pub(crate) use overrides::{may_be_a_pods, unusable};
pub use peer::{Namespaces, Peer, PodSelector};
pub use pod::{ContainerPort, HostBinding, Pod, Uid};
pub use policy::{Action, Policy, PolicyId, Rank, Rule};
pub use redirect::{RedirectFrontend, RedirectId, RedirectPolicy, RedirectPort};
pub use reference::{Reference, Referent, Which};
pub use rule_list::RuleList;
pub use service::{
    Distribution, Ingress, Service, ServiceCidr, ServicePort, ServiceType, TargetPort,
    TrafficPolicy,
};
pub use set::AddressSet;
pub use slice::{Endpoint, EndpointSlice, Hints, SlicePort};
pub use stored::{NodeRejection, RedirectStatus, Stored};
pub(crate) use tier::Tiers;
pub use tier::{DefaultAction, Order, Tier, TierId};
pub use workload::{OwnerRef, Replicas, Workload, WorkloadKind};
pub use written::{Caveat, Concern, Origin, Part, Quirk, WrittenPolicy};

/// Seconds since the Unix epoch.
pub type Timestamp = i64;
