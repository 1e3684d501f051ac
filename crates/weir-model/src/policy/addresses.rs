//! The addresses that a peer names.

use ipnet::IpNet;

use crate::{Addresses, Cluster, Peer, Selector};

impl Addresses {
    /// Those that a peer matches where no pod has them. A selector of pods names none, and neither
    /// does `OwnNode`, which differs from subject to subject.
    pub fn of_peer(peer: &Peer, cluster: &Cluster) -> Self {
        match peer {
            Peer::Pods(_) | Peer::OwnNode => Self::default(),
            Peer::Cidr { cidr, except } => {
                Self::from_iter([*cidr]).minus(&except.iter().copied().collect())
            }
            Peer::Addresses(addresses) => (**addresses).clone(),
            Peer::Nodes(selector) => (cluster.nodes())
                .filter(|node| selector.matches(&node.labels))
                .flat_map(|node| node.status_addresses().map(IpNet::from))
                .collect(),
            Peer::Outside => Self::of_peer(&!Peer::Nodes(Selector::default()), cluster),
            Peer::All(all) => {
                all.iter().fold(Self::all(), |set, it| set.and(&Self::of_peer(it, cluster)))
            }
            Peer::Not(inner) => Self::all().minus(&Self::of_peer(inner, cluster)),
        }
    }
}
