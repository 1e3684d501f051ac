//! Peers in the terms that identities are found by.

use std::net::IpAddr;

use weir_model::{Cluster, Labelled, Peer, PodSelector};

use crate::Addresses;
use crate::peers::{Blocks, Holder};

/// The order of [`Term::addresses`].
pub(super) const HOLDERS: [Holder; 3] = [Holder::Pod, Holder::Other, Holder::OwnNode];

/// A peer, in the terms that identities are found by.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Term<'a> {
    /// The peer, if it has a selector of pods in it. Then it is tried on each pod.
    pub selecting: Option<&'a Peer>,
    /// Where it matches each of the [`HOLDERS`].
    pub addresses: [Addresses; 3],
}

impl<'a> Term<'a> {
    pub fn anyone() -> Self {
        Self { selecting: None, addresses: HOLDERS.map(|_| Addresses::all()) }
    }

    /// Unless `tells_own_node`, nothing will ask what it says of that.
    pub fn of(peer: &'a Peer, cluster: &Cluster, blocks: &Blocks, tells_own_node: bool) -> Self {
        let selecting = Some(peer).filter(|it| it.leaves().iter().any(|it| it.as_pods().is_some()));
        let addresses = HOLDERS.map(|holder| match holder {
            Holder::Pod if selecting.is_some() => Addresses::default(),
            Holder::OwnNode if !tells_own_node => Addresses::default(),
            Holder::Pod | Holder::OwnNode | Holder::Other => blocks.of(cluster, peer, holder),
        });
        Self { selecting, addresses }
    }
}

/// A selector that every pod which `peer` matches must match.
pub(super) fn demanded(peer: &Peer) -> Option<&PodSelector> {
    if let Peer::All(all) = peer { all.iter().find_map(Peer::as_pods) } else { peer.as_pods() }
}

pub(super) fn matches_pod(peer: &Peer, pod: &Labelled, address: IpAddr) -> bool {
    match peer {
        Peer::Pods(selector) => selector.matches(pod),
        Peer::Cidr { .. } | Peer::Addresses(_) => peer.cidr_holds(address),
        Peer::Nodes(_) | Peer::OwnNode | Peer::Outside => false,
        Peer::All(all) => all.iter().all(|it| matches_pod(it, pod, address)),
        Peer::Not(inner) => !matches_pod(inner, pod, address),
    }
}
