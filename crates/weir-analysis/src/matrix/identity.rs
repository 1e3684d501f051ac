//! All that policy can see of an address, and policies in terms of that.

use weir_model::{ContainerPort, Direction, Family, Name, PerDirection, Policy, Rule};

use crate::Ports;

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Identity {
    pub family: Family,
    /// For each direction, the policies that apply, in the order of evaluation.
    pub policies: PerDirection<Vec<usize>>,
    /// The ids of the peers that it matches, sorted.
    pub peers: Vec<usize>,
    /// Its ports whose names some rule uses.
    pub named: Vec<ContainerPort>,
    /// A pod's node, if that matters to its policies.
    pub node: Option<Name>,
    /// For a node's address or a hostNetwork pod, if any policy tells its own node from the others.
    pub host: Option<Box<Host>>,
}

/// What a node is to its own pods.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Host {
    /// The nodes that hold the address.
    pub holders: Vec<Name>,
    /// The node that a hostNetwork pod calls from.
    pub caller: Option<Name>,
    /// The ids of the peers that it matches for them, sorted.
    pub peers: Vec<usize>,
}

pub(super) struct Compiled<'a> {
    pub policy: &'a Policy,
    /// The position of its tier.
    pub tier: usize,
    /// Some rule tells the subject's node from the others.
    pub depends_on_node: bool,
    /// Some rule has a condition on the subject.
    pub narrows_subject: bool,
    pub denies_by_default: PerDirection<bool>,
    pub is_allow_list: PerDirection<bool>,
    pub rules: PerDirection<Vec<CompiledRule<'a>>>,
}

pub(super) struct CompiledRule<'a> {
    pub rule: &'a Rule,
    pub peers: Vec<usize>,
    /// The subject must match one of these.
    pub subject: Option<Vec<usize>>,
    /// `None` where they depend on the target.
    pub ports: Option<Ports>,
}

/// A place where a peer is written: the positions of the policy, its rule, and the peer in that.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Use {
    pub policy: usize,
    pub rule: usize,
    pub peer: usize,
}

/// What the policies of one tier that apply to an identity have in common.
pub(super) struct Applying {
    /// That of the tier.
    pub position: usize,
    /// All of them are allow lists.
    pub is_unordered: bool,
    /// Those that deny by default.
    pub isolating: Vec<usize>,
}

impl Identity {
    /// Whether it is a hostNetwork pod on the node of `target`, whose policies mind that.
    pub fn is_node_of(&self, target: &Self) -> bool {
        target.node.is_some() && self.host.as_ref().is_some_and(|host| host.caller == target.node)
    }

    /// The peers that it matches in the policies of `subject`.
    pub fn peers_for(&self, subject: &Self, direction: Direction) -> &[usize] {
        let is_own = |host: &&Host| {
            subject.node.as_ref().is_some_and(|node| host.holders.contains(node))
                || direction == Direction::Ingress && self.is_node_of(subject)
        };
        self.host.as_deref().filter(is_own).map_or(&self.peers, |host| &host.peers)
    }

    /// The peers that it matches for anybody.
    pub fn all_peers(&self) -> impl Iterator<Item = usize> {
        self.peers.iter().chain(self.host.iter().flat_map(|host| &host.peers)).copied()
    }

    pub fn tiers(&self, policies: &[Compiled], direction: Direction) -> Vec<Applying> {
        let tiers =
            self.policies[direction].chunk_by(|&a, &b| policies[a].tier == policies[b].tier);
        let applying = |tier: &[usize]| Applying {
            position: policies[tier[0]].tier,
            is_unordered: tier.iter().all(|&at| policies[at].is_allow_list[direction]),
            isolating: Vec::from_iter(
                tier.iter().copied().filter(|&at| policies[at].denies_by_default[direction]),
            ),
        };
        tiers.map(applying).collect()
    }
}
