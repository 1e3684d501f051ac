//! The namespaces and addresses that a new pod could have.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;

use fixedbitset::FixedBitSet;
use ipnet::IpNet;
use weir_model::{
    Cluster, Family, Labels, Name, Namespace, Namespaces, Peer, PodSelector, Settings,
};

use super::Budget;
use super::end::{End, Kind, Who};
use super::labels::LabelSet;
use super::pods::{Homes, Pods};
use crate::Addresses;

/// Where pods are taken to be if nothing says so. IPv6 pods often have public addresses.
const USUAL: [&str; 5] = ["10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16", "::/0"];

/// The namespaces and addresses that a new pod could have.
pub struct Universe {
    /// By name. One that is on both sides of a diff has its labels of the first.
    pub(super) namespaces: Vec<Namespace>,
    pub(super) pod_addresses: Addresses,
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
            let named = std::collections::BTreeSet::from_iter(named.filter(|it| !it.is_empty()));
            namespaces.extend(named.into_iter().map(|it| (it, cluster.namespace(it).into_owned())));
        }
        let namespaces = namespaces.into_values().collect();
        Self {
            namespaces,
            pod_addresses: pod_addresses(clusters, settings),
            matched: RefCell::default(),
        }
    }

    /// Whether a new pod could get `address`.
    pub fn is_pod_address(&self, address: IpAddr) -> bool {
        self.pod_addresses.contains(address)
    }

    fn index_of(&self, name: &Name) -> Option<usize> {
        self.namespaces.binary_search_by(|namespace| namespace.name.cmp(name)).ok()
    }

    pub(super) fn everywhere(&self) -> Pods {
        let mut known = FixedBitSet::with_capacity(self.namespaces.len());
        known.insert_range(..);
        let homes = Homes { known, unknown: Some(Homes::named()) };
        Pods { homes, labels: LabelSet::default(), addresses: self.pod_addresses.clone() }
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
            Pods { homes: homes.clone(), labels, addresses: self.pod_addresses.clone() }.checked()
        });
        Who { pods, addresses: Addresses::default() }
    }

    fn at(&self, addresses: Addresses) -> Who {
        let pods = Pods { addresses: addresses.and(&self.pod_addresses), ..self.everywhere() };
        Who { pods: pods.checked(), addresses }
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
        let known = self.index_of(&namespace.name);
        let fits = |pods: &Pods| {
            let at_home = match known {
                Some(at) => pods.homes.known.contains(at),
                None => {
                    pods.homes.unknown.as_ref().is_some_and(|it| it.contains(&namespace.labels))
                }
            };
            at_home
                && pods.labels.contains(labels)
                && address.is_none_or(|it| pods.addresses.contains(it))
        };
        fits(all)
            && (address.is_some() || all.addresses == self.pod_addresses)
            && !except.iter().any(fits)
    }

    /// The namespaces of the input in which `end` may have pods.
    pub(crate) fn known_in(&self, end: &End) -> Vec<&Namespace> {
        let Kind::Pods { all, .. } = &end.0 else { return Vec::new() };
        all.homes.known.ones().map(|at| &self.namespaces[at]).collect()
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
            address: pods.addresses.last(family)?,
            pod: Some((namespace, pods.labels.sample())),
        })
    }
}

fn pod_addresses(clusters: &[&Cluster], settings: &Settings) -> Addresses {
    let stated = Addresses::from_iter(clusters.iter().flat_map(|it| settings.pod_ranges(it)));
    let held = Addresses::from_iter(clusters.iter().flat_map(|cluster| {
        let ips = cluster.pods().filter(|pod| pod.is_selectable()).flat_map(|pod| &pod.ips);
        ips.filter(|&&ip| !cluster.is_made_up(ip)).map(|&ip| IpNet::from(ip))
    }));
    let policies = clusters.iter().flat_map(|cluster| cluster.policies());
    let rules = policies.flat_map(|it| it.rules.values().flatten());
    let mut blocks = Vec::new();
    for peer in rules.flat_map(|rule| rule.peers.iter().flatten()) {
        if let Some((cidr, except)) = peer.value.as_cidr() {
            blocks.extend(except.iter().copied().chain([cidr]));
        }
    }
    // A pod's address is not for keeps, so a block of one address means something else.
    let hosts = blocks.iter().copied().filter(|it: &IpNet| it.prefix_len() == it.max_prefix_len());
    let usual = Addresses::from_iter(USUAL.iter().filter_map(|cidr| cidr.parse().ok()));
    let (hosts, blocks) = (Addresses::from_iter(hosts), Addresses::from_iter(blocks.clone()));

    let mut all = Addresses::default();
    for family in Family::ALL.map(Addresses::family) {
        let (seen, held) = (stated.or(&held), held.and(&family));
        if !seen.is_empty() && !seen.meets(&family) && !blocks.meets(&family) {
            continue;
        }
        // Some CNIs pay no heed to the Nodes' podCIDRs.
        let choices = [stated.and(&family), usual.and(&family).minus(&hosts.minus(&held))];
        let fitting = choices.into_iter().find(|it| !it.is_empty() && held.minus(it).is_empty());
        all = all.or(&fitting.unwrap_or(family));
    }
    all
}
