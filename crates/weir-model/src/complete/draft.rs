//! The objects of a cluster while their gaps are being filled.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::cluster::MadeUp;
use crate::{
    Cluster, EndpointSlice, Key, Name, Namespace, Node, Object, Pod, Service, ServiceCidr,
};

/// The objects while they are being filled in. They are kept by key, so that the order of the
/// files does not show in the result.
#[derive(Default)]
pub(super) struct Draft {
    pub nodes: BTreeMap<Name, Node>,
    pub pods: BTreeMap<Key, Pod>,
    pub services: BTreeMap<Key, Service>,
    pub slices: BTreeMap<Key, EndpointSlice>,
    pub service_cidrs: BTreeMap<Name, ServiceCidr>,
    /// Namespaces and policies, which lack nothing.
    pub whole: Vec<Object>,
    pub made_up: MadeUp,
}

impl Draft {
    pub(super) fn of(objects: Vec<Object>) -> Self {
        let mut draft = Self::default();
        for object in objects {
            let key = object.key();
            match object {
                Object::Node(node) => {
                    drop(draft.nodes.insert(key.name, Arc::unwrap_or_clone(node)))
                }
                Object::Pod(pod) => drop(draft.pods.insert(key, Arc::unwrap_or_clone(pod))),
                Object::Service(service) => {
                    drop(draft.services.insert(key, Arc::unwrap_or_clone(service)))
                }
                Object::EndpointSlice(slice) => {
                    drop(draft.slices.insert(key, Arc::unwrap_or_clone(slice)))
                }
                Object::ServiceCidr(cidr) => {
                    drop(draft.service_cidrs.insert(key.name, Arc::unwrap_or_clone(cidr)))
                }
                Object::Namespace(_)
                | Object::Policy(_)
                | Object::WrittenPolicy(_)
                | Object::Tier(_)
                | Object::AddressSet(_)
                | Object::ServiceAccount(_)
                | Object::RedirectPolicy(_) => draft.whole.push(object),
            }
        }
        draft
    }

    pub(super) fn finish(self) -> Cluster {
        let mut cluster = Cluster::default();
        let keys = self.pods.keys().chain(self.services.keys()).cloned();
        let keys = keys.chain(self.whole.iter().map(Object::key));
        let named: BTreeSet<_> =
            keys.map(|key| key.namespace).filter(|name| !name.is_empty()).collect();
        // Those that the input describes then replace the implied ones.
        cluster.extend(named.into_iter().map(|name| Namespace::implied(name).into()));
        cluster.extend(self.whole);
        cluster.extend(self.nodes.into_values().map(Object::from));
        cluster.extend(self.pods.into_values().map(Object::from));
        cluster.extend(self.services.into_values().map(Object::from));
        cluster.extend(self.slices.into_values().map(Object::from));
        cluster.extend(self.service_cidrs.into_values().map(Object::from));
        cluster.made_up = self.made_up;
        cluster
    }
}

/// `wanted`, or `wanted` with the lowest number after it that makes it none of `taken`.
pub(super) fn free_key<T>(taken: &BTreeMap<Key, T>, wanted: Key) -> Key {
    let mut key = wanted.clone();
    let mut number = 1;
    while taken.contains_key(&key) {
        number += 1;
        key.name = format!("{}-{number}", wanted.name).into();
    }
    key
}
