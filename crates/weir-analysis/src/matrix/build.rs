//! Sorts pods and addresses into the identities that policy cannot tell apart.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use indexmap::{IndexMap, IndexSet};
use weir_model::policy::Audited;
use weir_model::{Cluster, Family, Key, Name, PerDirection, Pod};

use super::compile::Compiler;
use super::identify::Identifier;
use super::identity::Identity;
use super::shortlist::Shortlist;
use super::{Group, Matrix, Members, workload_of};
use crate::Addresses;

/// What one workload's pods add up to. Workloads that are equal in it form a group.
#[derive(Default, PartialEq, Eq, Hash)]
struct Profile {
    namespace: Name,
    identities: BTreeSet<usize>,
    host: Option<usize>,
    hosts_beside: BTreeSet<usize>,
    replicated: bool,
    /// The identities that only one of its pods has.
    lone: BTreeSet<usize>,
    apart: bool,
}

impl<'a> Matrix<'a> {
    /// The workloads that `apart` holds for share no group with the others.
    pub fn of(cluster: &'a Cluster, apart: impl Fn(&Key) -> bool) -> Self {
        Self::counting(cluster, Audited::LeftOut, apart)
    }

    /// As [`Self::of`], with or without the audited policies.
    pub fn counting(cluster: &'a Cluster, audited: Audited, apart: impl Fn(&Key) -> bool) -> Self {
        let mut compiler = Compiler::of(cluster);
        let policies = compiler.policies(audited);
        let identifier = Identifier::of(cluster, &compiler, &policies);

        let (mut identities, mut examples) = (IndexSet::new(), Vec::new());
        let mut workloads = BTreeMap::<Key, Profile>::new();
        let mut pod_identities = HashMap::<_, Vec<_>>::new();
        let hosts = hosts_by_node(cluster);
        for pod in cluster.pods().filter(|pod| !pod.finished && !pod.ips.is_empty()) {
            let own = identifier.pod(pod);
            let name = workload_of(pod);
            // A pod whose policies mind its node is judged by its identity instead.
            let node = pod.node.as_ref().filter(|_| own.iter().all(|it| it.node.is_none()));
            let beside = node.and_then(|node| hosts.1.get(node));
            let host = hosts.0.get_index_of(&name).filter(|_| pod.host_network);
            let profile = workloads.entry(name).or_default();
            profile.replicated = !profile.identities.is_empty();
            profile.host = profile.host.or(host);
            profile.hosts_beside.extend(beside.into_iter().flatten());
            for (&ip, identity) in pod.ips.iter().zip(own) {
                let (id, is_new) = identities.insert_full(identity);
                if is_new {
                    examples.push((pod, ip));
                } else if pod.is_selectable() {
                    examples[id] = (pod, ip);
                }
                if profile.identities.insert(id) {
                    profile.lone.insert(id);
                } else {
                    profile.lone.remove(&id);
                }
                pod_identities.entry(&pod.key).or_default().push(id);
            }
        }

        let mut groups = group_workloads(workloads, apart);
        let mut outside = IndexMap::<usize, Vec<_>>::new();
        let mut identified = [Vec::new(), Vec::new()];
        for family in Family::ALL {
            for range in identifier.ranges(family) {
                let id =
                    identities.insert_full(identifier.address(family.address(range.0), None)).0;
                outside.entry(id).or_default().push(range);
                identified[family as usize].push((range.1, id));
            }
        }
        groups.extend(outside.into_iter().map(|(identity, ranges)| Group {
            members: Members::Addresses(Addresses::of_ranges(identities[identity].family, ranges)),
            identities: vec![identity],
            host: None,
            hosts_beside: BTreeSet::new(),
            replicated: false,
            lone: BTreeSet::new(),
        }));

        let identities = Vec::from_iter(identities);
        let mut groups_of = vec![Vec::new(); identities.len()];
        for (at, group) in groups.iter().enumerate() {
            group.identities.iter().for_each(|&identity| groups_of[identity].push(at));
        }
        let peers = compiler.terms.len();
        let tiers =
            |it: &Identity| PerDirection::from_fn(|direction| it.tiers(&policies, direction));
        Self {
            shortlist: Shortlist::of(&policies, &identities, examples.len(), peers),
            tiers: identities.iter().map(tiers).collect(),
            uses: PerDirection::from_fn(|direction| {
                super::compile::uses(&policies, direction, peers)
            }),
            segments: identified,
            policies,
            identities,
            examples,
            groups,
            groups_of,
            pod_identities,
        }
    }
}

fn group_workloads(workloads: BTreeMap<Key, Profile>, apart: impl Fn(&Key) -> bool) -> Vec<Group> {
    let mut alike = IndexMap::<_, Vec<Key>>::new();
    for (key, mut profile) in workloads {
        (profile.namespace, profile.apart) = (key.namespace.clone(), apart(&key));
        if !profile.replicated {
            profile.lone.clear();
        }
        let alone = (!profile.lone.is_empty()).then(|| key.clone());
        alike.entry((profile, alone)).or_default().push(key);
    }
    let group = |((profile, _), keys): ((Profile, _), _)| Group {
        members: Members::Workloads(keys),
        identities: profile.identities.into_iter().collect(),
        host: profile.host,
        hosts_beside: profile.hosts_beside,
        replicated: profile.replicated,
        lone: profile.lone,
    };
    alike.into_iter().map(group).collect()
}

/// The hostNetwork workloads, and which of them run on each node.
fn hosts_by_node(cluster: &Cluster) -> (IndexSet<Key>, HashMap<&Name, Vec<usize>>) {
    let (mut hosts, mut by_node) = (IndexSet::new(), HashMap::<_, Vec<_>>::new());
    let runs_on_host = |pod: &&Pod| pod.host_network && !pod.finished && !pod.ips.is_empty();
    for pod in cluster.pods().filter(runs_on_host) {
        let id = hosts.insert_full(workload_of(pod)).0;
        pod.node.iter().for_each(|node| by_node.entry(node).or_default().push(id));
    }
    (hosts, by_node)
}
