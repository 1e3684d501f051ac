//! The objects of one cluster, indexed, and the updates that keep them current.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use crate::{EndpointSlice, Key, Kind, Name, Node, Object, Pod, Service, ServiceCidr};

/// One piece of news about a cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Update {
    Put(Object),
    Delete(Kind, Key),
    /// A whole list: every other object of the kind is gone.
    Replace(Kind, Vec<Object>),
}

/// What updates really changed, so that work can follow the change.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Touched {
    /// Services that changed, or whose slices did.
    pub services: BTreeSet<Key>,
    pub nodes: bool,
    pub service_cidrs: bool,
}

impl Touched {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cluster {
    nodes: BTreeMap<Key, Box<Node>>,
    pods: BTreeMap<Key, Box<Pod>>,
    services: BTreeMap<Key, Box<Service>>,
    slices: BTreeMap<Key, Box<EndpointSlice>>,
    service_cidrs: BTreeMap<Key, Box<ServiceCidr>>,
    /// The key of a Service and the name of a slice that names it.
    slice_index: BTreeSet<(Key, Name)>,
    pub(crate) made_up: MadeUp,
}

/// What [`complete`](crate::complete) chose because the input did not say.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct MadeUp {
    pub addresses: BTreeSet<IpAddr>,
    pub nodes: BTreeSet<Name>,
    /// The Services whose endpoints were found by their selectors.
    pub slices_of: BTreeSet<Key>,
    /// The pods whose node was chosen.
    pub placements: BTreeSet<Key>,
}

impl MadeUp {
    /// The first of `nodes` that the input describes, else the first.
    pub fn default_node<'a>(&self, nodes: impl Iterator<Item = &'a Node>) -> Option<&'a Node> {
        nodes.min_by_key(|node| self.nodes.contains(&node.name))
    }
}

impl Cluster {
    pub fn apply(&mut self, update: Update, touched: &mut Touched) {
        match update {
            Update::Put(object) => self.put(object, touched),
            Update::Delete(kind, key) => self.delete(kind, &key, touched),
            Update::Replace(kind, objects) => {
                let mut gone = self.keys(kind);
                for object in objects {
                    gone.remove(&object.key());
                    self.put(object, touched);
                }
                for key in gone {
                    self.delete(kind, &key, touched);
                }
            }
        }
    }

    fn put(&mut self, object: Object, touched: &mut Touched) {
        let key = object.key();
        match object {
            Object::Node(node) => touched.nodes |= store(&mut self.nodes, key, node),
            Object::ServiceCidr(cidr) => {
                touched.service_cidrs |= store(&mut self.service_cidrs, key, cidr)
            }
            Object::Pod(pod) => {
                self.pods.insert(key, pod);
            }
            Object::Service(service) => {
                if store(&mut self.services, key.clone(), service) {
                    touched.services.insert(key);
                }
            }
            Object::EndpointSlice(slice) => {
                if self.slices.get(&key) != Some(&slice) {
                    // Its label may name another Service than before.
                    self.delete(Kind::EndpointSlice, &key, touched);
                    touched.services.insert(slice.service_key());
                    self.slice_index.insert((slice.service_key(), key.name.clone()));
                    self.slices.insert(key, slice);
                }
            }
        }
    }

    fn delete(&mut self, kind: Kind, key: &Key, touched: &mut Touched) {
        match kind {
            Kind::Node => touched.nodes |= self.nodes.remove(key).is_some(),
            Kind::ServiceCidr => touched.service_cidrs |= self.service_cidrs.remove(key).is_some(),
            Kind::Pod => {
                self.pods.remove(key);
            }
            Kind::Service => {
                touched.services.extend(self.services.remove(key).map(|service| service.key))
            }
            Kind::EndpointSlice => {
                if let Some(slice) = self.slices.remove(key) {
                    self.slice_index.remove(&(slice.service_key(), key.name.clone()));
                    touched.services.insert(slice.service_key());
                }
            }
        }
    }

    fn keys(&self, kind: Kind) -> BTreeSet<Key> {
        match kind {
            Kind::Node => self.nodes.keys().cloned().collect(),
            Kind::Pod => self.pods.keys().cloned().collect(),
            Kind::Service => self.services.keys().cloned().collect(),
            Kind::EndpointSlice => self.slices.keys().cloned().collect(),
            Kind::ServiceCidr => self.service_cidrs.keys().cloned().collect(),
        }
    }

    /// The updates that turn any cluster into this one: a whole list of each kind.
    pub fn into_updates(self) -> Vec<Update> {
        vec![
            Update::Replace(Kind::Node, self.nodes.into_values().map(Object::Node).collect()),
            Update::Replace(Kind::Pod, self.pods.into_values().map(Object::Pod).collect()),
            Update::Replace(
                Kind::Service,
                self.services.into_values().map(Object::Service).collect(),
            ),
            Update::Replace(
                Kind::EndpointSlice,
                self.slices.into_values().map(Object::EndpointSlice).collect(),
            ),
            Update::Replace(
                Kind::ServiceCidr,
                self.service_cidrs.into_values().map(Object::ServiceCidr).collect(),
            ),
        ]
    }

    /// By name.
    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values().map(Box::as_ref)
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.get(&Key::cluster_scoped(name)).map(Box::as_ref)
    }

    /// By key.
    pub fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods.values().map(Box::as_ref)
    }

    pub fn pod(&self, key: &Key) -> Option<&Pod> {
        self.pods.get(key).map(Box::as_ref)
    }

    /// By key.
    pub fn services(&self) -> impl Iterator<Item = &Service> {
        self.services.values().map(Box::as_ref)
    }

    pub fn service(&self, key: &Key) -> Option<&Service> {
        self.services.get(key).map(Box::as_ref)
    }

    pub fn slice(&self, key: &Key) -> Option<&EndpointSlice> {
        self.slices.get(key).map(Box::as_ref)
    }

    /// The slices that name `service`, by name.
    pub fn slices_of<'a>(
        &'a self,
        service: &Key,
    ) -> impl Iterator<Item = &'a EndpointSlice> + use<'a> {
        let service = service.clone();
        self.slice_index
            .range((service.clone(), Name::default())..)
            .take_while(move |(owner, _)| *owner == service)
            .filter_map(|(owner, name)| {
                self.slice(&Key::new(owner.namespace.clone(), name.clone()))
            })
    }

    pub fn service_cidrs(&self) -> impl Iterator<Item = &ServiceCidr> {
        self.service_cidrs.values().map(Box::as_ref)
    }

    /// The pod that owns `address`. A node's address is never a pod's, hostNetwork or not.
    /// Of two that claim it, the one that is not being deleted wins, then the newer.
    pub fn pod_at(&self, address: IpAddr) -> Option<&Pod> {
        self.pods()
            .filter(|pod| !pod.host_network && !pod.finished && pod.ips.contains(&address))
            .max_by_key(|pod| (!pod.terminating, pod.created))
    }

    /// The first node, by name, that holds `address`.
    pub fn node_at(&self, address: IpAddr) -> Option<&Node> {
        self.nodes().find(|node| node.holds(address))
    }

    /// Whether the input did not give `address`, and [`complete`](crate::complete) chose it.
    pub fn is_made_up(&self, address: IpAddr) -> bool {
        self.made_up.addresses.contains(&address)
    }
}

impl FromIterator<Object> for Cluster {
    fn from_iter<I: IntoIterator<Item = Object>>(objects: I) -> Self {
        let mut cluster = Self::default();
        cluster.extend(objects);
        cluster
    }
}

impl Extend<Object> for Cluster {
    fn extend<I: IntoIterator<Item = Object>>(&mut self, objects: I) {
        for object in objects {
            self.put(object, &mut Touched::default());
        }
    }
}

/// Stores `object`, and says whether that changed anything.
fn store<T: PartialEq>(objects: &mut BTreeMap<Key, T>, key: Key, object: T) -> bool {
    let changed = objects.get(&key) != Some(&object);
    if changed {
        objects.insert(key, object);
    }
    changed
}
