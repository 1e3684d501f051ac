//! This node, as the rules of its pods see it.

use std::collections::BTreeSet;
use std::net::IpAddr;

use weir_model::{Labels, Node, Peer, Rule};

/// What rules can ask about the node that the plan is for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OwnNode {
    labels: Labels,
    /// Those of its Node and those of its devices.
    pub addresses: BTreeSet<IpAddr>,
}

impl OwnNode {
    pub fn new(node: Option<&Node>, on_devices: &BTreeSet<IpAddr>) -> Self {
        let listed = node.into_iter().flat_map(Node::addresses);
        Self {
            labels: node.map(|it| it.labels.clone()).unwrap_or_default(),
            addresses: listed.chain(on_devices.iter().copied()).collect(),
        }
    }

    /// Whether `rule` denies this node's own connections. Routes choose which of its addresses
    /// those come from, so the node is judged as a whole: a block holds it if it holds any of them.
    pub fn is_bound_by(&self, rule: &Rule) -> bool {
        let peers = rule.peers.as_ref();
        rule.binds_own_node && peers.is_none_or(|all| all.iter().any(|it| self.is_in(&it.value)))
    }

    fn is_in(&self, peer: &Peer) -> bool {
        match peer {
            Peer::OwnNode => true,
            Peer::Pods(_) | Peer::Outside => false,
            Peer::Nodes(selector) => selector.matches(&self.labels),
            Peer::Cidr { .. } | Peer::Addresses(_) => {
                self.addresses.iter().any(|&address| peer.cidr_holds(address))
            }
            Peer::All(all) => all.iter().all(|it| self.is_in(it)),
            Peer::Not(inner) => !self.is_in(inner),
        }
    }
}
