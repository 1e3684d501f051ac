//! The namespaces and addresses that a new pod could have.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use fixedbitset::FixedBitSet;
use weir_model::{
    Cluster, Family, Key, Labels, Name, Namespace, Namespaces, Peer, Pod, PodSelector, Settings,
};

use super::Budget;
use super::end::{End, Kind, Who};
use super::labels::LabelSet;
use super::pods::{Homes, Member, Pods};
use super::pool::Pool;
use crate::{Addresses, workload_of};

/// The namespaces and addresses that a new pod could have.
pub struct Universe {
    /// By name. One that is on both sides of a diff has its labels of the first.
    pub(super) namespaces: Vec<Namespace>,
    pub(super) pool: Pool,
    /// The whole pool, spread.
    anywhere: Addresses,
    /// Many rules share a selector of namespaces, and there may be many namespaces to try it on.
    matched: RefCell<HashMap<(*const Cluster, Namespaces), Homes>>,
}

/// One member of an [`End`].
#[derive(Clone, Debug)]
pub struct Sample {
    pub address: IpAddr,
    /// Its namespace and labels.
    pub pod: Option<(Namespace, Labels)>,
}

impl Universe {
    pub(crate) fn of(clusters: &[&Cluster], settings: &Settings) -> Self {
        let mut namespaces = BTreeMap::new();
        for cluster in clusters.iter().rev() {
            let keys = cluster.policies().map(|it| &it.key).chain(cluster.pods().map(|it| &it.key));
            let named =
                keys.map(|key| &key.namespace).chain(cluster.namespaces().map(|it| &it.name));
            let named = BTreeSet::from_iter(named.filter(|it| !it.is_empty()));
            namespaces.extend(named.into_iter().map(|it| (it, cluster.namespace(it).into_owned())));
        }
        let namespaces = namespaces.into_values().collect();
        let pool = Pool::of(clusters, settings);
        let anywhere = pool.spread(&Addresses::all());
        Self { namespaces, pool, anywhere, matched: RefCell::default() }
    }

    /// Whether a new pod could get `address`.
    pub fn is_pod_address(&self, address: IpAddr) -> bool {
        self.pool.contains(address)
    }

    fn index_of(&self, name: &Name) -> Option<usize> {
        self.namespaces.binary_search_by(|namespace| namespace.name.cmp(name)).ok()
    }

    pub(super) fn everywhere(&self) -> Pods {
        let mut known = FixedBitSet::with_capacity(self.namespaces.len());
        known.insert_range(..);
        let homes = Homes { known, unknown: Some(Homes::named()) };
        Pods { homes, labels: LabelSet::default(), addresses: self.anywhere.clone() }
    }

    fn homes(&self, cluster: &Cluster, namespaces: &Namespaces) -> Homes {
        let mut known = FixedBitSet::with_capacity(self.namespaces.len());
        let selector = match namespaces {
            Namespaces::Matching(selector) => selector,
            Namespaces::Named(name) => {
                known.extend(self.index_of(name));
                return Homes { known, unknown: None };
            }
        };
        // One that this side knows nothing of is as the other side has it.
        let mut own = cluster.namespaces().peekable();
        for (at, other) in self.namespaces.iter().enumerate() {
            let unused = || {
                cluster.pods_in(&other.name).next().is_none()
                    && cluster.policies_in(&other.name).next().is_none()
            };
            let matches = match own.next_if(|own| own.name == other.name) {
                Some(own) => selector.matches(&own.labels),
                None if unused() => selector.matches(&other.labels),
                None => selector.matches(&Namespace::implied(other.name.clone()).labels),
            };
            known.set(at, matches);
        }
        let unknown = LabelSet::of(selector).and_then(|mut labels| {
            if let Some((key, mut names)) = labels.0.remove_entry(Namespace::NAME_LABEL) {
                names
                    .listed
                    .retain(|name| name.as_ref().is_none_or(|it| self.index_of(it).is_none()));
                labels = labels.with(&key, &names)?;
            }
            labels.and(&Homes::named())
        });
        Homes { known, unknown }
    }

    pub(crate) fn selected(&self, cluster: &Cluster, selector: &PodSelector) -> Who {
        let mut matched = self.matched.borrow_mut();
        let homes = (matched.entry((cluster, selector.namespaces.clone())))
            .or_insert_with(|| self.homes(cluster, &selector.namespaces));
        let pods = LabelSet::of(&selector.pods).and_then(|labels| {
            Pods { homes: homes.clone(), labels, addresses: self.anywhere.clone() }.checked()
        });
        Who { pods, addresses: Addresses::default() }
    }

    fn at(&self, addresses: Addresses) -> Who {
        let pods = Pods { addresses: self.pool.spread(&addresses), ..self.everywhere() };
        Who { pods: pods.checked(), addresses }
    }

    /// Whether `who` asks nothing but an address.
    pub(super) fn is_block(&self, who: &Who) -> bool {
        who.pods
            .as_ref()
            .is_none_or(|it| it.labels.0.is_empty() && it.homes == self.everywhere().homes)
    }

    pub(crate) fn anyone(&self) -> Who {
        self.at(Addresses::all())
    }

    pub(crate) fn peer(&self, cluster: &Cluster, peer: &Peer) -> Who {
        match peer {
            Peer::Pods(selector) => self.selected(cluster, selector),
            // PLACEHOLDER: these miss the pods that they match.
            Peer::OwnNode | Peer::Outside | Peer::All(_) | Peer::Not(_) => {
                Who { pods: None, addresses: Addresses::of_peer(peer, cluster) }
            }
            Peer::Cidr { .. } | Peer::Addresses(_) => self.at(Addresses::of_peer(peer, cluster)),
            Peer::Nodes(_) => Who { pods: None, addresses: Addresses::of_peer(peer, cluster) },
        }
    }

    /// Whether `end` holds such a pod. `None` for its address means any that a pod could get.
    pub fn holds(
        &self,
        end: &End,
        namespace: &Namespace,
        labels: &Labels,
        address: Option<IpAddr>,
    ) -> bool {
        let Kind::Pods { all, except } = &end.0 else { return false };
        let member = self.member(namespace, labels, address);
        all.contains(&member)
            && (address.is_some() || all.addresses == self.anywhere)
            && !except.iter().any(|hole| hole.contains(&member))
    }

    fn member(&self, namespace: &Namespace, labels: &Labels, address: Option<IpAddr>) -> Member {
        let home = self.index_of(&namespace.name).ok_or_else(|| namespace.labels.clone());
        Member { home, labels: labels.clone(), address }
    }

    /// The end that is this pod alone, at one of its addresses.
    pub(crate) fn only(&self, cluster: &Cluster, pod: &Pod, address: IpAddr) -> End {
        let namespace = cluster.namespace(&pod.key.namespace);
        End(Kind::One(self.member(&namespace, &pod.labels, Some(address)).into()))
    }

    /// The workloads of `cluster` that have a pod in `end`.
    pub(crate) fn workloads_in(&self, cluster: &Cluster, end: &End) -> BTreeSet<Key> {
        let Kind::Pods { all, .. } = &end.0 else { return BTreeSet::new() };
        let mut keys = BTreeSet::new();
        for namespace in all.homes.known.ones().map(|at| &self.namespaces[at]) {
            let held = cluster.pods_in(&namespace.name).filter(|pod| {
                let given = |ip| Some(ip).filter(|&ip| !cluster.is_made_up(ip));
                let holds = |&ip| self.holds(end, namespace, &pod.labels, given(ip));
                pod.is_selectable() && pod.ips.iter().any(holds)
            });
            keys.extend(held.map(workload_of));
        }
        keys
    }

    /// A member of `end` with an address of `family`.
    pub fn sample(&self, end: &End, family: Family) -> Option<Sample> {
        if let Some(addresses) = end.addresses() {
            return Some(Sample { address: addresses.last(family)?, pod: None });
        }
        let pods = end.some_pods(family, &Budget::of(100_000)).ok()??;
        let namespace = match pods.homes.known.ones().next() {
            Some(at) => self.namespaces[at].clone(),
            None => {
                let labels = pods.homes.unknown?.sample();
                Namespace::new(labels.get(Namespace::NAME_LABEL)?.clone(), &labels)
            }
        };
        Some(Sample {
            address: self.pool.narrow(&pods.addresses).last(family)?,
            pod: Some((namespace, pods.labels.sample())),
        })
    }
}
