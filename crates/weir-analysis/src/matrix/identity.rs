//! All that policy can see of an address, and policies in terms of that.

use weir_model::{ContainerPort, Direction, Family, PerDirection, Policy, Rule};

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
}

pub(super) struct Compiled<'a> {
    pub policy: &'a Policy,
    /// The position of its tier.
    pub tier: usize,
    pub denies_by_default: PerDirection<bool>,
    pub is_allow_list: PerDirection<bool>,
    pub rules: PerDirection<Vec<CompiledRule<'a>>>,
}

pub(super) struct CompiledRule<'a> {
    pub rule: &'a Rule,
    pub peers: Vec<usize>,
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
