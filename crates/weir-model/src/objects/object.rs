//! An object of any kind.

use std::sync::Arc;

use crate::{
    AddressSet, EndpointSlice, Key, Kind, Located, Name, Namespace, Node, Pod, Policy,
    RedirectPolicy, Service, ServiceAccount, ServiceCidr, Tier, WrittenPolicy,
};

/// An API object of any kind that a cluster holds. Clones share the object, so a reader can
/// remember what it has delivered at no cost.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Object {
    Node(Arc<Node>),
    Pod(Arc<Pod>),
    Service(Arc<Service>),
    EndpointSlice(Arc<EndpointSlice>),
    ServiceCidr(Arc<ServiceCidr>),
    Namespace(Arc<Namespace>),
    Policy(Arc<Policy>),
    WrittenPolicy(Arc<WrittenPolicy>),
    Tier(Arc<Located<Tier>>),
    AddressSet(Arc<AddressSet>),
    ServiceAccount(Arc<ServiceAccount>),
    RedirectPolicy(Arc<RedirectPolicy>),
}

impl Object {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Node(_) => Kind::Node,
            Self::Pod(_) => Kind::Pod,
            Self::Service(_) => Kind::Service,
            Self::EndpointSlice(_) => Kind::EndpointSlice,
            Self::ServiceCidr(_) => Kind::ServiceCidr,
            Self::Namespace(_) => Kind::Namespace,
            Self::Policy(policy) => policy.kind.into(),
            Self::WrittenPolicy(policy) => policy.kind.into(),
            Self::Tier(_) => Kind::Tier,
            Self::AddressSet(set) => set.kind.into(),
            Self::ServiceAccount(_) => Kind::ServiceAccount,
            Self::RedirectPolicy(policy) => policy.kind.into(),
        }
    }

    pub fn key(&self) -> Key {
        let (namespace, name) = self.names();
        Key::new(namespace.clone(), name.clone())
    }

    /// Its key, borrowed.
    pub fn names(&self) -> (&Name, &Name) {
        static NONE: Name = Name::new_static("");
        match self {
            Self::Node(node) => (&NONE, &node.name),
            Self::Pod(pod) => pod.key.names(),
            Self::Service(service) => service.key.names(),
            Self::EndpointSlice(slice) => slice.key.names(),
            Self::ServiceCidr(cidr) => (&NONE, &cidr.name),
            Self::Namespace(namespace) => (&NONE, &namespace.name),
            Self::Policy(policy) => policy.key.names(),
            Self::WrittenPolicy(policy) => policy.key.names(),
            Self::Tier(tier) => (&NONE, &tier.value.id.0),
            Self::AddressSet(set) => set.key.names(),
            Self::ServiceAccount(account) => account.key.names(),
            Self::RedirectPolicy(policy) => policy.key.names(),
        }
    }
}

macro_rules! into_object {
    ($($kind:ident),*) => {$(
        impl From<$kind> for Object {
            fn from(object: $kind) -> Self {
                Self::$kind(Arc::new(object))
            }
        }
    )*};
}
into_object!(Node, Pod, Service, EndpointSlice, ServiceCidr, Namespace, Policy, RedirectPolicy);
into_object!(WrittenPolicy, AddressSet, ServiceAccount);

impl From<Tier> for Object {
    fn from(tier: Tier) -> Self {
        Self::Tier(Arc::new(tier.into()))
    }
}
