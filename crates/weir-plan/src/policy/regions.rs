//! Cuts the address space at every block, exception and selected node that a rule names.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use ipnet::IpNet;
use itertools::Itertools;
use weir_model::Cluster;

use super::subject::PeerSet;
use crate::Id;

/// Each prefix but the two of length 0, which are the families, in order and with the peers that hold it.
pub fn cut(cluster: &Cluster, peers: &BTreeMap<Id, Rc<PeerSet>>) -> Vec<(IpNet, Rc<BTreeSet<Id>>)> {
    // Where each peer begins, or else ends.
    let mut marks = Vec::<(IpNet, bool, Id)>::new();
    for (&id, peer) in peers {
        let (begins, ends): (Vec<IpNet>, &[IpNet]) = match peer.as_ref() {
            PeerSet::Pods(_) => continue,
            PeerSet::Blocks { cidrs, except } => (cidrs.clone(), except),
            PeerSet::Nodes(selector) => {
                let nodes = cluster.nodes().filter(|node| selector.matches(&node.labels));
                (nodes.flat_map(|node| node.status_addresses()).map(IpNet::from).collect(), &[])
            }
        };
        // An exception that is wider than its block takes all of it.
        let emptied = |cidr: &IpNet| ends.iter().any(|hole| hole.contains(cidr));
        marks.extend(begins.iter().filter(|cidr| !emptied(cidr)).map(|&it| (it, false, id)));
        marks.extend(ends.iter().map(|&it| (it, true, id)));
    }
    // A prefix sorts just before those within it.
    marks.sort();

    let mut around: Vec<(IpNet, Rc<BTreeSet<Id>>)> = Vec::new();
    let mut regions: Vec<(IpNet, Rc<BTreeSet<Id>>)> = Vec::new();
    for marks in marks.chunk_by(|a, b| a.0 == b.0) {
        let Some(&(prefix, ..)) = marks.first() else { continue };
        around.retain(|(outer, _)| outer.contains(&prefix));
        let mut blocks = around.last().map(|(_, blocks)| (**blocks).clone()).unwrap_or_default();
        for (_, ends, id) in marks {
            _ = if *ends { blocks.remove(id) } else { blocks.insert(*id) };
        }
        // The blocks of a long list mostly have the same.
        let last = regions.last().map(|(_, last)| last).filter(|last| ***last == blocks);
        let blocks = last.cloned().unwrap_or_else(|| Rc::new(blocks));
        regions.extend((prefix.prefix_len() > 0).then(|| (prefix, blocks.clone())));
        around.push((prefix, blocks));
    }
    regions
}

/// The prefixes that only one of the tables has, or that have another class in each, in order.
pub fn differing<'a>(
    before: &'a BTreeMap<IpNet, Id>,
    after: &'a BTreeMap<IpNet, Id>,
) -> impl Iterator<Item = IpNet> + use<'a> {
    let pairs = before.iter().merge_join_by(after, |a, b| a.0.cmp(b.0));
    let pairs = pairs.filter(|pair| pair.as_ref().both().is_none_or(|(a, b)| a != b));
    pairs.map(|pair| *pair.into_left().0)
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
