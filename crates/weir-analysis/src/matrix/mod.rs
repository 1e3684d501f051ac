//! The ports that policy allows between any two existing pods or outside addresses.
//!
//! A pod's address is of an *identity*, which holds all that policy can see of it. Workloads of one
//! namespace whose pods are of the same identities form a *group*. Work is done once for each.

mod build;
mod compile;
mod covered;
mod identify;
mod identity;
mod index;
mod shortlist;
mod side;
mod term;

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use identity::{Applying, Compiled, Identity, Use};
use indexmap::IndexSet;
use itertools::Itertools;
use shortlist::Shortlist;
use weir_model::{ContainerPort, Direction, Family, Key, PerDirection, Pod, address_bits};

use crate::{Addresses, Citation, Ports};

pub(crate) struct Matrix<'a> {
    policies: Vec<Compiled<'a>>,
    /// For each peer, where it is written, in order.
    uses: PerDirection<Vec<Vec<Use>>>,
    /// Those of pods come first.
    identities: Vec<Identity>,
    /// For each identity.
    tiers: Vec<PerDirection<Vec<Applying>>>,
    /// For each identity of pods, one of them and its address.
    examples: Vec<(&'a Pod, IpAddr)>,
    /// For each family, the last address of each range that is of one identity, and that identity.
    segments: [Vec<(u128, usize)>; 2],
    /// Those of workloads, by name, and then those of addresses.
    pub groups: Vec<Group>,
    groups_of: Vec<Vec<usize>>,
    pod_identities: HashMap<&'a Key, Vec<usize>>,
    shortlist: Shortlist,
}

pub(crate) struct Group {
    pub members: Members,
    pub identities: Vec<usize>,
    /// Its number among the hostNetwork workloads, if it is one.
    host: Option<usize>,
    /// The hostNetwork workloads that share a node with it, which no policy can shut out.
    hosts_beside: BTreeSet<usize>,
    /// Whether each workload has several pods, and so can connect to itself.
    pub replicated: bool,
    /// The identities that only one of a workload's several pods has. Such a workload is a group
    /// by itself.
    lone: BTreeSet<usize>,
}

/// The workloads or addresses at one end of a connection.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Members {
    /// Sorted.
    Workloads(Vec<Key>),
    /// Those among them that no pod holds.
    Addresses(Addresses),
    /// Pods that the input lacks, in words such as `any pod in shop`. They hold a space.
    Possible(String),
}

impl Members {
    pub fn workloads(&self) -> &[Key] {
        match self {
            Self::Workloads(keys) => keys,
            Self::Addresses(_) | Self::Possible(_) => &[],
        }
    }

    pub fn addresses(&self) -> Option<&Addresses> {
        match self {
            Self::Workloads(_) | Self::Possible(_) => None,
            Self::Addresses(addresses) => Some(addresses),
        }
    }

    pub fn possible(&self) -> Option<&str> {
        match self {
            Self::Workloads(_) | Self::Addresses(_) => None,
            Self::Possible(words) => Some(words),
        }
    }

    /// Each workload or CIDR, or the words.
    pub fn names(&self) -> Vec<String> {
        match self {
            Self::Workloads(keys) => keys.iter().map(Key::to_string).collect(),
            Self::Addresses(set) => set.cidrs().iter().map(ToString::to_string).collect(),
            Self::Possible(words) => vec![words.clone()],
        }
    }
}

/// The name by which output knows a pod: its workload's, where it has one.
pub fn workload_of(pod: &Pod) -> Key {
    let owner_ref =
        pod.deployment().or(pod.owner_ref.as_ref().map(|owner_ref| owner_ref.name.as_str()));
    owner_ref.map_or_else(|| pod.key.clone(), |name| Key::new(pod.key.namespace.clone(), name))
}

impl<'a> Matrix<'a> {
    /// One for each of its addresses.
    pub fn identities_of(&self, pod: &Pod) -> &[usize] {
        self.pod_identities.get(&pod.key).map_or(&[], Vec::as_slice)
    }

    /// The identity of an address, which `pod` holds if there is one.
    pub fn identity_at(&self, address: IpAddr, pod: Option<&Pod>) -> Option<usize> {
        let Some(pod) = pod.filter(|pod| pod.is_selectable()) else {
            let segments = &self.segments[Family::of(address) as usize];
            let at = segments.partition_point(|segment| segment.0 < address_bits(address));
            return segments.get(at).map(|segment| segment.1);
        };
        self.identities_of(pod)
            .iter()
            .copied()
            .find(|&it| self.identities[it].family.holds(address))
    }

    /// A pod of an identity, and its address.
    pub fn example(&self, identity: usize) -> Option<(&'a Pod, IpAddr)> {
        self.examples.get(identity).copied().filter(|example| example.0.is_selectable())
    }

    /// Identities that are equal in this allow the same in `direction`, whatever the other end is.
    pub fn stance(
        &self,
        identity: usize,
        direction: Direction,
    ) -> (Family, &[usize], &[ContainerPort], &[usize]) {
        let it = &self.identities[identity];
        let narrows = it.policies[direction].iter().any(|&at| self.policies[at].narrows_subject);
        (it.family, &it.policies[direction], &it.named, if narrows { &it.peers } else { &[] })
    }

    /// The pairs of identities that are of one family.
    pub fn pairs(&self, from: &[usize], to: &[usize]) -> Vec<(usize, usize)> {
        let all = from.iter().copied().cartesian_product(to.iter().copied());
        all.filter(|&(from, to)| self.identities[from].family == self.identities[to].family)
            .collect()
    }

    pub fn allowed(&self, pair: (usize, usize)) -> Ports {
        let [out, into] = Direction::ALL.map(|direction| self.judge(direction, pair, 0, |_, _| {}));
        out.and(&into)
    }

    /// The identities that one can reach, and on which ports: those of pods, and with `outside`
    /// the others too.
    fn identity_row(&self, from: usize, outside: bool) -> impl Iterator<Item = (usize, Ports)> {
        let source = &self.identities[from];
        (self.shortlist.targets(&self.policies, source, outside).into_ones())
            .filter(move |&to| self.identities[to].family == source.family)
            .map(move |to| (to, self.allowed((from, to))))
            .filter(|(_, ports)| !ports.is_empty())
    }

    /// Whether `from` is the node of one of the pods of `to`.
    pub fn is_own_node(&self, from: usize, to: usize) -> bool {
        let calls =
            |(from, to): (usize, usize)| self.identities[from].is_node_of(&self.identities[to]);
        let (source, target) = (&self.groups[from], &self.groups[to]);
        self.is_exempt(from, to)
            || source.host.is_some()
                && self.pairs(&source.identities, &target.identities).into_iter().any(calls)
    }

    /// Whether `from` is an address of the node of a pod of `to` whose policies mind its node.
    pub fn is_own_nodes_address(&self, from: usize, to: usize) -> bool {
        let of = |at: usize| self.groups[at].identities.iter().map(|&it| &self.identities[it]);
        let mut holders = of(from).filter_map(|it| it.host.as_ref()).flat_map(|it| &it.holders);
        self.groups[from].members.addresses().is_some()
            && holders.any(|node| of(to).any(|it| it.node.as_ref() == Some(node)))
    }

    /// Whether some rule can deny a pod of `group` its own node.
    pub fn binds_own_node(&self, group: usize) -> bool {
        let identities = self.groups[group].identities.iter();
        let policies = identities.flat_map(|&it| &self.identities[it].policies.ingress);
        policies.flat_map(|&at| &self.policies[at].rules.ingress).any(|it| it.rule.binds_own_node)
    }

    /// Whether `from` is the node of one of the pods of `to`, and no rule could mind.
    fn is_exempt(&self, from: usize, to: usize) -> bool {
        let (from, to) = (&self.groups[from], &self.groups[to]);
        from.host.is_some_and(|host| to.hosts_beside.contains(&host))
            && !self.pairs(&from.identities, &to.identities).is_empty()
    }

    /// The groups of which some pod of this group can reach some pod, in order, and on which ports.
    pub fn row(&self, from: usize) -> Vec<(usize, Ports)> {
        let is_outside = |at: usize| self.groups[at].members.addresses().is_some();
        let mut row = Vec::new();
        for &identity in &self.groups[from].identities {
            for (to, ports) in self.identity_row(identity, !is_outside(from)) {
                // A workload calls itself by way of another replica.
                let is_same_pod = identity == to && self.groups[from].lone.contains(&to);
                let is_listed = |&&to: &&usize| {
                    !(is_outside(from) && is_outside(to) || is_same_pod && to == from)
                };
                row.extend(
                    self.groups_of[to].iter().filter(is_listed).map(|&to| (to, ports.clone())),
                );
            }
        }
        if self.groups[from].host.is_some() {
            let beside = (0..self.groups.len()).filter(|&to| self.is_exempt(from, to));
            row.extend(beside.map(|to| (to, Ports::all())));
        }
        row.sort_by_key(|cell| cell.0);
        row.dedup_by(|next, kept| {
            if next.0 == kept.0 {
                kept.1 = kept.1.or(&next.1);
            }
            next.0 == kept.0
        });
        row
    }

    /// The lines that bear on `ports` between two groups in one direction, and what it allows.
    pub fn trace(
        &self,
        direction: Direction,
        (from, to): (usize, usize),
        ports: &Ports,
    ) -> (Vec<Citation<'a>>, Ports) {
        /// Thousands of policies may isolate one pod, and a few are enough to find a cause among.
        const ISOLATIONS: usize = 16;
        let mut lines = IndexSet::new();
        let pairs = self.pairs(&self.groups[from].identities, &self.groups[to].identities);
        let allowed = pairs.into_iter().map(|pair| {
            self.judge(direction, pair, ISOLATIONS, |line, hit| {
                lines.extend(hit.meets(ports).then_some(line))
            })
        });
        let allowed = allowed.collect();
        (Vec::from_iter(lines), allowed)
    }
}
