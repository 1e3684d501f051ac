//! Sorts pods and addresses into the identities that policy cannot tell apart.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use indexmap::{IndexMap, IndexSet};
use weir_model::{Cluster, Family, Key, Name, Peer, PerDirection, Pod, Rule, address_bits};

use super::identity::{Compiled, CompiledRule, Identity};
use super::index::SelectorIndex;
use super::shortlist::Shortlist;
use super::{Group, Matrix, Members, workload_of};
use crate::{Addresses, Ports};

/// The id of the peer that a rule without peers has, and that everybody matches.
const ANYONE: usize = 0;

/// What one workload's pods add up to. Workloads that are equal in it form a group.
#[derive(Default, PartialEq, Eq, Hash)]
struct Profile {
    namespace: Name,
    identities: BTreeSet<usize>,
    host: Option<usize>,
    hosts_beside: BTreeSet<usize>,
    replicated: bool,
    apart: bool,
}

#[derive(Default)]
struct Compiler<'a> {
    peers: IndexSet<Option<&'a Peer>>,
    port_names: HashSet<&'a Name>,
}

impl<'a> Compiler<'a> {
    fn rule(&mut self, rule: &'a Rule) -> CompiledRule<'a> {
        let mut id = |peer| self.peers.insert_full(Some(peer)).0;
        let peers = match &rule.peers {
            // PLACEHOLDER: what the matrix cannot follow yet fails closed.
            _ if rule.is_beyond_placeholders() => {
                Vec::from_iter((rule.action != weir_model::Action::Allow).then_some(ANYONE))
            }
            None => vec![ANYONE],
            Some(peers) => peers.iter().map(|peer| id(&peer.value)).collect(),
        };
        let mut ports = Some(Ports::of_rule(rule, &[]));
        for entry in rule.ports.iter().flatten() {
            for name in entry.value.names() {
                self.port_names.insert(name);
                ports = None;
            }
        }
        CompiledRule { rule, peers, ports }
    }

    fn policies(&mut self, cluster: &'a Cluster) -> Vec<Compiled<'a>> {
        self.peers.insert(None);
        let in_force = cluster.enforced_policies();
        let mut compiled = Vec::new();
        for (at, (tier, policies)) in cluster.by_tier(in_force).into_iter().enumerate() {
            compiled.extend(policies.into_iter().map(|policy| Compiled {
                policy,
                tier: at,
                denies_by_default: PerDirection::from_fn(|it| policy.denies_by_default(tier, it)),
                is_allow_list: PerDirection::from_fn(|it| policy.is_allow_list(tier, it)),
                rules: PerDirection::from_fn(|it| {
                    policy.rules[it].iter().map(|rule| self.rule(rule)).collect()
                }),
            }));
        }
        compiled
    }
}

impl<'a> Matrix<'a> {
    /// The workloads that `apart` holds for share no group with the others.
    pub fn of(cluster: &'a Cluster, apart: impl Fn(&Key) -> bool) -> Self {
        let mut compiler = Compiler::default();
        let policies = compiler.policies(cluster);
        let peers = || compiler.peers.iter().enumerate();
        let subjects = SelectorIndex::of(policies.iter().map(|it| &it.policy.subject).enumerate());
        let selectors =
            SelectorIndex::of(peers().filter_map(|(id, peer)| Some((id, (*peer)?.as_pods()?))));
        let blocks = Vec::from_iter(peers().map(|(_, peer)| {
            peer.map_or_else(Addresses::all, |peer| Addresses::of_peer(peer, cluster))
        }));
        let segments = Family::ALL.map(|family| Addresses::cut(family, &Vec::from_iter(&blocks)));

        let mut identities = IndexSet::new();
        let mut workloads = BTreeMap::<Key, Profile>::new();
        let mut pod_identities = HashMap::<_, Vec<_>>::new();
        let hosts = hosts_by_node(cluster);
        for pod in cluster.pods().filter(|pod| !pod.finished && !pod.ips.is_empty()) {
            let mut identity = Identity::default();
            if pod.is_selectable() {
                let namespace = cluster.namespace(&pod.key.namespace);
                let applying = subjects.matching(&cluster.labelled(pod, &namespace));
                identity.policies = PerDirection::from_fn(|direction| {
                    let applies = |at: &usize| policies[*at].policy.applies(direction);
                    applying.iter().copied().filter(applies).collect()
                });
                identity.peers = selectors.matching(&cluster.labelled(pod, &namespace));
                let used = pod.ports.iter().filter(|port| compiler.port_names.contains(&port.name));
                identity.named = used.cloned().collect();
            }
            let name = workload_of(pod);
            let beside = pod.node.as_ref().and_then(|node| hosts.1.get(node));
            let host = hosts.0.get_index_of(&name).filter(|_| pod.host_network);
            let profile = workloads.entry(name).or_default();
            profile.replicated = !profile.identities.is_empty();
            profile.host = profile.host.or(host);
            profile.hosts_beside.extend(beside.into_iter().flatten());
            for &ip in &pod.ips {
                let mut identity = Identity { family: Family::of(ip), ..identity.clone() };
                let segments = &segments[identity.family as usize];
                identity
                    .peers
                    .extend(&segments[segments.partition_point(|it| it.0.1 < address_bits(ip))].1);
                identity.peers.sort_unstable();
                let id = identities.insert_full(identity).0;
                profile.identities.insert(id);
                pod_identities.entry(&pod.key).or_default().push(id);
            }
        }

        let mut groups = group_workloads(workloads, apart);
        let mut outside = IndexMap::<usize, Vec<_>>::new();
        for (family, segments) in Family::ALL.into_iter().zip(&segments) {
            for (range, peers) in segments {
                let identity = Identity { family, peers: peers.clone(), ..Identity::default() };
                outside.entry(identities.insert_full(identity).0).or_default().push(*range);
            }
        }
        groups.extend(outside.into_iter().map(|(identity, ranges)| Group {
            members: Members::Addresses(Addresses::of_ranges(identities[identity].family, ranges)),
            identities: vec![identity],
            host: None,
            hosts_beside: BTreeSet::new(),
            replicated: false,
        }));

        let identities = Vec::from_iter(identities);
        let mut groups_of = vec![Vec::new(); identities.len()];
        for (at, group) in groups.iter().enumerate() {
            group.identities.iter().for_each(|&identity| groups_of[identity].push(at));
        }
        let shortlist = Shortlist::of(&policies, &identities, compiler.peers.len());
        Self { policies, identities, groups, groups_of, pod_identities, shortlist }
    }
}

fn group_workloads(workloads: BTreeMap<Key, Profile>, apart: impl Fn(&Key) -> bool) -> Vec<Group> {
    let mut alike = IndexMap::<Profile, Vec<Key>>::new();
    for (key, profile) in workloads {
        let profile = Profile { namespace: key.namespace.clone(), apart: apart(&key), ..profile };
        alike.entry(profile).or_default().push(key);
    }
    let group = |(profile, keys): (Profile, _)| Group {
        members: Members::Workloads(keys),
        identities: profile.identities.into_iter().collect(),
        host: profile.host,
        hosts_beside: profile.hosts_beside,
        replicated: profile.replicated,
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
