//! Rules out most pairs of identities a word at a time, so that the cost follows the pairs that
//! connect.

use std::collections::HashMap;

use fixedbitset::FixedBitSet;
use itertools::Itertools;
use weir_model::{Action, Direction, Name};

use super::identity::{Compiled, Identity};

/// What an identity's policies say of peers in one direction, ports aside.
#[derive(Default)]
struct Stance {
    /// Some tier denies by default, and no rule passes flows out of it.
    isolated: bool,
    /// The peers of the rules that allow.
    welcome: Vec<usize>,
    /// The peers that a tier denies on every port, unless they are welcome.
    barred: Vec<usize>,
}

impl Stance {
    fn of(policies: &[Compiled], identity: &Identity, direction: Direction) -> Self {
        let mut stance = Self::default();
        for tier in
            identity.policies[direction].chunk_by(|&a, &b| policies[a].tier == policies[b].tier)
        {
            let (mut tier, mut passed) = (tier.iter().map(|&at| &policies[at]), false);
            for rule in tier.clone().flat_map(|it| &it.rules[direction]) {
                match rule.rule.action {
                    Action::Allow => stance.welcome.extend(&rule.peers),
                    Action::Pass => passed = true,
                    Action::Deny
                        if passed
                            || rule.rule.ports.is_some()
                            || rule.subject.is_some()
                            || identity.node.is_some() => {}
                    Action::Deny => stance.barred.extend(&rule.peers),
                }
            }
            stance.isolated |= !passed && tier.any(|it| it.denies_by_default[direction]);
        }
        stance
    }
}

/// Each set is one of the identities of pods, and each list has an item for each peer.
pub(super) struct Shortlist {
    matching: Vec<FixedBitSet>,
    /// The other identities that match. There may be as many as peers, which rules out sets.
    matching_outside: Vec<Vec<usize>>,
    welcoming: Vec<FixedBitSet>,
    barring: Vec<FixedBitSet>,
    unisolated: FixedBitSet,
    /// Those that match other peers for their own node's pods, so that no peer bars them for sure.
    hosts: Vec<usize>,
    /// Those that have a node.
    on_node: HashMap<Name, Vec<usize>>,
    identities: usize,
}

impl Shortlist {
    /// The first `inside` of `identities` are those of pods.
    pub fn of(policies: &[Compiled], identities: &[Identity], inside: usize, peers: usize) -> Self {
        let empty = || vec![FixedBitSet::new(); peers];
        let (mut matching, mut welcoming, mut barring) = (empty(), empty(), empty());
        let mut unisolated = FixedBitSet::with_capacity(inside);
        for (at, identity) in identities[..inside].iter().enumerate() {
            let stance = Stance::of(policies, identity, Direction::Ingress);
            unisolated.set(at, !stance.isolated);
            identity.all_peers().for_each(|peer| matching[peer].grow_and_insert(at));
            stance.welcome.iter().for_each(|&peer| welcoming[peer].grow_and_insert(at));
            stance.barred.iter().for_each(|&peer| barring[peer].grow_and_insert(at));
        }
        let mut matching_outside = vec![Vec::new(); peers];
        for (at, identity) in identities.iter().enumerate().skip(inside) {
            identity.all_peers().for_each(|peer| matching_outside[peer].push(at));
        }
        let hosts = identities[..inside].iter().positions(|it| it.host.is_some()).collect();
        let nodes =
            identities.iter().enumerate().filter_map(|(at, it)| Some((it.node.clone()?, at)));
        let (on_node, identities) = (nodes.into_group_map(), identities.len());
        Self {
            matching,
            matching_outside,
            welcoming,
            barring,
            unisolated,
            hosts,
            on_node,
            identities,
        }
    }

    /// Every identity of pods that `source` can reach, with `outside` every other one too, and some
    /// that it cannot.
    pub fn targets(&self, policies: &[Compiled], source: &Identity, outside: bool) -> FixedBitSet {
        let (mut stance, inside) =
            (Stance::of(policies, source, Direction::Egress), self.unisolated.len());
        stance.welcome.sort_unstable();
        stance.welcome.dedup();
        let mut out = FixedBitSet::with_capacity(inside);
        out.set_range(.., !stance.isolated);
        stance.barred.iter().for_each(|&peer| out.difference_with(&self.matching[peer]));
        out.extend(self.hosts.iter().copied().filter(|_| !stance.isolated));
        stance.welcome.iter().for_each(|&peer| out.union_with(&self.matching[peer]));

        let mut into = self.unisolated.clone();
        source.peers.iter().for_each(|&peer| into.difference_with(&self.barring[peer]));
        source.all_peers().for_each(|peer| into.union_with(&self.welcoming[peer]));
        let caller = source.host.as_ref().and_then(|host| host.caller.as_ref());
        into.extend(caller.and_then(|node| self.on_node.get(node)).into_iter().flatten().copied());
        out.intersect_with(&into);
        if outside {
            out.grow(self.identities);
            out.set_range(inside.., !stance.isolated);
            out.extend(
                stance.welcome.iter().flat_map(|&peer| &self.matching_outside[peer]).copied(),
            );
        }
        out
    }
}
