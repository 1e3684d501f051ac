//! What one line of a change opens or closes.

use std::collections::{HashMap, HashSet};

use weir_model::{Key, Location};

use crate::matrix::Members;
use crate::space::Flows;
use crate::{Citation, Ports};

/// One of the two sides of a diff.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Side {
    Old,
    New,
}

/// The cause of a difference in what is allowed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Cause<'a> {
    Policy(Citation<'a>),
    /// It is on one side only.
    Workload(Key),
    /// Pods moved to or from the source's node, or gained or lost an address family.
    Placement,
}

/// The effect of one cause: all the flows that it opens, or all that it closes.
pub struct Effect<'a> {
    pub cause: Cause<'a>,
    /// How many more blocks, with the same subject and ports, share in the effect.
    pub more_blocks: usize,
    /// It comes about only where the audited policies of both sides are enforced.
    pub audited: bool,
    /// The side on which the cause is written.
    pub side: Side,
    pub location: Location,
    pub existing: Vec<Block>,
    /// Among all pods that could exist. The sets may overlap.
    pub possible: Vec<Flows>,
}

/// A block of changed flows: every member of `from` to every other member of `to`, on exactly
/// `ports`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Block {
    pub from: Members,
    pub to: Members,
    pub ports: Ports,
    /// The workloads in both ends whose replicas are meant too, as they call each other. Sorted.
    pub replicated: Vec<Key>,
}

impl Block {
    fn is_within(&self, other: &Self) -> bool {
        let among =
            |ours: &[Key], theirs: &[Key]| ours.iter().all(|it| theirs.binary_search(it).is_ok());
        let holds = |theirs: &Members, ours: &Members| match ours.addresses() {
            Some(set) => theirs.addresses().is_some_and(|theirs| theirs.covers(set)),
            None => among(ours.workloads(), theirs.workloads()),
        };
        other.ports.covers(&self.ports)
            && holds(&other.from, &self.from)
            && holds(&other.to, &self.to)
            && among(&self.replicated, &other.replicated)
    }
}

/// Adds to `effects` what `all`, which counts audited policies, has beyond them.
pub(super) fn add_audited<'a>(effects: &mut Vec<Effect<'a>>, mut all: Vec<Effect<'a>>) {
    /// Beyond this many, only what is equal is left out.
    const MOST_COMPARED: usize = 200;
    let by_cause =
        HashMap::<_, _>::from_iter(effects.iter().map(|it| ((&it.cause, it.more_blocks), it)));
    let blocks = HashSet::<_>::from_iter(effects.iter().flat_map(|it| &it.existing));
    let flows = HashSet::<_>::from_iter(effects.iter().flat_map(|it| &it.possible));
    for effect in &mut all {
        effect.audited = true;
        effect.existing.retain(|it| !blocks.contains(it));
        effect.possible.retain(|it| !flows.contains(it));
        let cause = effect.cause.clone();
        if let Some(said) = by_cause.get(&(&cause, effect.more_blocks)) {
            let (blocks, flows) = (said.existing.iter(), said.possible.iter());
            effect
                .existing
                .retain(|it| !blocks.clone().take(MOST_COMPARED).any(|wider| it.is_within(wider)));
            effect
                .possible
                .retain(|it| !flows.clone().take(MOST_COMPARED).any(|wider| it.is_within(wider)));
        }
    }
    effects.extend(all.into_iter().filter(|it| !it.existing.is_empty() || !it.possible.is_empty()));
}
