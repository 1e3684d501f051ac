//! Finds the identity of a pod or an address.

use std::collections::HashMap;
use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools;
use weir_model::{Cluster, Family, Name, PerDirection, Pod, address_bits};

use super::compile::Compiler;
use super::identity::{Compiled, Host, Identity};
use super::index::SelectorIndex;
use super::term::{HOLDERS, demanded, matches_pod};
use crate::Addresses;
use crate::peers::Holder;

/// Ranges of addresses, in order, each with the ids of the peers that match there.
type Segments = Vec<((u128, u128), Vec<usize>)>;

pub(super) struct Identifier<'c, 'a> {
    cluster: &'a Cluster,
    compiler: &'c Compiler<'a>,
    policies: &'c [Compiled<'a>],
    subjects: SelectorIndex<'a>,
    /// The peers that select pods, by a selector that they demand.
    selectors: SelectorIndex<'a>,
    /// Those that demand none.
    unindexed: Vec<usize>,
    /// For each of the [`HOLDERS`] and each family.
    segments: [[Segments; 2]; 3],
    /// The nodes at each address, if any policy tells its own from the others.
    nodes: HashMap<IpAddr, Vec<Name>>,
}

impl<'c, 'a> Identifier<'c, 'a> {
    pub fn of(
        cluster: &'a Cluster,
        compiler: &'c Compiler<'a>,
        policies: &'c [Compiled<'a>],
    ) -> Self {
        let selecting =
            || compiler.terms.iter().enumerate().filter_map(|(id, it)| Some((id, it.selecting?)));
        let nodes = cluster.nodes().filter(|_| compiler.tells_own_node);
        let nodes = nodes
            .flat_map(|node| node.addresses().map(|ip| (ip, node.name.clone())))
            .into_group_map();
        // These cut the segments at each node's address, and are no peers.
        let apart = Vec::from_iter(nodes.keys().map(|&ip| Addresses::from_iter([IpNet::from(ip)])));
        let segments = [0, 1, 2].map(|at| {
            let sets =
                Vec::from_iter(compiler.terms.iter().map(|it| &it.addresses[at]).chain(&apart));
            Family::ALL.map(|family| {
                let mut segments = Addresses::cut(family, &sets);
                segments.iter_mut().for_each(|it| it.1.retain(|&id| id < compiler.terms.len()));
                segments
            })
        });
        Self {
            subjects: SelectorIndex::of(policies.iter().map(|it| &it.policy.subject).enumerate()),
            selectors: SelectorIndex::of(
                selecting().filter_map(|(id, it)| Some((id, demanded(it)?))),
            ),
            unindexed: selecting().filter(|it| demanded(it.1).is_none()).map(|it| it.0).collect(),
            cluster,
            compiler,
            policies,
            segments,
            nodes,
        }
    }

    fn segments(&self, holder: Holder, family: Family) -> &Segments {
        &self.segments[HOLDERS.iter().position(|&it| it == holder).unwrap_or(0)][family as usize]
    }

    fn peers_at(&self, address: IpAddr, holder: Holder) -> &[usize] {
        let segments = self.segments(holder, Family::of(address));
        &segments[segments.partition_point(|it| it.0.1 < address_bits(address))].1
    }

    /// Ranges that cover `family`, each of one identity where no pod is.
    pub fn ranges(&self, family: Family) -> impl Iterator<Item = (u128, u128)> {
        self.segments(Holder::Other, family).iter().map(|segment| segment.0)
    }

    /// `caller` is the node of the hostNetwork pod that is at the address, if one is.
    pub fn address(&self, address: IpAddr, caller: Option<&Name>) -> Identity {
        let holders = self.nodes.get(&address).cloned().unwrap_or_default();
        let is_host = self.compiler.tells_own_node && (caller.is_some() || !holders.is_empty());
        let host = is_host.then(|| {
            Box::new(Host {
                holders,
                caller: caller.cloned(),
                peers: self.peers_at(address, Holder::OwnNode).to_vec(),
            })
        });
        let peers = self.peers_at(address, Holder::Other).to_vec();
        Identity { family: Family::of(address), peers, host, ..Identity::default() }
    }

    /// One for each of its addresses.
    pub fn pod(&self, pod: &Pod) -> Vec<Identity> {
        if !pod.is_selectable() {
            return pod.ips.iter().map(|&ip| self.address(ip, pod.node.as_ref())).collect();
        }
        let namespace = self.cluster.namespace(&pod.key.namespace);
        let labelled = self.cluster.labelled(pod, &namespace);
        let (applying, selected) =
            (self.subjects.matching(&labelled), self.selectors.matching(&labelled));
        let policies = PerDirection::from_fn(|direction| {
            let applies = |at: &usize| self.policies[*at].policy.applies(direction);
            Vec::from_iter(applying.iter().copied().filter(applies))
        });
        let node = pod
            .node
            .as_ref()
            .filter(|_| applying.iter().any(|&at| self.policies[at].depends_on_node));
        let named = pod.ports.iter().filter(|port| self.compiler.port_names.contains(&port.name));
        let at = |&ip: &IpAddr| {
            let matches = |&&id: &&usize| {
                let peer = self.compiler.terms[id].selecting;
                peer.is_some_and(|it| it.as_pods().is_some() || matches_pod(it, &labelled, ip))
            };
            let peers = selected.iter().chain(&self.unindexed).filter(matches);
            Identity {
                family: Family::of(ip),
                policies: policies.clone(),
                peers: peers
                    .chain(self.peers_at(ip, Holder::Pod))
                    .copied()
                    .sorted_unstable()
                    .collect(),
                named: named.clone().cloned().collect(),
                node: node.cloned(),
                host: None,
            }
        };
        pod.ips.iter().map(at).collect()
    }
}
