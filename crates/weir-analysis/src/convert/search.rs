//! Chooses a rewrite for each object. Every step keeps the meaning of the whole, so the objects
//! that have none can stay.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use itertools::Itertools;
use weir_model::{Cluster, Direction, Name, PerDirection, Policy, Settings, TierId, WrittenPolicy};

use super::lower::Strategy;
use super::remark::Remark;
use super::rewrites::{Rewrite, Rewrites};
use super::trial::trial;

/// A rewrite can clear the way for another, but seldom in a long chain.
const ROUNDS: usize = 3;

/// An object that nothing rules out on its own.
pub(super) struct Candidate<'a> {
    pub written: &'a WrittenPolicy,
    pub parts: Vec<Policy>,
    pub doubts: Vec<Remark>,
    pub rewrites: PerDirection<Rewrites>,
    /// Indices into `rewrites`.
    pub chosen: Option<PerDirection<usize>>,
    /// Why its last trial failed.
    pub refusal: Option<Remark>,
}

impl Candidate<'_> {
    pub fn choices(&self) -> impl Iterator<Item = &Rewrite> {
        let chosen = self.chosen.iter().flat_map(PerDirection::iter);
        chosen.map(|(direction, &at)| &self.rewrites[direction].all[at])
    }

    fn in_force(&self) -> impl Iterator<Item = &Policy> {
        let own = self.parts.iter().filter(|_| self.chosen.is_none());
        own.chain(self.choices().flat_map(|it| &it.policies))
    }
}

/// How far down its list of rewrites an object may go.
#[derive(Clone, Copy)]
enum Depth {
    /// The first, if it keeps out of the Admin tier.
    Plain,
    /// Those with no more doubt than the first.
    Faithful,
    Any,
}

struct Search<'s, 'a> {
    world: (&'s Cluster, &'s Settings),
    candidates: &'s mut [Candidate<'a>],
    /// By namespace: the policies that stay whatever happens, and the candidates.
    homes: HashMap<Name, (Vec<&'s Policy>, Vec<usize>)>,
}

/// `candidates` are in the order of evaluation.
pub(super) fn choose(cluster: &Cluster, settings: &Settings, candidates: &mut [Candidate]) {
    let settings = Settings { cluster_cidrs: settings.pod_ranges(cluster), ..settings.clone() };
    let mut homes = HashMap::<_, (Vec<_>, Vec<_>)>::new();
    let ours = BTreeSet::from_iter(candidates.iter().flat_map(|it| &it.parts).map(Policy::id));
    for policy in cluster.policies().filter(|it| !ours.contains(&it.id())) {
        homes.entry(policy.key.namespace.clone()).or_default().0.push(policy);
    }
    for (at, candidate) in candidates.iter().enumerate() {
        homes.entry(candidate.written.key.namespace.clone()).or_default().1.push(at);
    }
    let mut search = Search { world: (cluster, &settings), candidates, homes };
    for depth in [Depth::Faithful, Depth::Any] {
        for _ in 0..ROUNDS {
            let before = search.left().len();
            // What comes last can join the NetworkPolicies, and what comes first the Admin tier.
            search.left().into_iter().rev().for_each(|at| search.alone(at, Depth::Plain));
            search.left().into_iter().for_each(|at| search.alone(at, depth));
            search.together();
            if search.left().len() == before {
                break;
            }
        }
    }
}

impl Search<'_, '_> {
    fn left(&self) -> Vec<usize> {
        self.candidates.iter().positions(|it| it.chosen.is_none()).collect()
    }

    fn alone(&mut self, at: usize, depth: Depth) {
        let picks = PerDirection::from_fn(|direction| {
            let all = &self.candidates[at].rewrites[direction].all;
            let fits = |&(index, it): &(usize, &Rewrite)| match depth {
                Depth::Plain => index == 0 && !it.uses_admin_tier(),
                Depth::Faithful => it.doubts.len() == all[0].doubts.len(),
                Depth::Any => true,
            };
            all.iter().enumerate().filter(fits).map(|it| vec![it.0]).collect()
        });
        if let Err(Some(refusal)) = self.attempt(&[at], &picks) {
            self.candidates[at].refusal = Some(refusal);
        }
    }

    /// The policies of a tier share its default action, and those of a namespace may each deny
    /// what another allows. Then none can move alone.
    fn together(&mut self) {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for at in self.left() {
            let Some(first) = self.candidates[at].parts.first() else { continue };
            let home = (first.tier == TierId::DEFAULT).then(|| first.key.namespace.clone());
            groups.entry((first.tier.clone(), home)).or_default().push(at);
        }
        for group in groups.into_values().filter(|it| it.len() > 1) {
            let picks = PerDirection::from_fn(|direction| {
                let pick = |strategy| {
                    let lists =
                        group.iter().map(|&at| &self.candidates[at].rewrites[direction].all);
                    lists
                        .map(|all| all.iter().position(|it| it.strategy == strategy).unwrap_or(0))
                        .collect_vec()
                };
                [Strategy::Rank, Strategy::RankAll, Strategy::Fold]
                    .map(pick)
                    .into_iter()
                    .unique()
                    .collect()
            });
            let _ = self.attempt(&group, &picks);
        }
    }

    /// Each pick has a rewrite for each member of `group`. In each direction, the first pick that
    /// passes its trial is taken.
    fn attempt(
        &mut self,
        group: &[usize],
        picks: &PerDirection<Vec<Vec<usize>>>,
    ) -> Result<(), Option<Remark>> {
        if picks.values().any(Vec::is_empty) {
            return Err(None);
        }
        let others = self.around(group);
        let passing = |direction: Direction| {
            let mut refusal = None;
            for pick in &picks[direction] {
                let rewrites = (group.iter().zip(pick))
                    .map(|(&at, &index)| &self.candidates[at].rewrites[direction].all[index]);
                let old = rewrites.clone().flat_map(|it| &it.meant).collect_vec();
                let new = rewrites.flat_map(|it| &it.policies).collect_vec();
                match trial(self.world, direction, &others, [&old, &new]) {
                    Ok(()) => return Ok(pick),
                    Err(remark) => refusal = refusal.or(Some(remark)),
                }
            }
            Err(refusal)
        };
        let (egress, ingress) = (passing(Direction::Egress)?, passing(Direction::Ingress)?);
        for (index, &at) in group.iter().enumerate() {
            self.candidates[at].chosen =
                Some(PerDirection { egress: egress[index], ingress: ingress[index] });
        }
        Ok(())
    }

    /// The policies in force, other than those of `group`, that could select the same pods.
    fn around(&self, group: &[usize]) -> Vec<&Policy> {
        let ours = BTreeSet::from_iter(
            group.iter().map(|&at| &*self.candidates[at].written.key.namespace),
        );
        let homes: Vec<_> = match ours.contains("") {
            true => self.homes.iter().sorted_by_key(|it| it.0).map(|it| it.1).collect(),
            false => ours.iter().chain([&""]).filter_map(|&it| self.homes.get(it)).collect(),
        };
        let policies = homes.into_iter().flat_map(|(fixed, candidates)| {
            let others = candidates.iter().filter(|at| !group.contains(at));
            fixed.iter().copied().chain(others.flat_map(|&at| self.candidates[at].in_force()))
        });
        let is_near = |it: &&Policy| {
            !it.is_namespaced() || ours.contains("") || ours.contains(&*it.key.namespace)
        };
        policies.filter(is_near).collect()
    }
}
