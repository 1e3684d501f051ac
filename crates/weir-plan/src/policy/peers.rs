//! Keeps every address in its identity, looking again only at those that a change can move.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;
use std::net::IpAddr;
use std::rc::Rc;

use foldhash::quality::FixedState;
use foldhash::{HashMap, HashSet};
use ipnet::IpNet;
use weir_model::{
    Cluster, Family, Name, Namespace, Namespaces, Pod, PodSelector, Selector, Touched,
};

use super::changes::PolicyChanges;
use super::cidrs::{self, NodeBlocks, longest_match};
use super::identities::{Identities, Identity, Matches};
use super::own_node::OwnNode;
use super::peer_sets::PeerSet;
use super::peer_table::PeerTable;
use super::tables::{IdentityId, PodPeer};
use crate::Id;

/// The selectors, CIDRs and port names that the rules of local pods use.
#[derive(Debug, Default)]
pub struct SelectorCache {
    pub peers: BTreeMap<Id, Rc<PeerSet>>,
    pub port_names: BTreeSet<Name>,
}

/// The identity of every pod address and CIDR, kept up to date.
#[derive(Debug, Default)]
pub struct PeerIndex {
    pub identities: Identities,
    pub own_node: OwnNode,
    selector_cache: SelectorCache,
    node_blocks: NodeBlocks,
    cidrs: BTreeMap<IpNet, IdentityId>,
    pods: PeerTable,
    /// Every namespace that has pods, with the [`sketch`] of its labels.
    namespaces: HashMap<Name, u64>,
}

impl PeerIndex {
    /// `dirty` are the addresses whose pod may have changed, or its labels or ports.
    pub fn update<'a>(
        &mut self,
        cluster: &'a Cluster,
        touched: Touched,
        selector_cache: Option<SelectorCache>,
        mut dirty: Vec<IpAddr>,
        pod_at: impl Fn(IpAddr) -> Option<&'a Pod>,
        changes: &mut PolicyChanges,
    ) {
        self.note_namespaces(cluster, &touched);
        let pods = touched.namespaces.iter().flat_map(|namespace| cluster.pods_in(namespace));
        // While no address has an identity, as at the start, all are dirty anyway.
        if !self.pods.is_empty() {
            dirty.extend(pods.flat_map(|pod| &pod.ips));
        }

        let (mut recut, mut nodes_may_differ) = (false, touched.nodes);
        // It may name every pod, and so is not kept through the peak of memory below.
        drop(touched);
        if let Some(selector_cache) = selector_cache {
            let before = std::mem::replace(&mut self.selector_cache, selector_cache);
            let only_in = |a: &'_ SelectorCache, b: &SelectorCache| -> Vec<Rc<PeerSet>> {
                a.peers
                    .iter()
                    .filter(|(id, _)| !b.peers.contains_key(*id))
                    .map(|(_, peer)| peer.clone())
                    .collect()
            };
            let moved =
                [only_in(&before, &self.selector_cache), only_in(&self.selector_cache, &before)]
                    .concat();
            let mut selected = HashSet::<&IpAddr>::default();
            for peer in &moved {
                match peer.as_ref() {
                    PeerSet::Pods(_) if self.pods.is_empty() => {}
                    PeerSet::Pods(selector) => {
                        selected.extend(self.selected(cluster, selector).flat_map(|pod| &pod.ips))
                    }
                    PeerSet::Blocks { .. } | PeerSet::List(_) => recut = true,
                    PeerSet::Nodes(_) | PeerSet::OwnNode => nodes_may_differ = true,
                }
            }
            dirty.extend(selected);
            let names: Vec<&Name> =
                before.port_names.symmetric_difference(&self.selector_cache.port_names).collect();
            if !names.is_empty() {
                let named = cluster
                    .pods()
                    .filter(|pod| pod.ports.iter().any(|port| names.contains(&&port.name)));
                dirty.extend(named.flat_map(|pod| &pod.ips));
            }
        }
        // Most changes to a Node leave its addresses alone, and a cut may have a feed's worth of
        // blocks.
        if nodes_may_differ {
            let blocks = cidrs::node_blocks(cluster, &self.own_node, &self.selector_cache.peers);
            recut |= blocks != self.node_blocks;
            self.node_blocks = blocks;
        }
        if recut {
            self.recut(cluster, &mut dirty, changes);
        }
        dirty.sort_unstable();
        dirty.dedup();
        dirty.shrink_to_fit();
        self.classify(cluster, dirty, pod_at, changes);
    }

    fn note_namespaces(&mut self, cluster: &Cluster, touched: &Touched) {
        let mut names = BTreeSet::from_iter(&touched.namespaces);
        names.extend(touched.pods.iter().map(|pod| &pod.namespace));
        for name in names {
            if cluster.pods_in(name).next().is_some() {
                self.namespaces.insert(name.clone(), sketch_of(&cluster.namespace(name)));
            } else {
                self.namespaces.remove(name);
            }
        }
    }

    fn selected<'a>(
        &self,
        cluster: &'a Cluster,
        selector: &'a PodSelector,
    ) -> impl Iterator<Item = &'a Pod> + use<'a> {
        let names: Vec<Name> = match &selector.namespaces {
            Namespaces::Named(name) => vec![name.clone()],
            Namespaces::Matching(wanted) => {
                let needed = sketch_needed(&selector.namespaces);
                let likely = self
                    .namespaces
                    .iter()
                    .filter(|(_, has)| *has & needed == needed)
                    .map(|(name, _)| name);
                likely
                    .filter(|name| wanted.matches(&cluster.namespace(name).labels))
                    .cloned()
                    .collect()
            }
        };
        names.into_iter().flat_map(move |name| {
            let namespace = cluster.namespace(&name);
            let pods = cluster.pods_in(&name);
            pods.filter(move |pod| selector.pods.selects(&cluster.labelled(pod, &namespace)))
        })
    }

    fn recut(&mut self, cluster: &Cluster, dirty: &mut Vec<IpAddr>, changes: &mut PolicyChanges) {
        let mut known = HashMap::<(Family, Rc<BTreeSet<Id>>), IdentityId>::default();
        let with_identity = |(prefix, blocks): (IpNet, Rc<BTreeSet<Id>>)| {
            let family = Family::of(prefix.addr());
            let identity = match known.entry((family, blocks)) {
                Entry::Occupied(found) => self.identities.share(*found.get()),
                Entry::Vacant(vacant) => {
                    let blocks = Some((*vacant.key().1).clone());
                    *vacant.insert(
                        self.identities.take(Identity { blocks, ..Identity::of_family(family) }),
                    )
                }
            };
            (prefix, identity)
        };
        let cidrs = cidrs::cut(&self.node_blocks, &self.selector_cache.peers)
            .into_iter()
            .map(with_identity);
        let before = std::mem::replace(&mut self.cidrs, cidrs.collect());
        for difference in cidrs::differences(&before, &self.cidrs) {
            dirty.extend(cluster.pod_addresses_in(difference.prefix));
        }
        if before != self.cidrs {
            changes.cidrs = Some(self.cidrs.clone());
        }
        before.into_values().for_each(|identity| self.identities.release(identity));
    }

    fn classify<'a>(
        &mut self,
        cluster: &'a Cluster,
        dirty: Vec<IpAddr>,
        pod_at: impl Fn(IpAddr) -> Option<&'a Pod>,
        changes: &mut PolicyChanges,
    ) {
        let mut by_namespace = HashMap::<&Name, (_, Vec<(Id, &Selector)>)>::default();
        let mut known = HashMap::<(IdentityId, Matches), IdentityId>::default();
        let all = if dirty.is_empty() { Vec::new() } else { self.selector_cache.selectors() };
        changes.peers.reserve_exact(dirty.len());
        for address in dirty {
            let peer = pod_at(address).map(|pod| {
                let (namespace, selectors) =
                    by_namespace.entry(&pod.key.namespace).or_insert_with(|| {
                        let namespace = cluster.namespace(&pod.key.namespace);
                        let selectors = asked_of(&all, &namespace);
                        (namespace, selectors)
                    });
                let labelled = cluster.labelled(pod, namespace);
                let matches = Matches {
                    selectors: selectors
                        .iter()
                        .filter(|(_, selector)| selector.selects(&labelled))
                        .map(|(id, _)| *id)
                        .collect(),
                    ports: pod
                        .ports
                        .iter()
                        .filter(|port| self.selector_cache.port_names.contains(&port.name))
                        .cloned()
                        .collect(),
                };
                let family = Family::of(address);
                let cidr = longest_match(&self.cidrs, address.into())
                    .copied()
                    .unwrap_or(IdentityId::of_family(family));
                let key = (cidr, matches);
                let identity = match known.get(&key) {
                    Some(&identity) => self.identities.share(identity),
                    None => {
                        let blocks =
                            self.identities.get(&cidr).and_then(|cidr| cidr.blocks.clone());
                        let identity = self.identities.take(Identity {
                            blocks,
                            pod: Some(key.1.clone()),
                            ..Identity::of_family(family)
                        });
                        *known.entry(key).or_insert(identity)
                    }
                };
                PodPeer { identity, pod_uid_hash: pod.kubelet_uid().short() }
            });
            changes.peers.push((address, peer));
        }
        // Nearly every one misses the cache, and in a short loop those waits overlap.
        changes.peers.retain(|&(address, peer)| {
            let before = self.pods.set(address, peer);
            if let Some(before) = before {
                self.identities.release(before.identity);
            }
            before != peer
        });
    }
}

/// Two bits for each label. Most namespaces that lack a label lack one of its bits, which saves a
/// selector from reading the labels of them all, and a namespace from asking every selector.
fn sketch<'a>(labels: impl Iterator<Item = (&'a str, &'a str)>) -> u64 {
    let hashes = labels.map(|label| FixedState::default().hash_one(label));
    hashes.fold(0, |bits, hash| bits | 1 << (hash % 64) | 1 << (hash / 64 % 64))
}

fn sketch_of(namespace: &Namespace) -> u64 {
    sketch(namespace.labels.iter().map(|(key, value)| (key.as_str(), value.as_str())))
}

/// The bits that every namespace among `wanted` has.
fn sketch_needed(wanted: &Namespaces) -> u64 {
    match wanted {
        Namespaces::Named(name) => sketch([(Namespace::NAME_LABEL, name.as_str())].into_iter()),
        Namespaces::Matching(selector) => sketch(selector.exact_labels()),
    }
}

/// Whether no label of a namespace rules its pods out.
pub fn is_wide(selector: &PodSelector) -> bool {
    sketch_needed(&selector.namespaces) == 0
}

/// A pod selector, its id and its [`sketch_needed`].
type Asking<'a> = (&'a PodSelector, Id, u64);

impl SelectorCache {
    fn selectors(&self) -> Vec<Asking<'_>> {
        let selectors = self.peers.iter().filter_map(|(id, peer)| match peer.as_ref() {
            PeerSet::Pods(selector) => Some((selector, *id, sketch_needed(&selector.namespaces))),
            PeerSet::Nodes(_) | PeerSet::OwnNode | PeerSet::Blocks { .. } | PeerSet::List(_) => {
                None
            }
        });
        selectors.collect()
    }
}

/// The selectors that apply in `namespace`.
fn asked_of<'a>(selectors: &[Asking<'a>], namespace: &Namespace) -> Vec<(Id, &'a Selector)> {
    let has = sketch_of(namespace);
    let applies = |(selector, _, needed): &&Asking| {
        has & needed == *needed && selector.namespaces.matches(namespace)
    };
    selectors.iter().filter(applies).map(|(selector, id, _)| (*id, &selector.pods)).collect()
}
