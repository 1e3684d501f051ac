//! What a peer matches by address alone.

use std::cell::RefCell;
use std::collections::HashMap;

use ipnet::IpNet;
use weir_model::{Cluster, Family, Node, Peer, Rule, Selector};

use crate::Addresses;

/// Who has an address, as far as that matters to a peer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Holder {
    /// A pod that no selector of the peer matches.
    Pod,
    /// The subject's node.
    OwnNode,
    /// Another node, or something outside the cluster.
    Other,
}

/// Reads peers as sets of addresses. Many peers ask about the same nodes, so those are kept.
#[derive(Default)]
pub(crate) struct Blocks(RefCell<HashMap<(*const Cluster, Selector), Addresses>>);

impl Blocks {
    /// The addresses at which `peer` matches `holder`.
    pub fn of(&self, cluster: &Cluster, peer: &Peer, holder: Holder) -> Addresses {
        self.within(Addresses::all(), cluster, peer, holder)
    }

    fn within(&self, set: Addresses, cluster: &Cluster, peer: &Peer, holder: Holder) -> Addresses {
        let nodes = |selector: &Selector| {
            let mut known = self.0.borrow_mut();
            let find = || Addresses::of_peer(&Peer::Nodes(selector.clone()), cluster);
            set.and(known.entry((cluster, selector.clone())).or_insert_with(find))
        };
        match peer {
            Peer::Addresses(listed) if holder != Holder::Pod => {
                set.and(&without_made_up_pods(listed, cluster))
            }
            Peer::Cidr { .. } | Peer::Addresses(_) => set.and(&Addresses::of_peer(peer, cluster)),
            Peer::Nodes(selector) if holder != Holder::Pod => nodes(selector),
            Peer::OwnNode if holder == Holder::OwnNode => set,
            Peer::Outside if holder == Holder::Other => set.minus(&nodes(&Selector::default())),
            Peer::Pods(_) | Peer::Nodes(_) | Peer::OwnNode | Peer::Outside => Addresses::default(),
            Peer::All(all) => all.iter().fold(set, |set, it| self.within(set, cluster, it, holder)),
            Peer::Not(inner) => set.minus(&self.within(set.clone(), cluster, inner, holder)),
        }
    }
}

/// A Service's endpoints come as addresses. One that weir made up for a pod means that pod alone,
/// and nobody who could have the address instead.
pub(crate) fn without_made_up_pods(set: &Addresses, cluster: &Cluster) -> Addresses {
    let [v4, v6] = Family::ALL.map(|family| {
        let is_made_up = |bits| {
            let address = family.address(bits);
            cluster.is_made_up(address) && cluster.pod_at(address).is_some()
        };
        let ranges = set.ranges(family).iter().copied();
        Addresses::of_ranges(
            family,
            ranges.filter(|&(first, last)| !(first..=last).all(is_made_up)),
        )
    });
    v4.or(&v6)
}

/// The peers of a rule, and its conditions on the subject.
pub(crate) fn written(rule: &Rule) -> impl Iterator<Item = &Peer> {
    rule.peers.iter().chain(&rule.subject).flatten().map(|peer| &peer.value)
}

/// The CIDRs that a peer spells out, its exceptions too.
pub(crate) fn cidrs(peer: &Peer, cluster: &Cluster) -> Vec<IpNet> {
    let of_leaf = |leaf: &Peer| match leaf {
        Peer::Cidr { cidr, except } => except.iter().copied().chain([*cidr]).collect(),
        Peer::Addresses(set) => without_made_up_pods(set, cluster).cidrs(),
        Peer::Pods(_)
        | Peer::Nodes(_)
        | Peer::OwnNode
        | Peer::Outside
        | Peer::All(_)
        | Peer::Not(_) => Vec::new(),
    };
    peer.leaves().into_iter().flat_map(of_leaf).collect()
}

/// False if it plainly matches no pod.
pub(crate) fn may_match_pods(peer: &Peer) -> bool {
    match peer {
        Peer::Nodes(_) | Peer::OwnNode | Peer::Outside => false,
        Peer::Pods(_) | Peer::Cidr { .. } | Peer::Addresses(_) | Peer::Not(_) => true,
        Peer::All(all) => all.iter().all(may_match_pods),
    }
}

/// Whether some node has an address that only its own pods know as a node's.
pub(crate) fn has_unlisted_addresses(cluster: &Cluster) -> bool {
    let has = |node: &Node| node.addresses().any(|ip| node.status_addresses().all(|it| it != ip));
    cluster.nodes().any(has)
}
