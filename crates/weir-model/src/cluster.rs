//! The objects of one cluster, indexed, and the updates that keep them current.

mod claims;
mod dependents;
mod resolve;
mod written;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use self::claims::Claims;
use self::dependents::{Dependents, WrittenId};
use crate::keyed::{ByKey, Index, under};
use crate::{
    AddressSet, EndpointSlice, Interner, Key, Kind, Labelled, Name, Namespace, Node, Object, Pod,
    PodSelector, Policy, PolicyId, PolicyKind, Protocol, RedirectId, RedirectPolicy, Service,
    ServiceAccount, ServiceCidr, SetKind, Tier, TierId, Tiers, WrittenPolicy, written_kinds,
};

/// A change to the objects of a cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Update {
    Put(Object),
    Delete(Kind, Key),
    /// A whole list: every other object of the kind is gone.
    Replace(Kind, Vec<Object>),
}

impl Update {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Put(object) => object.kind(),
            Self::Delete(kind, _) | Self::Replace(kind, _) => *kind,
        }
    }
}

/// The objects that updates really changed, so that work can follow the change.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Touched {
    /// Services that changed, or whose slices did.
    pub services: BTreeSet<Key>,
    pub nodes: bool,
    pub service_cidrs: bool,
    /// Lists, since a relist can touch every pod there is. They may hold one twice.
    pub pods: Vec<Key>,
    /// Those that the touched pods have or had.
    pub addresses: Vec<IpAddr>,
    /// Those that changed, or in which the labels of a service account did.
    pub namespaces: BTreeSet<Name>,
    /// Those that changed, or whose tier or resolved references did.
    pub policies: BTreeSet<PolicyId>,
    /// A written policy changed, if only in its caveats.
    pub written: bool,
    pub redirects: bool,
}

impl Touched {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// The objects of one cluster, indexed by key and by address.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cluster {
    nodes: BTreeMap<Key, Arc<Node>>,
    /// By namespace, so that a search need not visit other namespaces' pods. No set is empty.
    pods: BTreeMap<Name, BTreeSet<ByKey<Pod>>>,
    /// Each address that a selectable pod claims.
    claims: Claims,
    services: BTreeSet<ByKey<Service>>,
    frontend_keys: Index<FrontendKey, Service>,
    slices: BTreeSet<ByKey<EndpointSlice>>,
    service_cidrs: BTreeMap<Key, Arc<ServiceCidr>>,
    namespaces: BTreeMap<Name, Arc<Namespace>>,
    tiers: Tiers,
    /// Those of `written` too, resolved.
    policies: BTreeMap<PolicyId, Arc<Policy>>,
    written: BTreeMap<WrittenId, Arc<WrittenPolicy>>,
    dependents: Dependents,
    sets: BTreeMap<(Key, SetKind), Arc<AddressSet>>,
    accounts: BTreeMap<Key, Arc<ServiceAccount>>,
    name: Option<Name>,
    redirects: BTreeMap<RedirectId, Arc<RedirectPolicy>>,
    interner: Interner,
    /// By the key of the Service that they name.
    slice_index: Index<Key, EndpointSlice>,
    pub(crate) made_up: MadeUp,
}

/// Where a Service can be called.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum FrontendKey {
    Address(IpAddr),
    NodePort(u16, Protocol),
}

fn frontend_keys(service: &Service) -> impl Iterator<Item = FrontendKey> {
    let addresses = (service.cluster_ips.iter().copied())
        .chain(service.external_ips.iter().map(|ip| ip.value))
        .chain(service.ingress.iter().map(|entry| entry.ip));
    let ports = service.ports.iter();
    let ports =
        ports.filter_map(|port| Some(FrontendKey::NodePort(port.node_port?, port.protocol)));
    addresses.map(FrontendKey::Address).chain(ports)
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
    /// The pods that are there so that their workload can call itself. No Service lists them, since
    /// the first replica stands for all.
    pub second_replicas: BTreeSet<Key>,
    /// Those of them that their workload does not ask for.
    pub twins: BTreeSet<Key>,
}

impl MadeUp {
    /// The first of `nodes` that the input describes, else the first.
    pub fn default_node<'a>(&self, nodes: impl Iterator<Item = &'a Node>) -> Option<&'a Node> {
        nodes.min_by_key(|node| self.nodes.contains(&node.name))
    }
}

impl Cluster {
    /// An empty cluster that has `tiers` beside the built-in ones, which cannot be replaced.
    pub fn with_tiers(tiers: impl IntoIterator<Item = Tier>) -> Self {
        tiers.into_iter().map(Object::from).collect()
    }

    pub fn apply(&mut self, update: Update, touched: &mut Touched) {
        match update {
            Update::Put(object) => self.put(object, touched),
            Update::Delete(kind, key) => self.delete(kind, &key, touched),
            Update::Replace(kind, mut objects) => {
                objects.sort_by(|a, b| a.names().cmp(&b.names()));
                let is_gone = |key: &Key| {
                    objects.binary_search_by(|it| it.names().cmp(&key.names())).is_err()
                };
                let gone = Vec::from_iter(self.keys(kind).filter(is_gone));
                objects.into_iter().for_each(|object| self.put(object, touched));
                for key in gone {
                    self.delete(kind, &key, touched);
                }
            }
        }
        self.settle(touched);
    }

    fn put(&mut self, object: Object, touched: &mut Touched) {
        if self.dependents.is_empty() {
            return self.insert(object, touched);
        }
        let (kind, key) = (object.kind(), object.key());
        self.mark_dependents(kind, &key);
        self.insert(object, touched);
        self.mark_dependents(kind, &key);
    }

    fn delete(&mut self, kind: Kind, key: &Key, touched: &mut Touched) {
        self.mark_dependents(kind, key);
        self.remove(kind, key, touched);
        self.mark_dependents(kind, key);
    }

    fn insert(&mut self, object: Object, touched: &mut Touched) {
        let key = object.key();
        match object {
            Object::WrittenPolicy(it) => self.put_written((it.kind, key), Some(it), touched),
            Object::AddressSet(set) => drop(self.sets.insert((key, set.kind), set)),
            Object::Tier(tier) => {
                if self.tiers.0.insert(key, tier.clone()).is_none_or(|old| old.value != tier.value)
                {
                    self.touch_tier(&tier.value.id, touched);
                }
            }
            Object::ServiceAccount(account) => {
                let before = self.accounts.insert(key.clone(), account);
                self.touch_account(&key, before.map(|it| it.labels.clone()), touched);
            }
            Object::Node(node) => touched.nodes |= store(&mut self.nodes, key, node),
            Object::ServiceCidr(cidr) => {
                touched.service_cidrs |= store(&mut self.service_cidrs, key, cidr)
            }
            Object::Pod(mut pod) => {
                if self.pod(&key) != Some(&pod) {
                    self.interner.share(&mut pod);
                    self.remove(Kind::Pod, &key, touched);
                    let pod = ByKey(pod);
                    touched.addresses.extend(&pod.0.ips);
                    if pod.0.is_selectable() {
                        self.claims.add(&pod);
                    }
                    self.pods.entry(key.namespace.clone()).or_default().insert(pod);
                    if touched.pods.last() != Some(&key) {
                        touched.pods.push(key);
                    }
                }
            }
            Object::Namespace(namespace) => {
                if store(&mut self.namespaces, key.name.clone(), namespace) {
                    touched.namespaces.insert(key.name);
                }
            }
            Object::Policy(policy) => {
                let id = policy.id();
                if store(&mut self.policies, id.clone(), policy) {
                    touched.policies.insert(id);
                }
            }
            Object::RedirectPolicy(policy) => {
                touched.redirects |= store(&mut self.redirects, policy.id(), policy)
            }
            Object::Service(service) => {
                if self.service(&key) != Some(&service) {
                    self.remove(Kind::Service, &key, touched);
                    let service = ByKey(service);
                    self.frontend_keys.extend(
                        frontend_keys(&service.0)
                            .map(|frontend_key| (frontend_key, Some(service.clone()))),
                    );
                    self.services.insert(service);
                    touched.services.insert(key);
                }
            }
            Object::EndpointSlice(slice) => {
                if self.slice(&key) != Some(&slice) {
                    // Its label may name another Service than before.
                    self.remove(Kind::EndpointSlice, &key, touched);
                    touched.services.insert(slice.service_key());
                    self.slice_index.insert((slice.service_key(), Some(ByKey(slice.clone()))));
                    self.slices.insert(ByKey(slice));
                }
            }
        }
    }

    fn remove(&mut self, kind: Kind, key: &Key, touched: &mut Touched) {
        match kind {
            written_kinds!() => {
                if let Some(kind) = kind.as_policy() {
                    self.put_written((kind, key.clone()), None, touched);
                }
            }
            Kind::CiliumCidrGroup | Kind::NetworkSet | Kind::GlobalNetworkSet => {
                kind.as_set().and_then(|kind| self.sets.remove(&(key.clone(), kind)));
            }
            Kind::Tier => {
                if let Some(tier) = self.tiers.0.remove(key) {
                    self.touch_tier(&tier.value.id, touched);
                }
            }
            Kind::ServiceAccount => {
                let before = self.accounts.remove(key);
                self.touch_account(key, before.map(|it| it.labels.clone()), touched);
            }
            Kind::Node => touched.nodes |= self.nodes.remove(key).is_some(),
            Kind::ServiceCidr => touched.service_cidrs |= self.service_cidrs.remove(key).is_some(),
            Kind::Pod => {
                let Some(neighbours) = self.pods.get_mut(&key.namespace) else { return };
                if let Some(pod) = neighbours.take(key) {
                    if neighbours.is_empty() {
                        self.pods.remove(&key.namespace);
                    }
                    self.claims.remove(&pod);
                    touched.addresses.extend(&pod.0.ips);
                    touched.pods.push(key.clone());
                }
            }
            Kind::Namespace => touched
                .namespaces
                .extend(self.namespaces.remove_entry(&key.name).map(|gone| gone.0)),
            Kind::NetworkPolicy
            | Kind::ClusterNetworkPolicy
            | Kind::AdminNetworkPolicy
            | Kind::BaselineAdminNetworkPolicy => {
                let id = kind.as_policy().map(|kind| PolicyId { key: key.clone(), kind, part: 0 });
                touched.policies.extend(id.filter(|id| self.policies.remove(id).is_some()));
            }
            Kind::LocalRedirectPolicy | Kind::CiliumLocalRedirectPolicy => {
                let id = kind.as_redirect().map(|kind| RedirectId { key: key.clone(), kind });
                touched.redirects |= id.is_some_and(|id| self.redirects.remove(&id).is_some());
            }
            Kind::Service => {
                if let Some(service) = self.services.take(key) {
                    for frontend_key in frontend_keys(&service.0) {
                        self.frontend_keys.remove(&(frontend_key, Some(service.clone())));
                    }
                    touched.services.insert(key.clone());
                }
            }
            Kind::EndpointSlice => {
                if let Some(slice) = self.slices.take(key) {
                    touched.services.insert(slice.0.service_key());
                    self.slice_index.remove(&(slice.0.service_key(), Some(slice)));
                }
            }
        }
    }

    fn keys(&self, kind: Kind) -> Box<dyn Iterator<Item = Key> + '_> {
        match kind {
            written_kinds!() => {
                let ids = self.written.keys().filter(move |id| Kind::from(id.0) == kind);
                Box::new(ids.map(|id| id.1.clone()))
            }
            Kind::CiliumCidrGroup | Kind::NetworkSet | Kind::GlobalNetworkSet => {
                let ids = self.sets.keys().filter(move |id| Kind::from(id.1) == kind);
                Box::new(ids.map(|id| id.0.clone()))
            }
            Kind::Tier => Box::new(self.tiers.0.keys().cloned()),
            Kind::ServiceAccount => Box::new(self.accounts.keys().cloned()),
            Kind::Node => Box::new(self.nodes.keys().cloned()),
            Kind::Pod => Box::new(self.pods().map(|pod| pod.key.clone())),
            Kind::Namespace => Box::new(self.namespaces.keys().cloned().map(Key::cluster_scoped)),
            Kind::NetworkPolicy
            | Kind::ClusterNetworkPolicy
            | Kind::AdminNetworkPolicy
            | Kind::BaselineAdminNetworkPolicy => {
                let ids = self.policies.keys().filter(move |id| Kind::from(id.kind) == kind);
                Box::new(ids.map(|id| id.key.clone()))
            }
            Kind::LocalRedirectPolicy | Kind::CiliumLocalRedirectPolicy => {
                let ids = self.redirects.keys().filter(move |id| Kind::from(id.kind) == kind);
                Box::new(ids.map(|id| id.key.clone()))
            }
            Kind::Service => Box::new(self.services().map(|service| service.key.clone())),
            Kind::EndpointSlice => Box::new(self.slices.iter().map(|slice| slice.0.key.clone())),
            Kind::ServiceCidr => Box::new(self.service_cidrs.keys().cloned()),
        }
    }

    /// The updates that turn any cluster into this one: a whole list of each kind.
    pub fn into_updates(self) -> Vec<Update> {
        let is_whole = |it: &Arc<Policy>| !matches!(Kind::from(it.kind), written_kinds!());
        let objects = (self.nodes.into_values().map(Object::Node))
            .chain(self.pods.into_values().flatten().map(|pod| Object::Pod(pod.0)))
            .chain(self.services.into_iter().map(|service| Object::Service(service.0)))
            .chain(self.slices.into_iter().map(|slice| Object::EndpointSlice(slice.0)))
            .chain(self.service_cidrs.into_values().map(Object::ServiceCidr))
            .chain(self.namespaces.into_values().map(Object::Namespace))
            .chain(self.policies.into_values().filter(is_whole).map(Object::Policy))
            .chain(self.written.into_values().map(Object::WrittenPolicy))
            .chain(self.tiers.0.into_values().map(Object::Tier))
            .chain(self.sets.into_values().map(Object::AddressSet))
            .chain(self.accounts.into_values().map(Object::ServiceAccount))
            .chain(self.redirects.into_values().map(Object::RedirectPolicy));
        let mut lists = BTreeMap::from_iter(Kind::ALL.iter().map(|&kind| (kind, Vec::new())));
        for object in objects {
            lists.entry(object.kind()).or_default().push(object);
        }
        lists.into_iter().map(|(kind, list)| Update::Replace(kind, list)).collect()
    }

    /// By name.
    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values().map(Arc::as_ref)
    }

    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.get(&Key::cluster_scoped(name)).map(Arc::as_ref)
    }

    /// By key.
    pub fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods.values().flatten().map(|pod| &*pod.0)
    }

    pub fn pod(&self, key: &Key) -> Option<&Pod> {
        self.pods.get(&key.namespace)?.get(key).map(|pod| &*pod.0)
    }

    /// By name.
    pub fn pods_in<'a>(&'a self, namespace: &str) -> impl Iterator<Item = &'a Pod> + use<'a> {
        self.pods.get(namespace).into_iter().flatten().map(|pod| &*pod.0)
    }

    /// By name. After [`complete`](crate::complete) the implied ones are among them.
    pub fn namespaces(&self) -> impl Iterator<Item = &Namespace> {
        self.namespaces.values().map(Arc::as_ref)
    }

    /// One that the cluster does not hold is implied.
    pub fn namespace(&self, name: &str) -> Cow<'_, Namespace> {
        match self.namespaces.get(name) {
            Some(namespace) => Cow::Borrowed(namespace),
            None => Cow::Owned(Namespace::implied(name)),
        }
    }

    pub fn account(&self, key: &Key) -> Option<&ServiceAccount> {
        self.accounts.get(key).map(Arc::as_ref)
    }

    /// By key.
    pub fn accounts(&self) -> impl Iterator<Item = &ServiceAccount> {
        self.accounts.values().map(Arc::as_ref)
    }

    /// What selectors see of `pod`, whose [namespace](Self::namespace) is `namespace`.
    pub fn labelled<'a>(&'a self, pod: &'a Pod, namespace: &'a Namespace) -> Labelled<'a> {
        let key = || Key::new(pod.key.namespace.clone(), pod.account().clone());
        let account = if self.accounts.is_empty() { None } else { self.account(&key()) };
        let account = Some((pod.account(), account.map(|it| &it.labels)));
        Labelled { own: &pod.labels, namespace: Some(namespace), account }
    }

    /// Whether `selector` matches `pod`, selectable or not.
    pub fn selects(&self, selector: &PodSelector, pod: &Pod) -> bool {
        selector.matches(&self.labelled(pod, &self.namespace(&pod.key.namespace)))
    }

    /// By key, so the cluster-wide ones come first. [`Self::by_tier`] gives the order of
    /// evaluation.
    pub fn policies(&self) -> impl Iterator<Item = &Policy> {
        self.policies.values().map(Arc::as_ref)
    }

    /// Those of [`Self::policies`] that are not [audited](Self::is_audited).
    pub fn enforced_policies(&self) -> impl Iterator<Item = &Policy> {
        self.policies().filter(|policy| !self.is_audited(policy))
    }

    pub fn policy(&self, id: &PolicyId) -> Option<&Policy> {
        self.policies.get(id).map(Arc::as_ref)
    }

    /// The policies of a namespace, or for `""` the cluster-wide policies, by name.
    pub fn policies_in<'a>(
        &'a self,
        namespace: &str,
    ) -> impl Iterator<Item = &'a Policy> + use<'a> {
        let first = PolicyId { key: Key::new(namespace, ""), kind: PolicyKind::Network, part: 0 };
        let from_there = self.policies.range(&first..).map(|(_, policy)| &**policy);
        from_there.take_while(move |policy| policy.key.namespace == first.key.namespace)
    }

    /// The policies whose subject holds `pod`, audited ones too, in the order of evaluation.
    pub fn policies_of(&self, pod: &Pod) -> Vec<&Policy> {
        let namespace = self.namespace(&pod.key.namespace);
        let near = self.policies_in("").chain(self.policies_in(&namespace.name));
        let labelled = self.labelled(pod, &namespace);
        let mut policies: Vec<_> = near
            .filter(|policy| pod.is_selectable() && policy.subject.matches(&labelled))
            .collect();
        policies.sort_by_key(|policy| (self.tier_of(policy), policy.rank()));
        policies
    }

    /// `None` if it is neither built in nor an object of the cluster.
    pub fn tier(&self, id: &TierId) -> Option<&Tier> {
        self.tiers.find(id)
    }

    pub fn tier_of(&self, policy: &Policy) -> &Tier {
        self.tiers.get(&policy.tier)
    }

    /// `policies` in the order of evaluation, tier by tier. Every evaluator folds over this list.
    pub fn by_tier<'a>(
        &'a self,
        policies: impl IntoIterator<Item = &'a Policy>,
    ) -> Vec<(&'a Tier, Vec<&'a Policy>)> {
        let mut all = Vec::from_iter(policies.into_iter().map(|it| (self.tier_of(it), it)));
        all.sort_by_key(|&(tier, policy)| (tier, policy.rank()));
        let tiers = all.chunk_by(|a, b| a.0 == b.0);
        tiers.map(|tier| (tier[0].0, tier.iter().map(|it| it.1).collect())).collect()
    }

    /// Whether `policy` is only reported on. A namespace cannot audit a cluster-wide policy away.
    pub fn is_audited(&self, policy: &Policy) -> bool {
        let home = self.namespaces.get(&policy.key.namespace);
        policy.audit || policy.is_namespaced() && home.is_some_and(|home| home.audit)
    }

    /// By key, then kind. [`RedirectPolicy::order`] says which wins a frontend.
    pub fn redirects(&self) -> impl Iterator<Item = &RedirectPolicy> {
        self.redirects.values().map(Arc::as_ref)
    }

    pub fn redirect(&self, id: &RedirectId) -> Option<&RedirectPolicy> {
        self.redirects.get(id).map(Arc::as_ref)
    }

    /// By key.
    pub fn services(&self) -> impl Iterator<Item = &Service> {
        self.services.iter().map(|service| &*service.0)
    }

    pub fn service(&self, key: &Key) -> Option<&Service> {
        self.services.get(key).map(|service| &*service.0)
    }

    /// Those with `address` as a cluster, external or load-balancer IP, served or not, by key.
    pub fn services_at(&self, address: IpAddr) -> impl Iterator<Item = &Service> {
        under(&self.frontend_keys, FrontendKey::Address(address))
    }

    pub fn services_on_node_port(
        &self,
        port: u16,
        protocol: Protocol,
    ) -> impl Iterator<Item = &Service> {
        under(&self.frontend_keys, FrontendKey::NodePort(port, protocol))
    }

    pub fn slice(&self, key: &Key) -> Option<&EndpointSlice> {
        self.slices.get(key).map(|slice| &*slice.0)
    }

    /// The slices that name `service`, by name.
    pub fn slices_of<'a>(
        &'a self,
        service: &Key,
    ) -> impl Iterator<Item = &'a EndpointSlice> + use<'a> {
        under(&self.slice_index, service.clone())
    }

    pub fn service_cidrs(&self) -> impl Iterator<Item = &ServiceCidr> {
        self.service_cidrs.values().map(Arc::as_ref)
    }

    /// The pod that owns `address`. A node's address is never a pod's, hostNetwork or not.
    /// Of two that claim it, the one that is not being deleted wins, then the newer.
    pub fn pod_at(&self, address: IpAddr) -> Option<&Pod> {
        self.claims.of(address).max_by_key(|pod| pod.claim())
    }

    /// The addresses in `range` that some pod owns.
    pub fn pod_addresses_in(&self, range: IpNet) -> impl Iterator<Item = IpAddr> {
        self.claims.within(range)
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
        self.settle(&mut Touched::default());
    }
}

/// Stores `object`, and says whether that changed anything.
fn store<K: Ord, T: PartialEq>(objects: &mut BTreeMap<K, T>, key: K, object: T) -> bool {
    let changed = objects.get(&key) != Some(&object);
    if changed {
        objects.insert(key, object);
    }
    changed
}
