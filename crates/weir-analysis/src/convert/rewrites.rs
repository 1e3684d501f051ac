//! The ways in which one direction of one object could be rewritten, the best first.

use weir_model::{Action, Direction, Policy, Rule, TierId};

use super::lower::{Strategy, fallback, lower};
use super::ranking::Ranking;
use super::remark::Remark;
use super::snapshot::Snapshot;

/// Policies of Kubernetes' kinds, and those that they must be the same as.
pub(super) struct Rewrite {
    pub strategy: Strategy,
    /// The object's own, apart from what `doubts` tell.
    pub meant: Vec<Policy>,
    pub policies: Vec<Policy>,
    /// For the namespaces that `meant` leaves out.
    pub fallback: Vec<Policy>,
    pub doubts: Vec<Remark>,
    /// What the reader should know, though it changes no verdict.
    pub note: Option<Remark>,
}

impl Rewrite {
    pub fn uses_admin_tier(&self) -> bool {
        self.policies.iter().any(|it| it.tier == TierId::ADMIN)
    }
}

/// Each [`Rewrite`] that can be written down, and why another cannot.
#[derive(Default)]
pub(super) struct Rewrites {
    pub all: Vec<Rewrite>,
    pub obstacle: Option<Remark>,
}

impl Rewrites {
    pub fn of(
        ranking: &Ranking,
        snapshot: &Snapshot,
        parts: &[Policy],
        direction: Direction,
    ) -> Self {
        let mut exact = Vec::from_iter(parts.iter().filter(|it| it.applies(direction)).cloned());
        exact.iter_mut().for_each(|it| snapshot.simplify(it, direction));
        let mut rewrites = Self::default();
        rewrites.add(ranking, [&exact, &[]], direction, &[]);

        let (mut frozen, mut doubts) = (exact.clone(), Vec::new());
        for policy in &mut frozen {
            match snapshot.freeze(policy, direction) {
                Ok(more) => doubts.extend(more),
                Err(obstacle) if rewrites.all.is_empty() => {
                    return Self { obstacle: Some(obstacle.at(&policy.location)), ..rewrites };
                }
                Err(_) => return rewrites,
            }
        }
        if !doubts.is_empty() {
            rewrites.obstacle = None;
            let pinned = exact.iter().zip(&frozen).filter(|it| it.0.subject != it.1.subject);
            // Where there is none, the proof tells what is left open.
            let rest = pinned.flat_map(|it| fallback(ranking, it.into(), direction)).flatten();
            rewrites.add(ranking, [&frozen, &Vec::from_iter(rest)], direction, &doubts);
        }
        rewrites
    }

    fn add(
        &mut self,
        ranking: &Ranking,
        [meant, fallback]: [&[Policy]; 2],
        direction: Direction,
        doubts: &[Remark],
    ) {
        let early =
            meant.iter().filter(|it| ranking.is_early(it)).flat_map(|it| &it.rules[direction]);
        let is_denial = |it: &&Rule| {
            it.action == Action::Deny && it.peers.as_ref().is_none_or(|peers| !peers.is_empty())
        };
        let denials = Vec::from_iter(early.filter(is_denial));
        // A denial that overrides NetworkPolicies should override those to come as well.
        let is_guard = denials.iter().any(|it| !it.is_for_everything())
            || meant.iter().any(|it| it.tier != TierId::DEFAULT);
        let strategies = match is_guard {
            true => [Strategy::Rank, Strategy::RankAll, Strategy::Fold],
            false => [Strategy::Fold, Strategy::Rank, Strategy::RankAll],
        };
        for strategy in strategies {
            let policies = match lower(ranking, meant, direction, strategy) {
                Ok(policies) if self.all.iter().any(|it| it.policies == policies) => continue,
                Ok(policies) => policies,
                Err(obstacle) => {
                    if strategy == Strategy::Rank {
                        self.obstacle = Some(obstacle);
                    }
                    continue;
                }
            };
            let is_lost = |it: &&&Rule| match strategy {
                Strategy::Fold => true,
                Strategy::Rank => it.is_for_everything() && meant[0].tier == TierId::DEFAULT,
                Strategy::RankAll => false,
            };
            let note = denials.iter().find(is_lost).map(|rule| {
                let message = "isolation stands for this denial, so a policy that is added later can allow what it denied";
                Remark::new(message, "").at(&rule.location)
            });
            let (meant, fallback, doubts) = (meant.to_vec(), fallback.to_vec(), doubts.to_vec());
            self.all.push(Rewrite { strategy, meant, policies, fallback, doubts, note });
        }
    }
}
