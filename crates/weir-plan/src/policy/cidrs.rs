//! Cuts the address space at every block, exception and selected node that a rule names.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use ipnet::IpNet;
use itertools::Itertools;
use weir_model::Cluster;

use super::own_node::OwnNode;
use super::peer_sets::PeerSet;
use super::tables::IdentityId;
use crate::Id;

/// The addresses of each peer that stands for nodes.
pub type NodeBlocks = BTreeMap<Id, Vec<IpNet>>;

pub fn node_blocks(
    cluster: &Cluster,
    own: &OwnNode,
    peers: &BTreeMap<Id, Rc<PeerSet>>,
) -> NodeBlocks {
    let blocks = |(&id, peer): (&Id, &Rc<PeerSet>)| match peer.as_ref() {
        PeerSet::Nodes(selector) => {
            let nodes = cluster.nodes().filter(|node| selector.matches(&node.labels));
            Some((id, nodes.flat_map(|node| node.status_addresses()).map(IpNet::from).collect()))
        }
        PeerSet::OwnNode => Some((id, own.addresses.iter().copied().map(IpNet::from).collect())),
        PeerSet::Pods(_) | PeerSet::Blocks { .. } | PeerSet::List(_) => None,
    };
    peers.iter().filter_map(blocks).collect()
}

/// Each prefix but the two of length 0, which are the families, in order and with the peers that
/// hold it.
pub fn cut(
    nodes: &NodeBlocks,
    peers: &BTreeMap<Id, Rc<PeerSet>>,
) -> Vec<(IpNet, Rc<BTreeSet<Id>>)> {
    // Where each peer begins, or else ends.
    let mut marks = Vec::<(IpNet, bool, Id)>::new();
    for (&id, peer) in peers {
        let (begins, ends): (&[IpNet], &[IpNet]) = match peer.as_ref() {
            PeerSet::Pods(_) => continue,
            PeerSet::Blocks { cidrs, except } => (cidrs, except),
            PeerSet::List(cidrs) => (cidrs, &[]),
            PeerSet::Nodes(_) | PeerSet::OwnNode => (nodes.get(&id).map_or(&[], |it| it), &[]),
        };
        // An exception that is wider than its block takes all of it.
        let emptied = |cidr: &IpNet| ends.iter().any(|hole| hole.contains(cidr));
        marks.extend(begins.iter().filter(|cidr| !emptied(cidr)).map(|&it| (it, false, id)));
        marks.extend(ends.iter().map(|&it| (it, true, id)));
    }
    // A prefix sorts just before those within it.
    marks.sort();

    let mut around: Vec<(IpNet, Rc<BTreeSet<Id>>)> = Vec::new();
    let mut cidrs: Vec<(IpNet, Rc<BTreeSet<Id>>)> = Vec::new();
    for marks in marks.chunk_by(|a, b| a.0 == b.0) {
        let Some(&(prefix, ..)) = marks.first() else { continue };
        around.retain(|(outer, _)| outer.contains(&prefix));
        let mut blocks = around.last().map(|(_, blocks)| (**blocks).clone()).unwrap_or_default();
        for (_, ends, id) in marks {
            _ = if *ends { blocks.remove(id) } else { blocks.insert(*id) };
        }
        // The blocks of a long list mostly have the same.
        let last = cidrs.last().map(|(_, last)| last).filter(|last| ***last == blocks);
        let blocks = last.cloned().unwrap_or_else(|| Rc::new(blocks));
        cidrs.extend((prefix.prefix_len() > 0).then(|| (prefix, blocks.clone())));
        around.push((prefix, blocks));
    }
    cidrs
}

/// A prefix that only one of two tables has, or that has another identity in each.
#[derive(Debug, PartialEq, Eq)]
pub struct Difference {
    pub prefix: IpNet,
    /// The identity of its longest match in each.
    pub identities: [Option<IdentityId>; 2],
    /// The second table lacks it.
    pub is_gone: bool,
}

/// In one walk through both, since a look-up for each would hold the agent up.
pub fn differences<'a>(
    before: &'a BTreeMap<IpNet, IdentityId>,
    after: &'a BTreeMap<IpNet, IdentityId>,
) -> impl Iterator<Item = Difference> + use<'a> {
    let mut around: Vec<(IpNet, [Option<IdentityId>; 2])> = Vec::new();
    before.iter().merge_join_by(after, |a, b| a.0.cmp(b.0)).filter_map(move |pair| {
        let own = [pair.as_ref().left(), pair.as_ref().right()].map(|it| it.map(|it| *it.1));
        let prefix = *pair.into_left().0;
        while around.pop_if(|(outer, _)| !outer.contains(&prefix)).is_some() {}
        let outer = around.last().map(|it| it.1).unwrap_or_default();
        let identities = [own[0].or(outer[0]), own[1].or(outer[1])];
        around.push((prefix, identities));
        (own[0] != own[1]).then_some(Difference { prefix, identities, is_gone: own[1].is_none() })
    })
}

/// The value of the longest prefix in `table` that holds all of `prefix`.
pub fn longest_match<T>(table: &BTreeMap<IpNet, T>, mut prefix: IpNet) -> Option<&T> {
    loop {
        // Whatever holds `prefix` also holds the entry before it, if it is not that entry.
        let (found, value) = table.range(..=prefix).next_back()?;
        if found.contains(&prefix) {
            return Some(value);
        }
        if found.addr().is_ipv4() != prefix.addr().is_ipv4() {
            return None;
        }
        while !prefix.contains(found) {
            prefix = prefix.supernet()?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_walk_finds_what_a_look_up_for_each_prefix_does() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut entry = |_| {
                let address = std::net::Ipv4Addr::new(10, random.u8(..), 0, 0).into();
                (
                    IpNet::new(address, random.u8(8..14)).unwrap().trunc(),
                    IdentityId([random.u8(..2); 16]),
                )
            };
            let [before, after] = [(); 2].map(|()| BTreeMap::from_iter((0..12).map(&mut entry)));
            let all = BTreeSet::from_iter(before.keys().chain(after.keys()).copied());
            let wanted =
                all.into_iter().filter(|it| before.get(it) != after.get(it)).map(|prefix| {
                    let identities = [&before, &after].map(|it| longest_match(it, prefix).copied());
                    Difference { prefix, identities, is_gone: !after.contains_key(&prefix) }
                });
            assert_eq!(Vec::from_iter(differences(&before, &after)), Vec::from_iter(wanted));
        }
    }
}
