//! Cuts the address space at every block, exception and selected node that a rule names.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use ipnet::IpNet;
use weir_model::{Cluster, Family};

use super::classes::Class;
use super::subject::PeerSet;
use crate::Id;

/// The class of each prefix but the two of length 0, which are the families.
pub fn cut(cluster: &Cluster, peers: &BTreeMap<Id, Rc<PeerSet>>) -> BTreeMap<IpNet, Class> {
    // The peers that begin at a prefix, and those that end there.
    let mut marks = BTreeMap::<IpNet, [BTreeSet<Id>; 2]>::new();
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
        for prefix in begins.iter().filter(|cidr| !emptied(cidr)) {
            marks.entry(*prefix).or_default()[0].insert(id);
        }
        for prefix in ends {
            marks.entry(*prefix).or_default()[1].insert(id);
        }
    }

    // A prefix sorts just before those within it.
    let mut around: Vec<(IpNet, BTreeSet<Id>)> = Vec::new();
    let mut regions = BTreeMap::new();
    for (prefix, [begin, end]) in marks {
        around.retain(|(outer, _)| outer.contains(&prefix));
        let outer = around.last().map(|(_, blocks)| blocks).into_iter().flatten();
        let blocks: BTreeSet<Id> =
            outer.chain(&begin).filter(|id| !end.contains(*id)).copied().collect();
        if prefix.prefix_len() > 0 {
            regions.insert(
                prefix,
                Class {
                    family: Family::of(prefix.addr()),
                    blocks: Some(blocks.clone()),
                    pod: None,
                },
            );
        }
        around.push((prefix, blocks));
    }
    regions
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
